"""All that a `Plan` holds."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from fxshard.errors import UsageError
from fxshard.layout import Layout, Mesh
from fxshard.plan.graph_plan import SAVINGS, Assignment, GraphPlan, Staging
from fxshard.plan.report import Report, Rival

Alternative = tuple[Layout, float]  # A next-best layout, and the seconds that it would add to a step.


@dataclass(frozen=True)
class StateSharding:
    """A parameter or buffer, or another tensor that stays split between calls."""

    dtype: torch.dtype
    layout: Layout
    is_trained: bool = False
    alternative: Alternative | None = None
    is_offloaded: bool = False  # It is in host memory.
    is_state_offloaded: bool = False  # Its optimizer state is.

    @property
    def shard_bytes(self) -> int:
        return self.layout.largest_numel * self.dtype.itemsize


@dataclass
class Entry:
    """For one graph."""

    report: Report
    fingerprint: str = ""
    assignment: Assignment | None = None  # None if the graph runs eagerly.
    alternatives: dict[int, Alternative] = field(default_factory=dict)  # By input.
    staging: Staging | None = None  # With one, `assignment` is for the graph of a microbatch, within a stage.
    rivals: tuple[Rival, ...] = ()
    # The rest is not saved.
    find_rivals: Callable[[], tuple[Rival, ...]] | None = None  # It takes three searches, so it waits for a reader.
    plan: GraphPlan | None = None
    modules: Callable[[], Sequence[torch.fx.GraphModule]] = tuple  # One rank's forward and backward.

    def stored(self, root: int, dtype: torch.dtype, layout: Layout, is_trained: bool) -> StateSharding:
        """Returns how the plan stores one of the graph's inputs."""
        chosen = self.assignment
        on_host = (root in chosen.offloaded, root in chosen.offloaded_state) if chosen else ()
        return StateSharding(dtype, layout, is_trained, self.alternatives.get(root), *on_host)

    @property
    def decisions(self) -> str:
        """All that the solver has decided, in a compact form for keys and checksums."""
        if (chosen := self.assignment) is None:
            return ""
        numbers = {strategy: number for number, strategy in enumerate(dict.fromkeys(chosen.calls))}
        calls, savings = list(map(numbers.get, chosen.calls)), [sorted(getattr(chosen, name)) for name in SAVINGS]
        return repr((chosen.inputs, chosen.outputs, list(numbers), calls, savings, self.staging))


@dataclass
class Contents:
    mesh: Mesh
    parameters: dict[str, str] = field(default_factory=dict)  # The dtype and shape of each one that the model has.
    stored: dict[str, StateSharding] = field(default_factory=dict)
    entries: dict[Hashable, Entry] = field(default_factory=dict)
    other_meshes: tuple[Rival, ...] = ()

    @property
    def has_graphs(self) -> bool:
        """Whether any entry can be matched with a graph."""
        return any(entry.fingerprint for entry in self.entries.values())

    def compared(self) -> Contents:
        """Finds each graph's rivals if that is still to be done, and returns `self`."""
        for entry in self.entries.values():
            if entry.find_rivals is not None:
                entry.rivals, entry.find_rivals = entry.find_rivals(), None
        return self

    def layout_of(self, name: str, shape: tuple[int, ...]) -> Layout | None:
        entry = self.stored.get(name)
        return entry.layout if entry and entry.layout.shape == shape and not entry.layout.is_partial else None

    def record(self, key: Hashable, entry: Entry, stored: dict[str, StateSharding]) -> None:
        """Adds a graph, in place of an earlier plan for the same `key`."""
        self.entries[key] = entry
        for name, new in stored.items():
            old = self.stored.get(name)
            if old is not None and old.layout == new.layout:
                new = StateSharding(
                    *(ours or theirs for ours, theirs in zip(vars(new).values(), vars(old).values(), strict=True))
                )
            self.stored[name] = new


_MOST_DIFFERENCES = 5


def refuse_if_for_another(saved: Contents, mesh: Mesh, parameters: Mapping[str, str], is_whole_model: bool) -> None:
    """Raises if a saved plan is for another mesh or model. One graph's `parameters` may be only some of the plan's."""
    differences = [f"its mesh is {saved.mesh}, not {mesh}"] * (saved.mesh.shape != mesh.shape)
    for name in {**parameters, **(saved.parameters if is_whole_model else {})}:
        if (ours := parameters.get(name, "missing")) != (theirs := saved.parameters.get(name, "missing")):
            differences.append(f"{name} is {theirs} in the plan, and {ours} in the model")
    if differences:
        more = [f"and {len(differences) - _MOST_DIFFERENCES} more"] * (len(differences) > _MOST_DIFFERENCES)
        lines = ["the saved plan is for another job:", *differences[:_MOST_DIFFERENCES], *more]
        raise UsageError("\n  ".join(lines) + "\nMake a plan for this one, or drop the option 'plan'.")
