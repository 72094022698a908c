"""Reads JSON Schemas: what a value may be, once references and combinations are followed."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias
from urllib.parse import unquote

from cera_wgpu.errors import FormatError

Schema: TypeAlias = Mapping[str, Any]

TYPES = ("string", "number", "boolean", "null", "array", "object")
MOST_ALTERNATIVES = 1024
# Keywords whose value is a schema or a list of them, and those whose value is a dict of schemas.
_NESTING = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_NAMING = {"properties", "patternProperties", "$defs", "definitions"}
_CONSTRAINING = (_NESTING | _NAMING) - {"$defs", "definitions"} | {
    "type", "enum", "const", "$ref", "required", "pattern", "format", "minLength", "maxLength", "minimum",
    "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minItems", "maxItems", "minProperties",
    "maxProperties",
}  # fmt: skip


def answer_schema(given: object) -> Schema:
    """Returns the schema that the `schema` option means. It may be wrapped as OpenAI's `response_format`."""
    match given:
        case {"json_schema": Mapping() as inner}:
            return answer_schema(inner)
        case {"schema": Mapping() as inner, **rest} if rest.keys() & _CONSTRAINING <= {"type"}:
            return answer_schema(inner)
        case {"type": "json_object"}:
            return {"type": "object"}
        case Mapping() if given and not given.keys() & _CONSTRAINING:
            raise FormatError(
                f"schema would allow any JSON: none of its keys {list(given)!r:.120} is a JSON Schema "
                'keyword that can be enforced, such as "type" or "properties"'
            )
        case Mapping():  # by the standard, `properties` alone would also allow all that is no object
            return {"type": "object", **given} if "properties" in given else given
    raise FormatError(f"schema must be a JSON Schema as a dict, or a class, got {given!r:.80}")


def rewritten(schema: Any, change: Callable[[dict[str, Any]], Any]) -> Any:
    """Returns a copy in which `change` was applied to every schema inside, and then to the whole."""
    if isinstance(schema, list | tuple):
        return [rewritten(each, change) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in _NESTING:
            copy[key] = rewritten(value, change)
        elif key in _NAMING and isinstance(value, Mapping):
            copy[key] = {name: rewritten(each, change) for name, each in value.items()}
    return change(copy)


def target(reference: object, root: Schema) -> Any:
    """Returns what a `$ref` points to in the same document, or None."""
    if not isinstance(reference, str) or not re.match("#(/|$)", reference):
        return None
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(found, list) and step.isdecimal() and int(step) < len(found):
            found = found[int(step)]
        else:
            key = step.replace("~1", "/").replace("~0", "~")
            found = found.get(key) if isinstance(found, Mapping) else None
    return found


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Returns schemas with no `$ref`, `allOf`, `anyOf` or `oneOf` at the top. A value fits one of them."""
    known: dict[int, list[Schema]] = {}

    def expand(schema: Any) -> list[Schema]:
        if not isinstance(schema, Mapping):
            return [] if schema is False else [{}]
        if id(schema) in known:
            return known[id(schema)]
        known[id(schema)] = []  # a reference back to it adds nothing
        factors = [expand(each) for each in _listed(schema.get("allOf"))]
        if "$ref" in schema:
            factors.append(expand(target(schema["$ref"], root)))
        for options in filter(None, (_listed(schema.get("anyOf")), _listed(schema.get("oneOf")))):
            factors.append([each for option in options for each in expand(option)])
        own = {k: v for k, v in schema.items() if k not in ("$ref", "allOf", "anyOf", "oneOf", "const")}
        found: list[Schema] = [own | ({"enum": [schema["const"]]} if "const" in schema else {})]
        for factor in factors:
            few = found[: max(MOST_ALTERNATIVES // max(len(factor), 1), 1)]
            found = [both for a in few for b in factor if types(both := _merged(a, b))]
        known[id(schema)] = found
        return found

    return expand(schema)


def _merged(a: Schema, b: Schema) -> Schema:
    both = {**a, **b}
    for key in a.keys() & b.keys():
        x, y = a[key], b[key]
        if key == "type":
            kinds = [_named_types(a), _named_types(b)]
            wide = [each | {"integer"} if "number" in each else each for each in kinds]
            both[key] = sorted(wide[0] & wide[1])
        elif key == "enum":
            both[key] = [value for value in _listed(x) if value in _listed(y)]
        elif key == "required":
            both[key] = _listed(x) + _listed(y)
        elif key == "properties":
            x, y = properties(a), properties(b)
            both[key] = {**x, **y, **{name: {"allOf": [x[name], y[name]]} for name in x if name in y}}
        elif key in ("items", "additionalProperties"):
            both[key] = False if x is False or y is False else {"allOf": [x, y]}
        elif isinstance(x, int | float) and isinstance(y, int | float):
            both[key] = max(x, y) if "min" in key.lower() else min(x, y) if "max" in key.lower() else y
    return both


def _listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []


def _named_types(schema: Schema) -> set[str]:
    kinds = schema.get("type", TYPES)
    return {kinds} if isinstance(kinds, str) else set(map(str, _listed(kinds)))


def types_of(value: object) -> set[str]:
    """Returns the types that a value counts as."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return {"number", "integer"} if value % 1 == 0 else {"number"}
    names = {str: "string", bool: "boolean", list: "array", dict: "object"}
    return {names.get(type(value), "null")}


def choices(alternative: Schema) -> list[Any] | None:
    """Returns the values that an alternative lists, or None if it has no `enum`."""
    if "enum" not in alternative:
        return None
    return [value for value in _listed(alternative["enum"]) if types_of(value) & _named_types(alternative)]


def types(alternative: Schema) -> set[str]:
    """Returns the types that an alternative allows."""
    if (values := choices(alternative)) is not None:
        return {kind for value in values for kind in types_of(value)}
    return _named_types(alternative)


def allows(alternative: Schema, value: object) -> bool:
    """Says whether a value has one of the alternative's types, and is in its `enum`."""
    values = choices(alternative)
    return bool(types_of(value) & types(alternative)) and (values is None or value in values)


def properties(schema: Schema) -> Schema:
    listed = schema.get("properties")
    return listed if isinstance(listed, Mapping) else {}


def required(schema: Schema) -> list[str]:
    return [name for name in _listed(schema.get("required")) if isinstance(name, str)]


def parameter_names(root: Schema) -> list[str]:
    return [name for each in alternatives(root, root) for name in properties(each)]


def parameter_alternatives(name: str, root: Schema) -> list[Schema]:
    """Returns what one of a tool's arguments may be."""
    objects = alternatives(root, root)
    listed = [properties(each)[name] for each in objects if name in properties(each)]
    others = [each.get("additionalProperties") or {} for each in objects]
    return alternatives({"anyOf": listed or others}, root)
