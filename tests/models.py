"""Hugging Face models, and training them beside an eager copy."""

import copy

import torch
import transformers

from tests.support import whole

NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}


def small_llama(layers=2, **changes):
    """As SmolLM2: 9 query heads, 3 key/value heads and a tied embedding."""
    sizes = {
        "hidden_size": 72,
        "intermediate_size": 100,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "vocab_size": 203,
    }
    config = transformers.LlamaConfig(num_hidden_layers=layers, tie_word_embeddings=True, **{**sizes, **changes})
    return transformers.LlamaForCausalLM(config)


def small_gpt2(layers=2, **changes):
    """As GPT-2: one weight for queries, keys and values, and an odd vocabulary."""
    sizes = {"n_embd": 48, "n_head": 6, "n_positions": 32, "vocab_size": 211, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=layers, **{**sizes, **NO_DROPOUT, **changes}))


SMALL_MODELS = {"llama": small_llama, "gpt2": small_gpt2}


def train(model, optimizer, batches):
    """The logits of the first step, and each step's loss and gradient norm."""
    logits, losses, norms = None, [], []
    for batch in batches:
        optimizer.zero_grad()
        output = model(input_ids=batch, labels=batch, use_cache=False)
        output.loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        losses.append(output.loss.item())
        logits = whole(output.logits) if logits is None else logits
    return logits, torch.tensor(losses), torch.tensor(norms)


def train_beside_eager(model, batches, options, **adam):
    """Trains `model` compiled and a copy of it eagerly. Returns both results, and the former's optimizer."""
    reference = copy.deepcopy(model)
    expected = train(reference, torch.optim.AdamW(reference.parameters(), **adam), batches)
    del reference
    optimizer = torch.optim.AdamW(model.parameters(), **adam)
    return train(torch.compile(model, backend="fxshard", options=options), optimizer, batches), expected, optimizer
