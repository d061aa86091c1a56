"""A `torch.compile` backend that shards a single-device program: `torch.compile(model, backend="fxshard")`."""

from fxshard._torch.subclasses import ATTACHED_PARTS as _ATTACHED_PARTS
from fxshard.capture.quantizing import quantize_on_meta
from fxshard.capture.subclasses import BEFORE_TRAINING as _BEFORE_TRAINING
from fxshard.capture.subclasses import PREPARATIONS as _PREPARATIONS
from fxshard.compiler.ahead import make_plan
from fxshard.compiler.context import last_plan
from fxshard.errors import ShardingError
from fxshard.exporting import Exported, export, load_exported
from fxshard.integrations import adapting as _adapting
from fxshard.integrations import input_hooks as _input_hooks
from fxshard.integrations import quantized as _quantized
from fxshard.job import Job
from fxshard.layout.sharder import shard_weight, unshard_weight
from fxshard.plan import Plan
from fxshard.profiling import Profile, profile
from fxshard.rules import borrowed as _borrowed  # noqa: F401  It adds DTensor's strategies to the rules.
from fxshard.rules.checking import check_rule
from fxshard.rules.custom import register_rule
from fxshard.tensor.accumulation import no_sync
from fxshard.tensor.local_map import local_map
from fxshard.tensor.marking import clear_sharding, from_local, mark_sharding
from fxshard.tensor.saving import guard_saves as _guard_saves
from fxshard.tensor.sharded import BEFORE_STEPS as _BEFORE_STEPS
from fxshard.tensor.sharded import ON_USE as _ON_USE
from fxshard.tensor.sharded import ShardedTensor
from fxshard.weights import full_state_dict, materialize

_ON_USE.extend([_adapting.adapt_libraries, _guard_saves])
_BEFORE_TRAINING.append(_input_hooks.skip_needless_input_hooks)
_BEFORE_STEPS.append(_quantized.adapt_optimizers)
_PREPARATIONS.append(_quantized.prepare_layer)
_ATTACHED_PARTS.append(_quantized.attached_parts)

__all__ = [
    "Exported",
    "Job",
    "Plan",
    "Profile",
    "ShardedTensor",
    "ShardingError",
    "check_rule",
    "clear_sharding",
    "export",
    "from_local",
    "full_state_dict",
    "last_plan",
    "load_exported",
    "local_map",
    "make_plan",
    "mark_sharding",
    "materialize",
    "no_sync",
    "profile",
    "quantize_on_meta",
    "register_rule",
    "shard_weight",
    "unshard_weight",
]
