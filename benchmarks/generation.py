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
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

PROMPTS, DEPTHS, DEEP, SEQUENCES = (32, 128, 512, 4096), (2048, 4096, 8192, 16384), 16384, (4, 16, 64)
NEW_LENGTHS = (3, 7, 13, 20, 45, 70, 100, 150, 230, 300, 700, 1500)
CONTEXT = DEEP + 2048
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
DRAFTS = {"8B": "1B", "4B": "0.6B"}  # random weights, so their guesses are always wrong

Figures = dict[str, float]


def rows(folder: Path) -> Iterator[dict[str, Any]]:
    import models

    paths = {name: folder / f"{name}.gguf" for name in models.SHAPES}
    with ProcessPoolExecutor() as pool:
        list(pool.map(partial(models.write, vocabulary=True), models.SHAPES.values(), paths.values()))
    os.sync()
    for name, path in paths.items():
        figures = {"llama": _llama(name, path)}
        for who, route in ("dawn", "fastest"), ("ours", "unchecked"):
            settings = {"CERA_WGPU_CACHE": tempfile.mkdtemp(dir=folder), "CERA_WGPU_ROUTE": route}
            settings |= models.COLD
            command = [sys.executable, __file__, name, str(path), str(time.time())]
            figures[who] = json.loads(subprocess.check_output(command, env=os.environ | settings))
        for test in figures["dawn"]:
            found = {who: round(values[test], 3) for who, values in figures.items() if test in values}
            yield {"model": name, "test": test} | found


def _name(prompt: int, new: int, depth: int) -> str:
    return (f"pp{prompt}" if prompt else f"tg{new}") + f" at {depth}" * bool(depth)


def _llama(name: str, path: Path) -> Figures:
    import models

    if name == "1B":
        return {_name(*test): rate for test, rate in models.llama_bench(path, [512], 128, [0], 4).items()}
    rates = models.llama_bench(path, PROMPTS, 128, [0], 4) | models.llama_bench(path, [512], 128, [DEEP], 2)
    if name == "8B":
        rates |= models.llama_bench(path, [512], 0, DEPTHS[:-1], 2)
    figures = {_name(*test): rate for test, rate in rates.items()}
    figures |= {
        f"{count} sequences": rate for count, rate in models.llama_batches(path, SEQUENCES, 128, 64).items()
    }
    return figures | {"start, s": models.llama_start(path)}


def _best(rate: Callable[[], float], repetitions: int) -> float:
    return max(rate() for _ in range(repetitions))


def _ours(name: str, path: Path, started: float) -> Figures:
    import numpy as np

    import cera_wgpu as cw
    from cera_wgpu.llm.speed import decode_rate, prompt_rate, random_ids

    device = cw.default_device()
    idle = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model = cw.llm.load(path, context=CONTEXT, device=device)
    model.generate(random_ids(model, 32), 1)
    start = {"start, s": time.time() - started}
    start["memory while loading, MiB"] = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - idle) / 1024
    start["worst stall, s"] = max(n / prompt_rate(model, n) - n / prompt_rate(model, n) for n in NEW_LENGTHS)
    if not np.isfinite(model.logits([1, 2, 3])).all():
        raise RuntimeError("the model's logits are not finite")

    figures = {"tg128": _best(partial(decode_rate, model, 128), 4)}
    for tokens in [512] if name == "1B" else PROMPTS:
        figures[_name(tokens, 0, 0)] = _best(partial(prompt_rate, model, tokens), 2 if tokens > 512 else 8)
    if name == "1B":
        return figures
    for label, options in SAMPLERS.items():
        figures[label] = _best(partial(decode_rate, model, 128, **options), 2)
    for count in SEQUENCES:
        figures[f"{count} sequences"] = _best(partial(decode_rate, model, 64, 128, count), 2)
    for depth in DEPTHS if name == "8B" else [DEEP]:
        figures[_name(512, 0, depth)] = _best(partial(prompt_rate, model, 512, depth), 2)
    figures[_name(0, 128, DEEP)] = _best(partial(decode_rate, model, 128, DEEP), 2)

    def under_schema() -> float:
        start = time.perf_counter()
        (reply,) = model.complete([[1]], 256, schema=SCHEMA)
        return len(reply.ids) / (time.perf_counter() - start)

    figures["a JSON schema"] = _best(under_schema, 2)
    if name in DRAFTS and device.route == "dawn":
        small = cw.llm.load(path.with_stem(DRAFTS[name]), context=1024, device=device)
        drafted = cw.llm.load(path, context=1024, device=device, draft=small)
        figures["a wrong draft"] = _best(partial(decode_rate, drafted, 256), 2)
        drafter = drafted._engine.drafter
        drafter._model, drafter.note = lambda prompts, _: [[5, 6, 7, 8]], lambda *_: None
        figures["steps with 4 guesses"] = _best(partial(decode_rate, drafted, 64), 2)
    return figures | start


if __name__ == "__main__":
    print(json.dumps(_ours(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]))))
