"""Teaches a language model to count, with Lightning.

torchrun --nproc-per-node 2 examples/with_lightning.py FOLDER
"""

import os
import sys

import lightning
import torch
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

from fxshard.integrations.lightning import Strategy


class Counting(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "num_hidden_layers": 1}
        self.model = LlamaForCausalLM(LlamaConfig(vocab_size=512, use_cache=False, **sizes))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        loss = self.model(input_ids=batch, labels=batch).loss
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


torch.manual_seed(0)
loader = DataLoader((torch.randint(512, (64, 1)) + torch.arange(64)) % 512, batch_size=4, shuffle=True)
devices = int(os.environ["LOCAL_WORLD_SIZE"])
trainer = lightning.Trainer(strategy=Strategy(), devices=devices, max_epochs=3, default_root_dir=sys.argv[1])
trainer.fit(Counting(), loader)
trainer.print(f"Final loss {trainer.callback_metrics['loss']:.3f}")
