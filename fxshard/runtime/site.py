"""What the graphs of one `torch.compile` callable share."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from fxshard.layout import Mesh
from fxshard.options import Options
from fxshard.plan import Plan
from fxshard.runtime.shardings import Shardings

_last_plan: Plan | None = None


class Site:
    def __init__(self, options: Options) -> None:
        self.options, self.shardings = options, Shardings(options.shardings)
        self.graphs: dict[Hashable, tuple[Any, set[Any]]] = {}
        self.plans: dict[Mesh, Plan] = {}

    def use_plan(self, mesh: Mesh) -> Plan:
        global _last_plan
        _last_plan = self.plans.get(mesh) or self.plans.setdefault(mesh, Plan(mesh))
        return _last_plan


def last_plan() -> Plan | None:
    """The plan of the compiled callable that ran last, or None if none has."""
    return _last_plan
