"""Hooks in `torch.save` and `torch.distributed.checkpoint`, so that ranks are compared before a file is replaced."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import io
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from fxshard.hooks.patching import replace
from fxshard.job import per_job


def _module(name: str) -> Any:
    return importlib.import_module(f"torch.distributed.checkpoint.{name}")


def before_torch_save(prepare: Callable[[Callable[[], list[torch.Tensor]], bool], None]) -> None:
    """Calls `prepare` before `torch.save`, with a function that finds its tensors, and whether it will open a path."""
    original = torch.serialization._check_save_filelike

    def check(file: Any) -> None:
        original(file)
        if "obj" in (given := sys._getframe(1).f_locals):
            prepare(lambda: _pickled_tensors(given["obj"], given["pickle_module"]), isinstance(file, str | os.PathLike))

    replace(torch.serialization, "_check_save_filelike", check)


def _pickled_tensors(saved: Any, pickle_module: Any) -> list[torch.Tensor]:
    tensors: dict[int, torch.Tensor] = {}

    class Finder(pickle_module.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if isinstance(item, torch.Tensor):
                tensors[id(item)] = item
            return 0 if isinstance(item, torch.Tensor | np.ndarray) or torch.is_storage(item) else None

    with contextlib.suppress(Exception):  # Saving will raise it again.
        Finder(io.BytesIO(), 2).dump(saved)
    return list(tensors.values())


def before_distributed_checkpoints(prepare: Callable[[list[int]], None]) -> None:
    """Calls `prepare` with the ranks that begin to save or load one together."""
    wrapper, saver = _module("utils")._DistWrapper, _module("state_dict_saver")
    make_wrapper, make_state = wrapper.__init__, saver._stateful_to_state_dict

    def begin(group: Any) -> None:
        if dist.is_initialized() and threading.current_thread() is threading.main_thread():
            prepare(dist.get_process_group_ranks(group or dist.group.WORLD))

    def wrapper_made(self: Any, *args: Any, **kwargs: Any) -> None:
        make_wrapper(self, *args, **kwargs)
        if self.use_dist:
            begin(self.group)

    def state_made(state: Any) -> Any:
        """Catches the start of `async_save`, which makes its wrapper later, in another thread."""
        if "async_stager" in (given := sys._getframe(1).f_locals) and not given.get("no_dist"):
            begin(given["process_group"])
        return make_state(state)

    replace(wrapper, "__init__", wrapper_made)
    replace(saver, "_stateful_to_state_dict", state_made)


@per_job
def drop_index_before_overwriting() -> None:
    """Removes a checkpoint's old index before its files are replaced, so that a killed save does not load."""
    writer = _module("filesystem")._FileSystemWriter
    original = writer.prepare_global_plan

    def prepare_global_plan(self: Any, plans: Any) -> Any:
        if self.fs.exists(index := self.fs.concat_path(self.path, ".metadata")):
            self.fs.rm_file(index)
        return original(self, plans)

    replace(writer, "prepare_global_plan", prepare_global_plan)


@dataclasses.dataclass(frozen=True)
class _Origin:
    save_id: str | None


def refuse_mixed_loads(is_shared: Callable[[Any], bool], refusal: Exception) -> None:
    """Raises `refusal` where ranks would fill parts of one value, which `is_shared`, from different checkpoints."""
    planner = _module("default_planner").DefaultLoadPlanner
    make_local, make_global = planner.create_local_plan, planner.create_global_plan

    def create_local_plan(self: Any) -> Any:
        plan = make_local(self)
        if plan.planner_data is not None or not any(map(is_shared, self.state_dict.values())):
            return plan
        return dataclasses.replace(plan, planner_data=_Origin(getattr(self.metadata.storage_meta, "save_id", None)))

    def create_global_plan(self: Any, plans: Any) -> Any:
        if len({plan.planner_data for plan in plans if isinstance(plan.planner_data, _Origin)}) > 1:
            raise refusal
        return make_global(self, plans)

    replace(planner, "create_local_plan", create_local_plan)
    replace(planner, "create_global_plan", create_global_plan)
