"""Trains a language model in pipeline stages, one on each rank, behind the usual loop.

torchrun --nproc-per-node 2 examples/stages.py
"""

import os

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import fxshard

ranks = int(os.environ["WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")

torch.manual_seed(0)
sizes = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4, "num_hidden_layers": 2 * ranks}
model = LlamaForCausalLM(LlamaConfig(vocab_size=256, use_cache=False, **sizes)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)


@torch.compile(backend="fxshard", options={"mesh": {"pp": ranks}, "pipeline": "pp", "microbatches": 4})
def loss_of(batch):
    return model(input_ids=batch, labels=batch).loss  # Returning the loss alone allows 1F1B.


for _ in range(30):
    loss = loss_of(((torch.randint(256, (16, 1)) + torch.arange(32)) % 256).to(device))  # The task is to count.
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()

if torch.distributed.get_rank() == 0:
    print(f"{fxshard.last_plan()}\nFinal loss {loss.item():.3f}")
