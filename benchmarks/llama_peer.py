"""llama.cpp's figures for a model, from each build whose folder is named in the environment."""

import json
import os
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

PREFIXES = {"cuda": "LLAMA_CUDA_PREFIX", "vulkan": "LLAMA_CPP_PREFIX"}


class Build(NamedTuple):
    prefix: str
    options: Mapping[str, Any] = {}  # that every run gets

    def _run(self, program: str, path: Path, options: Mapping[str, Any]) -> str:
        options = {"-m": path, "-fa": 1, "-ngl": 99, **self.options, **options}
        words = [str(word) for option in options.items() for word in option if word is not None]
        command = [f"{self.prefix}/bin/{program}", *words]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def bench(
        self, path: Path, prompts: Sequence[int], new: int, depth: int, repetitions: int
    ) -> dict[tuple[int, int, int], float]:
        """The best tokens/s of the repetitions, by (prompt, new tokens, depth)."""
        options = {"-p": ",".join(map(str, prompts)), "-n": new, "-d": depth, "-r": repetitions, "-o": "json"}
        results = json.loads(self._run("llama-bench", path, options))
        return {(r["n_prompt"], r["n_gen"], r["n_depth"]): float(max(r["samples_ts"])) for r in results}

    def batches(self, path: Path, counts: Sequence[int], prompt: int, new: int) -> dict[int, float]:
        """The better of two runs' tokens/s while decoding, by the number of sequences."""
        options = {"-npp": prompt, "-ntg": new, "-npl": ",".join(map(str, [*counts] * 2))}
        options |= {"-c": max(counts) * (prompt + new + 64), "--output-format": "jsonl"}
        lines = self._run("llama-batched-bench", path, options).splitlines()
        results = [json.loads(line) for line in lines if line.startswith("{")]
        return {count: max(r["speed_tg"] for r in results if r["pl"] == count) for count in counts}

    def start(self, path: Path) -> float:
        """Seconds from the start of a process to its end after a prompt of 32 tokens."""
        start = time.perf_counter()
        self._run("llama-bench", path, {"-p": 32, "-n": 0, "-r": 1, "--no-warmup": None})
        return time.perf_counter() - start


def builds() -> dict[str, Build]:
    return {
        name: Build(os.environ[variable]) for name, variable in PREFIXES.items() if variable in os.environ
    }
