"""OpenAI's `/v1/chat/completions`."""

import json
import secrets
from typing import Annotated, Any

from pydantic import Field

from cera_wgpu.llm import Update
from cera_wgpu.server.bodies import Body, Objects
from cera_wgpu.server.clients import Client
from cera_wgpu.server.errors import Json, Refusal
from cera_wgpu.server.protocols.openai import ChoicesBody, ChoicesWriter
from cera_wgpu.server.request import (
    Alternatives,
    Job,
    Length,
    Request,
    completed,
    first,
    reasoning_variables,
    without_billing_line,
)


class Reasoning(Body):
    effort: str | None = None
    enabled: bool | None = None


class ChatBody(ChoicesBody):
    messages: Annotated[Objects, Field(min_length=1)]
    max_completion_tokens: Length | None = None
    max_tokens: Length | None = None
    n_predict: Length | None = None  # llama.cpp's name for it
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Objects = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    functions: Objects = []  # what came before `tools`
    function_call: str | Json = "auto"
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    # Each family of clients has its own way to ask for reasoning.
    reasoning_effort: str | None = None
    reasoning: Reasoning = Reasoning()
    think: bool | str | None = None
    enable_thinking: bool | None = None
    thinking: Json = {}

    @property
    def has_functions(self) -> bool:
        return bool(self.functions) and not self.tools

    def request(self, client: Client) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        tools, choice = self._tools(client)
        options = self.options(
            stop=self.stop or None,
            schema=self.reply_schema(),
            logprobs=self.top_logprobs if self.logprobs else None,
            tools=tools or None,
            tool_choice=choice,
            variables=self._variables(),
            continue_final_message=self.continue_final_message,
        )
        return Request(
            [list(map(_message, self.messages))],
            first(self.max_completion_tokens, self.max_tokens, self.n_predict),
            options,
            lambda job: ChatWriter(job, self),
            n=self.n,
            parallel_calls=self.parallel_tool_calls and not self.has_functions,
        )

    def _tools(self, client: Client) -> tuple[list[Json], object]:
        if self.has_functions:
            choice = self.function_call
            tools = [{"type": "function", "function": function} for function in self.functions]
            return tools, choice if isinstance(choice, str) else {"type": "function", "function": choice}
        tools = []
        for tool in self.tools:
            if (kind := tool.get("type", "function")) in ("function", "custom"):
                tools.append({**tool, "type": kind})
            else:
                client.log_ignored("tool of type", kind)
        match self.tool_choice:
            case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(allowed)}}:
                names = set(map(_tool_name, allowed))
                return [tool for tool in tools if _tool_name(tool) in names], mode
        return tools, self.tool_choice

    def _variables(self) -> Json:
        effort = first(self.reasoning_effort, self.reasoning.effort)
        enabled = first(self.enable_thinking, self.reasoning.enabled)
        if isinstance(self.think, str):
            effort = first(effort, self.think)
        elif self.think is not None or self.thinking:
            enabled = first(enabled, self.think, self.thinking.get("type") != "disabled")
        variables = reasoning_variables(effort, enabled) | self.chat_template_kwargs
        if self.add_generation_prompt is False and not self.continue_final_message:
            variables["add_generation_prompt"] = False
        return variables


def _tool_name(tool: object) -> str | None:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return None


def _message(message: Json) -> Json:
    """Puts OpenAI's older and rarer shapes in those that the library takes."""
    role, content = message.get("role"), message.get("content")
    if role == "function":
        message["role"] = "tool"
    if call := message.pop("function_call", None):
        message["tool_calls"] = message.get("tool_calls") or [call]
    calls = message.get("tool_calls")
    for call in calls if isinstance(calls, list) else ():
        match call:
            case {"function": {"arguments": arguments} as function}:
                function["arguments"] = completed(arguments)
    if (refusal := message.pop("refusal", None)) and not content:
        message["content"] = refusal
    if isinstance(content, list):
        message["content"] = [part for given in content if (part := _part(given, role)) is not None]
    elif isinstance(content, str) and role == "system":
        message["content"] = without_billing_line(content)
    return message


def _part(part: Any, role: object) -> Any:
    match part:
        case {"type": "refusal", "refusal": text}:
            return {"type": "text", "text": text}
        case {"type": "text", "text": str(text)} if role == "system":
            return {"type": "text", "text": kept} if (kept := without_billing_line(text)) else None
    return part


class ChatWriter(ChoicesWriter):
    id_prefix, whole_kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, job: Job, body: ChatBody) -> None:
        super().__init__(job, body)
        self._scored, self._has_functions = body.logprobs, body.has_functions
        self._begun: set[int] = set()

    def choice(self, index: int, update: Update, streamed: bool) -> Json:
        message: Json = {} if index in self._begun else {"role": "assistant", "content": ""}
        self._begun.add(index)
        if update.text:
            message["content"] = update.text
        if update.reasoning:
            message["reasoning_content"] = update.reasoning
        if calls := _call_deltas(update) if streamed else _whole_calls(update):
            message |= (
                {"function_call": calls[0]["function"]} if self._has_functions else {"tool_calls": calls}
            )
            if not (streamed or update.text):
                message["content"] = None
        called_function = self._has_functions and update.finish == "tool_calls"
        return {
            "index": index,
            "delta" if streamed else "message": message,
            "logprobs": {"content": self.job.text_logprobs(update)} if self._scored else None,
            "finish_reason": "function_call" if called_function else update.finish,
        }


def _call(name: str, arguments: str) -> Json:
    id = secrets.token_hex(5)[:9]  # Mistral's templates take no other length
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _whole_calls(update: Update) -> list[Json]:
    return [_call(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in update.calls]


def _call_deltas(update: Update) -> list[Json]:
    """Returns one delta for each call that the update adds to."""
    deltas: dict[int, Json] = {}
    for index, name, arguments in update.call_pieces:
        start = {"function": {"arguments": ""}} if name is None else _call(name, "")
        deltas.setdefault(index, {"index": index, **start})["function"]["arguments"] += arguments
    return list(deltas.values())
