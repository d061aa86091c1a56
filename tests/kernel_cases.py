"""The hand-written kernels against their references, on odd shapes.

`python -m tests.kernel_cases` runs them in Triton's interpreter under TRITON_INTERPRET=1. Otherwise it builds them for
sm_80 and sm_90, with the very specialisations that a launch would ask for.
"""

import os
from unittest import mock

import torch

from fxshard.kernels import cross_entropy, packing, put_rows

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
FAR = 1 << 30  # As a stride, it takes offsets past 32 bits. The memory between is never touched.


def far_apart(rows, device):
    return torch.empty_strided(rows.shape, (FAR, 1), dtype=rows.dtype, device=device).copy_(rows)


def paged_arguments(dtype, device, window, key_width, value_width):
    """Requests that decode, that start and that go on with a prompt, for 6 query heads and 2 key heads."""
    rows, spans = [], []
    for past, count in [(70, 1), (0, 23), (0, 1), (3, 2), (9, 18)]:
        first, kept = len(rows), min(past, window - 1)
        rows += [*torch.randperm(90)[:kept].tolist(), *(~(len(spans) + token) for token in range(count))]
        stops = range(first + kept + 1, len(rows) + 1)
        spans += [(max(first, stop - window), stop, len(rows) + 1 - stop) for stop in stops]
    tokens = len(spans)
    sizes = [(6, tokens, key_width), (2, tokens, key_width), (2, tokens, value_width)]
    new = [torch.randn(size).to(device, dtype).transpose(0, 1) for size in sizes]
    cached = [torch.randn(90, 2, width).to(device, dtype) for width in (key_width, value_width)]
    return *new, *cached, *(torch.tensor(each, dtype=torch.int32, device=device) for each in (rows, spans)), 0.3


def cases(dtype, device="cpu"):
    """Each is an operator, its reference and their arguments."""

    def f(*shape, dtype=dtype):
        return torch.randn(shape).to(device, dtype)

    def i(*values):
        return torch.tensor(values, device=device)

    torch.manual_seed(0)
    masked, wide = f(3, 4200) * 8, torch.promote_types(dtype, torch.float32)
    masked[0, :4100], masked[1] = -torch.inf, -torch.inf
    far = [(far_apart(f(3, 37), device), i(0, -1, 36), None)] if dtype == torch.float16 else []
    for logits, target, smoothing in [
        (masked, i(4199, -1, 7), None),
        (f(3, 50)[:, 3:40], i(-1, 36, 0), f(37).double()),
        *far,
    ]:
        yield cross_entropy.statistics_op, cross_entropy.statistics, (logits, target, smoothing)
        rest = (logits.amax(1).to(wide).clamp(min=0), *(f(3, dtype=wide) for _ in range(3)))
        yield cross_entropy.gradient_op, cross_entropy.gradient, (logits, target, smoothing, *rest)

    pieces = [f(2100), f(5, 7, 3)[:, 2:5], f(), f(0, 3), f(4, 5).t(), *(logits for logits, _, _ in far)]
    yield packing.pack_op, packing.pack, (pieces, torch.float32)
    yield packing.unpack_op, packing.unpack, (f(2110, dtype=torch.float32), [3, 0, 2100, 7], dtype)
    if dtype == torch.float32:
        yield packing.pack_op, packing.pack, ([f(3) > 0 for _ in range(35)], torch.uint8)

    owned = i(True, False, True)
    for tensor, dims, indices, values in [
        (f(5, 3, 201), [0], [i(4, 0, 0)], f(3, 3, 201)),
        (f(3, 7, 5, 2).permute(1, 0, 3, 2), [1, 3], [i(2, 0, 1), i(0, 0, 4)], f(1, 2).expand(3, 7, 2)),
        (f(7), [0], [i(6, 0, 1)], f(3)),
        *((logits, [0], [i(2, 0, 1)], f(3, 37)) for logits, _, _ in far),
    ]:
        yield put_rows.put_rows_in_place_op, put_rows.put_rows_, (tensor, dims, indices, owned, values)
    yield put_rows.put_rows_op, put_rows.put_rows, (f(4, 3), [1], [i(0, 0, 0)], owned & False, f(3, 4))


def check(kernel, reference, args):
    first = args[0].clone() if isinstance(args[0], torch.Tensor) else args[0]
    expected = reference(first, *args[1:])
    torch.testing.assert_close((kernel(*args), args[0]), (expected, first))


def launcher(reference):
    return getattr(__import__(f"{reference.__module__}_triton", fromlist=["_"]), reference.__name__)


def build(capability, dtype):
    import triton
    from triton.backends.compiler import GPUTarget

    built, run = [], triton.runtime.JITFunction.run
    driver = mock.Mock(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    with mock.patch.object(
        triton.runtime.JITFunction, "run", lambda *args, **given: built.append(run(*args, **given | {"warmup": True}))
    ):
        for _, reference, args in cases(dtype):
            launcher(reference)(*args)
    assert all(kernel.asm["cubin"].startswith(b"\x7fELF") for kernel in built)
    assert all(f".target sm_{capability}" in kernel.asm["ptx"] for kernel in built)
    return {kernel.name for kernel in built}


if __name__ == "__main__":
    if os.environ.get("TRITON_INTERPRET") == "1":
        checked = [check(launcher(ref), ref, args) for dtype in DTYPES for _, ref, args in cases(dtype)]
        print(len(checked))
    else:
        print(*sorted(build(80, torch.float32) & build(90, torch.bfloat16)))
