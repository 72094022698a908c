"""GPU time for each kernel."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from cera_wgpu.kernels.matmul import Matmul
from cera_wgpu.runtime.device import Device
from cera_wgpu.runtime.executor import Step
from cera_wgpu.runtime.pipelines import logger
from cera_wgpu.runtime.timestamps import timed
from cera_wgpu.tensor import resolve_device


@dataclass(frozen=True)
class KernelTime:
    kernel: str
    calls: int
    seconds: float


@dataclass
class Profile:
    """`rows` is filled when the block ends, the slowest kernel first. It prints as a table."""

    rows: list[KernelTime] = field(default_factory=list)

    def __str__(self) -> str:
        width = max((len(row.kernel) for row in self.rows), default=6)
        total = sum(row.seconds for row in self.rows) or 1.0
        lines = [f"{'kernel':{width}} {'calls':>7} {'µs a call':>10} {'total ms':>10} {'share':>6}"]
        for row in self.rows:
            times = (
                f"{row.seconds / row.calls * 1e6:10.1f} {row.seconds * 1e3:10.3f} {row.seconds / total:6.1%}"
            )
            lines.append(f"{row.kernel:{width}} {row.calls:7} {times}")
        return "\n".join(lines)


@contextmanager
def profile(device: Device | None = None) -> Iterator[Profile]:
    """Gives a Profile of the block's launches, timed by timestamp queries.

    Each launch gets its own pass, which slows the host.
    """
    result = Profile()
    with timed(resolve_device(device).stream) as times:
        yield result
    if times and not any(seconds for _, seconds in times):
        logger.warning("this driver's timestamps are all zero, so the profile has only the counts of calls")
    spans: dict[str, list[float]] = {}
    for step, seconds in times:
        spans.setdefault(_label(step), []).append(seconds)
    rows = [KernelTime(label, len(values), sum(values)) for label, values in spans.items()]
    result.rows = sorted(rows, key=lambda row: -row.seconds)


def _label(step: Step) -> str:
    shader = step.pipeline.shader
    words = [shader.variant]
    if isinstance(shader, Matmul):
        words += ["+".join(weight.format.name for weight in shader.form.weights), shader.arithmetic]
    if shader.tile:
        words.append("x".join(map(str, shader.tile)))
    return f"{' '.join(words)}, grid {'x'.join(map(str, step.grid))}"
