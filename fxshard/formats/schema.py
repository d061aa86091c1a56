"""The base of the files' schemas, and pydantic's errors in fxshard's words.

A schema is apart from the classes that the compiler works with, which may change freely. A field that is added to a
schema needs a default and a new version of the format.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from typing_extensions import Self

from fxshard.errors import UsageError
from fxshard.formats.units import brief

Whole = Annotated[int, Field(gt=-(2**100), lt=2**100)]
Numbers = tuple[Whole, ...]


class Schema(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _list_the_right_keys(cls, stored: Any) -> Any:
        needed = [name for name, field in cls.model_fields.items() if field.is_required()]
        if isinstance(stored, dict) and not set(needed) <= stored.keys() <= cls.model_fields.keys():
            optional = [name for name in cls.model_fields if name not in needed]
            perhaps = f", and perhaps {', '.join(optional)}" * bool(optional)
            raise ValueError(
                f"has the keys {str(sorted(stored))[:300]}. Give it just these: {', '.join(needed)}{perhaps}"
            )
        return stored

    @classmethod
    def decode(cls, stored: dict[str, Any]) -> Self:
        """Validates the object of a whole file."""
        return cls.model_validate({key: value for key, value in stored.items() if key != "version"})

    def encode(self, version: int) -> bytes:
        """Returns the file as JSON, with a line for each field."""
        fields = {"version": version, **self.model_dump()}
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items())
        return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def first_fault(error: ValidationError) -> str:
    """Describes the first fault, such as `links[0].seconds is -5. Use a positive number`."""
    fault = error.errors()[0]
    steps = (f".{step}" if str(step).isidentifier() else f"[{brief(step)}]" for step in fault["loc"])
    place = "".join(steps).lstrip(".") or "it"
    if fault["type"] == "value_error":
        return f"{place} {fault['ctx']['error']}"
    return f"{place} cannot be {brief(fault['input'])}: {fault['msg'][0].lower()}{fault['msg'][1:]}"


@contextlib.contextmanager
def validating(where: str, kind: str, remedy: str) -> Iterator[None]:
    """Gives a ValueError from inside its place and its remedy."""
    try:
        yield
    except (ValueError, RecursionError) as error:
        fault = first_fault(error) if isinstance(error, ValidationError) else str(error)
        raise UsageError(f"{where} is not a valid {kind}: {fault.rstrip('.')}. {remedy}") from None
