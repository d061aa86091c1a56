"""The errors that fxshard raises on its own account."""


class ShardingError(RuntimeError):
    """A program cannot run as asked, such as when ranks disagree."""


class UsageError(ShardingError, ValueError):
    """An option, a mesh or a spec is wrong."""


class Uncapturable(Exception):
    """A graph cannot be stated as a pure function of fixed shapes, so it runs op by op in eager mode."""
