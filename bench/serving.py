"""Requests of mixed lengths arriving over time, at fxshard's server and its peers: `scripts/bench serving`.

All servers hold the same model in the same dtype, stay up together and take turns. Each turn has new prompts, so that
no server finds them in its cache. llama.cpp takes part if `llama-server` is on the PATH, or given.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import json
import random
import shutil
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import transformers

from bench.servers import Server, commands

_PROMPT_TOKENS, _ANSWER_TOKENS = (16, 256), (16, 128)


@dataclass
class Request:
    arrival_seconds: float
    prompt: str
    max_tokens: int


@dataclass
class Answer:
    text: str = ""
    tokens: int = 0
    seconds: list[float] = field(default_factory=list)  # From its arrival to each piece of text.


def requests_of(tokenizer: transformers.PreTrainedTokenizerBase, count: int, rate: float, seed: int) -> list[Request]:
    """Returns stretches of Python's manual, which arrive at random. Short ones are the most common."""
    draws, text, now, made = random.Random(seed), " ".join(" ".join(topics.values()).split()), 0.0, []
    for _ in range(count):
        prompt, answer = (round(low * (high / low) ** draws.random()) for low, high in (_PROMPT_TOKENS, _ANSWER_TOKENS))
        start = draws.randrange(len(text) - 10 * prompt)
        made.append(
            Request(now, tokenizer.decode(tokenizer(text[start : start + 10 * prompt]).input_ids[:prompt]), answer)
        )
        now += draws.expovariate(rate)
    return made


async def ask(port: int, model: str, request: Request) -> Answer:
    """A client of the least cost, since it shares the cores with the server."""
    await asyncio.sleep(request.arrival_seconds)
    settings = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    body = json.dumps({"model": model, "prompt": request.prompt, "max_tokens": request.max_tokens, **settings}).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(body)}\r\n"
    answer, started = Answer(), time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"{head}Content-Type: application/json\r\n\r\n".encode() + body)
    status = await reader.readline()
    async for line in reader:
        event = json.loads(line[6:]) if line.startswith(b"data: {") else {}
        answer.tokens = (event.get("usage") or {}).get("completion_tokens", answer.tokens)
        if text := "".join(choice["text"] for choice in event.get("choices", ())):
            answer.text += text
            answer.seconds.append(time.perf_counter() - started)
    writer.close()
    if not answer.tokens:
        raise RuntimeError(f"the server on port {port} gave no answer: {status!r}")
    return answer


async def turn(port: int, model: str, requests: list[Request]) -> tuple[float, list[Answer]]:
    """Returns the tokens a second, from the first arrival to the last token, and the answers."""
    started = time.perf_counter()
    answers = await asyncio.gather(*(ask(port, model, request) for request in requests))
    return sum(answer.tokens for answer in answers) / (time.perf_counter() - started), answers


def report(turns: dict[str, list[tuple[float, list[Answer]]]]) -> None:
    print(
        "| | Tokens a second | fxshard's against it | First token, ms | 99th | Between tokens, ms | 99th | Same text |"
    )
    print("|---" * 8 + "|")
    ours = [answer for _, answers in turns["fxshard"] for answer in answers]
    for name, rows in turns.items():
        answers = [answer for _, answers in rows for answer in answers]
        firsts = [answer.seconds[0] for answer in answers if answer.seconds]
        gaps = np.concatenate([np.diff(answer.seconds) for answer in answers])
        ratios = [mine / theirs for (mine, _), (theirs, _) in zip(turns["fxshard"], rows, strict=True)]
        cells = [
            f"{statistics.median(speed for speed, _ in rows):.0f}",
            f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
            *(f"{1e3 * np.percentile(times, share):.0f}" for times in (firsts, gaps) for share in (50, 99)),
            f"{sum(a.text == b.text for a, b in zip(answers, ours, strict=True))} of {len(ours)}",
        ]
        print(f"| {name} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--ranks", type=int, default=2, help="and threads, for a server of one process")
    parser.add_argument("--requests", type=int, default=24, help="in each turn")
    parser.add_argument("--rate", type=float, default=8.0, help="arrivals a second, on average")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--peers", nargs="*", choices=("transformers", "tp_plan", "llama.cpp"), default=None)
    parser.add_argument("--llama-server", default=shutil.which("llama-server"), metavar="PATH")
    flags = parser.parse_args()
    peers = (
        ["transformers", "tp_plan", *["llama.cpp"] * bool(flags.llama_server)] if flags.peers is None else flags.peers
    )
    if "llama.cpp" in peers and not flags.llama_server:
        sys.exit("llama-server is not on the PATH. Name it with --llama-server.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        started = {
            name: stack.enter_context(Server(*commands(name, flags, Path(folder)), Path(folder, f"{name}.log")))
            for name in ("fxshard", *peers)
        }
        for server in started.values():
            server.wait_until_ready()
        turns: dict[str, list[tuple[float, list[Answer]]]] = {name: [] for name in started}
        for number in range(1 + flags.turns):  # The first only warms up.
            requests = requests_of(tokenizer, flags.requests if number else min(flags.requests, 6), flags.rate, number)
            for name, server in started.items():
                result = asyncio.run(turn(server.port, flags.model, requests))
                turns[name] += [result] * bool(number)
                print(f"turn {number}, {name}: {result[0]:.0f} tokens a second", file=sys.stderr, flush=True)
    report(turns)


if __name__ == "__main__":
    main()
