"""Tools from typed functions, and schemas from classes. pydantic is imported only when one is given."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any, get_origin

from cera_wgpu.errors import Error, FormatError
from cera_wgpu.llm.text.lark import enforceable
from cera_wgpu.llm.text.schemas import rewritten

# The formats that llguidance enforces. pydantic has more, such as "path".
_FORMATS = {"date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"}


def schema_as_dict(schema: object) -> object:
    """Returns the JSON Schema of a class, or of a type such as `list[Person]`. Anything else stays as it is.

    What cannot be enforced is left out, since the class checks that itself when it reads the reply.
    """
    if not (isinstance(schema, type) or get_origin(schema)):
        return schema
    return rewritten(enforceable(_json_schema(schema)), _closed)


def tools_as_dicts(tools: Any) -> Any:
    """Returns the tools, with OpenAI's shape in place of each function or class."""
    if not isinstance(tools, list | tuple):
        return tools
    return [_tool(tool) if callable(tool) and not isinstance(tool, Mapping) else tool for tool in tools]


def choice_as_dict(choice: object) -> object:
    """Returns a `tool_choice`, with OpenAI's shape in place of a function or class."""
    return {"type": "function", "function": {"name": _name(choice)}} if callable(choice) else choice


def _name(tool: Callable[..., Any]) -> str:
    name = getattr(tool.func if isinstance(tool, partial) else tool, "__name__", "")
    if not name.isidentifier():
        raise FormatError(f"a tool is a dict, or a function or class that has a name, got {tool!r:.80}")
    return name


def _tool(tool: Callable[..., Any]) -> dict[str, Any]:
    function = _unbound(tool) if isinstance(tool, partial) else tool
    name, schema = _name(tool), _json_schema(function)
    if isinstance(tool, type) and "$ref" in schema:  # a class that holds itself
        schema = schema["$defs"][schema["$ref"].rpartition("/")[2]] | {"$defs": schema["$defs"]}
    if "properties" not in schema:
        raise FormatError(f"a model passes arguments by name, and the tool {name!r} does not take them so")
    description = schema.pop("description", None)
    if not isinstance(tool, type):
        description = inspect.getdoc(function)
    described = {"description": description} if description else {}
    return {"type": "function", "function": {"name": name, **described, "parameters": schema}}


def _unbound(tool: "partial[Any]") -> Callable[..., None]:
    """Returns a function without the arguments that a partial binds, which can hold a password."""

    @wraps(tool.func)
    def rest() -> None: ...

    signature = inspect.signature(tool)
    free = [each for each in signature.parameters.values() if each.name not in tool.keywords]
    vars(rest)["__signature__"] = signature.replace(parameters=free)
    return rest


def _json_schema(typed: Any) -> dict[str, Any]:
    try:
        import pydantic
    except ImportError:
        raise Error("a function or class as a tool or schema needs pydantic: pip install pydantic") from None
    try:
        schema = pydantic.TypeAdapter(typed).json_schema()
    except (pydantic.PydanticUserError, NameError, ValueError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise FormatError(f"the types of {typed!r:.80} have no JSON Schema: {cause}") from error
    return dict(rewritten(schema, _untitled))


def _untitled(part: dict[str, Any]) -> dict[str, Any]:
    """A title only repeats a name, and costs tokens."""
    return {key: value for key, value in part.items() if key != "title"}


def _closed(part: dict[str, Any]) -> dict[str, Any]:
    """Keeps the model from adding fields that the class would throw away."""
    if "properties" in part:
        part.setdefault("additionalProperties", False)
    if "oneOf" in part:  # a discriminated union, whose members exclude each other anyway
        part["anyOf"] = part.pop("oneOf")
    if part.get("format") not in _FORMATS:
        part.pop("format", None)
    return {key: value for key, value in part.items() if key not in ("uniqueItems", "propertyNames")}
