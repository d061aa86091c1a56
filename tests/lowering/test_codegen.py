"""The order in which ranks compile."""

import functools
from types import SimpleNamespace

import torch

from fxshard.lowering import codegen


def test_the_ranks_of_a_host_begin_at_different_parts_and_each_gets_all():
    def compile_part(order, number):
        order.append(number)
        return number

    orders = []
    for rank in range(4):
        orders.append(order := [])
        graphs = [([functools.partial(compile_part, order, n) for n in parts], None) for parts in ((0, 1, 2), (3,))]
        assert codegen._compiled(graphs, SimpleNamespace(number=rank, ranks_on_host=2)) == [
            ([0, 1, 2], None),
            ([3], None),
        ]
    assert orders == [[0, 1, 2, 3], [2, 3, 0, 1]] * 2


def test_a_fused_graph_that_launches_nothing_can_be_called_often():
    run, x = torch.compile(lambda x: x.detach(), backend="fxshard"), torch.ones(3)
    assert all(run(x).equal(x) for _ in range(5))
