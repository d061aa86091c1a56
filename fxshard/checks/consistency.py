"""Makes sure, at once and element by element, that a plain tensor is the same on every rank."""

from __future__ import annotations

import re
import weakref
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fxshard._torch.subclasses import is_made_of_parts, with_parts
from fxshard.checks.digests import checksum, stored_values
from fxshard.checks.entries import SAME_EVERYWHERE
from fxshard.distributed.naming import list_ranks
from fxshard.distributed.storage import Wrapper
from fxshard.distributed.world import World
from fxshard.errors import ShardingError
from fxshard.job import per_job

# Ranks fuse their kernels differently, so what each computed for itself may differ in its last bits.
_ROUNDING_STEPS = 64
_ADDRESS = re.compile(r"\d{7,}(_c\d+)?")  # Dynamo names some objects by their id.
Named = Sequence[tuple[str, Any]]


@per_job
def _exchanged() -> weakref.WeakKeyDictionary[World, tuple[set[Any], set[Any]]]:
    """Returns, for each world, the digests of this rank's values that were replaced and of those that it took."""
    return weakref.WeakKeyDictionary()


def _digest(value: Any) -> tuple[str, int]:
    if not isinstance(value, torch.Tensor):
        return (repr(value) if isinstance(value, int | float | str) else type(value).__name__), 0
    if value.is_meta:
        return f"{value.dtype}{list(value.shape)}", 0
    flat = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).resolve_conj().view(-1)
    return f"{value.dtype}{list(value.shape)}", zlib.crc32(flat.view(torch.uint8).numpy().data if flat.numel() else b"")


def _differing(values: Named, world: World, remedy: str) -> Iterator[tuple[str, torch.Tensor, list[int]]]:
    """Yields each tensor whose bits are not the first rank's everywhere, with the ranks where they are not."""
    if world.mesh.size == 1:
        return
    digests = [_digest(value) for _, value in values]

    def detail() -> str:
        return f" ({', '.join(f'{name} {kind}' for (name, _), (kind, _) in zip(values[:4], digests, strict=False))})"

    reports = dict(zip(world.ranks, world.gather(digests, "compares plain tensors", detail), strict=True))
    first = world.ranks[0]
    for rank, theirs in reports.items():
        if len(theirs) != len(reports[first]):
            raise ShardingError(f"ranks {first} and {rank} are not running the same graph. {remedy}")
    for index, (name, value) in enumerate(values):
        expected = reports[first][index]
        ranks = [rank for rank, theirs in reports.items() if theirs[index] != expected]
        for rank in ranks:
            if (kind := reports[rank][index][0]) != expected[0]:
                raise ShardingError(
                    f"{name} differs between ranks: {expected[0]} on rank {first}, {kind} on rank {rank}. {remedy}"
                )
        if ranks:
            yield name, value, ranks


def require_same(values: Named, world: World, remedy: str = SAME_EVERYWHERE) -> None:
    values = [(name, stored_values(value) if isinstance(value, torch.Tensor) else value) for name, value in values]
    for name, tensor, ranks in _differing(values, world, remedy):
        if not all(world.gather(_is_close(tensor.detach(), world.from_first(tensor)), "compares plain tensors")):
            raise ShardingError(
                f"{name} differs between ranks: the values on {list_ranks(ranks)} are not those on rank "
                f"{world.ranks[0]}. {remedy}"
            )


def are_reordered(names: Sequence[str], weights: Sequence[str], world: World) -> bool:
    """Returns whether the ranks' graphs take the same arguments in different orders. Raises if the weights differ."""
    names, weights = ([_ADDRESS.sub("", name) for name in group] for group in (names, weights))
    mine = checksum(list(names)), checksum(sorted(names)), checksum(sorted(weights))
    ordered, unordered, of_weights = map(set, zip(*world.gather(mine, "meets a new graph"), strict=True))
    if len(of_weights) > 1:
        reports = world.gather(sorted(weights), "names the weights of a graph")
        rank, theirs = next(pair for pair in zip(world.ranks, reports, strict=True) if pair[1] != reports[0])
        raise ShardingError(
            f"ranks {world.ranks[0]} and {rank} traced different graphs, of which only one uses "
            f"{min(set(theirs) ^ set(reports[0]), default='a weight twice')}. Every rank must call the same modules in "
            "the same order: sort any set of them, and seed any choice between them."
        )
    return len(ordered) > 1 and len(unordered) == 1


def take_first_ranks(tensors: Named, world: World) -> None:
    """Overwrites the tensors with the first rank's values, as DDP does with parameters and buffers."""
    tensors = [pair for pair in with_parts(tensors) if not (is_made_of_parts(pair[1]) or isinstance(pair[1], Wrapper))]
    for name, tensor, _ in _differing(tensors, world, "Build the same model on every rank."):
        first, (replaced, taken) = world.from_first(tensor), _exchanged().setdefault(world, (set(), set()))
        is_swapped, mine, theirs = False, _digest(tensor), _digest(first)
        if mine != theirs and (first != first.flatten()[0]).any():  # Constants may be equal by chance.
            is_swapped = (mine in taken or theirs in replaced) and (mine, theirs) not in taken
            replaced.add(mine)
            taken.update([theirs, (mine, theirs)])
        if any(world.gather(is_swapped, "compares plain tensors")):
            raise ShardingError(
                f"{name} has the values that another rank had for another tensor, so the ranks visit their modules in "
                "different orders, and have mixed them up. Sort any set of modules, and load the weights again."
            )
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(first)


def _is_close(mine: torch.Tensor, first: torch.Tensor) -> bool:
    if not mine.is_floating_point():
        return torch.equal(mine, first)
    steps = _ROUNDING_STEPS if mine.element_size() >= 4 else 2
    scale = float(first.nan_to_num(0.0, 0.0, 0.0).abs().median())
    tolerance = steps * torch.finfo(mine.dtype).eps
    return torch.allclose(mine, first, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
