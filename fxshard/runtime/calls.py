"""What surrounds each call of a compiled model or function, outside Dynamo."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from fxshard._torch.compiling import dynamo_settings
from fxshard.errors import UsageError
from fxshard.job import CLOSED, Job, per_job
from fxshard.runtime.coverage import Coverage
from fxshard.runtime.dtensors import as_one_device_program, has_dtensors
from fxshard.runtime.wrappers import refuse_wrappers
from fxshard.tensor.sharded import ON_USE

BEFORE_TRAINING: list[Callable[[torch.nn.Module], None]] = []  # Before a model's first call with gradients.


@per_job
def _of_models() -> weakref.WeakKeyDictionary[torch.nn.Module, Calls]:
    return weakref.WeakKeyDictionary()


class Calls:
    """Of one `torch.compile` callable. Calling it makes the context for a call."""

    def __init__(self, model: torch.nn.Module | None, options: Mapping[str, Any]) -> None:
        refuse_wrappers(model)
        self._job = Job.current()
        self.options, self._model = options, weakref.ref(model) if model is not None else lambda: None
        self.coverage = Coverage(self._model, is_strict=options.get("strict") is True)
        self._has_dtensors = model is not None and has_dtensors(model)
        self._has_trained, self._imported = False, 0  # A library may be imported after the model is compiled.
        if model is not None:
            _of_models()[model] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Calls, (self._model(), self.options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Calls:
        """Returns the calls of the copied model, which a compiled module's copy has by now."""
        return Calls(memo.get(id(self._model())), self.options)

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        if self._job is not Job.current():
            raise UsageError(CLOSED)
        if self._imported != len(sys.modules):
            self._imported = len(sys.modules)
            for notify in ON_USE:
                notify()
        if not self._has_trained and torch.is_grad_enabled() and (model := self._model()) is not None:
            self._has_trained = True
            for prepare in BEFORE_TRAINING:
                prepare(model)
        model = self._model() if self._has_dtensors else None
        converted = contextlib.nullcontext() if model is None else as_one_device_program(model)
        with self.coverage.call(), dynamo_settings(), converted:
            yield


def calls_of(model: torch.nn.Module) -> Calls | None:
    """Returns the calls of `model`, if it has been compiled for fxshard."""
    return _of_models().get(model)


def compiled_around(part: torch.nn.Module) -> Calls | None:
    """Returns the calls of a compiled model that has `part` inside."""
    return next((calls for model, calls in _of_models().items() if model is not part and part in model.modules()), None)


def around_method(model: torch.nn.Module, name: str) -> contextlib.AbstractContextManager[None] | None:
    """Returns the context for a method that is looked up on the result of `torch.compile(model)`."""
    calls = calls_of(model)
    return None if calls is None else calls.coverage.method(model, name)
