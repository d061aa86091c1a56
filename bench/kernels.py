"""Times each hand-written kernel beside its reference compiled by Inductor, on a GPU: `scripts/bench kernels`."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.functional import linear

from fxshard.kernels import cross_entropy, linear_cross_entropy, packing, put_rows


def _projected(hidden: torch.Tensor, weight: torch.Tensor, bias: None, *rest: Any) -> Any:
    return cross_entropy.statistics(linear(hidden, weight), *rest)


class Case(NamedTuple):
    operator: Any
    reference: Callable[..., Any]
    args: tuple[Any, ...]
    moved_bytes: int  # That any kernel must read and write. 0 if arithmetic bounds it.
    writes: bool = False  # To its first argument.

    def seconds(self) -> list[float]:
        """Of the operator, and of its reference under Inductor."""
        runs = (self.operator, torch.compile(self.reference, dynamic=False))
        return [_seconds(functools.partial(run, *self.args)) for run in runs]


def _seconds(run: Callable[[], Any]) -> float:
    from triton.testing import do_bench

    return do_bench(run, return_mode="median") / 1e3


def copy_bytes_per_second(nbytes: int = 1 << 30) -> float:
    """Read and written."""
    source, target = torch.empty(2, nbytes, dtype=torch.uint8, device="cuda")
    return 2 * nbytes / _seconds(lambda: target.copy_(source))


def cases(dtype: torch.dtype, device: str, rows: int) -> Iterator[Case]:
    def f(*shape: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    logits, target = f(rows, 32003), torch.randint(-1, 32003, (rows,), device=device)
    yield Case(cross_entropy.statistics_op, cross_entropy.statistics, (logits, target, None), logits.nbytes)
    peak, others = logits.amax(1).float(), f(3, rows, dtype=torch.float32)
    yield Case(
        cross_entropy.gradient_op, cross_entropy.gradient, (logits, target, None, peak, *others), 2 * logits.nbytes
    )
    width = min(1024, 16 * rows)
    projection = (f(rows, width) / 32, f(32003, width), None, target, None)
    yield Case(linear_cross_entropy.linear_statistics_op, _projected, projection, 0)
    pieces = [f(rows + 8 * index, 1024)[:, :512] for index in range(24 if rows > 64 else 2)]
    sizes = [piece.numel() for piece in pieces]
    moved = sum(sizes) * (dtype.itemsize + torch.float32.itemsize)
    yield Case(packing.pack_op, packing.pack, (pieces, torch.float32), moved)
    yield Case(packing.unpack_op, packing.unpack, (f(sum(sizes), dtype=torch.float32), sizes, dtype), moved)
    # Half of the rows are owned, and so are read and written.
    pages, slots = torch.arange(8 * rows, device=device).flip(0), torch.randint(2, (8 * rows,), device=device)
    written = (f(8 * rows, 2, 8, 128), [0, 1], [pages, slots], pages % 2 == 0, values := f(8 * rows, 8, 128))
    yield Case(put_rows.put_rows_in_place_op, put_rows.put_rows_, written, values.nbytes, writes=True)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU. `scripts/test` checks the kernels without one.")
    print(f"{torch.cuda.get_device_name()}, which copies {(speed := copy_bytes_per_second()) / 1e9:,.0f} GB/s")
    for dtype in (torch.float32, torch.bfloat16):
        for case in cases(dtype, "cuda", 4096):
            ours, theirs = case.seconds()
            share = f", {case.moved_bytes / ours / speed:.0%} of a copy's" if case.moved_bytes else ""
            print(f"{case.operator.name():44} {dtype!s:16} {1e3 * ours:8.3f} ms, {theirs / ours:.2f}x Inductor{share}")


if __name__ == "__main__":
    main()
