"""What there is to tell about one graph's plan, as plain data that outlives the graph."""

from __future__ import annotations

from dataclasses import dataclass, field

from fxshard.cost.timeline import Span
from fxshard.plan.graph_plan import Fallback


@dataclass(frozen=True)
class Exchange:
    """Like changes of layout in one pass."""

    phase: str
    count: int
    kind: str
    axis: str
    what: str
    comm_bytes: int
    is_direct: bool  # Sent by an all-to-all, in place of the collective that `kind` names.
    modules: str = ""


@dataclass(frozen=True)
class Memory:
    peak_bytes: int = 0
    at_peak: dict[str, int] = field(default_factory=dict)  # By kind.
    holders: tuple[tuple[str, int], ...] = ()  # The largest tensors at the peak, with their like.
    timeline: dict[str, tuple[int, ...]] = field(default_factory=dict)
    backward_from: float = 1.0  # As a share of the timeline.
    on_host: dict[str, int] = field(default_factory=dict)  # What is offloaded, by kind.


@dataclass(frozen=True)
class Times:
    """They add up to a step."""

    compute_seconds: float = 0.0
    exposed_seconds: float = 0.0  # Of communication.
    optimizer_seconds: float = 0.0
    bubble_seconds: float = 0.0  # Waiting for other stages.


@dataclass(frozen=True)
class Stage:
    modules: str
    weight_bytes: int
    busy_seconds: float
    peak_bytes: int


@dataclass(frozen=True)
class Rival:
    """Another scheme, or another mesh."""

    name: str
    step_seconds: float | None  # None if the search was not finished.
    peak_bytes: int
    fits: bool


@dataclass(frozen=True)
class Report:
    comm_bytes: int = 0
    collectives: int = 0
    step_seconds: float = 0.0
    flops: float = 0.0
    rank_flops: float = 0.0
    recomputed_calls: int = 0
    gap: float = 0.0
    is_joint: bool = True
    exchanges: tuple[Exchange, ...] = ()
    fallbacks: tuple[Fallback, ...] = ()
    memory: Memory = Memory()
    timings: dict[str, float] = field(default_factory=dict)
    scheme: str = ""
    times: Times = Times()
    lanes: dict[str, tuple[Span, ...]] = field(default_factory=dict)
    stages: tuple[Stage, ...] = ()


KINDS = (
    "weights and inputs", "optimizer state", "other graphs' state", "gradients", "saved activations",
    "gathered weights", "collectives' buffers", "temporaries and outputs", "other graphs' activations",
    "workspaces and margin",
)  # fmt: skip
HOST_LANES = ("from the host", "to the host")
