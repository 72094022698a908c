"""The kernels that the benchmark models plan for a DeviceProfile."""

import tempfile
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

from absent import absent, kernels_of, untuned

import cera_wgpu as cw
from benchmarks import model_files
from cera_wgpu.model_ops.sampling import Stages

# Between them: heads of 64, 128 and 256, experts, windows, recurrent layers and five formats.
MODELS = [
    *((name, design.dtype) for name, design in model_files.DESIGNS.items()),
    ("8B", "q4_k_m"),
    ("8B", "mxfp4"),
]
QUICK_MODELS = [("8B", "q4_k_m"), ("1B", "q4_0"), ("Gemma-3-4B", "q4_k_m")]
# The tokens that each sequence of a step brings, and the keys that they see.
STEPS = {
    "1": ([1], 4096),
    "1, early": ([1], 128),
    "8": ([1] * 8, 4096),
    "64": ([64], 64),
    "2048": ([2048], 4096),
}
DECODING = {"1", "1, early", "8"}
_folder = tempfile.TemporaryDirectory()


@cache
def _file(name, dtype):
    path = Path(_folder.name, f"{name}-{dtype}.gguf")
    model_files.write(model_files.DESIGNS[name]._replace(dtype=dtype, tokenizer=False), path, sparse=True)
    return path


def _allocate_only(executor, layout, *_, **__):
    return tuple(executor.allocate(size) for size in layout.shard_bytes())


def planned(profile, models=MODELS, steps=STEPS, **options):
    """Returns each kernel, with the (model, format, step) of each of its uses."""
    uses = {}
    for name, dtype in models:
        device = absent(profile)
        device.pipelines.compiles_ahead = False
        with untuned(), patch("cera_wgpu.formats.transfer.upload", _allocate_only):
            runner = cw.llm.load(_file(name, dtype), context=4096, device=device, **options).engine.runner
            for step, (counts, depth) in steps.items():
                for kernel in kernels_of(partial(runner.trace, counts, depth, Stages(*[True] * 5))):
                    uses.setdefault(kernel, []).append((name, dtype, step))
    return uses
