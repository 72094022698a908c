"""Sweeps prompt lengths, numbers of sequences and depths, to find sizes slower than their neighbours.

A point's `share` is its speed over the one that a straight line between its neighbours' times suggests.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import model_files

import cera_wgpu as cw
from cera_wgpu.llm.speed import decode_rate, prompt_rate
from cera_wgpu.runtime import background

MODELS = "4B", "Qwen3-30B-A3B"
# Kernels and padding change just past the powers of two, so each is followed by a size a little larger.
SIZES = sorted({int(2**i * factor) for i in range(18) for factor in (1, 1.125, 1.5)} | {3, 5, 7})
LONGEST_PROMPT, MOST_SEQUENCES, SHALLOWEST, DEEPEST = 32768, 128, 128, 131072


def curve(sizes: Sequence[int], seconds: Callable[[int], float], passes: int) -> Iterator[dict[str, Any]]:
    """Each point gets its best of several passes, so that a busy moment of the host does not count."""
    times: dict[int, list[float]] = {size: [] for size in sizes}
    for size in [*sizes] * passes:
        if sum(times[size][1:]) < 0.2:  # the first run may have to compile
            times[size].append(seconds(size))
    points = [(size, min(own)) for size, own in times.items()]
    for before, (size, time), after in zip([None, *points], points, [*points[1:], None]):
        row = {"size": size, "ms": round(1e3 * time, 3)}
        if before and after:
            suggested = before[1] + (after[1] - before[1]) * (size - before[0]) / (after[0] - before[0])
            row["share"] = round(suggested / time, 3)
        yield row


def curves(model: cw.llm.Model) -> Iterator[dict[str, Any]]:
    sweeps: dict[str, tuple[int, int, int, Callable[[int], float]]] = {
        "prompt": (1, LONGEST_PROMPT, 12, lambda n: n / prompt_rate(model, n)),
        "sequences": (1, MOST_SEQUENCES, 4, lambda n: n / decode_rate(model, 24, 128, n)),
        "depth": (SHALLOWEST, DEEPEST, 4, lambda n: 1 / decode_rate(model, 24, n)),
    }
    for name, (first, last, passes, seconds) in sweeps.items():
        sizes = [size for size in SIZES if first <= size <= last]
        yield from ({"curve": name} | row for row in curve(sizes, seconds, passes))


def rows(folder: Path) -> Iterator[dict[str, Any]]:
    for name in MODELS:
        design, path = model_files.DESIGNS[name], folder / f"{name}-deep.gguf"
        model_files.write(design._replace(settings=design.settings | {"context_length": 2 * DEEPEST}), path)
        with cw.llm.load(path, context=DEEPEST + 1024) as model:
            background.wait()
            prompt_rate(model, 4096)  # which brings the GPU's clock up
            yield from ({"model": name} | row for row in curves(model))
        path.unlink()
