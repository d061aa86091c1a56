"""Sends each token to the ranks of its experts, and the results back.

None is dropped, so how many a rank receives depends on the routing, and the host has to read those counts. It does so
once, for both passes. On a GPU a rank's experts form two *waves*, and the rows of one travel while the other computes.
"""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from fxshard.distributed import transport
from fxshard.ir.ops import waves_of_experts

_Ids = Callable[[], torch.Tensor]  # Gives the expert of each row.


class _Hop(NamedTuple):
    """Along one mesh axis."""

    order: torch.Tensor  # The rows to send, by receiver.
    sent: list[int]
    received: list[int]
    group: str


@functools.lru_cache(maxsize=64)
def _table(numbers: tuple[int, ...], device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.tensor(numbers, device=device)


def _counts(ids: torch.Tensor, experts: int) -> torch.Tensor:
    ones = torch.ones_like(ids, dtype=torch.int32)
    return ones.new_zeros(experts + 1).scatter_add_(0, ids, ones)[:experts]


class Wave:
    """The way from pairs of a token and a choice to rows that are sorted by some of this rank's experts.

    Its generators yield whenever rows are under way.
    """

    def __init__(self, arriving: _Ids, experts: range, hops: Sequence[_Hop] = ()) -> None:
        """`arriving` counts from the first of `experts`. It is called late, as the GPU idles until rows are sent."""
        self.experts, self.count = slice(experts.start, experts.stop), len(experts)
        self._arriving, self._hops = arriving, hops

    @functools.cached_property
    def _sorted(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self._arriving().sort(stable=True)

    @property
    def ids(self) -> torch.Tensor:
        return self._sorted[0]

    @functools.cached_property
    def ends(self) -> torch.Tensor:
        return _counts(self.ids, self.count).cumsum(0, dtype=torch.int32)

    @functools.cached_property
    def stretches(self) -> list[slice]:
        """The rows of each expert. The host waits for them."""
        ends = self.ends.tolist() if len(self.ids) else [0] * self.count
        return list(itertools.starmap(slice, itertools.pairwise([0, *ends])))

    @property
    def pairs(self) -> int:
        """How many of this rank's pairs it fills in."""
        return len(self._hops[0].order if self._hops else self.ids)

    def there(self, rows: torch.Tensor, repeats: int = 1) -> Generator[None, None, torch.Tensor]:
        """Sends rows to their experts' ranks. Each row stands for `repeats` pairs."""
        for order, sent, received, group in self._hops:
            rows = transport.all_to_all_single(rows.index_select(0, order // repeats), received, sent, group)
            yield
            rows, repeats = transport.wait_tensor(rows), 1
        return rows.index_select(0, self._sorted[1] // repeats)

    def back(self, rows: torch.Tensor, of_pairs: torch.Tensor) -> Iterator[None]:
        """Sends results back into `of_pairs`. It writes to `rows`."""
        if not self._hops:
            rows.masked_fill_((self.ids >= self.count)[:, None], 0)
        order = self._sorted[1]
        for hop in reversed(self._hops):
            rows = torch.empty_like(rows).index_copy_(0, order, rows)
            rows, order = transport.all_to_all_single(rows, hop.sent, hop.received, hop.group), hop.order
            yield
            rows = transport.wait_tensor(rows)
        of_pairs.index_copy_(0, order, rows)


def in_turns(jobs: Iterable[Iterator[None]]) -> None:
    """Runs each job until it yields, and then the next one."""
    collections.deque(itertools.zip_longest(*jobs), maxlen=0)


def waves_for(
    choices: torch.Tensor, local: int, held: Sequence[int], owners: Sequence[int], groups: Sequence[str]
) -> list[Wave]:
    """Exchanges the counts of tokens. For each of the `groups` in turn, `owners` has the rank of every expert."""
    ids, device = choices.reshape(-1), choices.device
    if not groups:
        return [Wave(lambda: ids, range(local))]
    experts = len(owners) // len(groups)
    along = [tuple(owners[first : first + experts]) for first in range(0, len(owners), experts)]
    numbers = _wave_numbers(tuple(along), device.type)
    count, wave_of = max(numbers) + 1, _table((*numbers, -1), device)
    members = wave_of[:experts] == torch.arange(count, device=device)[:, None]
    arriving: list[_Ids] = [functools.partial(ids.masked_fill, wave_of[ids] != n, experts) for n in range(count)]
    routes: list[list[_Hop]] = [[] for _ in arriving]
    for group, owner in zip(groups, along, strict=True):
        for number, (hop, arrived) in enumerate(_hops([find() for find in arriving], members, owner, group)):
            routes[number].append(hop)
            arriving[number] = arrived

    def local_ids(arrived: _Ids, first: int) -> torch.Tensor:
        return torch.searchsorted(_table(tuple(held), device), arrived()) - first

    borders = [bisect.bisect_left(held, number, key=numbers.__getitem__) for number in range(count + 1)]
    return [
        Wave(functools.partial(local_ids, arrived, first), range(first, stop), hops)
        for arrived, (first, stop), hops in zip(arriving, itertools.pairwise(borders), routes, strict=True)
    ]


@functools.lru_cache(maxsize=64)
def _wave_numbers(along: tuple[tuple[int, ...], ...], device_type: str) -> tuple[int, ...]:
    """Returns the wave of each expert. It follows from the owners alone, so all ranks agree on it."""
    homes, seen, numbers = list(zip(*along, strict=True)), collections.Counter[tuple[int, ...]](), []
    sizes = collections.Counter(homes)
    for home in homes:
        numbers.append(seen[home] * waves_of_experts(sizes[home], device_type) // sizes[home])
        seen[home] += 1
    return tuple(numbers)


def _hops(
    waves: Sequence[torch.Tensor], members: torch.Tensor, owners: tuple[int, ...], group: str
) -> list[tuple[_Hop, _Ids]]:
    """Returns for the experts of each wave's rows its hop, and the experts of the rows that will arrive."""
    ranks, experts, device = max(owners) + 1, len(owners), members.device
    owner, peers = _table((*owners, ranks), device), torch.arange(ranks, device=device)
    outgoing = _counts(torch.cat(list(waves)), experts) * (owner[:experts] == peers[:, None])
    incoming = transport.wait_tensor(transport.all_to_all_single(outgoing, [1] * ranks, [1] * ranks, group))
    counts = torch.stack([outgoing, incoming]) * members[:, None, None]  # By wave, direction, rank and expert.
    orders = [(owner[ids] * experts + ids).argsort(stable=True) for ids in waves]
    each = torch.arange(experts, device=device).repeat(ranks)
    # Copied zeros stay zeros in a dry run whose kernels compute nothing, so that no rows travel there.
    totals = _table((0,) * len(waves) * 2 * ranks, device).clone().view(-1, 2, ranks).add_(counts.sum(3)).tolist()
    return [
        (
            _Hop(order[: sum(sent)], sent, received, group),
            functools.partial(each.repeat_interleave, of_wave[1].view(-1), output_size=sum(received)),
        )
        for order, (sent, received), of_wave in zip(orders, totals, counts, strict=True)
    ]
