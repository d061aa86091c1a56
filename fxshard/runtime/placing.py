"""Finds the stages for the weights of a graph that is only a part of its model, as after a graph break."""

from __future__ import annotations

import logging
from collections.abc import Mapping

import torch

from fxshard._torch.dynamo import outermost_module
from fxshard.compiler.context import CompileContext
from fxshard.distributed.naming import user_line
from fxshard.distributed.world import World
from fxshard.job import per_job
from fxshard.planner.pipeline.homes import homes_of
from fxshard.runtime.enclosing import ENCLOSING

_log = logging.getLogger("fxshard")


def stages_for(weights: Mapping[int, torch.Tensor], context: CompileContext, world: World) -> dict[int, int]:
    """Returns a stage for each key of a graph's `weights`, or nothing if the graph is to be cut by itself."""
    axis, model, ids = context.options.pipeline, outermost_module(), set(map(id, weights.values()))
    if not weights or world.mesh.axes.get(axis or "", 1) == 1:
        return {}
    passed = {} if (enclosing := ENCLOSING.get()) is None else enclosing.tensors()
    passed = {name: tensor for name, tensor in passed.items() if isinstance(tensor, torch.nn.Parameter)}
    owners = (passed, {} if model is None else dict(model.named_parameters()))
    named = max((owner for owner in owners if ids <= set(map(id, owner.values()))), key=len, default={})
    names = {id(weight): name for name, weight in named.items()}
    nbytes = {name: weight.nbytes for name, weight in named.items()}
    homes = homes_of(nbytes, {names[key] for key in ids & names.keys()}, axis, world.mesh)
    if (homes or (context.staged_weights and context.staged_weights.isdisjoint(ids))) and not world.number:
        _warn(bool(homes))
    context.staged_weights |= ids
    return {key: homes[names[id(weight)]] for key, weight in weights.items()} if homes else {}


@per_job
def _warn(is_placed: bool) -> None:
    _log.warning(
        "%s: the model runs as several graphs, so its stages wait for each other between those%s. Graph breaks, "
        "control flow and local_map each end a graph.",
        user_line(),
        "" if is_placed else ", and may hold uneven shares of its weights",
    )
