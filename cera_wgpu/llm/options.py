"""The options that every way to generate takes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeAlias, TypedDict

from cera_wgpu.errors import FormatError
from cera_wgpu.llm.generation.sampling import Sampling, whole_number
from cera_wgpu.llm.text.streaming import stop_strings
from cera_wgpu.llm.text.typed import choice_as_dict, schema_as_dict, tools_as_dicts

Tools: TypeAlias = Sequence[Mapping[str, Any] | Callable[..., Any]]


class Options(TypedDict, total=False):
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    cache_salt: str | None
    lora: str | Sequence[str | None] | None
    stop: str | Iterable[str] | None
    schema: Mapping[str, Any] | type[Any] | None
    regex: str | None
    tools: Tools | None
    tool_choice: str | Mapping[str, Any] | Callable[..., Any]
    variables: Mapping[str, Any] | None
    continue_final_message: bool


class UnknownOptionError(FormatError, TypeError):
    """A keyword argument names no option."""


@dataclass(frozen=True)
class Checked:
    """A call's options. Those that are typed `object` are checked with the prompt, which they depend on."""

    max_tokens: int | None
    sampling: Sampling
    stops: tuple[str, ...]
    cache_salt: str | None = None
    lora: object = None
    schema: object = None
    regex: object = None
    tools: object = None
    tool_choice: object = "auto"
    variables: object = None
    continue_final_message: object = False

    def refuse_chat_options(self) -> None:
        if self.tools or self.variables or self.tool_choice not in ("auto", "none", None):
            raise FormatError("tools, tool_choice and variables need a prompt that is a list of messages")
        if self.continue_final_message:
            raise FormatError("continue_final_message needs a prompt that is a list of messages")


def checked_options(max_tokens: int | None, temperature: float, **options: Any) -> Checked:
    if unknown := [name for name in options if name not in Options.__annotations__]:
        known = ", ".join(["max_tokens", "temperature", *Options.__annotations__])
        raise UnknownOptionError(f"unknown option {unknown[0]!r:.80}; the options are {known}")
    if not isinstance(salt := options.get("cache_salt"), str | None):
        raise FormatError(f"cache_salt must be a string or None, got a {type(salt).__name__}")
    sampling = {field.name: options.pop(field.name) for field in fields(Sampling) if field.name in options}
    return Checked(
        None if max_tokens is None else whole_number("max_tokens", max_tokens),
        Sampling(temperature, **sampling),
        stop_strings(options.pop("stop", None)),
        schema=schema_as_dict(options.pop("schema", None)),
        tools=tools_as_dicts(options.pop("tools", None)),
        tool_choice=choice_as_dict(options.pop("tool_choice", "auto")),
        **options,
    )
