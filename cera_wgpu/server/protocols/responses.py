"""OpenAI's `/v1/responses`."""

import secrets
import time
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import Field
from pydantic_core import from_json, to_json

from cera_wgpu.llm import Update
from cera_wgpu.server.blocks import Block, BlockWriter
from cera_wgpu.server.bodies import Body, List, Objects
from cera_wgpu.server.clients import Client
from cera_wgpu.server.errors import Json, Refusal, openai_error
from cera_wgpu.server.request import (
    CHAT_ONLY,
    Alternatives,
    GenerationBody,
    Job,
    Length,
    Request,
    completed,
    function_tool,
    reasoning_variables,
)

# A custom tool takes free text, so the model sees it as a function of one string.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class Stored(NamedTuple):
    """A response, and the input items that led to it, as JSON."""

    response: bytes
    input: bytes


def stored(id: str, client: Client, param: str | None = None) -> Stored:
    if not isinstance(found := client.store.get(id), Stored):
        message = (
            f"the response {id!r:.80} is not found: only recent ones are kept, for the key that made them"
        )
        raise Refusal(404, message, param, param and "previous_response_not_found")
    return found


class Format(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    definition: Json | None = Field(default=None, alias="schema")


class Text(Body):
    format: Format = Format(type="text")


class Reasoning(Body):
    effort: str | None = None


class ResponsesBody(GenerationBody):
    input: str | Objects = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: Json = {}
    max_output_tokens: Length | None = None
    tools: Objects = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    include: List[str] = []
    top_logprobs: Alternatives = 0
    chat_template_kwargs: Json = {}

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **GenerationBody.unsupported,
        **{"background": (False,), "conversation": (), "prompt": ()},
        **CHAT_ONLY,
        **dict.fromkeys(["max_tokens", "max_completion_tokens", "messages"], ()),
    }

    def request(self, client: Client) -> Request:
        items, tools = self._items(client), dict(_offered(self.tools, client))
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        form, choice = self.text.format, self.tool_choice
        if form.type == "json_schema" and form.definition is None:
            raise Refusal(400, 'a text.format of type "json_schema" needs a schema', "text.format.schema")
        match choice:
            case {"type": "allowed_tools", "mode": mode, "tools": list(allowed)}:
                names = {_name(tool) for tool in allowed if isinstance(tool, dict)}
                tools, choice = {name: tool for name, tool in tools.items() if name in names}, mode
            case {"type": "function" | "custom", **named}:
                choice = {"type": "function", "function": {"name": _name(named)}}
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        options = self.options(
            schema={"type": "object"} if form.type == "json_object" else form.definition,
            logprobs=self.top_logprobs if scored else None,
            tools=[_function(name, tool) for name, tool in tools.items()] or None,
            tool_choice=choice,
            variables=reasoning_variables(self.reasoning.effort) | self.chat_template_kwargs,
        )
        if not (messages := system + _messages(items, client)):
            raise Refusal(400, "input needs one message or more", "input")
        return Request(
            [messages],
            self.max_output_tokens,
            options,
            lambda job: ResponsesWriter(job, self, client, items, tools, bool(scored)),
            parallel_calls=self.parallel_tool_calls,
        )

    def _items(self, client: Client) -> list[Json]:
        """Returns the whole conversation, with what the store has in place of references to it."""
        items: list[Json] = []
        if self.previous_response_id is not None:
            previous = stored(self.previous_response_id, client, "previous_response_id")
            items = from_json(previous.input) + from_json(previous.response)["output"]
        referable: dict[str, dict[str, Json]] = {}
        for item in [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input:
            if item.get("type", "item_reference") == "item_reference" and "role" not in item:
                id = str(item.get("id"))
                response = f"resp_{id.partition('_')[2].partition('_')[0]}"
                if response not in referable:
                    output = from_json(stored(response, client).response)["output"]
                    referable[response] = {each["id"]: each for each in output}
                if not (item := referable[response].pop(id, {})):
                    raise Refusal(400, f"the item {id!r:.80} is not found, or is there twice", "input")
            items.append(item)
        return items


def _name(tool: Mapping[Any, Any]) -> str:
    """Returns the name by which the model knows a tool, or the tool of a call."""
    if not isinstance(name := tool.get("name"), str):
        raise Refusal(400, f"a tool and its calls need a name, got {tool!r:.80}", "tools")
    return f"{tool['namespace']}__{name}" if tool.get("namespace") else name


def _offered(tools: list[Any], client: Client, namespace: object = None) -> Iterator[tuple[str, Json]]:
    for tool in tools:
        match tool:
            case {"type": "function" | "custom"}:
                yield _name(tool := {**tool, "namespace": namespace}), tool
            case {"type": "namespace", "name": str(name), "tools": list(inner)} if len(name) <= 256:
                yield from _offered(inner, client, name)
            case {"type": str(kind)}:
                client.log_ignored("tool of type", kind)
            case _:
                raise Refusal(400, f"a tool is an object with a type, got {tool!r:.80}", "tools")


def _function(name: str, tool: Json) -> Json:
    description = tool.get("description")
    if tool["type"] == "function":
        return function_tool(name, description, tool.get("parameters"), tool.get("strict"))
    match tool.get("format"):
        case {"definition": str(grammar)}:
            description = f"{description or ''}\nThe input has this grammar:\n{grammar}".lstrip()
    return function_tool(name, description, _FREE_TEXT, True)


def _messages(items: list[Json], client: Client) -> list[Json]:
    """The assistant's reasoning, text and calls are items in a row, and make one message."""
    messages: list[Json] = []

    def assistant() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    for item in items:
        match item.get("type") or "message", item:
            case "message", {"role": "assistant", "content": content}:
                assistant()["content"] += _parts(content)
            case "message", {"role": role, "content": content}:
                messages.append({"role": role, "content": _parts(content)})
            case "reasoning", _:
                parts = _parts(item.get("content") or item.get("summary") or [])
                if thought := "\n".join(str(part.get("text", "")) for part in parts):
                    assistant()["reasoning_content"] = thought
            case "function_call" | "custom_tool_call" as kind, {"call_id": str(id)}:
                arguments = item.get("arguments") if kind == "function_call" else {"input": item.get("input")}
                call = {"id": id, "function": {"name": _name(item), "arguments": completed(arguments)}}
                assistant().setdefault("tool_calls", []).append(call)
            case "function_call_output" | "custom_tool_call_output", {"call_id": str(id), "output": output}:
                messages.append({"role": "tool", "tool_call_id": id, "content": _parts(output)})
            case kind, _ if kind == "message" or str(kind).startswith(("function_call", "custom_tool_call")):
                raise Refusal(400, f"an item of type {kind!r:.80} lacks a field: {item!r:.80}", "input")
            case kind, _:
                client.log_ignored("item of type", kind)
    return messages


def _parts(content: object) -> list[Json]:
    parts: list[Json] = []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case str(text) | {"text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                parts.append({"type": "text", "text": text})
            case {"type": "input_image", "image_url": str(url), **more}:
                parts.append({"type": "image_url", "image_url": {"url": url, "detail": more.get("detail")}})
            case {"type": str(kind)}:
                raise Refusal(400, f"this content part of type {kind!r:.80} is not supported", "input")
            case _:
                raise Refusal(400, f"a content is a string or a list of parts, got {part!r:.80}", "input")
    return parts


class ResponsesWriter(BlockWriter):
    def __init__(
        self, job: Job, body: ResponsesBody, client: Client, input: list[Json], tools: Json, scored: bool
    ) -> None:
        super().__init__(job)
        self._id, self._numbers, self._tools, self._scored = secrets.token_hex(16), count(), tools, scored
        self._store, self._input = client.store, to_json(input) if body.store else None
        self._streams = body.stream
        self._output: list[Json] = []  # the items that are done
        self._logprobs: list[Json] = []  # of the open one
        repeated = {"instructions", "previous_response_id", "store", "metadata", "max_output_tokens", "text"}
        repeated |= {"tools", "tool_choice", "parallel_tool_calls", "reasoning", "temperature", "top_p"}
        self._head: Json = body.model_dump(include=repeated, by_alias=True, exclude_none=True) | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": job.name,
            "error": None,
            "incomplete_details": None,
        }

    def encoded(self, events: list[Json]) -> bytes:
        return super().encoded([event | {"sequence_number": next(self._numbers)} for event in events])

    def started(self) -> list[Json]:
        response: Json = self._head | {"status": "in_progress", "output": [], "usage": None}
        return [{"type": f"response.{kind}", "response": response} for kind in ("created", "in_progress")]

    def opened(self, block: Block) -> list[Json]:
        self._logprobs, item = [], self._item(block, "in_progress")
        if block.kind == "call":
            return [self._event("output_item.added", block, item=item)]
        return [
            self._event("output_item.added", block, item=item | {"content": []}),
            self._event("content_part.added", block, part=item["content"][0]),
        ]

    def extended(self, block: Block, piece: str, update: Update) -> list[Json]:
        if block.kind == "reasoning":
            return [self._event("reasoning_text.delta", block, delta=piece)]
        if block.kind == "text":
            self._logprobs += (logprobs := self.job.text_logprobs(update) if self._scored else [])
            return [self._event("output_text.delta", block, delta=piece, logprobs=logprobs)]
        return (
            []
            if self._is_custom(block)
            else [self._event("function_call_arguments.delta", block, delta=piece)]
        )

    def closed(self, block: Block) -> list[Json]:
        is_cut = block.arguments is None if block.kind == "call" else self.generation.finish == "length"
        item = self._item(block, "incomplete" if is_cut else "completed")
        if self._streams or not (is_cut and block.kind == "call"):  # whose words come as text too
            self._output.append(item)
        if self._is_custom(block):
            events = [
                self._event("custom_tool_call_input.delta", block, delta=item["input"]),
                self._event("custom_tool_call_input.done", block, input=item["input"]),
            ]
        elif block.kind == "call":
            events = [
                self._event("function_call_arguments.done", block, name=item["name"], arguments=block.text)
            ]
        else:
            (part,) = item["content"]
            text = {key: part[key] for key in part.keys() & {"text", "logprobs"}}
            events = [
                self._event(f"{part['type']}.done", block, **text),
                self._event("content_part.done", block, part=part),
            ]
        return [*events, self._event("output_item.done", block, item=item)]

    def ended(self) -> list[Json]:
        response = self.response()
        return [{"type": f"response.{response['status']}", "response": response}]

    def response(self) -> Json:
        """Stores it too."""
        prompt, cached, reply = self.job.usage()
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": reply,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": prompt + reply,
        }
        response: Json = self._head | {"status": "completed", "output": self._output, "usage": usage}
        if self.generation.finish == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        if self._input is not None:
            kept = Stored(to_json(response), self._input)
            self._store.put(response["id"], kept, sum(map(len, kept)))
        return response

    def error_events(self, error: Refusal) -> bytes:
        cause = {"code": "server_error", "message": str(error)}
        failed = self._head | {"status": "failed", "output": self._output, "error": cause}
        # OpenAI's client raises for an event with the key "error", and other clients wait for the second.
        first = {"type": "error", **cause, "param": error.param, **openai_error(error)}
        return self.encoded([first, {"type": "response.failed", "response": failed}])

    def _is_custom(self, block: Block) -> bool:
        return block.kind == "call" and self._tools.get(block.name, {}).get("type") == "custom"

    def _item_id(self, block: Block) -> str:
        """It holds the response's id, so that a later `item_reference` can find the item."""
        return f"{_ID_PREFIXES[block.kind]}_{self._id}_{block.index}"

    def _event(self, kind: str, block: Block, **fields: Any) -> Json:
        event = {"type": f"response.{kind}", "output_index": block.index, **fields}
        if "item" not in fields:
            event |= {"item_id": self._item_id(block)} | (
                {} if block.kind == "call" else {"content_index": 0}
            )
        return event

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": self._item_id(block), "status": status}
        text = block.text
        if block.kind == "reasoning":
            return item | {
                "type": "reasoning",
                "summary": [],
                "content": [{"type": "reasoning_text", "text": text}],
            }
        if block.kind == "text":
            part = {"type": "output_text", "text": text, "annotations": [], "logprobs": [*self._logprobs]}
            return item | {"type": "message", "role": "assistant", "content": [part]}
        tool = self._tools.get(block.name, {"name": block.name})
        item |= {"call_id": f"call_{self._id[:20]}{block.index}", "name": tool["name"]}
        item |= {"namespace": tool["namespace"]} if tool.get("namespace") else {}
        if not self._is_custom(block):
            return item | {"type": "function_call", "arguments": text}
        return item | {"type": "custom_tool_call", "input": (block.arguments or {}).get("input", "")}
