"""The kernels that the benchmarks plan for a DeviceProfile."""

import tempfile
from functools import cache, partial
from itertools import product
from pathlib import Path
from unittest.mock import patch

from absent import absent, blank, kernels_of, untuned
from support import DTYPES

import cera_wgpu as cw
from benchmarks import model_files
from cera_wgpu.model_ops.expert_cache import ExpertCache
from cera_wgpu.model_ops.experts import expert_mlp
from cera_wgpu.model_ops.low_rank import Factors, adapted_linear
from cera_wgpu.model_ops.sampling import Stages

# Between them: heads of 64, 128 and 256, experts, windows, recurrent layers and five formats.
QUICK_MODELS = [("8B", "q4_k_m", {}), ("1B", "q4_0", {}), ("Gemma-3-4B", "q4_k_m", {})]
MODELS = [
    *((name, design.dtype, {}) for name, design in model_files.DESIGNS.items()),
    ("8B", "q4_k_m", {}),
    ("Qwen3-30B-A3B", "mxfp4", {}),
    *(("GLM-4.7-Flash", "q4_k_m", more) for more in ({"cache": "q8_0"}, {"precision": "exact"})),
    *((*model[:2], more) for model in QUICK_MODELS for more in ({"cache": "q8_0"}, {"precision": "exact"})),
]
LAYERS = 8  # which has each kind of layer, and each format of a mixture
# The tokens that each sequence of a step brings, and the keys that they see.
QUICK_STEPS = {
    "1": ([1], 4096),
    "1, early": ([1], 128),
    "8 sequences": ([1] * 8, 4096),
    "64": ([64], 64),
    "2048": ([2048], 4096),
}
STEPS = QUICK_STEPS | {f"{count} sequences": ([1] * count, 512) for count in (2, 3, 4, 16)}
STEPS |= {str(count): ([count], 512) for count in (6, 32, 512)}
STEPS |= {"1, deep": ([1], 32768)}
_folder = tempfile.TemporaryDirectory()


def planned(profile, quick=False):
    """Returns each kernel, with the name of its first use."""
    uses = {}
    for name, call in [*_models(profile, quick), *_operations(absent(profile), quick)]:
        uses = dict.fromkeys(kernels_of(call), name) | uses
    return uses


@cache
def _file(name, dtype):
    path, design = Path(_folder.name, f"{name}-{dtype}.gguf"), model_files.DESIGNS[name]
    settings = dict(design.settings)
    if isinstance(kv_heads := settings["attention.head_count_kv"], list):
        settings["attention.head_count_kv"] = kv_heads[:LAYERS]
    short = design._replace(layers=LAYERS, settings=settings, dtype=dtype, tokenizer=False)
    model_files.write(short, path, sparse=True)
    return path


def _allocate_only(executor, layout, *_, **__):
    return tuple(executor.allocate(size) for size in layout.shard_bytes())


def _models(profile, quick):
    for name, dtype, options in QUICK_MODELS if quick else MODELS:
        device = absent(profile)
        device.pipelines.compiles_ahead = False
        with untuned(), patch("cera_wgpu.formats.transfer.upload", _allocate_only):
            model = cw.llm.load(_file(name, dtype), context=4096, device=device, memory="1024GiB", **options)
        for step, (counts, depth) in (QUICK_STEPS if quick else STEPS).items():
            call = partial(model.engine.runner.trace, counts, depth, Stages(*[True] * len(Stages._fields)))
            yield " ".join([name, dtype, *options.values(), step]), call


def _operations(device, quick):
    of = partial(blank, device)
    stacks = of("q4_k", 128, 768, 2048), of("q4_k", 128, 768, 2048), of("q6_k", 128, 2048, 768)
    cached = partial(expert_mlp, cache=ExpertCache([*stacks, None, None, None], 32), precision="fast")
    for m in 1, 4:
        operands = of("f32", m, 2048), of("i32", m, 8), of("f32", m, 8), *stacks
        yield f"cached experts {m}", partial(cached, *operands)
    if quick:
        return
    for dtype, m in product(DTYPES, (1, 8, 64, 2048)):
        x, w = of("f32", m, 4096), of(dtype, 14336, 4096)
        yield f"{dtype} {m}", partial(cw.linear, x, w, precision="fast")
    factors = Factors(of("bf16", 4, 32, 4096), of("bf16", 4, 14336, 32), (16, 16))
    for m in 1, 8, 64, 2048:
        operands = of("f32", m, 4096), [of("q4_0", 14336, 4096)] * 2, factors, of("i32", m)
        options = {"norm": of("f32", 4096), "activation": "silu", "precision": "fast"}
        yield f"LoRA {m}", partial(adapted_linear, *operands, **options)
    patches = of("f32", 16, 4096, 72)
    yield "a vision tower", partial(cw.nn.scaled_dot_product_attention, *[patches] * 3, precision="fast")
    x, w = of("f32", 4096, 1152), of("f16", 3456, 1152)
    for n in 3456, 256:
        yield "its matmuls", partial(cw.linear, x, w[:n], of("f32", n), activation="gelu", precision="fast")
    for (batch, m, k), precision in product([(1, 4096, 4096), (32, 512, 64)], ("exact", "fast")):
        a, b = of("f32", batch, m, k), of("f32", batch, k, m)
        yield f"matmul {m}", partial(cw.matmul, a, b, precision=precision)
    for channels, size, groups in (64, 56, 1), (256, 14, 1), (256, 56, 256):
        x, w = of("f32", 8, channels, size, size), of("f32", channels, channels // groups, 3, 3)
        yield f"conv2d {channels}", partial(cw.conv2d, x, w, padding=1, groups=groups)
