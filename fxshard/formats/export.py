"""The schema of the JSON in an exported program's archive, which says how the program is called."""

from __future__ import annotations

from pydantic import StrictBool

from fxshard.formats.layout_table import LayoutRows, PlacementRows
from fxshard.formats.schema import Numbers, Schema, Whole

VERSION = 1
NAME = "fxshard.json"


class GeometryRow(Schema):
    """Of a whole tensor."""

    shape: Numbers
    strides: Numbers
    offset: Whole
    dtype: str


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
