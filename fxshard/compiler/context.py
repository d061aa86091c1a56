"""What the graphs of one `torch.compile` callable share."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from fxshard.job import per_job
from fxshard.layout import Layout, Mesh
from fxshard.options import Options
from fxshard.plan import Plan
from fxshard.plan.contents import Contents
from fxshard.plan.plan import contents_of
from fxshard.tensor.shardings import Shardings


@per_job
def _last_plans() -> list[Plan]:
    return []


class Agreement(NamedTuple):
    """The layouts that a joint plan of several graphs has chosen, for each of them to be solved around."""

    weights: dict[str, Layout]
    outputs: dict[Hashable, dict[int, Layout]]  # For each graph, by the output's number.


class CompileContext:
    def __init__(self, options: Options) -> None:
        self.options, self.shardings = options, Shardings(options.shardings, waits_for_plan=bool(options.pipeline))
        self.graphs: dict[Hashable, Callable[..., Any]] = {}
        self.plans: dict[Mesh, Plan] = {}
        self.agreements: dict[Mesh, Agreement] = {}
        self.has_traced = False  # Dynamo has, since the GPU's memory was last tidied.
        self.accumulates = False  # It has been called under `no_sync`, and keeps to those graphs.
        self.staged_weights: set[int] = set()  # The ids of those that a graph has been asked to put on stages.
        self.saved = contents_of(options.plan)
        if self.saved is not None and options.mesh is None:
            self.options = dataclasses.replace(options, mesh=self.saved.mesh)

    def __deepcopy__(self, memo: dict[int, Any]) -> CompileContext:
        """Returns this context, since a copy of a compiled model runs the same graphs."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as None, since a model that is loaded compiles anew."""
        return type(None), ()

    def use_plan(self, mesh: Mesh) -> Contents:
        """Makes it the last plan."""
        contents = self.contents_on(mesh)
        _last_plans()[:] = [self.plans[mesh]]
        return contents

    def agree(self, mesh: Mesh, agreement: Agreement) -> None:
        weights, outputs = self.agreements.get(mesh, ({}, {}))
        self.agreements[mesh] = Agreement(weights | agreement.weights, outputs | agreement.outputs)

    def forget(self, graph: object) -> None:
        """Drops the plans that were recorded under `graph`."""
        for entries in (plan._contents.entries for plan in self.plans.values()):
            for key in [key for key in entries if isinstance(key, tuple) and key[0] is graph]:
                del entries[key]

    def contents_on(self, mesh: Mesh) -> Contents:
        if mesh not in self.plans:
            self.plans[mesh] = Plan(Contents(mesh))
        return self.plans[mesh]._contents


def last_plan() -> Plan | None:
    """Returns the plan of the compiled callable that ran last, or None if none has."""
    return next(iter(_last_plans()), None)
