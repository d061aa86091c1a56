"""What a rank writes down in its ledger, and how two ranks' notes are compared."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fxshard.checks.digests import Digest, checksum, finite

SAME_EVERYWHERE = (
    "A plain tensor must be the same on every rank: seed them alike, or wrap each rank's own data with "
    "fxshard.from_local."
)


class Derived(NamedTuple):
    """Stands for a plain tensor that follows from what has been compared already."""

    identity: int


# The digest of plain values, the history of a sharded tensor, or None for what is not looked at this time.
Item = Digest | Derived | int | None


class Entry(NamedTuple):
    what: str  # It completes "rank 0 ...".
    line: str
    names: Sequence[str]  # Of the items. The last one serves for any further.
    items: Sequence[Item]

    @property
    def checksum(self) -> int:
        return checksum(
            (
                self.what,
                [
                    item.checksum if type(item) is Digest else item[0] if type(item) is Derived else item
                    for item in self.items
                ],
            )
        )

    def difference(self, other: Entry, ranks: tuple[int, int]) -> str | None:
        if self.what != other.what or len(self.items) != len(other.items):
            doing = (
                f"rank {rank}: {entry.what} at {entry.line}" for rank, entry in zip(ranks, (self, other), strict=True)
            )
            return "\n  ".join(["ranks disagree:", *doing]) + "\nEvery rank must make the same calls."
        for index, (ours, theirs) in enumerate(zip(self.items, other.items, strict=True)):
            if ours is None or theirs is None or ours == theirs:
                continue
            name = self.names[min(index, len(self.names) - 1)]
            place = f"between ranks {ranks[0]} and {ranks[1]}, where each {self.what} at {self.line}"
            if {type(ours), type(theirs)} == {Digest, Derived}:
                continue  # One rank has written to it, perhaps the same values. See `Window.has_doubts`.
            if not (isinstance(ours, Digest) and isinstance(theirs, Digest)):
                return (
                    f"{name} differs {place}. The ranks use different tensors or numbers there, or have written to "
                    "them in different ways. Every rank must run the same ops on the same tensors."
                )
            if ours.checksum != theirs.checksum and not ours.is_close_to(theirs):
                return f"{name} differs {place}. {SAME_EVERYWHERE}"
        return None


@dataclass
class Window:
    number: int
    entries: list[Entry] = field(default_factory=list)
    # Of ops that send nothing. A rank may run those by itself, so they count only where ranks have as many for a key.
    local: dict[int, list[Entry]] = field(default_factory=dict)
    kinds: int = 0  # The number of entries that one step seems to have.

    @functools.cached_property
    def checksum(self) -> int:
        local = [(key, [entry.checksum for entry in entries]) for key, entries in self.local.items()]
        return checksum(([entry.checksum for entry in self.entries], local, self.kinds)) >> 2

    def differences(self, other: Window, ranks: tuple[int, int]) -> Iterator[str]:
        """Causes come before their effects, as far as that is known."""
        alike = [(ours, other.local.get(key, ())) for key, ours in self.local.items()]
        lists = [*(pair for pair in alike if len(pair[0]) == len(pair[1])), (self.entries, other.entries)]
        for ours, theirs in itertools.chain.from_iterable(itertools.starmap(zip, lists)):
            if difference := ours.difference(theirs, ranks):
                yield difference

    def has_doubts(self, other: Window) -> bool:
        """Returns whether one rank has a digest of what the other only derived, which cannot be compared."""
        items = (
            zip(*(entry.items for entry in pair), strict=False)
            for pair in zip(self.entries, other.entries, strict=False)
        )
        return any({type(ours), type(theirs)} == {Digest, Derived} for ours, theirs in itertools.chain(*items))

    def surplus(self, other: Window, ranks: tuple[int, int]) -> str | None:
        """Describes the first entry that only one of the two ranks has, if there is one."""
        for longer, shorter, (ahead, behind) in ((self, other, ranks), (other, self, ranks[::-1])):
            for entry in longer.entries[len(shorter.entries) :]:
                return (
                    f"ranks disagree:\n  rank {ahead}: {entry.what} at {entry.line}\n  rank {behind}: does not\n"
                    "Every rank must make the same calls."
                )
        return None


def summed(local: dict[int, list[Entry]]) -> dict[int, list[Entry]]:
    """Merges many entries into one, so that a long run of ops that send nothing takes bounded memory."""
    entries = list(itertools.chain(*local.values()))
    digests = [item for entry in entries for item in entry.items if isinstance(item, Digest)]
    columns = itertools.zip_longest(*(digest.numbers for digest in digests), fillvalue=0.0)
    tolerance = max((digest.tolerance for digest in digests), default=0.0)
    total = Digest([sum(map(finite, column)) for column in columns], tolerance)
    key = checksum([(key, len(alike)) for key, alike in local.items()])
    return {key: [Entry("runs many ops on sharded tensors", entries[-1].line, ["a plain operand"], [total])]}
