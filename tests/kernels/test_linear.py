import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    ACTIVATIONS,
    PRECISIONS,
    SETTINGS,
    VARIANTS,
    as_on_a_gpu,
    assert_product,
    forced,
    normal,
    rows_for,
    weights,
)

import cera_wgpu as cw
from cera_wgpu.formats.table import lookup
from cera_wgpu.tuning.reference import row_error


@pytest.mark.parametrize("variant", SETTINGS)
@pytest.mark.parametrize("dtype", ["f16", "q4_0", "q2_k"])
def test_other_settings_of_the_bodies(dtype, variant):
    w, values = weights(dtype, 67, 1280)
    with forced(variant) as precision:
        for m in rows_for(variant, 2, 67):
            x = normal(m, 1280)
            assert_product(cw.linear(x, w, precision=precision), x, values, precision)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", ["f32", "f16", "q4_0", "q8_0", "q6_k", "q2_k"])
def test_the_naga_route(open_device, dtype, variant):
    w, values = weights(dtype, 65, 768, device=open_device("naga"))
    with forced(variant) as precision:
        for m in rows_for(variant, 19):
            x = normal(m, 768)
            assert_product(cw.linear(x, w, precision=precision), x, values, precision)
            assert {dispatch.route for dispatch in cw.explain(cw.linear, x, w, precision=precision)} == {
                "naga"
            }


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("m", [1, 3, 40, 130])
def test_the_kernels_that_a_gpu_gets(m, precision):
    w, values = weights("q4_0", 150, 1056)
    x = normal(m, 1056)
    with as_on_a_gpu():
        assert_product(cw.linear(x, w, precision=precision), x, values, precision)


@pytest.mark.parametrize(
    ("dtype", "m", "subgroups", "kernel"),
    [
        ("q4_k", 13, True, ("few_row", 4)),
        ("q4_k", 13, False, ("tiled", 16)),
        ("q8_0", 7, False, ("few_row", 8)),
    ],
    ids=["4 rows at a time", "the 16-row tile", "8 rows at a time"],
)
@pytest.mark.slow
def test_several_rows_on_a_large_weight_as_on_a_gpu(device, dtype, m, subgroups, kernel):
    if not device.profile.int8_dot or subgroups > device.profile.subgroups:
        pytest.skip("needs subgroups and int8 dot products")
    w, values = weights(dtype, 2093, 2304)
    x = normal(m, 2304)
    product = x @ values.T
    with as_on_a_gpu(subgroups=subgroups, matrix=None):
        for operation, operands in (cw.linear, [w]), (cw.swiglu, [w, w]):
            dispatches = cw.explain(operation, x, *operands, precision="fast")
            assert [(each.variant, each.tile[0]) for each in dispatches if each.tile] == [kernel]
        assert_product(cw.linear(x, w, precision="fast"), x, values, "fast")
        gated = cw.swiglu(x, w, w, precision="fast").numpy()
    assert row_error(gated, ACTIVATIONS["silu"](product) * product) <= 3e-2


@pytest.mark.parametrize(("m", "n", "k"), [(1, 896, 4864), (4, 512, 4096), (40, 576, 1536)])
def test_a_small_product_is_one_launch_on_a_gpu(device, m, n, k):
    if not {"subgroups", "int8-dot"} <= set(device.profile.features):
        pytest.skip("needs subgroups and int8 dot products")
    with as_on_a_gpu():
        assert len(cw.explain(cw.linear, normal(m, k), weights("q4_0", n, k)[0], precision="fast")) == 1


@pytest.mark.parametrize(("dtype", "m", "n", "rows"), [("q4_0", 5, 1061, 5), ("f32", 13, 37, 4)])
def test_a_draft_and_a_router_are_one_launch_on_a_gpu(device, dtype, m, n, rows):
    if not {"subgroups", "int8-dot"} <= set(device.profile.features):
        pytest.skip("needs subgroups and int8 dot products")
    x, (w, values) = normal(m, 2880), weights(dtype, n, 2880)
    with as_on_a_gpu():
        (dispatch,) = cw.explain(cw.linear, x, w, precision="fast")
        assert (dispatch.variant, dispatch.tile[0]) == ("few_row", rows)
        assert_product(cw.linear(x, w, precision="fast"), x, values, "fast")


@settings(max_examples=40)
@given(
    st.sampled_from(["f32", "f16", "q4_0", "q6_k"]),
    st.sampled_from(PRECISIONS),
    st.integers(1, 70),
    st.integers(1, 140),
    st.integers(1, 9),
)
def test_any_shape(dtype, precision, m, n, blocks):
    k = blocks * (lookup(dtype).block if lookup(dtype).quantized else 11)
    w, values = weights(dtype, n, k)
    x = normal(m, k)
    assert_product(cw.linear(x, w, precision=precision), x, values, precision)


@pytest.mark.parametrize("variant", [*VARIANTS, "gemv-split", "tiled-split-double"])
def test_bias_activation_and_residual_in_every_body(variant):
    w, _ = weights("q8_0", 70, 512)
    (m,) = rows_for(variant, 19)
    x, bias, residual = normal(m, 512) / 16, normal(70).astype(np.float16), normal(m, 70)
    with forced(variant) as precision:
        product = cw.linear(x, w, precision=precision).numpy().astype(np.float64)
        y = cw.linear(x, w, bias, activation="gelu", residual=residual, precision=precision)
    np.testing.assert_allclose(y, ACTIVATIONS["gelu"](product + bias) + residual, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(activation):
    x = np.linspace(-30, 30, 601, dtype=np.float32)[:, None]
    y = cw.linear(x, np.ones((1, 1)), activation=activation)
    np.testing.assert_allclose(y, ACTIVATIONS[activation](x.astype(np.float64)), rtol=1e-5, atol=1e-6)


def test_a_vector_gives_a_vector():
    w, values = weights("q4_0", 70, 64)
    x = normal(64)
    bias, residual = normal(70), normal(70, seed=1)
    y = cw.linear(x, w, bias, residual=residual)
    assert y.shape == (70,)
    assert row_error(y.numpy(), values @ x + bias + residual) <= 1e-5


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("m", [1, 20])
@pytest.mark.parametrize("kind", ["f16", "bf16", "transposed"])
def test_other_kinds_of_x(kind, m, precision):
    w, values = weights("q4_0", 64, 96)
    x = cw.array(normal(96, m)).T if kind == "transposed" else cw.array(normal(m, 96), kind)
    assert_product(cw.linear(x, w, precision=precision), x.numpy(), values, precision)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", ["f16", "q4_k"])
def test_groups_of_matrices_share_a_weight(dtype, variant):
    w, values = weights(dtype, 2, 2, 13, 256)
    (m,) = rows_for(variant, 3)
    x = normal(2, 2 if m == 1 else 6, m, 256)
    with forced(variant) as precision:
        y = cw.linear(x, w, precision=precision)
    assert_product(y, x, values.repeat(x.shape[1] // 2, axis=1), precision)


@pytest.mark.parametrize(("xs", "ws"), [((6, 4), (3, 2)), ((6, 4), (2,)), ((6, 4), (3, 1)), ((2, 3), ())])
def test_grouped_broadcast_with_an_epilogue(xs, ws):
    w, values = weights("q8_0", *ws, 9, 32)
    x, bias, residual = normal(*xs, 2, 32), normal(9), normal(*xs, 2, 9)
    values = values.reshape((1,) * (2 - len(ws)) + values.shape)
    for axis in range(2):
        values = values.repeat(xs[axis] // values.shape[axis], axis=axis)
    np.testing.assert_allclose(
        cw.linear(x, w, bias, residual=residual), x @ values.mT + bias + residual, atol=1e-4
    )


def test_a_new_batch_size_compiles_nothing(device):
    w, _ = weights("q4_0", 64, 64)
    cw.linear(normal(33, 64), w)
    hits, misses = device.pipelines.hits, device.pipelines.misses
    for m in 34, 35, 35:
        cw.linear(normal(m, 64), w)
    assert (device.pipelines.hits, device.pipelines.misses) == (hits + 3, misses)


@pytest.mark.parametrize(("m", "variant"), [(1, "gemv"), (2, "few_row"), (16, "few_row"), (100, "tiled")])
def test_explain_names_the_body(device, m, variant):
    (dispatch,) = cw.explain(cw.linear, normal(m, 64), weights("q4_0", 64, 64)[0])
    assert (dispatch.variant, dispatch.route) == (variant, device.route)
    assert len(dispatch.tile) == len(dispatch.grid) == 3
    assert "@compute" in dispatch.wgsl
    assert variant in str(dispatch)


@pytest.mark.parametrize("dtype", ["f32", "f16", "q4_0"])
@pytest.mark.parametrize("m", [1, 40])
def test_no_alias_of_a_vector_is_built_without_arguments(dtype, m):
    """naga's HLSL for that does not compile, which would show only on DX12."""
    (dispatch,) = cw.explain(cw.linear, normal(m, 64), weights(dtype, 64, 64)[0])
    aliases = re.findall(r"alias (\w+) = vec", dispatch.wgsl)
    assert aliases and not [name for name in aliases if f"{name}()" in dispatch.wgsl]
