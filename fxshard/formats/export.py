"""The schema of the JSON in an exported program's archive, which says how the program is called."""

from __future__ import annotations

from pydantic import StrictBool, StrictStr

from fxshard.formats.layout_table import LayoutRows, PlacementRows
from fxshard.formats.schema import Schema, Whole

VERSION = 2  # It added sizes that change.
NAME = "fxshard.json"


Size = Whole | StrictStr  # A Python expression of the sizes that change, which it calls `L['t0']` and so on.


class GeometryRow(Schema):
    """Of a whole tensor."""

    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size
    dtype: str
    # For each mesh axis that splits a dim whose size changes: the runs of indices that each coordinate holds.
    splits: tuple[tuple[Whole, tuple[tuple[tuple[Size, Size], ...], ...]], ...] = ()


class SymbolRow(Schema):
    """A size that changes. The program takes these after its tensors."""

    input: Whole
    dim: Whole
    least: Whole


class InputRow(Schema):
    name: str
    is_stored: StrictBool  # If so, it is in the rank's weights. Otherwise the caller passes it.
    is_written: StrictBool
    place: GeometryRow
    layout: Whole


class ResultRow(Schema):
    kind: str  # "tensor", "argument", "value", "tuple", "list" or "dict".
    key: str | None = None  # Within a dict, as JSON.
    text: str | None = None  # The name of an argument, or a value as JSON.
    root: Whole | None = None  # Counts through the inputs after the literals, and then the outputs.
    view: GeometryRow | None = None
    items: tuple[ResultRow, ...] = ()


class Interface(Schema):
    stamp: str  # As in the rank's weights.
    rank: Whole
    groups: tuple[str, ...]  # What the program calls the process group of each mesh axis.
    is_random: StrictBool
    positional: tuple[str, ...]  # The names of the arguments that may be passed by position.
    values: dict[str, str]  # The arguments that are not tensors, which the program has built in.
    tensors: tuple[str, ...]  # Those that are, whether it reads them or not.
    constants: Whole  # How many of the first inputs are literals.
    inputs: tuple[InputRow, ...]
    outputs: tuple[tuple[GeometryRow, Whole], ...]  # Each with its layout.
    result: ResultRow
    layouts: LayoutRows
    placements: PlacementRows
    symbols: tuple[SymbolRow, ...] = ()
    guards: tuple[str, ...] = ()  # What the program assumes of those.
    unread: tuple[str, ...] = ()  # Attributes of arguments that may differ, such as a cache's note of its batch size.
