"""Looking at the kernels of a call without running them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from cera_wgpu.runtime.executor import Step
from cera_wgpu.runtime.recording import Recording


@dataclass(frozen=True)
class Dispatch:
    variant: str
    tile: tuple[int, ...]  # (M, N, K) of a matmul kernel
    route: str
    grid: tuple[int, int, int]
    wgsl: str = field(repr=False)

    def __str__(self) -> str:
        tile = f", tile {'x'.join(map(str, self.tile))}" if self.tile else ""
        return f"{self.variant}{tile}, route {self.route}, grid {'x'.join(map(str, self.grid))}"


class Explanation(list[Dispatch]):
    """A list that prints a line for each dispatch."""

    def __str__(self) -> str:
        return "\n".join(map(str, self))


def explain(op: Callable[..., object], /, *args: Any, **kwargs: Any) -> Explanation:
    """Returns the dispatches that `op(*args, **kwargs)` would launch, in order, without running them."""
    recording = Recording(memoizes=False)
    with recording.active():
        op(*args, **kwargs)
    return Explanation(map(_describe, recording.steps))


def _describe(step: Step) -> Dispatch:
    shader, code = step.pipeline.shader, step.pipeline.source.code
    return Dispatch(
        shader.variant, shader.tile, step.pipeline.route, step.grid, code if isinstance(code, str) else ""
    )
