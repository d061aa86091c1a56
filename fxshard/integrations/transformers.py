"""transformers' `Trainer`, with fxshard in the place of DDP."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
import transformers
from accelerate.utils import is_peft_model
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from fxshard._torch.compiling import uncompiled
from fxshard.errors import UsageError
from fxshard.integrations.accelerate import Accelerator, needs_cpu_flag
from fxshard.integrations.checkpoints import adapter_weights, whole_state_dict
from fxshard.integrations.loaders import share_generators
from fxshard.integrations.models import (
    attribute_replaced,
    checked_options,
    compiled_call,
    leave_meta_device,
    loss_of,
    plain,
)
from fxshard.integrations.one_process import Alone
from fxshard.runtime.calls import calls_of

_BATCH_SIZES = ("per_device_train_batch_size", "per_device_eval_batch_size")
_Base = transformers.Trainer if TYPE_CHECKING else object


def _use_all_ranks(arguments: Any) -> None:
    if needs_cpu_flag() and not arguments.use_cpu:
        arguments.use_cpu = True
        del arguments._setup_devices  # So that they are set up again.
        arguments.device  # noqa: B018


def _batch_factor(arguments: Any) -> int:
    """Returns how many times larger the global batch is than the sizes that the arguments name."""
    return 1 if arguments.accelerator_config.split_batches else arguments.world_size


@contextlib.contextmanager
def _with_global_sizes(arguments: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if arguments.world_size > 1:
            for name in _BATCH_SIZES:
                rows = getattr(arguments, name) * _batch_factor(arguments)
                stack.enter_context(attribute_replaced(arguments, name, rows))
            stack.enter_context(attribute_replaced(arguments, "distributed_state", Alone(arguments.distributed_state)))
        yield


def _on_global_batches(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def scoped(self: TrainerMixin, *args: Any, **kwargs: Any) -> Any:
        with self._as_one_process():
            return method(self, *args, **kwargs)

    return scoped


def _inherited(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(transformers.Trainer, name))
    def method(self: TrainerMixin, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(TrainerMixin, self), name)(*args, **kwargs)

    return method


class TrainerMixin(_Base):  # type: ignore[misc,valid-type]
    """Goes before any subclass of `transformers.Trainer`: `class Mine(TrainerMixin, SFTTrainer)`.

    `fxshard_options` are those of `torch.compile`.
    """

    def __init__(self, *args: Any, fxshard_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        self._options = checked_options(fxshard_options)
        self._loss_call: tuple[torch.nn.Module, Callable[..., Any]] | None = None
        given = (*args, *kwargs.values())
        self._given_args = next((each for each in given if isinstance(each, transformers.TrainingArguments)), None)
        # A subclass prepares its data, perhaps batch by batch, before it has an accelerator.
        with contextlib.ExitStack() as self._preparing:
            if self._given_args is not None:
                _use_all_ranks(self._given_args)
                self._preparing.enter_context(_with_global_sizes(self._given_args))
            super().__init__(*args, **kwargs)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in {"training_step", "prediction_step", "compute_loss"} & vars(cls).keys():
            setattr(cls, name, _on_global_batches(vars(cls)[name]))

    @contextlib.contextmanager
    def _as_one_process(self) -> Iterator[None]:
        """Makes the job look like one process, whose batch size is the global one."""
        with contextlib.ExitStack() as stack:
            if self.args.world_size > 1:
                rows = self._train_batch_size * _batch_factor(self.args)
                stack.enter_context(attribute_replaced(self, "_train_batch_size", rows))
                stack.enter_context(_with_global_sizes(self.args))
                stack.enter_context(self.accelerator.as_one_process())
            yield

    get_train_dataloader = _on_global_batches(_inherited("get_train_dataloader"))
    get_eval_dataloader = _on_global_batches(_inherited("get_eval_dataloader"))
    get_test_dataloader = _on_global_batches(_inherited("get_test_dataloader"))
    get_batch_samples = _on_global_batches(_inherited("get_batch_samples"))
    training_step = _on_global_batches(_inherited("training_step"))
    evaluation_loop = _on_global_batches(_inherited("evaluation_loop"))

    def create_accelerator_and_postprocess(self) -> None:
        self._preparing.close()
        _use_all_ranks(self.args)
        if (given := self._given_args) is not None and given is not self.args:  # The subclass has converted them.
            for name in _BATCH_SIZES:
                setattr(self.args, name, getattr(given, name))
        self._given_args = None
        if self.args.n_gpu > 1:
            raise UsageError(
                f"this process sees {self.args.n_gpu} GPUs, and Trainer would wrap the model in DataParallel. Start "
                f"the script with torchrun --nproc-per-node {self.args.n_gpu}, or set CUDA_VISIBLE_DEVICES to one."
            )
        super().create_accelerator_and_postprocess()
        Accelerator._adopt(self.accelerator, self._options)
        self.gather_function = self.accelerator.gather_for_metrics
        if self.model is not None:
            leave_meta_device(self.model, self.args.device, self._options)

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        model = super().call_model_init(*args, **kwargs)
        leave_meta_device(model, self.args.device, self._options)
        return model

    @_on_global_batches
    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any) -> Any:
        """Computes the loss. Where only the model's own loss is read, the graph drops the logits."""
        compute = super().compute_loss
        is_libraries = getattr(compute, "__func__", None) is transformers.Trainer.compute_loss
        reads_logits = return_outputs or self.label_smoother is not None or self.compute_loss_func is not None
        if is_libraries and not reads_logits and (calls := calls_of(model)) is not None:
            if self._loss_call is None or self._loss_call[0] is not model:
                self._loss_call = model, compiled_call(model, calls.options, loss_of)
            model = self._loss_call[1]
        return compute(model, inputs, return_outputs, *args, **kwargs)

    @_on_global_batches
    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        """Predicts. `preprocess_logits_for_metrics` gets sharded logits, and usually leaves little to gather."""
        results = super().prediction_step(*args, **kwargs)
        return results if self.preprocess_logits_for_metrics is not None else plain(results)

    def floating_point_ops(self, inputs: Any) -> Any:
        """Returns this rank's share, since the library adds them up."""
        return super().floating_point_ops(inputs) / self.args.world_size

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """Saves the whole model. Every rank must call it."""
        model = uncompiled(self.model)
        only = adapter_weights(model, model.state_dict()) if is_peft_model(model) else None
        with whole_state_dict(model, self.args.should_save, only):
            super().save_model(*args, **kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if self.control.should_log or self.control.should_evaluate or self.control.should_save:
            self.accelerator.meet()
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def store_flos(self) -> None:
        self.accelerator.meet()
        super().store_flos()

    # The library has no public hook for the rest of a checkpoint.
    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with whole_state_dict(self.optimizer, self.args.should_save):
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        self.accelerator.wait_for_everyone()  # The others would otherwise start a step, and time out in it.

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Loads the optimizer's state on the CPU. The library would put all of it on each GPU."""
        paths = [os.path.join(checkpoint or "", name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)]
        if checkpoint is None or not all(map(os.path.isfile, paths)):
            return super()._load_optimizer_and_scheduler(checkpoint)
        load = functools.partial(torch.load, map_location="cpu", weights_only=True)
        self.optimizer.load_state_dict(load(paths[0], mmap=True))
        self.lr_scheduler.load_state_dict(load(paths[1]))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Loads the random state and shares the first rank's, since the job that saved it may have had fewer ranks."""
        super()._load_rng_state(checkpoint)
        share_generators(self.args.device)


class Trainer(TrainerMixin, transformers.Trainer):
    """Takes the arguments of `transformers.Trainer`, and `fxshard_options`."""
