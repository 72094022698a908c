"""Whole models through the public API, beside llama.cpp's Vulkan back end.

Run as a script, this is our side: a new process for each model and route, with empty caches of its own.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import llama_peer
import numpy as np

import cera_wgpu as cw
from cera_wgpu.llm.speed import decode_rate, prompt_rate, random_ids
from cera_wgpu.runtime import background

DEEP = 16384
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
    depths: tuple[int, ...] = ()  # of a prompt of 512
    deep_decoding: bool = False
    options: bool = False  # samplers and a schema
    start: bool = False
    draft: str | None = None  # a smaller model, whose random weights always guess wrong
    default_route: bool = False  # as well as `dawn`

    @property
    def context(self) -> int:
        return max(self.depths, default=2048) + 2048


_ALL = Tests((32, 128, 512, 4096), (4, 16, 64), (DEEP,), options=True, start=True)
DENSE = {
    "8B": _ALL._replace(depths=(4096, 8192, DEEP), deep_decoding=True, draft="1B", default_route=True),
    "4B": _ALL._replace(draft="0.6B"),
    "0.6B": _ALL._replace(sequences=()),
}
OTHERS = {
    "Qwen3-30B-A3B": Tests(sequences=(16,)),
    **dict.fromkeys(("Gemma-3-4B", "LFM2-1.2B", "Qwen3.5-4B"), Tests()),
}
TESTS = DENSE | OTHERS


def rows(paths: dict[str, Path], names: Iterable[str]) -> Iterator[dict[str, Any]]:
    for name in names:
        tests, path = TESTS[name], paths[name]
        figures = {"llama": llama(tests, path), "dawn": in_a_process("speeds", name, path, "fastest")}
        if tests.default_route:
            figures["ours"] = in_a_process("speeds", name, path, "unchecked")
        if tests.start:
            figures["dawn"] |= in_a_process("start", name, path, "fastest")
        yield from as_rows(name, figures)


def as_rows(name: str, figures: dict[str, Figures]) -> Iterator[dict[str, Any]]:
    for test in figures["dawn"]:
        found = {who: round(values[test], 3) for who, values in figures.items() if test in values}
        yield {"model": name, "test": test} | found


def in_a_process(part: str, name: str, path: Path, route: str) -> Figures:
    with tempfile.TemporaryDirectory() as cache:
        settings = {"CERA_WGPU_CACHE": cache, "CERA_WGPU_ROUTE": route} | llama_peer.COLD
        command = [sys.executable, __file__, part, name, str(path), str(time.time())]
        figures: Figures = json.loads(subprocess.check_output(command, env=os.environ | settings))
    return figures


def _name(prompt: int, new: int, depth: int) -> str:
    return (f"pp{prompt}" if prompt else f"tg{new}") + f" at {depth}" * bool(depth)


def llama(tests: Tests, path: Path) -> Figures:
    longest_first = sorted({4096, *tests.prompts}, reverse=True)  # which brings the GPU's clock up
    rates = llama_peer.llama_bench(path, longest_first, 128, [0], 8)
    if tests.depths:
        rates |= llama_peer.llama_bench(path, [512], 0, tests.depths, 2)
    if tests.deep_decoding:
        rates |= llama_peer.llama_bench(path, [0], 128, [DEEP], 2)
    figures = {_name(*test): rate for test, rate in rates.items()}
    if tests.sequences:
        batches = llama_peer.llama_batches(path, tests.sequences, 128, 64)
        figures |= {f"{count} sequences": rate for count, rate in batches.items()}
    if tests.start:
        figures["start, s"] = llama_peer.llama_start(path)
    return figures


def _best(rate: Callable[[], float], repetitions: int) -> float:
    return max(rate() for _ in range(repetitions))


def start(path: Path, started: float) -> Figures:
    device = cw.default_device()
    idle = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model = cw.llm.load(path, device=device)
    model.generate(random_ids(model, 32), 1)
    return {
        "start, s": time.time() - started,
        "memory while loading, MiB": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - idle) / 1024,
        "worst stall, s": max(n / prompt_rate(model, n) - n / prompt_rate(model, n) for n in NEW_LENGTHS),
    }


def speeds(tests: Tests, path: Path) -> Figures:
    device = cw.default_device()
    model = cw.llm.load(path, context=tests.context, device=device)
    if not np.isfinite(model.logits([1, 2, 3])).all():
        raise RuntimeError("the model's logits are not finite")
    background.wait()  # for the kernels that are being compiled ahead

    figures = {"tg128": _best(partial(decode_rate, model, 128), 4)}
    for tokens in tests.prompts:
        figures[_name(tokens, 0, 0)] = _best(partial(prompt_rate, model, tokens), 2 if tokens > 512 else 8)
    for count in tests.sequences:
        figures[f"{count} sequences"] = _best(partial(decode_rate, model, 64, 128, count), 2)
    for depth in tests.depths:
        figures[_name(512, 0, depth)] = _best(partial(prompt_rate, model, 512, depth), 2)
    if tests.deep_decoding:
        figures[_name(0, 128, DEEP)] = _best(partial(decode_rate, model, 128, DEEP), 2)

    def under_schema() -> float:
        began = time.perf_counter()
        (reply,) = model.complete([[1]], 256, schema=SCHEMA)
        return len(reply.ids) / (time.perf_counter() - began)

    if tests.options:
        for label, options in SAMPLERS.items():
            figures[label] = _best(partial(decode_rate, model, 128, **options), 2)
        figures["a JSON schema"] = _best(under_schema, 2)
    if tests.draft and device.route == "dawn":
        small = cw.llm.load(path.with_stem(tests.draft), context=1024, device=device)
        drafted = cw.llm.load(path, context=1024, device=device, draft=small)
        background.wait()
        figures["a wrong draft"] = _best(partial(decode_rate, drafted, 256), 2)
        drafter = drafted.engine.drafter
        drafter._model, drafter.note = lambda prompts, _: [[5, 6, 7, 8]], lambda *_: None
        figures["steps with 4 guesses"] = _best(partial(decode_rate, drafted, 64), 2)
    return figures


if __name__ == "__main__":
    part, name, file, launched = sys.argv[1:]
    path = Path(file)
    print(json.dumps(start(path, float(launched)) if part == "start" else speeds(TESTS[name], path)))
