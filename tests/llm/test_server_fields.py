"""What the server makes of each field of a chat: it honours, ignores or refuses it."""

import codecs
import json

import pytest
from chatty import HI, TOOLS, loaded
from served import CHAT, ROUTES, body_for, fetch, serving
from tiny import ID, Tiny

import cera_wgpu as cw
from cera_wgpu.llm import prompts

pytest_plugins = ["served"]

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

REACT = [{"type": "function", "function": {"name": "react"}}]
CALL = '<tool_call>\n{"name": "react", "arguments": {"emoji": "🎉"}}\n</tool_call>'


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"audio": {}}, "audio is not supported"),
        ({"modalities": ["audio"]}, "modalities is not supported"),
        ({"grammar": "root ::= x"}, "grammar is not supported"),
        ({"min_tokens": 3}, "min_tokens is not supported"),
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        ({"logit_bias": {"a": 1}}, "token ids"),
        ({"logit_bias": {"1": "a"}}, "logit_bias"),
        ({"cache_salt": 1}, "cache_salt"),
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
        (b"\xff", "not UTF-8"),
        ("{}".encode("utf-16"), "UTF-16"),
        (b"[]", "object"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_named(client, fields, named):
    response = fetch(client, "/v1/chat/completions", CHAT | fields if isinstance(fields, dict) else fields)
    assert (response.status, json.loads(response.text)["error"]["type"]) == (400, "invalid_request_error")
    assert named in response.text


def test_logprobs_are_the_contents_and_arguments_are_utf8(client, says):
    says(f"One moment.\n{CALL}")
    fields = CHAT | {"tools": REACT, "logprobs": True}
    (whole,) = client.chat.completions.create(**fields).choices
    deltas = [chunk.choices[0] for chunk in client.chat.completions.create(**fields, stream=True)]
    pieces = [call for delta in deltas for call in delta.delta.tool_calls or ()]
    for scores in whole.logprobs.content, [score for delta in deltas for score in delta.logprobs.content]:
        assert "".join(score.token for score in scores) == whole.message.content == "One moment."
    streamed = "".join(piece.function.arguments for piece in pieces)
    assert whole.message.tool_calls[0].function.arguments == streamed == '{"emoji": "🎉"}'
    assert len(pieces) > 3
    assert [(piece.function.name, bool(piece.id)) for piece in pieces[:2]] == [("react", True), (None, False)]


def test_a_call_that_was_cut_short_can_be_sent_back(client, says):
    seen = says(CALL)
    fields = CHAT | {"tools": REACT, "max_tokens": len(loaded().tokenize(CALL.partition("🎉")[0]))}
    (choice,) = client.chat.completions.create(**fields).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    call = {"id": "1", "type": "function", "function": {"name": "react", "arguments": '{"emoji": "'}}
    messages = [*HI, {"role": "assistant", "tool_calls": [call]}]
    client.chat.completions.create(**fields | {"messages": messages, "max_tokens": 1})
    assert len(seen) == 2
    call["function"]["arguments"] = "{emoji}"
    assert "not JSON" in fetch(client, "/v1/chat/completions", fields | {"messages": messages}).text


def test_strict_holds_a_call_to_its_schema_and_the_model_may_call_nothing(client, says):
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    fields = CHAT | {"tools": tools, "parallel_tool_calls": False, "logit_bias": {"116": 40}}
    says('<tool_call>\n{"name": "set", "arguments": {"on": "half", "fade": true}}\n</tool_call>')
    (choice,) = client.chat.completions.create(**fields).choices
    assert json.loads(choice.message.tool_calls[0].function.arguments) == {"on": True}
    says("No.")
    (choice,) = client.chat.completions.create(**fields).choices
    assert (choice.message.content, choice.message.tool_calls) == ("No.", None)


def test_the_old_functions(client, says):
    says(CALL)
    fields = CHAT | {"functions": [REACT[0]["function"]]}
    (choice,) = client.chat.completions.create(**fields).choices
    assert (choice.finish_reason, choice.message.function_call.name) == ("function_call", "react")
    seen = says("ok")
    result = {"role": "function", "name": "react", "content": "done"}
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    client.chat.completions.create(**fields | {"messages": [refusal, choice.message.to_dict(), result]})
    assert "assistant\nNo." in seen[-1]
    assert "tool\ndone" in seen[-1]


def test_the_final_message_is_continued(client, says):
    seen, messages = says("lo"), [*HI, {"role": "assistant", "content": "Hel"}]
    more = {"continue_final_message": True, "add_generation_prompt": False}
    (choice,) = client.chat.completions.create(**CHAT | {"messages": messages}, extra_body=more).choices
    assert (seen[0].endswith("assistant\nHel"), choice.message.content) == (True, "lo")


@pytest.mark.parametrize(
    ("fields", "variables"),
    [
        ({}, {}),
        ({"reasoning_effort": "none"}, {"enable_thinking": False}),
        ({"reasoning": {"effort": "low"}}, {"enable_thinking": True, "reasoning_effort": "low"}),
        ({"think": "high"}, {"enable_thinking": True, "reasoning_effort": "high"}),
        ({"think": False}, {"enable_thinking": False}),
        ({"enable_thinking": False}, {"enable_thinking": False}),
        ({"thinking": {"type": "disabled"}}, {"enable_thinking": False}),
    ],
)
def test_each_way_to_ask_for_reasoning(client, monkeypatch, fields, variables):
    seen, real = [], prompts.chat_turn
    monkeypatch.setattr(prompts, "chat_turn", lambda *given: seen.append(given[4]) or real(*given))
    assert fetch(client, "/v1/chat/completions", CHAT | fields | {"max_tokens": 0}).status == 200
    assert seen == [variables]


@pytest.mark.parametrize("route", ROUTES)
def test_an_unknown_field_is_ignored_and_logged_once(client, route, caplog):
    name = f"new\n{route}"
    body = json.dumps(body_for(route, **{name: "private", "user": "u", "best_of": 1})).encode()
    assert [fetch(client, route, start + body).status for start in (b"", codecs.BOM_UTF8)] == [200, 200]
    assert caplog.messages == [f"the server ignores the unknown field {name!r}"]
    caplog.clear()


@pytest.mark.parametrize("route", ROUTES)
def test_a_long_prompt_is_refused_and_a_long_limit_is_cut(client, route):
    refused = fetch(client, route, body_for(route, "x" * 200))
    assert (refused.status, "prompt is too long" in refused.text) == (400, True)
    for length in 10**30, -1:
        body = body_for(route, "x" * 105, length, logit_bias={str(ID["<|im_end|>"]): 100}, ignore_eos=True)
        usage = json.loads(fetch(client, route, body).text)["usage"]
        assert sum(count for count in usage.values() if type(count) is int) in (129, 2 * 129)


def test_the_recommended_sampling_applies_where_a_request_names_none(tmp_path, caplog):
    keys = {"general.sampling.temp": 0.5, "general.sampling.top_k": 1, "general.sampling.top_p": 7.0}
    model = cw.llm.load(Tiny().gguf(tmp_path / "model.gguf", keys), precision="exact")
    assert model.recommended_sampling == {"temperature": 0.5, "top_k": 1}
    assert "top_p must be" in caplog.text
    caplog.clear()
    with serving(model) as (_, client):
        for named, options in ({}, {"top_k": 1}), ({"top_k": -1}, {"top_k": 0}):
            (choice,) = client.completions.create(model="", prompt="a", seed=1, extra_body=named).choices
            assert choice.text == model.generate("a", 16, 0.5, seed=1, **options)
        assert choice.text not in (model.generate("a", 16), model.generate("a", 16, 1, seed=1))


@pytest.mark.parametrize("route", ["/v1/responses", "/v1/messages"])
def test_another_protocols_field_is_refused_where_it_would_change_the_answer(client, route):
    for name, value in {"response_format": {"type": "json_object"}, "stop": ["a"], "n": 2}.items():
        assert f"{name} is not supported" in fetch(client, route, body_for(route, **{name: value})).text
