"""Models that do not fit together: how they share the memory, and how they take turns."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack

import pytest
import tiny_bert
from chatty import path
from served import ENDLESS, fetch, running, until

import cera_wgpu as cw
from cera_wgpu.cli import main, sharing
from cera_wgpu.server import exchange, listening, on_demand
from cera_wgpu.server.errors import Refusal
from cera_wgpu.server.models import Summary
from cera_wgpu.server.on_demand import OnDemand, Source

GiB = 1 << 30


def shared(weights, may_shorten=True, room=8 * GiB):
    """Each model takes its weights' GiB and 64 KiB a token. A big one fills what is left with experts."""

    def plan(name, context=None, memory=room):
        left = memory - weights[name] * GiB
        context = context or int(min(max(left // 65536, 8192), 512 if weights[name] < 1 else 1 << 17))
        size = int(weights[name] * GiB) + context * 65536
        return cw.llm.Plan(context, (min(size, memory),), max(size - memory, 0))

    found = sharing.shares(list(weights), plan, [room], may_shorten)
    assert all(plan(name, **share.options) == share.plan for name, share in found.items())
    return [(share.plan.context, share.plan.device_bytes[0] / GiB) for share in found.values()]


def test_contexts_and_caches_of_experts_leave_room_for_small_models():
    small = 512, 0.5 + 1 / 32
    assert shared({"chat": 4, "embed": 0.5}) == [(32768, 6), small]
    assert shared({"chat": 4, "embed": 0.5}, may_shorten=False) == [(65536, 8), small]
    assert shared({"a": 3, "b": 3}) == [(16384, 4), (16384, 4)]
    assert shared({"a": 5, "b": 5}) == [(49152, 8), (49152, 8)]  # which take turns anyway
    assert shared({"a": 5, "b": 5, "embed": 0.5}) == [(32768, 7), (32768, 7), small]
    assert shared({"experts": 18, "embed": 0.5}) == [(8192, 8 - small[1]), small]


class Fake:
    fault = None

    def __init__(self, name, log):
        self.name, self.log = name, log
        log.append(f"+{name}")

    def close(self):
        self.log.append(f"-{self.name}")


@pytest.fixture
def fakes(monkeypatch):
    """`fakes(room, name=size, ...)` returns the models, and a list that notes each later load and close."""
    monkeypatch.setattr(on_demand, "summary", lambda model: Summary(1, []))

    def fakes(room, **sizes):
        log = []
        sources = {name: Source(lambda name=name: Fake(name, log), [size]) for name, size in sizes.items()}
        models = OnDemand(sources, [room])
        log.clear()
        return models, log

    return fakes


async def use(models, *names):
    for name in names:
        async with models.using(name) as model:
            assert model.name == name


def test_the_model_unused_longest_is_closed_if_that_helps(fakes):
    models, log = fakes(9, a=4, b=4, small=1, c=4)
    assert (list(models.summaries()), len(models.loaded())) == (["a", "b", "small", "c"], 3)
    asyncio.run(use(models, "small", "b", "a", "c", "small", "a", "b"))
    assert log == ["-b", "+c", "-c", "+b"]


def test_an_idle_model_goes_before_one_in_use(fakes):
    models, log = fakes(2, a=1, b=1, c=1)

    async def main():
        async with models.using("b"):
            await use(models, "a", "c")

    asyncio.run(main())
    assert log == ["-a", "+c"]


def test_a_model_is_closed_after_its_last_request_and_later_ones_wait_their_turn(fakes):
    models, log = fakes(1, a=1, b=1, c=1)

    async def main():
        async with AsyncExitStack() as running:
            await running.enter_async_context(models.using("a"))
            waiting = []
            for name in "babca":
                waiting.append(asyncio.create_task(use(models, name)))
                await asyncio.sleep(0.01)
            waiting.pop(3).cancel()
            assert log == []
        await asyncio.gather(*waiting)

    asyncio.run(main())
    assert log == ["-a", "+b", "-b", "+a"]


def test_a_load_that_fails_is_tried_again_and_one_whose_client_left_is_kept(fakes, monkeypatch, caplog):
    (models, log), started, release = fakes(1, a=1, b=1), threading.Event(), threading.Event()
    real, faults = Fake.__init__, [FileNotFoundError("b.gguf is gone")]

    def loading(*given):
        if faults:
            raise faults.pop()
        started.set()
        release.wait()
        real(*given)

    async def main():
        with pytest.raises(Refusal, match=r"b could not be loaded: b\.gguf is gone"):
            await use(models, "b")
        leaves = asyncio.create_task(use(models, "b"))
        await asyncio.to_thread(started.wait)
        leaves.cancel()
        release.set()
        await use(models, "b")

    monkeypatch.setattr(Fake, "__init__", loading)
    asyncio.run(main())
    assert (log, len(caplog.messages)) == (["-a", "+b"], 1)
    caplog.clear()


@pytest.fixture
def serve(monkeypatch):
    """`serve(*arguments)` returns the command's application, and a list of the models that it loads."""
    apps, models, real = [], [], cw.llm.load
    monkeypatch.setattr(cw.llm, "load", lambda *a, **k: models.append(real(*a, **k)) or models[-1])

    def serve(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(listening.Server, "run_on", lambda server, _: apps.append(server.config.app))
            assert main(["serve", *map(str, arguments), "--port=0", "--precision=exact"]) == 0
        return apps[-1], models

    return serve


def test_flags_for_generating_pass_over_an_embedding_model(serve, tmp_path):
    _, (bert, chat) = serve(path(), tiny_bert.folder(tmp_path), "--cache=f32", "--draft=ngram")
    assert (bert.fault, chat.fault, bool(chat.engine.drafter)) == (None, None, True)


def test_the_command_swaps_real_models_and_cuts_no_reply(serve, monkeypatch):
    memory = cw.llm.plan(path(), precision="exact").device_bytes[0] * 3 // 2
    app, models = serve(f"a={path()}", f"b={path()}", f"--memory={memory}")
    assert [model.fault is None for model in models] == [False, True]
    first, send, reads = models[-1], exchange.Exchange.stream, threading.Event()

    async def unread(*given, **more):
        await asyncio.to_thread(reads.wait)
        await send(*given, **more)

    monkeypatch.setattr(exchange.Exchange, "stream", unread)
    with running(app) as (_, client), ThreadPoolExecutor(2) as threads:
        ask = {"a": ENDLESS | {"model": "a", "stream": True}, "b": {"model": "b", "prompt": "a", "seed": 1}}
        try:
            with first.engine._lock:
                running_reply = threads.submit(fetch, client, "/v1/completions", ask["a"])
                until(lambda: first.load.waiting)
                other = threads.submit(fetch, client, "/v1/completions", ask["b"])
                assert [model.id for model in client.models.list()] == ["a", "b"]
                assert (first.fault, other.done()) == (None, False)
            # It does not wait for a client that is slow to read.
            text = json.loads(other.result().text)["choices"][0]["text"]
        finally:
            reads.set()
        assert running_reply.result().text.count('"text":"a"') == 100
    assert [model.fault is None for model in models] == [False, False, True]
    assert text == models[-1].generate("a", 16, 1, seed=1)
