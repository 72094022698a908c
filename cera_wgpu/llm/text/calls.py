"""Reads the ways in which models write a tool call. A reader raises ValueError for what is no call."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn, TypeAlias

Schemas: TypeAlias = Mapping[str, Mapping[str, Any]]  # of each tool's arguments, by its name

GEMMA_QUOTE = '<|"|>'
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_PYTHON_WORD = re.compile(
    r"""(?P<string>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
    r"""|(?P<word>[^\s"'()\[\]{},=:][^"'()\[\]{},=]*)(?P<after>[(=]?)|\)""",
    re.DOTALL,
)


class ToolCall(NamedTuple):
    """A model's request to run one of the tools."""

    name: str
    arguments: dict[str, Any]


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _loads(text: str) -> Any:
    return json.loads(text, strict=False, parse_constant=_no_constant)


def _call(name: object, arguments: object) -> ToolCall:
    arguments = _loads(arguments) if isinstance(arguments, str) else arguments
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("a call has a name and an object of arguments")
    return ToolCall(name, arguments)


def read_json(text: str, schemas: Schemas) -> list[ToolCall]:
    """`{"name": "f", "arguments": {"a": 1}}`, or a list of such."""
    value = _loads(text)
    calls = value if isinstance(value, list) else [value]
    if not all(isinstance(call, dict) for call in calls):
        raise ValueError("a call is an object")
    return [_call(call.get("name"), call.get("arguments", call.get("parameters", {}))) for call in calls]


def read_bare_json(text: str, schemas: Schemas) -> list[ToolCall]:
    """JSON with nothing around it is a call only if it names one of the tools."""
    calls = read_json(text, schemas)
    if not all(call.name in schemas for call in calls) or not re.search('"(parameters|arguments)"', text):
        raise ValueError("this is an answer in JSON")
    return calls


def read_mistral(text: str, schemas: Schemas) -> list[ToolCall]:
    """`f[ARGS]{"a": 1}`, perhaps with `[CALL_ID]` and an id after the name."""
    name, _, arguments = text.partition("[ARGS]")
    return [_call(name.partition("[CALL_ID]")[0].strip(), arguments)]


def read_harmony(text: str, schemas: Schemas) -> list[ToolCall]:
    """A header with `to=functions.f`, then `<|message|>` and the arguments as JSON."""
    header, _, arguments = text.partition("<|message|>")
    named = re.search(r"to=(?:functions\.)?([^\s<]+)", header)
    return [_call(named and named[1], arguments)]


def read_xml(text: str, schemas: Schemas) -> list[ToolCall]:
    """`<function=f><parameter=a>1</parameter></function>`. Only the schema tells "1" from 1."""
    if not (found := re.fullmatch(r"\s*<function=([^>]+)>(.*)</function>\s*", text, re.DOTALL)):
        raise ValueError("there is no function")
    root, arguments = schemas.get(found[1], {}), {}
    *parts, rest = found[2].split("</parameter>")
    for part in parts:
        if not (parameter := re.fullmatch(r"\s*<parameter=([^>]+)>\n?(.*?)\n?", part, re.DOTALL)):
            raise ValueError("there is no parameter")
        key, value = parameter.groups()
        kinds = json_types(properties(root).get(key, {}), root)
        try:
            read = _loads(_PYTHON_CONSTANTS.get(value, value))
        except ValueError:
            read = value
        arguments[key] = value if "string" in kinds and not (read is None and "null" in kinds) else read
    if rest.strip():
        raise ValueError("a parameter is not closed")
    return [_call(found[1], arguments)]


def read_python(text: str, schemas: Schemas) -> list[ToolCall]:
    """`[f(a=1), g(b='x')]`, which becomes JSON word by word. A name need not be one that Python allows."""

    def as_json(found: re.Match[str]) -> str:
        if string := found["string"]:
            try:
                return json.dumps(_loads(string))
            except ValueError:
                return json.dumps(ast.literal_eval(string.replace("\n", "\\n")))
        if not (word := (found["word"] or "").rstrip()):
            return "}}"
        if found["after"] == "(":
            return f'{{"name": {json.dumps(word)}, "arguments": {{'
        return f"{json.dumps(word)}:" if found["after"] else _PYTHON_CONSTANTS.get(word, word)

    try:
        return read_json(_PYTHON_WORD.sub(as_json, text), schemas)
    except SyntaxError as error:
        raise ValueError(error) from None


def read_gemma(text: str, schemas: Schemas) -> list[ToolCall]:
    """`call:f{a:1,b:<|"|>x<|"|>}`: JSON with bare keys, and strings in which nothing is escaped."""
    if not (found := re.fullmatch(r"\s*call:([^{]+)(\{.*\})\s*", text, re.DOTALL)):
        raise ValueError("there is no call")
    pieces = found[2].split(GEMMA_QUOTE)
    pieces[1::2] = map(json.dumps, pieces[1::2])
    pieces[::2] = (re.sub(r'([{,]\s*)([^{}\[\],:"]+):', r'\1"\2":', piece) for piece in pieces[::2])
    pieces[::2] = (re.sub(r"(?<=[:,\[])None(?=[,\]}])", "null", piece) for piece in pieces[::2])
    return [_call(found[1].strip(), "".join(pieces))]


def write_json(calls: list[ToolCall]) -> str:
    return json.dumps([call._asdict() for call in calls], ensure_ascii=False)


def write_python(calls: list[ToolCall]) -> str:
    def value(item: object) -> str:
        return repr(item) if item is None or isinstance(item, bool) else json.dumps(item, ensure_ascii=False)

    listed = (f"{name}({', '.join(f'{k}={value(v)}' for k, v in given.items())})" for name, given in calls)
    return f"[{', '.join(listed)}]"


def properties(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    listed = schema.get("properties")
    return listed if isinstance(listed, Mapping) else {}


def resolved(schema: Any, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns what a `$ref` into the same document points to, or the schema itself."""
    if isinstance(schema, Mapping) and isinstance(reference := schema.get("$ref"), str):
        schema = root
        for key in reference.split("/")[1:]:
            schema = schema.get(key) if isinstance(schema, Mapping) else None
    return schema if isinstance(schema, Mapping) else {}


def listed_values(schema: Mapping[str, Any]) -> list[Any]:
    """Returns the values of a `const` or an `enum`, or none."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def json_types(schema: Any, root: Mapping[str, Any], depth: int = 4) -> set[str]:
    """Returns the types that a schema names, such as {"string", "null"}."""
    schema = resolved(schema, root)
    if isinstance(kinds := schema.get("type"), str | list):
        return {kinds} if isinstance(kinds, str) else set(map(str, kinds))
    if values := listed_values(schema):
        return {"string" if isinstance(v, str) else "null" if v is None else "number" for v in values}
    options = schema.get("anyOf") or schema.get("oneOf")
    options = options if depth and isinstance(options, list) else []
    return {kind for option in options for kind in json_types(option, root, depth - 1)}
