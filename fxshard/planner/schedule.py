"""Orders one pass so that small transfers share a collective, and collectives start early and are awaited late.

It works on the global graph, because ranks must agree on every bucket and on the order of their starts.

The copies of a repeated block should come out alike, so that they share their code. So a bucket either holds transfers
of one block, or spans whole blocks and is started and awaited at borders between them.
"""

from __future__ import annotations

import collections
import heapq
import itertools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from fxshard.layout import Collective
from fxshard.plan.actions import Action, Bucket, Finish, Rerun, Start, Transfer

_LOOKAHEAD = 16  # Tasks that may run out of turn while one waits for a collective.
_MOST_IN_FLIGHT = 2  # Along one axis. Each bucket holds memory until it is awaited.
_MOST_SPANNED_BLOCKS = 8  # The code that packs a bucket grows with it.


@dataclass(eq=False)
class Task:
    work: int | Rerun | Transfer
    reads: tuple[Hashable, ...]
    makes: tuple[Hashable, ...]
    is_heavy: bool = False
    is_early: bool = False  # It needs nothing but what is at hand from the start.
    is_ordered: bool = False  # It keeps its place among the others that are.
    is_fetching: bool = False  # It reads an offloaded tensor, which would take memory for longer if it ran early.
    # None if it cannot wait. Otherwise its large reads, which must not be kept alive by its waiting.
    may_wait: tuple[Hashable, ...] | None = None
    collective: Collective | None = None
    axis: int = 0
    bucket_key: Hashable = None
    fill: float = 0.0  # As a share of a full bucket.
    block: int | None = None


def schedule(tasks: Sequence[Task]) -> tuple[list[Action], list[int]]:
    """Returns the actions, and the positions among them of the blocks' borders.

    `tasks` are in a valid order. Whatever none of them makes is at hand.
    """
    scheduler = _Scheduler(tasks)
    return scheduler.run(), scheduler.borders


def _fill(group: Iterable[Task]) -> float:
    return sum(task.fill for task in group)


def _has_room(group: Sequence[Task], more: Sequence[Task]) -> bool:
    members = [*group, *more]
    return _fill(members) <= 1 and len({task.block for task in members} - {None}) <= _MOST_SPANNED_BLOCKS


def _in_block(block: int | None, tasks: Iterable[Task]) -> list[Task]:
    return list(itertools.takewhile(lambda task: task.block == block, tasks))


class _Scheduler:
    def __init__(self, tasks: Sequence[Task]) -> None:
        self.tasks, self.positions = tasks, {task: position for position, task in enumerate(tasks)}
        self.makers: dict[Hashable, Task] = {}
        self.needs: dict[Task, list[Task]] = {}
        self.followers: dict[Task, list[Task]] = collections.defaultdict(list)
        previous: list[Task] = []
        for task in tasks:
            self.needs[task] = [self.makers[key] for key in task.reads if key in self.makers]
            self.makers.update(dict.fromkeys(task.makes, task))  # A later task may make the same again.
            if task.is_ordered:
                self.needs[task] += previous
                previous = [task]
            for needed in self.needs[task]:
                self.followers[needed].append(task)

        self.actions: list[Action] = []
        self.done: set[Task] = set()
        self.waiting: set[Task] = set()
        self.woken: list[int] = []  # A heap of the positions of tasks whose needs have just been met.
        self.groups: dict[Task, list[Task]] = {}  # For each transfer that has one, the members of its bucket.
        self.open: dict[Hashable, list[Task]] = {}
        self.buckets: dict[Task, Bucket] = {}  # By first member, once started.
        self.in_flight: list[Task] = []

        self.borders: list[int] = []
        self.spanning: dict[Hashable, list[Task]] = {}  # By key: what earlier blocks have left over.
        self.spanning_in_flight: dict[Hashable, list[Task]] = {}
        self.due: dict[int | None, list[list[Task]]] = collections.defaultdict(list)  # Spanning, by their first block.
        self.prefetches: dict[Task, list[list[Task]]] = collections.defaultdict(list)  # By the bucket before them.
        self._group_early()

    def _group_early(self) -> None:
        """Fills buckets in the order of need."""
        within, spanning = list[list[Task]](), collections.defaultdict[Hashable, list[list[Task]]](list)
        for block, members in itertools.groupby(self.tasks, key=lambda task: task.block):
            early, by_key = (
                [task for task in members if task.collective and task.is_early],
                collections.defaultdict(list),
            )
            for task in early if block is not None else ():
                by_key[task.bucket_key].append(task)
            for key, few in by_key.items():
                if _fill(few) <= 0.5:
                    if not spanning[key] or not _has_room(spanning[key][-1], few):
                        spanning[key].append([])
                        self.due[block].append(spanning[key][-1])
                    self._add_to(spanning[key][-1], few)
            for task in early:
                if task not in self.groups and self._join(task) == [task]:
                    within.append(self.groups[task])
            self.open.clear()
        for groups in (within, *spanning.values()):
            for group, following in itertools.pairwise(groups):
                self.prefetches[group[0]].append(following)
        # Within blocks each axis has a chain of its own, so that a slow one does not idle while a fast one works.
        for axis in sorted({group[0].axis for group in within}):
            own = [group for group in within if group[0].axis == axis and group[0].block is not None]
            needed_together = [list(groups) for _, groups in itertools.groupby(own, key=self._first_heavy_reader)]
            for groups, later in itertools.pairwise(needed_together):
                self.prefetches[groups[-1][0]] += later

    def _first_heavy_reader(self, group: list[Task]) -> Task:
        task = group[0]
        while not task.is_heavy and self.followers[task]:
            task = self.followers[task][0]
        return task

    def _add_to(self, group: list[Task], members: list[Task]) -> None:
        group += members
        self.groups |= dict.fromkeys(members, group)

    def _join(self, task: Task) -> list[Task]:
        group = self.open.get(task.bucket_key)
        if group is None or task.fill + _fill(group) > 1:
            if group is not None and not task.is_early:
                self._start(group)
            group = self.open[task.bucket_key] = []
        group.append(task)
        self.groups[task] = group
        return group

    def run(self) -> list[Action]:
        self.woken = [position for position, task in enumerate(self.tasks) if not self.needs[task]]
        self._settle()
        block, last = None, max((self.positions[task] for task in self.tasks if task.block is not None), default=0)
        first = 0
        for position, task in enumerate(self.tasks):
            if task.block != block:
                if block is None:  # The first copy should not have to wait where the others do not.
                    self._complete(filter(self._feeds_a_block, self.tasks[first:position]))
                block, first = task.block, position
                self._cross_border(block, is_last=position > last)
            if task in self.done or task.collective:
                continue
            if not self._is_ready(task) and self._may_wait(task):
                self.waiting.add(task)
                continue
            if missing := self._missing([task])[:-1]:
                ahead = self.tasks[position + 1 : position + 1 + _LOOKAHEAD]
                self._overlap(missing, _in_block(block, ahead))
            self._complete([task])
        if block is not None:
            self._cross_border(None, is_last=True)
        self._complete(self.tasks)
        return self.actions

    def _feeds_a_block(self, task: Task) -> bool:
        return any(follower.block is not None for follower in self.followers[task])

    def _cross_border(self, block: int | None, is_last: bool) -> None:
        """Ends one stretch of tasks, and sees to the buckets that span blocks before the next one starts."""
        for group in list(self.open.values()):
            if _fill(group) > 0.5:
                self._start(group)
        self._settle()
        self.borders.append(len(self.actions))
        while self.open:
            key, group = self.open.popitem()
            if key in self.spanning and not _has_room(self.spanning[key], group):
                self._send_spanning(key)
            self._add_to(self.spanning.setdefault(key, []), group)
        if is_last:
            self.open, self.spanning = self.spanning, {}
        for group in self.due[block]:
            self._complete(group)
            while self.open:  # The same weights' steps along further axes.
                self._complete(next(iter(self.open.values())))
        self.borders.append(len(self.actions))

    def _send_spanning(self, key: Hashable) -> None:
        group = self.spanning[key]
        if earlier := self.spanning_in_flight.get(key):
            self._complete(earlier)
        self._start(group, is_counted=False)
        self.spanning_in_flight[key] = group

    def _is_ready(self, task: Task) -> bool:
        return self.done.issuperset(self.needs[task])

    def _may_wait(self, task: Task) -> bool:
        return task.may_wait is not None and not any(self.makers.get(key) in self.done for key in task.may_wait)

    def _missing(self, wanted: Iterable[Task]) -> list[Task]:
        """Returns what has yet to be done of `wanted` and all that they need, in order."""
        missing, pending = set(), list(wanted)
        while pending:
            if (task := pending.pop()) not in missing and task not in self.done:
                missing.add(task)
                pending += self.needs[task]
        return sorted(missing, key=self.positions.__getitem__)

    def _overlap(self, missing: list[Task], ahead: Sequence[Task]) -> None:
        """Runs light tasks before the collectives start, as they may add to the buckets, and heavy ones meanwhile."""
        if all(task.is_early for task in missing):
            return
        for is_heavy in (False, True):
            for task in ahead:
                is_due = task not in self.done and not task.collective and task.is_heavy <= is_heavy
                if is_due and not task.is_fetching and self._is_ready(task):
                    self._do(task)
                    self._settle()
            self._start_ready(missing)

    def _start_ready(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            if task in self.groups and not task.is_early:
                self._start(self.groups[task])
        self._settle()

    def _complete(self, wanted: Iterable[Task]) -> None:
        missing = self._missing(wanted)
        self._start_ready(missing)
        for task in missing:
            if task in self.done:
                continue
            if task.collective:
                group = self.groups[task]
                self._start(group)
                for following in self.prefetches.get(group[0], ()):
                    self._start(following)
                self._finish(group)
            else:
                self._do(task)
            self._settle()

    def _do(self, task: Task) -> None:
        self.actions.append(task.work)
        self._mark(task)

    def _mark(self, task: Task) -> None:
        self.done.add(task)
        for follower in self.followers[task]:
            if self._is_ready(follower):
                heapq.heappush(self.woken, self.positions[follower])

    def _settle(self) -> None:
        """Puts transfers into buckets as soon as their tensors exist, and runs tasks that no longer have to wait."""
        while self.woken:
            task = self.tasks[heapq.heappop(self.woken)]
            if task.collective and task not in self.groups:
                group = self._join(task)
                if task.fill >= 1:
                    self._start(group)
            elif task in self.waiting and task not in self.done:
                self._do(task)

    def _start(self, group: list[Task], is_counted: bool = True) -> None:
        first = group[0]
        if first in self.buckets:
            return
        for filling in (self.open, self.spanning):
            if filling.get(first.bucket_key) is group:
                del filling[first.bucket_key]
        # Only early transfers can lack anything: a view or a cast of an input, or the scale for a cast to float8.
        for task in self._missing(need for member in group for need in self.needs[member]):
            if task.collective and task not in self.done:
                self._start(self.groups[task])
                self._finish(self.groups[task])
            elif task not in self.done:
                self._do(task)
        assert first.collective is not None
        self.buckets[first] = Bucket(first.collective, tuple(task.work for task in group))  # type: ignore[misc]
        self.actions.append(Start(self.buckets[first]))
        if is_counted and not first.is_early:
            self.in_flight.append(first)
            if len(own := [task for task in self.in_flight if task.axis == first.axis]) > _MOST_IN_FLIGHT:
                self._finish(self.groups[own[0]])

    def _finish(self, group: list[Task]) -> None:
        if group[0] in self.done:  # A bucket that was prefetched has needed it.
            return
        if group[0] in self.in_flight:
            self.in_flight.remove(group[0])
        self.actions.append(Finish(self.buckets[group[0]]))
        for task in group:
            self._mark(task)
