"""From a template to WGSL, and what a pipeline needs to know about it."""

import marshal
import os
import re
import sys
import threading
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import resources
from typing import Any, Protocol

import jinja2

from cera_wgpu.runtime.compilers.shader_cache import cached

# A pattern that starts with a literal is searched for many times faster, so these look behind afterwards.
_STORAGE = re.compile(r"var(?<![^\n]var)<storage(?:,\s*(\w+))?>\s*(\w+)")
_PARAMETER = re.compile(r"p\.(?<![\w.]p\.)(\w+)")
_COMMENT = re.compile(r"//.*")
_F16_CONVERSION = re.compile(r"\b(?:un)?pack2x16float\b")


@dataclass(frozen=True)
class Source:
    """A shader. Its storage buffers are bindings 0 to n - 1 of group 0, and its uniform comes last."""

    code: str | bytes  # WGSL or SPIR-V
    bindings: tuple[tuple[str, bool], ...]  # (name, writable)
    parameters: tuple[str, ...] = ()  # the uniform's members, 32 bits each
    entry: str = "main"
    own: bool = False  # a user's, whose needs nothing has checked


class Shader(Hashable, Protocol):
    """What the pipeline cache is keyed on."""

    @property
    def variant(self) -> str: ...

    @property
    def tile(self) -> tuple[int, ...]: ...

    @property
    def trusted(self) -> bool:
        """Whether it stays in bounds by construction, and so can go without bounds checks."""

    def source(self) -> Source: ...


def _read(name: str) -> str | None:
    file = resources.files("cera_wgpu_templates").joinpath(name)
    return file.read_text("utf-8") if file.is_file() else None


class _Templates(jinja2.Environment):
    """Threads that need the same template would otherwise each compile it, all under the GIL."""

    _loading = threading.Lock()

    def get_template(self, *args: Any, **kwargs: Any) -> jinja2.Template:
        with self._loading:
            return super().get_template(*args, **kwargs)

    def compile(self, source: Any, name: str | None = None, *args: Any, **kwargs: Any) -> Any:
        """Parsing the built-in templates takes most of a second, so their bytecode is kept on disk."""
        make = partial(super().compile, source, name, *args, **kwargs)
        if name is None:
            return make()
        key = "template", name, source, jinja2.__version__, sys.version
        return marshal.loads(cached(key, lambda: marshal.dumps(make())))


if hasattr(os, "register_at_fork"):  # the lock's holder may not come along
    os.register_at_fork(after_in_child=lambda: setattr(_Templates, "_loading", threading.Lock()))


@cache
def templates() -> jinja2.Environment:
    return _Templates(
        loader=jinja2.FunctionLoader(_read),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def render(template: str, context: Mapping[str, object]) -> Source:
    return link(templates().get_template(template).render(context))


def link(wgsl: str) -> Source:
    """Numbers the storage variables in order, and declares the uniform `p` with each member that is read."""
    bindings = tuple((name, access == "read_write") for access, name in _STORAGE.findall(wgsl))
    parameters = tuple(dict.fromkeys(_PARAMETER.findall(_COMMENT.sub("", wgsl))))
    numbers = iter(range(len(bindings)))
    code = _STORAGE.sub(lambda match: f"@group(0) @binding({next(numbers)}) {match[0]}", wgsl)
    code += uniform(dict.fromkeys(parameters, "u32"), len(bindings))  # a float travels as its bits
    return Source(re.sub(r"\n\n\n+", "\n\n", code).lstrip(), bindings, parameters)


def uniform(types: Mapping[str, str], binding: int) -> str:
    """The declaration of `p`."""
    return templates().get_template("lib/parameters.wgsl").render(types=types, binding=binding)


def with_exact_f16(source: Source) -> Source:
    """The same shader with conversions from and to f16 that cannot flush subnormals."""
    if isinstance(source.code, bytes) or not _F16_CONVERSION.search(source.code):
        return source
    functions = templates().get_template("lib/exact_f16.wgsl").render()
    return replace(source, code=_F16_CONVERSION.sub(r"cera_\g<0>", source.code) + functions)


def with_subgroup_size(source: Source, size: int | None) -> Source:
    """The same built-in shader, asking for subgroups of this size if its threads make up whole ones."""
    if not size or source.own or isinstance(source.code, bytes):
        return source

    def sized(match: re.Match[str]) -> str:
        return match[0] if int(match[1]) % size else f"{match[0]} @subgroup_size({size})"

    return replace(source, code=re.sub(r"@workgroup_size\((\d+)\)", sized, source.code))


def for_tint(wgsl: str, own: bool = False) -> str:
    """The same shader with the directives that Tint demands and naga rejects."""
    return templates().get_template("lib/directives.wgsl").render(code=_COMMENT.sub("", wgsl), own=own) + wgsl
