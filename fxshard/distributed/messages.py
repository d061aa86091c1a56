"""Sends tensors from one stage to another, beside the computing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from fxshard._torch.operators import collectives
from fxshard.distributed import transport
from fxshard.distributed.stopwatch import timed_wait

Wait = Callable[[], object]


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a dense tensor as flat bytes. Its dims of size 1 may have any stride."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class Post:
    """Two ranks must start their messages to each other in the same order. NCCL carries them out in that order."""

    is_collective = False  # Whether every stage takes part in each message.

    def __init__(self, group_name: str, device: torch.device) -> None:
        self._group_name, self._device = group_name, device

    def send(self, tensors: Sequence[torch.Tensor], receiver: int) -> Wait:
        """Starts sending, and returns a function that waits. The tensors must stay as they are until then."""
        group = transport.group_named(self._group_name)
        buffers = [_as_bytes(tensor.to(self._device).contiguous()) for tensor in tensors if tensor.numel()]
        works = [(group.send([buffer], receiver, 0), buffer) for buffer in buffers]
        return timed_wait(lambda: [work.wait() for work, _ in works])

    def receive(
        self, likes: Sequence[tuple[Sequence[int], torch.dtype]], sender: int
    ) -> Callable[[], list[torch.Tensor]]:
        group = transport.group_named(self._group_name)
        tensors = [torch.empty(shape, dtype=dtype, device=self._device) for shape, dtype in likes]
        works = [group.recv([_as_bytes(tensor)], sender, 0) for tensor in tensors if tensor.numel()]

        def wait() -> list[torch.Tensor]:
            for work in works:
                work.wait()
            return tensors

        return timed_wait(wait)

    def stand_by(self) -> None:
        """Takes part in a message between two other stages, where that is needed."""


class TracedPost(Post):
    """For an exported graph, which can hold only collectives: each message is an all-to-all along the axis."""

    is_collective = True

    def __init__(self, group_name: str, device: torch.device, stage: int, stages: int) -> None:
        super().__init__(group_name, device)
        self._stage, self._stages = stage, stages

    def _exchange(self, outgoing: Sequence[torch.Tensor], peer: int, incoming_bytes: int) -> torch.Tensor:
        """Sends one message as an all-to-all. Each rank sends itself a byte, since a compiler may drop an empty one."""
        own = [torch.zeros(1, dtype=torch.uint8, device=self._device)]
        packed = torch.cat([*outgoing, *own] if peer < self._stage else [*own, *outgoing])
        sent, received = [0] * self._stages, [0] * self._stages
        sent[peer], received[peer] = len(packed) - 1, incoming_bytes
        sent[self._stage] = received[self._stage] = 1
        arrived = collectives.wait_tensor(collectives.all_to_all_single(packed, received, sent, self._group_name))
        return arrived.narrow(0, int(peer > self._stage), incoming_bytes)

    def send(self, tensors: Sequence[torch.Tensor], receiver: int) -> Wait:
        dense = (tensor.to(self._device).clone(memory_format=torch.contiguous_format) for tensor in tensors)
        self._exchange([_as_bytes(tensor) for tensor in dense if tensor.numel()], receiver, 0)
        return lambda: None

    def receive(
        self, likes: Sequence[tuple[Sequence[int], torch.dtype]], sender: int
    ) -> Callable[[], list[torch.Tensor]]:
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in likes]
        pieces = self._exchange([], sender, sum(sizes)).split(sizes)
        return [
            piece.clone().view(dtype).view(shape) if len(piece) else piece.new_empty(shape, dtype=dtype)
            for piece, (shape, dtype) in zip(pieces, likes, strict=True)
        ].copy

    def stand_by(self) -> None:
        self._exchange([], self._stage, 0)
