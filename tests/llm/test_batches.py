"""Many sequences on one tiny model: batches, a short pool, threads, penalties, drafts and caches."""

import gc
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from threading import Barrier

import numpy as np
import pytest
from scipy.special import log_softmax
from tiny import ID, IDS, VOCABULARY, Tiny, assert_logits, decoded

import cera_wgpu as cw
from cera_wgpu.model_ops import sampling

TINY = Tiny()
NO_TEXT = {"tokenizer.ggml.model": "no_vocab"}  # and so no token ends a reply
PROMPTS = [IDS * 3 + [7, 8, 9], IDS[:1], IDS * 3 + [9], IDS[::-1]]
GREEDY = [TINY.greedy(prompt, 30) for prompt in PROMPTS]
SAMPLED = {"temperature": 1.0, "top_k": 50, "top_p": 0.95}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return TINY.gguf(tmp_path_factory.mktemp("tiny") / "model.gguf", NO_TEXT)


def load(path, context=512, **options):
    return cw.llm.load(path, context=context, precision="exact", **options)


def all_pages_are_free(model):
    pool, counted = model.engine.scheduler.cache.pages.pool, model.engine.load.pages_used
    return not counted and not model.engine.step() and pool.available == pool.count


@pytest.mark.parametrize("context", [512, 96])
def test_a_batch_gives_what_each_gives_alone(path, context):
    model = load(path, context)
    replies = model.complete(PROMPTS, 30)
    assert [(r.ids, r.finish, r.prompt_tokens) for r in replies] == [
        (ids, "length", len(prompt)) for ids, prompt in zip(GREEDY, PROMPTS)
    ]
    assert (model.engine.steps == 30) == (context == 512)
    alone = [model.generate(prompt, 6, **SAMPLED, seed=5 + i) for i, prompt in enumerate(PROMPTS)]
    assert [reply.ids for reply in model.complete(PROMPTS, 6, **SAMPLED, seed=5)] == alone
    assert all_pages_are_free(model)


def test_a_cancelled_neighbour_changes_nothing_and_frees_its_pages(path):
    model = load(path)
    kept, dropped = model.stream(PROMPTS[0], 30), model.stream(PROMPTS[2], 30)
    ids = [next(kept), *list(islice(dropped, 3))[:0], next(kept)]
    del dropped
    assert len(model.engine.scheduler.sequences) == 1
    assert ids + list(islice(kept, 20)) == GREEDY[0][:22]
    del kept
    gc.collect()
    assert all_pages_are_free(model)


def test_threads_share_steps(path):
    model, barrier = load(path), Barrier(len(PROMPTS))

    def generate(prompt):
        first = next(stream := model.stream(prompt, 30))
        barrier.wait()
        return [first, *stream]

    with ThreadPoolExecutor(len(PROMPTS)) as threads:
        assert list(threads.map(generate, PROMPTS)) == GREEDY
    assert model.engine.steps < 45


def test_penalties_bias_and_logprobs(path):
    options = {"repetition_penalty": 1.7, "presence_penalty": -0.9, "frequency_penalty": 0.4}
    (reply,) = load(path).complete([IDS], 25, logit_bias={3: 4.0, GREEDY[0][0]: -1}, logprobs=3, **options)
    logits = TINY.logits(IDS + reply.ids)[len(IDS) - 1 :]
    for i, (id, raw) in enumerate(zip(reply.ids, logits)):
        edited, seen, counts = (
            raw.copy(),
            IDS + reply.ids[:i],
            np.bincount(reply.ids[:i], minlength=VOCABULARY),
        )
        edited[seen] = np.where(raw < 0, raw * 1.7, raw / 1.7)[seen]
        edited[[3, GREEDY[0][0]]] += 4, -1
        assert id == (edited + 0.9 * (counts > 0) - 0.4 * counts).argmax()
        logs = log_softmax(raw)
        assert reply.logprobs[i] == pytest.approx(logs[id], abs=1e-4)
        assert reply.top_logprobs[i] == pytest.approx({j: logs[j] for j in np.argsort(-raw)[:3]}, abs=1e-4)
    assert len(set(reply.ids)) < 25


def test_a_large_logit_bias_is_made_and_uploaded_once(path, monkeypatch):
    model, uploads, overwrite = load(path), [], sampling.overwrite
    monkeypatch.setattr(
        sampling, "overwrite", lambda to, data: uploads.append(len(data)) or overwrite(to, data)
    )
    other = model.stream(IDS, 9, logit_bias={4: 100})
    assert next(other) == 4
    replies = model.complete(PROMPTS, 5, seed=1, logit_bias=dict.fromkeys(range(VOCABULARY), -100) | {9: 0})
    assert [reply.ids for reply in replies] == [[9] * 5] * 4 and list(other) == [4] * 8
    assert len(uploads) == 2 and sum(uploads) < 9 * VOCABULARY


@pytest.mark.parametrize(
    "options", [{}, SAMPLED | {"seed": 1, "temperature": 0.05, "frequency_penalty": 0.01}]
)
def test_a_draft_changes_no_token(path, options):
    plain, prompts = load(path), [IDS + TINY.greedy(IDS, 40)]
    expected = plain.complete(prompts, 20, **options)
    model = load(path, draft=plain)
    assert model.complete(prompts, 20, **options) == expected
    assert model.engine.steps < 12


def test_an_ngram_draft_copies_from_the_prompt(path):
    options = {"logit_bias": {5: 1000, 6: 990}, "frequency_penalty": 20}  # which makes the two take turns
    expected = load(path).generate(IDS, 8, **options)
    model = load(path, draft="ngram")
    assert model.generate(IDS, 8, **options) == expected
    assert model.engine.drafter.accepted


def test_a_draft_with_another_vocabulary_is_refused(tmp_path):
    tokens = list(ID)
    other = load(TINY.gguf(tmp_path / "a", {"tokenizer.ggml.tokens": [tokens[1], tokens[0], *tokens[2:]]}))
    with pytest.raises(cw.FormatError, match="another vocabulary: its token 0"):
        load(TINY.gguf(tmp_path / "b"), draft=other)


def test_a_q8_0_cache(path):
    ids = IDS * 3
    assert_logits(decoded(load(path, cache="q8_0"), ids[:30], ids[30:]), TINY.logits(ids)[29:-1], 3e-2)


@pytest.mark.parametrize("options", [{}, SAMPLED])
def test_nan_raises_for_its_own_sequence(tmp_path, options):
    table = TINY.weights["model.embed_tokens.weight"].copy()
    table[7, 3] = np.nan
    model = load(TINY.gguf(tmp_path / "m", NO_TEXT, {"token_embd.weight": table}))
    healthy = model.stream(PROMPTS[1], 30)
    first = next(healthy)
    with pytest.raises(cw.Error, match="NaN"):
        model.generate(PROMPTS[0], 3, **options)
    with pytest.raises(cw.Error, match="NaN"):
        model.logits([7])
    assert [first, *islice(healthy, 5)] == GREEDY[1][:6]


def test_nan_in_a_draft_fails_no_reply(path, tmp_path):
    table = TINY.weights["model.embed_tokens.weight"].copy()
    table[7, 3] = np.nan
    model = load(path, draft=load(TINY.gguf(tmp_path / "m", NO_TEXT, {"token_embd.weight": table})))
    assert [reply.ids for reply in model.complete(PROMPTS[:2], 6)] == [ids[:6] for ids in GREEDY[:2]]


def test_the_oldest_recordings_are_dropped(path, monkeypatch):
    model = load(path)
    monkeypatch.setattr("cera_wgpu.runtime.steps.RECORDINGS", 2)
    assert model.generate([1, 2, 3], 3) == TINY.greedy([1, 2, 3], 3)
    assert len(model.engine.runner.stages[0].steps._recordings) == 2
