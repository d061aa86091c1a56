"""The splits worth trying for each dim.

Dims that an op ties together form a class and share their candidates. Each class starts with its even split, and with
any that is given. These then travel through reshapes and slices, which is how a projection's columns learn of the heads
that they will become, and a fused weight of its segments.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Collection, Hashable, Iterable, Sequence

from fxshard.cost.model import ALIGNMENT
from fxshard.ir.graph import Call, Value
from fxshard.layout import Layout, Mesh, Split, ranges
from fxshard.layout.ranges import Parts
from fxshard.rules import Along, Factor, Window
from fxshard.rules.bands import balanced
from fxshard.rules.index_maps import IndexMap, Need
from fxshard.rules.strategies import pull, push

_MOST_CANDIDATES = 8  # For one class and axis, of each of the two kinds: given and invented.
_SMALLEST_ALIGNED_PART = 256  # Rounding a smaller one up would add too much to its work.
_FIXED, _ALIGNED, _BALANCED = "given", "aligned", "balanced"
Nestings = tuple[Parts, ...]  # One split of a dim, and its forms for when earlier axes have split that dim already.


class DimClasses:
    def __init__(
        self, calls: Sequence[Call], factors: Sequence[Sequence[Factor]], same: Iterable[tuple[Value, Value]]
    ) -> None:
        """`same` pairs values that stand for each other, being in the same place in repeated blocks."""
        self._parents: dict[Hashable, Hashable] = {}
        self.sizes: dict[Hashable, int] = {}
        for first, second in same:
            for dim in range(first.ndim if first is not second else 0):
                self._parents[self.of_dim(first, dim)] = self.of_dim(second, dim)
        links, causal = [], []
        for call, call_factors in zip(calls, factors, strict=True):
            for position, factor in enumerate(call_factors):
                self.sizes[call, position] = factor.size
                if factor.band is not None and factor.band.highest is not None:
                    causal.append((call, position))
                for value, use in zip(call.inputs + call.outputs, factor.inputs + factor.outputs, strict=True):
                    if isinstance(use, Along) and use.through is None:
                        self._parents[self._find((call, position))] = self.of_dim(value, use.dim)
                    elif isinstance(use, Along) and use.through is not None:
                        links.append(
                            (value in call.outputs, (call, position), use.through, self.of_dim(value, use.dim))
                        )
        self.causal = list(dict.fromkeys(map(self._find, causal)))  # Later indices of these have more work.
        # Windows that are written to come first, since their layouts matter more than those of the many that are read.
        links.sort(key=lambda link: link[0])
        self.links: list[tuple[Hashable, IndexMap, Hashable]] = list(
            dict.fromkeys((self._find(factor), through, self._find(dim)) for _, factor, through, dim in links)
        )

    def _find(self, member: Hashable) -> Hashable:
        root = member
        while (parent := self._parents.get(root, root)) != root:
            root = parent
        while member != root:
            self._parents[member], member = root, self._parents[member]
        return root

    def of_dim(self, value: Value, dim: int) -> Hashable:
        self.sizes[value, dim] = value.shape[dim]
        return self._find((value, dim))

    def of_factor(self, call: Call, position: int) -> Hashable:
        return self._find((call, position))

    def all(self) -> list[Hashable]:
        return list(dict.fromkeys(map(self._find, self.sizes)))


class Candidates:
    """The candidates of every class on one mesh axis.

    Each has an origin, the even split that it came from, by which the pieces of a fused dim are matched up.
    """

    def __init__(
        self,
        classes: DimClasses,
        mesh: Mesh,
        axis: int,
        fixed_layouts: Iterable[tuple[Value, Layout]],
        weights: Iterable[Value] = (),
        closed: Collection[Hashable] = (),
    ) -> None:
        """The dims of `weights` are also split at aligned places. `closed` classes get only the given splits."""
        self._classes, self._mesh, self._axis, self._closed = classes, mesh, axis, closed
        self._origins: dict[Hashable, dict[Parts, list[Hashable]]] = collections.defaultdict(dict)
        self._pending: collections.deque[tuple[Hashable, Parts, Hashable]] = collections.deque()
        self._pushes: dict[Hashable, list[tuple[IndexMap, Hashable]]] = collections.defaultdict(list)
        self._pulls: dict[Hashable, list[tuple[IndexMap, Hashable]]] = collections.defaultdict(list)
        for factor, through, dim in classes.links:
            if not isinstance(through, Need):
                self._pushes[factor].append((through, dim))
            self._pulls[dim].append((through, factor))

        for value, layout in fixed_layouts:
            if isinstance(placement := layout.placements[axis], Split):
                self._add(classes.of_dim(value, placement.dim), placement.parts, _FIXED)
        for member in classes.all():
            for outer in self._outer_sizes():
                self._add(member, self._even(classes.sizes[member], outer), (classes.sizes[member], outer))
        for member in classes.causal:
            for outer in self._outer_sizes():
                size = classes.sizes[member]
                self._add(member, balanced(size, (*outer, mesh.shape[axis])), ((size, _BALANCED), outer))
        self._spread()
        for member in list(self._pushes):
            self._add_segments(member)
        for member in dict.fromkeys(classes.of_dim(value, dim) for value in weights for dim in range(value.ndim)):
            self._add_aligned(member)
        self._spread()

    def of(self, member: Hashable) -> tuple[Nestings, ...]:
        groups: dict[Hashable, list[Parts]] = {}
        for parts, origins in self._origins[member].items():
            for origin in origins:
                groups.setdefault(parts if origin == _FIXED else origin[0], []).append(parts)  # type: ignore[index]
        distinct = dict.fromkeys(tuple(dict.fromkeys(group)) for group in groups.values())
        return tuple(
            nesting
            for nesting in distinct
            if not any(nesting != other and nesting == other[: len(nesting)] for other in distinct)
        )

    def _outer_sizes(self) -> list[tuple[int, ...]]:
        """Returns the sizes of earlier axes that may have split the same dim, whose chunks this axis then splits."""
        earlier = [size for size in self._mesh.shape[: self._axis] if size > 1]
        return list(dict.fromkeys(c for n in range(len(earlier) + 1) for c in itertools.combinations(earlier, n)))

    def _even(self, size: int, outer: tuple[int, ...]) -> Parts:
        return ranges.nested_chunks(size, [*outer, self._mesh.shape[self._axis]])[-1]

    def _add_aligned(self, member: Hashable) -> None:
        """Adds a split at aligned places, such as 50,257 in seven parts of 6,288 and a rest."""
        size, ranks = self._classes.sizes[member], self._mesh.shape[self._axis]
        for outer in self._outer_sizes():
            even = math.ceil(size / math.prod(outer) / ranks)
            if even % ALIGNMENT and even >= _SMALLEST_ALIGNED_PART:
                units = ranges.nested_chunks(math.ceil(size / ALIGNMENT), [*outer, ranks])[-1]
                parts = (tuple((a * ALIGNMENT, min(size, b * ALIGNMENT)) for a, b in runs) for runs in units)
                self._add(member, tuple(parts), ((size, _ALIGNED), outer))

    def _add(self, member: Hashable, parts: Parts | None, origin: Hashable) -> None:
        size, known = self._classes.sizes[member], self._origins[member]
        if parts is None or not size or (member in self._closed and origin != _FIXED):
            return
        if (parts := ranges.shared(parts)) not in known:
            is_fixed = origin == _FIXED
            if not is_fixed and len(parts) > 1 and ranges.extent(parts).largest == size:
                return  # It would leave all the work to one rank.
            room = _MOST_CANDIDATES * (1 if is_fixed else len(self._outer_sizes()))
            # Each counts as what it first was. Shifts that lead back to their own class would otherwise never end.
            if sum((origins[0] == _FIXED) == is_fixed for origins in known.values()) >= room:
                return
        origins = known.setdefault(parts, [])
        if origin not in origins:
            origins.append(origin)
            self._pending.append((member, parts, origin))

    def _spread(self) -> None:
        while self._pending:
            member, parts, origin = self._pending.popleft()
            for through, dim in self._pushes[member]:
                self._add(dim, push(through, parts), origin)
            for through, factor in self._pulls[member]:
                self._add(factor, pull(through, parts, roughly=origin == _FIXED), origin)

    def _add_segments(self, member: Hashable) -> None:
        """Splits each window by itself where windows tile a dim, as in a fused query, key and value."""
        size = self._classes.sizes[member]
        windows = {
            through.start: (through.length, dim)
            for through, dim in reversed(self._pushes[member])
            if isinstance(through, Window) and through.step == 1 and through.length
        }
        tiles, start = [], 0
        while start in windows:
            tiles.append((start, *windows[start]))
            start += windows[start][0]
        if start != size or len(tiles) < 2:
            return
        by_origin = [
            {origin: parts for parts, origins in reversed(self._origins[dim].items()) for origin in origins}
            for _, _, dim in tiles
        ]
        # Sorted, since the order of candidates decides between plans of equal cost.
        for origin in sorted({origin for known in by_origin for origin in known}, key=repr):
            if isinstance(origin, tuple) and origin[0] == size:
                continue  # The even split of the whole dim, seen through the windows.
            outer = origin[1] if isinstance(origin, tuple) else ()
            pieces = [
                known.get(origin) or self._even(tile[1], outer) for tile, known in zip(tiles, by_origin, strict=True)
            ]
            joined = tuple(
                ranges.normalize(
                    (a + tile[0], b + tile[0]) for tile, runs in zip(tiles, held, strict=True) for a, b in runs
                )
                for held in zip(*pieces, strict=True)
            )
            self._add(member, joined, origin)
