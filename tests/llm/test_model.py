"""The text side of Model: options, replies, grammars and perplexity."""

import json

import numpy as np
import pytest
from chatty import FLAG, HI, PLAIN, TOOLS, loaded
from scipy.special import log_softmax
from test_text import SENTENCEPIECE, tokenizer
from tiny import ID, VOCABULARY, Tiny

import cera_wgpu as cw


@pytest.fixture
def model():
    return loaded()


def test_complete_takes_texts_ids_and_messages(model):
    prompts = [model.tokenize("hello"), [1, 2, 3], model.chat_ids(HI)]
    replies = model.complete(["hello", np.array([1, 2, 3]), HI], 4, logprobs=2)
    for prompt, reply in zip(prompts, replies):
        assert reply.ids == Tiny().greedy(prompt, 4)
        assert (reply.finish, reply.prompt_tokens, reply.reasoning, reply.tool_calls) == (
            "length",
            len(prompt),
            "",
            [],
        )
        expected = log_softmax(Tiny().logits(prompt + reply.ids)[len(prompt) - 1 : -1], axis=1)
        np.testing.assert_allclose(reply.logprobs, expected.max(axis=1), atol=1e-4)
        assert [list(top) for top in reply.top_logprobs] == np.argsort(-expected)[:, :2].tolist()
    assert (replies[0].text, replies[2].text) == (model.generate("hello", 4), "".join(model.chat(HI, 4)))
    (empty,) = model.complete(["a"], 0)
    assert (empty.text, empty.ids, empty.finish, empty.logprobs, model.complete([])) == (
        "",
        [],
        "length",
        None,
        [],
    )


def test_prompt_i_takes_seed_plus_i(model):
    replies = model.complete([[1], [1]], 4, 2.0, seed=5)
    assert [reply.ids for reply in replies] == [model.generate([1], 4, 2.0, seed=seed) for seed in (5, 6)]
    assert replies[0].ids != replies[1].ids


@pytest.mark.parametrize("end", ["<|im_end|>", "<|endoftext|>"])
def test_an_end_token_ends_a_reply(model, end):
    bias = {ID[end]: 100}
    (reply,) = model.complete(["a"], logit_bias=bias, logprobs=0)
    assert (reply.text, reply.ids, reply.logprobs, reply.finish) == ("", [], [], "stop")
    assert (model.generate("a", logit_bias=bias), model.generate([1], logit_bias=bias)) == ("", [])


def test_a_stop_string_ends_the_work_too(model):
    steps = model.engine.steps
    (reply,) = model.complete(["a"], None, regex="abcdefghijklmnopqrstuvwxyz", stop="cd")
    assert (reply.text, reply.ids, reply.finish) == ("ab", [*b"abcd"], "stop")
    assert model.engine.steps - steps <= 6
    assert list(model.stream("a", regex="é EN END.", stop=["END"])) == ["é", " ", "EN "]
    assert model.generate("a", regex="ab\n", stop="\n<|im_end|>", logit_bias={ID["<|im_end|>"]: 100}) == "ab"
    assert model.generate("a", regex="ab\n", stop="\nx") == "ab\n"


def test_a_schema(model):
    first, second = model.complete(
        ["a", HI], 100, schema=FLAG, variables=PLAIN, logit_bias={9: -100, 10: -100}
    )
    for reply in first, second:
        assert (reply.finish, json.loads(reply.text)) in (("stop", {"on": True}), ("stop", {"on": False}))
    assert model.complete(["a"], 3, schema=FLAG)[0].finish == "length"


def test_a_required_tool_and_its_result(model):
    options = {
        "tools": TOOLS,
        "tool_choice": "required",
        "variables": PLAIN,
        "logit_bias": {10: -100, ord("t"): 50},
    }
    (reply,) = model.complete([HI], 90, **options)
    (call,) = reply.tool_calls
    assert (reply.text, reply.finish, call.name, call.arguments) == ("", "tool_calls", "set", {"on": True})
    assert reply.prompt_tokens == len(model.chat_ids(HI, tools=TOOLS, variables=PLAIN))
    shown = '<tool_call>{"name": "set", "arguments": {"on": true}}</tool_call>\n'
    assert "".join(model.chat(HI, 90, **options)) == shown
    answered = [
        *HI,
        {"role": "assistant", "tool_calls": reply.tool_calls},
        {"role": "tool", "content": "done"},
    ]
    assert "tool\ndone" in model.detokenize(model.chat_ids(answered, tools=TOOLS))


def test_complete_separates_reasoning_and_chat_shows_it(model):
    thinks = {"logit_bias": {ID["<think>"]: 100}, "max_tokens": 3}
    (reply,) = model.complete([HI], **thinks)
    assert (reply.text, reply.reasoning) == ("", "<think><think>")
    assert "".join(model.chat(HI, **thinks)) == "<think>" * 3
    assert "".join(model.chat(HI, 1, logit_bias={97: 100}, variables={"opening": "<think>"})) == "<think>\na"


def test_sentencepieces_first_space_belongs_to_a_continuation_but_not_to_a_turn(model):
    text = tokenizer(SENTENCEPIECE)
    model, says = cw.llm.Model(model.engine, text, text.ends), {"logit_bias": {text.encode("a")[0]: 100}}
    assert (model.generate("b", 2, **says), "".join(model.chat(HI, 2, **says))) == (" a a", "a a")
    assert model.chat_ids(HI) == [1, *text.encode("hi"), 2]
    assert "".join(model.chat(HI, regex=" ab c")) == " ab c"


def test_a_broken_template_fails_only_chat(model):
    text = tokenizer(template="{% if")
    broken = cw.llm.Model(model.engine, text, text.ends)
    with pytest.raises(cw.FormatError, match="TemplateSyntaxError"):
        broken.chat(HI)
    assert broken.generate("x", 2) == model.generate("x", 2)


@pytest.mark.parametrize("length", [2, 20, 200])
def test_perplexity(model, length):
    ids = np.random.default_rng(0).integers(ord("p"), ord("z"), length).tolist()
    total = 0
    for start, first, stop in [(0, 1, min(length, 128)), (64, 128, 192), (72, 192, 200)][
        : 3 if length > 128 else 1
    ]:
        logprobs = log_softmax(Tiny().logits(ids[start:stop]), axis=1)
        total += sum(logprobs[at - start - 1, ids[at]] for at in range(first, stop))
    assert model.perplexity(model.detokenize(ids)) == pytest.approx(np.exp(-total / (length - 1)), rel=1e-4)


def test_each_window_of_a_perplexity_starts_with_the_bos_token(tmp_path):
    path = Tiny().gguf(tmp_path / "tiny.gguf", {"tokenizer.ggml.add_bos_token": True})
    bos, (a, b, c, d, e), total = ID["<s>"], b"pqrst", 0
    for window, scored in ([bos, a, b, c], 3), ([bos, c, d, e], 2):
        logprobs = log_softmax(Tiny().logits(window), axis=1)
        total += logprobs[range(3), window[1:]][-scored:].sum()
    model = cw.llm.load(path, context=4, precision="exact")
    assert model.perplexity("pqrst") == pytest.approx(np.exp(-total / 5), rel=1e-4)


@pytest.mark.parametrize(
    ("method", "argument", "named"),
    [
        ("chat", "hi", "messages"),
        ("chat", [{"role": "user", "content": " " * 2_000_000}], "longer than the context"),
        ("stream", " " * 2_000_000, "longer than the context"),
        ("tokenize", b"hi", "bytes"),
        ("tokenize", "\ud800", "Unicode"),
        ("stream", "\ud800", "Unicode"),
        ("stream", None, "NoneType"),
        ("generate", ["a", "b"], "complete"),
        ("generate", HI, "chat and complete"),
        ("complete", "a", "list of prompts"),
        ("complete", HI, "list of prompts"),
        ("complete", [1, 2], "list of prompts"),
        ("complete", ["a", "x" * 200], "(?s)longer than the context.*prompt 1"),
        ("perplexity", "a", "two tokens"),
        ("detokenize", "hi", "tokenize"),
        ("detokenize", [-1], "-1"),
        ("detokenize", [VOCABULARY], "vocabulary"),
        ("detokenize", [0.5], "integers"),
        ("detokenize", [[1]], "axis"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input(model, method, argument, named):
    with pytest.raises(cw.Error, match=named):
        getattr(model, method)(argument)


def test_ids_with_two_axes_are_a_fault_of_shape(model):
    with pytest.raises(cw.ShapeError, match="complete"):
        model.generate([[1], [2]])


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "max_tokens": [-1, 1.5, True],
        "temperature": [-1, np.nan, np.inf, "1"],
        "top_k": [-1, 0.5],
        "top_p": [-0.1, 1.1],
        "min_p": [2, np.nan],
        "seed": [-1, "x"],
        "stop": ["", [""], [1], 1, b"x"],
        "schema": [{"type": "array", "uniqueItems": True}, "{}"],
        "regex": ["(", 1],
        "tools": [TOOLS],
        "variables": [PLAIN],
    }.items(),
)
def test_bad_options_raise_at_the_call(model, name, values):
    for value in values:
        with pytest.raises(cw.FormatError, match=name):
            model.stream("x", **{name: value})


def test_an_unknown_option_lists_the_known_ones(model):
    with pytest.raises(cw.FormatError, match=r"'topk'.*top_k.*tool_choice") as caught:
        model.complete(["a"], topk=1)
    assert isinstance(caught.value, TypeError)
