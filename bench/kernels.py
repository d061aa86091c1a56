"""Times each hand-written kernel beside its reference compiled by Inductor, on a GPU: `scripts/bench kernels`."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.functional import linear

from fxshard.kernels import cross_entropy, linear_cross_entropy, packing, put_rows


def _projected(hidden: torch.Tensor, weight: torch.Tensor, bias: None, *rest: Any) -> Any:
    return cross_entropy.statistics(linear(hidden, weight), *rest)


def cases(dtype: torch.dtype, device: str, rows: int) -> Iterator[tuple[Any, Callable[..., Any], tuple[Any, ...]]]:
    def f(*shape: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    logits, target = f(rows, 32003), torch.randint(-1, 32003, (rows,), device=device)
    yield cross_entropy.statistics_op, cross_entropy.statistics, (logits, target, None)
    peak, others = logits.amax(1).float(), f(3, rows, dtype=torch.float32)
    yield cross_entropy.gradient_op, cross_entropy.gradient, (logits, target, None, peak, *others)
    yield (
        linear_cross_entropy.linear_statistics_op,
        _projected,
        (f(rows, 1024) / 32, f(32003, 1024), None, target, None),
    )
    pieces = [f(64 + 8 * index, 1024)[:, :512] for index in range(24)]
    yield packing.pack_op, packing.pack, (pieces, torch.float32)
    sizes = [piece.numel() for piece in pieces]
    yield packing.unpack_op, packing.unpack, (f(sum(sizes), dtype=torch.float32), sizes, dtype)
    pages, slots = torch.randperm(1024, device=device)[:64], torch.randint(16, (64,), device=device)
    written = (f(1024, 16, 8, 128), [0, 1], [pages, slots], pages % 2 == 0, f(64, 8, 128))
    yield put_rows.put_rows_in_place_op, put_rows.put_rows_, written


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU. `scripts/test` checks the kernels without one.")
    from triton.testing import do_bench

    print(torch.cuda.get_device_name())
    for dtype in (torch.float32, torch.bfloat16):
        for operator, reference, args in cases(dtype, "cuda", 4096):
            runs = (operator, torch.compile(reference, dynamic=False))
            ours, theirs = (do_bench(functools.partial(run, *args)) for run in runs)
            print(f"{operator.name():44} {dtype!s:16} {ours:8.3f} ms, {theirs / ours:.2f}x Inductor's speed")


if __name__ == "__main__":
    main()
