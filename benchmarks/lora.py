"""A model with rank-16 adapters on every projection, beside the same model without."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import cera_wgpu as cw
from cera_wgpu.io.gguf import open_gguf
from cera_wgpu.llm.speed import decode_rate, prompt_rate
from cera_wgpu.runtime import background

RANK, NAMES = 16, ("a", "b", "c", "d")
CASES = {
    "1 sequence": (1, partial(decode_rate, tokens=128)),
    "16 sequences, with four adapters": (16, partial(decode_rate, tokens=64, depth=128, sequences=16)),
    "A prompt of 512": (1, partial(prompt_rate, tokens=512)),
}


def write_adapter(model: Path, path: Path) -> None:
    metadata, entries = open_gguf(model)
    rng, tensors = np.random.default_rng(0), {}
    for name, entry in entries.items():
        if name.startswith("blk.") and len(entry.shape) == 2:
            shapes = {"a": (RANK, entry.shape[1]), "b": (entry.shape[0], RANK)}
            tensors |= {
                f"{name}.lora_{k}": rng.standard_normal(s, np.float32) / 100 for k, s in shapes.items()
            }
    keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": float(RANK)}
    cw.save_gguf(path, tensors, keys | {"general.architecture": metadata["general.architecture"]})


def rows(path: Path) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as scratch:
        write_adapter(path, adapter := Path(scratch, "adapter.gguf"))
        # A step in which no sequence names an adapter is the base model's.
        model = cw.llm.load(path, context=4096, lora=dict.fromkeys(NAMES, adapter))
    with model:
        background.wait()
        for name, (count, rate) in CASES.items():
            calls = [partial(rate, model, lora=lora) for lora in (None, (NAMES * count)[:count])]
            plain, adapted = np.max([[call() for call in calls] for _ in range(6)][1:], axis=0)
            yield {"case": name, "without": round(plain, 1), "with": round(adapted, 1)}
