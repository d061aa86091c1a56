"""Trains a small language model. Each rank loads its own rows, and a restart resumes from the last checkpoint.

torchrun --nproc-per-node 2 --max-restarts 3 examples/train.py FOLDER
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils.data import DataLoader, DistributedSampler
from transformers import LlamaConfig, LlamaForCausalLM

import fxshard

folder, rank, ranks = Path(sys.argv[1]), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)

torch.manual_seed(0)
sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "num_hidden_layers": 1}
model = LlamaForCausalLM(LlamaConfig(vocab_size=512, use_cache=False, **sizes)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
compiled = torch.compile(model, backend="fxshard")

rows = (torch.randint(512, (64, 1)) + torch.arange(64)) % 512  # The task is to count.
sampler = DistributedSampler(rows, ranks, rank)


def state():
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


# A checkpoint's `.metadata` is written last.
done = max((int(path.parent.name) for path in folder.glob("*/.metadata")), default=0)
if done:
    dcp.load(loaded := state(), checkpoint_id=folder / str(done))
    set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])

for epoch in range(done, 3):
    sampler.set_epoch(epoch)
    for own in DataLoader(rows, batch_size=4, sampler=sampler):
        batch = fxshard.from_local(own.to(device), {"rank": ranks}, ("rank", None))
        loss = compiled(input_ids=batch, labels=batch).loss  # Of all ranks' rows.
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    dcp.save(state(), checkpoint_id=folder / str(epoch + 1))
    if rank == 0:
        print(f"Epoch {epoch + 1}: loss {loss.item():.3f}")
