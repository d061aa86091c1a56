"""Generates text with the default cache, which grows.

torchrun --nproc-per-node 2 examples/generate.py [MODEL]
"""

import os
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

name = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)

tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
prompt = tokenizer("The three primary colours are", return_tensors="pt").to(device)
settings = {"max_new_tokens": 16, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}

expected = model.generate(**prompt, **settings)
model.compile(backend="fxshard")
tokens = model.generate(**prompt, **settings)
if os.environ["RANK"] == "0":
    print(tokenizer.decode(tokens[0]), f"\nThe same as in eager: {tokens.equal(expected)}")
