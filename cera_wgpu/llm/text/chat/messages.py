"""Messages in OpenAI's shapes, checked and put as chat templates expect them."""

import json
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple, TypeAlias

from cera_wgpu.errors import FormatError
from cera_wgpu.llm.text.tokenizers.tokenizer import checked_text

Message: TypeAlias = dict[str, Any]
IMAGE = "\ud800"  # stands for an image in a content. It is no character, so no valid text has it.


class ImagePart(NamedTuple):
    given: object  # a URL, a path, bytes or a PIL image
    is_url: bool
    low: bool  # its detail


def checked_messages(messages: object, images: list[ImagePart] | None = None) -> list[Message]:
    """Returns copies in which each content is a string and each call's arguments are a dict.

    Each image becomes IMAGE, and is added to `images`.
    """
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise FormatError(f"messages must be a list of one message or more, got {messages!r:.80}")
    checked = [_message(message, [] if images is None else images) for message in messages]
    # Some templates need the ids that pair calls with results. Without them, results follow in order.
    numbers, waiting = count(1), list[object]()
    for message in checked:
        if "tool_calls" in message:
            waiting = [call.setdefault("id", f"call{next(numbers):05}") for call in message["tool_calls"]]
        elif message["role"] == "tool" and waiting:
            id = message.setdefault("tool_call_id", waiting[0])
            waiting.pop(waiting.index(id) if id in waiting else 0)
    return checked


def _message(given: object, images: list[ImagePart]) -> Message:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise FormatError(f"a message is a dict with a role and a content, got {given!r:.80}")
    if "content" not in given and not given.get("tool_calls"):
        raise FormatError(f"a message needs a content or tool_calls, got {given!r:.80}")
    # Templates ask whether a key is there, and clients send every key, with null for those that are not.
    message = {key: value for key, value in given.items() if value is not None}
    message["content"] = _text(message.get("content", ""), images)
    if IMAGE in message["content"] and message["role"] not in ("user", "tool"):
        raise FormatError(f"only a user's or a tool's message can have an image, not {message['role']!r:.80}")
    if "tool_call_id" in message:
        message["tool_call_id"] = str(message["tool_call_id"])
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise FormatError(f"tool_calls must be a list, got {calls!r:.80}")
        message["tool_calls"] = [_call(call) for call in calls]
    return message


def _text(content: object, images: list[ImagePart]) -> str:
    if isinstance(content, str):
        return checked_text(content)
    if not isinstance(content, list | tuple):
        raise FormatError(f"a content is a string, a list of parts or None, got {content!r:.80}")
    texts: list[str] = []
    for part in content:
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts += ["\n"] * (texts[-1:] not in ([], [IMAGE])) + [checked_text(text)]
            case {"type": "image" | "image_url"}:
                images.append(_image(part))
                texts.append(IMAGE)
            case {"type": str(kind)} if kind != "text":
                raise FormatError(
                    f"a content part of type {kind!r:.80} is not supported, only text and images"
                )
            case _:
                raise FormatError(f'a content part is {{"type": "text", "text": ...}}, got {part!r:.80}')
    return "".join(texts)


def _image(part: Mapping[str, Any]) -> ImagePart:
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)} as holder}:
            given, detail = url, holder.get("detail")
        case {"type": "image_url", "image_url": str(given)} | {"type": "image", "image": given}:
            detail = part.get("detail")
        case _:
            raise FormatError(
                f'an image is {{"type": "image_url", "image_url": {{"url": "data:..."}}}}, got {part!r:.80}'
            )
    if detail not in (None, "low", "high", "auto", "original"):
        raise FormatError(f"an image's detail is 'low', 'high' or 'auto', got {detail!r:.80}")
    return ImagePart(given, part["type"] == "image_url", detail == "low")


def _call(given: Any) -> dict[str, Any]:
    """Takes OpenAI's shape, a dict of a name and arguments, or one of a Reply's tool calls."""
    call = given._asdict() if hasattr(given, "_asdict") else given
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise FormatError(f"a tool call has a function with a name and arguments, got {given!r:.80}")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise FormatError(
            f"the arguments of the call of {function['name']!r:.80} are not JSON: {error}"
        ) from None
    if not isinstance(arguments, Mapping):
        raise FormatError(f"a tool call's arguments are a JSON object, got {arguments!r:.80}")
    id = {"id": str(call["id"])} if call.get("id") is not None else {}
    return {**id, "type": "function", "function": {"name": function["name"], "arguments": dict(arguments)}}
