"""The `shardings` option: stored layouts, pinned by name."""

from __future__ import annotations

import fnmatch
import logging
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fxshard.capture.names import Names, module_paths
from fxshard.distributed.storage import Wrapper, store_of
from fxshard.distributed.world import World
from fxshard.tensor.marking import store_as
from fxshard.tensor.state import reopen

_log = logging.getLogger("fxshard")


def _matches(name: str, pattern: str) -> bool:
    """Returns whether a name matches a pattern. `*.weight` also matches a `weight` at the top level."""
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(f".{name}", pattern)


def spec_for(name: str, specs: Sequence[tuple[str, Any]]) -> Any | None:
    return next((spec for pattern, spec in specs if _matches(name, pattern)), None)


def warn_of_unmatched(specs: Sequence[tuple[str, Any]], names: Sequence[str]) -> None:
    for pattern, _ in specs if names else ():
        if not any(_matches(name, pattern) for name in names):
            _log.warning("shardings: %r matches no parameter or buffer. Names look like %r.", pattern, names[0])


class Shardings:
    def __init__(self, specs: Sequence[tuple[str, Any]], waits_for_plan: bool = False) -> None:
        """With `waits_for_plan`, a tensor whose layout is open gets its pin from the plan, together with its stage."""
        self._specs, self._waits_for_plan = specs, waits_for_plan
        self._seen: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def apply(self, state: Mapping[int, torch.Tensor], names: Names, world: World) -> None:
        """Lays out each parameter or buffer, when it is first seen, as the first pattern that matches says."""
        new = sorted(position for position, tensor in state.items() if id(tensor) not in self._seen)
        if new and not self._seen and not any(world.rank.coordinate):
            warn_of_unmatched(self._specs, [*(names()[position] for position in new), *module_paths().values()])
        for position in new:
            name = names()[position]
            is_open = not isinstance(tensor := state[position], Wrapper) or store_of(tensor).is_provisional
            if (spec := spec_for(name, self._specs)) is not None and self._waits_for_plan and is_open:
                reopen(tensor)
            elif spec is not None:
                store_as(state[position], world, spec, name, is_state=True)
            self._seen[id(state[position])] = state[position]
