"""SmolLM2-135M-Instruct, which scripts/make-models keeps in the user's cache."""

import json
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
from made import made_models
from scipy.special import log_softmax
from support import DATA
from tiny import decoded

import cera_wgpu as cw

pytestmark = pytest.mark.models

ROOT = Path(__file__).parents[2]
REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
# llama.cpp's results with each file's weights expanded to f32: for each greedy step, the largest logit, and
# the eight likeliest ids with their log-probabilities.
REFERENCE = json.loads((DATA / "smollm2_reference.json").read_text("utf-8"))
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def smollm2(kind, precision):
    return cw.llm.load(
        made_models() / f"SmolLM2-135M-Instruct-{kind}.gguf", context=1024, precision=precision
    )


@pytest.mark.parametrize("kind", REFERENCE["runs"])
def test_logits_are_llama_cpps(kind):
    before = cw.default_device().memory_used
    model = smollm2(kind, "exact")
    cache = 30 * 2 * 3 * 64 * 1024 * 4  # layers, keys and values, heads, head size, context, f32
    size = (made_models() / f"SmolLM2-135M-Instruct-{kind}.gguf").stat().st_size
    assert model.device.memory_used - before <= 1.15 * size + cache
    for run in REFERENCE["runs"][kind]:
        prompt, greedy = run["prompt_ids"], run["greedy_ids"]
        assert model.tokenize(run["prompt"]) == prompt
        whole = model.logits(prompt + greedy[:-1])[len(prompt) - 1 :]
        for logits in whole, decoded(model, prompt, greedy):
            assert logits.argmax(axis=1).tolist() == greedy
            np.testing.assert_allclose(logits.max(axis=1), run["greedy_logits"], rtol=0, atol=5e-3)
            top = np.take_along_axis(log_softmax(logits, axis=1), np.array(run["top_ids"]), axis=1)
            np.testing.assert_allclose(top, run["top_logprobs"], rtol=0, atol=5e-3)
        assert model.generate(run["prompt"], 8) == model.detokenize(greedy[:8])


def test_a_batch_in_a_short_pool_gives_what_each_gives_alone():
    runs = REFERENCE["runs"]["Q8_0"]
    model = cw.llm.load(made_models() / "SmolLM2-135M-Instruct-Q8_0.gguf", context=64, precision="exact")
    next(neighbour := model.stream(runs[0]["prompt_ids"][::-1]))
    neighbour.close()
    replies = model.complete([run["prompt"] for run in runs] * 2, 8)
    assert [reply.ids for reply in replies] == [run["greedy_ids"][:8] for run in runs] * 2


def test_a_seeded_call_repeats_in_fast_precision():
    model = smollm2("Q8_0", "fast")
    assert len({model.generate("Once upon a time", 16, 1.0, seed=1) for _ in range(2)}) == 1


@pytest.mark.parametrize("kind", REFERENCE["runs"])
def test_fast_keeps_the_perplexity(kind):
    def perplexity(precision):
        model = smollm2(kind, precision)
        ids = model.tokenize(" ".join(topics["execmodel"].split()))[:1024]  # from Python's manual
        assert len(ids) == 1024
        return np.exp(-log_softmax(model.logits(ids), axis=1)[np.arange(1023), ids[1:]].mean(dtype=float))

    exact, fast = perplexity("exact"), perplexity("fast")
    print(f"{kind}: exact {exact:.3f}, fast {fast:.3f}, {fast / exact - 1:+.2%}")
    assert exact < 50
    assert fast == pytest.approx(exact, rel=0.01)


def test_the_gguf_and_the_hub_tokenize_and_chat_alike():
    replies = []
    for model in smollm2("Q8_0", "fast"), cw.llm.load(REPOSITORY, "q8_0", 1024):
        for case in REFERENCE["tokenizer"]:
            assert model.tokenize(case["text"]) == case["ids"]
            assert model.detokenize(case["ids"]) == case["text"].replace("\x04", "")  # which has no token
        replies.append("".join(model.chat(QUESTION, 7)))  # three tokens tie for eighth place
    assert replies == ["The capital of France is Paris."] * 2


def test_the_chat_example():
    output = subprocess.check_output([sys.executable, ROOT / "examples/llm_chat.py"], text=True)
    assert "Paris" in output
