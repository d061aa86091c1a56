"""What the graphs of one `torch.compile` callable share."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from fxshard.layout import Mesh
from fxshard.options import Options
from fxshard.plan import Plan

_last_plan: Plan | None = None


@dataclass
class Site:
    options: Options
    graphs: dict[Hashable, tuple[Any, set[Any]]] = field(default_factory=dict)
    plans: dict[Mesh, Plan] = field(default_factory=dict)
    matched_patterns: set[str] = field(default_factory=set)

    def use_plan(self, mesh: Mesh) -> Plan:
        global _last_plan
        _last_plan = self.plans.get(mesh) or self.plans.setdefault(mesh, Plan(mesh))
        return _last_plan


def last_plan() -> Plan | None:
    """The plan of the compiled callable that ran last, or None if none has."""
    return _last_plan
