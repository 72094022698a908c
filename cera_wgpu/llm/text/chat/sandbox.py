"""Runs a chat template, which is a program from a model's file, with limits on its time and memory.

It uses Jinja, as transformers does. minijinja has limits built in, but renders some real templates
differently and fails on others, such as Qwen3-Coder's.
"""

import json
import re
import time
from collections.abc import Callable, Iterable, Mapping, MappingView
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache, wraps
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes, pass_context, utils
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from cera_wgpu.errors import FormatError

LONGEST_TEMPLATE = 64_000  # characters; Gemma 4's has 16,000
LARGEST_VALUE = 1 << 20  # characters, before the allowance for the messages
LEAST_SECONDS, MOST_SECONDS = 1.0, 30.0
ITEM_SIZE = 16  # an item of a list counts as this many characters
LARGEST_WIDTH = 1024
LARGEST_INTEGER_BITS = 4096
# Methods and filters whose result grows with a number that they are given.
WIDENING = {
    "center",
    "ljust",
    "rjust",
    "zfill",
    "expandtabs",
    "indent",
    "batch",
    "slice",
    "round",
    "to_bytes",
}
# Filters that make an object of each character of a string.
ITEMWISE = {"list", "sort", "groupby", "unique", "batch", "slice", "title", "wordcount", "min", "max"}
UNUSED_FILTERS = ("urlize", "wordwrap", "pprint", "striptags")  # whose time and size are hard to bound
_WIDE_FIELD = re.compile(r"%(\([^%]*?\))?[-+ #0-9.]*(\*|\d{4})|:[^{}:]*(\{|\d{4})")


class TemplateFailure(FormatError):
    """A template raised an error within its limits, so it may work with other variables."""


class _OverLimit(TemplateError):
    pass


class Budget:
    """What one rendering may still use. Templates that copy the conversation for each message fit."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._sizes: dict[int, tuple[object, int]] = {}  # keeps each container alive, and so its id
        self._steps = 0
        given, turns = self.size(variables), len(variables.get("messages", ()))
        self.largest = LARGEST_VALUE + 8 * given
        self._left = 8 * LARGEST_VALUE + 16 * given * (turns + 8)
        # Some templates look at every earlier message for each message.
        self._seconds = min(LEAST_SECONDS + (turns / 300) ** 2 + given / 1e7, MOST_SECONDS)
        self._deadline = time.thread_time() + self._seconds

    def size(self, value: object) -> int:
        """Returns about how many characters the value has when it is written out."""
        if isinstance(value, str | bytes):
            return len(value)
        if isinstance(value, range):
            return ITEM_SIZE * len(value)
        if isinstance(value, int):
            return value.bit_length() // 3
        if not isinstance(value, list | tuple | dict | set | MappingView):
            return 0
        if id(value) not in self._sizes:
            items: Any = [*value, *value.values()] if isinstance(value, dict) else value
            self._sizes[id(value)] = value, ITEM_SIZE * len(items) + sum(map(self.size, items))
        return self._sizes[id(value)][1]

    def allow(self, size: float) -> None:
        if size > self.largest:
            raise _OverLimit(f"it makes a value of more than {self.largest} characters")

    def charge(self, value: Any) -> Any:
        self.allow(size := 0 if isinstance(value, range) else self.size(value))
        self._left -= size + ITEM_SIZE
        if self._left < 0:
            raise _OverLimit("it makes far more text than the messages explain")
        return self.step(value)

    def step(self, value: Any) -> Any:
        self._steps += 1
        if self._steps % 16 == 0 and time.thread_time() > self._deadline:
            raise _OverLimit(f"it runs for more than {self._seconds:.1f} s")
        return value

    def foresee(self, name: str, subject: Any, arguments: list[Any]) -> None:
        """Refuses a method or a filter that would make a huge value in one step."""
        size, given = self.size(subject), sum(map(self.size, arguments))
        if name in WIDENING:
            width = max((abs(a) if isinstance(a, int) else self.size(a) for a in arguments), default=0)
            if width > LARGEST_WIDTH:
                raise _OverLimit(f"it calls {name} with a width of more than {LARGEST_WIDTH}")
            self.allow(size + width * len(re.findall("[\t\n-\r\x1c-\x1e\x85\u2028\u2029]", str(subject))))
        elif name == "replace" and len(arguments) > 1:
            self.allow(size + str(subject).count(str(arguments[0])) * self.size(arguments[1]))
        elif name in ("strip", "lstrip", "rstrip", "trim"):
            self.allow(size * given / LARGEST_WIDTH)  # which compares each character with each
        elif name == "translate":
            self.allow(size * given)
        elif name in ("format", "format_map"):
            if _WIDE_FIELD.search(text := str(subject)):
                raise _OverLimit("it formats a field whose width is huge or computed")
            self.allow((text.count("%") + text.count("{")) * (given + 1000))


_budget: ContextVar[Budget] = ContextVar("budget")


def _joined(separator: object, items: Iterable[Any]) -> list[Any]:
    """Returns the items of a join as a list, if the result is of a fair size."""
    budget = _budget.get()
    listed = list(map(budget.charge, items))
    budget.allow(len(listed) * budget.size(separator))
    return listed


def _metered_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # Jinja puts its context before the value

    @wraps(function)
    def metered(*given: Any, **options: Any) -> Any:
        budget, (subject, *arguments) = _budget.get(), given[first:]
        budget.foresee(name, subject, [*arguments, *options.values()])
        if name in ITEMWISE and isinstance(subject, str | bytes):
            budget.allow(ITEM_SIZE * len(subject))
        if name == "join":
            subject = _joined(options.get("d", arguments[:1]), subject)
        elif name in ("sum", "map", "select", "reject", "selectattr", "rejectattr") and subject:
            subject = map(budget.step, subject)
        return budget.charge(function(*given[:first], subject, *arguments, **options))

    return metered


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > LARGEST_INTEGER_BITS:
                raise _OverLimit(f"it makes a number of more than {LARGEST_INTEGER_BITS} bits")
        elif operator == "*" and (isinstance(left, int) or isinstance(right, int)):
            budget.allow(budget.size(right) * left if isinstance(left, int) else budget.size(left) * right)
        elif operator == "%":
            budget.foresee("format", left, [right])
        return budget.charge(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        budget, method = _budget.get(), getattr(function, "__wrapped__", function)
        subject, name = getattr(method, "__self__", None), getattr(method, "__name__", "")
        if isinstance(subject, str | bytes | int):
            budget.foresee(name, subject, [*arguments, *options.values()])
            if name == "join" and arguments:
                arguments = (_joined(subject, arguments[0]), *arguments[1:])
        elif name == "fromkeys":
            raise _OverLimit("it calls fromkeys")
        elif hasattr(function, "depth0") and arguments:  # the next level of a recursive loop
            arguments = (map(budget.step, arguments[0]), *arguments[1:])
        return budget.charge(super().call(context, function, *arguments, **options))


class _Meter(NodeTransformer):
    """Sends every turn of a loop, and every value that the syntax itself builds, through the budget."""

    def generic_visit(self, node: nodes.Node, *arguments: Any, **options: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = self._through("_steps", node.iter)
        elif isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [self._through("_charge", part) for part in node.nodes]
        elif isinstance(node, nodes.Compare | nodes.Test) and not _is_quick(node):
            return self._through("_step", node)
        elif isinstance(node, nodes.List | nodes.Dict) or (
            isinstance(node, nodes.Tuple | nodes.Getitem)
            and node.ctx == "load"
            and (isinstance(node, nodes.Tuple) or isinstance(node.arg, nodes.Slice))
        ):
            return self._through("_charge", node)
        return node

    def _through(self, name: str, node: nodes.Node) -> nodes.Expr:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _is_quick(node: nodes.Compare | nodes.Test) -> bool:
    """Says whether a test takes the same short time whatever the size of its value."""
    if isinstance(node, nodes.Test):
        return not node.args and node.name not in ("lower", "upper")
    return all(isinstance(o.expr, nodes.Const) and o.op not in ("in", "notin") for o in node.ops)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Namespace(utils.Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # its values can change, so the budget cannot know their size


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    _budget.get().foresee("indent", "", [indent, separators])
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if indent is None and len(str(separators)) < ITEM_SIZE:
        return encoder.encode(value)
    return "".join(map(_budget.get().charge, encoder.iterencode(value)))


@lru_cache(maxsize=8)
def _compiled(source: str) -> Template:
    """Returns the template with the settings and the names that transformers gives one."""
    if len(source) > LONGEST_TEMPLATE:
        raise _OverLimit(f"it has more than {LONGEST_TEMPLATE} characters")
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[loopcontrols, _GenerationTag]
    )
    filters = {**sandbox.filters, "tojson": _to_json}  # Jinja's own escapes HTML
    sandbox.filters = {n: _metered_filter(n, f) for n, f in filters.items() if n not in UNUSED_FILTERS}
    # A filter that takes the context is never run while compiling.
    sandbox.filters["_charge"] = pass_context(lambda _, value: _budget.get().charge(value))
    sandbox.filters["_step"] = pass_context(lambda _, value: _budget.get().step(value))
    sandbox.filters["_steps"] = pass_context(lambda _, items: map(_budget.get().step, items))
    del sandbox.globals["lipsum"]
    sandbox.globals.update(raise_exception=_raise_exception, namespace=_Namespace, strftime_now=_strftime_now)
    tree = _Meter().visit(sandbox.parse(source.removeprefix("\ufeff")))
    tree.set_environment(sandbox)
    return sandbox.from_string(tree)


def _strftime_now(format: str) -> str:
    _budget.get().foresee("format", format, [])
    return datetime.now().strftime(format)


def render(source: str, variables: Mapping[str, Any]) -> str:
    """Returns the template's output. Whatever goes wrong in it is a FormatError."""
    token = _budget.set(Budget(variables))
    try:
        return _compiled(source).render(variables)
    except Exception as error:  # a template is a program, and can raise anything
        if isinstance(error, _OverLimit):
            raise FormatError(f"the model's chat template failed: {error}") from None
        cause = f"{type(error).__name__}: {error!s:.500}"
        raise TemplateFailure(f"the model's chat template failed: {cause}") from None
    finally:
        _budget.reset(token)
