"""A checked Kernel stays in bounds, on Dawn too, which has no checks of its own."""

from pathlib import Path

import numpy as np
import pytest
from support import normal
from test_validation import compilers

import cera_wgpu as cw
from cera_wgpu.runtime.compilers import bounds, own_source

SAXPY = (Path(__file__).parents[1] / "examples/own_kernel_spirv.spv").read_bytes()
WILD = """
var<storage, read> x: array<vec2<f32>>;
var<storage, read_write> y: array<f32>;
var<workgroup> staged: array<array<f32, 3>, 2>;
const TABLE = array(1.0, 2.0);
const ONE = TABLE[1 - 1];
@compute @workgroup_size(4)
fn main(@builtin(local_invocation_index) i: u32) {
    var own = array<i32, 5>();
    let pointer = &x;
    if i >= p.y_size { return; }  // x[] in a comment
    workgroupBarrier();
    staged[p.far][i32(p.far)] = x[p.far][p.far] + pointer[p.far].x + (*pointer) [own[p.far]].y;
    own[p.far] = i32(staged[i][p.far]);
    y[p.far + i] = y[p.far + i] + f32(own[p.far - 1u]) * 0.0;
    y[i] = x[i / 2u][i % 2u] * p.by * ONE;
}
"""


def test_each_index_is_clamped_to_its_own_length():
    def error_of(code):
        try:
            compilers()[0].create_shader_module(code="enable chromium_disable_uniformity_analysis;" + code)
        except Exception as error:
            return str(error)
        return ""

    def clamp(index, last):
        return f"[clamp(u32({index}), 0u, {last})]"

    code = bounds.clamped(own_source.from_wgsl(WILD, {"far": "u32", "by": "f32"}, ("size",)).code, error_of)
    assert not error_of(code)
    for expected in (
        f"staged{clamp('p.far', '1u')}{clamp('i32(p.far)', '2u')} =",
        f"x{clamp('p.far', 'arrayLength(&x) - 1u')}{clamp('p.far', '1u')}",
        f"pointer{clamp('p.far', 'arrayLength(pointer) - 1u')}",
        f"(*pointer) {clamp('own' + clamp('p.far', '4u'), 'arrayLength(&(*pointer)) - 1u')}",
    ):
        assert expected in code


def test_a_kernel_with_wild_indices_runs_in_order_with_the_others():
    kernel, x = cw.Kernel(WILD), cw.array(normal(4))

    def twice(x):
        for by in 2.0, 3.0:
            x = kernel(x + 1, shape=64, grid=1, zeroed=True, parameters={"by": by, "far": 1 << 28})[:4]
        return x + 1

    compiled = cw.compile(twice)
    compiled(x + 5)
    for result in twice(x), compiled(x):
        np.testing.assert_allclose(result, ((normal(4) + 1) * 2 + 1) * 3 + 1, rtol=1e-6)
    with pytest.raises(cw.DeviceError, match="missing"):
        cw.Kernel(WILD + "const broken = missing;")(x, shape=4, grid=1, parameters={"by": 1.0, "far": 0})


def test_spirv_is_still_valid_with_its_indices_checked():
    checked = bounds.spirv_clamped(SAXPY)
    compilers()[0].create_shader_module(code=checked)
    before, after = (bounds.spirv.Module(module).by_op for module in (SAXPY, checked))
    assert len(after[bounds.Op.ARRAY_LENGTH]) - len(before[bounds.Op.ARRAY_LENGTH]) == 3
    selected = {operands[1] for operands in after[bounds.Op.SELECT]}
    assert sum(chain[-1] in selected for chain in after[bounds.Op.CHAIN]) >= 3


def test_checked_spirv_that_is_told_too_long_a_length_stays_in_bounds():
    x, parameters = np.arange(64.0), {"count": 64 * 60000, "a": 2.0}
    result = cw.Kernel(SAXPY, checked=True)(x, x, shape=64, grid=60000, parameters=parameters)
    np.testing.assert_array_equal(result[1:-1], 3 * x[1:-1])
