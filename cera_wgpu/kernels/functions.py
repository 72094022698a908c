"""The elementwise functions, as templates declare them, and expressions made of them."""

import re
from functools import cache
from typing import NamedTuple

from cera_wgpu.runtime.source import templates

_ROW = re.compile(r"^fn ((\w+)_([bif]+))\(.*?\) -> (Bool|i32|f32)", re.MULTILINE)
TABLES = ("lib/functions.wgsl", "lib/mathematics.wgsl")
"""The templates that declare functions. Each needs those before it."""
_LETTERS = {"b": "bool", "i": "i32", "f": "f32"}
TYPES = tuple(_LETTERS.values())
"""From the narrowest to the widest. A function takes any narrower type in place of its own."""


class Function(NamedTuple):
    symbol: str  # in WGSL
    name: str
    arguments: tuple[str, ...]  # each is one of TYPES
    result: str
    table: int  # its place in TABLES


class Call(NamedTuple):
    function: Function
    arguments: tuple[int, ...]  # the numbers of earlier values

    @property
    def names(self) -> list[str]:
        return [f"v{number}" for number in self.arguments]


class Expression(NamedTuple):
    """Its values are numbered: the inputs, the constants, and then the calls. The last is its result."""

    constants: tuple[str, ...] = ()  # their types
    calls: tuple[Call, ...] = ()


@cache
def overloads(name: str) -> list[Function]:
    """The versions of a function, those with the narrowest arguments first."""
    for table, template in enumerate(TABLES):
        if found := [
            Function(symbol, name, tuple(_LETTERS[letter] for letter in types), result.lower(), table)
            for symbol, own, types, result in _ROW.findall(templates().get_template(template).render())
            if own == name
        ]:
            break
    return sorted(found, key=lambda function: sum(map(TYPES.index, function.arguments)))


def version(name: str, type: str = "f32") -> Function:
    """The version of a function whose arguments are all of one type."""
    return next(function for function in overloads(name) if set(function.arguments) == {type})
