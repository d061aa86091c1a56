"""Runs the parts of the report as processes, and keeps the file up to date with the rows that they have finished."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

_LOG_LINES = 25


class Job:
    """One process, or one for each rank. The first appends its rows to a file."""

    def __init__(self, name: str, folder: Path, command: Sequence[object], environments: Sequence[Mapping[str, str]]):
        self.name, self._rows, self._log, self.is_cut_short = (
            name,
            folder / f"{name}.rows",
            folder / f"{name}.log",
            False,
        )
        self._rows.touch()
        with self._log.open("wb") as log:
            self._processes = [
                subprocess.Popen(
                    [sys.executable, "-m", *map(str, command), "--rows", str(self._rows)],
                    env=os.environ | {**own},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,  # So that its compilers end with it.
                )
                for own in environments
            ]

    @property
    def rows(self) -> list[str]:
        return self._rows.read_text().splitlines()

    @property
    def has_failed(self) -> bool:
        return any(process.poll() for process in self._processes)

    @property
    def is_running(self) -> bool:
        return not self.has_failed and any(process.poll() is None for process in self._processes)

    def stop(self) -> None:
        self.is_cut_short |= self.is_running
        for process in self._processes:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def complaint(self) -> list[str]:
        """The end of its output, if anything has gone wrong."""
        if not (self.has_failed or any("FAILED" in row for row in self.rows)):
            return []
        what = "ran out of time" if self.is_cut_short else "ended with an error" if self.has_failed else "had a failure"
        tail = self._log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
        return [
            "",
            f"**The job `{self.name}` {what}.** Its output ends with:",
            "",
            *(f"    {line[:300]}" for line in tail),
        ]


@dataclass
class Section:
    title: str
    text: str = ""
    columns: Sequence[str] = ()
    jobs: list[Job] = field(default_factory=list)
    given_up: list[Job] = field(default_factory=list)  # Another job has taken the place of each.

    def lines(self) -> list[str]:
        table = [f"| {' | '.join(self.columns)} |", "|---" * len(self.columns) + "|"]
        table += [row for job in self.jobs for row in job.rows]
        complaints = [line for job in (*self.given_up, *self.jobs) for line in job.complaint()]
        return [f"## {self.title}", "", *[self.text, ""] * bool(self.text), *table, *complaints, ""]


class Report:
    def __init__(self, path: Path) -> None:
        self.path, self.sections, self._started, self._written = path, list[Section](), time.monotonic(), ""

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def write(self, ending: str = "The run was cut short here.") -> None:
        lines = [
            "# fxshard on one GPU",
            "",
            *(line for section in self.sections for line in section.lines()),
            ending,
            "",
        ]
        if (text := "\n".join(lines)) != self._written:
            (scratch := self.path.with_name(f".{self.path.name}.new")).write_text(text)
            scratch.replace(self.path)
            self._written = text

    def wait(self, is_done: Callable[[], bool], until: float) -> None:
        """`until` counts seconds from the start of the run."""
        while not is_done() and self.seconds < until:
            self.write()
            time.sleep(0.2)

    def finish(self, jobs: Sequence[Job], until: float) -> None:
        self.wait(lambda: not any(job.is_running for job in jobs), until)
        for job in jobs:
            job.stop()
        self.write()
