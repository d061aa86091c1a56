"""The shape of a device mesh, with no devices."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from fxshard.errors import UsageError

Coordinate = tuple[int, ...]
MOST_ALONG_AXIS, MOST_RANKS = 1 << 14, 1 << 17  # Planning lists what each coordinate holds.


@dataclass(frozen=True)
class Mesh:
    shape: tuple[int, ...]
    names: tuple[str, ...]

    @staticmethod
    def from_dict(axes: dict[str, int]) -> Mesh:
        if not axes:
            raise UsageError("mesh: it has no axes. Name at least one, as in {'dp': 2, 'tp': 4}.")
        for name, size in axes.items():
            if not isinstance(name, str) or type(size) is not int or size < 1:
                raise UsageError(
                    f"mesh: {name!r}: {size!r} is not an axis. Map names to positive ints, as in {{'tp': 4}}."
                )
        mesh = Mesh(tuple(axes.values()), tuple(axes))
        if max(mesh.shape) > MOST_ALONG_AXIS or mesh.size > MOST_RANKS:
            raise UsageError(
                f"mesh: {mesh} is too large. fxshard plans for up to {MOST_RANKS:,} ranks, with up to "
                f"{MOST_ALONG_AXIS:,} along one axis. Use fewer ranks, or give them more axes."
            )
        return mesh

    @property
    def axes(self) -> dict[str, int]:
        return dict(zip(self.names, self.shape, strict=True))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def coordinates(self) -> Iterator[Coordinate]:
        return itertools.product(*map(range, self.shape))

    def coordinate_of(self, rank: int) -> Coordinate:
        """Returns a rank's coordinate. Ranks count through the mesh in row-major order."""
        if type(rank) is not int or not 0 <= rank < self.size:
            raise UsageError(f"rank is {rank!r}, but there are {self.size} ranks. Use one from 0 to {self.size - 1}.")
        return tuple(rank // math.prod(self.shape[axis + 1 :]) % size for axis, size in enumerate(self.shape))

    def __str__(self) -> str:
        return " x ".join(f"{name}={size}" for name, size in zip(self.names, self.shape, strict=True))
