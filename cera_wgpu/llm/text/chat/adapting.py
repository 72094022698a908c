"""Rearranges a conversation for chat templates that would drop part of it, or fail on it."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from cera_wgpu.llm.text.chat.messages import Message
from cera_wgpu.llm.text.schemas import properties, rewritten
from cera_wgpu.llm.text.tools.definitions import Tool
from cera_wgpu.llm.text.tools.values import dumps


def is_system(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def system_layouts(messages: list[Message]) -> Iterator[list[Message]]:
    """Yields each place for the system messages, and then the same for templates that demand strict turns."""
    yield from _system_places(messages)
    if len(joined := _alternating(messages)) < len(messages):
        yield from _system_places(joined)


def _alternating(messages: list[Message]) -> list[Message]:
    """Joins a user's message to a user's or a result just before it, and likewise an assistant's."""
    joined: list[Message] = []
    last = None  # the index of the latest message that is no system message
    for message in messages:
        follows = {"user": ("user", "tool"), "assistant": ("assistant",)}.get(message["role"], ())
        if last is not None and joined[last]["role"] in follows and "tool_calls" not in joined[last]:
            text = "\n\n".join(filter(None, (joined[last]["content"], message["content"])))
            joined[last] = {**joined[last], **message, "role": joined[last]["role"], "content": text}
        else:
            last = last if is_system(message) else len(joined)
            joined.append(message)
    return joined


def _system_places(messages: list[Message]) -> Iterator[list[Message]]:
    """Yields the conversation with its system messages in place, joined first, and in a user's turn."""
    yield messages
    system, others = [m for m in messages if is_system(m)], [m for m in messages if not is_system(m)]
    text = "\n\n".join(message["content"] for message in system)
    if any(map(is_system, messages[1:])):
        yield [{**system[0], "content": text}, *others]
    first = next((i for i, message in enumerate(others) if message["role"] == "user"), None)
    if system and first is not None:
        others[first] = {**others[first], "content": f"{text}\n\n{others[first]['content']}"}
        yield others


def with_instruction(messages: list[Message], instruction: str) -> list[Message]:
    """Adds a paragraph to the first system message."""
    first, *others = messages
    if not is_system(first):
        return [{"role": "system", "content": instruction}, *messages]
    return [{**first, "content": f"{first['content']}\n\n{instruction}"}, *others]


def shorten_ids(messages: list[Message]) -> None:
    """Gives calls and their results ids of nine letters or digits. The same id always gives the same."""
    for message in messages:
        for owner, key in [(message, "tool_call_id"), *((c, "id") for c in message.get("tool_calls", ()))]:
            if key in owner and not re.fullmatch("[a-zA-Z0-9]{9}", owner[key]):
                owner[key] = hashlib.sha256(ascii(owner[key]).encode()).hexdigest()[:9]


def one_call_each(messages: list[Message]) -> list[Message]:
    """Splits a message with several calls into one message for each, followed by its result."""
    split: list[Message] = []
    waiting: dict[str, list[Message]] = {}  # by their call's id, the messages that are not yet placed
    for message in messages:
        if message["role"] != "tool":
            split += [each for listed in waiting.values() for each in listed]
            waiting = {}
        elif listed := waiting.get(message.get("tool_call_id", "")):
            split.append(listed.pop(0))
        if len(calls := message.get("tool_calls", ())) < 2:
            split.append(message)
            continue
        for i, call in enumerate(calls):
            rest = {"role": message["role"], "content": ""} if i else message
            waiting.setdefault(call["id"], []).append({**rest, "tool_calls": [call]})
    return split + [each for listed in waiting.values() for each in listed]


def in_full(tool: Tool) -> Tool:
    """Returns a tool with the keys that OpenAI lets one omit, and that some templates cannot do without."""

    def change(schema: dict[str, Any]) -> dict[str, Any]:
        if "default" in schema and schema.keys() & {"enum", "oneOf"} and type(schema["default"]) is not str:
            schema["default"] = dumps(schema["default"])  # gpt-oss's template adds it to a string
        if isinstance(kinds := schema.get("type"), list) and "null" in kinds and len(kinds) > 1:
            kinds = [kind for kind in kinds if kind != "null"]  # on which Hermes's recurses without end
            schema |= {"type": kinds[0] if len(kinds) == 1 else kinds, "nullable": True}
        for name, inner in properties(schema).items():
            given = inner if isinstance(inner, Mapping) else {}
            schema["properties"][name] = {**given, "description": given.get("description") or ""}
        return schema

    function = tool["function"]
    schema = rewritten({"type": "object", "properties": {}, **(function.get("parameters") or {})}, change)
    description = function.get("description") or ""
    return {**tool, "function": {**function, "description": description, "parameters": schema}}
