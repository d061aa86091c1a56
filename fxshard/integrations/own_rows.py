"""Lets each rank fetch only its share of a global batch's rows from the dataset.

The ranks exchange the samples, and each collates all of them, so a batch is padded exactly as in one process. That is
right only if a sample depends on its index alone. Where `dataset_state.py` sees that it may not, or the ranks get
different samples for one index, every rank fetches all rows.
"""

from __future__ import annotations

import copy
import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from fxshard.checks.digests import checksum
from fxshard.distributed.world import World
from fxshard.hooks.loading import Errand, Fetch, substitute_loaders, with_batches
from fxshard.integrations.dataset_state import DatasetState, all_generators
from fxshard.job import warn_once

_CHECK_EVERY = 64  # Batches. In those, all ranks fetch the first row too, and compare it.


class _Collate:
    """Marks a loader. Its `collate_fn` is what every library hands on when it builds that loader anew."""

    def __init__(self, collate: Callable[[list[Any]], Any], world: World) -> None:
        self.__wrapped__, self.world = collate, world
        self.obstacle = ""  # Why all ranks fetch all rows.
        self.generators = all_generators()

    def __call__(self, samples: list[Any]) -> Any:
        return self.__wrapped__(samples)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self.__wrapped__,)


def sharing_rows(loader: DataLoader[Any], world: World) -> Callable[[list[Any]], Any]:
    """Returns the `collate_fn` with which the ranks of `world` share the fetching for a loader that all iterate."""
    is_indexed = loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)
    if world.mesh.size == 1 or not is_indexed or isinstance(loader.collate_fn, _Collate):
        return loader.collate_fn
    substitute_loaders(_exchanging)
    return _Collate(loader.collate_fn, world)


def _exchanging(loader: DataLoader[Any]) -> DataLoader[Any]:
    if not isinstance(collate := loader.collate_fn, _Collate) or loader.batch_sampler is None:
        return loader
    return with_batches(loader, _Exchange(loader, collate), collate_fn=collate.__wrapped__)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickles a tensor's own elements. A row of a larger tensor would otherwise take all of that along."""
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        if type(value) is not torch.Tensor or value.requires_grad or not value.is_cpu:
            raise pickle.PicklingError(f"a sample holds a {type(value).__name__} that is not plain data")
        data = value.resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8).numpy()
        return _tensor, (data.tobytes(), value.dtype, tuple(value.shape))


def _tensor(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype).view(shape) if data else torch.empty(shape, dtype=dtype)


def _pickled(samples: list[Any]) -> bytes:
    _Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(samples)
    return buffer.getvalue()


class _Share(NamedTuple):
    indices: Sequence[Any]  # Of the whole batch.
    samples: bytes = b""
    first_row: int = 0  # A checksum, in the batches that are checked.
    obstacle: str = ""


@dataclass
class _FetchShare(Errand):
    indices: Sequence[Any]
    own: slice
    is_checked: bool

    def run(self, fetch: Fetch, state: Any) -> _Share:
        """The `DatasetState` comes in the place of `collate_fn`, which a worker gets together with the dataset."""
        if obstacle := state.obstacle():
            return _Share(self.indices, obstacle=obstacle)
        with state.watching() as changes:
            try:
                share = self._share(fetch)
            except Exception as error:  # If it is the dataset's, every rank will meet it again.
                share = _Share(self.indices, obstacle=f"of {error!r}")
        return _Share(self.indices, obstacle=changes[0]) if changes else share

    def _share(self, fetch: Fetch) -> _Share:
        samples = fetch(rows) if len(rows := self.indices[self.own]) else []
        if not self.is_checked:
            return _Share(self.indices, _pickled(samples))
        # It comes after the rank's own rows, so that state which is out of sight shows too.
        first = samples[:1] if samples and not self.own.start else fetch(self.indices[:1])
        return _Share(self.indices, _pickled(samples), checksum(_pickled(first)))


@dataclass
class _CollateShares(Errand):
    shares: list[bytes]

    def run(self, fetch: Fetch, collate: Callable[[list[Any]], Any]) -> Any:
        return collate([sample for share in self.shares for sample in pickle.loads(share)])


class _Epoch:
    """A batch sampler whose batches are set for each epoch, so that a loader with persistent workers can be kept."""

    items: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.items


class _Exchange:
    """A batch sampler that yields samples in place of indices. The loader's workers then only collate."""

    def __init__(self, loader: DataLoader[Any], collate: _Collate) -> None:
        self._loader, self._collate = loader, collate
        self._errands = _Epoch()
        # The loader is about to draw its workers' seed. Those that fetch get the same one, from a copy.
        generator = (loader.generator or torch.default_generator).clone_state()
        settings = {"generator": generator, "pin_memory": False, "in_order": True}
        state = DatasetState(loader.dataset, collate.generators)
        self._fetching = with_batches(loader, self._errands, collate_fn=state, **settings)

    def __len__(self) -> int:
        return len(self._loader.batch_sampler)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        return self._exchanged(iter(self._loader.batch_sampler))  # type: ignore[arg-type]

    def _shares_of(self, batches: Iterator[Any], started: list[Any]) -> Iterator[_FetchShare]:
        world = self._collate.world
        for number, indices in enumerate(map(list, batches)):
            started.append(indices)
            first, stop = (len(indices) * rank // world.mesh.size for rank in (world.number, world.number + 1))
            yield _FetchShare(indices, slice(first, stop), not number % _CHECK_EVERY)

    def _exchanged(self, batches: Iterator[Any]) -> Iterator[Any]:
        loader, collate, started = self._loader, self._collate, list[Any]()
        self._errands.items = self._shares_of(batches, started)
        # Only the ranks' comparison may show that a counter matters, after `DatasetState` has let its change stand.
        attributes = dict(getattr(loader.dataset, "__dict__", {}))
        for share in () if collate.obstacle else self._fetching:
            mine = share._replace(indices=[checksum(repr(share.indices))])
            shares = collate.world.gather_on_host(mine, "exchanges the rows of a batch")
            collate.obstacle = next((each.obstacle for each in shares if each.obstacle), "")
            if not collate.obstacle and len({(each.indices[0], each.first_row) for each in shares}) > 1:
                collate.obstacle = "the ranks get different samples for the same batch"
            if collate.obstacle:
                getattr(loader.dataset, "__dict__", {}).update(attributes)
                break
            del started[0]
            yield _CollateShares([each.samples for each in shares])
            attributes = dict(getattr(loader.dataset, "__dict__", {}))
        if collate.obstacle and not collate.world.number:
            warn_once(f"Every rank fetches all rows of a {type(loader.dataset).__name__}, because {collate.obstacle}.")
        yield from started
        yield from batches
