"""From messages to the ids of a prompt.

A template and the messages both add to one text, but only the template may add control tokens. So before it
runs, a guard character is put after each character of the messages with which a control token could start.
The tokens that are still whole in the result are the template's, and then the guards are taken out.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from cera_wgpu.errors import FormatError
from cera_wgpu.io.text import LFS_POINTER
from cera_wgpu.llm.text.chat import adapting
from cera_wgpu.llm.text.chat.messages import IMAGE, Message, checked_messages
from cera_wgpu.llm.text.chat.sandbox import TemplateFailure, render
from cera_wgpu.llm.text.output import ToolCall
from cera_wgpu.llm.text.tokenizers.tokenizer import Tokenizer, checked_text
from cera_wgpu.llm.text.tools import find_form
from cera_wgpu.llm.text.tools.definitions import checked_tools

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
    tokenizer: Tokenizer,
    messages: object,
    tools: object = None,
    variables: object = None,
    continue_final_message: object = False,
    instruction: str = "",
    image_mark: str = "",
) -> list[str | int]:
    """Returns the prompt for the assistant's turn, as texts and the ids of control tokens.

    `instruction` is added to the system message. `image_mark` is written for an image that the template
    would not write itself.
    """
    turns, offered = checked_messages(messages), checked_tools(tools)
    template = template_of(tokenizer, bool(offered))
    if (form := find_form(template)) and form.short_ids:
        adapting.shorten_ids(turns)
    if "tool_calls[0]" in template and not re.search(r"\bin \S*tool_calls", template):
        turns = adapting.one_call_each(turns)
    if instruction:
        turns = adapting.with_instruction(turns, instruction)
    given = _checked_variables(variables) | {"messages": turns, "tools": offered or None}
    guard = _unused_guard(template, given)
    starts, controls = _patterns(tokenizer, template)
    given = _guarded(given, lambda text: starts.sub(rf"\g<0>{guard}", text))
    if (
        form
        and offered
        and not re.search(r"\btools\b", template)
        and (listed := form.describe(given["tools"]))
    ):
        given["messages"] = adapting.with_instruction(given["messages"], listed)

    place = f"{guard}here{guard}"  # no message holds it, so it shows where the template puts a text
    if not isinstance(continue_final_message, bool | None):
        raise FormatError(f"continue_final_message is True or False, got {continue_final_message!r:.80}")
    if continue_final_message:
        last = given["messages"][-1]
        key, text = final_text(last)
        last[key] = f"{text}{place} "
        given["add_generation_prompt"] = False
    given = {"add_generation_prompt": True, "documents": None, **tokenizer.named_tokens, **given}
    text = _rendered(template, given, guard, image_mark)
    if continue_final_message:
        text, found, after = text.rpartition(place)
        if not found:
            raise FormatError("the last message cannot be continued: the chat template leaves it out")
        text = text if after.startswith(" ") else text.rstrip()  # the template trims messages
    elif form and given["add_generation_prompt"]:
        text = form.mend_prompt(text)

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


def final_text(message: Message) -> tuple[str, str]:
    """Returns the key and the text that a reply continues: the content, or reasoning with no content yet."""
    if message["role"] != "assistant" or "tool_calls" in message:
        raise FormatError("continue_final_message needs a last message from the assistant, with no calls")
    keys = (key for key in ("content", "reasoning_content", "reasoning") if message.get(key))
    key = next(keys, "content")
    return key, checked_text(message[key])


def _guarded(value: Any, guard: Callable[[str], str], depth: int = 0) -> Any:
    if depth > DEEPEST:
        raise FormatError(f"messages, tools and variables can be nested {DEEPEST} deep at most")
    if isinstance(value, str):
        return value if value in OWN_WORDS else guard(value)
    if isinstance(value, Mapping):
        return {_guarded(key, guard): _guarded(item, guard, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_guarded(item, guard, depth + 1) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    raise FormatError(f"messages, tools and variables hold JSON's types, not a {type(value).__name__}")


def _rendered(template: str, variables: dict[str, Any], guard: str, image_mark: str) -> str:
    """Renders the first layout of the system messages in which the template takes them and loses none."""

    def run(messages: list[Message]) -> str:
        spelled = [_for_template(dict(message), template, guard) for message in messages]
        given = variables | {"messages": [_in_parts(message, template, image_mark) for message in spelled]}
        try:
            text = render(template, given)
        except TemplateFailure:
            if not given["tools"]:
                raise
            text = render(template, given | {"tools": list(map(adapting.in_full, given["tools"]))})
        return checked_text(text).replace(json.dumps(guard)[1:-1], guard)

    def keeps_system(messages: list[Message], text: str) -> bool:
        system = [i for i, message in enumerate(messages) if adapting.is_system(message)]
        if not system or (system == [0] and messages[0]["content"].strip() in text):
            return True
        # The same words can be elsewhere, and a template can rewrite them, so labels show what it keeps.
        labels = {i: f"{guard}{i}{guard}" for i in system}
        labelled = run([{**m, "content": labels[i]} if i in labels else m for i, m in enumerate(messages)])
        return set(re.findall(f"{guard}[0-9]+{guard}", labelled)) >= set(labels.values())

    texts, failures = [], []
    for messages in adapting.system_layouts(variables["messages"]):
        try:
            texts.append(run(messages))
            if keeps_system(messages, texts[-1]):
                return texts[-1]
        except TemplateFailure as failure:
            failures.append(failure)
    if not texts:
        raise failures[0]
    return texts[0]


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


def _in_parts(message: Message, template: str, image_mark: str) -> Message:
    """Gives a content as a list of parts where the template needs that: for a user's images, or always."""
    content, takes = message["content"], _contents_taken(template)
    if "text" in takes and not (IMAGE in content and message["role"] == "user" and "images" in takes):
        return {**message, "content": content.replace(IMAGE, image_mark)}
    pieces = filter(None, re.split(f"({IMAGE})", content))
    parts = [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]
    return {**message, "content": parts or [{"type": "text", "text": ""}]}


@lru_cache(maxsize=4)
def _contents_taken(template: str) -> set[str]:
    """Finds whether a template writes parts that are "images", and whether it writes a plain "text"."""

    def shows(content: object) -> bool:
        try:
            return "Probe" in render(template, {"messages": [{"role": "user", "content": content}], **blanks})
        except TemplateFailure:
            return False

    blanks = {"bos_token": "", "eos_token": "", "add_generation_prompt": True}
    if not re.search("""['"]image['"]""", template):
        return {"text"}
    only_parts = not shows("Probe") and shows([{"type": "text", "text": "Probe"}])
    return {"images"} if only_parts else {"text", "images"}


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
    if "tool_calls" in message and "tool_calls" not in template:
        form = find_form(template)
        if not (written := form and form.write([ToolCall(**c["function"]) for c in message["tool_calls"]])):
            raise FormatError("a message has tool_calls, which this model's chat template would leave out")
        message["content"] += written
    return message
