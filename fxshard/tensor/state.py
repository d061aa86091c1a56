"""Decides which tensors a graph may lay out anew, in place: parameters, buffers and large tensors that it updates."""

from __future__ import annotations

import functools
import gc
import logging
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from fxshard.checks.consistency import take_first_ranks
from fxshard.checks.history import record_plain
from fxshard.distributed.storage import Wrapper, is_root
from fxshard.distributed.world import World
from fxshard.job import per_job, warn_once
from fxshard.layout import Layout
from fxshard.tensor.derived import release_derived_weights
from fxshard.tensor.followers import note_search, take_followers
from fxshard.tensor.sharded import BEFORE_STEPS
from fxshard.tensor.swap import obstacle, obstacles, reshard_in_place, shard_in_place

_log = logging.getLogger("fxshard")


@dataclass
class _History:
    """What all ranks agree on about one plain tensor."""

    is_settled: bool = False  # A plan has left it whole, and later graphs take that as given.
    is_trained: bool = False  # That plan had its gradient and its optimizer state to weigh.
    refusals: int = 0


@per_job
def _histories() -> dict[int, _History]:
    return {}


def _trains(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _is_due(tensor: torch.Tensor) -> bool:
    history = _histories().get(id(tensor))
    if history is None:
        return True
    if not is_undecided(tensor):
        return False
    # Asking again costs a collective, so it is done at ever longer intervals.
    if history.refusals & (history.refusals - 1):
        history.refusals += 1
        return False
    return True


def free_tensors(
    candidates: Mapping[int, torch.Tensor], is_state: Callable[[int], bool], name: Callable[[int], str], world: World
) -> frozenset[int]:
    """Returns the keys of those plain `candidates` whose layout is still open, and that every rank can swap now.

    Parameters and buffers that are met for the first time take the first rank's values.
    """
    due = {key: tensor for key, tensor in candidates.items() if _is_due(tensor)}
    if not due:
        return frozenset()
    new = [key for key, tensor in due.items() if id(tensor) not in _histories()]
    if state := [(name(key), due[key]) for key in new if is_state(key)]:
        take_first_ranks(state, world)
    for key in new:
        _histories()[id(due[key])] = _History()
        weakref.finalize(due[key], _histories().pop, id(due[key]), None)

    if any(is_state(key) and obstacle(due[key]) for key in new):
        release_derived_weights(due.values())  # The graph that reads their parameters computes them again.
        gc.collect()
    reports = world.gather(obstacles(due), "meets new parameters")
    blocked = functools.reduce(lambda later, earlier: later | earlier, reversed(reports))
    for key in blocked:
        _histories()[id(due[key])].refusals += 1
    if (news := [key for key in blocked if key in new]) and not any(world.rank.coordinate):
        others = f" (and {len(news) - 1} more)" if len(news) > 1 else ""
        warn = _log.warning if is_state(news[0]) else warn_once  # Each step may bring new arguments.
        warn(f"{name(news[0])}{others} stays whole on every rank for now: {blocked[news[0]]}.")
    return frozenset(due.keys() - blocked.keys())


def lay_out_followers() -> None:
    for world, followers in take_followers().items():
        plain = {number: t for number, (t, _) in followers.items() if not has_reached_graph(t)}
        free = plain.keys() - obstacles(plain).keys()
        agreed = set.intersection(*world.gather(free, "looks for copies of sharded weights"))
        note_search(world, is_vain=not agreed)
        for tensor, layout in map(followers.__getitem__, sorted(agreed)):
            record_plain(None, tensor, "a copy of a weight", "shards it", world)
            shard_in_place(tensor, layout, world, is_state=isinstance(tensor, torch.nn.Parameter))


BEFORE_STEPS.append(lay_out_followers)


def has_reached_graph(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, Wrapper) or id(tensor) in _histories()


def is_opened(tensor: torch.Tensor) -> bool:
    """Returns whether a graph break has made a weight sharded, and no graph has read it since."""
    store = tensor._store if isinstance(tensor, Wrapper) else None
    return store is not None and store.is_provisional and store.was_whole and not store.layout.is_replicated


def settle(tensor: torch.Tensor, is_trained: bool) -> None:
    """Records that a plan has had its say on `tensor`."""
    history = _histories()[id(tensor)]
    history.is_settled, history.is_trained, history.refusals = True, is_trained, 0


def is_open(tensor: torch.Tensor) -> bool:
    """Returns whether nobody chose a tensor's layout, or it is replicated as only inference has seen it."""
    if not isinstance(tensor, Wrapper) or not tensor._store.is_provisional:
        return False
    return is_root(tensor) and (_trains(tensor) or not tensor._store.layout.is_replicated)


def is_undecided(tensor: torch.Tensor) -> bool:
    """Returns whether the next graph that reads a weight may choose its layout."""
    if isinstance(tensor, Wrapper):
        return is_open(tensor)
    history = _histories().get(id(tensor), _History())
    return not history.is_settled or (_trains(tensor) and not history.is_trained)


def provisional_among(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Returns the positions of the tensors that `materialize` has split, in a layout that nobody chose."""
    stores = {index: tensor._store for index, tensor in enumerate(tensors) if isinstance(tensor, Wrapper)}
    return [
        index
        for index, store in stores.items()
        if store.is_provisional and not store.layout.is_replicated and not store.was_whole
    ]


def pinned_among(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Returns the positions of the tensors whose layout the user has chosen."""
    return [index for index, tensor in enumerate(tensors) if isinstance(tensor, Wrapper) and tensor._store.is_pinned]


def adopt(tensor: torch.Tensor, layout: Layout, world: World, is_state: bool) -> None:
    """Gives a tensor whose layout was open the one that a plan chose."""
    if isinstance(tensor, Wrapper):
        reshard_in_place(tensor, layout, world, is_provisional=layout.is_replicated and not _trains(tensor))
        return
    settle(tensor, _trains(tensor))
    if not layout.is_replicated:
        shard_in_place(tensor, layout, world, is_state)


def adopt_open(weights: Mapping[str, tuple[torch.Tensor, Layout]], world: World) -> None:
    """Gives each of the named parameters its layout, unless it has one already. All ranks list them in one order."""
    names, pairs = list(weights), dict(enumerate(weights.values()))
    plain = {number: weight for number, (weight, _) in pairs.items() if not isinstance(weight, Wrapper)}
    free = free_tensors(plain, lambda _: True, names.__getitem__, world)
    for number, (weight, layout) in pairs.items():
        if is_open(weight) if isinstance(weight, Wrapper) else number in free:
            adopt(weight, layout, world, is_state=True)


def reopen(tensor: torch.Tensor) -> None:
    """Lets the next graph choose a layout for `tensor` again."""
    if id(tensor) in _histories():
        _histories()[id(tensor)] = _History()
