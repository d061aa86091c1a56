"""Further programs of the same kinds. See check.py."""

import torch
import torch.nn.functional as F


def case_diagonal_and_unfolded_writes():
    """Views that no slices express still reach their base."""

    def fn(a, windows):
        a.diagonal().mul_(3)
        a.unfold(0, 2, 3).add_(1)
        return windows.sum(-1)

    x = torch.randn(7, 5)
    return fn, (x, x.unfold(1, 3, 1))


def case_arguments_swap_values():
    """Each write reads the other argument's old value."""

    def fn(a, b):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)
        return old

    return fn, (torch.randn(5, 4), torch.randn(5, 4))


def case_write_from_own_transpose():
    """A whole-tensor write whose source reads other elements of its destination."""

    def fn(a, b):
        a.copy_(a.t() + 1)
        b.add_(b.flip(0))

    return fn, (torch.randn(5, 5), torch.randn(7, 3))


def case_copy_after_an_indexed_write():
    """A clone of the new value is not the argument, although the write happens in place."""

    def fn(a, rows):
        a[rows] = 1.0
        return a.clone()

    return fn, (torch.randn(7, 3), torch.tensor([6, 0]))


def case_out_arguments():
    """`out=` writes through a view, and resizes an empty tensor."""

    def fn(a, b, c):
        torch.mm(a, a.t(), out=b[1:6])
        return torch.add(a, 1, out=torch.empty(0)), torch.max(a, 1, out=(c, torch.empty(5, dtype=torch.int64)))

    return fn, (torch.randn(5, 4), torch.randn(7, 5), torch.randn(5))


def case_write_through_data():
    """A write that autograd does not see, before a use that it does."""

    def fn(w, x):
        w.data.clamp_(-0.5, 0.5)
        with torch.no_grad():
            w[0].zero_()
        return x @ w

    return fn, (torch.randn(4, 5, requires_grad=True), torch.randn(3, 4))


def case_complex_and_bytes():
    """Aliases whose elements have other sizes."""

    def fn(a, pairs, octets):
        pairs.mul_(1j)
        octets[:, ::4].zero_()
        return a * 2

    x = torch.randn(5, 4)
    return fn, (x, x.view(torch.complex64), x.view(torch.uint8))


def case_row_of_an_expanded_argument():
    """A write to one row of a broadcast view changes them all."""

    def fn(wide):
        wide[0].add_(1)
        return wide * 2

    return fn, (torch.randn(1, 5).expand(3, 5),)


def case_results_that_alias_each_other():
    """Views of one fresh tensor stay connected across a graph break."""

    def fn(a):
        h = a * 2
        top, column = h[:3], h.t()[1]
        torch._dynamo.graph_break()
        top.add_(1)
        return h, column

    return fn, (torch.randn(5, 4, requires_grad=True),)


def case_exchanged_memory():
    """set_ and resize_ change what an argument is."""

    def fn(a, b, c):
        a.set_(b)
        a.add_(1)
        c.resize_(3, 4)
        return b * 2, c + 1

    return fn, (torch.randn(5, 4)[:], torch.randn(5, 4), torch.randn(5, 4)[:])


def case_masked_and_reduced_writes():
    """Writes whose rows depend on data, or that combine with what is there."""

    def fn(a, b, index):
        a[a > 0] *= 2
        a.masked_scatter_(b > 0, b)
        b.scatter_reduce_(0, index, a, "amax")
        b.index_fill_(1, index[0, :1] % 3, 4.0)

    return fn, (torch.randn(5, 3), torch.randn(5, 3), torch.tensor([[4, 0, 2], [4, 1, 2]]))


def case_renormalised_embedding():
    """A lookup that also writes to its table."""

    def fn(table, ids):
        return F.embedding(ids, table, max_norm=0.5)

    return fn, (torch.randn(7, 4, requires_grad=True), torch.tensor([6, 0, 6]))


def case_channels_last():
    """Memory formats pass through a convolution and a write."""

    def fn(x, w):
        x.relu_()
        return F.conv2d(x, w).contiguous(memory_format=torch.channels_last), x

    return fn, (torch.randn(2, 5, 5, 3).permute(0, 3, 1, 2), torch.randn(4, 3, 2, 2, requires_grad=True))
