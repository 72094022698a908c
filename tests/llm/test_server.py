"""OpenAI's chat, completions and embeddings, through the `openai` client."""

import json
from dataclasses import replace

import numpy as np
import openai
import pytest
import tiny_bert
from chatty import FLAG, HI, PLAIN, TOOLS, loaded
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from scipy.special import log_softmax
from served import CHAT, TEXT, fetch, metric, serving
from tiny import ID, Tiny

import cera_wgpu as cw
from cera_wgpu.server import service

pytest_plugins = ["served"]

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


def test_models_health_and_routes_that_are_none(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    assert fetch(client, "/health", Authorization="").status == 200
    for route, status in ("/v1/models/other", 404), ("/v1/other", 404), ("/v1/completions", 405):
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
        assert client.embeddings.create(model="tiny", input=[5], extra_body={"raw_ids": True}).data
        for options, message in [
            ({"input": [tiny_bert.IDS[0], [5, 6]]}, "tiktoken.*check_embedding_ctx_length=False"),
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
    expected, embed = model.embed(tiny_bert.TEXTS), model.run
    monkeypatch.setattr(service, "EMBEDDED_AT_ONCE", 24)
    monkeypatch.setattr(model, "run", lambda ids: counts.append(len(ids)) or embed(ids))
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
