"""+, *, reshape and take."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from support import normal, weights

import cera_wgpu as cw


@settings(max_examples=40)
@given(mutually_broadcastable_shapes(num_shapes=2, max_dims=4, min_side=0, max_side=5))
def test_add_and_multiply_broadcast(shapes):
    a, b = normal(*shapes.input_shapes[0]), normal(*shapes.input_shapes[1], seed=1).astype(np.float16)
    np.testing.assert_array_equal(cw.array(a.T).T + b, a + b, strict=True)
    np.testing.assert_array_equal(a * cw.array(b), a * b, strict=True)


def test_scalars():
    np.testing.assert_array_equal(2 * cw.array([1.0, 2.0]) + 0.5, [2.5, 4.5])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32])
def test_reshape_follows_the_view(dtype):
    a = (100 * normal(3, 5, 7)).astype(dtype)
    t = cw.array(a)
    np.testing.assert_array_equal(t.reshape(-1, 21), a.reshape(-1, 21), strict=True)
    np.testing.assert_array_equal(t.T.reshape((15, 7)), a.T.reshape(15, 7), strict=True)
    assert t.mT.to_blocks() == a.mT.tobytes()


def test_a_quantized_tensor_reshapes_around_its_last_axis():
    w, values = weights("q4_0", 6, 64)
    np.testing.assert_array_equal(w.reshape(2, -1, 64), values.reshape(2, 3, 64))
    np.testing.assert_array_equal(w.T, values.T)
    with pytest.raises(cw.ShapeError, match="last axis"):
        w.reshape(12, 32)


@pytest.mark.parametrize("dtype", ["f16", "q4_0"])
def test_an_index_out_of_range(dtype):
    w, values = weights(dtype, 5, 32)
    for index in 5, -1:
        with pytest.raises(cw.ShapeError, match=f"index {index} "):
            cw.take(w, [0, index])
    y = cw.take(w, cw.array([4, 5, -1, 0])).numpy()
    np.testing.assert_array_equal(y[[0, 3]], values[[4, 0]])
    assert np.isnan(y[1:3]).all()


def test_take_from_a_transposed_table():
    a = normal(7, 5)
    np.testing.assert_array_equal(cw.take(cw.array(a).T, 3), a.T[3])
