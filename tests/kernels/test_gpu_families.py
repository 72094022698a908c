"""The kernels that each GPU family's budgets lead to, run for their values on this device."""

from dataclasses import replace

import pytest
from attending import attention_as_on_a_gpu
from support import ACTIVATIONS, assert_product, normal, weights
from test_paged_attention import check

import cera_wgpu as cw
from cera_wgpu.ops.launch import forcing
from cera_wgpu.planning import defaults
from cera_wgpu.runtime.families import FAMILIES, Sizes
from cera_wgpu.selftest.layers import layer_cases
from cera_wgpu.selftest.run import run
from cera_wgpu.tuning.reference import BOUNDS, row_error

BUDGETS = [sizes for _, sizes in FAMILIES if sizes.registers] + [Sizes()]


@pytest.fixture(params=BUDGETS, ids=lambda sizes: sizes.family)
def sizes(request, device):
    if device.profile.cpu and not request.config.getoption("--gpu-tiles"):
        pytest.skip("a GPU's tiles compile slowly on a CPU, which runs them with --gpu-tiles")
    return vars(request.param)


@pytest.mark.parametrize("m", [1, 4, 8, 16, 64, 2048])
def test_matmuls(device, sizes, m):
    """Each kernel is chosen for a layer of an 8B model, and runs on a small and ragged one."""
    gpu = replace(device.profile, **sizes, cpu=False)
    (w, values), (up, up_values) = (weights("q6_k", 141, 1280, seed=seed) for seed in range(2))
    x = normal(min(m, 150), 1280) / float(values.std() * 1280**0.5)
    for profile in dict.fromkeys([gpu, replace(gpu, matrix=None)]):

        def as_for_8b(problem, _, profile=profile):
            return defaults.choose(replace(problem, m=m, n=14336, k=4096), profile)

        with forcing(as_for_8b):
            for precision in BOUNDS:
                assert_product(cw.linear(x, w, precision=precision), x, values, precision)
            gated = cw.swiglu(x, w, up, precision="fast").numpy()
        assert row_error(gated, ACTIVATIONS["silu"](x @ values.T) * (x @ up_values.T)) <= 3 * BOUNDS["fast"]


@pytest.mark.parametrize(("dtype", "size"), [("f16", 64), ("f16", 128), ("q8_0", 128), ("f32", 256)])
def test_attention(sizes, dtype, size):
    with attention_as_on_a_gpu(**sizes):
        check(dtype, 8, 2, size, rotary=size, steps=[(600, 0, 9), (1, 1, 1), (1, 0, 0)])


def test_the_delta_rule(device, sizes):
    gpu = cw.Device()
    gpu.executor.profile = replace(device.profile, **sizes, cpu=False)
    (outcome,) = run([case for case in layer_cases() if case.row == "delta_rule"], gpu)
    assert outcome.passed, outcome.detail
