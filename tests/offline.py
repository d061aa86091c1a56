"""The pipeline's stages in one process, with no ranks."""

import torch

from fxshard.capture import capture
from fxshard.compiler.binding import bind
from fxshard.cost.hardware import default_hardware
from fxshard.cost.model import CostModel
from fxshard.distributed.pieces import Rank
from fxshard.layout import Layout, Mesh
from fxshard.lowering.trace import local_geometry, lower
from fxshard.planner.memory import Budget
from fxshard.planner.progress import Progress
from fxshard.planner.solver import Boundary, MemoryConstrainedSearch


def mesh_of(*shape):
    return Mesh(shape, ("x", "y", "z")[: len(shape)])


def capture_module(module, args):
    signature = bind(args, range(len(args)), ()).signature(args, ())
    return capture(module, signature, resolve_mark=None).graph


def graph_of(function, *args, **kwargs):
    """The global graph of a function, and the tensors that are its inputs."""
    found = []

    def backend(module, inputs):
        def run(*tensors):
            found.append((capture_module(module, tensors), tensors))
            return module(*tensors)

        return run

    torch.compiler.reset()
    torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(*args, **kwargs)
    return found[0]


def boundary_of(graph, tensors, mesh):
    """As for a model: parameters are free, and all else is plain."""
    is_parameter = [isinstance(tensor, torch.nn.Parameter) for tensor in tensors]
    return Boundary(
        tuple(
            None if free else Layout.replicated(g.value.shape, mesh.ndim)
            for g, free in zip(graph.inputs, is_parameter, strict=True)
        ),
        tuple(Layout.replicated(output.value.shape, mesh.ndim) for output in graph.outputs),
        frozenset(at for at, given in enumerate(graph.inputs) if is_parameter[at] and given.gradient is not None),
    )


def plan_of(graph, tensors, mesh, hardware=None):
    costs = CostModel(mesh, hardware or default_hardware("cpu"))
    return (
        MemoryConstrainedSearch(graph, boundary_of(graph, tensors, mesh), costs, Budget(), Progress())
        .find("ilp", 0)
        .plan
    )


def lower_for(graph, plan, mesh, coordinate, group_names, decompositions=None):
    rank = Rank(mesh, coordinate, group_names)
    geometries = [
        local_geometry(given, layout, rank) for given, layout in zip(graph.inputs, plan.assignment.inputs, strict=True)
    ]
    return lower(graph, plan, rank, geometries, decompositions)
