"""Fine-tunes a language model with each training library, as it is or with fxshard's class in the place of its own.

    torchrun --nproc-per-node 2 -m tests.stacks STACK MODEL FOLDER [--lora] [--quantized] [--resume] [--killed]

Each job takes the same global batches, checkpoints half way, and writes what it logged to log.json.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import signal
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers

from fxshard.compiler import driver
from tests.integrations.test_quantized import bitsandbytes, quantized_tensors, share
from tests.support import fast_links, local

ROWS, ACCUMULATION, STEPS, RATE, MOST_NORM = 6, 2, 4, 5e-5, 0.5


@dataclasses.dataclass
class Job:
    stack: str
    model: str
    folder: str
    lora: bool = False
    quantized: bool = False
    resume: bool = False
    killed: bool = False  # Just after its checkpoint.
    ragged: bool = False  # The last batches are short, which takes further graphs.
    options: dict | None = None  # fxshard's, or None for the library as it is.

    @property
    def rows(self):
        return ROWS // int(os.environ.get("WORLD_SIZE", 1))

    @property
    def training(self):
        return examples(ROWS * ACCUMULATION * STEPS - self.ragged, 0)

    @property
    def held_out(self):
        return examples(2 * ROWS - 2 * self.ragged, 1)

    def report(self, log, model, optimizer):
        """With the first rank's shares of the state and of the training graphs' FLOPs."""
        states = [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
        tensors = [*model.parameters(), *states]
        state = sum(local(tensor).numel() for tensor in tensors) / sum(tensor.numel() for tensor in tensors)
        trained = [call.args[0] for call in driver.diagnose.call_args_list if call.args[0].trained]
        plans, ops = [p.plan for p in trained], {call.op for p in trained for call in p.captured.graph.calls}
        work = sum(plan.rank_flops for plan in plans) / max(1, sum(plan.flops for plan in plans))
        written = {"log": log, "state": state, "work": work, "ops": list(map(str, ops))}
        written |= {"quantized": share(quantized_tensors(model))} if self.quantized and trained else {}
        if os.environ.get("RANK", "0") == "0":
            Path(self.folder, "log.json").write_text(json.dumps(written))

    def has_saved(self, *results):
        if self.killed:
            self.report(*results)
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


def examples(count, seed):
    """Of different lengths, so that a mean of the ranks' means would be wrong."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, 13, (count,), generator=generator).tolist()
    return [{"input_ids": torch.randint(3, 60, (length,), generator=generator).tolist()} for length in lengths]


def collate(rows):
    ids = torch.tensor([row["input_ids"] + [0] * (12 - len(row["input_ids"])) for row in rows])
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def hits(predictions, labels):
    return (predictions[:, :-1] == labels[:, 1:]).sum(), (labels[:, 1:] != -100).sum()


def pretrained(job):
    settings = {"dtype": torch.float32}
    if job.quantized:
        bitsandbytes()
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
        settings["quantization_config"] = transformers.BitsAndBytesConfig(load_in_4bit=True, **nf4)
        settings["device_map"] = {"": "cpu"}
    return transformers.AutoModelForCausalLM.from_pretrained(job.model, **settings)


def model_of(job):
    torch.manual_seed(0)
    model = pretrained(job).train()
    model.config.use_cache = False
    model.gradient_checkpointing_enable()
    if job.lora:
        import peft

        model = peft.get_peft_model(
            model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        )
    return model


def with_trainer(job, base=transformers.Trainer, arguments=transformers.TrainingArguments, **given):
    from fxshard.integrations.transformers import Trainer, TrainerMixin

    class Killer(transformers.TrainerCallback):
        def on_save(self, *args, **kwargs):
            job.has_saved(*results())

    def results():
        rows, timings = trainer.state.log_history, ("runtime", "second", "time", "train_loss")
        log = {f"{key} {row['step']}": v for row in rows for key, v in row.items() if not key.endswith(timings)}
        return log, trainer.model, trainer.optimizer

    def metrics(evaluation):
        right, total = hits(evaluation.predictions, evaluation.label_ids)
        return {"accuracy": right / total, "rows": len(evaluation.label_ids), "checksum": evaluation.predictions.mean()}

    settings = arguments(
        job.folder,
        per_device_train_batch_size=job.rows,
        per_device_eval_batch_size=job.rows,
        gradient_accumulation_steps=ACCUMULATION,
        num_train_epochs=1,
        learning_rate=RATE,
        max_grad_norm=MOST_NORM,
        logging_steps=1,
        save_steps=STEPS // 2,
        include_num_input_tokens_seen="all",
        disable_tqdm=True,
        bf16=False,
        use_cpu=base is not transformers.Trainer,
    )
    given = {"train_dataset": job.training, "eval_dataset": job.held_out, "data_collator": collate, **given}
    if job.options is not None:
        given["fxshard_options"] = job.options
        base = Trainer if base is transformers.Trainer else type("Sharded", (TrainerMixin, base), {})
    trainer = base(
        model_of(job),
        args=settings,
        compute_metrics=metrics,
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
        callbacks=[Killer()],
        **given,
    )
    trainer.train(resume_from_checkpoint=job.resume and f"{job.folder}/checkpoint-{STEPS // 2}")
    trainer.evaluate()
    trainer.save_model(f"{job.folder}/final")
    return results()


def with_trl(job):
    import datasets
    import tokenizers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0, "start": 1, "end": 2}, "pad"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end")
    data = {
        "train_dataset": datasets.Dataset.from_list(job.training),
        "eval_dataset": datasets.Dataset.from_list(job.held_out),
    }
    with mock.patch.dict(os.environ, HF_HUB_DISABLE_TELEMETRY="1", CI="1"):
        return with_trainer(job, trl.SFTTrainer, trl.SFTConfig, processing_class=tokenizer, data_collator=None, **data)


def loaders(job):
    return [torch.utils.data.DataLoader(rows, job.rows, collate_fn=collate) for rows in (job.training, job.held_out)]


def with_accelerate(job):
    import accelerate

    from fxshard.integrations.accelerate import Accelerator

    if job.options is None:
        accelerator = accelerate.Accelerator(gradient_accumulation_steps=ACCUMULATION)
    else:
        accelerator = Accelerator(gradient_accumulation_steps=ACCUMULATION, fxshard_options=job.options, loss_only=True)
    model, log = model_of(job), {}
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], RATE)
    model, optimizer, training, held_out = accelerator.prepare(model, optimizer, *loaders(job))
    step = STEPS // 2 * job.resume
    if job.resume:
        accelerator.load_state(f"{job.folder}/half")
    for batch in accelerator.skip_first_batches(training, step * ACCUMULATION):
        with accelerator.accumulate(model):
            accelerator.backward(loss := model(**batch).loss)
            if accelerator.sync_gradients:
                log[f"grad_norm {(step := step + 1)}"] = accelerator.clip_grad_norm_(
                    model.parameters(), MOST_NORM
                ).item()
                log[f"loss {step}"] = accelerator.reduce(loss, "mean").item()
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients and step == STEPS // 2:
            accelerator.save_state(f"{job.folder}/half")
            job.has_saved(log, model, optimizer)
    model.eval()
    losses, predictions = [], []
    for batch in held_out:
        with torch.no_grad():
            outputs = model(**batch)
        losses.append(accelerator.gather_for_metrics(outputs.loss.repeat(job.rows)))
        predictions.append(accelerator.gather_for_metrics(outputs.logits.argmax(-1)))
    log |= {
        f"eval_loss {step}": torch.cat(losses).mean().item(),
        f"checksum {step}": torch.cat(predictions).sum().item(),
    }
    accelerator.unwrap_model(model).save_pretrained(
        f"{job.folder}/final", is_main_process=accelerator.is_main_process, save_function=accelerator.save
    )
    return log, model, optimizer


def with_lightning(job):
    import lightning
    import torchmetrics

    from fxshard.integrations.lightning import Strategy

    log = {}

    class Tuning(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.tokens = model_of(job), torchmetrics.SumMetric()

        def training_step(self, batch):
            outputs = self.model(**batch)
            self.log("loss", outputs.loss, sync_dist=True)
            return outputs.loss

        def validation_step(self, batch):
            outputs = self.model(**batch)
            checksum = outputs.logits.argmax(-1).sum().float()
            self.log("eval_loss", outputs.loss, sync_dist=True)
            self.log("checksum", checksum, sync_dist=True, reduce_fx="sum")
            self.tokens.update(batch["attention_mask"].sum())
            self.log("tokens", self.tokens)

        def on_before_optimizer_step(self, optimizer):
            gradients = [p.grad for p in self.parameters() if p.grad is not None]
            log[f"grad_norm {self.global_step + 1}"] = torch.nn.utils.get_total_norm(gradients).item()
            log[f"loss {self.global_step + 1}"] = self.trainer.callback_metrics["loss"].item()

        def on_train_epoch_end(self):
            if self.global_step == STEPS // 2:
                self.trainer.save_checkpoint(f"{job.folder}/half.ckpt")
                job.has_saved(log, self, self.trainer.optimizers[0])

        def configure_optimizers(self):
            return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], RATE)

    sharding = {} if job.options is None else {"strategy": Strategy(fxshard_options=job.options)}
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ROWS // job.rows,
        max_epochs=2,
        limit_train_batches=STEPS // 2 * ACCUMULATION,  # It cannot resume a loader within an epoch.
        accumulate_grad_batches=ACCUMULATION,
        gradient_clip_val=MOST_NORM,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
        **sharding,
    )
    module, (training, held_out) = Tuning(), loaders(job)
    trainer.fit(module, training, ckpt_path=f"{job.folder}/half.ckpt" if job.resume else None)
    (optimizer,) = trainer.optimizers
    log |= {f"{key} {STEPS}": value for key, value in trainer.validate(module, held_out, verbose=False)[0].items()}
    module.model.save_pretrained(f"{job.folder}/final", is_main_process=trainer.is_global_zero)
    return log, module, optimizer


STACKS = {"trainer": with_trainer, "trl": with_trl, "accelerate": with_accelerate, "lightning": with_lightning}


def run(job):
    from accelerate.state import AcceleratorState, GradientState

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ))
        stack.callback(AcceleratorState._reset_state, reset_partial_state=True)
        stack.callback(GradientState._reset_state)
        if dist.is_initialized():  # As torchrun would have.
            rank, size = str(dist.get_rank()), str(dist.get_world_size())
            os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, GROUP_RANK="0")
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", TORCHELASTIC_RUN_ID="tests")
            stack.enter_context(fast_links())
            stack.enter_context(mock.patch("fxshard.capture.losses.CHUNKED_BYTES", 1))
        stack.enter_context(mock.patch.object(driver, "diagnose", wraps=driver.diagnose))
        job.report(*STACKS[job.stack](job))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("stack", "model", "folder"):
        parser.add_argument(name)
    for name in ("--lora", "--quantized", "--resume", "--killed"):
        parser.add_argument(name, action="store_true")
    parser.add_argument("--options", type=json.loads, default={})
    run(Job(**vars(parser.parse_args())))
