"""The real server on a loopback port, through the `openai` client."""

import asyncio
import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np
import openai
import pytest
import tiny_bert
from chatty import FLAG, HI, PLAIN, TOOLS, loaded, path
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from prometheus_client.parser import text_string_to_metric_families
from scipy.special import log_softmax
from tiny import ID, Tiny

import cera_wgpu as cw
from cera_wgpu.cli import main
from cera_wgpu.llm.text.grammar import Grammars
from cera_wgpu.server import app, exchange, requests, worker
from cera_wgpu.server.guards import Access
from cera_wgpu.server.listening import Server, bound, url

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

KEY = "key-for-tests"
PAGE = "http://localhost:3000"
CHAT = {"model": "tiny", "messages": HI, "temperature": 0}
TEXT = {"model": "tiny", "temperature": 0}
ENDLESS = {**TEXT, "prompt": "a", "max_tokens": 100, "logit_bias": {"97": 100}}


def client_of(base, kind=openai.OpenAI, key=KEY):
    return kind(base_url=base, api_key=key, max_retries=0, timeout=120)


@contextmanager
def serving(model):
    ready = threading.Event()
    server = Server(model, "tiny", Access(KEY, True, [PAGE]), ready.set)
    with bound("127.0.0.1", 0) as listener, client_of(url(listener)) as client:
        thread = threading.Thread(target=server.run_on, args=[listener])
        thread.start()
        try:
            assert ready.wait(60)
            yield server, client
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def client():
    with serving(loaded()) as (_, client):
        yield client


def fetch(client, route, body=None, method=None, **headers):
    connection = HTTPConnection("127.0.0.1", urlsplit(str(client.base_url)).port, timeout=120)
    headers = {"Authorization": f"Bearer {KEY}"} | {k.replace("_", "-"): v for k, v in headers.items()}
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request(method or ("GET" if body is None else "POST"), route, data, headers)
    response = connection.getresponse()
    response.text = response.read().decode()
    connection.close()
    return response


def metric(client, name):
    families = text_string_to_metric_families(fetch(client, "/metrics").text)
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def paused():
    """No step runs meanwhile."""
    with loaded().engine._lock:
        yield


def test_models_health_and_routes_that_are_none(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    assert fetch(client, "/health", Authorization="").status == 200
    for route, status in ("/v1/models/other", 404), ("/v1/responses", 404), ("/v1/completions", 405):
        response = fetch(client, route)
        assert (response.status, set(json.loads(response.text)["error"])) == (
            status,
            {"message", "type", "param", "code"},
        )


def test_a_chat_whole_and_streamed(client):
    options = {"max_tokens": 5, "seed": 3, "temperature": 1.5, "top_p": 0.9, "presence_penalty": 0.5}
    expected = loaded().complete([HI, HI], logprobs=2, top_k=50, **options)
    fields = (
        CHAT
        | options
        | {"n": 2, "logprobs": True, "top_logprobs": 2, "extra_body": {"top_k": 50}, "user": "u"}
    )
    before = metric(client, "cera_reply_tokens_total")
    whole = ChatCompletion.model_validate_json(
        client.chat.completions.with_raw_response.create(**fields).text
    )
    *chunks, last = client.chat.completions.create(
        **fields, stream=True, stream_options={"include_usage": True, "include_obfuscation": None}
    )
    for index, reply in enumerate(expected):
        choice, deltas = whole.choices[index], [c.choices[0] for c in chunks if c.choices[0].index == index]
        assert choice.message.content == "".join(d.delta.content or "" for d in deltas) == reply.text
        assert [d.finish_reason for d in deltas] == [None] * (len(deltas) - 1) + [choice.finish_reason]
        assert (choice.finish_reason, deltas[0].delta.role) == (reply.finish, "assistant")
        for scores in choice.logprobs.content, [score for d in deltas for score in d.logprobs.content]:
            assert [score.logprob for score in scores] == pytest.approx(reply.logprobs, abs=1e-4)
            assert [bytes(score.bytes) for score in scores] == list(map(loaded().tokenizer.piece, reply.ids))
            assert {len(score.top_logprobs) for score in scores} == {2}
    for chunk in *chunks, last:
        ChatCompletionChunk.model_validate(chunk.to_dict())
    for usage in whole.usage, last.usage:
        assert (usage.prompt_tokens, usage.completion_tokens) == (expected[0].prompt_tokens, 10)
    assert (last.choices, metric(client, "cera_reply_tokens_total") - before) == ([], 20)


def test_completions_of_texts_and_ids(client):
    expected = [reply.text for reply in loaded().complete(["hello", "b"], 4)]
    for prompts in ["hello", "b"], [[ID["hello"]], [98]]:
        choices = client.completions.create(**TEXT, prompt=prompts, max_tokens=4, n=2).choices
        assert [(choice.index, choice.text) for choice in choices] == [
            (i, expected[i // 2]) for i in range(4)
        ]
    chunks = list(
        client.completions.create(
            **TEXT, prompt="x", stop="cd", echo=True, stream=True, extra_body={"regex": "abcde"}
        )
    )
    assert ("".join(c.choices[0].text for c in chunks), chunks[-1].choices[0].finish_reason) == (
        "xab",
        "stop",
    )


@pytest.mark.parametrize("count", [0, 1])
def test_echo_scores_the_prompt_and_the_end_token(client, count):
    ids, end = [97, ID["hello"], 0xC3, 0xA9, 98], ID["<|im_end|>"]
    fields = {"prompt": ids, "max_tokens": count, "echo": True, "logprobs": 1, "logit_bias": {str(end): 100}}
    (choice,) = client.completions.create(**TEXT, **fields).choices
    expected, scores = log_softmax(Tiny().logits(ids), axis=1), choice.logprobs
    wanted = [expected[at, id] for at, id in enumerate(ids[1:] + [end] * count)]
    assert (choice.text, scores.token_logprobs[0], scores.top_logprobs[0]) == ("ahelloéb", None, None)
    assert scores.token_logprobs[1:] == pytest.approx(wanted, abs=1e-4)
    best = [max(top.values()) for top in scores.top_logprobs[1:]]
    assert best == pytest.approx(expected.max(axis=1)[: len(wanted)], abs=1e-4)
    assert (scores.tokens[:3], scores.text_offset[:5]) == (["a", "hello", "\\xc3"], [0, 1, 6, 7, 7])


@pytest.mark.parametrize(
    ("adds", "prompt", "offsets"),
    [
        (False, "a<s>b", [0, 1, 4, 5, 5]),
        (False, [ID["<s>"], 97], [0, 3, 4, 4]),
        (True, "hello hello", [0, 0, 5, 11, 11]),
    ],
)
def test_offsets_point_into_the_text(adds, prompt, offsets):
    """A tokenizer can add a BOS token and a space, and the reply's control tokens are not shown."""
    real = loaded().tokenizer
    tokenizer = replace(real, add_bos=adds, encode=lambda text: real.encode(" " * adds + text))
    fields = {"max_tokens": 2, "echo": True, "logprobs": 0, "logit_bias": {str(ID["<|im_start|>"]): 100}}
    with serving(cw.llm.Model(loaded().engine, tokenizer, frozenset())) as (_, client):
        (choice,) = client.completions.create(**TEXT, prompt=prompt, **fields).choices
    assert (choice.logprobs.text_offset, len(choice.text)) == (offsets, offsets[-1])


def test_response_format_tools_and_reasoning(client):
    fields = CHAT | {"logit_bias": {"10": -100, "116": 50}, "extra_body": {"chat_template_kwargs": PLAIN}}
    form = {"type": "json_schema", "json_schema": {"name": "flag", "schema": FLAG}}
    content = client.chat.completions.create(**fields, response_format=form).choices[0].message.content
    assert json.loads(content) == {"on": True}

    fields |= {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    with client.chat.completions.stream(**fields) as stream:
        streamed = stream.get_final_completion()
    for completion in client.chat.completions.create(**fields), streamed:
        (choice,) = completion.choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "set")
        assert (json.loads(call.function.arguments), choice.message.content or None) == ({"on": True}, None)
    result = {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": "ok"}]}
    messages = [*HI, choice.message.model_dump(), result]
    assert (
        client.chat.completions.create(**CHAT | {"messages": messages}, max_tokens=1).usage.completion_tokens
        == 1
    )

    thinks = {"logit_bias": {"97": 100}, "extra_body": {"chat_template_kwargs": {"opening": "<think>"}}}
    message = client.chat.completions.create(**CHAT, **thinks, max_completion_tokens=2).choices[0].message
    assert (message.content, message.reasoning_content) == ("", "aa")


def test_embeddings(client, tmp_path):
    with pytest.raises(openai.BadRequestError, match="embed"):
        client.embeddings.create(model="tiny", input="a")
    model = cw.llm.load(tiny_bert.folder(tmp_path), precision="exact")
    with serving(model) as (_, client):
        for options in {"input": tiny_bert.TEXTS}, {"input": tiny_bert.IDS, "encoding_format": "float"}:
            response = client.embeddings.create(model="tiny", **options)
            assert [item.embedding for item in response.data] == model.embed(tiny_bert.TEXTS).tolist()
            assert response.usage.prompt_tokens == sum(map(len, tiny_bert.IDS))
        assert fetch(client, "/health").status == 200
        with pytest.raises(openai.BadRequestError, match="17 tokens") as refused:
            client.embeddings.create(model="tiny", input="play " * 15)
        assert refused.value.code == "context_length_exceeded"
        cut = {"dimensions": 32, "extra_body": {"truncate": True}}
        assert client.embeddings.create(model="tiny", input="play " * 15, **cut).usage.total_tokens == 16
        for options, message in [
            ({"input": []}, "at least 1"),
            ({"input": ["a"] * 2049}, "at most 2048"),
            ({"input": "a", "dimensions": 8}, "only be 32"),
        ]:
            with pytest.raises(openai.BadRequestError, match=message):
                client.embeddings.create(model="tiny", **options)
        with pytest.raises(openai.BadRequestError, match="embedding model"):
            client.chat.completions.create(**CHAT)


def test_texts_are_embedded_a_few_at_a_time_and_a_fault_is_the_servers(tmp_path, monkeypatch):
    model, counts = cw.llm.load(tiny_bert.folder(tmp_path), precision="exact"), []
    expected, embed = model.embed(tiny_bert.TEXTS), model.embed
    monkeypatch.setattr(app, "EMBEDDED_AT_ONCE", 24)
    monkeypatch.setattr(model, "embed", lambda ids: counts.append(len(ids)) or embed(ids))
    with serving(model) as (_, client):
        data = client.embeddings.create(model="tiny", input=tiny_bert.TEXTS).data
        assert (counts, [item.index for item in data]) == ([2, 2, 1], [0, 1, 2, 3, 4])
        np.testing.assert_allclose([item.embedding for item in data], expected, atol=1e-6)
        assert metric(client, "cera_prompt_tokens_total") == sum(map(len, tiny_bert.IDS))
        monkeypatch.setattr(model.encoder._network, "types", model.encoder._network.types * np.nan)
        with pytest.raises(openai.InternalServerError, match="NaN"):
            client.embeddings.create(model="tiny", input="play")


def test_a_model_without_a_vocabulary():
    with serving(cw.llm.Model(loaded().engine, None, frozenset())) as (_, client):
        chunks = client.completions.create(**TEXT, prompt=[1, 2], max_tokens=3, stream=True)
        assert [id for chunk in chunks for id in chunk.choices[0].token_ids] == Tiny().greedy([1, 2], 3)
        with pytest.raises(openai.BadRequestError, match="no tokenizer"):
            client.chat.completions.create(**CHAT)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"audio": {}}, "audio is not supported"),
        ({"modalities": ["audio"]}, "modalities is not supported"),
        ({"stream_options": {"other": 1}}, "stream_options.other"),
        ({"n": 17}, "n: "),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": "5"}, "max_tokens"),
        ({"top_logprobs": 1}, "needs logprobs"),
        ({"logit_bias": {"99999": 1}}, "outside the vocabulary"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": None}}}, "json_schema.schema: "),
        ({"regex": "("}, "regex"),
        ({"tool_choice": "required"}, "no such tool"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "image_url"),
        ({"messages": [{"role": "user", "content": "x" * 200}]}, "context_length_exceeded"),
        ({"chat_template_kwargs": {"a": json.loads("[" * 50 + "]" * 50)}}, "nested"),
        (b"[" * 100000, "nested"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', "not JSON"),
        (b"\xff", "not JSON"),
        (b"[]", "object"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_named(client, fields, named):
    response = fetch(client, "/v1/chat/completions", CHAT | fields if isinstance(fields, dict) else fields)
    assert (response.status, json.loads(response.text)["error"]["type"]) == (400, "invalid_request_error")
    assert named in response.text


def test_no_url_is_fetched(client):
    with bound("127.0.0.1", 0) as listener:
        form = {"type": "json_schema", "json_schema": {"schema": {"$ref": url(listener)}}}
        image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url(listener)}}]}]
        for fields in {"response_format": form}, {"messages": image}:
            assert fetch(client, "/v1/chat/completions", CHAT | fields).status == 400
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_the_key_the_host_and_the_origin(client):
    for route in "/v1/models", "/metrics", "/other":
        assert {fetch(client, route, Authorization=key).status for key in ("", "Bearer é", KEY)} == {401}
    assert fetch(client, "/metrics", Authorization="", X_Api_Key=KEY).status == 200
    hosts = {
        "localhost:1": 200,
        "[::1]:1": 200,
        "127.0.0.1": 200,
        "page.test": 403,
        "127.0.0.1.page.test": 403,
    }
    assert {host: fetch(client, "/health", Host=host).status for host in hosts} == hosts
    for origin in "http://page.test", "null", "http://localhost:3001":
        assert fetch(client, "/v1/completions", ENDLESS, Origin=origin).status == 403
    asked = {"Authorization": "", "Access_Control_Request_Method": "POST", "Origin": PAGE}
    for response in (
        fetch(client, "/v1/completions", method="OPTIONS", **asked),
        fetch(client, "/health", Origin=PAGE),
    ):
        assert (response.status, response.headers["access-control-allow-origin"]) == (200, PAGE)


def test_limits_answer_while_the_engine_is_busy(client, monkeypatch):
    with paused():
        assert (
            fetch(client, "/v1/completions", b"", Content_Length=str(requests.LARGEST_BODY + 1)).status == 413
        )
        monkeypatch.setattr(requests, "LARGEST_BODY", 200)
        assert fetch(client, "/v1/completions", iter([b" " * 201])).status == 413
        monkeypatch.setattr(worker, "MOST_SEQUENCES", 1)
        assert fetch(client, "/v1/completions", ENDLESS | {"n": 2}).headers["retry-after"] == "1"
        monkeypatch.setattr(requests, "BODY_SECONDS", 0.01)
        assert fetch(client, "/v1/completions", b"{", Content_Length="2").status == 408
        monkeypatch.setattr(exchange, "MOST_REQUESTS", 0)
        assert fetch(client, "/v1/completions", b"").status == 503


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_cancelled(client, stream):
    sequences = loaded().engine.scheduler.sequences
    with paused():
        connection = HTTPConnection("127.0.0.1", urlsplit(str(client.base_url)).port)
        connection.request(
            "POST", "/v1/completions", json.dumps(ENDLESS | {"stream": stream}), {"X-Api-Key": KEY}
        )
        until(lambda: sequences)
        (sequence,) = sequences
        connection.close()
        until(lambda: sequence.finish == "cancelled")
    until(lambda: not sequences)


def test_one_requests_failure_is_its_own_and_its_text_is_not_logged(client, monkeypatch, caplog):
    def mask(self):
        raise ValueError("a private" + " prompt")

    monkeypatch.setattr("cera_wgpu.llm.text.grammar.Grammar.mask", mask)
    other = client.completions.create(**ENDLESS | {"max_tokens": 30}, stream=True)
    for stream in False, True:
        with pytest.raises(openai.APIError, match="failed with ValueError"):
            list(client.completions.create(**TEXT, prompt="a", stream=stream, extra_body={"regex": "a"}))
    assert "".join(chunk.choices[0].text for chunk in other) == "a" * 30
    assert "in mask" in caplog.text
    assert "private prompt" not in caplog.text
    caplog.clear()


def test_grammars_that_are_being_compiled_hold_up_no_plain_request(client, monkeypatch):
    compile, started, release = Grammars.compile, [], threading.Event()
    monkeypatch.setattr(
        Grammars, "compile", lambda *given: started.append(1) or (release.wait() and compile(*given))
    )
    fields, count = {"max_tokens": 1, "timeout": 30}, app.PREPARING_THREADS
    with ThreadPoolExecutor(count) as threads:
        create = partial(client.chat.completions.create, **CHAT, **fields)
        slow = [threads.submit(create, tools=TOOLS, tool_choice="required") for _ in range(count)]
        try:
            until(lambda: len(started) == count)
            assert create().usage.completion_tokens == 1
        finally:
            release.set()
        assert [each.result().usage.completion_tokens for each in slow] == [1] * count


def test_a_lost_device_fails_health(client, monkeypatch):
    monkeypatch.setattr(loaded().device.stream, "fault", "the device is lost")
    for response in fetch(client, "/health"), fetch(client, "/v1/completions", ENDLESS):
        assert (response.status, "lost" in response.text) == (503, True)


def test_running_replies_finish_after_sigterm():
    with serving(loaded()) as (server, client):
        chunks = client.completions.create(**ENDLESS, stream=True)
        with paused():
            server.handle_exit(signal.SIGTERM, None)
            until(lambda: not server.servers[0].is_serving())
        assert "".join(chunk.choices[0].text for chunk in chunks) == "a" * 100


def test_a_reply_that_outlasts_the_shutdown_gets_an_error(caplog):
    with serving(loaded()) as (server, client):
        server.config.timeout_graceful_shutdown = 0
        with paused(), ThreadPoolExecutor(1) as thread:
            reply = thread.submit(client.completions.create, **ENDLESS)
            until(lambda: loaded().engine.scheduler.sequences)
            server.should_exit = True
            with pytest.raises(openai.InternalServerError, match=r"503.*shutting down"):
                reply.result()
    assert "Traceback" not in caplog.text
    caplog.clear()


def under_load(client, clients, rounds):
    """Returns the process's memory after each round of clients, a third of which leave early."""
    prompts = [[1, 2, 3 + i % 50] for i in range(clients)]
    expected = [reply.text for reply in loaded().complete(prompts[:50], 6)] * 4

    async def one(client, i):
        leaves, text = i % 3 == 0, ""
        async with await client.completions.create(
            **TEXT, prompt=prompts[i], max_tokens=100 if leaves else 6, stream=True
        ) as chunks:
            async for chunk in chunks:
                if leaves:
                    return
                text += chunk.choices[0].text
        assert text == expected[i]

    async def all_at_once():
        async with client_of(client.base_url, openai.AsyncOpenAI) as many:
            await asyncio.gather(*(one(many, i) for i in range(clients)))

    memory = []
    for _ in range(rounds):
        asyncio.run(all_at_once())
        until(lambda: not metric(client, "cera_sequences"))
        assert metric(client, "cera_cache_pages_used") == 0 < metric(client, "cera_cache_pages")
        gc.collect()
        assert not any(type(thing) is worker.Job for thing in gc.get_objects())
        memory.append((metric(client, "process_resident_memory_bytes"), loaded().device.memory_used))
    return memory


def test_many_clients(client):
    under_load(client, 24, 1)


@pytest.mark.models
def test_memory_is_flat_over_rounds_of_200_clients(client):
    memory = under_load(client, 200, 12)
    print(memory)
    assert memory[-1][0] - memory[1][0] < 20e6
    assert memory[-1][1] - memory[1][1] < 1e6


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--host=0.0.0.0"], "--allow-no-key"),
        (["--api-key="], "not empty"),
        (["--port=70000"], "--port"),
        (["--allow-origin=*"], "--allow-origin"),
        (["--port=BUSY"], "cannot listen"),
    ],
)
def test_the_command_refuses(client, flags, named, capsys, monkeypatch):
    monkeypatch.delenv("CERA_WGPU_API_KEY", raising=False)
    port = str(urlsplit(str(client.base_url)).port)
    assert main(["serve", "absent.gguf", *(flag.replace("BUSY", port) for flag in flags)]) == 1
    assert named in capsys.readouterr().err


def test_the_command_prints_its_url_and_ends_on_sigterm():
    command = [sys.executable, "-m", "cera_wgpu", "serve", path(), "--port=0"]
    environment = os.environ | {"CERA_WGPU_API_KEY": KEY}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            base = process.stdout.readline().split()[-1]
            assert base.startswith("http://127.0.0.1:")
            assert client_of(base).models.list().data[0].id == "tiny.gguf"
            with pytest.raises(openai.AuthenticationError):
                client_of(base, key="wrong").models.list()
        finally:
            process.terminate()
        assert process.wait(60) in (0, 1 if os.name == "nt" else -signal.SIGTERM)
