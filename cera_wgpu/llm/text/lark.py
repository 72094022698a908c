"""Writes grammars in llguidance's dialect of Lark: for a JSON Schema, and for each way to call a tool."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from cera_wgpu.errors import FormatError
from cera_wgpu.llm.text.calls import GEMMA_QUOTE, json_types, listed_values, properties, resolved

Schema = Mapping[str, Any]

ANY_TEXT = "/(?s:.*)/"
# White space between a JSON text's parts is bounded, because a small model can write it without end.
JSON_STYLE = {"whitespace_pattern": r"[ ]|\n[ \t]{0,32}"}
_REFERENCE = '"$ref": "#'
_ESCAPED = {"/": r"\/", "\n": r"\n", "\r": r"\r"}


class Lark:
    """Collects rules. Each method returns an expression to use in another rule."""

    def __init__(self, control: Mapping[str, int]) -> None:
        self._control = control
        self._rules: list[str] = []
        self._references: dict[tuple[int, str], str] = {}

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, expression: str, attribute: str = "") -> str:
        self._rules.append(f"r{len(self._rules)}{attribute}: {expression}")
        return f"r{len(self._rules) - 1}"

    def recursive(self, root: Schema, key: str, define: Callable[[], str]) -> str:
        """Returns a rule that is defined once for a key, and that its own definition can use."""
        if (id(root), key) not in self._references:
            name = self._references[id(root), key] = f"shared{len(self._references)}"
            self._rules.append(f"{name}: {define()}")
        return self._references[id(root), key]

    def text(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""

    def marker(self, marker: str) -> str:
        """A marker is a control token if the vocabulary has one that is spelled so, and otherwise text."""
        return f"<[{self._control[marker]}]>" if marker in self._control else self.text(marker)

    def through(self, marker: str) -> str:
        """Any text, up to and with the marker."""
        if marker in self._control:
            return f"{ANY_TEXT} {self.marker(marker)}"
        return self.rule(f"{ANY_TEXT} {self.text(marker)}", "[lazy]")

    def regex(self, pattern: str) -> str:
        # Lark's slashes end a pattern, and a line break ends a rule.
        bare = re.sub(r"(?s)\\.|[/\n\r]", lambda found: _ESCAPED.get(found[0][-1], found[0]), pattern)
        if (len(bare) - len(bare.rstrip("\\"))) % 2:
            raise FormatError("regex ends in a backslash that escapes nothing")
        return self.rule(f"/{bare}/" if bare else '""')

    def json(self, schema: Any, root: Schema | None = None, compact: bool = False) -> str:
        """`root` is the document that a part of a schema comes from, and that its references point into."""
        try:
            json.dumps([schema, root], allow_nan=False)
        except (TypeError, ValueError) as error:
            raise FormatError(f"a schema must be made of JSON's types: {error}") from None
        style = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        whole = {
            **(schema if isinstance(schema, Mapping) else {}),
            "x-guidance": style if compact else JSON_STYLE,
        }
        text = json.dumps(whole)
        if root and _REFERENCE in text:
            whole["$defs"] = {"root": {key: value for key, value in root.items() if key != "$id"}}
            text = json.dumps(whole).replace(_REFERENCE, f"{_REFERENCE}/$defs/root")
        return self.rule(f"%json {text}")

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(options))

    def listed(self, item: str, least: Any = 0, most: Any = None) -> str:
        """From `least` to `most` items, with commas between them."""
        bounds = [0, least] if most is None else [0, least, most]
        if set(map(type, bounds)) != {int} or bounds != sorted(bounds):
            raise FormatError(f"an array cannot have from {least!r:.40} to {most!r:.40} items")
        if most == 0:
            return ""
        count = f"{max(least - 1, 0)},{'' if most is None else most - 1}"
        items = item if most == 1 else f'{item} ("," {item}){{{count}}}'
        return items if least else f"({items})?"

    def members(self, schema: Schema, member: Callable[[str, Any], str], separator: str = "") -> str:
        """An object's properties in the schema's order. Those that are not required can be left out."""
        required = schema.get("required")
        first, later = '""', '""'  # the remaining members, when none came before them and when one did
        for key, inner in reversed(list(properties(schema).items())):
            one = f"{self.rule(member(key, inner))} {later}"
            optional = not (isinstance(required, list) and key in required)
            first = self.rule(one + f" | {first}" * optional)
            later = self.rule(f"{self.text(separator)} {one}" + f" | {later}" * optional)
        return first


def json_call(lark: Lark, name: str, schema: Schema, key: str = "arguments") -> str:
    opening = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{key}": '
    return f'{lark.text(opening)} {lark.json(schema, compact=True)} "}}"'


def llama_call(lark: Lark, name: str, schema: Schema) -> str:
    return json_call(lark, name, schema, "parameters")


def tagged_call(lark: Lark, name: str, schema: Schema) -> str:
    return f'"\\n" {json_call(lark, name, schema)} "\\n"'


def listed_call(lark: Lark, name: str, schema: Schema) -> str:
    return f'"[" {json_call(lark, name, schema)} "]"'


def mistral_call(lark: Lark, name: str, schema: Schema) -> str:
    id = f"({lark.marker('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)?"
    return f"{lark.text(name)} {id} {lark.marker('[ARGS]')} {lark.json(schema, compact=True)}"


def harmony_call(lark: Lark, name: str, schema: Schema) -> str:
    header = f"{lark.marker('<|channel|>')} {lark.text(f'commentary to=functions.{name} ')}"
    return f'{header} {lark.marker("<|constrain|>")}? "json" {lark.marker("<|message|>")} {lark.json(schema)}'


def _json_or_none(lark: Lark, given: Any, root: Schema) -> str:
    """Templates that print a value as Python does teach their models to write None."""
    value = lark.json(given, root, compact=True)
    return f'({value} | "None")' if "null" in json_types(given, root) else value


def xml_call(lark: Lark, name: str, schema: Schema) -> str:
    closing = "\n</parameter>"

    def value(given: Any) -> str:
        kinds, target = json_types(given, schema), resolved(given, schema)
        if "string" not in kinds:
            spelled = "/[tT]rue|[fF]alse/" if kinds == {"boolean"} else _json_or_none(lark, given, schema)
            return f"{spelled} {lark.text(closing)}"
        if values := listed_values(target):
            return lark.either(
                lark.text((v if isinstance(v, str) else json.dumps(v)) + closing) for v in values
            )
        if isinstance(options := target.get("anyOf") or target.get("oneOf"), list):
            return lark.either(map(value, options))
        return lark.through(closing)

    def parameter(key: str, inner: Any) -> str:
        return " ".join([lark.text(f"\n<parameter={key}>\n"), value(inner)])

    opening = lark.text(f"\n<function={name}>")
    return f'{opening} {lark.members(schema, parameter)} "\\n</function>\\n"'


def python_call(lark: Lark, name: str, schema: Schema) -> str:
    def argument(key: str, inner: Any) -> str:
        boolean = json_types(inner, schema) == {"boolean"}
        value = '("True" | "False")' if boolean else _json_or_none(lark, inner, schema)
        return f"{lark.text(f'{key}=')} {value}"

    return f'{lark.text(f"[{name}(")} {lark.members(schema, argument, ", ")} ")]"'


def gemma_call(lark: Lark, name: str, schema: Schema) -> str:
    quote = lark.marker(GEMMA_QUOTE)

    def value(given: Any) -> str:
        if not isinstance(given, Mapping) or not given:
            return lark.recursive(schema, "", lambda: typed({}))
        if isinstance(reference := given.get("$ref"), str):
            return lark.recursive(schema, reference, lambda: value(resolved(given, schema)))
        if isinstance(options := given.get("anyOf") or given.get("oneOf"), list):
            return lark.either(map(value, options))
        if values := listed_values(given):
            return lark.either(
                f"{quote} {lark.text(v)} {quote}" if isinstance(v, str) else lark.json({"const": v})
                for v in values
            )
        return typed(given)

    def typed(given: Schema) -> str:
        kinds = json_types(given, schema) or {"string", "array", "object", "number", "boolean", "null"}
        return lark.either(of_type(kind, given) for kind in sorted(kinds))

    def of_type(kind: str, given: Schema) -> str:
        if kind == "string":
            return f"{quote} {lark.through(GEMMA_QUOTE)}"
        if kind == "array":
            items = lark.listed(value(given.get("items")), given.get("minItems", 0), given.get("maxItems"))
            return f'"[" {items} "]"'
        if kind != "object":
            return _json_or_none(lark, {**given, "type": kind}, schema)
        if not properties(given) and (others := given.get("additionalProperties")) is not False:
            member = lark.rule(f'/[a-zA-Z0-9_-]+/ ":" {value(others)}')
            return f'"{{" {lark.listed(member)} "}}"'
        ordered = {**given, "properties": dict(sorted(properties(given).items()))}
        members = lark.members(ordered, lambda key, inner: f"{lark.text(f'{key}:')} {value(inner)}", ",")
        return f'"{{" {members} "}}"'

    return f"{lark.text(f'call:{name}')} {lark.rule(of_type('object', schema))}"
