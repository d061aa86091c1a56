"""Rules from DTensor's strategies, for ops that have none of their own. Each is first checked against the whole op."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.distributed import tensor as dtensor

from fxshard._torch.ambient import Neutral
from fxshard._torch.dtensor import Placements, listed_strategies, strategy_name
from fxshard._torch.operators import OpOverload, schema
from fxshard._torch.tracing import real_tensors
from fxshard.errors import ShardingError
from fxshard.ir.graph import Call, Value, map_leaves
from fxshard.ir.samples import sample, tolerance
from fxshard.ir.sizes import hinted
from fxshard.job import per_job, warn_once
from fxshard.layout import REPLICATE, SUM
from fxshard.rules.checking import MESHES, call_on, check_strategy, strategies_of
from fxshard.rules.custom import in_eagers_order
from fxshard.rules.factors import Along, Factor, NoRule, Use
from fxshard.rules.registry import OTHER_RULES, LocalCall, Rule

_log = logging.getLogger("fxshard")
_SAMPLE_SIZE, _MOST_SAMPLE_BYTES = 7, 64 << 20
Uses = tuple[Use, ...]


def _local(call: LocalCall) -> Any:
    split = (layout for layout in call.input_layouts if not layout.is_replicated)
    is_empty = any(0 in layout.local_shape(call.coordinate) for layout in split)
    return call.all_filled() if is_empty else in_eagers_order(call)


@per_job
def _known() -> dict[Hashable, Any]:
    return {}


def _factors(call: Call) -> list[Factor]:
    plain = dataclasses.replace(call, **_at_hints(call))
    if (key := (plain.signature, strategy_name(call.overload))) not in _known():
        with real_tensors(), Neutral(), torch.no_grad():
            _known()[key] = verdicts(plain)
    if right := [uses for uses, fault in _known()[key].items() if not fault]:
        return [_factor(call, uses) for uses in right]
    raise NoRule(next(iter(_known()[key].values()), "it has no sharding rule"))


def _at_hints(call: Call) -> dict[str, Any]:
    fields = {"args": call.args, "kwargs": call.kwargs, "outputs": call.outputs}
    return hinted(map_leaves(Value, lambda value: Value(hinted(value.shape), value.dtype, value.device), fields))


def _factor(call: Call, uses: Uses) -> Factor:
    size = next(v.shape[use.dim] for v, use in zip(call.inputs, uses, strict=False) if isinstance(use, Along))
    return Factor(size, uses[: len(call.inputs)], uses[len(call.inputs) :])


def _uses(call: Call, placements: Placements) -> Uses | None:
    """Returns a strategy as the uses of one factor, or None unless it splits dims of one size and at most adds."""
    values, uses = call.inputs + call.outputs, list[Use]()
    for value, placement in zip(values, placements, strict=False):
        if type(placement) is dtensor.Shard and -value.ndim <= placement.dim < value.ndim:
            uses.append(Along(placement.dim % value.ndim))
        elif placement == dtensor.Replicate() or (placement == dtensor.Partial() and len(uses) >= len(call.inputs)):
            uses.append(SUM if placement.is_partial() else REPLICATE)
    if not len(uses) == len(values) == len(placements) or all(use == REPLICATE for use in uses[: len(call.inputs)]):
        return None
    sizes = {value.shape[use.dim] for value, use in zip(values, uses, strict=True) if isinstance(use, Along)}
    return tuple(uses) if len(sizes) == 1 and min(sizes) > 1 else None


def verdicts(call: Call) -> dict[Uses, str]:
    """Returns each of DTensor's strategies for a call, with why it is not used, or "" if it is right."""
    metas = map_leaves(Value, lambda v: torch.empty(v.shape, dtype=v.dtype, device="meta"), (call.args, call.kwargs))
    listed = {uses: each for each in listed_strategies(call.overload, *metas) if (uses := _uses(call, each))}
    name = f"DTensor's strategy {strategy_name(call.overload)} for {call.op}"
    if not listed or (example := _example(call, list(listed))) is None:
        return dict.fromkeys(listed, f"{name} cannot be checked on made-up arguments")
    faults = {}
    for uses, placements in listed.items():
        sides = (", ".join(map(str, side)) for side in (placements[: len(call.inputs)], placements[len(call.inputs) :]))
        faults[uses] = "" if _is_right(*example, uses) else f"{name} gives another result for {' -> '.join(sides)}"
    for fault in filter(None, faults.values()):  # Torch's own are not the user's to mend.
        (_log.info if call.overload.namespace == "aten" else warn_once)(f"{fault}, so it is refused.")
    return faults


def _example(call: Call, listed: Sequence[Uses]) -> tuple[Call, list[torch.Tensor], list[torch.Tensor]] | None:
    """Returns a call on made-up tensors, with its inputs and results. Split dims are short if the op allows."""
    split = {(at, use.dim) for uses in listed for at, use in enumerate(uses) if isinstance(use, Along)}
    shrunk = [
        tuple(min(size, _SAMPLE_SIZE) if (at, dim) in split else size for dim, size in enumerate(value.shape))
        for at, value in enumerate(call.inputs)
    ]
    for shapes in dict.fromkeys([tuple(shrunk), tuple(value.shape for value in call.inputs)]):
        values = [Value(shape, value.dtype, value.device) for shape, value in zip(shapes, call.inputs, strict=True)]
        # An index that is out of range would end a GPU's process, so there the integers are 0 and 1.
        tries = [("cpu", _SAMPLE_SIZE), ("cpu", 2), (str(values[0].device), 2)]
        for device, below in tries if sum(value.nbytes for value in values) <= _MOST_SAMPLE_BYTES else ():
            made = [sample(v.shape, v.dtype, at, below=below).to(device) for at, v in enumerate(values)]
            try:
                return call_on(call.overload, *map_leaves(Value, lambda _: made.pop(0), (call.args, call.kwargs)))  # noqa: B023
            except Exception as error:
                _log.debug("%s rejects made-up arguments: %s", call.op, error)
    return None


def _is_right(call: Call, inputs: list[torch.Tensor], expected: list[torch.Tensor], uses: Uses) -> bool:
    call = dataclasses.replace(call, factors=(_factor(call, uses),))
    most = tolerance([value.dtype for value in call.inputs + call.outputs])
    try:
        for strategy in strategies_of(call, MESHES[0]):
            check_strategy(call, strategy, MESHES[0], inputs, expected, most)
    except ShardingError:
        return False
    return True


def _borrowed_rule(op: OpOverload) -> Rule | None:
    is_pure = not (schema(op).is_mutable or op.is_view or torch.Tag.nondeterministic_seeded in op.tags)
    return _RULE if is_pure and strategy_name(op) else None


_RULE = Rule(_factors, _local, None, False)
OTHER_RULES.append(_borrowed_rule)
