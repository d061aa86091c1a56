"""Makes the ranks' schedulers see the same requests at the same steps. The first rank's queue is the only one."""

from __future__ import annotations

import contextlib
import pickle
import threading
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fxshard.distributed import transport
from fxshard.distributed.world import World
from fxshard.job import per_job

_Item = TypeVar("_Item")
_FINISH, _STOP_NOW = 1, 2  # As the library numbers them.
_IDLE_SECONDS = 0.5


@per_job
def _host_group(world: World) -> dist.ProcessGroup:
    """A group of its own, since an idle loop goes on asking for requests while other threads use the model's groups."""
    transport.register(group := world.new_host_group())
    return group


class Wakeup(threading.Event):
    """What an idle loop waits for. Only the first rank does, and the others wait for its next message."""

    def __init__(self, is_first: bool) -> None:
        super().__init__()
        self._is_first = is_first

    def wait(self, timeout: float | None = None) -> bool:
        return not self._is_first or super().wait(_IDLE_SECONDS)


class Followers:
    """Takes the place of the library's `DistributedHelper`, whose names these are."""

    cpu_comm_group = None

    def __init__(self, world: World) -> None:
        """Every rank must call this together."""
        self.tp_size, self.global_rank, self.is_tp_driver = world.mesh.size, world.ranks[world.number], not world.number
        self._group = _host_group(world) if self.tp_size > 1 else None
        self.asked_to_finish = threading.Event()  # By any rank.
        self.tp_all_reduce_min(torch.zeros((), device="cpu"))  # It connects them.

    def _from_all(self, mine: torch.Tensor) -> torch.Tensor:
        if self._group is None:
            return mine[None]
        return transport.wait_tensor(transport.all_gather_into_tensor(mine[None], self.tp_size, self._group.group_name))

    def tp_all_reduce_state(self, payload_size: int, stop_status: int, pause_requested: int = 0) -> tuple[int, ...]:
        """Any rank may stop the loop at once. Only the first may have it finish, since it may have more to submit."""
        mine = torch.tensor([payload_size, stop_status, pause_requested], device="cpu")
        with contextlib.suppress(RuntimeError) if stop_status == _STOP_NOW else contextlib.nullcontext():
            sizes, stops, pauses = self._from_all(mine).t().tolist()
            if _FINISH in stops:
                self.asked_to_finish.set()
            return sizes[0], _STOP_NOW if _STOP_NOW in stops else stops[0], max(pauses)
        return 0, _STOP_NOW, 0  # The other ranks are gone.

    def tp_all_reduce_min(self, value: torch.Tensor, on_cpu: bool = True) -> torch.Tensor:
        return self._from_all(value).amin(0)

    def tp_broadcast_object_from_rank_0(self, item: _Item) -> _Item:
        if self._group is None:
            return item
        data = torch.frombuffer(bytearray(pickle.dumps(item if self.is_tp_driver else None)), dtype=torch.uint8)
        size = int(self._from_all(torch.tensor(len(data), device="cpu"))[0])
        received = self._from_all(data if self.is_tp_driver else data.new_zeros(size))[0]
        return item if self.is_tp_driver else pickle.loads(received.numpy().tobytes())

    def set_tp_seed(self, seed: int | None, device: Any) -> None:
        """Seeds as one process does. Only the first rank's generator is ever drawn from."""
        drawn = int(torch.randint(0, 2**32 - 1, (1,), device=device)) if seed is None else seed
        torch.manual_seed(self.tp_broadcast_object_from_rank_0(drawn))

    def destroy_cpu_comm_group(self) -> None:
        """The group serves the next manager too."""
