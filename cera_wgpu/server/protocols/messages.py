"""Anthropic's `/v1/messages`."""

import secrets
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from cera_wgpu.llm import Update
from cera_wgpu.server.blocks import Block, BlockWriter
from cera_wgpu.server.bodies import Body, Objects
from cera_wgpu.server.clients import Client
from cera_wgpu.server.errors import Json, Refusal
from cera_wgpu.server.request import (
    CHAT_ONLY,
    GenerationBody,
    Job,
    Length,
    Request,
    Stops,
    function_tool,
    reasoning_variables,
    without_billing_line,
)

_ERROR_TYPES = {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def anthropic_error(error: Refusal) -> Json:
    kind = _ERROR_TYPES.get(error.status, error.type)
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: str


class OutputFormat(Body):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesBody(GenerationBody):
    messages: Annotated[Objects, Field(min_length=1)]
    system: str | Objects = ""
    max_tokens: Length | None = None
    stop_sequences: Stops = None
    tools: Objects = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # its name in the beta
    chat_template_kwargs: Json = {}

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {**GenerationBody.unsupported, **CHAT_ONLY}

    def request(self, client: Client) -> Request:
        system = {"role": "system", "content": self.system}
        messages = [turn for message in [system, *self.messages] for turn in _turns(message, client)]
        last = self.messages[-1]["role"] == "assistant" and messages.pop()
        # A last message of the assistant's is the start of its reply.
        continues = bool(last and last["content"] and "tool_calls" not in last)
        if last and (continues or "tool_calls" in last):
            messages.append(last)
        choice, form = self.tool_choice, self.output_config.format or self.output_format
        named = {"any": "required", "tool": {"type": "function", "function": {"name": choice.name}}}
        variables = reasoning_variables(self.output_config.effort, self.thinking.type != "disabled")
        options = self.options(
            stop=self.stop_sequences or None,
            schema=form and form.definition,
            tools=list(self._tools(client)) or None,
            tool_choice=named.get(choice.type, choice.type),
            variables=variables | self.chat_template_kwargs,
            continue_final_message=continues,
        )
        parallel = not choice.disable_parallel_tool_use
        return Request([messages], self.max_tokens, options, MessagesWriter, parallel_calls=parallel)

    def _tools(self, client: Client) -> Iterator[Json]:
        for tool in self.tools:
            if tool.get("type") in (None, "custom"):
                yield function_tool(*map(tool.get, ("name", "description", "input_schema", "strict")))
            else:
                client.log_ignored("tool of type", tool["type"])


def _turns(message: Json, client: Client) -> Iterator[Json]:
    """Yields a message in the library's shapes, in which each tool's result is a message of its own."""
    if (role := message.get("role")) not in ("system", "user", "assistant"):
        raise Refusal(400, f'the role of a message is "user" or "assistant", got {role!r:.80}', "messages")
    parts, thoughts, calls, has_results = [], [], [], False
    for block in _blocks(message.get("content")):
        match block:
            case {"type": "text", "text": str(text)} if role == "system":
                parts += [{"type": "text", "text": kept}] if (kept := without_billing_line(text)) else []
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "tool_use", "id": str(id), "name": name, "input": arguments}:
                calls.append({"id": id, "function": {"name": name, "arguments": arguments}})
            case {"type": "tool_result", "tool_use_id": str(id)}:
                result = [p for b in _blocks(block.get("content") or "") for p in _parts(b, client)]
                failure = [{"type": "text", "text": "Error:"}] if block.get("is_error") else []
                has_results = True
                yield {"role": "tool", "tool_call_id": id, "content": failure + result}
            case _:
                parts += _parts(block, client)
    if parts or thoughts or calls or not (has_results or role == "system"):
        more = {"reasoning_content": "\n".join(thoughts), "tool_calls": calls}
        yield {"role": role, "content": parts} | {key: value for key, value in more.items() if value}


def _blocks(content: object) -> list[Any]:
    if not isinstance(content, str | list):
        raise Refusal(400, f"a content is a string or a list of blocks, got {content!r:.80}", "messages")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _parts(block: object, client: Client) -> list[Json]:
    """Returns the content parts for a block that is neither reasoning nor about a call."""
    match block:
        case {"type": "text", "text": str(text)} | {
            "type": "document",
            "source": {"type": "text", "data": text},
        }:
            return [{"type": "text", "text": text}] if text else []
        case {"type": "tool_reference", "tool_name": str(name)}:
            return [{"type": "text", "text": name}]
        case {"type": "image", "source": {"type": "base64", "media_type": str(kind), "data": str(data)}}:
            return [{"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}}]
        case {"type": str(kind)} if kind == "redacted_thinking" or kind.endswith(
            ("_tool_use", "_tool_result")
        ):
            client.log_ignored("block of type", kind)  # only the vendor can have made it
            return []
        case {"type": str(kind)}:
            raise Refusal(
                400, f"this block of type {kind!r:.80} is not supported, or lacks a field", "messages"
            )
    raise Refusal(400, f"a block of content is an object with a type, got {block!r:.80}", "messages")


class MessagesWriter(BlockWriter):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._id = secrets.token_hex(12)

    def started(self) -> list[Json]:
        usage = self._usage() | {"output_tokens": 0}
        message: Json = self._message() | {"content": [], "stop_reason": None, "stop_sequence": None}
        return [{"type": "message_start", "message": message | {"usage": usage}}]

    def opened(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": self._block(block)}]

    def extended(self, block: Block, piece: str, update: Update) -> list[Json]:
        kind, key = _DELTAS[block.kind]
        return [{"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: piece}}]

    def closed(self, block: Block) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def ended(self) -> list[Json]:
        return [
            {"type": "message_delta", "delta": self._stop(), "usage": self._usage()},
            {"type": "message_stop"},
        ]

    def response(self) -> Json:
        content = [self._block(b) for b in self.blocks if b.kind != "call" or b.arguments is not None]
        return self._message() | {"content": content, **self._stop(), "usage": self._usage()}

    def error_events(self, error: Refusal) -> bytes:
        return self.encoded([anthropic_error(error)])

    def _message(self) -> Json:
        return {"id": f"msg_{self._id}", "type": "message", "role": "assistant", "model": self.job.name}

    def _block(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": ""}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        id = f"toolu_{self._id}{block.index}"
        return {"type": "tool_use", "id": id, "name": block.name, "input": block.arguments or {}}

    def _stop(self) -> Json:
        reason = _STOP_REASONS[self.generation.finish or "stop"]
        stop = self.generation.stop if reason == "end_turn" else None
        return {"stop_reason": reason if stop is None else "stop_sequence", "stop_sequence": stop}

    def _usage(self) -> Json:
        """Here the input tokens leave out those that the cache had."""
        prompt, cached, reply = self.job.usage()
        return {
            "input_tokens": prompt - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": reply,
        }
