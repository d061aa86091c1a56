"""How the arguments and results of a Dynamo graph relate to the inputs and outputs of its global graph.

The global graph sees one *root* for each piece of memory. Everything that aliases a root is a `View` of it: arguments
are replayed inside the trace and results after the call, so that AOTAutograd never meets an alias.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import torch

from fxshard._torch.tensors import view_base
from fxshard.ir.geometry import Geometry, replay, view_steps
from fxshard.ir.graph import Value

aten = torch.ops.aten
Tracking = Literal["attached", "no_grad", "detached"]


@dataclass(frozen=True)
class Root:
    geometry: Geometry
    device: torch.device
    requires_grad: bool = False
    is_leaf: bool = True
    is_parameter: bool = False
    gradient_dtype: torch.dtype | None = None  # Unless it is the tensor's own.
    is_quantized: bool = False  # It holds a weight's codes, scales or table.

    @staticmethod
    def dense(value: Value) -> Root:
        return Root(Geometry.dense(value.shape, value.dtype), value.device)

    def fake(self) -> torch.Tensor:
        """Returns a fake tensor like this root. Call it under a fake mode."""
        tensor = self.geometry.empty(self.device)
        if self.is_leaf or not self.requires_grad:
            return tensor.requires_grad_(self.requires_grad)
        with torch.enable_grad():
            return _NonLeaf.apply(torch.empty((), requires_grad=True), [tensor])


class _NonLeaf(torch.autograd.Function):
    """Gives a tensor a history, whatever its strides, so that writing to it is allowed."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, boxed: list[torch.Tensor]) -> torch.Tensor:
        return boxed[0]


@dataclass(frozen=True)
class View:
    root: int
    geometry: Geometry | None = None  # With the root's start as offset 0. None stands for the root itself.
    tracking: Tracking = "attached"

    def of(self, root: torch.Tensor) -> torch.Tensor:
        if self.geometry is None:
            return root
        with torch.set_grad_enabled(self.tracking != "no_grad"):
            return make_view(root.detach() if self.tracking == "detached" else root, self.geometry)


@dataclass(frozen=True)
class Constant:
    value: Any
    is_wrapped: bool = False  # Dynamo passes it as a 0-d tensor.


@dataclass(frozen=True)
class Signature:
    roots: tuple[Root, ...]
    arguments: tuple[View | Constant, ...]

    @property
    def geometries(self) -> list[Geometry]:
        return [root.geometry for root in self.roots]


def make_view(root: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """Returns a new tensor over the memory of `root`, at `geometry` counted from the start of `root`."""
    # Unlike `view(dtype)`, these two pass gradients on.
    if root.is_complex() and geometry.dtype == root.dtype.to_real():
        return make_view(torch.view_as_real(root), geometry)
    if geometry.dtype.is_complex and geometry.dtype.to_real() == root.dtype and not root.storage_offset() % 2:
        shape, strides, offset, _ = geometry
        pairs = Geometry((*shape, 2), (*(2 * stride for stride in strides), 1), 2 * offset, root.dtype)
        real = make_view(root, pairs)
        if not any(stride % 2 for stride in real.stride()[:-1]):
            return torch.view_as_complex(real)
    base = Geometry.of(root)
    wanted = geometry.shifted(-base.byte_range[0])
    if base.covers(wanted):
        steps = view_steps(base, wanted) or [(aten.alias.default, ())]
        # Functionalization can write through `as_strided` only if it is the sole step.
        if steps[-1][0] != aten.as_strided.default or wanted.dtype != base.dtype:
            return replay(root, steps)
    typed = root if wanted.dtype == base.dtype else root.view(wanted.dtype)
    return typed.as_strided(wanted.shape, wanted.strides, wanted.offset)


def tracking_of(tensor: torch.Tensor, root: torch.Tensor) -> Tracking:
    if tensor.requires_grad:
        return "no_grad" if tensor.grad_fn is None else "attached"
    # A later write of values that have a gradient gives one to the base too, unless the view was detached.
    base = view_base(tensor)
    is_tied = base is not None and (base is root or base is view_base(root)) and not root.requires_grad
    return "attached" if is_tied else "detached"
