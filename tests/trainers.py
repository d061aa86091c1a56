"""Jobs of the training libraries, each beside one process with the global batch: `torchrun -m tests.trainers NAMES`."""

import contextlib
import functools
import importlib
import os
import random
import sys
import tempfile
import traceback
from unittest import mock

import accelerate
import datasets
import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, WeightedRandomSampler

from fxshard import ShardingError
from fxshard.integrations.accelerate import Accelerator
from fxshard.integrations.transformers import TrainerMixin
from tests.models import small_llama
from tests.support import assert_same, fast_links, local, whole

WORDS, OPTIONS = 29, {"fuse": False}


class Job:
    """Each rank's batch has two rows."""

    def __init__(self, is_sharded, folder):
        self.is_sharded, self.folder = is_sharded, folder
        self.rows = 2 if is_sharded else 2 * RANKS

    def trainer(self, base, arguments, settings=None, **given):
        usual = {"per_device_train_batch_size": self.rows, "per_device_eval_batch_size": self.rows, "max_steps": 2}
        usual |= {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 1e6, "logging_steps": 1, "save_strategy": "no"}
        usual |= {"use_cpu": True, "bf16": False, "disable_tqdm": True, "gradient_checkpointing": False}
        if self.is_sharded:
            base, given = type(base.__name__, (TrainerMixin, base), {}), given | {"fxshard_options": OPTIONS}
        trainer = base(
            model=given.pop("model", None) or model(), args=arguments(self.folder, **usual | (settings or {})), **given
        )
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer

    def train(self, *args, **kwargs):
        (trainer := self.trainer(*args, **kwargs)).train()
        weights = list(trainer.model.parameters())
        assert any(local(weight).numel() < weight.numel() for weight in weights) == self.is_sharded
        rows = trainer.state.log_history
        norms = [row["grad_norm"] for row in rows if "grad_norm" in row]
        assert max(norms) > 0
        return weights, norms, [row[key] for row in rows for key in ("loss", "num_tokens", "reward_std") if key in row]


def model(kind=transformers.AutoModelForCausalLM, **changes):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 2}
    tokens = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return kind.from_config(small_llama(1, initializer_range=0.2, **sizes, **tokens, **changes).config)


def tokenizer():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(WORDS)}, "w0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="w0", bos_token="w1", eos_token="w2")


def text(length=3):
    return " ".join(f"w{n}" for n in torch.randint(3, WORDS, (length,)).tolist()) + " "


def trl_job(name, columns, settings=None, **makers):
    def run(job):
        package, _, kind = name.rpartition(".")
        module = importlib.import_module(f"trl.experimental.{package}" if package else "trl")
        rows = [{key: bool(n % 2) if key == "label" else text() for key in columns.split()} for n in range(24)]
        given = {key: make() for key, make in makers.items()}
        given |= {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer()}
        return job.train(getattr(module, f"{kind}Trainer"), getattr(module, f"{kind}Config"), settings, **given)

    return run


def scorer():
    return lambda completion_ids, **_: [float(sum(ids) % 5) for ids in completion_ids]


def examples(count):
    ids = [torch.randint(3, WORDS, (2 + n * 3 % 5,)).tolist() for n in range(count)]
    return [{"input_ids": row} for row in ids]


def collate(rows):
    ids = torch.tensor([row["input_ids"] + [0] * (6 - len(row["input_ids"])) for row in rows])
    return {"input_ids": ids, "labels": ids.masked_fill(ids == 0, -100)}


def sampled_by(strategy):
    def run(job):
        data = {"train_dataset": examples(12 * RANKS), "data_collator": collate}
        return job.train(
            transformers.Trainer, transformers.TrainingArguments, {"train_sampling_strategy": strategy}, **data
        )

    return run


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def stream(job):
    trainer = job.trainer(transformers.Trainer, transformers.TrainingArguments, data_collator=collate)
    output = trainer.predict(Stream(examples(2 * RANKS + 2)), ignore_keys=["past_key_values"])
    return torch.tensor(output.predictions), output.metrics["test_loss"]


def factor_in_own_loop(job):
    """As accelerate's examples weigh tokens under DDP."""
    accelerator = Accelerator(fxshard_options=OPTIONS) if job.is_sharded else accelerate.Accelerator(cpu=True)
    assert accelerator.num_processes * job.rows == 2 * RANKS
    trained, loader = accelerator.prepare(model(), DataLoader(examples(4 * RANKS), job.rows, collate_fn=collate))
    for batch in list(loader):
        tokens = accelerator.gather(batch["labels"].ne(-100).sum()).sum()
        accelerator.backward(trained(**batch).loss * accelerator.num_processes / tokens)
    return [weight.grad for weight in trained.parameters()]


def stale_factor(job):
    """The count is read before the loop. One process needs no remedy."""
    accelerator = Accelerator(fxshard_options=OPTIONS) if job.is_sharded else accelerate.Accelerator(cpu=True)
    trained, loader = accelerator.prepare(model(), DataLoader(examples(4 * RANKS), job.rows, collate_fn=collate))
    processes = accelerator.num_processes
    for batch in loader:
        accelerator.backward(trained(**batch).loss)
        accelerator.gather(batch["labels"].ne(-100).sum())  # For a log.
    for batch in loader:
        tokens = accelerator.gather(batch["labels"].ne(-100).sum()).sum()
        refusal = pytest.raises(ShardingError, match="num_processes here")
        with refusal if job.is_sharded else contextlib.nullcontext():
            accelerator.backward(0 * trained(**batch).loss * processes / tokens)
    return [weight.grad for weight in trained.parameters()]


def lightning_predictions(job):
    import lightning

    from fxshard.integrations.lightning import Strategy

    class Doubling(lightning.LightningModule):
        def predict_step(self, batch):
            return batch * 2 * self.trainer.world_size

    class Writer(lightning.pytorch.callbacks.BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, indices):
            self.seen = predictions, indices

    sharding = {"strategy": Strategy(fxshard_options=OPTIONS), "devices": RANKS} if job.is_sharded else {}
    settings = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "use_distributed_sampler": False}
    trainer = lightning.Trainer(
        callbacks=[writer := Writer("epoch")], default_root_dir=job.folder, **settings, **sharding
    )
    trainer.predict(Doubling(), DataLoader(torch.arange(4.0 * RANKS + 1), job.rows))
    return writer.seen


def noise(rows):
    return torch.rand(len(rows)) + random.random()


def draws_between_epochs(job):
    accelerator, seen = Accelerator() if job.is_sharded else accelerate.Accelerator(cpu=True), []
    loader = accelerator.prepare(DataLoader(range(4 * RANKS), job.rows, collate_fn=noise))
    for _ in range(2):
        seen += loader
        random.choices("ab", k=int(accelerator.is_main_process))
    return seen


def split_batches(job):
    """The sizes in the arguments are the global ones already."""
    settings = {"accelerator_config": {"split_batches": True}, "per_device_train_batch_size": 2 * RANKS}
    rows = [dict.fromkeys(("input_ids", "labels"), row) for row in torch.randint(WORDS, (8 * RANKS, 5))]
    given = {"model": model(), "train_dataset": rows}
    return job.trainer(transformers.Trainer, transformers.TrainingArguments, settings, **given).train().training_loss


def lightning_order(job):
    """Each loader's rows come in its own order, although the first rank alone draws between the epochs."""
    import lightning

    from fxshard.integrations.lightning import Strategy

    seen, rows = [], torch.arange(6.0 * RANKS)

    class Noting(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batches):
            return {"loss": self.scale.square(), "rows": self.all_gather(torch.stack(batches)).flatten()}

        def on_train_batch_end(self, outputs, *_):
            seen.append(outputs["rows"])

        def on_train_epoch_end(self):
            torch.rand(int(self.trainer.is_global_zero))
            seen.append(self.all_gather(rows).sum() / self.trainer.world_size)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    sharding = {"strategy": Strategy(fxshard_options=OPTIONS), "devices": RANKS} if job.is_sharded else {}
    settings = {"accelerator": "cpu", "max_epochs": 2, "barebones": True, "default_root_dir": job.folder}
    samplers = (None, RandomSampler(rows), WeightedRandomSampler(rows, len(rows)))
    loaders = [DataLoader(rows, job.rows, sampler=sampler) for sampler in samplers]
    lightning.seed_everything(1, workers=True)
    torch.rand(1)
    loaders.append(DataLoader(rows, job.rows, num_workers=1, collate_fn=noise))
    lightning.Trainer(**settings, **sharding).fit(Noting(), loaders)
    return seen


class Counted(list):
    fetched = 0

    def __getitem__(self, index):
        self.fetched += 1
        return super().__getitem__(index)


def own_rows(job):
    """Under each library, a rank fetches its share of an epoch's rows. All but the first fetch one more, to compare."""
    import lightning

    from fxshard.integrations.lightning import Strategy

    class Passing(lightning.LightningModule):
        def predict_step(self, batch):
            return batch["input_ids"] + 1

    three = [Counted(examples(8 * RANKS)) for _ in range(3)]
    loaders = [DataLoader(rows, job.rows, collate_fn=collate) for rows in three]
    data = {"train_dataset": three[0], "data_collator": collate}
    seen = [job.train(transformers.Trainer, transformers.TrainingArguments, {"max_steps": 4}, **data)]
    seen += (Accelerator() if job.is_sharded else accelerate.Accelerator(cpu=True)).prepare(loaders[1])
    sharding = {"strategy": Strategy(fxshard_options=OPTIONS), "devices": RANKS} if job.is_sharded else {}
    settings = {"accelerator": "cpu", "barebones": True, "default_root_dir": job.folder}
    seen += lightning.Trainer(**settings, **sharding).predict(Passing(), loaders[2])
    share = 8 + bool(dist.get_rank()) if job.is_sharded else 8 * RANKS
    assert [rows.fetched for rows in three] == [share] * 3
    return seen


PAIRS, SHORT = "prompt chosen rejected", {"max_completion_length": 3}
GROUPS, LIMITED = {**SHORT, "num_generations": 2}, {"max_length": 16}
CLASSIFIER = functools.partial(model, transformers.AutoModelForSequenceClassification, num_labels=1)
JOBS = {
    "GRPO": trl_job("GRPO", "prompt", GROUPS | {"scale_rewards": "batch"}, reward_funcs=scorer),
    "stream": stream,
    "factor": factor_in_own_loop,
    "stale": stale_factor,
    "rebalance": sampled_by("batch_rebalance"),
    "lengths": sampled_by("group_by_length"),
    "SFT": trl_job("SFT", "prompt completion"),
    "DPO": trl_job("DPO", PAIRS, ref_model=model),
    "KTO": trl_job("KTO", "prompt completion label", ref_model=model),
    "Reward": trl_job("Reward", "chosen rejected", model=CLASSIFIER),
    "RLOO": trl_job("RLOO", "prompt", GROUPS | {"beta": 0.0}, reward_funcs=scorer),
    "Distillation": trl_job("Distillation", "prompt", SHORT, teacher_model=model),
    "CPO": trl_job("cpo.CPO", PAIRS, LIMITED),
    "ORPO": trl_job("orpo.ORPO", PAIRS, LIMITED),
    "GMPO": trl_job("gmpo.GMPO", "prompt", GROUPS, reward_funcs=scorer),
    "lightning": lightning_predictions,
    "order": lightning_order,
    "draws": draws_between_epochs,
    "split": split_batches,
    "rows": own_rows,
}
RANKS = int(os.environ.get("WORLD_SIZE", 1))


def observed(name, is_sharded):
    variables = {key: value for key, value in os.environ.items() if is_sharded or not key.endswith(("RANK", "_SIZE"))}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, variables, clear=True))
        if not is_sharded:
            stack.enter_context(mock.patch.object(dist, "is_initialized", lambda: False))
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()
        torch.compiler.reset()
        transformers.set_seed(0)
        return whole(JOBS[name](Job(is_sharded, stack.enter_context(tempfile.TemporaryDirectory()))))


def main():
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TQDM_DISABLE": "1"}
    dist.init_process_group("gloo")
    failed = []
    for name in sys.argv[1:]:
        try:
            expected = observed(name, is_sharded=False)
            with fast_links():
                assert_same(observed(name, is_sharded=True), expected)
        except Exception:
            failed.append(name)
            traceback.print_exc()
    sys.exit(f"These differ from one process: {failed}" if failed else 0)


if __name__ == "__main__":
    main()
