"""Lists the calls that ProcessGroupNCCL makes, and carries them out over gloo on loopback.

Without `--interpret` only integers travel, which are what pickles and sizes are made of, and barriers. It refuses two
ranks on one GPU and calls that do not match, and blocks in a shutdown for as long as a call of this rank is unmatched.
"""

import atexit
import ctypes
import functools
import os
import sys
import tempfile
import time
import traceback
import zlib
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from tests.null_gpu import mode
from tests.null_gpu.matching import Logs
from tests.null_gpu.stubs import LIBRARY, enqueue, memory_at

# In the order of ncclDataType_t and ncclRedOp_t.
DTYPES = "int8 uint8 int32 uint32 int64 uint64 float16 float32 float64 bfloat16".split()  # noqa: SIM905
REDUCTIONS = (torch.sum, torch.prod, torch.amax, torch.amin, torch.mean)
MOST_BYTES = 16 << 20  # That travel without --interpret, as for copies.
HANG_SECONDS = 60


class Communicator(ctypes.Structure):
    _fields_ = (("id", ctypes.c_long), *((name, ctypes.c_int) for name in ("size", "rank", "splits", "device")))


class Call(NamedTuple):
    name: str
    communicator: int
    size: int
    rank: int  # Within the communicator.
    count: int
    dtype: torch.dtype
    argument: int  # A reduction, a root or a peer.
    outstanding: int  # The functional collectives that have been started before it, and not yet awaited.


calls: list[Call] = []
is_alone = False  # This process plays one rank of many, whose peers all send what it sends.
_groups, _logs, _pending = {}, {}, []


def _join(communicator):
    if is_alone or communicator.size == 1:
        return
    place = communicator.rank, communicator.size
    path = Path(tempfile.gettempdir(), f"null-gpu-nccl-{communicator.id}")
    _logs[communicator.id] = Logs(logs := path.with_suffix(".logs"), *place)
    store = dist.FileStore(str(path), communicator.size)  # The last rank to let go of it removes the file.
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(interface="lo", lazy_init=False)]
    _groups[communicator.id] = dist.ProcessGroupGloo(store, *place, options)
    host = zlib.crc32(os.environ.get("NCCL_HOSTID", "").encode())
    own = torch.tensor([host, LIBRARY.null_gpu_physical_device(communicator.device)], device="cpu")
    gpus = _from_all(communicator.id, communicator.size, own)
    logs.unlink(missing_ok=True)  # All have mapped it.
    if len(gpus.unique(dim=0)) < len(gpus) and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") != "1":
        raise RuntimeError("null GPU: Duplicate GPU detected among the ranks of one communicator.")


def _finish(communicator):
    deadline = time.monotonic() + HANG_SECONDS
    while communicator.id in _logs and _logs[communicator.id].has_unmatched():
        if time.monotonic() > deadline:
            print("null GPU: NCCL would hang here, since no peer has matched a call.", file=sys.stderr, flush=True)
            os._exit(70)
        time.sleep(0.01)


def _split(parent, address, colour, key):
    members = _from_all(parent.id, parent.size, torch.tensor([colour, key, parent.rank], device="cpu")).tolist()
    if address:
        ranks = [rank for other, _, rank in sorted(members) if other == colour]
        child = Communicator.from_address(address)
        child.id, child.size = hash((parent.id, parent.splits, colour)), len(ranks)
        child.rank = ranks.index(parent.rank)
        _join(child)


def _from_all(communicator, size, tensor):
    """Each rank's `tensor`, stacked."""
    stacked = tensor.expand(size, -1).clone()
    if communicator in _groups:
        _groups[communicator].allgather([list(stacked.view(torch.uint8))], [tensor.view(torch.uint8)]).wait()
    return stacked


def _carry_out(call, sent_at, received_at):
    def buffer(address, blocks=1):
        return memory_at(address, blocks * call.count * call.dtype.itemsize, call.dtype)

    gather = functools.partial(_from_all, call.communicator, call.size)
    if call.name == "all_reduce":
        buffer(received_at).copy_(REDUCTIONS[call.argument](gather(buffer(sent_at)), 0))
    elif call.name == "broadcast":
        buffer(received_at).copy_(gather(buffer(sent_at or received_at))[call.argument])
    elif call.name in ("all_gather", "gather"):
        parts = gather(buffer(sent_at))
        if call.name == "all_gather" or call.argument == call.rank:
            buffer(received_at, call.size).copy_(parts.view(-1))
    else:
        mine = gather(buffer(sent_at, call.size)).view(call.size, call.size, -1)[:, call.rank]
        result = mine.flatten() if call.name == "all_to_all" else REDUCTIONS[call.argument](mine, 0)
        buffer(received_at, len(result) // call.count).copy_(result)


def _exchange(transfers):
    """The sends and receives of one group, which run side by side."""
    works, to_self = [], {"send": [], "recv": []}
    for call, address in transfers:
        buffer = memory_at(address, call.count * call.dtype.itemsize, torch.uint8)
        if call.argument == call.rank:
            to_self[call.name].append(buffer)
        elif call.communicator in _groups:
            works.append(getattr(_groups[call.communicator], call.name)([buffer], call.argument, 0))
    for sent, received in zip(*to_self.values(), strict=True):
        received.copy_(sent)
    for work in works:
        work.wait()


def _travels(call):
    is_small = call.count * call.dtype.itemsize <= (4 if call.dtype.is_floating_point else MOST_BYTES)
    return call.count and (is_small or mode() == "interpret")


def _handle(name, communicator, sent_at, received_at, count, dtype, argument):
    if name == "init":
        _join(communicator)
    elif name == "split":
        _split(communicator, received_at, dtype, argument)
    elif name == "finish":
        _finish(communicator)
    elif name == "group_end":
        if _pending:
            enqueue(functools.partial(_exchange, _pending.copy()))
            _pending.clear()
    else:
        place = communicator.id, communicator.size, communicator.rank
        outstanding = torch._C._distributed_c10d._get_work_registry_size()
        calls.append(call := Call(name, *place, count, getattr(torch, DTYPES[dtype]), argument, outstanding))
        if communicator.id in _logs:
            _logs[communicator.id].add(call)
        if _travels(call) and name in ("send", "recv"):
            _pending.append((call, sent_at or received_at))
        elif _travels(call):
            enqueue(functools.partial(_carry_out, call, sent_at, received_at))


@ctypes.CFUNCTYPE(
    ctypes.c_bool,
    *(ctypes.c_char_p, ctypes.POINTER(Communicator), ctypes.c_void_p, ctypes.c_void_p),
    *(ctypes.c_size_t, ctypes.c_int, ctypes.c_int),
)
def _hook(name, communicator, *arguments):
    try:
        with torch.inference_mode(), torch.utils._python_dispatch._disable_current_modes():
            _handle(name.decode(), communicator.contents if communicator else None, *arguments)
    except Exception:
        traceback.print_exc()
        return False
    return True


def install():
    LIBRARY.null_gpu_set_nccl_hook(_hook)
    atexit.register(_groups.clear)
