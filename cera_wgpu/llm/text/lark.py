"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from cera_wgpu.errors import FormatError
from cera_wgpu.llm.extras import extra
from cera_wgpu.llm.text.schemas import Schema, alternatives, properties, required, rewritten, target

ANY_TEXT = "/(?s:.*)/"
# White space between a JSON text's parts is bounded, because a small model can write it without end.
_ANSWER_STYLE = {"whitespace_pattern": r"[ ]|\n[ \t]{0,32}"}
# A tool's schema is usually a library's work, so keywords that llguidance lacks are passed over.
_ARGUMENT_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "lenient": True,
    "coerce_one_of": True,
}
_ESCAPED = {"/": r"\/", "\n": r"\n", "\r": r"\r"}
_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@[a-zA-Z0-9-]+(\.[a-zA-Z0-9-]+)+",
}


class Lark:
    """Collects rules. Each method returns an expression to use in another rule."""

    def __init__(self, control: Mapping[str, int]) -> None:
        self._control = control
        self._names: dict[tuple[str, str], str] = {}  # of the rules, by their attribute and expression
        self._lines: list[str] = []
        self._recursive: dict[object, str] = {}

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, expression: str, attribute: str = "", prefix: str = "r") -> str:
        if (key := (prefix + attribute, expression)) not in self._names:
            self._names[key] = f"{prefix}{len(self._names)}"
            self._lines.append(f"{self._names[key]}{attribute}: {expression}")
        return self._names[key]

    def terminal(self, expression: str) -> str:
        """A rule that is matched as one regular expression, in which `&` and `~` are allowed."""
        return self.rule(expression, prefix="T")

    def recursive(self, key: object, define: Callable[[], str]) -> str:
        """Returns a rule that is defined once for a key, and that its own definition can use."""
        if key not in self._recursive:
            name = self._recursive[key] = f"shared{len(self._recursive)}"
            self._lines.append(f"{name}: {define()}")
        return self._recursive[key]

    def either(self, options: Iterable[str]) -> str:
        if not (listed := list(options)):
            raise FormatError("a tool's parameters cannot be enforced: no value fits a required one")
        return self.rule(" | ".join(listed))

    def text(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""

    def marker(self, marker: str) -> str:
        """A marker is a control token if the vocabulary has one that is spelled so, and otherwise text."""
        return f"<[{self._control[marker]}]>" if marker in self._control else self.text(marker)

    def is_control(self, marker: str) -> bool:
        return marker in self._control

    def through(self, marker: str) -> str:
        """Any text, up to and with the marker."""
        if self.is_control(marker):
            return f"{ANY_TEXT} {self.marker(marker)}"
        return self.rule(f"{ANY_TEXT} {self.text(marker)}", "[lazy]")

    def regex(self, pattern: str) -> str:
        return self.rule(_slashed(pattern))

    def raw_string(self, schema: Schema, closing: str) -> str:
        """A string without quoting that has the schema's pattern, format and length, and then `closing`."""
        conditions = []
        if "minLength" in schema or "maxLength" in schema:
            conditions.append(f"/(?s:.{{{_bounds(schema.get('minLength', 0), schema.get('maxLength'))}}})/")
        if (known := _FORMATS.get(str(schema.get("format")))) is not None:
            conditions.append(_slashed(known))
        if isinstance(pattern := schema.get("pattern"), str) and _compiles(f"start: {_searched(pattern)}"):
            conditions.append(_searched(pattern))
        if not conditions:
            return self.through(closing)
        if closing in self._control:
            return f"{self.terminal(' & '.join(conditions))} {self.marker(closing)}"
        conditions.append(f"~({ANY_TEXT} {self.text(closing.strip())} {ANY_TEXT})")
        return self.terminal(f"({' & '.join(conditions)}) {self.text(closing)}")

    def answer(self, schema: Schema) -> str:
        """JSON that fits the schema. A keyword that cannot be enforced is an error."""
        return self._json({**schema, "x-guidance": _ANSWER_STYLE})

    def json(self, schema: Any, root: Schema | None = None) -> str:
        """JSON on one line, for a tool. `root` is the document that the schema's references point into."""
        numbers: dict[str, int] = {}
        references: list[str] = []

        def relink(part: dict[str, Any]) -> dict[str, Any]:
            if (reference := part.get("$ref")) is not None:
                if reference not in numbers:
                    numbers[reference] = len(references)
                    references.append(reference)
                part["$ref"] = f"#/$defs/{numbers[reference]}"
            return part

        def alone(part: Any) -> Any:
            """Only the definitions that it uses go with it, so that a wide schema takes linear time."""
            if isinstance(part, Mapping):
                part = {k: v for k, v in part.items() if k not in ("$defs", "definitions", "$id", "$schema")}
            return rewritten(part, relink)

        whole = alone(schema if isinstance(schema, Mapping) else {})
        # The list of references grows while it is read.
        definitions = {str(i): alone(target(each, root or schema)) for i, each in enumerate(references)}
        return self._json({**whole, "$defs": definitions, "x-guidance": _ARGUMENT_STYLE})

    def _json(self, schema: Schema) -> str:
        try:
            return self.rule(f"%json {json.dumps(schema, allow_nan=False)}")
        except (TypeError, ValueError) as error:
            raise FormatError(f"a schema must be made of JSON's types: {error}") from None

    def listed(self, item: str, separator: str, least: Any = 0, most: Any = None) -> str:
        """From `least` to `most` items."""
        _bounds(least, most)
        if most == 0:
            return ""
        count = _bounds(max(least - 1, 0), most and most - 1)
        items = item if most == 1 else f"{item} ({self.text(separator)} {item}){{{count}}}"
        return items if least else f"({items})?"

    def members(
        self, schema: Schema, root: Schema, member: Callable[[str, Any], str], separator: str = ""
    ) -> str:
        """An object's properties in the schema's order. Those that are not required can be left out.

        `member` takes an expression for a property's name, and its schema. An object with no `properties`
        takes any names.
        """
        needed, others = set(required(schema)), schema.get("additionalProperties", {})
        listed = {
            **properties(schema),
            **{k: others for k in required(schema) if k not in properties(schema)},
        }
        is_open = others is not False and ("additionalProperties" in schema or "properties" not in schema)
        if is_open and not listed:
            one = self.rule(member(r"/[\w$@.-]+/", others))
            count = schema.get("minProperties", 0), schema.get("maxProperties")
            return self.rule(self.listed(one, separator, *count) or '""')
        comma, items = self.text(separator), []
        for key, inner in listed.items():
            if key in needed or alternatives(inner, root):
                items.append((self.rule(member(self.text(key), inner)), key in needed))

        def some(items: list[tuple[str, bool]]) -> tuple[str, bool]:
            """Returns a rule for one member or more, and whether one is required."""
            if len(items) == 1:
                return items[0]
            (a, needs_a), (b, needs_b) = some(items[: len(items) // 2]), some(items[len(items) // 2 :])
            first = f"{a} {comma} {b}" if needs_b else f"{a} ({comma} {b})?"
            return self.rule(first if needs_a else f"{first} | {b}"), needs_a or needs_b

        if not items:
            return '""'
        rule, is_needed = some(items)
        return rule if is_needed else f"{rule}?"


def enforceable(root: Schema) -> Any:
    """Returns a tool's schema without the keywords that would make llguidance refuse it."""

    def change(part: dict[str, Any]) -> Any:
        if part.get("not") in ({}, True):  # how zod writes "absent"
            return False
        if "$ref" in part and target(part["$ref"], root) is None:
            del part["$ref"]
        if not isinstance(part.get("required", []), list):
            del part["required"]
        if properties(part).keys() - set(required(part)):  # llguidance cannot count optional properties
            part = {k: v for k, v in part.items() if k not in ("minProperties", "maxProperties")}
        for key in part.keys() & {"pattern", "patternProperties", "multipleOf"}:
            alone = {key: part[key], "x-guidance": _ARGUMENT_STYLE}
            if key == "patternProperties" and isinstance(part[key], Mapping):
                alone[key] = dict.fromkeys(part[key], True)
            if not _compiles(f"start: %json {json.dumps(alone, default=str)}"):
                del part[key]
                if key == "patternProperties":
                    part.pop("additionalProperties", None)
        return part

    return rewritten(root, change)


@lru_cache(maxsize=256)
def _compiles(source: str) -> bool:
    return not extra("llguidance").LLMatcher.validate_grammar_with_warnings(source)[0]


def _bounds(least: object, most: object) -> str:
    bounds: list[Any] = [0, least] if most is None else [0, least, most]
    if set(map(type, bounds)) != {int} or bounds != sorted(bounds):
        raise FormatError(f"a schema cannot ask for a length from {least!r:.40} to {most!r:.40}")
    return f"{least},{'' if most is None else most}"


def _slashed(pattern: str) -> str:
    """Lark's slashes end a pattern, and a line break ends a rule."""
    bare = re.sub(r"(?s)\\.|[/\n\r]", lambda found: _ESCAPED.get(found[0][-1], found[0]), pattern)
    if (len(bare) - len(bare.rstrip("\\"))) % 2:
        raise FormatError("regex ends in a backslash that escapes nothing")
    return f"/{bare}/" if bare else '""'


def _searched(pattern: str) -> str:
    """A schema's pattern may match anywhere unless it is anchored, and its classes are ASCII."""
    classes = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}
    pattern = re.sub(r"(?s)\\.", lambda found: classes.get(found[0], found[0]), pattern)
    before = "" if pattern.startswith("^") else "(?s:.*)"
    after = "" if pattern.endswith("$") and not pattern.endswith(r"\$") else "(?s:.*)"
    return _slashed(f"{before}({pattern[not before : None if after else -1]}){after}")
