"""Whole models through the public API, beside llama.cpp.

Run as a script, this is our side: a new process for each model and route.
"""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import llama_peer
import numpy as np

import cera_wgpu as cw
from cera_wgpu.llm.generation.drafts import Drafter
from cera_wgpu.llm.speed import decode_rate, prompt_rate, random_ids
from cera_wgpu.runtime import background

DEEP = 16384
START = "start, s"
COLD = {"__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"}  # drivers compile every kernel
NEW_LENGTHS = (3, 7, 13, 20, 45, 70, 100, 150, 230, 300, 700, 1500)
SAMPLERS = {
    "top_p=0.9": {"temperature": 1, "top_p": 0.9},
    "top_k=40, a penalty": {"temperature": 1, "top_k": 40, "repetition_penalty": 1.1},
}
SCHEMA = {
    "type": "array",
    "minItems": 200,
    "items": {
        "type": "object",
        "properties": {"name": {"type": "string", "maxLength": 24}, "age": {"enum": [*range(100)]}},
        "required": ["name", "age"],
        "additionalProperties": False,
    },
}

Figures = dict[str, float]


class Tests(NamedTuple):
    """What is measured on a model, beside the greedy decoding of one sequence."""

    prompts: tuple[int, ...] = (512,)
    sequences: tuple[int, ...] = ()
    deep: bool = False  # decoding and a prompt of 512, after DEEP tokens
    options: bool = False  # samplers and a schema
    start: bool = False
    draft: str | None = None  # a smaller model, whose random weights always guess wrong
    without_dawn: bool = False  # as well


_ALL = Tests((32, 128, 512, 4096), (4, 16, 64), deep=True, options=True, start=True)
MAIN = {
    "8B": _ALL._replace(draft="1B", without_dawn=True),
    "4B": _ALL._replace(draft="0.6B"),
    "0.6B": _ALL,
    "Qwen3-30B-A3B": _ALL._replace(options=False),
}
OTHERS = dict.fromkeys(("Gemma-3-4B", "LFM2-1.2B", "Qwen3.5-4B"), Tests())
LATENT_AND_MAMBA = {"GLM-4.7-Flash": Tests(deep=True), "Granite-4.0-H-Micro": Tests(sequences=(16,))}
TESTS = MAIN | OTHERS | LATENT_AND_MAMBA


def rows(paths: dict[str, Path], names: Iterable[str]) -> Iterator[dict[str, Any]]:
    for name in names:
        tests, path = TESTS[name], paths[name]
        figures = {"ours": in_a_process("speeds", name, path)}
        if tests.start:  # by now the driver's cache has the kernels
            figures["ours"] |= in_a_process("start", name, path)
            figures["ours"] |= in_a_process("cold start", name, path, **COLD)
        if tests.without_dawn:
            figures["wgpu"] = in_a_process("speeds", name, path, CERA_WGPU_ROUTE="unchecked")
        for peer, build in llama_peer.builds().items():
            # Vulkan's first run compiles shaders, and the GPU's clock falls meanwhile.
            runs = [llama(build, tests, path) for _ in range(2 if peer == "vulkan" else 1)]
            figures[peer] = {test: (min if test == START else max)(r[test] for r in runs) for test in runs[0]}
        for test in figures["ours"]:
            found = {who: round(values[test], 3) for who, values in figures.items() if test in values}
            yield {"model": name, "test": test} | found


def in_a_process(part: str, name: str, path: Path, **settings: str) -> Figures:
    """A cache folder beside the model keeps tuning results out."""
    settings["CERA_WGPU_CACHE"] = str(path.parent / "cache")
    command = [sys.executable, __file__, part, name, str(path), str(time.time())]
    return dict(json.loads(subprocess.check_output(command, env=os.environ | settings)))


def name_of(prompt: int, new: int, depth: int) -> str:
    return (f"pp{prompt}" if prompt else f"tg{new}") + f" at {depth}" * bool(depth)


def llama(build: llama_peer.Build, tests: Tests, path: Path) -> Figures:
    longest_first = sorted({4096, *tests.prompts}, reverse=True)  # which brings the GPU's clock up
    rates = build.bench(path, longest_first, 128, 0, 3)
    if tests.deep:
        rates |= build.bench(path, [512], 128, DEEP, 2)
    figures = {name_of(*test): rate for test, rate in rates.items()}
    if tests.sequences:
        batches = build.batches(path, tests.sequences, 128, 64)
        figures |= {f"{count} sequences": rate for count, rate in batches.items()}
    if tests.start:
        figures[START] = build.start(path)
    return figures


def best(rate: Callable[[], float], repetitions: int) -> float:
    return max(rate() for _ in range(repetitions))


def start(path: Path, started: float, cold: bool) -> Figures:
    device = cw.default_device()
    idle = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model = cw.llm.load(path, device=device)
    model.generate(random_ids(model, 32), 1)
    if not cold:
        return {START: time.time() - started}
    return {
        "cold start, s": time.time() - started,
        "memory while loading, MiB": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - idle) / 1024,
        "worst stall, s": max(n / prompt_rate(model, n) - n / prompt_rate(model, n) for n in NEW_LENGTHS),
    }


def speeds(tests: Tests, path: Path) -> Figures:
    device = cw.default_device()
    model = cw.llm.load(path, device=device)
    if not np.isfinite(model.logits([1, 2, 3])).all():
        raise RuntimeError("the model's logits are not finite")
    background.wait()  # for the kernels that are being compiled ahead

    figures = {"tg128": best(partial(decode_rate, model, 128), 4)}
    for tokens in tests.prompts:
        figures[name_of(tokens, 0, 0)] = best(partial(prompt_rate, model, tokens), 2 if tokens > 512 else 8)
    for count in tests.sequences:
        figures[f"{count} sequences"] = best(partial(decode_rate, model, 64, 128, count), 2)
    if tests.deep:
        figures[name_of(512, 0, DEEP)] = best(partial(prompt_rate, model, 512, DEEP), 2)
        figures[name_of(0, 128, DEEP)] = best(partial(decode_rate, model, 128, DEEP), 2)

    def under_schema() -> float:
        began = time.perf_counter()
        (reply,) = model.complete([[1]], 256, schema=SCHEMA)
        return len(reply.ids) / (time.perf_counter() - began)

    if tests.options:
        for label, options in SAMPLERS.items():
            figures[label] = best(partial(decode_rate, model, 128, **options), 2)
        figures["a JSON schema"] = best(under_schema, 2)
    if tests.draft and device.route == "dawn":
        small = cw.llm.load(path.with_stem(tests.draft), context=1024, device=device)
        drafted = cw.llm.load(path, context=1024, device=device, draft=small)
        background.wait()
        figures["a wrong draft"] = best(partial(decode_rate, drafted, 256), 2)
        drafter = drafted.engine.drafter = Drafter(lambda prompts, _: [[5, 6, 7, 8]])
        drafter.note = lambda *_: None  # so that it never pauses
        figures["steps with 4 guesses"] = best(partial(decode_rate, drafted, 64), 2)
    return figures


if __name__ == "__main__":
    part, name, file, launched = sys.argv[1:]
    path = Path(file)
    print(
        json.dumps(
            speeds(TESTS[name], path) if part == "speeds" else start(path, float(launched), "cold" in part)
        )
    )
