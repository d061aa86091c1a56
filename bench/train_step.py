"""One AdamW step of a Llama decoder: fxshard beside DDP, both fused by Inductor, alternating in one run.

torchrun --nproc-per-node 2 bench/train_step.py --width 1024 --batch 2 --tokens 64
"""

import argparse
import copy
import os
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import transformers

import fxshard


class Contender:
    def __init__(self, model: torch.nn.Module, loss_of: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self.model, self.loss_of = model, loss_of
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        self.seconds: list[float] = []

    def step(self, batch: torch.Tensor) -> torch.Tensor:
        """Returns the loss, averaged over the ranks."""
        dist.barrier()
        started = time.perf_counter()
        self.optimizer.zero_grad()
        loss = self.loss_of(batch)
        loss.backward()
        self.optimizer.step()
        if batch.is_cuda:
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - started)
        mean = loss.detach() / dist.get_world_size()
        dist.all_reduce(mean)
        return mean

    def weight_bytes(self) -> int:
        return sum(
            (p.to_local() if isinstance(p, fxshard.ShardedTensor) else p).nbytes for p in self.model.parameters()
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in {"width": 1024, "layers": 3, "batch": 2, "tokens": 64, "warmup": 4, "steps": 10}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if given.batch % ranks:
        parser.error(f"--batch must be a multiple of the {ranks} ranks, for DDP")

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=given.width,
        intermediate_size=3 * given.width,
        num_hidden_layers=given.layers,
        num_attention_heads=given.width // 64,
        vocab_size=8192,
        use_cache=False,
    )
    ours = transformers.LlamaForCausalLM(config).to(device)
    theirs = copy.deepcopy(ours)
    sharded = torch.compile(lambda ids: ours(input_ids=ids, labels=ids).loss, backend="fxshard")
    replicated = torch.compile(torch.nn.parallel.DistributedDataParallel(theirs, gradient_as_bucket_view=True))

    def ddp_loss(batch: torch.Tensor) -> torch.Tensor:
        own = batch.chunk(ranks)[rank]
        return replicated(input_ids=own, labels=own).loss

    contenders = {"fxshard": Contender(ours, sharded), "DDP": Contender(theirs, ddp_loss)}
    for batch in torch.randint(8192, (given.warmup + given.steps, given.batch, given.tokens)).to(device):
        torch.testing.assert_close(*(contender.step(batch) for contender in contenders.values()), rtol=1e-3, atol=0)
    if rank == 0:
        medians = {name: statistics.median(each.seconds[given.warmup :]) for name, each in contenders.items()}
        for name, each in contenders.items():
            speed, held = medians["DDP"] / medians[name], each.weight_bytes() / contenders["DDP"].weight_bytes()
            print(f"{name:8} {medians[name] * 1e3:7.0f} ms a step, {speed:.2f}x DDP's speed, {held:.2f}x its weights")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
