"""Teaches SmolLM2 to count with QLoRA, under transformers' Trainer. No rank ever holds the whole model.

pip install peft bitsandbytes
torchrun --nproc-per-node 2 examples/qlora.py FOLDER
"""

import sys

import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainingArguments

import fxshard
from fxshard.integrations.transformers import Trainer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

torch.manual_seed(0)
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(NAME, use_cache=False), dtype=torch.float32)
fxshard.quantize_on_meta(model, BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"))
fxshard.materialize(model, NAME)  # Quantizes one tensor at a time, and keeps this rank's part of it.
model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))

tokenizer = AutoTokenizer.from_pretrained(NAME)
texts = [" ".join(str(number) for number in range(start, start + 12)) for start in range(10, 58)]
rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts, return_tensors="pt").input_ids]

arguments = TrainingArguments(
    sys.argv[1], per_device_train_batch_size=2, num_train_epochs=1, learning_rate=1e-3, disable_tqdm=True
)
trainer = Trainer(model, arguments, train_dataset=rows)
loss = trainer.train().training_loss
trainer.save_model()  # The adapter, for peft.PeftModel.from_pretrained.
if trainer.is_world_process_zero():
    print(f"Mean loss {loss:.3f}")
