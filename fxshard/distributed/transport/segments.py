"""A stretch of /dev/shm that the ranks of a group map together.

Its file has no name, so it ends with the last process that holds it, however that ends. The other ranks open it through
the first one's entry in /proc, which only its own user may do.
"""

from __future__ import annotations

import mmap
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import IO, NamedTuple

from fxshard.errors import UsageError

if sys.platform == "linux":
    import fcntl

FOLDER = "/dev/shm"
SEVERAL_HOSTS = "they are on several hosts"
_SWITCH = {"": True, "1": True, "true": True, "on": True, "0": False, "false": False, "off": False}
_LARGEST_SHARE = 0.25  # Of the free space. Data loaders need some too.


def is_wanted() -> bool:
    text = os.environ.get("FXSHARD_SHARED_MEMORY", "")
    if (wanted := _SWITCH.get(text.strip().lower())) is None:
        raise UsageError(f"FXSHARD_SHARED_MEMORY is {text!r}. Set it to 0 for gloo alone, or to 1.")
    return wanted and sys.platform == "linux"


class Address(NamedTuple):
    host: tuple[str, int]
    path: str
    file: tuple[int, int]  # Its device and inode.


def _host() -> tuple[str, int]:
    """Returns a key that is equal for processes that see each other in /proc."""
    return Path("/proc/sys/kernel/random/boot_id").read_text(), os.stat("/proc/self/ns/pid").st_ino


class Segment:
    """Each rank locks one byte of the file. That lock ends with its process, and forks do not get it."""

    def __init__(self, file: IO[bytes], rank: int) -> None:
        self._file, self.memory = file, mmap.mmap(file.fileno(), 0)
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)

    @staticmethod
    def create(nbytes: int) -> Segment:
        if nbytes > _LARGEST_SHARE * shutil.disk_usage(FOLDER).free:
            raise OSError(f"{FOLDER} is too small")
        file = tempfile.TemporaryFile(dir=FOLDER)  # noqa: SIM115
        os.posix_fallocate(file.fileno(), 0, nbytes)  # A page that is found missing later would kill the process.
        return Segment(file, 0)

    @staticmethod
    def open(address: Address, rank: int) -> Segment:
        if address.host != _host() or _identity(os.stat(address.path)) != address.file:
            raise OSError(SEVERAL_HOSTS)
        return Segment(open(address.path, "r+b"), rank)

    @property
    def address(self) -> Address:
        number = self._file.fileno()
        return Address(_host(), f"/proc/{os.getpid()}/fd/{number}", _identity(os.fstat(number)))

    def has_left(self, rank: int) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, rank)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def close(self) -> None:
        self.memory.close()
        self._file.close()


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
