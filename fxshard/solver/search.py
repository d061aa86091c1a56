"""The searches over a space of decisions."""

from __future__ import annotations

import itertools
import random
from collections.abc import Sequence

from fxshard.layout import Layout
from fxshard.solver.ilp import minimise
from fxshard.solver.space import Option, Space

_LARGEST_JOINT_PROBLEM = 40_000
_MOST_SWEEPS = 3


def total_seconds(space: Space, chosen: Sequence[Option]) -> float:
    """The objective: each option's own cost, and one move for each layout in which a value is read."""
    pairs = list(zip(space.decisions, chosen, strict=True))
    made = {value: layout for d, option in pairs for value, layout in zip(d.makes, option.makes, strict=True)}
    read = dict.fromkeys(pair for d, option in pairs for pair in zip(d.reads, option.reads, strict=True))
    moves = sum(space.costs.move_seconds(made[value], layout, space.flow.cargo(value)) for value, layout in read)
    return sum(option.seconds for option in chosen) + moves


def best_choices(space: Space) -> list[Option]:
    """Optimal on one axis and for small problems. Otherwise no axis can improve while the others stay as they are."""
    mesh, menus = space.costs.mesh, [decision.menu for decision in space.decisions]
    chosen = [menu.options((0,) * mesh.ndim)[0] for menu in menus]
    if mesh.size == 1:
        return chosen
    if mesh.ndim == 1 or space.joint_size() <= _LARGEST_JOINT_PROBLEM:
        return minimise(space, [menu.options((None,) * mesh.ndim) for menu in menus])

    seconds, settled = total_seconds(space, chosen), 0
    for axis in itertools.islice(itertools.cycle(range(mesh.ndim)), _MOST_SWEEPS * mesh.ndim):
        offered = [m.options((*o.pick[:axis], None, *o.pick[axis + 1 :])) for m, o in zip(menus, chosen, strict=True)]
        found = minimise(space, offered)
        found_seconds = total_seconds(space, found)
        settled = 1 if found_seconds < seconds * 0.999 else settled + 1
        if found_seconds < seconds:
            chosen, seconds = found, found_seconds
        if settled == mesh.ndim:
            break
    return chosen


def random_choices(space: Space, seed: int) -> list[Option]:
    """Any valid plan. Half of the decisions follow an input's layout, so that long split stretches occur too."""
    generator, axes = random.Random(seed), space.costs.mesh.ndim
    made: dict[object, Layout] = {}
    chosen = []
    for decision in space.decisions:
        options = decision.menu.options((None,) * axes)
        following = [
            option
            for option in options
            if any(
                not got.is_replicated and made.get(v) == got
                for v, got in zip(decision.reads, option.reads, strict=True)
            )
        ]
        chosen.append(generator.choice(following if following and generator.random() < 0.5 else options))
        made.update(zip(decision.makes, chosen[-1].makes, strict=True))
    return chosen
