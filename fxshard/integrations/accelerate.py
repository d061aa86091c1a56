"""accelerate's `Accelerator`, with fxshard in the place of DDP."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import accelerate
import torch
import torch.distributed as dist
from accelerate.data_loader import DataLoaderShard, prepare_data_loader
from accelerate.utils import DistributedType, DynamoBackend, broadcast_object_list, operations
from torch.utils.data import DataLoader, IterableDataset

from fxshard._torch.compiling import replace_call, uncompiled
from fxshard._torch.dynamo import without_dynamo
from fxshard._torch.tensors import tree_leaves
from fxshard.checks.history import record_plain
from fxshard.distributed.launch import job_size
from fxshard.distributed.naming import user_line
from fxshard.distributed.world import World, world_for
from fxshard.errors import UsageError
from fxshard.integrations.checkpoints import gathered, load_state_late, whole_state_dict
from fxshard.integrations.loaders import global_batches, share_generators
from fxshard.integrations.metrics import count_rows_once
from fxshard.integrations.models import (
    attribute_replaced,
    checked_options,
    compiled_call,
    leave_meta_device,
    loss_of,
    plain,
)
from fxshard.integrations.one_process import as_one_process, is_one_process
from fxshard.ir.graph import leaves
from fxshard.options import Options
from fxshard.runtime.calls import calls_of
from fxshard.tensor.accumulation import no_sync

_OWN = ("accelerate.", "fxshard.")
_OTHER_SHARDERS = (DistributedType.FSDP, DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM)


def needs_cpu_flag() -> bool:
    """Returns whether accelerate needs `cpu=True`. Without a GPU it would take each rank for a job of its own."""
    return job_size() > 1 and not torch.accelerator.is_available()


class Accelerator(accelerate.Accelerator):
    """Every rank gets the global batch, so the script computes what it would in one process with batches that large.

    `fxshard_options` are those of `torch.compile`. With `loss_only`, a model in training mode returns only its loss.
    """

    step: int
    _follows_loaders, _has_gathered, _has_told_count, _has_told_one = True, False, False, False
    _counted: tuple[str, int] | None = None  # Where a count was gathered, and how many batches had been loaded.

    def __init__(
        self, *args: Any, fxshard_options: Mapping[str, Any] | None = None, loss_only: bool = False, **kwargs: Any
    ) -> None:
        options = checked_options(fxshard_options)
        super().__init__(*args, **({**kwargs, "cpu": True} if needs_cpu_flag() else kwargs))
        self._configure(options, loss_only)

    @classmethod
    def _adopt(cls, accelerator: accelerate.Accelerator, options: dict[str, Any]) -> None:
        """Converts an accelerator that a `Trainer` has made. That says itself when it works on a batch."""
        accelerator.__class__ = cls
        accelerator._configure(options, loss_only=False)
        accelerator._follows_loaders = False

    def _configure(self, options: dict[str, Any], loss_only: bool) -> None:
        if self.distributed_type in _OTHER_SHARDERS or self.parallelism_config is not None:
            name = self.distributed_type.value if self.distributed_type in _OTHER_SHARDERS else "parallelism_config"
            raise UsageError(f"{name} is configured, but fxshard shards the model itself. Remove that setting.")
        plugin = self.state.dynamo_plugin
        if plugin.backend != DynamoBackend.NO and plugin.mode:
            options = {"mode": plugin.mode, **options}
        plugin.backend = DynamoBackend.NO
        self._options, self._loss_only, self._last_backward = options, loss_only, -1

    @property
    def num_processes(self) -> int:
        """The number of ranks, or 1 while the script works on a global batch or on gathered values."""
        is_users = self._follows_loaders and not sys._getframe(1).f_globals["__name__"].startswith(_OWN)
        if is_one_process(self) or (self._follows_loaders and (self._has_gathered or self._is_in_loader())):
            self._has_told_one |= is_users
            return 1
        self._has_told_count |= is_users
        return self.state.num_processes

    @property
    def process_index(self) -> int:
        return 0 if is_one_process(self) else self.state.process_index

    @property
    def is_last_process(self) -> bool:
        return self.state.is_last_process

    def _world(self) -> World:
        return world_for(Options.parse(self._options).mesh, self.device)

    def _is_in_loader(self) -> bool:
        return hasattr(self, "gradient_state") and self.gradient_state.in_dataloader

    @contextlib.contextmanager
    def as_one_process(self) -> Iterator[None]:
        """Makes the job look like one process. Gathers give the first rank's values, as a reward may be noisy."""
        world = self._world()

        def first_tensors(tree: Any) -> Any:
            return accelerate.utils.recursively_apply(lambda t: world.from_first(torch.atleast_1d(t)), plain(tree))

        with (
            as_one_process(self),
            attribute_replaced(operations, "_gpu_gather", first_tensors),
            attribute_replaced(operations, "_gpu_gather_object", lambda items: list(world.gather(items, "gathers")[0])),
        ):
            yield

    def meet(self) -> None:
        """Waits for all ranks. The library's collectives would hang if a callback had run the model on one."""
        watchdog = self._world().watchdog
        with watchdog.step("goes on with training", sends=False, meets=True):
            pass

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        self._after_step()
        return super().prepare(*args, **kwargs)

    def prepare_model(
        self, model: torch.nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> torch.nn.Module:
        """Compiles it in place, with the options that it may have been compiled with already."""
        model = uncompiled(model)
        is_new, earlier = not getattr(model, "_is_accelerate_prepared", False), calls_of(model)
        options = {**(earlier.options if earlier else {}), **self._options}
        share_generators(self.device)
        leave_meta_device(model, self.device, options)
        model = super().prepare_model(model, device_placement, evaluation_mode=True)  # Which leaves out DDP.
        if is_new or earlier is None:
            call = compiled_call(model, options)
            replace_call(model, _LossOnly(model, call, options) if self._loss_only else call)
        return model

    def prepare_data_loader(
        self, data_loader: DataLoader[Any], device_placement: bool | None = None, slice_fn_for_dispatch: Any = None
    ) -> DataLoader[Any]:
        if getattr(data_loader, "_is_accelerate_prepared", False):
            return super().prepare_data_loader(data_loader)
        share_generators(self.device)
        count_rows_once()
        ranks = 1 if self.split_batches or is_one_process(self) else self.state.num_processes
        prepared = prepare_data_loader(
            global_batches(data_loader, ranks, self._world()),
            self.device,
            num_processes=1,
            process_index=0,
            put_on_device=self.device_placement if device_placement is None else device_placement,
            rng_types=["torch"],
            dispatch_batches=False,
            use_seedable_sampler=self.use_seedable_sampler,
            data_seed=self.dataloader_config.data_seed,
            non_blocking=self.non_blocking,
            use_stateful_dataloader=self.use_stateful_dataloader,
        )
        vars(object)["__class__"].__set__(prepared, _CountingLoader)  # The loader's own `__class__` is a property.
        prepared._is_accelerate_prepared = True
        prepared._rows_per_rank = None if self.split_batches or is_one_process(self) else data_loader.batch_size
        return super().prepare_data_loader(prepared)

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, device_placement: bool | None = None) -> Any:
        is_new = not isinstance(optimizer, accelerate.optimizer.AcceleratedOptimizer)
        prepared = super().prepare_optimizer(optimizer, device_placement)
        if is_new:
            load_state_late(optimizer)
            optimizer.register_step_post_hook(self._after_step)
        return prepared

    def _after_step(self, *_: Any) -> None:
        self._has_gathered, self._has_told_one, self._counted = False, False, None

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        """Refuses a loss that is weighed by a gathered count, if the script holds a count of processes other than 1."""
        line, batches = self._counted or ("", -1)
        is_stale = self._has_told_count and not self._has_told_one and self.state.num_processes > 1
        if is_stale and batches == _CountingLoader.batches:
            raise UsageError(
                f"{line}: this gathers the global batch's total, as one process would, but the script has read "
                f"num_processes earlier, where it is {self.state.num_processes}. To scale the loss, read "
                "accelerator.num_processes here, where it is 1. If you only log the total, gather it after backward."
            )
        self._last_backward = _CountingLoader.batches
        super().backward(loss, **kwargs)

    @contextlib.contextmanager
    def no_sync(self, model: torch.nn.Module) -> Iterator[None]:
        with no_sync():
            yield

    @without_dynamo
    def gather(self, tensor: Any) -> Any:
        """Returns `tensor`, since every rank has all rows already. Values that differ between ranks are an error."""
        tensor = plain(tensor)
        world = self._world()
        for value in leaves(torch.Tensor, [tensor]):
            record_plain(None, value, "the gathered tensor", "gathers the global batch's values", world)
            if value.numel() == 1 and not value.is_floating_point():
                self._note_total()
        return tensor

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Returns the data. No row is repeated to fill a batch, so only a repeated loss is cut to the batch's rows."""
        data = self.gather(input_data)
        rows = getattr(self.gradient_state.active_dataloader, "_rows_per_rank", None)
        if not isinstance(data, torch.Tensor) or not data.ndim:
            return data
        if data.shape == (rows,) and data.is_floating_point() and data.isclose(data[0], 0, 0, equal_nan=True).all():
            data = data.repeat(self.state.num_processes)
        is_cut = self.gradient_state.end_of_dataloader and self.gradient_state.remainder > 0
        return data[: self.gradient_state.remainder] if is_cut else data

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        if reduction == "sum":
            self._note_total()
        return accelerate.utils.recursively_apply(torch.clone, self.gather(tensor))

    def pad_across_processes(self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False) -> Any:
        return tensor

    def _note_total(self) -> None:
        self._has_gathered = True
        if torch.is_grad_enabled() and _CountingLoader.batches != self._last_backward:
            self._counted = user_line(), _CountingLoader.batches

    def _writes(self) -> bool:
        return self.is_local_main_process if self.project_configuration.save_on_each_node else self.is_main_process

    def get_state_dict(self, model: torch.nn.Module, unwrap: bool = True) -> Any:
        """Returns the state dict, whole on the ranks that write. Every rank must call it."""
        return gathered(super().get_state_dict(model, unwrap), self._writes())

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        """Saves `obj`. If it has sharded tensors, every rank must call this."""
        super().save(gathered(obj, self._writes(), settles=False), f, safe_serialization)

    def save_model(self, model: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        with whole_state_dict(model, self._writes()), self._saving_alone():
            if self._writes():
                super().save_model(model, *args, **kwargs)
        self.wait_for_everyone()

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for owner in (*self._models, *self._optimizers, *self._custom_objects):
                stack.enter_context(whole_state_dict(owner, self._writes()))
            stack.enter_context(self._saving_alone())
            folder = super().save_state(*args, **kwargs)
        self.wait_for_everyone()
        return folder

    def _saving_alone(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context for saving state that has been gathered. A rank that writes nothing has no use for that."""
        own = super().get_state_dict
        return attribute_replaced(self, "get_state_dict", lambda *a, **k: own(*a, **k) if self._writes() else {})

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        """Loads the state that a job of any number of ranks has saved."""
        super().load_state(*args, **{"map_location": "cpu", **kwargs})
        share_generators(self.device)
        (self.step,) = broadcast_object_list([self.step]) if dist.is_initialized() else [self.step]


class _CountingLoader(DataLoaderShard):
    """Starts each epoch from one random state, and counts the rows of a stream's last batch, as it has no length."""

    batches = 0  # That all loaders have given.

    def __iter__(self) -> Iterator[Any]:
        share_generators(self.device or torch.device("cpu"))
        for batch in super().__iter__():
            if self.end_of_dataloader and isinstance(self.dataset, IterableDataset):
                values = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
                self.remainder = next((len(value) for value in values if getattr(value, "ndim", 0)), -1)
            _CountingLoader.batches += 1
            yield batch


class _Loss(dict[str, torch.Tensor]):
    """A model's output under `loss_only`."""

    def __getattr__(self, name: str) -> torch.Tensor:
        if name != "loss":
            raise AttributeError(f"a model in training mode returns no {name} under Accelerator(loss_only=True).")
        return self[name]


class _LossOnly:
    def __init__(self, model: torch.nn.Module, call: Any, options: Mapping[str, Any]) -> None:
        self._model, self._call, self._loss_of = model, call, compiled_call(model, options, loss_of)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._model.training:
            return self._call(*args, **kwargs)
        outputs = self._loss_of(*args, **kwargs)
        return _Loss(outputs) if type(outputs) is dict and list(outputs) == ["loss"] else outputs
