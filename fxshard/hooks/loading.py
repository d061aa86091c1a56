"""Hooks in `DataLoader`, which has no way to fetch a batch's samples in one place and collate them in another."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from fxshard.hooks.patching import wrap
from fxshard.job import per_job

Fetch = Callable[[Sequence[Any]], list[Any]]  # From indices to samples.


class Errand:
    """Stands in for a batch's indices, and says what a loader or its worker is to do in place of loading those."""

    def run(self, fetch: Fetch, collate: Callable[[list[Any]], Any]) -> Any:
        raise NotImplementedError

    def __setstate__(self, state: dict[str, Any]) -> None:
        _accept_errands()  # A worker that was spawned has no hooks yet.
        vars(self).update(state)


def _fetch(original: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
    if not isinstance(indices, Errand):
        return original(fetcher, indices)
    uncollated = _MapDatasetFetcher(fetcher.dataset, True, list, False)
    return indices.run(lambda rows: original(uncollated, rows), fetcher.collate_fn)


@per_job
def _accept_errands() -> None:
    wrap(_MapDatasetFetcher, "fetch", _fetch)


@per_job
def substitute_loaders(substitute: Callable[[DataLoader[Any]], DataLoader[Any]]) -> None:
    """Makes each loader iterate over its substitute. Libraries build loaders anew, so a subclass would be lost."""
    _accept_errands()

    def iterate(original: Callable[..., Any], loader: DataLoader[Any]) -> Iterator[Any]:
        return original(substitute(loader))

    wrap(DataLoader, "_get_iterator", iterate)


def with_batches(loader: DataLoader[Any], batches: Iterable[Any], **changes: Any) -> DataLoader[Any]:
    """Returns a plain loader with the settings of `loader`, whose batch sampler is `batches`."""
    twin = object.__new__(DataLoader)
    vars(twin).update(vars(loader), _iterator=None, batch_sampler=batches, **changes)  # It refuses assignments.
    return twin
