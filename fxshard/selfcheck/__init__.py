"""`fxshard check`: this machine's devices and links against eager."""

from fxshard.selfcheck.command import check_machine

__all__ = ["check_machine"]
