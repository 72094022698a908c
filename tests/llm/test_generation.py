"""Whole generations on a tiny model: the cache, interruptions and memory."""

import gc
import pickle
import sys
import tracemalloc
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from support import normal
from tiny import CHATML, IDS, VOCABULARY, Tiny, assert_logits

import cera_wgpu as cw
from cera_wgpu.llm.generation.sampling import Edits
from cera_wgpu.llm.generation.sequence import Sequence
from cera_wgpu.llm.options import checked_options
from cera_wgpu.llm.text.grammar import Grammar, _Vocabulary
from cera_wgpu.llm.text.streaming import Detokenizer

GREEDY = Tiny().greedy(IDS, 10)
SAMPLED = {"temperature": 1.0, "top_k": 50, "top_p": 0.95, "seed": 3}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return Tiny().gguf(tmp_path_factory.mktemp("tiny") / "model.gguf")


@pytest.fixture
def model(path):
    return cw.llm.load(path, precision="exact")


@pytest.fixture
def fed(model, monkeypatch):
    """The number of tokens in each chunk of a prompt."""
    sizes, forward = [], model.engine.runner.forward

    def counting(step):
        sizes.extend(len(span.ids) for span in step.spans if len(span.ids) > 1)
        forward(step)

    monkeypatch.setattr(model.engine.runner, "forward", counting)
    return sizes


def test_greedy_ids_and_text(model):
    assert model.generate(IDS, 10) == model.generate(np.array(IDS), 10, 5.0, min_p=1) == GREEDY
    assert model.generate(IDS, 10, np.float16(1e-5)) == GREEDY
    assert model.generate(IDS, 0) == []
    expected = model.detokenize(Tiny().greedy(model.tokenize("hello"), 10))
    assert model.generate("hello", 10).rstrip("\ufffd") == expected.rstrip("\ufffd")


def test_a_seed_repeats_a_sample(model):
    first = model.generate(IDS, 10, **SAMPLED)
    assert first == model.generate(IDS, 10, **SAMPLED) != model.generate(IDS, 10, **SAMPLED | {"seed": 4})
    assert first != GREEDY


def test_a_chat_runs_only_its_new_tokens(model, fed):
    messages = [{"role": "user", "content": "hello"}]
    messages += [{"role": "assistant", "content": "".join(model.chat(messages, 3))}, messages[0]]
    second = list(model.chat(messages, 6))
    model.engine.scheduler.reset()
    assert list(model.chat(messages, 6)) == second
    opening, continued, whole = fed
    assert continued <= whole - opening


def test_a_long_prompt_runs_in_chunks(model, fed):
    model.engine.scheduler.limits = model.engine.scheduler.limits._replace(tokens=12)
    assert_logits(model.logits(IDS * 3), Tiny().logits(IDS * 3))
    assert fed == [12, 12, 12]


def test_the_context_bounds_prompt_and_reply(path):
    model = cw.llm.load(path, context=len(IDS) + 3, precision="exact")
    assert model.generate(IDS, None) == GREEDY[:4]
    for call in model.logits, model.stream:
        with pytest.raises(cw.LimitError, match="24 tokens is longer than the context of 15"):
            call(IDS * 2)
    with pytest.raises(cw.ShapeError, match="prompt"):
        model.stream("")
    assert model.logits([]).shape == (0, VOCABULARY)


def test_streams_can_be_abandoned_and_interleaved(model):
    sampled = model.generate(IDS[::-1], 10, **SAMPLED)
    assert list(islice(model.stream(IDS, 10), 3)) == GREEDY[:3]
    pairs = zip(model.stream(IDS, 10), model.stream(IDS[::-1], 10, **SAMPLED))
    assert list(pairs) == list(zip(GREEDY, sampled))


# Python reports and discards an interruption that lands in a finalizer.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("options", [{}, SAMPLED])
def test_after_ctrl_c_anywhere_the_next_call_is_right(model, options):
    """The interruption arrives at calls spread over a whole generation."""
    expected, other = model.generate(IDS, 4, **options), IDS[:2] + IDS[:1:-1]

    def calls_until(interruption):
        count, seen = 0, Counter()

        def hook(frame, event, argument):
            nonlocal count
            if event == "call":
                # Polling repeats its calls for as long as the device takes, so each place counts only thrice.
                seen[place := (frame.f_code, frame.f_back.f_code, frame.f_back.f_lasti)] += 1
                if seen[place] <= 3 and (count := count + 1) >= interruption:
                    raise KeyboardInterrupt

        model.engine.scheduler.reset()
        model.logits(other)
        sys.setprofile(hook)
        try:
            model.generate(IDS, 4, **options)
        finally:
            sys.setprofile(None)
        return count

    total, interrupted = min(calls_until(np.inf), calls_until(np.inf)), 0
    for interruption in np.linspace(1, total, 40):
        try:
            calls_until(interruption)
        except KeyboardInterrupt:
            interrupted += 1
        assert model.generate(IDS, 4, **options) == expected
    assert interrupted >= 25


@pytest.mark.parametrize(
    ("options", "kind", "method", "early"),
    [
        ({"regex": "abcdef"}, Grammar, "accept", False),
        ({"frequency_penalty": 10, "logit_bias": {97: 100, 98: 95}}, Edits, "_count", False),
        ({"logit_bias": {97: 100}, "stop": "aaaaa"}, Detokenizer, "feed", True),
        ({"regex": "abcd"}, Sequence, "end", True),
        ({}, Sequence, "end", True),
    ],
)
def test_ctrl_c_in_another_call_leaves_a_reply_as_it_is_alone(
    model, monkeypatch, options, kind, method, early
):
    """It arrives just before or just after a change to the reply's own state."""
    expected, real = model.complete(["hi"], 6, **options), getattr(kind, method)
    (generation,) = model.prepare(["hi"], checked_options(6, 0, **options))
    model.engine.submit([generation.sequence])
    model.engine.wait(generation.sequence, 2)

    def interrupted(*arguments):
        monkeypatch.setattr(kind, method, real)
        if not early:
            real(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(kind, method, interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.generate(IDS, 10)
    model.engine.wait(generation.sequence, 99)
    assert [generation.reply()] == expected


@pytest.mark.parametrize("calls", [0, 2], ids=["compiling", "replying"])
def test_ctrl_c_while_a_grammar_calls_the_tokenizer(model, monkeypatch, calls):
    text, real, left = f"abcdef{calls}", _Vocabulary.__call__, iter(range(calls, -99, -1))

    def interrupted(*arguments):
        if not next(left):
            raise KeyboardInterrupt
        return real(*arguments)

    model.generate("hi", 1, regex="a")
    monkeypatch.setattr(_Vocabulary, "__call__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.generate("hi", 9, regex=text)
    assert model.generate("hi", 9, regex=text) == text


@pytest.mark.slow
def test_memory_is_flat_over_twenty_loads(path, device):
    def cycle():
        model = cw.llm.load(path, precision="exact")
        assert next(model.stream(IDS)) == GREEDY[0]
        assert device.memory_used > before

    gc.collect()
    before, host = device.memory_used, []
    cycle()
    tracemalloc.start()
    try:
        for _ in range(20):
            cycle()
            assert device.memory_used == before  # without waiting for the cycle collector
            device.synchronize()
            gc.collect()
            host.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert host[-1] - host[4] < path.stat().st_size / 4


@pytest.mark.parametrize("form", ["gguf", "folder"])
def test_a_model_without_a_vocabulary_works_on_ids(tmp_path, monkeypatch, form):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    changes = {"keys": {"tokenizer.ggml.model": "no_vocab"}, "files": {"tokenizer.json": None}}
    key = "keys" if form == "gguf" else "files"
    model = cw.llm.load(getattr(Tiny(), form)(tmp_path / "m", **{key: changes[key]}), precision="exact")
    assert model.generate(IDS, 10) == GREEDY
    with pytest.raises(cw.FormatError, match="no tokenizer"):
        model.generate("hello")
    with pytest.raises(cw.FormatError, match="stop strings"):
        model.generate(IDS, stop="a")


def test_text_from_a_file_reaches_no_shader(tmp_path, model, device):
    """A shader is compiled only for a kernel that the device has not seen."""
    expected, marker = model.generate(IDS, 3), "*/ {{ marker }} $(marker)"
    misses = device.pipelines.misses
    keys = {"general.name": marker, f"llama.{marker}": marker, "tokenizer.chat_template": marker + CHATML}
    marked = cw.llm.load(Tiny().gguf(tmp_path / "$(marker).gguf", keys), precision="exact")
    assert (marked.generate(IDS, 3), device.pipelines.misses) == (expected, misses)
    with pytest.raises(cw.FormatError, match=r"\{\{ marker \}\}"):
        cw.llm.load(Tiny().gguf(tmp_path / "m", tensors={marker: normal(2)}))


def test_a_model_does_not_pickle(model):
    with pytest.raises(cw.Error, match="each process"):
        pickle.dumps(model)
