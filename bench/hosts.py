"""Two hosts on one machine: network namespaces, joined by a link of a given speed. It needs root and iproute2."""

from __future__ import annotations

import contextlib
import ctypes
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

INTERFACE = "wire"
_NETWORK_NAMESPACE = 0x40000000  # CLONE_NEWNET


@contextlib.contextmanager
def two_hosts(megabits: int) -> Iterator[list[str]]:
    """They reach only each other."""
    names = [f"fxshard-{os.getpid()}-{number}" for number in range(2)]

    def ip(*words: str) -> None:
        subprocess.run(["ip", *words], check=True)

    with contextlib.ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("link", "add", INTERFACE, "netns", names[0], "type", "veth", "peer", "name", INTERFACE, "netns", names[1])
        for number, name in enumerate(names, start=1):
            ip("-n", name, "address", "add", f"192.0.2.{number}/24", "dev", INTERFACE)
            for interface in (INTERFACE, "lo"):
                ip("-n", name, "link", "set", interface, "up")
            limit = f"qdisc add dev {INTERFACE} root tbf rate {megabits}mbit burst 64kb latency 400ms"
            ip("netns", "exec", name, "tc", *limit.split())
        yield names


def enter(name: str) -> None:
    """Moves this thread, and those that it starts, to a host. Its ranks then share no memory with the other's."""
    with Path("/run/netns", name).open("rb") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _NETWORK_NAMESPACE):
            raise OSError(ctypes.get_errno(), f"cannot enter the network namespace {name}")
    os.environ["FXSHARD_SHARED_MEMORY"] = "0"
