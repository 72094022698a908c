"""8B with rank-16 adapters on every projection, beside the same model without. Weights are random.

python benchmarks/lora.py [--model 8B] [--folder FOLDER] [--profile]
"""

import argparse
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import model_files
import numpy as np

import cera_wgpu as cw
from cera_wgpu.io.gguf import open_gguf
from cera_wgpu.llm.speed import decode_rate, prompt_rate
from cera_wgpu.runtime import background

RANK, NAMES = 16, ("a", "b", "c", "d")
CASES = {
    "1 sequence": (1, partial(decode_rate, tokens=128)),
    "16 sequences": (16, partial(decode_rate, tokens=64, depth=128, sequences=16)),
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="8B", choices=model_files.DESIGNS)
    parser.add_argument("--folder", type=Path, help="keeps the model's file for other runs")
    parser.add_argument("--profile", action="store_true", help="also time each kernel")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        path = model_files.written([args.model], args.folder or Path(scratch))[args.model]
        write_adapter(path, adapter := Path(scratch, "adapter.gguf"))
        # A step in which no sequence names an adapter is the base model's.
        model = cw.llm.load(path, context=4096, lora=dict.fromkeys(NAMES, adapter))
    assert isinstance(model, cw.llm.Model)
    background.wait()
    print("| Case | Without, tokens/s | With | Share |\n|---|---|---|---|")
    for name, (count, rate) in CASES.items():
        calls = [partial(rate, model, lora=lora) for lora in (None, (NAMES * count)[:count])]
        plain, adapted = np.max([[call() for call in calls] for _ in range(4)][1:], axis=0)
        print(f"| {name} | {plain:.0f} | {adapted:.0f} | {adapted / plain:.0%} |", flush=True)
    for count, lora in product((1, 16) * args.profile, (None, NAMES * 4)):
        with cw.profile(model.device) as times:
            decode_rate(model, 16, sequences=count, lora=lora and lora[:count])
        print(f"{count} sequences, {'with' if lora else 'without'} adapters\n{times}")


if __name__ == "__main__":
    main()
