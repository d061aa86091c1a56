"""Trains a pretrained language model under bfloat16 autocast with one line, and checks each step against eager.

torchrun --nproc-per-node 2 examples/smollm2.py
"""

import copy
import os
import sys

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import fxshard  # Only for the comparison and the report.

NAME = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The capital of France is Paris, which lies on the Seine. The capital of Italy is Rome, which lies on the Tiber. "
    "The capital of Egypt is Cairo, which lies on the Nile. Most capitals were founded where a river could be crossed."
)
STEPS, FIRST_POSITION, MOST_RATIO = 3, 1024, 1.5  # Late positions are those that bfloat16 cannot tell apart.
# `scripts/demo` sets this where it stands in for GPUs. Those cannot be timed, so the plan is made for H100s.
NULL_GPU = os.environ.get("NULL_GPU")

local_rank, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
device = torch.device("cuda", local_rank % gpus) if gpus else torch.device("cpu")
if gpus:
    torch.cuda.set_device(device)
    if gpus < int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        torch.distributed.init_process_group("gloo")  # NCCL does not let ranks share a card.

# Transformers would otherwise download kernels of its own, and run them.
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, use_kernels=False).to(device).train()
tokens = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids.to(device)
positions = FIRST_POSITION + torch.arange(tokens.shape[1], device=device)[None]
torch.manual_seed(0)
for weight in model.parameters():  # They were saved in bfloat16, to which autocast would round small updates back.
    weight.data *= 1 + (torch.rand(weight.shape) - 0.5).to(device) / 256
eager, optimizer = copy.deepcopy(model), torch.optim.AdamW(model.parameters(), lr=1e-5)
compiled = torch.compile(model, backend="fxshard", options={"hardware": "h100"} if NULL_GPU else None)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, fxshard.ShardedTensor) else tensor).detach()


def forward_and_backward(run, autocast):
    """Returns the loss, each token's share of it, and the gradients."""
    run.zero_grad()
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        output = run(input_ids=tokens, position_ids=positions, labels=tokens, use_cache=False)
    output.loss.backward()
    losses = F.cross_entropy(whole(output.logits)[0, :-1].float(), tokens[0, 1:], reduction="none")
    return output.loss.item(), [losses], [whole(weight.grad) for weight in run.parameters()]


def error(tensors, exact):
    squares = [((a - b).square().sum(), b.square().sum()) for a, b in zip(tensors, exact, strict=True)]
    return (sum(of_error for of_error, _ in squares) / sum(of_exact for _, of_exact in squares)).sqrt().item()


lines, is_close = [], True
for step in range(1, STEPS + 1):
    exact_loss, *exact = forward_and_backward(eager, autocast=False)
    theirs = list(map(error, forward_and_backward(eager, autocast=True)[1:], exact))
    loss, *results = forward_and_backward(compiled, autocast=True)
    ours = list(map(error, results, exact))
    optimizer.step()
    eager.load_state_dict(fxshard.full_state_dict(model))  # Each step is compared at the same weights.
    is_close &= all(mine <= MOST_RATIO * other for mine, other in zip(ours, theirs, strict=True))
    lines.append(
        f"Step {step}: loss {loss:.4f} ({exact_loss:.4f} in float32). Error of the tokens' losses {ours[0]:.2%} "
        f"(eager's autocast {theirs[0]:.2%}), of the gradients {ours[1]:.2%} ({theirs[1]:.2%})"
    )

if int(os.environ.get("RANK", 0)) == 0:
    print(fxshard.last_plan())
    if NULL_GPU == "null":
        print(f"\nIt ran on {device.type} with the null GPU, where values are not computed. Try --interpret for those.")
    else:
        print(f"\nTrained on {device.type}{', interpreted' * bool(NULL_GPU)}, from position {FIRST_POSITION} on:")
        print(*lines, sep="\n")
    held = sum((w.to_local() if isinstance(w, fxshard.ShardedTensor) else w).nbytes for w in model.parameters())
    print(f"Rank 0 holds {held / 2**20:.1f} of {sum(w.nbytes for w in eager.parameters()) / 2**20:.1f} MiB of weights")
sys.exit(0 if NULL_GPU == "null" or is_close else f"The error is over {MOST_RATIO} times that of eager's autocast.")
