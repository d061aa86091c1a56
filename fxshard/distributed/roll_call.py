"""Lets ranks find each other in a store, before they have a process group and whatever is left in that store.

torchrun's store outlives a restart, and each host counts restarts by itself. So the first rank draws a new token, and
the others take the one that is still waiting for them. A rank makes the same few requests however many there are.
"""

from __future__ import annotations

import json
import uuid
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

WaitUntil = Callable[[Callable[[], bool]], None]


def roll_call(
    store: dist.Store, place: int, size: int, mine: Any, summarise: Callable[[list[Any]], Any], wait_until: WaitUntil
) -> tuple[str, Any]:
    """Returns a token that no earlier call had, and what the first rank's `summarise` makes of all ranks' reports.

    `place` counts the `size` ranks from 0. The reports and their summary travel as JSON.
    """
    if place:
        token = _answer(store, json.dumps([place, mine]) + "\n", wait_until)
    else:
        store.set("token", token := uuid.uuid4().hex)
        wait_until(lambda: store.add(f"{token} count", 0) >= size - 1)
        others = dict(map(json.loads, store.get(f"{token} reports").splitlines())) if size > 1 else {}
        store.set(f"{token} summary", json.dumps(summarise([mine, *map(others.get, range(1, size))])))
    return token, json.loads(store.get(f"{token} summary"))


def _answer(store: Any, report: str, wait_until: WaitUntil) -> str:
    answered = ""

    def is_summarised() -> bool:
        nonlocal answered
        # Read first: the first rank replaces a token only after it has written that token's summary.
        latest = store.get("token").decode() if store.check(["token"]) else ""
        if answered and store.check([f"{answered} summary"]):
            return True
        if latest != answered and not store.check([f"{latest} summary"]):
            store.append(f"{latest} reports", report)
            store.add(f"{latest} count", 1)
            answered = latest
        return False

    wait_until(is_summarised)
    return answered
