"""Models that do not fit the GPU, beside llama.cpp with the same memory, and plans beside the driver's count.

Run as a script, this is our side: a new process for each case.
"""

import json
import subprocess
import sys
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import llama_peer
from generation import Figures, best, name_of
from real_weights import cache_counts

import cera_wgpu as cw
from cera_wgpu.llm.loading.files import model_files
from cera_wgpu.llm.speed import decode_rate, prompt_rate, random_ids
from cera_wgpu.runtime import background

DENSE, EXPERTS = "8B", "Qwen3-30B-A3B"
CONTEXT, THREADS = 1024, 8


def _bytes(path: Path, part: str) -> int:
    tensors = model_files(path, None).checkpoint.tensors
    return sum(entry.nbytes for name, entry in tensors.items() if part in name)


def _cases(paths: dict[str, Path]) -> Iterator[tuple[str, str, int, dict[str, int]]]:
    """Yields a model, a label, our `memory`, and llama.cpp's options.

    llama.cpp keeps the embedding on the host. In 2 GiB it gets as many layers of experts as fit beside its
    other weights, and its cache and scratch come on top.
    """
    path = paths[EXPERTS]
    experts, table = _bytes(path, "_exps"), _bytes(path, "token_embd")
    layers = model_files(path, None).checkpoint.config().layers
    resident = ((2 << 30) - (_bytes(path, "") - experts - table)) * layers // experts
    yield EXPERTS, "in 2 GiB", 2 << 30, {"-ncmoe": layers - resident}
    plan = _in_a_process("planned", path)
    rest = plan["bytes"] - table - plan["experts"]
    yield EXPERTS, "no expert on the GPU", rest, {"-ncmoe": layers}
    yield EXPERTS, "half of the experts on the host", rest + experts // 2, {"-ncmoe": layers // 2}

    path = paths[DENSE]
    layers = model_files(path, None).checkpoint.config().layers
    moved = _bytes(path, "token_embd") + _bytes(path, "blk.") // 4
    memory = _in_a_process("planned", path)["bytes"] - moved
    yield DENSE, "a quarter of the layers on the host", memory, {"-ngl": layers * 3 // 4 + 1}


def rows(paths: dict[str, Path]) -> Iterator[dict[str, Any]]:
    for model, case, memory, options in _cases(paths):
        figures = {"ours": _in_a_process("speeds", paths[model], memory)}
        for name, build in list(llama_peer.builds().items())[:1]:
            rates = build._replace(options=options | {"-t": THREADS}).bench(paths[model], [512], 64, 0, 3)
            figures[name] = {name_of(*test): rate for test, rate in rates.items()}
        for test in figures["ours"]:
            found = {who: round(values[test], 3) for who, values in figures.items() if test in values}
            yield {"model": model, "case": case, "memory": memory, "test": test} | found
    for model, context, memory in (DENSE, 8192, 0), (EXPERTS, 32768, 0), (EXPERTS, 8192, 2 << 30):
        yield {"model": model, "context": context} | _in_a_process("peak", paths[model], memory, context)


def _in_a_process(part: str, path: Path, memory: int = 0, context: int = CONTEXT) -> dict[str, Any]:
    command = [sys.executable, __file__, part, str(path), str(memory), str(context)]
    return dict(json.loads(subprocess.check_output(command)))


def planned(path: Path, **options: Any) -> Figures:
    """The bytes of the whole model, and of its experts as the allocator rounds them."""
    tensors, footprint = model_files(path, None).checkpoint.tensors, cw.default_device().footprint
    experts = sum(footprint(entry.nbytes) for name, entry in tensors.items() if "_exps" in name)
    return {"bytes": cw.llm.plan(path, **options).device_bytes[0], "experts": experts}


def speeds(path: Path, **options: Any) -> Figures:
    """At a temperature of 1, since a greedy random model repeats itself and so always hits the cache."""
    model = cw.llm.load(path, **options)
    background.wait()
    rates = [decode_rate(model, 64, temperature=1, seed=seed) for seed in range(4)]
    figures = {"tg64": max(rates)}
    if model.plan.host_bytes and (before := cache_counts(model)).any():
        decode_rate(model, 64, temperature=1, seed=len(rates))
        used, found = cache_counts(model) - before
        figures["hit rate"] = found / used
    return figures | {"pp512": best(partial(prompt_rate, model, 512), 3)}


def peak(path: Path, **options: Any) -> Figures:
    """The most that the driver reports in use while the cache fills, and what it still does after `close`."""
    device, done = cw.default_device(), threading.Event()
    free = [device.memory_free or 0]

    def watch() -> None:
        while not done.wait(0.01):
            free.append(device.memory_free or 0)

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    with cw.llm.load(path, **options) as model:
        plan = model.plan
        for tokens in 1, 20, 100, 700, model.context - 8:
            model.complete([random_ids(model, tokens)], 4)
        model.complete([random_ids(model, 40) for _ in range(128)], 8, temperature=1, top_p=0.9, logprobs=5)
        background.wait()
        done.set()
        watcher.join()
    overhead = free[0] - (device.memory_free or 0)
    sizes = {"plan": plan.device_bytes[0], "host": plan.host_bytes}
    return sizes | {"peak": free[0] - min(free), "overhead": overhead}


if __name__ == "__main__":
    part, file, memory, context = sys.argv[1:]
    measure = {"planned": planned, "speeds": speeds, "peak": peak}[part]
    print(json.dumps(measure(Path(file), memory=int(memory) or None, context=int(context))))
