"""Settings of a thread or a process that change what an op computes, though they are not among its arguments.

A program is captured under the settings that Dynamo has guarded, and its graph then holds their effects. Whatever
fxshard does with that graph later runs under `Neutral`, so that no setting has an effect twice or at the wrong time.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

_AUTOCAST_DEVICES = ("cpu", "cuda")
_ATTENTION_KERNELS = ("flash", "mem_efficient", "cudnn", "math")


class Ambient(NamedTuple):
    """The settings that a program may switch as it runs, apart from the grad mode."""

    autocast: tuple[tuple[bool, torch.dtype], ...]
    default_dtype: torch.dtype
    attention_kernels: tuple[bool, ...]
    attention_order: tuple[int, ...]
    function_modes: tuple[Any, ...]  # The default device is one of these.

    @staticmethod
    def now() -> Ambient:
        return Ambient(
            tuple((torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in _AUTOCAST_DEVICES),
            torch.get_default_dtype(),
            tuple(getattr(torch.backends.cuda, f"{kernel}_sdp_enabled")() for kernel in _ATTENTION_KERNELS),
            tuple(torch._C._get_sdp_priority_order()),
            tuple(torch.overrides._get_current_function_mode_stack()),
        )

    def install(self) -> None:
        """Makes these the present settings."""
        if self == Ambient.now():
            return
        for kind, (is_enabled, dtype) in zip(_AUTOCAST_DEVICES, self.autocast, strict=True):
            torch.set_autocast_enabled(kind, is_enabled)
            torch.set_autocast_dtype(kind, dtype)
        torch.set_default_dtype(self.default_dtype)
        for kernel, is_enabled in zip(_ATTENTION_KERNELS, self.attention_kernels, strict=True):
            getattr(torch.backends.cuda, f"enable_{kernel}_sdp")(is_enabled)
        torch._C._set_sdp_priority_order(list(self.attention_order))
        _pop_function_modes()
        _push_function_modes(self.function_modes)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Afterwards all is as before, even if a program has raised in the middle of a `with autocast`."""
        before, nesting = Ambient.now(), autocast_nesting()
        self.install()
        torch.autocast_increment_nesting()  # The program's own regions must not take themselves for the outermost.
        try:
            yield
        finally:
            before.install()
            while torch.autocast_decrement_nesting() > nesting:
                pass
            if not nesting:
                torch.clear_autocast_cache()


def autocast_nesting() -> int:
    """Returns how many autocast contexts are open, whether they are on or off."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _pop_function_modes() -> list[Any]:
    return [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())][::-1]


def _push_function_modes(modes: Any) -> None:
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


class Neutral:
    """A context with no autocast and no default device, and with a given current GPU and default dtype.

    It is a class because it surrounds every compiled call, for which a generator would be slow.
    """

    __slots__ = ("_autocast", "_default_dtype", "_gpu", "_modes")

    def __init__(self, gpu: int | None = None, default_dtype: torch.dtype | None = None) -> None:
        """An argument that is None leaves that setting as it is."""
        self._gpu, self._default_dtype = gpu, default_dtype

    def __enter__(self) -> None:
        self._autocast = torch._C._DisableAutocast()
        self._autocast.__enter__()
        self._modes = _pop_function_modes() if torch._C._len_torch_function_stack() else ()
        self._exchange()

    def __exit__(self, *error: Any) -> None:
        self._exchange(is_leaving=True)
        _push_function_modes(self._modes)
        self._autocast.__exit__(*error)

    def _exchange(self, is_leaving: bool = False) -> None:
        if self._gpu is not None:
            # The way back must make no context on a GPU that this process does not use.
            self._gpu = (torch.cuda._maybe_exchange_device if is_leaving else torch.cuda._exchange_device)(self._gpu)
        if self._default_dtype is not None:
            wanted, present = self._default_dtype, torch.get_default_dtype()
            self._default_dtype = None if wanted is present else present  # All threads share this setting.
            if wanted is not present:
                torch.set_default_dtype(wanted)
