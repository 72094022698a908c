"""The one inner request, to which every protocol translates, and the fields that they all take."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import Field
from pydantic_core import from_json, to_json

from cera_wgpu.llm import Generation, Model, Update
from cera_wgpu.server.bodies import Body, List
from cera_wgpu.server.clients import Client
from cera_wgpu.server.errors import Json, Refusal

MOST_ALTERNATIVES = 20
IMPOSSIBLE = -9999.0  # OpenAI's logprob for what JSON cannot write

Stop = Annotated[str, Field(max_length=1024)]
Stops = Stop | Annotated[List[Stop], Field(max_length=64)] | None
Alternatives = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]
Length = Annotated[int, Field(ge=-1)]  # -1 is llama.cpp's "no limit"
# Fields of chat completions that would change the answer, and that other protocols spell otherwise or lack.
CHAT_ONLY: Mapping[str, tuple[object, ...]] = {
    "response_format": ({"type": "text"},),
    "stop": ([],),
    "n": (1,),
}

_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


@dataclass(frozen=True)
class Request:
    """What to generate, in the library's terms."""

    prompts: list[Any]  # as `Model.complete` takes them
    max_tokens: int | None
    options: Json  # those of `Model.complete` that the client named
    writer: Callable[["Job"], "Writer"]
    n: int = 1  # replies to each prompt
    parallel_calls: bool = True
    scores_prompts: bool = False


class Usage(NamedTuple):
    prompt: int
    cached: int  # of the prompt's tokens
    reply: int


@dataclass(frozen=True)
class Job:
    """A request's replies, on the model that serves it."""

    name: str
    model: Model
    generations: list[Generation]
    n: int

    def usage(self) -> Usage:
        """A prompt counts once, however many replies it has."""
        sequences = [generation.sequence for generation in self.generations]
        prompts = sequences[:: self.n]
        reply = sum(len(sequence.tokens) for sequence in sequences)
        return Usage(sum(s.prompt_length for s in prompts), sum(s.reused for s in prompts), reply)

    def token_bytes(self, id: int) -> bytes:
        return self.model.tokenizer.piece(id) if self.model.tokenizer else b"token_id:%d" % id

    def token_text(self, id: int) -> str:
        return self.token_bytes(id).decode(errors="backslashreplace")

    def text_logprobs(self, update: Update) -> list[Json]:
        """Returns the tokens of an update's text, with their alternatives, in OpenAI's shape."""

        def entry(id: int, logprob: float | None) -> Json:
            return {
                "token": self.token_text(id),
                "logprob": finite(logprob),
                "bytes": [*self.token_bytes(id)],
            }

        return [
            entry(id, logprob) | {"top_logprobs": [entry(*pair) for pair in (alternatives or {}).items()]}
            for id, logprob, alternatives in update.text_tokens
        ]


class Writer(ABC):
    """Writes a job's replies in a protocol's shapes: as the events of a stream, or else whole."""

    @abstractmethod
    def events(self, index: int, update: Update) -> bytes:
        """Returns the events for an update of the reply with this index."""

    @abstractmethod
    def last_events(self) -> bytes:
        """Returns the events that end a stream, once all replies have ended."""

    @abstractmethod
    def error_events(self, error: Refusal) -> bytes:
        """Returns the events that end a stream that has failed."""

    @abstractmethod
    def whole(self) -> Json:
        """Returns the response for replies that have ended, and of which nothing has been read."""


class GenerationBody(Body):
    """The fields of every protocol that generates. A setting that is absent takes the model's own."""

    model: str = ""
    stream: bool = False
    cache_salt: Annotated[str, Field(max_length=1024)] | None = None
    temperature: float | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None  # llama.cpp's name for it
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Json = {}
    ignore_eos: bool = False
    seed: int | None = None
    regex: str | None = None

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **dict.fromkeys(["grammar", "guided_grammar", "guided_json", "guided_regex", "guided_choice"], ("",)),
        **dict.fromkeys(
            ["structured_outputs", "json_schema", "format", "options", "chat_template"], ({}, "")
        ),
        **dict.fromkeys(["stop_token_ids", "allowed_token_ids", "bad_words", "documents", "lora"], ([],)),
        **dict.fromkeys(["min_tokens", "mirostat", "dry_multiplier", "xtc_probability", "top_a"], (0,)),
        **dict.fromkeys(["use_beam_search", "include_stop_str_in_output", "dynatemp_range"], (False,)),
        **dict.fromkeys(["typical_p", "length_penalty", "best_of", "skip_special_tokens"], (1,)),
        **dict.fromkeys(["truncate_prompt_tokens", "prompt_logprobs", "audio"], ()),
        "modalities": (["text"],),
        "suffix": ("",),
    }

    @abstractmethod
    def request(self, client: Client) -> Request:
        """Translates the body."""

    def options(self, **more: Any) -> Json:
        """Returns the sampling settings, and `more`, without those that are None."""
        same = "temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "regex"
        if not all(id.isdecimal() and len(id) < 10 for id in self.logit_bias):
            raise Refusal(400, "the keys of logit_bias are token ids", "logit_bias")
        options = {name: getattr(self, name) for name in same} | {
            "repetition_penalty": first(self.repetition_penalty, self.repeat_penalty),
            "top_k": self.top_k and max(self.top_k, 0),
            "seed": self.seed and self.seed % (1 << 63),
            "logit_bias": {int(id): bias for id, bias in self.logit_bias.items()} or None,
        }
        return {name: value for name, value in (options | more).items() if value is not None}


def first(*values: Any) -> Any:
    """Returns the first value that is not None, of fields that are names for the same thing."""
    return next((value for value in values if value is not None), None)


def reasoning_variables(effort: str | None, enabled: bool | None = None) -> Json:
    """Returns the two variables by which chat templates are told how much a model is to reason."""
    variables: Json = {} if effort in (None, "none") else {"reasoning_effort": effort}
    if (enabled := first(enabled, effort and effort != "none")) is not None:
        variables["enable_thinking"] = bool(enabled)
    return variables


def without_billing_line(system: str) -> str:
    """One client starts its system prompt with a line that changes, which would defeat the cache."""
    return _BILLING_LINE.sub("", system)


def function_tool(name: object, description: object, parameters: object, strict: object = None) -> Json:
    """Returns a tool in the library's shape, which is that of OpenAI's chat."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: v for key, v in function.items() if v is not None}}


def completed(arguments: object) -> object:
    """A client sends back a streamed call that was cut short, which must not end its conversation."""
    if isinstance(arguments, str) and arguments.startswith("{"):
        try:
            from_json(arguments)
        except ValueError as error:
            if str(error).startswith("EOF"):
                return from_json(arguments, allow_partial="trailing-strings")
    return arguments


def finite(logprob: float | None) -> float:
    return max(logprob or 0.0, IMPOSSIBLE)


def event(data: Json, named: bool = False) -> bytes:
    """Returns a server-sent event. If it is `named`, its name is the data's type."""
    name = b"event: %s\n" % data["type"].encode() if named else b""
    return b"%sdata: %s\n\n" % (name, to_json(data))
