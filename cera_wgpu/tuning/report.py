"""What a search found."""

from dataclasses import dataclass, field

from cera_wgpu.planning.space import AnyChoice
from cera_wgpu.planning.stored import settings_of


def describe(choice: AnyChoice) -> str:
    settings = (f"{name}={value}" for name, value in settings_of(choice).items())
    return " ".join([choice.kernel.variant, *settings, f"splits={choice.splits}", f"route={choice.route}"])


@dataclass
class Result:
    """One matmul or attention. Times are in seconds, and None where nothing right was measured."""

    product: str
    default_seconds: float | None = None
    seconds: float | None = None
    winner: str | None = None  # None if the default stays
    tried: int = 0
    routes: dict[str, float] = field(default_factory=dict)  # the default kernel's time on each
    excluded: dict[str, str] = field(default_factory=dict)  # why, by candidate

    def __str__(self) -> str:
        if self.seconds is None:
            outcome = "no candidate was right" if self.tried else "not reached in the time given"
        elif not self.winner:
            outcome = f"{_time(self.seconds)}, the default stays"
        elif self.default_seconds is None:
            outcome = f"{_time(self.seconds)}, in place of the excluded default"
        else:
            speedup = self.default_seconds / self.seconds
            outcome = f"{_time(self.default_seconds)} -> {_time(self.seconds)}, {speedup:.2f} times as fast"
        lines = [f"{self.product}: {outcome} ({self.tried} tried)"]
        if self.winner:
            lines.append(f"winner: {self.winner}")
        if len(self.routes) > 1:
            lines.append("by route: " + ", ".join(f"{name} {_time(t)}" for name, t in self.routes.items()))
        lines += [f"excluded: {candidate}: {reason}" for candidate, reason in self.excluded.items()]
        return "\n  ".join(lines)


class Report(list[Result]):
    """A list that prints a paragraph for each result."""

    def __str__(self) -> str:
        return (
            "\n".join(map(str, self)) or "nothing to tune: the call has no matmul, convolution or attention"
        )


def _time(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} us"
