"""The plan of a compiled callable, as users see it."""

from __future__ import annotations

import difflib
import itertools
import os

from fxshard.errors import ShardingError, UsageError
from fxshard.layout.sharder import Sharder
from fxshard.plan import files, text
from fxshard.plan.contents import Contents
from fxshard.plan.graph_plan import Fallback
from fxshard.plan.page import page_of
from fxshard.plan.report import Report


class Plan:
    """The stored layouts of a compiled callable, and one entry for each of its graphs. Print it to read it."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents

    @property
    def _reports(self) -> list[Report]:
        return [entry.report for entry in self._contents.entries.values()]

    @property
    def mesh(self) -> dict[str, int]:
        """The size of each axis."""
        return self._contents.mesh.axes

    @property
    def comm_bytes(self) -> int:
        """Bytes that one rank sends when each graph runs once, backward included."""
        return sum(report.comm_bytes for report in self._reports)

    @property
    def peak_bytes(self) -> int:
        """The most memory that a rank's tensors are predicted to take in a step of any graph."""
        return max((report.memory.peak_bytes for report in self._reports), default=0)

    @property
    def host_bytes(self) -> int:
        """The most that a rank is predicted to offload to its host's memory for any graph."""
        return max((sum(report.memory.on_host.values()) for report in self._reports), default=0)

    @property
    def step_seconds(self) -> float:
        """The cost model's estimate for running each graph once, and an AdamW step on the parameters that it trains."""
        return sum(report.step_seconds for report in self._reports)

    @property
    def gap(self) -> float:
        """The largest share of a graph's predicted time that the search could not rule out saving."""
        return max((report.gap for report in self._reports), default=0.0)

    @property
    def fallbacks(self) -> list[Fallback]:
        """The ops that run whole on every rank, each with `op`, `reason`, `comm_bytes`, `tensor_bytes` and `source`."""
        return [fallback for report in self._reports for fallback in report.fallbacks]

    @property
    def timings(self) -> dict[str, float]:
        """Seconds spent on `"trace"`, `"solve"` and `"lower"`."""
        return {stage: sum(r.timings.get(stage, 0.0) for r in self._reports) for stage in ("trace", "solve", "lower")}

    def sharder(self, name: str) -> Sharder:
        """Returns the function that splits the parameter or buffer `name` as this plan stores it. It needs no ranks."""
        if (stored := self._contents.stored.get(name)) is None:
            close = difflib.get_close_matches(str(name), self._contents.stored, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else "print(plan) lists those that it does."
            raise UsageError(f"the plan stores no tensor {name!r}. {hint}")
        return Sharder(name, stored.layout, self._contents.mesh)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON that `Plan.load` and the option `plan` read. It does not communicate."""
        files.save(self._contents.compared(), path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Plan:
        return Plan(files.load(path))

    def to_html(self) -> str:
        """Returns a page that explains the plan, and needs no other file."""
        return page_of(self._contents.compared())

    def code(self) -> str:
        """Returns this rank's program as Python with local shapes. After `make_plan`, the first rank's."""
        parts = [
            f"# Graph {number}, {module.meta.get('title', phase)}\n{module.print_readable(print_output=False)}"
            for number, entry in enumerate(self._contents.entries.values(), start=1)
            for phase, module in zip(itertools.cycle(("forward", "backward")), entry.modules())
        ]
        if not parts:
            raise ShardingError("this plan has lowered no graph. Pass a loaded one to make_plan as the option 'plan'.")
        return "\n".join(parts)

    def __repr__(self) -> str:
        graphs, sent = text.counted(len(self._reports), "graph"), text.format_bytes(self.comm_bytes)
        return f"Plan(mesh {self._contents.mesh}, {graphs}, {sent} sent per rank)"

    def __str__(self) -> str:
        return "\n".join(text.lines_of(self._contents.compared()))


def contents_of(option: object) -> Contents | None:
    """Returns the contents of the plan that the option `plan` names."""
    if not isinstance(option, Plan | str | os.PathLike | None):
        raise UsageError(f"option 'plan' is {option!r}. Pass a Plan, or the path of a saved one.")
    return None if option is None else option._contents if isinstance(option, Plan) else files.load(option)
