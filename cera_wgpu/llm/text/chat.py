"""From messages to the ids of a prompt.

A template and the messages both add to one text, but only the template may add control tokens. So before it
runs, a guard character is put after each character of the messages with which a control token could start.
The tokens that are still whole in the result are the template's, and then the guards are taken out.
"""

import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from cera_wgpu.errors import FormatError
from cera_wgpu.io.text import LFS_POINTER
from cera_wgpu.llm.text.calls import ToolCall
from cera_wgpu.llm.text.forms import find_call_form
from cera_wgpu.llm.text.messages import Message, Tool, checked_messages, checked_tools
from cera_wgpu.llm.text.sandbox import render
from cera_wgpu.llm.text.tokenizers.tokenizer import Tokenizer, checked_text

ROLES = {"system", "developer", "user", "assistant", "tool"}
OWN_WORDS = ROLES | {"messages", "tools", "role", "content", "tool_calls", "function", "name", "arguments"}
GUARDS = range(0x20000, 0x2A6D7)  # rare ideographs: no case, no white space, and `repr` leaves them alone
DEEPEST = 64
_TAG = re.compile(r"""[<\[][^\s<>\[\]'"\\]{1,40}[>\]]""")


def template_of(tokenizer: Tokenizer, has_tools: bool) -> str:
    if not (template := (has_tools and tokenizer.tool_template) or tokenizer.chat_template):
        raise FormatError("this model has no chat template; use generate or stream")
    if template.startswith(LFS_POINTER.decode()):  # converters copy whatever the template's file holds
        raise FormatError(
            "this model's chat template is a Git LFS pointer; run `git lfs pull` and convert it again"
        )
    return template


def chat_parts(
    tokenizer: Tokenizer, messages: object, tools: object = None, variables: object = None
) -> list[str | int]:
    """Returns the prompt for the assistant's next turn, as texts and the ids of control tokens."""
    turns, offered = checked_messages(messages), checked_tools(tools)
    template = template_of(tokenizer, bool(offered))
    # The templates of gpt-oss and Hermes fail without the keys that OpenAI lets one omit.
    if "+ tool.description" in template:
        offered = list(map(_in_full, offered))
    given = _checked_variables(variables) | {"messages": turns, "tools": offered or None}
    guard = _unused_guard(template, given)
    starts, controls = _patterns(tokenizer, template)

    def guarded(value: Any, depth: int = 0) -> Any:
        if depth > DEEPEST:
            raise FormatError(f"messages, tools and variables can be nested {DEEPEST} deep at most")
        if isinstance(value, str):
            return value if value in OWN_WORDS else starts.sub(rf"\g<0>{guard}", value)
        if isinstance(value, Mapping):
            return {guarded(key): guarded(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [guarded(item, depth + 1) for item in value]
        if value is None or isinstance(value, int | float):
            return value
        raise FormatError(f"messages, tools and variables hold JSON's types, not a {type(value).__name__}")

    given = guarded(given)
    given["messages"] = [_for_template(message, template, guard) for message in given["messages"]]
    defaults = {"add_generation_prompt": True, "documents": None, **tokenizer.named_tokens}
    text = checked_text(render(template, defaults | given)).replace(json.dumps(guard)[1:-1], guard)

    parts: list[str | int] = [""]
    pieces = controls.split(text)
    for i, piece in enumerate(pieces):
        # Only a control token of one character can have its guard after it.
        if i % 2 and not pieces[i + 1].startswith(guard):
            parts += [tokenizer.control_ids[piece], ""]
        else:
            parts[-1] = f"{parts[-1]}{piece.replace(guard, '')}"
    return [part for part in parts if part != ""]


def spelled(tokenizer: Tokenizer, parts: Sequence[str | int]) -> str:
    return "".join(part if isinstance(part, str) else tokenizer.tokens[part] for part in parts)


def _in_full(tool: Tool) -> Tool:
    function = tool["function"]
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return {**tool, "function": {**function, **{k: function.get(k) or v for k, v in defaults.items()}}}


def _checked_variables(variables: object) -> dict[str, Any]:
    if variables is None:
        return {}
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise FormatError(f"variables must be a dict with names as its keys, got {variables!r:.80}")
    if taken := variables.keys() & {"messages", "tools"}:
        raise FormatError(f"variables cannot set {min(taken)}, which is an argument of its own")
    return dict(variables)


def _unused_guard(template: str, given: object) -> str:
    try:
        text = f"{template}{given}"
    except RecursionError:
        raise FormatError(f"messages, tools and variables can be nested {DEEPEST} deep at most") from None
    escapes = re.findall(r"u(d8[0-9a-f]{2})\\+u(d[0-9a-f]{3})", text)  # as JSON can write a guard
    used = set(text) | {json.loads(f'"\\u{high}\\u{low}"') for high, low in escapes}
    if (guard := next((chr(code) for code in GUARDS if chr(code) not in used), None)) is None:
        raise FormatError("the messages hold every ideograph of Unicode's CJK Extension B")
    return guard


@lru_cache(maxsize=4)
def _patterns(tokenizer: Tokenizer, template: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Returns patterns for the characters that get a guard, and for the control tokens."""
    tokens = sorted(tokenizer.control_ids, key=len, reverse=True)

    def either(texts: Sequence[str] | set[str]) -> str:
        return "|".join(map(re.escape, texts)) or "(?!)"

    # Every bracket is guarded, since a template can join pieces of a text. Tags that it looks for are not.
    brackets = {token[0] for token in tokens if token[0] in "<["}
    tags = {tag for tag in _TAG.findall(template) if not any(t.startswith(tag) or t in tag for t in tokens)}
    others = [token for token in tokens if token[0] not in brackets]
    starts = f"(?!{either(tags)})(?:{either(brackets)})|(?={either(others)})(?s:.)"
    return re.compile(starts), re.compile(f"({either(tokens)})")


def _for_template(message: Message, template: str, guard: str) -> Message:
    """Gives a message the spelling that this template reads."""
    role = message["role"]
    if role == "developer" and role not in template:
        message["role"] = "system"
    elif role not in ROLES and f"'{role}'" not in template and f'"{role}"' not in template:
        message["role"] = guard.join(role) + guard  # templates make tokens of roles, as in '<|' + role + '|>'
    if thought := message.get("reasoning_content") or message.get("reasoning"):
        message.setdefault("reasoning_content", thought)
        if ".thinking" in template and not (message["content"] and "tool_calls" in message):
            message.setdefault("thinking", thought)
    form = find_call_form(template)
    if "tool_calls" in message and "tool_calls" not in template:
        if form is None or form.write is None:
            raise FormatError("a message has tool_calls, which this model's chat template would leave out")
        written = form.write([ToolCall(**call["function"]) for call in message["tool_calls"]])
        message["content"] += form.opening + written + form.closing
    return message
