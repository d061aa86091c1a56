"""`fxshard serve`, as the `openai` client and an operator see it."""

import asyncio
import contextlib
import json
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request

import psutil
import pytest
import tokenizers
import torch
import transformers

import fxshard
from bench.servers import Server, free_port, torchrun
from tests.models import small_llama

openai = pytest.importorskip("openai")
pytest.importorskip("uvicorn")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELLO = [{"role": "user", "content": "w5 w6"}]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """The folder of a model that never ends an answer, and whose words are w0, w1 and so on."""
    folder = tmp_path_factory.mktemp("tiny")
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(203)}, "w0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    tokenizer.chat_template = "{% for m in messages %}w1 {{ m.content }} {% endfor %}w2"
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    model = small_llama(layers=1, initializer_range=0.2, max_position_embeddings=8192, eos_token_id=None)
    model.save_pretrained(folder)
    return str(folder)


def eagers_texts(name, chats, max_tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(name), []
    for chat in chats:
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(prompt["input_ids"], max_new_tokens=max_tokens, do_sample=False, pad_token_id=0)
        texts.append(tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))
    return texts


def client_of(port):
    return openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)


async def text_of(client, name, chat, max_tokens, stream):
    settings = {"model": name, "messages": chat, "max_tokens": max_tokens, "temperature": 0}
    if not stream:
        return (await client.chat.completions.create(**settings)).choices[0].message.content
    chunks = await client.chat.completions.create(**settings, stream=True)
    return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])


def texts_at_once(port, name, chats, max_tokens, stream):
    async def ask():
        async with client_of(port) as client:
            return await asyncio.gather(*(text_of(client, name, chat, max_tokens, stream) for chat in chats))

    return asyncio.run(ask())


def send(port, path, body=None, **headers):
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"})
    request.headers |= headers
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def begin(port, **body):
    """Returns the socket of a long request, of which nobody reads the answer."""
    data = json.dumps({"messages": HELLO, "max_tokens": 8000, **body}).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n"
    (connection := socket.create_connection(("127.0.0.1", port))).sendall(
        f"{head}Content-Type: application/json\r\n\r\n".encode() + data
    )
    return connection


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="module")
def alone(tiny):
    """The port and the engine of a server in this process, which has one rank and fuses nothing."""
    from fxshard.serving import api, engine, listening

    listener = listening.Listener("127.0.0.1", port := free_port(), max_requests=8)
    assert send(port, "/health") == (503, '{"detail":"The server is not ready: it is starting."}')
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    model.compile(backend="fxshard", options={"fuse": False, "hardware": "cpu"})
    running = engine.Engine(model, None, 8, 70_000)
    listener.open(api.application(tiny, running), running.max_length)
    yield port, running
    listener.close()
    running.manager.stop(hard_stop=True)


def test_the_openai_client_gets_eagers_text(alone, tiny):
    port, chats = alone[0], [[{"role": "user", "content": f"w{3 + i} " * (1 + 40 * i)}] for i in range(8)]
    expected = eagers_texts(tiny, chats, 6)
    assert texts_at_once(port, tiny, chats, 6, False) == texts_at_once(port, tiny, chats, 6, True) == expected
    assert [model["id"] for model in json.loads(send(port, "/v1/models")[1])["data"]] == [tiny]
    draws = [send(port, "/v1/completions", {"prompt": "w9", "max_tokens": 9, "temperature": 2.0}) for _ in range(2)]
    assert len({json.loads(text)["choices"][0]["text"] for _, text in draws}) == 2


@pytest.mark.parametrize(
    ("changes", "status", "cause"),
    [
        ({"messages": None}, 400, "messages"),
        ({"messages": [{"content": "w5"}]}, 400, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "messages.0.content"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "cannot be made into tokens"),
        ({"messages": [{"role": "user", "content": "w5 " * 9000}], "stream": True}, 400, "at most 8192"),
        ({"max_tokens": 8190, "stream": True}, 400, "lower max_tokens"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"temperature": -1}, 400, "temperature"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"model": "another"}, 400, "pinned"),
        ({"n": 2}, 400, "does not support"),
        ({"generation_config": "{}"}, 400, "does not support"),
        ({"chat_template_kwargs": {"chat_template": "w7"}}, 400, "not a variable"),
        ({"colour": 1}, 422, "colour"),
    ],
)
def test_a_bad_request_is_told_why(alone, changes, status, cause):
    answer = send(alone[0], "/v1/chat/completions", {"messages": HELLO, **changes})
    assert answer[0] == status and cause in answer[1]
    assert send(alone[0], "/v1/chat/completions", {"messages": HELLO, "max_tokens": 1})[0] == 200


def test_only_the_endpoints_of_one_model_answer(alone):
    assert [send(alone[0], path, {"model": "another"})[0] for path in ("/load_model", "/reset")] == [404, 404]
    assert send(alone[0], "/v1/chat/completions", b"{")[0] == 422
    assert send(alone[0], "/v1/chat/completions", b"{}", **{"Content-length": "9999999"})[0] == 413


def test_a_full_queue_refuses_and_clients_that_hang_up_free_their_pages(alone):
    port, engine = alone
    held = engine.manager.batch_processor.cache.cache_allocators["full_attention"].block_table
    with contextlib.ExitStack() as stack:
        for number in range(8):
            stack.enter_context(begin(port, stream=number % 2 == 0))
        wait_for(lambda: len(held) == 8)
        status, text = send(port, "/v1/chat/completions", {"messages": HELLO})
        assert status == 503 and "queue is full" in text and send(port, "/health")[0] == 200
    wait_for(lambda: not held and not engine.active_requests, seconds=5)
    assert send(port, "/v1/chat/completions", {"messages": HELLO, "max_tokens": 1})[0] == 200


def test_a_port_that_is_taken_is_refused(alone):
    from fxshard.serving.listening import Listener

    with pytest.raises(fxshard.ShardingError, match="Change --host or --port"):
        Listener("127.0.0.1", alone[0], 1)


def ranks_of(server):
    children = psutil.Process(server.process.pid).children()
    return sorted(children, key=lambda process: int(process.environ()["RANK"]))


@contextlib.contextmanager
def serving(name, folder, *flags):
    with Server([*torchrun(2), "-m", "fxshard", "serve", name, *flags], 1, folder / "log") as server:
        server.wait_until_ready()
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["all are told", "one is told", "one is killed"])
def test_all_ranks_end_together(tiny, tmp_path, monkeypatch, ending):
    monkeypatch.setenv("FXSHARD_TIMEOUT", "60")
    with serving(tiny, tmp_path) as server:
        ranks = ranks_of(server)
        assert texts_at_once(server.port, tiny, [HELLO], 5, True) == eagers_texts(tiny, [HELLO], 5)
        if ending == "all are told":  # It has been idle for longer than any rank may wait for another.
            before = [sum(rank.cpu_times()[:2]) for rank in ranks]
            time.sleep(70)
            assert all(sum(rank.cpu_times()[:2]) - was < 1.5 for rank, was in zip(ranks, before, strict=True))
        with begin(server.port, max_tokens=8000 if ending == "one is killed" else 200, stream=True) as connection:
            received = connection.recv(1)
            for rank in ranks[ending != "all are told" :]:
                rank.send_signal(signal.SIGKILL if ending == "one is killed" else signal.SIGTERM)
            received += connection.makefile("rb").read()
        assert bool(server.process.wait(25)) == (ending == "one is killed")
    if ending == "one is killed":
        assert b'"error"' in received and "the server has stopped on rank 0" in server.log.read_text()
    else:
        assert b'"finish_reason":"length"' in received and "Traceback" not in server.log.read_text()


@pytest.mark.slow
def test_a_model_that_cannot_be_loaded_ends_every_rank_with_the_cause(tmp_path):
    command = [*torchrun(2), "-m", "fxshard", "serve", str(tmp_path), "--port", str(free_port())]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode and "serve: cannot load" in done.stderr


@pytest.mark.slow
def test_a_pretrained_model_answers_a_thousand_requests(tmp_path):
    things = ["sea", "moon", "forest", "piano", "desert", "library", "volcano", "bicycle"]
    chats = [[{"role": "user", "content": f"Write about a {thing}. " * (1 + i)}] for i, thing in enumerate(things)]
    short = [[{"role": "user", "content": f"Repeat the word {thing}{i}."}] for i in range(4) for thing in things]
    expected, answers = eagers_texts(SMOL, chats, 24), eagers_texts(SMOL, short, 8)

    async def one(client, number, room):
        async with room:
            if number % 20 == 0:
                with pytest.raises(openai.BadRequestError):
                    await text_of(client, SMOL, short[0], 9000, number % 40 == 0)
            elif number % 20 == 10:
                with begin(server.port, stream=number % 40 == 10):
                    await asyncio.sleep(0.2)
            else:
                text = await text_of(client, SMOL, short[number % len(short)], 8, number % 3 == 0)
                assert text == answers[number % len(short)]

    async def many(numbers):
        async with client_of(server.port) as client:
            room = asyncio.Semaphore(16)
            await asyncio.gather(*(one(client, number, room) for number in numbers))

    with serving(SMOL, tmp_path, "--dtype", "fp32") as server:
        for stream in (False, True):
            assert texts_at_once(server.port, SMOL, chats, 24, stream) == expected
        resident = []
        for start in range(0, 1000, 250):
            asyncio.run(many(range(start, start + 250)))
            resident.append([rank.memory_info().rss >> 20 for rank in ranks_of(server)])
    print(f"{len(set(answers))} distinct answers. Each rank's MiB after every 250 requests: {resident}")
    assert all(last < 1.02 * first for first, last in zip(resident[0], resident[-1], strict=True))
