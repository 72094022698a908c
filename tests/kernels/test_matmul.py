import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from support import PRECISIONS, VARIANTS, as_on_a_gpu, assert_product, forced, normal, rows_for, weights

import cera_wgpu as cw


def integers(*shape):
    """Small integers, whose products are exact."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float32)


@settings(max_examples=60)
@given(
    mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=3, min_side=0, max_side=5),
    st.booleans(),
)
def test_numpys_rules(shapes, transposed):
    a, b = (integers(*shape) for shape in shapes.input_shapes)
    y = (cw.array(a.T).T if transposed else a) @ cw.array(b)
    assert y.shape == shapes.result_shape
    np.testing.assert_array_equal(y, a @ b)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("layout", ["nn", "nt", "tn"])
def test_transposed_operands_need_no_copy(layout, variant):
    (m,) = rows_for(variant, 21)
    x, w = normal(2, 1, m, 37), normal(3, 66, 37).astype(np.float16)
    a = cw.array(x) if layout[0] == "n" else cw.array(x.mT).mT
    b = cw.array(w.mT) if layout[1] == "n" else cw.array(w).mT
    with forced(variant) as precision:
        assert_product(cw.matmul(a, b, precision=precision), x, w, precision)
        assert "copy" not in {
            dispatch.variant for dispatch in cw.explain(cw.matmul, a, b, precision=precision)
        }


@pytest.mark.parametrize(
    ("a", "b", "variants"),
    [
        ((300, 100), (100, 1), ["gemv"]),
        ((1, 100), (100, 300), ["gemv"]),
        ((300, 200), (200, 3), ["few_row"]),
        ((5000, 3, 4), (5000, 4, 2), ["tiny"]),
        ((20, 20000), (20000, 20), ["tiled", "reduce"]),
        ((130, 70), (70, 131), ["tiled"]),
    ],
)
def test_the_shape_chooses_the_body(a, b, variants):
    a, b = normal(*a), normal(*b)
    with as_on_a_gpu():
        assert [dispatch.variant for dispatch in cw.explain(cw.matmul, a, b)] == variants
        assert_product(cw.matmul(a, b), a, b.mT)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("m", [1, 20])
def test_a_quantized_operand_on_either_side(m, precision):
    w, values = weights("q4_0", 2, 70, 64)
    x = normal(m, 64)
    assert_product(cw.matmul(x, w.mT, precision=precision), x, values, precision)
    assert_product(cw.matmul(w, x.T, precision=precision).mT, x, values, precision)


def test_operators_stay_on_the_gpu():
    w, values = weights("q8_0", 70, 64)
    x = normal(3, 64)
    assert isinstance(x @ w.T, cw.Tensor)
    assert_product(x @ w.T, x, values)
    assert_product((w @ x[0]).reshape(1, 70), x[:1], values)


def test_a_quantized_weight_whose_rows_are_apart():
    w, values = weights("q4_0", 9, 3, 32)
    x = normal(3, 2, 32)
    assert_product(cw.linear(x, w.T.mT.T), x, values.transpose(1, 0, 2))
