"""Tint and naga accept every kernel that the planner can choose, also for GPUs that are not here.

Nothing is launched. Tint comes from Dawn's Null back end, which needs no driver. It is the nearest thing to a
check for Metal.
"""

from functools import cache, partial
from itertools import product
from zlib import crc32

import numpy as np
import pytest
from absent import GPUS, absent, blank, kernels_of
from support import DTYPES, PRECISIONS

import cera_wgpu as cw
from cera_wgpu.formats.table import lookup
from cera_wgpu.kernels.operands import Form, Operand
from cera_wgpu.model_ops.experts import expert_mlp, route
from cera_wgpu.planning import defaults
from cera_wgpu.planning.problem import Problem
from cera_wgpu.runtime import backend
from cera_wgpu.runtime.compilers.own_source import workgroup_types
from cera_wgpu.runtime.source import for_tint, templates

ONE_IN = 4
ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 512)
# These differ most in what they ask of a kernel: offsets, a codebook in workgroup memory, wide scales.
KINDS = ("f32", "f16", "q4_0", "q2_k", "iq1_s", "mxfp4")


@cache
def compilers():
    """A device of Tint's, and one of naga's."""
    dawn = backend.load(True)
    null = dawn._api.GPU()._request_adapter(
        "core", None, False, dawn._ffi.NULL, dawn._lib.WGPUBackendType_Null
    )
    features = ["shader-f16", "subgroups", "subgroup-size-control", "chromium-experimental-subgroup-matrix"]
    return null.sync_wait().request_device_sync(required_features=features), cw.Device(
        route="naga"
    ).stream.device


@cache
def validated(shader):
    """Returns its number of buffers, once both compilers find it valid and no larger than it says."""
    (tint, naga), source = compilers(), shader.source()
    code = source.code
    if types := workgroup_types(code):
        probe = templates().get_template("lib/probe_workgroup.wgsl")
        code += probe.render(types=types, limit=shader.workgroup_bytes)
    tint.create_shader_module(code=for_tint(code))
    needs = {
        "subgroup": "subgroup",
        "enable f16": "shader-f16",
        "subgroup_matrix": "Dawn",
        "@subgroup_size": "Dawn",
    }
    if all(feature in naga.features for word, feature in needs.items() if word in code):
        naga.create_shader_module(code=code)
    return len(source.bindings)


def validate(shader, gpu):
    assert shader.fits(gpu) and validated(shader) <= gpu.storage_buffers


@pytest.fixture
def on_gpus(request):
    """Validates what a function plans on each GPU. The function gets a maker of Tensors without content.

    Unless pytest has --every-kernel, the tests take turns at the GPUs, and keep a sample of the kernels.
    """

    def run(operations):
        gpus, turn, step = list(GPUS.values()), crc32(request.node.name.encode()), 1
        if not request.config.getoption("--every-kernel"):
            gpus, step = [gpus[turn % len(gpus)]], ONE_IN
        for gpu in gpus:
            kernels = kernels_of(partial(operations, partial(blank, absent(gpu))))
            assert kernels
            for kernel in kernels[::-step]:
                validate(kernel, gpu)

    return run


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_format(on_gpus, dtype):
    def operations(blank):
        w = blank(dtype, 14336, 4096)
        for m, precision in product(ROWS, PRECISIONS):
            cw.linear(blank("f32", m, 4096), w, precision=precision)
        cw.take(w, blank("i32", 7))

    on_gpus(operations)


@pytest.mark.parametrize("dtype", KINDS)
def test_fused_matmuls(on_gpus, dtype):
    def operations(blank):
        for m, n, precision in product((1, 4, 16, 64, 512), (64, 4096), PRECISIONS):
            x, gains, w = blank("f32", m, 4096), blank("f32", 4096), blank(dtype, n, 4096)
            cw.linear(
                x, w, blank("f16", n), activation="gelu", residual=blank("f32", m, n), precision=precision
            )
            cw.nn.normed_swiglu(x, gains, w, w, precision=precision)
            cw.nn.normed_linear(x, gains, w, precision=precision)

    on_gpus(operations)


@pytest.mark.parametrize("dtype", KINDS)
def test_experts(on_gpus, dtype):
    def operations(blank):
        w, bias = blank(dtype, 32, 1024, 1024), blank("f32", 32, 1024)
        for m, precision in product((1, 8, 64, 512), PRECISIONS):
            ids, shares = route(blank("f32", m, 32), 4, normalize=True)
            options = {"activation": "swiglu_oai", "gate_bias": bias, "up_bias": bias, "precision": precision}
            expert_mlp(blank("f32", m, 1024), ids, shares, w, w, w, **options)

    on_gpus(operations)


@pytest.mark.parametrize("name", [name for name, gpu in GPUS.items() if gpu.matrix])
@pytest.mark.parametrize("fast", [False, True])
def test_many_rows_get_each_kind_of_matrix_units_in_fast_precision_only(name, fast):
    form = Form(Operand("aligned", lookup("f32")), (Operand("blocks", lookup("q4_k")),))
    choice = defaults.choose(Problem(form, 512, 4096, 4096, 1, fast), GPUS[name])
    assert getattr(choice.kernel, "units", None) == (GPUS[name].matrix if fast else None)


def test_dense_matmuls(on_gpus):
    def operations(blank):
        for (m, n, k), precision in product(
            [(4, 4, 4), (1, 999, 999), (7, 512, 512), (512, 512, 999)], PRECISIONS
        ):
            for a in blank("f32", 3, m, k), blank("f16", k, m).T:
                for b in blank("f32", 3, k, n), blank("bf16", n, k).T:
                    cw.matmul(a, b, precision=precision)

    on_gpus(operations)


def test_general_operations(on_gpus):
    def operations(blank):
        for dtype, k in product(("f32", "f16", "i32"), (3, 768, 8191, 32768, 150000)):
            x, row = blank(dtype, 300, k), blank("f32", k)
            for axis in 0, 1:
                cw.mean(x, axis), cw.max(x, axis)
            cw.nn.layer_norm(x, row, row), cw.nn.log_softmax(x), cw.nn.topk(x, 2)
            cw.concat([x**row, cw.nn.gelu(x)], 1).astype("bf16").T.astype("f16")
            cw.nn.max_pool2d(x[None], 3), cw.nn.avg_pool2d(x[None], 2)
        w = blank("q4_0", 64, 288)
        w[3::2].reshape(-1, 1, 288).astype("f32"), cw.conv2d(blank("f32", 32, 9, 9), w, kernel_size=3)

    on_gpus(operations)


def test_the_array_api(on_gpus):
    def operations(blank):
        for dtype, k in ("f32", 100), ("f16", 8191), ("i32", 150000):
            x = blank(dtype, 300, k)
            for axis in 0, 1:
                cw.var(x, axis), cw.argmin(x, axis), cw.any(x, axis), cw.cumulative_sum(x, axis, dtype="f32")
        cw.tan(x) // cw.linspace(0, 1, k, device=x.device)

    on_gpus(operations)


def test_convolutions(on_gpus):
    def operations(blank):
        for size, groups, outputs in product((1, 3, 7), (1, 64), (64, 256)):
            weight = blank("f32", outputs, 64 // groups, size, size)
            cw.conv2d(
                blank("f32", 8, 64, 56, 56), weight, blank("f32", outputs), padding=size // 2, groups=groups
            )

    on_gpus(operations)


def test_the_rest_of_a_transformer(on_gpus):
    def operations(blank):
        for tokens, size, dtype in product((1, 4, 512), (64, 80, 256), ("f16", "f32")):
            q, k = blank("f32", tokens, 8, size), blank("f32", tokens, 2, size)
            cache, rope = (
                cw.nn.KVCache(2, size, 4096, dtype=dtype, device=q.device),
                cw.nn.Rope(size, device=q.device),
            )
            cw.nn.attention(cache, q, k, k, rope=rope, gains=np.ones((2, size)))
            cache.advance(tokens)
            rope(q)
        for length in (64, 150000):
            x = blank("f32", 3, length)
            cw.nn.argmax(cw.nn.softmax(cw.nn.rms_norm(x + x, blank("f32", length)) * x))

    on_gpus(operations)
