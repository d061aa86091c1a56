"""The table of rules."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import flop_registry

from fxshard._torch.operators import Operator, OpOverload, schema
from fxshard.ir.graph import Call, Value, map_leaves
from fxshard.layout import Coordinate, Layout, ranges
from fxshard.layout.ranges import Runs
from fxshard.rules.factors import Factor, NoRule
from fxshard.rules.strategies import Sending, Strategy, summaries

Gather = Callable[[torch.Tensor, int], torch.Tensor]  # Stacks the tensors of all ranks along a mesh axis.


@dataclass(frozen=True)
class LocalCall:
    """One rank's view of a call: the same arguments with local tensors in them, and what those hold."""

    whole: Call
    local: Call
    input_layouts: tuple[Layout, ...]
    output_layouts: tuple[Layout, ...]
    coordinate: Coordinate
    gather: Gather | None = None
    group_names: tuple[str, ...] = ()  # For rules whose ranks pass shards to each other.

    def arg(self, name: str) -> Any:
        return self.local.arg(name)

    def layout(self, name: str) -> Layout:
        return self.input_layouts[self.whole.input_names.index(name)]

    def held(self, name: str, dim: int) -> Runs:
        return self.layout(name).held(dim, self.coordinate)

    def all_held(self, dim: int) -> list[Runs]:
        """Returns what each of the ranks that split `dim` of the first input holds of it."""
        splits = self.input_layouts[0].splits(dim).values()
        return [functools.reduce(ranges.intersect, sets) for sets in itertools.product(*splits)]

    def from_peers(self, summary: torch.Tensor, dim: int) -> Sequence[tuple[Runs, torch.Tensor]]:
        """Returns the summary of each of those ranks, with what it holds. The factor must declare `summary_bytes`."""
        assert self.gather is not None
        gathered = functools.reduce(self.gather, reversed(self.input_layouts[0].splits(dim)), summary)
        return list(zip(self.all_held(dim), gathered.reshape(-1, *summary.shape), strict=True))

    def output_held(self, dim: int) -> Runs:
        return self.output_layouts[0].held(dim, self.coordinate)

    def output_shape(self, position: int = 0) -> list[int]:
        return list(self.output_layouts[position].local_shape(self.coordinate))

    def filled(self, fill: complex = 0, position: int = 0) -> torch.Tensor:
        """Returns a constant in place of an output, for ranks whose shards are too empty for the op."""
        value = self.whole.outputs[position]
        return torch.full(self.output_shape(position), fill, dtype=value.dtype, device=value.device)

    def all_filled(self) -> list[torch.Tensor | None]:
        slots = self.whole.slots
        return [self.filled(0, slots.index(slot)) if slot in slots else None for slot in range(max(slots) + 1)]

    def run(self, /, **changes: Any) -> Any:
        """Applies the op, with the named arguments replaced."""
        args, kwargs = self.local.replace_args(**changes)
        return self.local.op(*args, **kwargs)


class Scratch(NamedTuple):
    """What one rank's part of a call needs besides its inputs and outputs."""

    held_bytes: int = 0
    moved_bytes: int = 0  # To and from memory.
    launches: int = 0


@dataclass(frozen=True)
class Rule:
    factors: Callable[[Call], list[Factor]]
    local: Callable[[LocalCall], Any]
    flops: Callable[[Call], float] | None  # For ops that are bound by arithmetic and do not fuse.
    is_view: bool
    sendings: Callable[[Call, Strategy], Iterable[Sending]] | None = None
    scratch: Callable[[Call, Sequence[Layout]], Scratch] | None = None  # From the layouts of its inputs.


RULES: dict[Any, Rule] = {}


def overloads(*ops: Any) -> Iterator[OpOverload]:
    """Yields each of `ops`, with a packet standing for all of its overloads on tensors that write to nothing."""
    for op in ops:
        if isinstance(op, OpOverload):
            yield op
        else:
            for overload in (getattr(op, name) for name in op.overloads()):
                signature = schema(overload)
                if not signature.is_mutable and any("Tensor" in str(result.type) for result in signature.returns):
                    yield overload


def rule(
    *ops: Any,
    local: Callable[[LocalCall], Any] = LocalCall.run,
    flops: Callable[[Call], float] | None = None,
    is_view: bool = False,
    sendings: Callable[[Call, Strategy], Iterable[Sending]] | None = None,
    scratch: Callable[[Call, Sequence[Layout]], Scratch] | None = None,
) -> Callable[[Callable[[Call], list[Factor]]], Callable[[Call], list[Factor]]]:
    """Registers a function that lists the factors of a call. `local` computes one rank's part."""

    def register(factors: Callable[[Call], list[Factor]]) -> Callable[[Call], list[Factor]]:
        RULES.update(dict.fromkeys(overloads(*ops), Rule(factors, local, flops, is_view, sendings, scratch)))
        return factors

    return register


TAGGED_POINTWISE = "pointwise"  # The key of the rule for every op that torch tags as pointwise.


def rule_for(op: Operator) -> Rule | None:
    if (known := RULES.get(op)) is not None or not isinstance(op, OpOverload):
        return known
    if op.name() in RULES:
        return RULES[op.name()]
    return RULES[TAGGED_POINTWISE] if _is_plainly_pointwise(op) else None


@functools.cache
def _is_plainly_pointwise(op: OpOverload) -> bool:
    # Torch also tags `equal`, whose one answer depends on every element.
    is_pointwise = torch.Tag.pointwise in op.tags and all(str(result.type) == "Tensor" for result in schema(op).returns)
    return is_pointwise and torch.Tag.nondeterministic_seeded not in op.tags and not schema(op).is_mutable


def flops_of(call: Call) -> float:
    """Counts the FLOPs of matmuls, attention and convolutions, split or not. Torch's formulas cover custom ops."""
    if (known := rule_for(call.op)) is not None and known.flops is not None:
        return known.flops(call)
    if (formula := flop_registry.get(getattr(call.op, "overloadpacket", None))) is None:
        return 0.0
    args, kwargs, outputs = map_leaves(
        Value, lambda value: torch.empty(value.shape, device="meta"), (call.args, call.kwargs, call.outputs)
    )
    try:
        return float(formula(*args, **kwargs, out_val=outputs[0] if len(outputs) == 1 else outputs))
    except (RuntimeError, NotImplementedError):  # It needs values.
        return 0.0


def scratch_of(call: Call, layouts: Sequence[Layout]) -> Scratch:
    known = rule_for(call.op)
    return Scratch() if known is None or known.scratch is None else known.scratch(call, layouts)


@dataclass(frozen=True)
class Analysis:
    factors: tuple[Factor, ...] = ()
    rule: Rule | None = None
    reason: str = ""  # Why there is no rule.

    def sendings(self, call: Call, strategy: Strategy) -> list[Sending]:
        """Returns what ranks send each other within the call."""
        if self.rule is not None and self.rule.sendings is not None:
            return list(self.rule.sendings(call, strategy))
        return list(summaries(self.factors, strategy))


OTHER_RULES: list[Callable[[OpOverload], Rule | None]] = []  # Sources of rules for the ops that have none here.


def any_rule_for(op: Operator) -> Rule | None:
    others = (find(op) for find in OTHER_RULES if isinstance(op, OpOverload))
    return rule_for(op) or next(filter(None, others), None)


def analyse(call: Call) -> Analysis:
    known = any_rule_for(call.op)
    if known is None:
        return Analysis(reason="its random numbers are drawn whole" if call.is_random else "it has no sharding rule")
    try:
        return Analysis(tuple(known.factors(call)) if call.factors is None else call.factors, known)
    except NoRule as reason:
        return Analysis(reason=str(reason))
