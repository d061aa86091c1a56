"""A job lists its hooks in other libraries, and closing it undoes them."""

import functools
import sys
import threading
import types
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import fxshard
from fxshard.hooks import cuda_graphs, shutdown
from fxshard.hooks.patching import replace
from fxshard.integrations.adapting import _WRAPPERS
from tests.support import assert_same, compiled, local, split

pytestmark = pytest.mark.core
PACKAGE = str(Path(fxshard.__file__).parent)


def is_ours(value):
    if type(value) in (functools.partial, property):
        return is_ours(value.func if type(value) is functools.partial else value.fset)
    return type(value) is types.FunctionType and value.__code__.co_filename.startswith(PACKAGE)


def foreign_attributes():
    """Every attribute of the modules and classes of other libraries, found without asking fxshard."""
    skipped = ("fxshard", "tests", "bench", "triton_kernels", "__mp_main__", "__main__", "torch._inductor.runtime.comp")
    modules = [m for name, m in list(sys.modules.items()) if m and not name.startswith((*skipped, "torch.ops"))]
    classes = {
        id(c): c for m in modules for c in list(getattr(m, "__dict__", {}).values()) if issubclass(type(c), type)
    }
    owners = [*modules, *(c for c in classes.values() if not str(vars(c).get("__module__")).startswith(skipped))]
    return {(id(o), name): (o, value) for o in owners for name, value in list(getattr(o, "__dict__", {}).items())}


def train(mesh, folder):
    torch.manual_seed(0)
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    run = model if mesh is None else compiled(model, mesh, shardings={"weight": ("x", None)})
    run(x).square().sum().backward()
    torch.optim.AdamW(model.parameters()).step()
    dcp.save(model.state_dict(), checkpoint_id=folder)
    return model, run


@pytest.mark.ranks(2)
def test_closing_a_job_restores_every_attribute_and_another_job_can_follow(mesh, tmp_path):
    fxshard.Job.close()
    expected = train(None, tmp_path / "eager")[0].state_dict()
    for turn in range(2):
        before = foreign_attributes()
        model, run = train(mesh, tmp_path / str(turn))
        assert local(model.weight).shape == (4, 8)
        assert_same(model.state_dict(), expected)
        cuda_graphs._consult_ballots()  # Only GPUs get these two.
        shutdown.around_shutdown(lambda shut_down: shut_down())
        replaced = {key for key, (_, value) in foreign_attributes().items() if is_ours(value)}
        listed = {hook.rpartition(".")[2] for hook in fxshard.Job.current().hooks}
        names = {name for _, name in replaced}
        assert {"data", "__setattr__", "_check_save_filelike", "shutdown"} <= names <= listed, (names - listed, names)

        fxshard.Job.close()
        after = foreign_attributes()
        assert not [(owner, name) for (_, name), (owner, value) in after.items() if is_ours(value)]
        assert all(after.get(key, (0, 0))[1] is before.get(key, (0, 0))[1] for key in replaced if turn or key in before)
        assert not sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks
        assert fxshard.ShardedTensor not in sys.modules["torch.optim.optimizer"]._foreach_supported_types
        assert fxshard.ShardedTensor not in torch.ops.higher_order.cond.python_key_table
        assert "fxshard-watchdog" not in [thread.name for thread in threading.enumerate()]
        assert fxshard.last_plan() is None and not fxshard.Job.current().hooks
        for use in (functools.partial(run, torch.ones(4, 8)), model.weight.full_tensor):
            with pytest.raises(fxshard.ShardingError, match="has been closed"):
                use()
        fxshard.Job.close()


@pytest.mark.ranks(2)
def test_closing_a_job_raises_if_the_ranks_have_diverged_and_still_undoes_it(mesh):
    split(torch.ones(4), mesh).add_(torch.full((4,), float(mesh.get_rank())))
    with pytest.raises(fxshard.ShardingError, match="differs between ranks"):
        fxshard.Job.close()
    assert "data" not in vars(torch.Tensor)


def test_a_hook_whose_target_has_moved_is_refused():
    with pytest.raises(fxshard.ShardingError, match=r"needs torch\.Tensor\.moved"):
        replace(torch.Tensor, "moved", None)


@pytest.mark.parametrize("module", sorted({module for module, *_ in _WRAPPERS}))
def test_each_library_still_has_the_functions_that_are_wrapped(module):
    found = pytest.importorskip(module)
    present = {name: hasattr(getattr(found, cls) if cls else found, name) for m, cls, name in _WRAPPERS if m == module}
    # Later releases of safetensors have the second in place of the first.
    assert present.pop("_flatten", False) | present.pop("_flatten_as_ptr", True) and all(present.values())
