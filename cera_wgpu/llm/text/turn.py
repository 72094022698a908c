"""The assistant's turn: its prompt, what its reply can hold, and the grammar that the reply keeps to."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from cera_wgpu.errors import FormatError
from cera_wgpu.llm.text.chat.messages import checked_messages
from cera_wgpu.llm.text.chat.prompt import chat_parts, final_text, spelled, template_of
from cera_wgpu.llm.text.lark import ANY_TEXT, Lark, enforceable
from cera_wgpu.llm.text.reasoning import ReasoningForm, reasoning_form
from cera_wgpu.llm.text.schemas import Schema, answer_schema
from cera_wgpu.llm.text.tokenizers.tokenizer import Tokenizer, checked_text
from cera_wgpu.llm.text.tools import find_form, needed_form
from cera_wgpu.llm.text.tools.definitions import checked_tools, chosen_tools, is_strict, parameters
from cera_wgpu.llm.text.tools.form import Framing, ToolForm


@dataclass(frozen=True)
class Turn:
    """What a reply can hold. The default is plain text."""

    reasoning: ReasoningForm | None = None
    thinking: bool = False  # the prompt has opened the reasoning
    may_think: bool = True  # the prompt has not closed it
    shows_reasoning: bool = False  # it is given as text, with its markers
    continues: bool = False  # the reply goes on with the last message
    written: str = ""  # what that message has so far, of its answer or its open reasoning
    form: ToolForm | None = None
    tools: Mapping[str, Schema] = field(default_factory=dict)  # the schemas of their arguments
    required: tuple[str, ...] = ()  # the tools of which one must be called
    strict: tuple[str, ...] = ()  # the tools whose calls must fit their schemas
    parallel: bool = True  # a reply can have more than one call

    def markers(self) -> list[str]:
        thought = [self.reasoning.opening, self.reasoning.closing] if self.reasoning else []
        return [*thought, *(self.form.markers() if self.form else ())]

    def grammar(self, tokenizer: Tokenizer, schema: object = None, regex: object = None) -> str | None:
        """Returns the source of the reply's grammar, or None if it is free. Reasoning always is."""
        if schema is not None and regex is not None:
            raise FormatError("give a schema or a regex, not both")
        if not isinstance(regex, str | None):
            raise FormatError(f"regex must be a string, got {regex!r:.80}")
        lark = Lark(tokenizer.control_ids)
        try:
            if self.required:
                start = f"{self._reasoning(lark)} {self._calls(lark, self.required)}"
            elif regex is not None:
                start = self._answer_or_calls(lark, lark.regex(regex))
            elif schema is not None:
                start = self._answer_or_calls(lark, lark.answer(answer_schema(schema)))
            elif self.strict:
                start = self._text_and_calls(lark)
            else:
                return None
        except RecursionError:
            raise FormatError("the schema is nested too deeply") from None
        return checked_text(lark.source(start))

    def _reasoning(self, lark: Lark) -> str:
        if isinstance(self.form, Framing):
            rest = self.form.rest_of_message(lark)
            return rest if self.continues else f"({self.form.header(lark, self.form.thought)} {rest})?"
        if self.reasoning is None or not self.may_think:
            return ""
        rest = f'{lark.through(self.reasoning.closing)} ("\\n" | "\\n\\n")?'
        opening = f"{lark.marker(self.reasoning.opening)} {lark.text(self.reasoning.label)}"
        return rest if self.thinking else f"({opening} {rest})?"

    def _calls(self, lark: Lark, names: tuple[str, ...]) -> str:
        assert self.form is not None
        schemas = {name: enforceable(self.tools[name]) for name in names}
        return self.form.required_calls(lark, schemas, self.parallel)

    def _answer_or_calls(self, lark: Lark, answer: str) -> str:
        if self.continues and not self.thinking:
            return answer
        header = self.form.header(lark, self.form.answer) if isinstance(self.form, Framing) else ""
        calls = [self._calls(lark, tuple(self.tools))] if self.tools else []
        return f"{self._reasoning(lark)} {lark.either([*calls, f'{header} {answer}'])}"

    def _text_and_calls(self, lark: Lark) -> str:
        """Leaves the model free until it starts a call. A tool that is not strict takes any arguments."""
        assert self.form is not None
        schemas = {
            name: enforceable(schema) if name in self.strict else {"type": "object"}
            for name, schema in self.tools.items()
        }
        if isinstance(form := self.form, Framing):
            rest = form.rest_of_message(lark)
            spoken = lark.either(form.header(lark, each) for each in form.spoken)
            last = f"({form.required_calls(lark, schemas, self.parallel)} | {spoken} {ANY_TEXT})"
            messages = f"({spoken} {rest})* {last}"
            return f"{ANY_TEXT} | {rest} {messages}" if self.continues else messages
        thought = (self.reasoning.opening, self.reasoning.closing) if self.reasoning else ()
        allowed = [lark.through(marker) for marker in (*thought, "<|python_tag|>") if lark.is_control(marker)]
        return f"{lark.either([*self.form.text_then_call(lark, schemas), *allowed])}* {ANY_TEXT}"


def _instruction(schema: object) -> str:
    """A model that is not told to answer in JSON would rather repeat its call than write that."""
    shown = json.dumps(answer_schema(schema), ensure_ascii=False, default=str)
    return f"When you need no more tools, give your final answer as JSON that fits this schema: {shown}"


def chat_turn(
    tokenizer: Tokenizer,
    messages: object,
    tools: object = None,
    tool_choice: object = "auto",
    variables: object = None,
    continue_final_message: object = False,
    schema: object = None,
    image_mark: str = "",
) -> tuple[list[str | int], Turn]:
    """Returns a chat's prompt as `chat_parts` does, and what the assistant's reply can hold."""
    offered = checked_tools(tools)
    required = tuple(tool["function"]["name"] for tool in chosen_tools(offered, tool_choice))
    offered = [] if tool_choice == "none" else offered
    template = template_of(tokenizer, bool(offered))
    form = needed_form(template) if offered else find_form(template)
    instruction = _instruction(schema) if offered and not required and schema is not None else ""
    parts = chat_parts(
        tokenizer, messages, offered, variables, continue_final_message, instruction, image_mark
    )

    reasoning, thinking, may_think, written = reasoning_form(template), False, True, ""
    if continue_final_message:
        key, written = final_text(checked_messages(messages)[-1])
        thinking = key != "content"
    if reasoning and written:
        thinking |= written.rfind(reasoning.opening) > written.rfind(reasoning.closing)
        may_think = thinking
    elif reasoning:
        ending = spelled(tokenizer, parts[-3:]).rstrip()
        thinking = ending.endswith(reasoning.opening + reasoning.label)
        may_think = not ending.endswith(reasoning.closing)
    return parts, Turn(
        reasoning=reasoning,
        thinking=thinking,
        may_think=may_think,
        continues=bool(continue_final_message),
        written=written,
        form=form if offered or isinstance(form, Framing) else None,
        tools={tool["function"]["name"]: parameters(tool) for tool in offered},
        required=required,
        strict=tuple(tool["function"]["name"] for tool in offered if is_strict(tool)),
    )
