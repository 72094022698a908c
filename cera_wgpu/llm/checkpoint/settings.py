"""A file's settings, with each value's type checked as it is read."""

import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from types import NoneType
from typing import Any, TypeVar

from cera_wgpu.errors import FormatError

T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    """A getter without a default requires its key. A null counts as absent."""

    values: Mapping[str, Any]
    origin: object  # the file, for errors
    prefix: str = ""  # of every key

    def under(self, prefix: str) -> "Settings":
        return Settings(self.values, self.origin, f"{self.prefix}{prefix}.")

    def get(self, key: str) -> Any:
        return self.values.get(self.prefix + key)

    def names(self) -> list[str]:
        """Returns the keys that have the prefix, without it."""
        return [key.removeprefix(self.prefix) for key in self.values if key.startswith(self.prefix)]

    def error(self, message: str) -> FormatError:
        return FormatError(f"{self.origin}: {message}")

    def unsupported(self, key: str, feature: str) -> FormatError:
        return self.error(f"{feature} is not supported ({self.prefix}{key} is {self.get(key)!r:.200})")

    def expect(self, key: str, harmless: object, feature: str) -> None:
        """Refuses a setting that would change the model's results."""
        if self.get(key) not in (None, harmless):
            raise self.unsupported(key, feature)

    def _checked(self, key: str, default: T | None, kind: str, valid: Callable[[Any], bool]) -> T:
        value: T | None = self.get(key)
        if value is None:
            if default is None:
                raise self.error(f"{self.prefix}{key} is missing")
            return default
        if not valid(value):
            raise self.error(f"{self.prefix}{key} must be {kind}, got {value!r:.80}")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        return self._checked(key, default, "a positive integer", lambda v: type(v) is int and 0 < v < 2**31)

    def number(self, key: str, default: float | None = None) -> float:
        def valid(value: Any) -> bool:
            return type(value) in (int, float) and 0 < value <= sys.float_info.max

        return float(self._checked(key, default, "a positive number", valid))

    def text(self, key: str, default: str | None = None) -> str:
        return self._checked(key, default, "a string", lambda value: isinstance(value, str))

    def choice(self, key: str, known: Collection[str], what: str) -> str:
        if (name := self.text(key)) not in known:
            raise self.error(f"unknown {what} {name!r:.80}; the known ones are {', '.join(known)}")
        return name

    def flag(self, key: str, default: bool) -> bool:
        return self._checked(key, default, "true or false", lambda value: type(value) is bool)

    def list_of(self, key: str, *kinds: type, default: list[Any] | None = None) -> list[Any]:
        def valid(value: Any) -> bool:
            found = set(map(type, value)) if type(value) is list else {NoneType}
            return {str if issubclass(kind, str) else kind for kind in found} <= set(kinds)

        return self._checked(key, default, f"a list of {kinds[0].__name__}", valid)

    def section(self, key: str) -> "Settings":
        """Returns an object inside this one, empty if it is absent."""
        inner: dict[str, Any] = self._checked(key, {}, "an object", lambda value: type(value) is dict)
        prefix = f"{self.prefix}{key}."
        return Settings({prefix + name: value for name, value in inner.items()}, self.origin, prefix)
