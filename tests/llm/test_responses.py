"""OpenAI's Responses, through the `openai` client and checked against its types."""

import json
from itertools import groupby

import openai
import pytest
from chatty import FLAG, PLAIN, loaded
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from served import OTHER_KEY, TEXT, client_of, events, fetch

import cera_wgpu as cw
from cera_wgpu.server import clients
from cera_wgpu.server.clients import Client
from cera_wgpu.server.protocols.responses import ResponsesBody

pytest_plugins = ["served"]

ROUTE = "/v1/responses"
SET = {"type": "function", "name": "set", "parameters": FLAG}
CALL = '<tool_call>{"name": "%s", "arguments": %s}</tool_call>'
EVERYTHING = "<think>Hm.</think>Ok." + CALL % ("set", '{"é": 1}')
EVENT = TypeAdapter(ResponseStreamEvent)


def streamed(client, **fields):
    found = events(fetch(client, ROUTE, TEXT | fields | {"stream": True}))
    assert [event["sequence_number"] for event in found] == list(range(len(found)))
    for event in found:
        EVENT.validate_python(event)
    return found


def summary(response):
    ids = {"id", "call_id"}
    return [{k: v for k, v in item.to_dict().items() if k not in ids} for item in response.output]


def test_reasoning_text_and_a_call_whole_and_streamed(client, says):
    says(EVERYTHING)
    fields = {"input": "hi", "tools": [SET]}
    whole = Response.model_validate_json(fetch(client, ROUTE, TEXT | fields).text)
    thought, message, call = whole.output
    assert (thought.content[0].text, whole.output_text, call.arguments) == ("Hm.", "Ok.", '{"é": 1}')
    assert (whole.status, message.status, call.name) == ("completed", "completed", "set")
    assert whole.usage.output_tokens == len(loaded().tokenize(EVERYTHING)) + 1
    assert whole.usage.output_tokens_details.reasoning_tokens == len(loaded().tokenize("<think>Hm."))

    found = streamed(client, **fields)
    kinds = [kind.removeprefix("response.") for kind, _ in groupby(event["type"] for event in found)]

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def part(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    items = part("reasoning_text") + part("output_text")
    items += item("function_call_arguments.delta", "function_call_arguments.done")
    assert kinds == ["created", "in_progress", *items, "completed"]
    pieces = [event["delta"] for event in found if event["type"].endswith("arguments.delta")]
    assert ("".join(pieces), len(pieces) > 2) == (call.arguments, True)
    with client.responses.stream(**TEXT, **fields) as stream:
        final = stream.get_final_response()
    assert summary(Response.model_validate(found[-1]["response"])) == summary(whole)
    assert [item.type for item in final.output] == ["reasoning", "message", "function_call"]


def test_a_reply_that_is_cut_short_is_incomplete(client, says):
    says(EVERYTHING)
    fields = {"input": "hi", "tools": [SET]}
    fields["max_output_tokens"] = len(loaded().tokenize(EVERYTHING.partition("é")[0]))
    whole, last = client.responses.create(**TEXT, **fields), streamed(client, **fields)[-1]
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert "function_call" not in [item.type for item in whole.output]
    assert (last["type"], last["response"]["output"][2]["status"]) == ("response.incomplete", "incomplete")


def test_structured_output_a_forced_call_and_logprobs(client):
    more = {"logit_bias": {"10": -100, "116": 50}, "chat_template_kwargs": PLAIN}
    fields = TEXT | {"input": "hi", "extra_body": more}
    text = {"format": {"type": "json_schema", "name": "flag", "schema": FLAG}}
    response = client.responses.create(**fields, text=text, top_logprobs=1)
    assert json.loads(response.output_text) == {"on": True}
    assert "".join(score.token for score in response.output[0].content[0].logprobs) == response.output_text
    choice = {"tool_choice": {"type": "function", "name": "set"}, "parallel_tool_calls": False}
    (call,) = client.responses.create(**fields, tools=[SET], **choice).output
    assert json.loads(call.arguments) == {"on": True}


def test_an_agents_history_and_tools_are_translated(caplog):
    patch = {"type": "custom", "name": "patch", "description": "Edits"}
    body = ResponsesBody(
        instructions="Be brief.",
        tools=[{"type": "web_search"}, patch, {"type": "namespace", "name": "home", "tools": [SET]}],
        input=[
            {"role": "user", "content": [{"type": "input_text", "text": "hi"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
            {"type": "web_search_call", "id": "1"},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Ok."}]},
            {"type": "function_call", "call_id": "a", "namespace": "home", "name": "set", "arguments": "{}"},
            {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "x"},
            {"type": "function_call_output", "call_id": "a", "output": "on"},
        ],
    )
    request = body.request(Client(set()))
    calls = [
        {"id": "a", "function": {"name": "home__set", "arguments": "{}"}},
        {"id": "b", "function": {"name": "patch", "arguments": {"input": "x"}}},
    ]
    hi, ok, on = ([{"type": "text", "text": text}] for text in ("hi", "Ok.", "on"))
    assert request.prompts[0] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": hi},
        {"role": "assistant", "content": ok, "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": on},
    ]
    assert [tool["function"]["name"] for tool in request.options["tools"]] == ["patch", "home__set"]
    assert [message.split()[-1] for message in caplog.messages] == ["'web_search'", "'web_search_call'"]
    caplog.clear()


def test_calls_of_custom_tools_and_of_namespaces(client, says):
    tools = [
        {"type": "custom", "name": "p"},
        {"type": "namespace", "name": "n", "description": "", "tools": [SET]},
    ]
    output = []
    for words in CALL % ("p", '{"input": "a"}'), CALL % ("n__set", "{}"):
        says(words)
        output += streamed(client, input="", tools=tools)[-1]["response"]["output"]
    custom, call = output
    assert (custom["type"], custom["input"]) == ("custom_tool_call", "a")
    assert (call["namespace"], call["name"], call["call_id"] != custom["call_id"]) == ("n", "set", True)


def test_stored_responses_belong_to_one_key(client, says, monkeypatch):
    seen = says("one")
    first = client.responses.create(**TEXT, input="a", instructions="Only once")
    second = streamed(client, input="b", previous_response_id=first.id)[-1]["response"]
    client.responses.create(**TEXT, input=[{"id": first.output[0].id}], previous_response_id=second["id"])
    turns = [turn.strip().partition("\n")[2] for turn in seen[-1].split("<|im_end|>")[:-1]]
    assert turns == ["a", "one", "b", "one\none"]
    assert client.responses.retrieve(first.id) == first

    def is_found(id, client=client):
        try:
            return bool(client.responses.create(**TEXT, input="c", previous_response_id=id, store=False))
        except openai.NotFoundError:
            return False

    assert not is_found(first.id, client_of(client.base_url, key=OTHER_KEY))
    assert not is_found(client.responses.create(**TEXT, input="a", store=False).id)
    client.responses.delete(first.id)
    assert (is_found(first.id), is_found(second["id"])) == (False, True)
    monkeypatch.setattr(clients, "STORED_BYTES", 1000)
    assert is_found(client.responses.create(**TEXT, input="a").id)
    assert not is_found(second["id"])


def test_a_failure_ends_the_stream_with_an_error(client, says, monkeypatch):
    says("abc")
    monkeypatch.setattr("cera_wgpu.server.protocols.responses.ResponsesWriter.ended", failing)
    assert [event["type"] for event in streamed(client, input="hi")[-2:]] == ["error", "response.failed"]
    with pytest.raises(openai.APIError, match="gone"):
        list(client.responses.create(**TEXT, input="hi", stream=True))


def failing(writer):
    raise cw.DeviceError("the device is gone")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"background": True}, "background"),
        ({"conversation": "c"}, "conversation"),
        ({"input": []}, "one message or more"),
        ({"input": [{"type": "function_call_output"}]}, "lacks a field"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        ({"input": [{"role": "user", "content": 1}]}, "a content is"),
        ({"tools": [{"type": "function"}]}, "need a name"),
        ({"text": {"format": {"type": "json_schema"}}}, "needs a schema"),
        ({"text": {"format": {"type": "xml"}}}, "text.format.type"),
    ],
)
def test_a_bad_request_is_named(client, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        client.responses.create(**TEXT, input="hi", extra_body=fields)
