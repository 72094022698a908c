"""How each family of models marks its reasoning and its tool calls. Its chat template tells the family."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from cera_wgpu.errors import FormatError
from cera_wgpu.llm.text import calls, lark
from cera_wgpu.llm.text.calls import Schemas, ToolCall


class CallForm(NamedTuple):
    name: str
    sign: str  # a regular expression that the chat template matches
    opening: str  # empty if a call is a whole reply
    closing: str  # empty if a call runs to the next one, or to the end
    read: Callable[[str, Schemas], list[ToolCall]]
    grammar: Callable[[lark.Lark, str, lark.Schema], str]
    inner: tuple[str, ...] = ()  # control tokens inside a call
    aliases: tuple[str, ...] = ()  # openings that its models write though their template asks for another
    between: str | None = None  # two calls, if the form has more than one in a reply
    write: Callable[[list[ToolCall]], str] | None = None  # for templates that leave that to the caller


class ThoughtForm(NamedTuple):
    opening: str
    closing: str
    label: str = ""  # text that follows the opening


_HARMONY_TOKENS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
_TAGS, _MISTRAL = ("<tool_call>", "</tool_call>"), ("[TOOL_CALLS]", "")
_JSON_KEY = r'"arguments\\?":'

# gpt-oss writes messages, whose headers say what is reasoning, answer or call.
HARMONY = CallForm(
    "gpt-oss", r"<\|channel\|>", "", "", calls.read_harmony, lark.harmony_call, _HARMONY_TOKENS
)
# The first row whose sign and opening are in the template is the model's.
# fmt: off
CALL_FORMS = (
    HARMONY,
    CallForm("Gemma 4", "call:", "<|tool_call>", "<tool_call|>", calls.read_gemma, lark.gemma_call,
             inner=(calls.GEMMA_QUOTE,), between=""),
    CallForm("Qwen3.5", "<parameter=", *_TAGS, calls.read_xml, lark.xml_call, between="\n"),
    CallForm("JSON in tags", _JSON_KEY, *_TAGS, calls.read_json, lark.tagged_call, between="\n"),
    CallForm("Granite 3", r"<\|tool_call\|>", "<|tool_call|>", "", calls.read_json, lark.listed_call,
             aliases=("<tool_call>",), write=calls.write_json),
    CallForm("LFM2", "List of tools: ", "<|tool_call_start|>", "<|tool_call_end|>", calls.read_python,
             lark.python_call, write=calls.write_python),
    CallForm("Mistral", r"\[ARGS]", *_MISTRAL, calls.read_mistral, lark.mistral_call,
             inner=("[CALL_ID]", "[ARGS]"), between=""),
    CallForm("Mistral Nemo", "tojson", *_MISTRAL, calls.read_json, lark.listed_call),
    CallForm("Llama 3", '"parameters": dictionary', "", "", calls.read_bare_json, lark.llama_call),
)
# fmt: on
THOUGHT_FORMS = (
    ThoughtForm("<think>", "</think>"),
    ThoughtForm("[THINK]", "[/THINK]"),
    ThoughtForm("<|channel>", "<channel|>", "thought"),
)


@lru_cache(maxsize=8)
def find_call_form(template: str) -> CallForm | None:
    known = (form for form in CALL_FORMS if form.write or form.opening in template)
    return next((form for form in known if re.search(form.sign, template)), None)


def call_form(template: str) -> CallForm:
    """Returns the form of the model's tool calls, and refuses a model whose form is unknown."""
    if (form := find_call_form(template)) is None:
        raise FormatError(
            "tools cannot be used with this model: its chat template has no known form of tool call; "
            f"the known forms are {', '.join(form.name for form in CALL_FORMS)}"
        )
    return form


def thought_form(template: str) -> ThoughtForm | None:
    """Returns the markers of the model's reasoning, or None for a model that does not reason."""
    return next((form for form in THOUGHT_FORMS if form.closing in template), None)
