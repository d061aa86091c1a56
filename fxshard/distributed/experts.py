"""One rank's part of a mixture of experts: it sends each token to its experts' ranks, and gets the results back.

None is dropped, so how many a rank receives depends on the routing, and the host has to read those counts. Graphs have
fixed shapes. So what forward keeps of the received rows is a *carrier*: a tensor of the shape that even routing would
give, with strides of zero, over memory that holds the real rows.
"""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fxshard._torch.operators import grouped_product
from fxshard.distributed import transport
from fxshard.errors import ShardingError
from fxshard.ir.recipes import recipe_function


class _Hop(NamedTuple):
    """Along one mesh axis."""

    order: torch.Tensor  # The rows to send, by receiver.
    rows: int  # Before it, with those that are not sent.
    sent: list[int]
    received: list[int]
    group: str


@functools.lru_cache(maxsize=64)
def _table(numbers: tuple[int, ...], device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.tensor(numbers, device=device)


def _exchange(rows: torch.Tensor, received: Sequence[int], sent: Sequence[int], group: str) -> torch.Tensor:
    return transport.wait_tensor(transport.all_to_all_single(rows, received, sent, group))


def _counts(ids: torch.Tensor, experts: int) -> torch.Tensor:
    ones = torch.ones_like(ids, dtype=torch.int32)
    return ones.new_zeros(experts + 1).scatter_add_(0, ids, ones)[:experts]


class _Routing:
    """The way from pairs of a token and a choice to rows that are sorted by this rank's experts."""

    def __init__(
        self, choices: torch.Tensor, local: int, held: Sequence[int], owners: Sequence[int], groups: Sequence[str]
    ) -> None:
        ids, self._hops, experts = choices.reshape(-1), list[_Hop](), len(owners) // max(1, len(groups))
        for number, group in enumerate(groups):
            ids = self._hop(ids, tuple(owners[number * experts : (number + 1) * experts]), group)
        if groups:
            ids = torch.searchsorted(_table(tuple(held), ids.device), ids)
        self.ids, self._order = ids.sort(stable=True)
        self.ends, self._experts = _counts(self.ids, local).cumsum(0, dtype=torch.int32), local

    def _hop(self, ids: torch.Tensor, owners: tuple[int, ...], group: str) -> torch.Tensor:
        """Returns the experts of the rows that will arrive."""
        ranks, experts = max(owners) + 1, len(owners)
        owner, peers = _table((*owners, ranks), ids.device), torch.arange(ranks, device=ids.device)
        outgoing = _counts(ids, experts) * (owner[:experts] == peers[:, None])
        incoming = _exchange(outgoing, [1] * ranks, [1] * ranks, group)
        # Copied zeros stay zeros in a dry run whose kernels compute nothing, so that no rows travel there.
        totals = _table((0,) * 2 * ranks, ids.device).clone().view(2, ranks)
        sent, received = totals.add_(torch.stack([outgoing, incoming]).sum(2)).tolist()
        order = (owner[ids] * experts + ids).argsort(stable=True)
        self._hops.append(_Hop(order[: sum(sent)], len(ids), sent, received, group))
        each = torch.arange(experts, device=ids.device).repeat(ranks)
        return each.repeat_interleave(incoming.view(-1), output_size=sum(received))

    def there(self, rows: torch.Tensor, repeats: int = 1) -> torch.Tensor:
        """Sends rows to their experts' ranks. Each row stands for `repeats` pairs of a token and an expert."""
        for hop in self._hops:
            rows, repeats = _exchange(rows.index_select(0, hop.order // repeats), hop.received, hop.sent, hop.group), 1
        return rows.index_select(0, self._order // repeats)

    def back(self, rows: torch.Tensor) -> torch.Tensor:
        """Sends results back, with zeros for pairs that no rank here has computed. It writes to `rows`."""
        if not self._hops:
            rows.masked_fill_((self.ids >= self._experts)[:, None], 0)
        rows = torch.empty_like(rows).index_copy_(0, self._order, rows)
        for hop in reversed(self._hops):
            returned = _exchange(rows, hop.sent, hop.received, hop.group)
            blank = rows.new_empty if len(hop.order) == hop.rows else rows.new_zeros
            rows = blank((hop.rows, rows.shape[1])).index_copy_(0, hop.order, returned)
        return rows

    @functools.cached_property
    def _stretches(self) -> list[slice]:
        ends = self.ends.tolist() if len(self.ids) else [0] * self._experts
        return list(itertools.starmap(slice, itertools.pairwise([0, *ends])))

    def product(self, rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """Rows after the last expert's are left uninitialised."""
        if (result := grouped_product(rows, weight, self.ends)) is None:
            result = rows.new_empty((len(rows), weight.shape[2]))
            for matrix, stretch in zip(weight, self._stretches, strict=True):
                torch.mm(rows[stretch], matrix, out=result[stretch])
        return result if bias is None else result.add_(F.pad(bias, (0, 0, 0, 1))[self.ids])

    def weight_gradient(self, rows: torch.Tensor, gradient: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        if _is_transposed(weight):
            return self.weight_gradient(gradient, rows, weight.mT).mT
        if (result := grouped_product(rows.mT, gradient, self.ends)) is None:
            result = rows.new_empty(weight.shape)
            for matrix, stretch in zip(result, self._stretches, strict=True):
                torch.mm(rows[stretch].mT, gradient[stretch], out=matrix)
        return result

    def bias_gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        sums = gradient.new_zeros(
            (self._experts + 1, gradient.shape[1]), dtype=torch.promote_types(gradient.dtype, torch.float32)
        )
        return sums.index_add_(0, self.ids, gradient.to(sums.dtype))[:-1].to(gradient.dtype, copy=True)


def _is_transposed(weight: torch.Tensor) -> bool:
    return weight.stride(1) < weight.stride(2)


class _Activation:
    def __init__(self, text: str) -> None:
        self._segments, self._is_interleaved, forward, backward = json.loads(text)
        self._forward, self._backward = recipe_function(forward), recipe_function(backward)

    def _cut(self, hidden: torch.Tensor) -> Sequence[torch.Tensor]:
        width = hidden.shape[1] // self._segments
        shape = (width, self._segments) if self._is_interleaved else (self._segments, width)
        return hidden.unflatten(1, shape).unbind(1 + self._is_interleaved)

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._forward(self._cut(hidden))[0].contiguous()

    def gradient(self, of_result: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        return torch.stack(self._backward([of_result, *self._cut(hidden)]), 1 + self._is_interleaved).flatten(1)


def _kept(rows: torch.Tensor, choices: torch.Tensor, is_dispatched: bool) -> torch.Tensor:
    shape = (*choices.shape, rows.shape[1])
    if not is_dispatched:
        return rows.view(shape)
    return (rows if len(rows) else rows.new_empty((1, rows.shape[1]))).as_strided(shape, (0, 0, 0))


def _carried(carrier: torch.Tensor, rows: int, is_dispatched: bool) -> torch.Tensor:
    width = carrier.shape[2]
    if not is_dispatched:
        return carrier.reshape(rows, width)
    if any(size > 1 and stride for size, stride in zip(carrier.shape, carrier.stride(), strict=True)):
        raise ShardingError(
            "a hook has copied what the experts saved for backward, which loses rows. Remove the saved-tensor hook, "
            "such as save_on_cpu, from around this compiled call."
        )
    return carrier.as_strided((rows, width), (width, 1))


def _forward(
    tokens: torch.Tensor,
    choices: torch.Tensor,
    up: torch.Tensor,
    down: torch.Tensor,
    up_bias: torch.Tensor | None,
    down_bias: torch.Tensor | None,
    activation: str,
    *way: Any,
) -> tuple[torch.Tensor, ...]:
    routing = _Routing(choices, len(up), *way)
    received = routing.there(tokens, repeats=choices.shape[1])
    hidden = routing.product(received, up, up_bias)
    rows = routing.back(routing.product(_Activation(activation)(hidden), down, down_bias))
    return rows.unflatten(0, choices.shape), *(_kept(kept, choices, bool(way[-1])) for kept in (received, hidden))


def _backward(
    gradient: torch.Tensor,
    choices: torch.Tensor,
    up: torch.Tensor,
    down: torch.Tensor,
    received: torch.Tensor,
    hidden: torch.Tensor,
    activation: str,
    wanted: Sequence[bool],
    *way: Any,
) -> list[torch.Tensor]:
    routing, activate = _Routing(choices, len(up), *way), _Activation(activation)
    of_rows = routing.there(gradient.flatten(0, 1))
    received, hidden = (_carried(carrier, len(of_rows), bool(way[-1])) for carrier in (received, hidden))
    of_hidden = activate.gradient(routing.product(of_rows, down.mT), hidden)
    of_weights = (
        lambda: routing.weight_gradient(received, of_hidden, up),
        lambda: routing.weight_gradient(activate(hidden), of_rows, down),
        lambda: routing.bias_gradient(of_hidden),
        lambda: routing.bias_gradient(of_rows),
    )
    of_pairs = routing.back(routing.product(of_hidden, up.mT)).unflatten(0, choices.shape)
    return [of_pairs, *(compute() for compute in itertools.compress(of_weights, wanted))]


_library = torch.library.Library("fxshard", "IMPL")
_library.impl("experts_of_shard", _forward, "CompositeExplicitAutograd")
_library.impl("experts_of_shard_backward", _backward, "CompositeExplicitAutograd")
_library.impl("experts", lambda *args: _forward(*args, [], [], []), "CompositeExplicitAutograd")
_library.impl("experts_backward", lambda *args: _backward(*args, [], [], []), "CompositeExplicitAutograd")
