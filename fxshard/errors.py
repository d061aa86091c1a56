"""The errors that fxshard raises on its own account."""


class ShardingError(RuntimeError):
    """A program cannot run as asked, such as when ranks disagree."""


class UsageError(ShardingError, ValueError):
    """An option, a mesh or a spec is wrong."""


class InternalError(ShardingError):
    """A stage has left something that the next cannot take."""

    def __init__(self, stage: str, fault: str) -> None:
        super().__init__(
            f"fxshard has a fault in its {stage}: {fault}. Please report it, with what the logger fxshard.stages "
            "prints at the level DEBUG."
        )


class Uncapturable(Exception):
    """A graph cannot be stated as a pure function of fixed shapes, so it runs op by op in eager mode."""
