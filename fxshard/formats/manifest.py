"""The schema of the manifest in a folder of presharded weights."""

from __future__ import annotations

from fxshard.formats.layout_table import LayoutRows, PlacementRows
from fxshard.formats.schema import Schema, Whole

VERSION = 1
MOST_BYTES = 64 << 20


class ManifestFile(Schema):
    """It names no file, so it cannot point outside its folder."""

    id: str  # Each rank's file has it too.
    mesh: tuple[tuple[str, Whole], ...]
    tensors: dict[str, tuple[str, Whole]]  # A dtype and a layout.
    layouts: LayoutRows
    placements: PlacementRows
