"""Tools in OpenAI's shape, and the choice among them."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from cera_wgpu.errors import FormatError
from cera_wgpu.llm.text.schemas import Schema

Tool: TypeAlias = dict[str, Any]  # {"type": "function", "function": {"name": ..., "parameters": ...}}


def checked_tools(tools: object) -> list[Tool]:
    if tools is None:
        return []
    if not isinstance(tools, list | tuple):
        raise FormatError(f"tools must be a list, got {tools!r:.80}")
    names = set()
    for tool in tools:
        match tool:
            case {"type": "function", "function": {"name": str(name)} as function} if name:
                if not isinstance(function.get("parameters"), Mapping | None):
                    raise FormatError(
                        f"the parameters of the tool {name!r:.80} must be a JSON Schema, as a dict"
                    )
            case _:
                shape = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
                raise FormatError(f"each of the tools is {shape}, got {tool!r:.80}")
        if name in names:
            raise FormatError(f"two tools have the name {name!r:.80}")
        names.add(name)
    return list(tools)


def chosen_tools(tools: list[Tool], choice: object) -> list[Tool]:
    """Returns the tools of which one must be called, so none for "auto" and "none"."""
    match choice:
        case "auto" | "none" | None:
            return []
        case "required":
            chosen = tools
        case {"type": "function", "function": {"name": str(name)}}:
            chosen = [tool for tool in tools if tool["function"]["name"] == name]
        case _:
            named = '{"type": "function", "function": {"name": ...}}'
            raise FormatError(f'tool_choice is "auto", "none", "required" or {named}, got {choice!r:.80}')
    if not chosen:
        raise FormatError(f"tool_choice is {choice!r:.120}, but there is no such tool in tools")
    return chosen


def is_strict(tool: Tool) -> bool:
    return bool(tool["function"].get("strict") or tool.get("strict"))


def parameters(tool: Tool) -> Schema:
    """Returns the schema of a tool's arguments.

    A tool that states none takes none, and a strict one takes only those that it lists.
    """
    schema = {"type": "object", **(tool["function"].get("parameters") or {"additionalProperties": False})}
    if is_strict(tool) and "properties" in schema and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
        schema.setdefault("additionalProperties", False)
    return schema
