"""Teaches a language model to count, with accelerate.

torchrun --nproc-per-node 2 examples/with_accelerate.py FOLDER
"""

import sys

import torch
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

from fxshard.integrations.accelerate import Accelerator  # The only change.

accelerator = Accelerator(gradient_accumulation_steps=2)
torch.manual_seed(0)
sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "num_hidden_layers": 1}
model = LlamaForCausalLM(LlamaConfig(vocab_size=512, use_cache=False, **sizes))
loader = DataLoader((torch.randint(512, (64, 1)) + torch.arange(64)) % 512, batch_size=2, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=3e-3), loader)

for _ in range(3):
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss := model(input_ids=batch, labels=batch).loss)
            optimizer.step()
            optimizer.zero_grad()
accelerator.save_model(model, sys.argv[1])
accelerator.print(f"Final loss {loss.item():.3f}")
accelerator.end_training()
