"""Teaches a language model to count, with transformers' Trainer.

torchrun --nproc-per-node 2 examples/with_trainer.py FOLDER
"""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

from fxshard.integrations.transformers import Trainer  # The only change.

torch.manual_seed(0)
sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "num_hidden_layers": 1}
model = LlamaForCausalLM(LlamaConfig(vocab_size=512, **sizes))
rows = [{"input_ids": row, "labels": row} for row in (torch.randint(512, (64, 1)) + torch.arange(64)) % 512]

arguments = TrainingArguments(sys.argv[1], per_device_train_batch_size=4, learning_rate=3e-3, disable_tqdm=True)
trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
trainer.train()
trainer.save_model()
loss = trainer.evaluate()["eval_loss"]
if trainer.is_world_process_zero():
    print(f"Final loss {loss:.3f}")
