"""llama.cpp's figures for a model. LLAMA_CPP_PREFIX is where it is installed."""

import json
import os
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

COLD = {"__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"}  # drivers compile every kernel


def _llama(program: str, path: Path, options: Mapping[str, Any], environment: Mapping[str, str] = {}) -> str:
    command = [f"{os.environ['LLAMA_CPP_PREFIX']}/bin/{program}", "-m", str(path), "-fa", "1", "-ngl", "99"]
    command += [str(word) for option in options.items() for word in option if word is not None]
    return subprocess.run(
        command, env={**os.environ, **environment}, capture_output=True, text=True, check=True
    ).stdout


def llama_bench(
    path: Path, prompts: Sequence[int], new: int, depths: Sequence[int], repetitions: int
) -> dict[tuple[int, int, int], float]:
    """The best tokens/s of the repetitions, by (prompt, new tokens, depth)."""
    options = {"-p": ",".join(map(str, prompts)), "-n": new, "-r": repetitions, "-o": "json"}
    results = json.loads(_llama("llama-bench", path, options | {"-d": ",".join(map(str, depths))}))
    return {(r["n_prompt"], r["n_gen"], r["n_depth"]): float(max(r["samples_ts"])) for r in results}


def llama_batches(path: Path, counts: Sequence[int], prompt: int, new: int) -> dict[int, float]:
    """The better of two runs' tokens/s while decoding, by the number of sequences."""
    options = {
        "-npp": prompt,
        "-ntg": new,
        "-npl": ",".join(map(str, [*counts] * 2)),
        "--output-format": "jsonl",
    }
    lines = _llama(
        "llama-batched-bench", path, options | {"-c": max(counts) * (prompt + new + 64)}
    ).splitlines()
    results = [json.loads(line) for line in lines if line.startswith("{")]
    return {count: max(r["speed_tg"] for r in results if r["pl"] == count) for count in counts}


def llama_start(path: Path) -> float:
    """Seconds from the start of a process to its end after a prompt of 32 tokens."""
    start = time.perf_counter()
    _llama("llama-bench", path, {"-p": 32, "-n": 0, "-r": 1, "--no-warmup": None}, COLD)
    return time.perf_counter() - start
