"""The server's limits, its failures and its shutdown, and many clients at once."""

import asyncio
import gc
import json
import signal
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import partial
from http.client import HTTPConnection

import anthropic
import openai
import pytest
from chatty import TOOLS, loaded
from served import (
    CHAT,
    ENDLESS,
    KEY,
    ROUTES,
    TEXT,
    anthropic_of,
    body_for,
    client_of,
    fetch,
    metric,
    paused,
    serving,
    until,
)

from cera_wgpu.llm.text.grammar import Grammars
from cera_wgpu.server import exchange, service
from cera_wgpu.server.request import Job

pytest_plugins = ["served"]

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


def test_limits_answer_while_the_engine_is_busy(client, monkeypatch):
    with paused():
        assert (
            fetch(client, "/v1/completions", b"", Content_Length=str(exchange.LARGEST_BODY + 1)).status == 413
        )
        monkeypatch.setattr(exchange, "LARGEST_BODY", 200)
        assert fetch(client, "/v1/completions", iter([b" " * 201])).status == 413
        monkeypatch.setattr(service, "MOST_REPLIES", 1)
        assert fetch(client, "/v1/completions", ENDLESS | {"n": 2}).headers["retry-after"] == "1"
        monkeypatch.setattr(exchange, "BODY_SECONDS", 0.01)
        assert fetch(client, "/v1/completions", b"{", Content_Length="2").status == 408
        monkeypatch.setattr(exchange, "MOST_REQUESTS", 0)
        assert fetch(client, "/v1/completions", b"").status == 503


@pytest.mark.parametrize(
    ("field", "item", "status"), [("prompt", 1.5, 400), ("stop", 1, 400), ("other", [], 413)]
)
def test_a_long_list_of_wrong_items_takes_little_memory(client, field, item, status):
    body = json.dumps(ENDLESS | {field: [item] * 300_000}).encode()
    tracemalloc.start()
    try:
        response = fetch(client, "/v1/completions", body)
        assert tracemalloc.get_traced_memory()[1] < 20 * len(body)
    finally:
        tracemalloc.stop()
    assert response.status == status


def test_large_bodies_wait_only_for_each_other(client, monkeypatch):
    real, started, release = service.parsed, [], threading.Event()

    def parsed(kind, data, client):
        if len(data) > 1000:
            started.append(1)
            release.wait()
        return real(kind, data, client)

    monkeypatch.setattr(service, "parsed", parsed)
    monkeypatch.setattr(service, "LARGE_BODY", 1000)
    with ThreadPoolExecutor(8) as threads:
        large = [threads.submit(fetch, client, route, body_for(route, "x" * 1000)) for route in [*ROUTES] * 2]
        try:
            until(lambda: started)
            assert (fetch(client, "/v1/completions", body_for("/v1/completions")).status, started) == (
                200,
                [1],
            )
        finally:
            release.set()
        assert {each.result().status for each in large} == {400}


def test_a_request_with_many_replies_leaves_room_for_others(client, monkeypatch):
    monkeypatch.setattr(service, "RUNNING_AT_ONCE", 2)
    with ThreadPoolExecutor(1) as thread:
        with paused():
            many = thread.submit(client.completions.create, **ENDLESS | {"n": 5, "max_tokens": 2})
            until(lambda: metric(client, "cera_sequences"))
            assert metric(client, "cera_sequences") == 2
        assert [choice.text for choice in many.result().choices] == ["aa"] * 5


@pytest.mark.parametrize("fields", [{"prompt": "abcdefgh", "echo": True, "max_tokens": 0}, {}])
def test_logprobs_have_a_limit(client, monkeypatch, fields):
    monkeypatch.setattr(service, "MOST_LOGPROBS", 100)
    with pytest.raises(openai.BadRequestError, match="100 logprobs at most"):
        client.completions.create(**ENDLESS | fields, logprobs=20)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_a_client_that_leaves_is_cancelled(client, route, stream):
    sequences, before = (
        loaded().engine.scheduler.sequences,
        metric(client, "cera_requests_total", status="499"),
    )
    with paused():
        connection = HTTPConnection("127.0.0.1", client.base_url.port)
        connection.request("POST", route, json.dumps(body_for(route, stream=stream)), {"X-Api-Key": KEY})
        until(lambda: sequences)
        (sequence,) = sequences
        connection.close()
        until(lambda: sequence.finish == "cancelled")
    until(lambda: not sequences)
    assert metric(client, "cera_requests_total", status="499") == before + 1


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
    fields, count = {"max_tokens": 1, "timeout": 30}, service.THREADS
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


async def pieces(route, clients, text, length):
    """Yields the text of a streamed reply, through the route's official client."""
    ours, theirs = clients
    messages = [{"role": "user", "content": text}]
    if route == "/v1/messages":
        fields = {"messages": messages, "max_tokens": length, "extra_body": {"temperature": 0}}
        stream = await theirs.messages.create(model="tiny", **fields, stream=True)
    elif route == "/v1/responses":
        stream = await ours.responses.create(**TEXT, input=text, max_output_tokens=length, stream=True)
    elif route == "/v1/chat/completions":
        stream = await ours.chat.completions.create(**TEXT, messages=messages, max_tokens=length, stream=True)
    else:
        stream = await ours.completions.create(**TEXT, prompt=text, max_tokens=length, stream=True)
    async with stream:
        async for event in stream:
            match event.to_dict():
                case (
                    {"choices": [{"text": piece} | {"delta": {"content": piece}}]}
                    | {"type": "response.output_text.delta", "delta": piece}
                    | {"delta": {"text": piece}}
                ):
                    yield piece


def under_load(client, count, rounds):
    """Returns the process's memory after each round of clients, a third of which leave early."""
    asked = [([*ROUTES][i % 4], chr(65 + i % 20)) for i in range(count)]
    prompts = [
        text if route == "/v1/completions" else [{"role": "user", "content": text}] for route, text in asked
    ]
    expected = [reply.text for reply in loaded().complete(prompts[:20], 6)] * 10

    async def one(clients, i):
        route, text = asked[i]
        if i % 3:
            assert "".join([piece async for piece in pieces(route, clients, text, 6)]) == expected[i]
        else:
            async with aclosing(pieces(route, clients, text, 100)) as reply:
                await anext(reply, None)

    async def all_at_once():
        async with (
            client_of(client.base_url, openai.AsyncOpenAI) as ours,
            anthropic_of(client, anthropic.AsyncAnthropic) as theirs,
        ):
            await asyncio.gather(*(one((ours, theirs), i) for i in range(count)))

    memory = []
    for _ in range(rounds):
        asyncio.run(all_at_once())
        until(lambda: not metric(client, "cera_sequences"))
        assert metric(client, "cera_cache_pages_used") == 0 < metric(client, "cera_cache_pages")
        gc.collect()
        assert not any(type(thing) is Job for thing in gc.get_objects())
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
