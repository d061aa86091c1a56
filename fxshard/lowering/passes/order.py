"""Puts Inductor's kernels back into the plan's order after fusion.

Inductor runs a fused kernel where its first part stood, and pulls ahead all that its later parts need. That starts
collectives long before their turn, without the waits between them, and each holds memory meanwhile.
"""

from __future__ import annotations

import collections
import heapq
from typing import Any

from fxshard._torch.inductor import SchedulerPass, get_hash_for_files, never_reuse_what_is_sent


class KeepOrder(SchedulerPass):
    """A kernel whose inputs are not yet there waits for them instead."""

    def __init__(self, leaves_in_flight: bool) -> None:
        self.leaves_in_flight = leaves_in_flight  # A later graph awaits a collective that this one starts.

    def __call__(self, nodes: list[Any]) -> list[Any]:
        if self.leaves_in_flight:
            never_reuse_what_is_sent(nodes)
        makers = {name: position for position, node in enumerate(nodes) for name in node.get_buffer_names()}
        followers, unmet = collections.defaultdict(list), []
        for position, node in enumerate(nodes):
            needs = {makers[read.name] for read in node.unmet_dependencies if read.name in makers} - {position}
            unmet.append(len(needs))
            for needed in needs:
                followers[needed].append(position)

        ready = sorted((node.min_order, position) for position, node in enumerate(nodes) if not unmet[position])
        ordered = []
        while ready:
            _, position = heapq.heappop(ready)
            ordered.append(nodes[position])
            for follower in followers[position]:
                unmet[follower] -= 1
                if not unmet[follower]:
                    heapq.heappush(ready, (nodes[follower].min_order, follower))
        assert len(ordered) == len(nodes), "Inductor's kernels depend on each other in a cycle"
        return ordered

    def uuid(self) -> Any:
        return get_hash_for_files((__file__,)), self.leaves_in_flight
