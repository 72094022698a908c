"""`acomplete`, `astream` and `achat`."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from chatty import HI, loaded, path

import cera_wgpu as cw

ENDLESS = {"max_tokens": 100, "logit_bias": {97: 100}}


async def listed(pieces):
    return [piece async for piece in pieces]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


def has_thread():
    return any(thread.name == "cera-wgpu engine" for thread in threading.enumerate())


def test_each_gives_what_its_twin_gives_and_they_share_steps():
    model = cw.llm.load(path(), context=512, precision="exact")  # so that all fit the cache
    options = {"max_tokens": 20, "temperature": 1, "seed": 4}
    prompts = ["a", [1, 2], HI]
    twins = [model.stream("a", **options), model.stream([1, 2], **options), model.chat(HI, **options)]
    expected = [model.complete(prompts, **options), *map(list, twins)]

    async def together():
        streams = model.astream("a", **options), model.astream([1, 2], **options), model.achat(HI, **options)
        with model.engine._lock:  # no step can run, and the loop goes on
            calls = asyncio.gather(model.acomplete(prompts, **options), *map(listed, streams))
            await until(lambda: model.load.waiting == 6)
        return await calls

    before = model.engine.steps
    assert asyncio.run(together()) == expected
    assert model.engine.steps - before < 40


def test_threads_and_several_loops_share_a_model(monkeypatch):
    monkeypatch.setattr(cw.llm.model, "QUEUED_AT_ONCE", 2)
    model, prompts = loaded(), list("abcde")
    calls = [lambda: asyncio.run(model.acomplete(prompts, 5))] * 2 + [lambda: model.complete(prompts, 5)]
    with ThreadPoolExecutor(3) as threads:
        first, *others = threads.map(lambda call: call(), calls)
    assert others == [first, first]


@pytest.mark.parametrize("how", ["cancelled", "closed", "dropped"])
def test_a_call_that_is_given_up_frees_its_pages(how):
    model = loaded()

    async def main():
        if how == "cancelled":
            task = asyncio.create_task(model.acomplete(["a"], **ENDLESS))
            await until(lambda: model.load.running)
        else:
            stream = model.astream("a", **ENDLESS)
            await anext(stream)
        with model.engine._lock:
            (sequence,) = model.engine.scheduler.sequences
            if how == "cancelled":
                task.cancel()
            elif how == "closed":
                await stream.aclose()
            else:
                del stream
            await until(lambda: sequence.finish)
        assert (sequence.finish, model.load.pages_used) == ("cancelled", 0)
        await until(lambda: not has_thread())

    asyncio.run(main())


def test_a_loop_that_closes_ends_its_replies():
    model, loop = loaded(), asyncio.new_event_loop()
    loop.run_until_complete(anext(stream := model.astream("a", **ENDLESS)))
    with model.engine._lock:
        (sequence,) = model.engine.scheduler.sequences
        loop.close()
    asyncio.run(until(lambda: not has_thread()))
    assert sequence.finish == "cancelled"
    del stream


def test_errors_reach_the_caller(monkeypatch):
    model = loaded()
    with pytest.raises(cw.FormatError, match="top_p"):
        model.astream("a", top_p=2)
    with pytest.raises(cw.LimitError, match="longer than"):
        asyncio.run(listed(model.achat([{"role": "user", "content": "x" * 200}])))
    assert asyncio.run(model.acomplete([])) == []
    assert asyncio.run(model.acomplete(["a"], 0))[0].finish == "length"
    monkeypatch.setattr(model.engine, "step", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        asyncio.run(model.acomplete(["a"]))


def test_cache_salt_keeps_calls_apart():
    model, prompt = loaded(), "a secret that two calls have in common"

    def cached(salt):
        generations = model.prepare([prompt], cw.llm.checked_options(1, 0, cache_salt=salt))
        asyncio.run(listed(model.arun(generations)))
        return generations[0].sequence.reused > 30

    assert [cached(salt) for salt in ("one", "one", "two", "two")] == [False, True, False, True]
    with pytest.raises(cw.FormatError, match="cache_salt"):
        model.generate("a", cache_salt=[])
