"""Shards a pretrained language model with one line, and compares it with eager.

torchrun --nproc-per-node 2 examples/smollm2.py
"""

import os
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fxshard  # Only for the report below.

NAME = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"
# `scripts/demo` sets this where it stands in for GPUs. Those cannot be timed, so the plan is made for H100s.
NULL_GPU = os.environ.get("NULL_GPU")

local_rank, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
device = torch.device("cuda", local_rank % gpus) if gpus else torch.device("cpu")
if gpus:
    torch.cuda.set_device(device)
    if gpus < int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        torch.distributed.init_process_group("gloo")  # NCCL does not let ranks share a card.

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(device).eval()
tokens = tokenizer(PROMPT, return_tensors="pt").input_ids.to(device)
whole_bytes = sum(parameter.nbytes for parameter in model.parameters())

with torch.no_grad():
    expected = model(tokens, use_cache=False).logits
    model = torch.compile(model, backend="fxshard", options={"hardware": "h100"} if NULL_GPU else None)
    logits = model(tokens, use_cache=False).logits

difference, scale = (logits - expected).abs().max().item(), expected.abs().max().item()
word = tokenizer.decode(logits[0, -1].argmax().item())
with torch.no_grad():
    held = [sum((p.to_local() if isinstance(p, fxshard.ShardedTensor) else p).nbytes for p in model.parameters())]
if torch.distributed.is_initialized():
    own, held = held[0], held * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(held, own)

if int(os.environ.get("RANK", 0)) == 0:
    print(fxshard.last_plan())
    if NULL_GPU == "null":
        print(f"\nIt ran on {device.type} with the null GPU, where values are not computed. Try --interpret for those.")
    else:
        print(f"\n{PROMPT!r} -> {word!r} on {device.type}{', interpreted' * bool(NULL_GPU)}")
        print(f"Largest difference from eager: {difference:.1e}, in logits of up to {scale:.1f}")
    for rank, nbytes in enumerate(held):
        print(f"Rank {rank} holds {nbytes / 2**20:.1f} of {whole_bytes / 2**20:.1f} MiB of weights")
sys.exit(0 if NULL_GPU == "null" or difference <= 1e-4 * scale else "The result differs from eager's.")
