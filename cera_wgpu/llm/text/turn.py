"""The assistant's turn: its prompt, the grammar that its reply keeps to, and the parser that reads it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cera_wgpu.errors import FormatError
from cera_wgpu.llm.text.chat import chat_parts, spelled, template_of
from cera_wgpu.llm.text.forms import HARMONY, CallForm, ThoughtForm, call_form, find_call_form, thought_form
from cera_wgpu.llm.text.lark import Lark
from cera_wgpu.llm.text.messages import checked_tools, chosen_tools, parameters
from cera_wgpu.llm.text.parser import HarmonyParser, Parser
from cera_wgpu.llm.text.streaming import Marks
from cera_wgpu.llm.text.tokenizers.tokenizer import Tokenizer, checked_text


@dataclass(frozen=True)
class Turn:
    """The forms that a reply can take. The default is plain text."""

    thought: ThoughtForm | None = None
    thinking: bool = False  # the prompt has opened the reasoning
    form: CallForm | None = None
    tools: Mapping[str, Mapping[str, Any]] | None = None  # the schemas of their arguments
    required: tuple[str, ...] = ()  # the tools of which one must be called
    parallel: bool = True  # a reply can have more than one call

    def markers(self) -> list[str]:
        calls = (
            (self.form.opening, self.form.closing, *self.form.inner, *self.form.aliases) if self.form else ()
        )
        return [*(self.thought or ()), *calls]

    def parser(self, marks: Marks) -> Parser:
        kind = HarmonyParser if self.form is HARMONY else Parser
        return kind(marks, self.thought, self.thinking, self.form, self.tools)

    def grammar(self, tokenizer: Tokenizer, schema: object = None, regex: object = None) -> str | None:
        """Returns the source of the reply's grammar, or None if it is free. Reasoning always is."""
        if schema is not None and regex is not None:
            raise FormatError("give a schema or a regex, not both")
        if not isinstance(schema, Mapping | None):
            raise FormatError(f"schema must be a JSON Schema as a dict, got {schema!r:.80}")
        if not isinstance(regex, str | None):
            raise FormatError(f"regex must be a string, got {regex!r:.80}")
        if schema is None and regex is None and not self.required:
            return None
        lark = Lark(tokenizer.control_ids)
        try:
            options = [self._calls(lark, self.required or tuple(self.tools))] if self.tools else []
            if not self.required:
                answer = lark.json(schema) if regex is None else lark.regex(regex)
                options.append(f"{self._header(lark, 'final')} {answer}")
        except RecursionError:
            raise FormatError("the schema is nested too deeply") from None
        return checked_text(lark.source(f"{self._reasoning(lark)} {lark.either(options)}"))

    def _header(self, lark: Lark, channel: str) -> str:
        if self.form is not HARMONY:
            return ""
        return f'{lark.marker("<|channel|>")} "{channel}" {lark.marker("<|message|>")}'

    def _reasoning(self, lark: Lark) -> str:
        if self.form is HARMONY:
            next_message = f'{lark.marker("<|start|>")} "assistant"'
            return f"({self._header(lark, 'analysis')} {lark.through('<|end|>')} {next_message})?"
        if self.thought is None:
            return ""
        rest = f'{lark.through(self.thought.closing)} ("\\n" | "\\n\\n")?'
        opening = f"{lark.marker(self.thought.opening)} {lark.text(self.thought.label)}"
        return rest if self.thinking else f"({opening} {rest})?"

    def _calls(self, lark: Lark, names: tuple[str, ...]) -> str:
        form, tools = self.form, self.tools
        assert form is not None and tools is not None
        body = lark.either(form.grammar(lark, name, tools[name]) for name in names)
        call = lark.rule(f"{lark.marker(form.opening)} {body} {lark.marker(form.closing)}")
        return (
            f"{call} ({lark.text(form.between)} {call})*"
            if form.between is not None and self.parallel
            else call
        )


def chat_turn(
    tokenizer: Tokenizer,
    messages: object,
    tools: object = None,
    tool_choice: object = "auto",
    variables: object = None,
) -> tuple[list[str | int], Turn]:
    """Returns a chat's prompt as `chat_parts` does, and the forms of the assistant's reply."""
    offered = checked_tools(tools)
    required = tuple(tool["function"]["name"] for tool in chosen_tools(offered, tool_choice))
    offered = [] if tool_choice == "none" else offered
    template = template_of(tokenizer, bool(offered))
    form = call_form(template) if offered else HARMONY if find_call_form(template) is HARMONY else None
    parts = chat_parts(tokenizer, messages, offered, variables)

    thought, thinking = thought_form(template), False
    if thought:
        ending = spelled(tokenizer, parts[-3:]).rstrip()
        thinking = ending.endswith(thought.opening + thought.label)
        thought = None if ending.endswith(thought.closing) else thought
    schemas = {tool["function"]["name"]: parameters(tool) for tool in offered}
    return parts, Turn(thought, thinking, form, schemas, required)
