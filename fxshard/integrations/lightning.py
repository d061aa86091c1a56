"""A Lightning strategy that shards with fxshard."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from lightning.fabric.utilities.data import _auto_add_worker_init_fn
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.seed import isolate_rng
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch.utils.data import DataLoader

from fxshard._torch.dynamo import without_dynamo
from fxshard._torch.tensors import tree_map_only
from fxshard.checks.history import record_plain
from fxshard.distributed.world import World, world_for
from fxshard.integrations.checkpoints import gathered, load_state_late
from fxshard.integrations.loaders import global_batches, share_generators
from fxshard.integrations.metrics import count_rows_once
from fxshard.integrations.models import attribute_replaced, checked_options, compiled_call, leave_meta_device, plain
from fxshard.integrations.one_process import as_one_process, is_one_process
from fxshard.ir.graph import leaves
from fxshard.options import Options
from fxshard.tensor.accumulation import no_sync


class Strategy(DDPStrategy):
    """Compiles the module's steps. Every rank gets the global batch, so they compute what one process would.

    It starts processes as `DDPStrategy` does, and takes its arguments. `fxshard_options` are those of `torch.compile`.
    """

    strategy_name = "fxshard"

    def __init__(self, *args: Any, fxshard_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._options = checked_options(fxshard_options)
        self._steps: dict[str, Callable[..., Any]] = {}
        self._logs = _Logs()

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        """Registers nothing, since this class must not take the names of its base class."""

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": 1, "rank": 0}

    @property
    def world_size(self) -> int:
        """The number of ranks, or 1 within a step or an `on_` hook, which see and gather what one process would."""
        hook = getattr(self.lightning_module, "_current_fx_name", None) or ""
        return 1 if is_one_process(self) or hook.startswith("on_") else super().world_size

    def _world(self) -> World:
        return world_for(Options.parse(self._options).mesh, self.root_device)

    def connect(self, model: LightningModule) -> None:
        if model is not self.lightning_module:
            self._steps = {}
        super().connect(model)

    def setup_distributed(self) -> None:
        with isolate_rng(include_cuda=False):  # DDP goes back to the seed here, which one process does not.
            super().setup_distributed()

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None and self.model is not None
        self.accelerator.setup(trainer)
        # Lightning's distributed sampler would shuffle every training loader, and anew whatever its own sampler gives.
        trainer._accelerator_connector.use_distributed_sampler = False
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if not any(isinstance(callback, _ShuffleAlike) for callback in callbacks):
            callbacks.append(_ShuffleAlike())
        count_rows_once()
        share_generators(self.root_device)
        self.precision_plugin.convert_module(self.model)
        leave_meta_device(self.model, self.root_device, self._options)
        self.model_to_device()
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
            for optimizer in self.optimizers:
                load_state_late(optimizer)
        self.setup_precision_plugin()

    def process_dataloader(self, dataloader: object) -> object:
        if not isinstance(dataloader, DataLoader):
            return dataloader
        share_generators(self.root_device)
        if isinstance(recorder := dataloader.batch_sampler, _IndexBatchSamplerWrapper):
            # It notes the rows of each batch of predictions, so it must go around the global batches.
            vars(dataloader := copy.copy(dataloader))["batch_sampler"] = recorder._batch_sampler
        dataloader = global_batches(dataloader, super().world_size, self._world())
        if isinstance(recorder, _IndexBatchSamplerWrapper):
            vars(dataloader)["batch_sampler"] = _IndexBatchSamplerWrapper(dataloader.batch_sampler)  # type: ignore[arg-type]
        _auto_add_worker_init_fn(dataloader, rank=0)  # Lightning would seed each rank's workers differently.
        return dataloader

    def _step(self, name: str, context: Any, args: Any, kwargs: Any) -> Any:
        module = self.lightning_module
        assert module is not None
        if name not in self._steps:
            self._steps[name] = compiled_call(module, self._options, getattr(type(module), name))
        with context, as_one_process(self):
            with self._logs.deferred(module):
                result = self._steps[name](*args, **kwargs)
            self._logs.replay(module)
        return result

    def training_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        return self._step("training_step", self.precision_plugin.train_step_context(), args, kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        return self._step("validation_step", self.precision_plugin.val_step_context(), args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        return self._step("test_step", self.precision_plugin.test_step_context(), args, kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return plain(self._step("predict_step", self.precision_plugin.predict_step_context(), args, kwargs))

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with no_sync():
            yield

    @without_dynamo
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Returns the value for `sync_dist=True`, which must be the global batch's on every rank."""
        world = self._world()
        for value in leaves(torch.Tensor, [tensor := plain(tensor)]):
            record_plain(None, value, "the reduced tensor", "reduces the global batch's values", world)
        return tensor

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        return self.reduce(tensor).unsqueeze(0)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Combines the ranks' decisions, which may really differ, as in whether they see a file."""
        votes = super().reduce(torch.tensor(int(decision), device=self.root_device), reduce_op="sum")
        return bool(votes == super().world_size if all else votes)

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        super().save_checkpoint(gathered(checkpoint, self.is_global_zero), *args, **kwargs)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)

    def teardown(self) -> None:
        """Leaves the model and the optimizers where they are. On the CPU they would be whole on every rank."""
        assert self.accelerator is not None and self.cluster_environment is not None
        for part in (self.cluster_environment, self.precision_plugin, self.accelerator, self.checkpoint_io):
            part.teardown()


class _ShuffleAlike(Callback):
    """Gives all ranks one random state before each epoch, since another callback may have drawn on one rank alone."""

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        share_generators(trainer.strategy.root_device)


class _Logs:
    """Puts `self.log` off until the step is over. It would break the graph, which would then keep the logits."""

    def __init__(self) -> None:
        self._calls: list[tuple[str, Any, Any]] = []
        self._recorders = {name: functools.partial(self._record, name) for name in ("log", "log_dict")}

    def _record(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), (args, kwargs))
        self._calls.append((method, args, kwargs))

    @contextlib.contextmanager
    def deferred(self, module: LightningModule) -> Iterator[None]:
        self._calls.clear()
        with contextlib.ExitStack() as stack:
            for name, recorder in self._recorders.items():
                stack.enter_context(attribute_replaced(module, name, recorder))
            yield

    def replay(self, module: LightningModule) -> None:
        for method, args, kwargs in self._calls:
            getattr(module, method)(*plain(args), **plain(kwargs))
        self._calls.clear()
