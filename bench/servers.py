"""Starts the servers that `bench.serving` compares. As a program, it is transformers' server under its `tp_plan`."""

from __future__ import annotations

import argparse
import contextlib
import http.client
import json
import os
import queue
import socket
import subprocess
import sys
import threading
import time
import types
from pathlib import Path

import torch
import transformers

_DTYPES = {"fp32": "float32", "bf16": "bfloat16"}
# For every server, as `fxshard serve` has them on a CPU.
_PAGE_TOKENS, _STEP_TOKENS, _CACHE_TOKENS, _SLOTS = 32, 256, 16384, 32


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as bound:
        return bound.getsockname()[1]


def torchrun(ranks: int) -> list[str]:
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", *rendezvous, f"--nproc-per-node={ranks}"]


class Server(contextlib.AbstractContextManager):
    """A command that takes `--port`, and answers `/health`."""

    def __init__(self, command: list[object], threads: int, log: Path) -> None:
        self.port, self.log, environment = free_port(), log, {**os.environ, "OMP_NUM_THREADS": str(threads)}
        with log.open("w") as file:
            words = [*map(str, command), "--port", str(self.port)]
            self.process = subprocess.Popen(words, stdout=file, stderr=file, env=environment)

    def health(self) -> int | None:
        with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as to:
            to.request("GET", "/health")
            return to.getresponse().status
        return None

    def wait_until_ready(self) -> None:
        while self.health() != 200:
            if self.process.poll() is not None:
                raise RuntimeError(f"{self.process.args} has ended:\n{self.log.read_text()[-3000:]}")
            time.sleep(0.5)

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.wait()


def commands(name: str, flags: argparse.Namespace, folder: Path) -> tuple[list[object], int]:
    """Returns a server's command, and the threads of each of its processes."""
    model, dtype = flags.model, _DTYPES[flags.dtype]
    if name == "fxshard":
        own = ["--dtype", flags.dtype, "--cache-tokens", _CACHE_TOKENS]
        return [*torchrun(flags.ranks), "-m", "fxshard", "serve", model, *own], 1
    if name == "tp_plan":
        return [*torchrun(flags.ranks), "-m", "bench.servers", model, "--dtype", dtype], 1
    if name == "transformers":
        own = ["--continuous-batching", "--dtype", dtype, "--host", "127.0.0.1", "--log-level", "warning"]
        own += ["--cb-block-size", _PAGE_TOKENS, "--cb-num-blocks", _CACHE_TOKENS // _PAGE_TOKENS]
        own += ["--cb-max-batch-tokens", _STEP_TOKENS]
        return [Path(sys.executable).with_name("transformers"), "serve", model, *own], flags.ranks
    write_gguf(model, dtype, path := folder / "model.gguf")
    own = ["--threads", flags.ranks, "--parallel", _SLOTS, "--ctx-size", _CACHE_TOKENS, "--host", "127.0.0.1"]
    return [flags.llama_server, "--model", path, *own], flags.ranks


def write_gguf(name: str, dtype: str, path: Path) -> None:
    """Converts a Llama with a byte-level tokenizer, which is taken to split text as SmolLM's does."""
    import gguf  # Only llama.cpp needs it.

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config, tokenizer = model.config, transformers.AutoTokenizer.from_pretrained(name)
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        sys.exit(f"{name} is not a plain Llama, so leave llama.cpp out of --peers.")
    writer, names = gguf.GGUFWriter(path, "llama"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 999)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    special, kinds = tokenizer.added_tokens_decoder, gguf.TokenType
    writer.add_token_types([kinds.CONTROL if i in special else kinds.NORMAL for i in range(config.vocab_size)])
    writer.add_token_merges([" ".join(pair) for pair in json.loads(tokenizer._tokenizer.to_str())["model"]["merges"]])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    for key, weight in model.named_parameters():
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, and not halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        is_narrow = dtype == "bfloat16" and weight.ndim == 2
        kind = gguf.GGMLQuantizationType.BF16 if is_narrow else gguf.GGMLQuantizationType.F32
        stored = gguf.quants.quantize(weight.detach().numpy(), kind)
        writer.add_tensor(names.get_name(key, try_suffixes=(".weight",)), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def serve_with_tp_plan() -> None:
    """`transformers serve` has no ranks, so this puts its parts around a model that the library has split."""
    import uvicorn
    from transformers.cli.serving import completion, model_manager, server, utils

    parser = argparse.ArgumentParser()
    for argument in ("model", "--dtype", "--port"):
        parser.add_argument(argument)
    flags, ranks = parser.parse_args(), int(os.environ["WORLD_SIZE"])
    settings = transformers.ContinuousBatchingConfig(
        page_size=_PAGE_TOKENS, num_blocks=_CACHE_TOKENS // _PAGE_TOKENS, max_batch_tokens=_STEP_TOKENS
    )
    config = transformers.AutoConfig.from_pretrained(flags.model)
    if config.num_key_value_heads % ranks:  # The plan cannot split these, so attention stays whole.
        config.base_model_tp_plan = {k: v for k, v in config.base_model_tp_plan.items() if "self_attn" not in k}
    split = transformers.DistributedConfig(tp_size=ranks)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        flags.model, config=config, dtype=flags.dtype, distributed_config=split
    )
    results = queue.Queue()
    runner = utils.CBGenerateRunner(model, None, lambda *message: results.put(message), settings)
    if int(os.environ["RANK"]):
        threading.Event().wait()
    requests = types.SimpleNamespace(put=lambda message: getattr(runner, message[0])(*message[1:]))
    state = utils.GenerationState(continuous_batching=True)
    models = model_manager.ModelManager(None, state, force_model=flags.model, engine_connection=(requests, results, 0))
    app = server.build_server(models, None, completion.CompletionHandler(models, state), None, None, None)
    uvicorn.run(app, host="127.0.0.1", port=int(flags.port), log_level="warning")


if __name__ == "__main__":
    serve_with_tp_plan()
