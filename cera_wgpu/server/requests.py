"""The bodies of requests. A field that is not listed here is refused, since it might change the answer."""

import asyncio
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from cera_wgpu.server.errors import Refusal

LARGEST_BODY = 8 << 20
BODY_SECONDS = 60
DEEPEST = 48
MOST_CHOICES = 16  # `n`
MOST_PROMPTS = 256  # times `n`
MOST_MESSAGES = 4096
MOST_ALTERNATIVES = 20
MOST_INPUTS = 2048
# These say who asks, or how a host is to bill, store or speed up the work.
IGNORED = {
    "user", "safety_identifier", "metadata", "store", "service_tier", "prediction", "cache_prompt",
    "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options",
}  # fmt: skip
# These are refused unless they have the value that changes nothing.
NEUTRAL = {"suffix": "", "best_of": 1, "modalities": ["text"], "verbosity": "medium"}

Stop = Annotated[str, Field(max_length=1024)]
Alternatives = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]
Length = Annotated[int, Field(ge=0)]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        return (
            {key: value for key, value in given.items() if value is not None}
            if type(given) is dict
            else given
        )


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: bool = False


class NamedSchema(Body):
    name: str = ""
    description: str | None = None
    strict: bool | None = None
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class GenerationRequest(Body):
    model: str = ""
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float] = {}
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=64)] | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    regex: str | None = None

    def options(self) -> dict[str, Any]:
        """Returns the options in the library's spelling."""
        same = ("top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "regex")
        return {name: getattr(self, name) for name in same} | {
            "stop": self.stop or None,
            "top_k": max(self.top_k, 0),
            "seed": None if self.seed is None else self.seed % (1 << 63),
            "logit_bias": {int(id): bias for id, bias in self.logit_bias.items()} or None,
            "schema": self._schema(),
        }

    def has_grammar(self) -> bool:
        return self.regex is not None or self.response_format.type != "text"

    def _schema(self) -> dict[str, Any] | None:
        kind, named = self.response_format.type, self.response_format.json_schema
        if (kind == "json_schema") != (named is not None):
            message = 'response_format has a json_schema if, and only if, its type is "json_schema"'
            raise Refusal(400, message, "response_format")
        return named.definition if named else {"type": "object"} if kind == "json_object" else None


class CompletionRequest(GenerationRequest):
    prompt: str | list[int] | list[str] | list[list[int]]
    max_tokens: Length = 16
    echo: bool = False
    logprobs: Alternatives | None = None

    def prompts(self) -> list[Any]:
        prompts = listed(self.prompt)
        if len(prompts) * self.n > MOST_PROMPTS:
            raise Refusal(400, f"the number of prompts times n can be {MOST_PROMPTS} at most", "prompt")
        return prompts


class ChatRequest(GenerationRequest):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=MOST_MESSAGES)]
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    def has_grammar(self) -> bool:
        return super().has_grammar() or self.tool_choice not in ("auto", "none")

    def variables(self) -> dict[str, Any]:
        """Templates have two names for how much a model is to reason."""
        if (effort := self.reasoning_effort) is None:
            return self.chat_template_kwargs
        named = {} if effort == "none" else {"reasoning_effort": effort}
        return {"enable_thinking": effort != "none", **named, **self.chat_template_kwargs}


class EmbeddingRequest(Body):
    model: str = ""
    input: (
        str | Annotated[list[str] | list[int] | list[list[int]], Field(min_length=1, max_length=MOST_INPUTS)]
    )
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool = False


def listed(given: Any) -> list[Any]:
    """A field holds a text, a list of ids, or a list of either."""
    return list(given) if isinstance(given, list) and given and not isinstance(given[0], int) else [given]


async def read_body(request: Request) -> bytes:
    too_large = Refusal(413, f"a request's body can have {LARGEST_BODY} bytes at most")
    if int(request.headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > LARGEST_BODY:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, f"the request's body did not arrive within {BODY_SECONDS} s") from None
    return bytes(body)


B = TypeVar("B", bound=Body)


def parsed(kind: type[B], data: bytes) -> B:
    """Returns a body's fields. A null counts as absent."""
    try:
        values = from_json(data, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise Refusal(400, f"the request's body is not JSON, or is nested too deeply: {error}") from None
    if not isinstance(values, dict):
        raise Refusal(400, "the request's body must be a JSON object")
    level: list[Any] = [values]
    for _ in range(DEEPEST):
        inner = (item for value in level for item in (value.values() if type(value) is dict else value))
        if not (level := [item for item in inner if type(item) in (dict, list)]):
            break
    else:
        raise Refusal(400, f"the request's body is nested more than {DEEPEST} deep")
    given = {key: value for key, value in values.items() if key not in IGNORED}
    try:
        return kind.model_validate({key: value for key, value in given.items() if NEUTRAL.get(key) != value})
    except ValidationError as error:
        errors = error.errors(include_input=False, include_url=False)
        # A field that takes several types has an error for each. The one that got furthest says most.
        first = max(
            (each for each in errors if each["loc"][0] == errors[0]["loc"][0]),
            key=lambda each: (not each["type"].endswith("_type"), len(each["loc"])),
        )
        # Within other fields, the rest of a location names types and not keys.
        nested = first["loc"][0] in ("stream_options", "response_format")
        name = ".".join(map(str, first["loc"][: None if nested else 1]))[:80]
        if first["type"] == "extra_forbidden":
            raise Refusal(400, f"{name} is not supported", name, "unsupported_parameter") from None
        raise Refusal(400, f"{name}: {first['msg']}", name) from None
