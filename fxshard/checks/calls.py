"""What compiled calls enter in the ledger, for `check_inputs="auto"`.

A sharded tensor stands for itself by its history, and a plain one by a digest. A digest is a pass over the tensor, so
those that are large or many get one only when they may have changed:

- One that nobody has written to keeps its digest. That is made again now and then, for writes through `.data`.
- One that only compiled code has written to follows from what has been compared already.
- Whole weights in training change at every step, and take turns.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fxshard._torch.tensors import reserve_storage_id, storage_id, untransformed, version, write_stamp
from fxshard.checks.digests import WIDTH, Digest, checksum, digests
from fxshard.checks.entries import Derived, Entry, Item
from fxshard.checks.history import history_of, open_ledger
from fxshard.checks.ledger import Ledger
from fxshard.distributed.naming import user_line
from fxshard.distributed.storage import Wrapper
from fxshard.distributed.world import World
from fxshard.ir.graph import PLAIN_BYTES
from fxshard.job import per_job

_FEW = 16
_NEIGHBOURS = 64  # Arguments whose digests are made again in one call, since the first takes much longer than the rest.
_TRAINED_PERIOD, _INPUT_PERIOD = 8, 16  # In calls.
_REFRESHED_BYTES = {"cpu": 32 << 10, "cuda": 4 << 10}  # Of unchanged tensors, in each call on average.
_LEAST_BYTES = {"cpu": 64 << 10, "cuda": 16 << 10}  # A smaller tensor's digest takes as long.


@dataclass(slots=True)
class _Memory:
    """What is known of one plain tensor."""

    tensor: weakref.ref[torch.Tensor]
    stamp: tuple[int, int]
    item: Item
    storage: object = None  # Keeps the id in `stamp` from passing to other memory.
    uses: int = 0
    turn: tuple[int, str, Ledger] | None = (
        None  # If it is due a last look: an identity, a name, and where it is compared.
    )

    def note(self, tensor: torch.Tensor, item: Item) -> None:
        if (stamp := write_stamp(tensor))[1] != self.stamp[1]:
            self.storage = reserve_storage_id(tensor)
        self.stamp, self.item = stamp, item


@per_job
def _memories() -> dict[int, _Memory]:
    return {}


def _remember(tensor: torch.Tensor, item: Item) -> _Memory:
    if (memory := (memories := _memories()).get(key := id(tensor))) is None:
        memory = memories[key] = _Memory(weakref.ref(tensor, lambda _: memories.pop(key, None)), (0, 0), None)
    memory.note(tensor, item)
    return memory


@per_job
def _look_at_last(ledger: Ledger) -> None:
    """Makes the ledger digest every weight that is due, before saving and at exit."""

    def look() -> None:
        for memory in list(_memories().values()):
            if memory.turn and memory.turn[2] is ledger and type(tensor := memory.tensor()) in _PLAIN_TYPES:
                assert tensor is not None
                # A rank may do what it likes with a weight that no call uses any more. Its key then differs.
                key = memory.turn[0], version(tensor) - memory.stamp[0], storage_id(tensor) == memory.stamp[1]
                entry = Entry("has used it", user_line(), [memory.turn[1]], digests([tensor]))
                ledger.record_local(checksum(key), entry)
                memory.turn = None  # Until a call uses it again.

    ledger.last_looks.append(look)


_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class _Row(NamedTuple):
    position: int
    period: int  # The calls from one digest to the next, unless the tensor is seen to change.
    takes_turns: bool


class CallCheck:
    """For the calls of one graph. The tensors of the first call decide how often each position is looked at."""

    def __init__(
        self,
        name: str,
        args: Sequence[Any],
        names: Sequence[str],
        world: World,
        *,
        state: Collection[int] = (),
        written: Collection[int] = (),
        unread: Collection[int] = (),
    ) -> None:
        self._name, self._line, self._world = name, user_line(), world
        self._positions = read = [position for position in range(len(args)) if position not in unread]
        self._names = [names[position] if position in state else f"input {names[position]}" for position in read]
        self._first_state, self._state, self._doubts = min(state, default=None), frozenset(state), 0
        counters = written if len(written) > _FEW else ()  # Otherwise small tensors get a digest in every call.
        plain = {
            position: tensor.numel() * tensor.element_size()
            for position in read
            if (tensor := _plain(args[position])) is not None and (tensor.numel() > WIDTH or position in counters)
        }
        trained = {position for position in plain if position in state and args[position].requires_grad}
        trained = trained.difference(written) if torch.is_grad_enabled() else set()
        periods = _periods(plain, set(state), trained, set(written), world.device_type)
        self._rows = [_Row(position, periods.get(position, 1), position in trained) for position in read]
        self._written = [position for position in written if periods.get(position, 1) > 1]

    def before(self, args: Sequence[Any]) -> int:
        """Returns an identity for the call."""
        if (ledger := open_ledger(self._world)) is None:
            return 0
        identity, due, memories = ledger.new_identity(), dict[int, torch.Tensor](), _memories()
        is_in_doubt, self._doubts = self._doubts != ledger.doubts, ledger.doubts
        items: list[Item] = [  # Most arguments are sharded weights, which this serves at once.
            arg._store.history if getattr(arg, "_is_made_as_root", False) and not arg._store.is_borrowed else None
            for arg in map(args.__getitem__, self._positions)
        ]
        for index in [index for index, history in enumerate(items) if history is None]:
            position, period, takes_turns = self._rows[index]
            arg = args[position]
            if type(arg) in _PLAIN_TYPES and (memory := memories.get(id(arg))) is not None:
                tensor = arg
            elif isinstance(arg, Wrapper) and not arg._store.is_borrowed:
                items[index] = history_of(arg)
                continue
            elif (tensor := _plain(arg)) is None:
                items[index] = (
                    Digest.of_floats([arg]) if isinstance(arg, float) else arg if isinstance(arg, int) else None
                )
                continue
            else:
                memory = _memories().get(id(tensor))
            if period == 1 or memory is None or is_in_doubt:
                due[index] = tensor
                continue
            memory.uses += 1
            if not (memory.uses + (index if takes_turns else index // _NEIGHBOURS)) % period:
                due[index] = tensor
            elif takes_turns:
                memory.note(tensor, None)
                memory.turn = memory.turn or self._turn(identity, index, ledger)
            elif memory.stamp == write_stamp(tensor) and memory.item is not None:
                items[index] = memory.item
                if memory.turn is None and position in self._state:
                    memory.turn = self._turn(identity, index, ledger)
            else:
                due[index] = tensor
        for (index, tensor), digest in zip(due.items(), digests(list(due.values())), strict=True):
            items[index] = digest
            if self._rows[index].period > 1:
                memory = _remember(tensor, digest)
                if memory.turn is None and self._rows[index].position in self._state:
                    memory.turn = self._turn(identity, index, ledger)
        weights = None if self._first_state is None else id(args[self._first_state])
        entry = Entry(f"runs {self._name}", self._line, self._names, items)
        ledger.record(entry, (self._name, weights), self._world.device_type == "cuda")
        return identity

    def _turn(self, identity: int, index: int, ledger: Ledger) -> tuple[int, str, Ledger]:
        _look_at_last(ledger)
        return checksum((identity, index)), self._names[index], ledger

    def after(self, identity: int, args: Sequence[Any], results: Sequence[Any]) -> None:
        """Notes what the call has written, and results that are as many as a cache's, which it will get back."""
        made = [args[position] for position in self._written]
        if len(results) > _FEW:
            given = set(map(id, args))
            made += [result for result in results if id(result) not in given]
        for index, value in enumerate(made):
            if type(value) is torch.Tensor and (memory := _memories().get(id(value))) is not None:
                memory.note(value, Derived(identity + index))
            elif (tensor := _plain(value)) is not None:
                _remember(tensor, Derived(identity + index))


def _plain(value: Any) -> torch.Tensor | None:
    """Returns the tensor if every rank holds it whole, so that it may change without an op on a sharded tensor."""
    if isinstance(value, torch.Tensor):
        value = untransformed(value)
    if isinstance(value, Wrapper):
        return value._store.local if value._store.is_borrowed else None
    return value if isinstance(value, torch.Tensor) else None


def _periods(
    nbytes: dict[int, int], state: set[int], trained: set[int], written: set[int], device_type: str
) -> dict[int, int]:
    """Returns the number of calls between digests, for the positions that do not get one in every call."""

    def are_cheap(positions: Collection[int]) -> bool:
        return len(positions) <= _FEW and sum(map(nbytes.__getitem__, positions)) <= PLAIN_BYTES

    inputs = nbytes.keys() - state - written
    periods = dict.fromkeys(() if are_cheap(trained) else trained, _TRAINED_PERIOD)
    periods |= {position: _INPUT_PERIOD for position in inputs if nbytes[position] > PLAIN_BYTES or len(inputs) > _FEW}
    kept = nbytes.keys() - inputs - trained
    if device_type != "cpu" or not are_cheap(kept):
        budget, least = (table.get(device_type, table["cpu"]) for table in (_REFRESHED_BYTES, _LEAST_BYTES))
        periods |= {position: 2 + len(kept) * max(nbytes[position], least) // budget for position in kept}
    return periods


def record_backward(name: str, line: str, call: int, tangents: Sequence[torch.Tensor | None], world: World) -> int:
    """Records the gradients that enter the backward of the forward `call`, and returns an identity for it."""
    if (ledger := open_ledger(world)) is None:
        return 0
    plain = iter(digests([t for t in tangents if t is not None and not isinstance(t, Wrapper)], are_gradients=True))
    items = [0 if t is None else history_of(t) if isinstance(t, Wrapper) else next(plain) for t in tangents]
    names = ["the call that is differentiated", "the gradient of an output"]
    entry = Entry(f"runs the backward of {name}", line, names, [call, *items])
    identity = ledger.new_identity()
    ledger.record(entry, entry.what, world.device_type == "cuda")
    return identity
