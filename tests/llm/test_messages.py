"""Anthropic's Messages, through the `anthropic` client and checked against its types."""

import json
from itertools import groupby

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from chatty import FLAG, HI, PLAIN, loaded
from pydantic import TypeAdapter
from served import anthropic_of, events, fetch

import cera_wgpu as cw
from cera_wgpu.server.clients import Client
from cera_wgpu.server.protocols.messages import MessagesBody, MessagesWriter

pytest_plugins = ["served"]

ROUTE = "/v1/messages"
ASK = {"model": "tiny", "messages": HI, "max_tokens": 100}
SET = {"name": "set", "input_schema": FLAG}
EVERYTHING = '<think>Hm.</think>Ok.<tool_call>{"name": "set", "arguments": {"é": 1}}</tool_call>'


@pytest.fixture(scope="module")
def messages(client):
    with anthropic_of(client) as theirs:
        yield theirs.messages


def test_reasoning_text_and_a_call_whole_and_streamed(client, messages, says):
    says(EVERYTHING)
    fields = ASK | {"tools": [SET], "thinking": {"type": "adaptive"}}
    with messages.stream(**fields) as stream:
        final = stream.get_final_message()
    for message in final, Message.model_validate_json(fetch(client, ROUTE, fields).text):
        thought, text, call = message.content
        assert (thought.thinking, text.text, call.name, call.input) == ("Hm.", "Ok.", "set", {"é": 1})
        usage = message.usage
        assert (message.stop_reason, usage.output_tokens) == (
            "tool_use",
            len(loaded().tokenize(EVERYTHING)) + 1,
        )
        counted = messages.count_tokens(model="tiny", messages=HI, tools=[SET]).input_tokens
        assert usage.input_tokens + usage.cache_read_input_tokens == counted

    found = events(fetch(client, ROUTE, fields | {"stream": True}))
    TypeAdapter(list[RawMessageStreamEvent]).validate_python(found)
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    kinds = [kind for kind, _ in groupby(event["type"] for event in found)]
    assert kinds == ["message_start", *block * 3, "message_delta", "message_stop"]
    assert sum("partial_json" in event.get("delta", ()) for event in found) > 2


def test_why_a_reply_stopped(messages, says):
    says("one two")
    for fields, expected in [
        ({}, ("one two", "end_turn", None)),
        ({"max_tokens": 2}, ("on", "max_tokens", None)),
        ({"stop_sequences": ["x", " t"]}, ("one", "stop_sequence", " t")),
    ]:
        with messages.stream(**ASK | fields) as stream:
            for message in messages.create(**ASK | fields), stream.get_final_message():
                assert (message.content[0].text, message.stop_reason, message.stop_sequence) == expected


def test_structured_output_and_a_forced_call(messages):
    more = {"temperature": 0, "logit_bias": {"10": -100, "116": 50}, "chat_template_kwargs": PLAIN}
    form = {"format": {"type": "json_schema", "schema": FLAG}}
    (text,) = messages.create(**ASK, output_config=form, extra_body=more).content
    choice = {"type": "any", "disable_parallel_tool_use": True}
    (call,) = messages.create(**ASK, tools=[SET], tool_choice=choice, extra_body=more).content
    assert json.loads(text.text) == call.input == {"on": True}


def test_a_billing_line_is_left_out_and_a_last_message_is_continued(client, messages, says):
    seen, line = says("a"), "x-anthropic-billing-header: cch=%d;"
    begun = [*HI, {"role": "assistant", "content": "Hel"}]
    for system in (
        f"{line % 1}\nBe brief",
        [{"type": "text", "text": text} for text in (line % 2, "Be brief")],
    ):
        messages.create(**ASK | {"messages": begun}, system=system)
        chat = [{"role": "system", "content": system}, *begun]
        client.chat.completions.create(model="", messages=chat, extra_body={"continue_final_message": True})
    assert set(seen) == {
        "<|im_start|>system\nBe brief<|im_end|>\n<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\nHel"
    }


def test_an_agents_history_and_tools_are_translated(caplog):
    said = [
        {"type": "thinking", "thinking": "Hm.", "signature": ""},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "tool_use", "id": "a", "name": "set", "input": {"on": True}},
    ]
    hi, error, no = ({"type": "text", "text": text} for text in ("hi", "Error:", "no"))
    answered = [{"type": "tool_result", "tool_use_id": "a", "content": "no", "is_error": True}, hi]
    history = [*HI, {"role": "assistant", "content": said}, {"role": "user", "content": answered}]
    tools = [SET, {"type": "web_search_20250305", "name": "web_search"}]
    request = MessagesBody(messages=history, tools=tools).request(Client(set()))
    call = {"id": "a", "function": {"name": "set", "arguments": {"on": True}}}
    assert request.prompts[0] == [
        {"role": "user", "content": [hi]},
        {"role": "assistant", "content": [], "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [error, no]},
        {"role": "user", "content": [hi]},
    ]
    assert request.options["tools"] == [{"type": "function", "function": {"name": "set", "parameters": FLAG}}]
    assert [line.split()[-1] for line in caplog.messages] == ["'server_tool_use'", "'web_search_20250305'"]
    caplog.clear()


def test_tokens_are_counted_beyond_the_context(messages):
    long = [{"role": "user", "content": "x" * 500}]
    assert messages.count_tokens(model="", messages=long).input_tokens == len(loaded().chat_ids(long))


def test_a_failure_ends_the_stream_with_an_error(messages, says, monkeypatch):
    def failing(writer):
        raise cw.DeviceError("the device is gone")

    says("abc")
    monkeypatch.setattr(MessagesWriter, "ended", failing)
    with pytest.raises(anthropic.APIStatusError, match=r"gone") as failed:
        list(messages.create(**ASK, stream=True))
    assert failed.value.body["error"]["type"] == "overloaded_error"


@pytest.mark.parametrize(
    ("message", "named"),
    [
        ({"role": "robot", "content": "a"}, "role"),
        ({"role": "user"}, "a content is"),
        ({"role": "user", "content": [1]}, "a block of content"),
        ({"role": "user", "content": [{"type": "document", "source": {"type": "url"}}]}, "'document"),
    ],
)
def test_a_bad_request_is_named(messages, message, named):
    with pytest.raises(anthropic.BadRequestError, match=named) as refused:
        messages.create(**ASK | {"messages": [message]})
    assert refused.value.body["error"]["type"] == "invalid_request_error"
