"""Recognises a call whose sharded arguments are laid out as the last one's, without a Python step for each of them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fxshard.distributed.storage import Wrapper
from fxshard.distributed.world import World
from fxshard.runtime.specialization import Specialization

_FACTS = operator.attrgetter(
    "_store.layout", "_store.world", "_store.is_offloaded", "_store.is_provisional", "_is_made_as_root"
)


@dataclass(frozen=True)
class SteadyCall:
    world: World
    specialization: Specialization
    plain: Sequence[int]  # The positions of the plain tensors that a plan might yet shard.
    types: list[type]
    is_sharded: list[bool]
    facts: list[tuple[Any, ...]]

    @staticmethod
    def of(args: Sequence[Any], plain: Sequence[int], world: World, chosen: Specialization) -> SteadyCall | None:
        """Returns None if the choice depends on more: on where a view lies, or on whether an open layout is trained."""
        is_sharded = [isinstance(arg, Wrapper) for arg in args]
        facts = list(map(_FACTS, itertools.compress(args, is_sharded)))
        if any(is_provisional or not is_root for *_, is_provisional, is_root in facts):
            return None
        return SteadyCall(world, chosen, plain, list(map(type, args)), is_sharded, facts)

    def matches(self, args: Sequence[Any]) -> bool:
        sharded = itertools.compress(args, self.is_sharded)
        return list(map(type, args)) == self.types and list(map(_FACTS, sharded)) == self.facts
