import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ACTIVATIONS, as_on_a_gpu, convolved, normal

import cera_wgpu as cw
from cera_wgpu.tuning.reference import row_error


def check(x, w, bias=None, activation=None, **geometry):
    reference = ACTIVATIONS[activation](convolved(x, w, bias, **geometry))
    y = cw.conv2d(x, w, bias, activation=activation, **geometry)
    assert y.shape == reference.shape
    assert row_error(y.numpy().reshape(1, -1), reference.reshape(1, -1), 1.0) <= 1e-5
    return [
        dispatch.variant for dispatch in cw.explain(cw.conv2d, x, w, bias, activation=activation, **geometry)
    ]


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(max_examples=25)
@given(
    st.sampled_from([(1, 1), (3, 2), (6, 17)]),
    st.integers(1, 3),
    pairs(7, 12),
    pairs(1, 3),
    pairs(0, 4),
    pairs(1, 3),
)
def test_any_geometry(channels, groups, size, stride, padding, dilation):
    inputs, outputs = channels
    x, w = normal(2, groups * inputs, *size), normal(groups * outputs, inputs, 3, 2)
    check(x, w, normal(groups * outputs), stride=stride, padding=padding, dilation=dilation, groups=groups)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("inputs", "groups", "variant"), [(1, 24, "direct"), (24, 1, "tiled")])
def test_both_kernels_with_bias_and_activation(inputs, groups, variant, dtype):
    x, w = normal(3, 24, 11, 9), normal(24, inputs, 3, 3).astype(dtype)
    assert check(x, w, normal(24), "silu", padding=(1, 1), groups=groups) == [variant]


def test_the_kernels_that_a_gpu_gets():
    with as_on_a_gpu():
        check(normal(2, 40, 9, 9), normal(70, 40, 3, 3), padding=(1, 1))


def test_one_image_and_a_transposed_view():
    x, w = normal(3, 8, 5), normal(4, 3, 1, 1)
    np.testing.assert_allclose(cw.conv2d(cw.array(x.T).T, w), convolved(x[None], w)[0], atol=1e-5)


def test_same_padding_puts_an_odd_rest_after():
    x, w = normal(1, 2, 6, 7), normal(3, 2, 4, 3)
    reference = convolved(np.pad(x, ((0, 0), (0, 0), (1, 2), (1, 1))), w)
    np.testing.assert_allclose(cw.conv2d(x, w, padding="same"), reference, atol=1e-5)
