"""Which keys the queries of an attention can see, as far as their positions alone decide."""

from __future__ import annotations

from dataclasses import dataclass

from fxshard._torch.numbers import cached, hint
from fxshard.layout import ranges
from fxshard.layout.ranges import Parts, Runs


@dataclass(frozen=True)
class Band:
    """Query q sees the keys from `q + lowest` to `q + highest`. Causal attention has a `highest` of 0."""

    queries: int
    keys: int
    lowest: int | None = None
    highest: int | None = None

    def seen(self, start: int, stop: int) -> tuple[int, int]:
        """Returns the range of keys that at least one of these queries sees."""
        first = 0 if self.lowest is None else max(0, start + self.lowest)
        return first, self.keys if self.highest is None else min(self.keys, stop + self.highest)

    def hides_none(self, queries: tuple[int, int], keys: tuple[int, int]) -> tuple[bool, bool]:
        """Returns whether the band's lower border, and whether its upper one, hides none of these pairs."""
        return (
            self.lowest is None or keys[0] >= queries[1] - 1 + self.lowest,
            self.highest is None or keys[1] - 1 <= queries[0] + self.highest,
        )

    def pairs(self, runs: Runs) -> int:
        """Counts the pairs of one of these queries and a key that it sees."""
        keys = hint(self.keys)

        def keys_below(offset: int, queries: int) -> int:
            """Returns the sum of `q + offset`, kept within the keys, over all q below `queries`."""
            ramps = (max(0, queries + offset - 1 - skipped) for skipped in (0, keys))
            first, second = (length * (length + 1) // 2 for length in ramps)
            return first - second

        upper = keys if self.highest is None else hint(self.highest) + 1
        lower = -hint(self.queries) if self.lowest is None else hint(self.lowest)
        bounds = ((hint(start), hint(stop)) for start, stop in runs)
        return sum(
            keys_below(upper, stop) - keys_below(upper, start) - keys_below(lower, stop) + keys_below(lower, start)
            for start, stop in bounds
        )

    @property
    def all_pairs(self) -> int:
        return max(1, self.pairs(((0, self.queries),)))

    @cached(1 << 10)
    def largest_share(self, parts: Parts) -> float:
        return max(map(self.pairs, parts)) / self.all_pairs


def balanced(size: int, pieces: tuple[int, ...]) -> Parts:
    """Returns the last of several nested splits of causal queries. The first gives rank r chunks r and 2n - 1 - r."""
    first, *rest = pieces
    levels = ranges.nested_chunks(size, [2 * first, *rest])
    if rest:
        return levels[-1]
    return ranges.shared(tuple(ranges.normalize(levels[0][rank] + levels[0][-1 - rank]) for rank in range(first)))
