"""What a form of tool call has to say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from cera_wgpu.llm.text.lark import Lark
from cera_wgpu.llm.text.output import Calls, Output, ToolCall
from cera_wgpu.llm.text.schemas import Schema
from cera_wgpu.llm.text.source import Parse, Source


class ToolForm(ABC):
    """How one family of models writes a call: `opening`, a body, and `closing`."""

    name: str
    opening = ""
    closing = ""  # empty if the body shows where it ends
    aliases: tuple[str, ...] = ()  # openings that models write though their template asks for another
    bare = ""  # how a body starts, if that makes a call even without an opening
    inner: tuple[str, ...] = ()  # markers inside a body
    markup = ""  # a regular expression for the rest of a body's markup, to take out of a malformed call
    between: str | None = None  # two calls, if each has its own opening
    listed = False  # or else a body is a list of calls in square brackets
    short_ids = False  # the ids of calls must be nine letters or digits

    @abstractmethod
    def recognizes(self, template: str) -> bool:
        """Says whether a model with this chat template writes this form."""

    @abstractmethod
    def parse(self, source: Source, calls: Calls) -> Parse[None]:
        """Reads a body into `calls`, or raises Malformed."""

    @abstractmethod
    def constrain(self, lark: Lark, name: str, schema: Schema) -> str:
        """Returns the grammar of a call of this tool with arguments that fit the schema."""

    def parse_bare(self, source: Source, calls: Calls) -> Parse[None]:
        """As `parse`, for a body that has no opening before it."""
        yield from self.parse(source, calls)

    def write(self, calls: list[ToolCall]) -> str | None:
        """Returns calls as the model writes them, if the family's templates leave that to the caller."""
        return None

    def describe(self, tools: Sequence[Mapping[str, Any]]) -> str:
        """Returns a paragraph for the system message, if the family's templates do not list the tools."""
        return ""

    def mend_prompt(self, prompt: str) -> str:
        """Corrects a known fault in what the family's templates write."""
        return prompt

    def markers(self) -> list[str]:
        return [marker for marker in (self.opening, self.closing, *self.aliases, *self.inner) if marker]

    def required_calls(self, lark: Lark, tools: Mapping[str, Schema], parallel: bool) -> str:
        """Returns the grammar of a reply that is nothing but calls."""
        call = lark.rule(f"{lark.marker(self.opening)} {self._rest(lark, tools, parallel)}")
        return (
            f"{call} ({lark.text(self.between)} {call})*" if parallel and self.between is not None else call
        )

    def text_then_call(self, lark: Lark, tools: Mapping[str, Schema]) -> list[str]:
        """Returns grammars of any text and then a call, one for each way in which a call can start."""
        rest = self._rest(lark, tools)
        return [f"{lark.through(opening)} {rest}" for opening in (self.opening, *self.aliases)]

    def _rest(self, lark: Lark, tools: Mapping[str, Schema], parallel: bool = True) -> str:
        body = lark.either(self.constrain(lark, name, schema) for name, schema in tools.items())
        if self.listed:
            body = f'"[" {lark.listed(body, ", ", 1, None if parallel else 1)} "]"'
        return f"{body} {lark.marker(self.closing)}"


class Framing(ToolForm):
    """A form whose reply is messages, with headers that tell reasoning, answer and calls apart."""

    thought: str  # the kinds of message, as `header` takes them
    answer: str
    spoken: tuple[str, ...]  # all that are not calls
    start: str  # the markers around a message
    stop: str

    @abstractmethod
    def parse_reply(self, source: Source, output: Output, inside: str = "") -> Parse[None]:
        """`inside` is the kind of a message that the prompt has begun."""

    @abstractmethod
    def header(self, lark: Lark, kind: str) -> str:
        """Returns the grammar of a message's header, after the role."""

    def rest_of_message(self, lark: Lark) -> str:
        """Returns the grammar of any text, up to the next message's header."""
        return f'{lark.through(self.stop)} {lark.marker(self.start)} "assistant"'
