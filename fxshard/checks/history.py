"""What eager ops on sharded tensors enter in the ledger.

Ranks hold different parts of a sharded tensor, so they cannot compare its values. They compare its history instead: a
checksum of where it came from and of each op that has written to it since.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import torch

from fxshard._torch.operators import OpOverload, is_composite, schema, scratch_arguments
from fxshard._torch.tensors import lazy_signs
from fxshard.checks.digests import Digest, checksum, digests
from fxshard.checks.entries import Entry, Item
from fxshard.checks.ledger import Ledger, ledger_of
from fxshard.checks.plain_ops import uses_rules
from fxshard.distributed.naming import user_line
from fxshard.distributed.storage import ShardedStorage, Wrapper, is_root
from fxshard.distributed.world import World
from fxshard.ir.graph import leaves

aten = torch.ops.aten
_READ_NO_VALUES = (aten.is_same_size, aten.resize_as_, aten.set_)
_OVERWRITE = (aten.copy_, aten.fill_, aten.zero_)
_inside = threading.local()  # The ops that an op is made of need no entries.


def history_of(tensor: Wrapper) -> int:
    if is_root(tensor):
        return tensor._store.history
    return checksum(
        (tensor._store.history, tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), lazy_signs(tensor))
    )


def open_ledger(world: World) -> Ledger | None:
    """Returns the ledger, unless a CUDA graph is being captured. Its entries would be replayed with no reader."""
    return None if world.device_type == "cuda" and torch.cuda.is_current_stream_capturing() else ledger_of(world)


def record_plain(
    key: Hashable, tensor: torch.Tensor, name: str, what: str, world: World, is_gradient: bool = False
) -> None:
    """Records a plain tensor of which each rank keeps its own part, so that all must have had the same one."""
    if (ledger := open_ledger(world)) is not None:
        entry = Entry(what, user_line(), [name], digests([tensor], is_gradient))
        ledger.record_local(checksum((key, what, tuple(tensor.shape))), entry)


def record_settings(group: dict[str, Any], parameter: Wrapper, counts: Sequence[torch.Tensor] = ()) -> None:
    """Records an optimizer's settings and its `counts` of steps, where the update runs on local tensors."""
    store = parameter._store
    if (ledger := open_ledger(store.world)) is None:
        return
    settings = {key: value for key, value in group.items() if key != "params"}
    tensors = {key: value for key, value in settings.items() if type(value) is torch.Tensor}
    if counts:
        tensors["count of steps"] = torch.stack([count for count in counts if count.device == counts[0].device])
    numbers = {key: floats for key, value in settings.items() if (floats := leaves(Real, value))}
    names = [f"the optimizer's {key}" for key in (*numbers, *tensors)]
    items = [
        *(Digest.of_floats(list(map(float, floats))) for floats in numbers.values()),
        *digests(list(tensors.values())),
    ]
    ledger.record_local(store.history, Entry("updates sharded weights", user_line(), names, items))


def settle_before_saving(tensors: Mapping[str, Wrapper], histories: Iterable[int] = ()) -> None:
    """Raises if the ranks have diverged, so that no mixture is saved. `histories` stand in for the tensors' own."""
    named = dict(zip(tensors, histories or map(history_of, tensors.values()), strict=True))
    ledgers = {name: ledger_of(tensor._store.world) for name, tensor in tensors.items()}
    for ledger in filter(None, dict.fromkeys(ledgers.values())):
        names = [name for name in tensors if ledgers[name] is ledger]
        ledger.settle(Entry("gathers or saves it", user_line(), names, [named[name] for name in names]))


@contextlib.contextmanager
def recorded_if_sending(what: str, history: int, world: World) -> Iterator[None]:
    steps = world.watchdog.count
    yield
    if world.watchdog.count != steps and (ledger := open_ledger(world)) is not None:
        entry = Entry(what, user_line(), ["a sharded tensor"], [history])
        ledger.record(entry, what, world.device_type == "cuda")


class _Operands:
    """An op's arguments, sorted by how ranks compare them."""

    def __init__(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.exact: list[Any] = [_name(op)]
        self.floats: list[float] = []
        self.plain: list[torch.Tensor] = []
        self.written: list[Wrapper] = []
        self.stores: set[ShardedStorage] = set()
        written = _written_arguments(op)
        for key, value in (*enumerate(args), *kwargs.items()):
            if key in scratch_arguments(op):
                continue
            is_written = key in written
            if not isinstance(value, list | tuple):
                self._add(value, is_written, is_read=not (is_written and op.overloadpacket in _OVERWRITE))
                continue
            for row, item in enumerate(value):
                # A row of a `foreach` op that has no sharded tensor is an op on plain ones.
                if not _has_rows(op) or isinstance(item, Wrapper) or _is_sharded_row(args, row):
                    self._add(item, is_written)

    def _add(self, value: Any, is_written: bool, is_read: bool = True) -> None:
        if isinstance(value, Wrapper):
            self.exact.append(history_of(value) if is_read or not is_root(value) else None)
            self.written += [value] * is_written
            self.stores.add(value._store)
        elif isinstance(value, torch.Tensor):
            self.plain += [value] * (not is_written)  # A destination may hold anything.
        elif isinstance(value, float | complex):
            self.floats += [float(value.real), float(value.imag)]
        elif isinstance(value, torch.Generator):
            self.exact.append(zlib.crc32(value.get_state().numpy().tobytes()))
        elif isinstance(value, int | str):
            self.exact.append(value)


@functools.cache
def _name(op: OpOverload) -> str:
    return f"runs {op.overloadpacket.__name__} on a sharded tensor"


@functools.cache
def _has_rows(op: OpOverload) -> bool:
    return any(word in op.overloadpacket.__name__ for word in ("_foreach_", "_fused_"))


def _is_sharded_row(args: Sequence[Any], row: int) -> bool:
    return any(isinstance(arg, list | tuple) and row < len(arg) and isinstance(arg[row], Wrapper) for arg in args)


@functools.cache
def _written_arguments(op: OpOverload) -> frozenset[int | str]:
    """Returns the positions and names of the arguments that an op writes to. A collective's schema omits its first."""
    arguments = [(position, arg) for position, arg in enumerate(schema(op).arguments) if arg.is_write]
    return frozenset([0] if op.namespace == "c10d" else (key for at, arg in arguments for key in (at, arg.name)))


def run_recorded(run: Callable[[], Any], op: OpOverload, args: Any, kwargs: Any, world: World) -> Any:
    """Runs an eager op, and gives its history to the sharded tensors that it makes or writes to."""
    if ledger_of(world) is None or getattr(_inside, "is_set", False) or _only_changes_view(op) or not uses_rules():
        return run()
    operands = _Operands(op, args, kwargs)
    history = checksum(operands.exact)
    if (operands.plain or operands.floats) and (ledger := open_ledger(world)) is not None:
        items: list[Item] = [Digest.of_floats(operands.floats), *digests(operands.plain)]
        ledger.record_local(history, Entry(_name(op), user_line(), ["a number", "a plain operand"], items))
    with recorded_if_sending(_name(op), history, world):
        _inside.is_set = True
        try:
            result = run()
        finally:
            _inside.is_set = False
        made = [result] if isinstance(result, Wrapper) else leaves(Wrapper, result)
        # A composite op, such as `reshape`, may have made a view.
        for index, tensor in enumerate(operands.written or [t for t in made if t._store not in operands.stores]):
            tensor._store.history = history + index
    return result


@functools.cache
def _only_changes_view(op: OpOverload) -> bool:
    is_view = op.is_view and not is_composite(op)
    return is_view or torch.Tag.inplace_view in op.tags or op.overloadpacket in _READ_NO_VALUES
