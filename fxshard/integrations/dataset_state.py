"""Notices when fetching samples changes something that later samples may depend on, and undoes the change.

It watches random number generators and variables: the attributes of the dataset and of the objects in it, and the
class attributes, globals and closures of the user's own code among those. A variable that the fetching code only
updates and never reads, such as a count of its calls, cannot change a sample.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import functools
import gc
import inspect
import io
import itertools
import numbers
import operator
import pickle
import random
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from fxshard._torch.tensors import version

_DRAWS = "the dataset draws random numbers, which must come in one process's order"
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_CONTAINERS = (list, dict, set, collections.deque)
_ENTRIES = ("__getitem__", "__getitems__", "__call__", "forward")
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_MOST_OBJECTS, _MOST_WALKED, _MOST_COPIED = 512, 32, 4096  # In all, and the items of one container.
_ABSENT = object()


def all_generators() -> list[Any]:
    """Returns the random number generators that exist on the host."""
    held = {id(each): each for each in gc.get_referents(*gc.get_objects()) if type(each) in _GENERATORS}
    return list(filter(_is_generator, held.values()))


def _is_generator(value: Any) -> bool:
    is_on_gpu = type(value) is torch.Generator and value.device.type != "cpu"
    return type(value) in _GENERATORS and not is_on_gpu


def _state_of(generator: Any) -> bytes:
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    if isinstance(generator, torch.Generator):
        return pickle.dumps(generator.get_state().numpy())
    return pickle.dumps(generator.getstate() if hasattr(generator, "getstate") else generator.get_state())


def _set_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = pickle.loads(state)
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(pickle.loads(state)))
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(pickle.loads(state))


class _Variable(NamedTuple):
    holder: Any  # An object, a class, a module or a closure's cell.
    name: str
    value: Any = _ABSENT
    items: Any = None  # A copy of a small container.
    stamp: int = 0  # The length of a container, or the version of a tensor.

    @staticmethod
    def of(holder: Any, name: str, value: Any) -> _Variable:
        if isinstance(value, _CONTAINERS):
            items = list(_items(value)) if len(value) <= _MOST_COPIED else None
            return _Variable(holder, name, value, items, len(value))
        return _Variable(holder, name, value, stamp=version(value) if isinstance(value, torch.Tensor) else 0)

    def is_like(self, other: _Variable) -> bool:
        is_alike = self.value is other.value and self.stamp == other.stamp
        return is_alike and all(map(operator.is_, self.items or (), other.items or ()))

    def restore(self) -> None:
        if isinstance(self.holder, CellType):
            self.holder.cell_contents = self.value
        elif isinstance(self.holder, type):
            delattr(self.holder, self.name) if self.value is _ABSENT else setattr(self.holder, self.name, self.value)
        elif self.value is _ABSENT:
            del vars(self.holder)[self.name]
        else:
            vars(self.holder)[self.name] = self.value
        if self.items is not None:
            self.value.clear()
            items = (
                dict(zip(self.items[::2], self.items[1::2], strict=True))
                if isinstance(self.value, dict)
                else self.items
            )
            (self.value.update if isinstance(self.value, dict | set) else self.value.extend)(items)


def _items(container: Any) -> Iterator[Any]:
    return itertools.chain(*container.items()) if isinstance(container, dict) else iter(container)


def _users_module(name: str) -> ModuleType | None:
    module = sys.modules.get(name)
    is_users = name == "__main__" or not (getattr(module, "__file__", None) or _LIBRARIES[0]).startswith(_LIBRARIES)
    return module if is_users else None


class _Reach:
    """The objects that fetching can reach from `root`, and the code that it can run on them."""

    def __init__(self, root: Any) -> None:
        self.generators, self.iterators = list[Any](), list[str]()
        self._holders, self._cells = dict[int, Any](), dict[int, tuple[CellType, str]]()
        self._functions: dict[str, list[FunctionType]] = collections.defaultdict(list)
        seen, pending = dict[int, Any](), collections.deque([root])
        while pending and len(seen) < _MOST_OBJECTS:
            value = pending.popleft()
            if id(value) not in seen and not isinstance(value, str | bytes | numbers.Number | type | ModuleType):
                seen[id(value)] = value
                pending += self._visit(value)

    def _visit(self, value: Any) -> list[Any]:
        if _is_generator(value):
            self.generators.append(value)
            return []
        if isinstance(value, MethodType | functools.partial):
            return gc.get_referents(value)
        if isinstance(value, FunctionType):
            self._add_function("__call__", value)
            return gc.get_referents(*value.__closure__ or ())
        is_small = isinstance(value, (*_CONTAINERS, tuple)) and len(value) <= _MOST_WALKED
        within = list(_items(value)) if is_small else []
        if not type(value).__dictoffset__ or isinstance(value, torch.Tensor):
            return within
        self._holders[id(value)] = value
        for kind in type(value).__mro__:
            self._holders.update({id(kind): kind} if _users_module(kind.__module__) else {})
            for name, member in vars(kind).items():
                self._add_function(name, member.fget if isinstance(member, property) else member)
        for name, member in vars(value).items():
            self.iterators += [name] * (isinstance(member, Iterator) and not isinstance(member, io.IOBase))
        return [*within, *vars(value).values()]

    def _add_function(self, name: str, function: Any) -> None:
        function = function.__func__ if isinstance(function, staticmethod | classmethod) else function
        if not isinstance(function, FunctionType) or function in self._functions[name]:
            return
        self._functions[name].append(function)
        self._add_function(name, vars(function).get("__wrapped__"))
        if (module := _users_module(function.__module__ or "")) is None:
            return
        for cell, variable in zip(function.__closure__ or (), function.__code__.co_freevars, strict=True):
            self._cells[id(cell)] = cell, variable
        if id(module) not in self._holders:
            self._holders[id(module)] = module
            self.generators += filter(_is_generator, vars(module).values())
            for other_name, other in list(vars(module).items()):
                self._add_function(other_name, other)

    def variables(self) -> dict[tuple[int, str], _Variable]:
        named = [(holder, *item) for holder in self._holders.values() for item in list(vars(holder).items())]
        named += [(cell, name, value) for cell, name in self._cells.values() for value in gc.get_referents(cell)]
        return {(id(holder), name): _Variable.of(holder, name, value) for holder, name, value in named}

    @functools.cached_property
    def read_names(self) -> set[str]:
        """The variables and functions that fetching may read. A name stands for every function that has it."""
        read, pending = set[str](), list(_ENTRIES)
        while pending:
            if (name := pending.pop()) not in read:
                read.add(name)
                pending += (each for function in self._functions[name] for each in _names_read(function.__code__))
        return read


@functools.cache
def _names_read(code: CodeType) -> set[str]:
    """Returns the names that a function uses, apart from those in `x += 1`, `x[i] = y` and a bare `x.append(y)`."""
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(code)))))
    except (OSError, SyntaxError):
        inner = (_names_read(each) for each in code.co_consts if isinstance(each, CodeType))
        return {*code.co_names, *code.co_freevars}.union(*inner)
    calls = [node.value.func for node in nodes if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)]
    updated = {
        call.value for call in calls if isinstance(call, ast.Attribute) and call.attr in ("append", "add", "extend")
    }
    updated |= {node.value for node in nodes if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)}
    uses = (node for node in nodes if isinstance(node, ast.Name | ast.Attribute) and node not in updated)
    return {node.id if isinstance(node, ast.Name) else node.attr for node in uses if isinstance(node.ctx, ast.Load)}


class DatasetState:
    """Watches one dataset. A worker gets its own copy, together with its copy of the dataset."""

    def __init__(self, dataset: Any, generators: list[Any] | None = None) -> None:
        self._dataset, self._generators = dataset, generators

    def __reduce__(self) -> tuple[Any, ...]:
        return DatasetState, (self._dataset,)  # A worker that is spawned has generators of its own.

    @functools.cached_property
    def _reach(self) -> _Reach:
        return _Reach(self._dataset)

    def obstacle(self) -> str:
        """Returns why samples depend on the order of fetching, as far as that shows beforehand."""
        read = (name for name in self._reach.iterators if name in self._reach.read_names)
        return next((f"the dataset reads from the iterator {name!r}" for name in read), "")

    @contextlib.contextmanager
    def watching(self) -> Iterator[list[str]]:
        """Undoes the changes within that later samples may depend on. The list that it yields then describes them."""
        reach, reasons = self._reach, list[str]()
        self._generators = all_generators() if self._generators is None else self._generators
        found = (random, np.random, torch.default_generator, *self._generators, *reach.generators)
        generators = {id(each): each for each in found}.values()
        states, before = list(map(_state_of, generators)), reach.variables()
        yield reasons
        pairs = [(before.get(key) or _Variable(*now[:2]), now) for key, now in reach.variables().items()]
        changed = [(old, now) for old, now in pairs if not old.is_like(now) and old.name in reach.read_names]
        for generator, state in zip(generators, states, strict=True):
            if _state_of(generator) != state:
                _set_state(generator, state)
                reasons.append(_DRAWS)
        for old, now in changed:
            if not _is_set_up(old, now):
                reasons.append(f"fetching changes the variable {old.name!r}, which later samples may depend on")
        for old, _ in changed if reasons else ():
            old.restore()
        if changed:
            del self._reach


def _is_set_up(old: _Variable, now: _Variable) -> bool:
    """Returns whether a variable got its first value, such as an open file, which is no counter or generator."""
    is_first = old.value is None or old.value is _ABSENT
    is_position = isinstance(now.value, numbers.Number | Iterator) and not isinstance(now.value, io.IOBase)
    return is_first and not is_position and not _Reach(now.value).generators
