"""Reading a request's body. An unknown field is ignored, and one that would change the answer is refused."""

from collections.abc import Mapping
from itertools import islice
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, model_validator
from pydantic_core import from_json

from cera_wgpu.io.text import decoded
from cera_wgpu.server.clients import Client
from cera_wgpu.server.errors import Json, Refusal

DEEPEST = 48
MOST_BRACKETS = 1 << 18  # each can become a list or a dict, of some fifty times its size
MOST_MESSAGES = 4096
LOGGED_AT_ONCE = 64
# These say who asks, or how a host is to bill, store or speed up the work, so they are not even logged.
HARMLESS = {
    "user", "safety_identifier", "metadata", "store", "service_tier", "prediction", "cache_prompt",
    "cache_control", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options",
}  # fmt: skip

T = TypeVar("T")
# By default pydantic builds an error for each wrong item, which takes gigabytes for a long list.
List = Annotated[list[T], Field(fail_fast=True)]
Objects = Annotated[List[Json], Field(max_length=MOST_MESSAGES)]


class Body(BaseModel):
    """An object in a request. A null counts as absent."""

    model_config = ConfigDict(strict=True)
    # Fields that would change the answer and are not honoured, each with the values that change nothing.
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, given: object, info: ValidationInfo) -> object:
        if not isinstance(given, dict) or not isinstance(client := info.context, Client):
            return given
        for name, neutral in cls.unsupported.items():
            if given.get(name) not in (None, *neutral):
                raise Refusal(400, f"{name} is not supported", name, "unsupported_parameter")
        known = {field.alias or name for name, field in cls.model_fields.items()}
        unknown = (
            name for name in given if not (name in known or name in HARMLESS or name in cls.unsupported)
        )
        for name in islice(unknown, LOGGED_AT_ONCE):
            client.log_ignored("unknown field", name)
        return {name: given[name] for name in known if given.get(name) is not None}


B = TypeVar("B", bound=Body)


def parsed(kind: type[B], data: bytes, client: Client) -> B:
    """Returns a body's fields, or raises a Refusal that names the first wrong one."""
    try:
        return kind.model_validate(_json_object(data), context=client)
    except ValidationError as error:
        errors = error.errors(include_input=False, include_url=False)
    # A field that takes several types has an error for each. The one that got furthest says most.
    field = str(errors[0]["loc"][0])
    best = max(
        (each for each in errors if each["loc"][0] == field),
        key=lambda each: (not each["type"].endswith("_type"), len(each["loc"])),
    )
    # Except within a nested Body, the rest of a location names types and not keys.
    is_nested = isinstance(kind.model_fields[field].default, Body) if field in kind.model_fields else False
    name = ".".join(map(str, best["loc"]))[:80] if is_nested else field
    raise Refusal(400, f"{name}: {best['msg']}", name)


def model_name(data: bytes) -> str:
    if not isinstance(name := _json_object(data).get("model") or "", str):
        raise Refusal(400, "model: Input should be a valid string", "model")
    return name


def listed(given: Any) -> list[Any]:
    """Returns the prompts of a field that holds a text, a list of ids, or a list of either."""
    return list(given) if isinstance(given, list) and given and not isinstance(given[0], int) else [given]


def _json_object(data: bytes) -> Json:
    if data.count(b"[") + data.count(b"{") > MOST_BRACKETS:
        raise Refusal(413, f"a request's body can have {MOST_BRACKETS} opening brackets at most")
    text = decoded(data, "the request's body")
    try:
        values = from_json(text, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise Refusal(400, f"the request's body is not JSON, or is nested too deeply: {error}") from None
    if not isinstance(values, dict):
        raise Refusal(400, "the request's body must be a JSON object")
    level: list[Any] = [values]
    for _ in range(DEEPEST):
        inner = (item for value in level for item in (value.values() if type(value) is dict else value))
        if not (level := [item for item in inner if type(item) in (dict, list)]):
            return values
    raise Refusal(400, f"the request's body is nested more than {DEEPEST} deep")
