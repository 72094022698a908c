"""The tuning protocol: what a search, and the table of its results, need to know of an operation."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Generic, TypeVar

from cera_wgpu.planning.problem import Choice
from cera_wgpu.runtime.capabilities import DeviceProfile

Settings = Mapping[type, Mapping[str, tuple[Any, ...]]]
"""For each kind of kernel, the values that each setting can take. Neighbouring values are tried in turn."""

AnyChoice = Choice[Any]
P = TypeVar("P")


class Space(ABC, Generic[P]):
    """The choices of kernel for one problem on one device. Matmul and attention each have a subclass."""

    settings: ClassVar[Settings]
    # Settings that also move together (+1) or against each other (-1).
    pairs: ClassVar[Sequence[tuple[str, str, int]]] = ()

    def __init__(self, problem: P, device: DeviceProfile) -> None:
        self.problem, self.device = problem, device

    @property
    @abstractmethod
    def name(self) -> str:
        """Problems of one name share a stored choice."""

    @abstractmethod
    def seeds(self) -> Iterator[AnyChoice]:
        """Yields the choices that a search starts from, the default first."""

    @abstractmethod
    def build(self, kind: Any, settings: Mapping[str, Any]) -> Any:
        """Returns the problem's kernel of this kind, with these settings."""

    @abstractmethod
    def allowed(self, choice: AnyChoice) -> AnyChoice | None:
        """Returns the choice as the device can run it, or None if it does not suit the problem."""

    @abstractmethod
    def most_splits(self, kernel: Any) -> int: ...

    @abstractmethod
    def worth_trying(self, kernel: Any) -> bool: ...

    def neighbours(self, choice: AnyChoice, routes: Sequence[str]) -> Iterator[AnyChoice]:
        """Yields the choices that are one step away. Those that need no compiling come first."""
        most = self.most_splits(choice.kernel)
        near = [
            replace(choice, splits=n) for n in (2 * choice.splits, choice.splits // 2, 1) if 0 < n <= most
        ]
        near += [replace(choice, route=route) for route in routes]
        near += [replace(choice, kernel=k) for k in self._nearby(choice.kernel) if self.worth_trying(k)]
        return (allowed for other in near if self.lists(other.kernel) and (allowed := self.allowed(other)))

    def lists(self, kernel: Any) -> bool:
        """Whether `settings` has the kernel's. A default can have a tile that suits just one size."""
        return all(getattr(kernel, name) in values for name, values in self.settings[type(kernel)].items())

    def _nearby(self, kernel: Any) -> Iterator[Any]:
        values = self.settings[type(kernel)]
        now = {name: _listed(getattr(kernel, name), listed) for name, listed in values.items()}
        moves = [{name: 1} for name in values]
        moves += [
            {first: 1, second: sign} for first, second, sign in self.pairs if {first, second} <= set(values)
        ]
        for move in moves:
            for direction in 1, -1:
                places = {name: values[name].index(now[name]) + direction * move[name] for name in move}
                if all(0 <= place < len(values[name]) for name, place in places.items()):
                    yield self.build(
                        type(kernel), now | {name: values[name][i] for name, i in places.items()}
                    )


def _listed(value: Any, values: Sequence[Any]) -> Any:
    """The value if it is listed, and else the next above it."""
    return value if value in values else min(other for other in values if other > value)
