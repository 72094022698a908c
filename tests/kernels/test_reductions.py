"""Reductions, normalizations, top-k, pooling and gathers against NumPy: on views, and past one binding."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, valid_tuple_axes
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special
from support import convolved, normal, weights

import cera_wgpu as cw

equal = np.testing.assert_array_equal
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(scope="module")
def small(open_device):
    return open_device(max_storage_buffer_binding_size=4112, max_compute_workgroups_per_dimension=11)


@pytest.fixture(scope="module")
def gpu(open_device):
    """A device of its own, whose plans are those of a GPU."""
    device = open_device(max_compute_workgroups_per_dimension=999)
    device.executor.profile = replace(device.profile, cpu=False, cores=132)
    return device


def integers(*shape):
    return np.round(3 * normal(*shape))


@settings(max_examples=15)
@given(array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=17), st.data(), st.booleans())
def test_sums_follow_numpy(small, shape, data, keepdims):
    axes, a = data.draw(st.none() | valid_tuple_axes(len(shape))), integers(*shape)
    x, a = cw.array(a, device=small).T, a.T
    equal(cw.sum(x, axes, keepdims).numpy(), a.sum(axes, keepdims=keepdims), strict=True)


@pytest.mark.parametrize("shape", [(3, 40000), (9000, 12), (2, 33333), (1100, 33), (700, 5), (300, 100)])
def test_rows_and_columns_as_on_a_gpu(gpu, shape):
    x = cw.array(a := integers(*shape), device=gpu)
    for axis in 0, 1:
        equal(cw.sum(x, axis), a.sum(axis))
        equal(cw.argmin(x, axis=axis), a.argmin(axis))
        equal(cw.count_nonzero(x, axis=axis), np.count_nonzero(a, axis))
        np.testing.assert_allclose(cw.var(x, axis=axis), a.var(axis, np.float64), 1e-5)
    equal(x - x[0], a - a[0])


def test_reductions_through_several_bindings(small):
    a = integers(7, 30, 41)
    x = cw.array(a.ravel(), device=small).reshape(a.shape)
    np.testing.assert_allclose(cw.mean(x[:, ::-2, 1:], (0, 2)), a[:, ::-2, 1:].mean((0, 2)), 1e-6, 1e-7)
    equal(cw.max(x, 0), a.max(0))
    equal(cw.min(x), a.min())


def test_the_edges_of_reductions():
    a = np.float32([[1, np.nan, 2], [-np.inf, -np.inf, -np.inf], [np.inf, 3, -np.inf]])
    for name in "sum", "max", "min":
        equal(getattr(cw, name)(a, -1), getattr(np, name)(a, -1))
    big = np.int32([2**24 + 1, 2, -(2**31)])
    equal(cw.sum(cw.array(big[:2])).numpy(), np.int32(2**24 + 3), strict=True)
    equal(cw.max(cw.array(big[2:])).numpy(), big[2], strict=True)
    equal(cw.mean(cw.array([1, 2])).numpy(), np.float32(1.5), strict=True)
    equal(cw.mean(np.ones((2, 0)), 1), [np.nan, np.nan])
    assert cw.max(np.ones((0, 2)), 1).shape == (0,)


def layer_norm(x, weight=1, bias=0):
    x = x.astype(np.float64)
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * weight + bias


@pytest.mark.parametrize(("where", "k"), [("device", 7), ("device", 2500), ("gpu", 1200), ("small", 1100)])
def test_normalizations(request, where, k):
    """In registers, in two stages, with 128 threads a row, and by reductions."""
    a, weight, bias = 3 * normal(5, k) + 50, normal(k), normal(k, seed=1).astype(np.float16)
    x = cw.array(a, device=request.getfixturevalue(where))
    np.testing.assert_allclose(
        cw.nn.layer_norm(x[1:], weight, bias), layer_norm(a[1:], weight, bias), atol=3e-5
    )
    a[0, :-1], a[1], a[2, 3], a[3, -1] = -np.inf, -np.inf, np.nan, np.inf
    x, expected = cw.array(a, device=x.device), special.softmax(np.float64(a), -1)
    np.testing.assert_allclose(cw.nn.softmax(x), expected, 1e-5)
    np.testing.assert_allclose(cw.nn.log_softmax(x), np.log(expected), 1e-5, 1e-6)


def test_softmax_along_another_axis_and_of_a_view():
    a = normal(4, 7, 3)
    x = cw.array(a)
    np.testing.assert_allclose(cw.nn.softmax(x, 1), special.softmax(a, 1), 1e-5)
    np.testing.assert_allclose(cw.nn.softmax(x.mT[::-1]), special.softmax(a.mT[::-1], -1), 1e-5)
    assert cw.nn.softmax(np.ones((0, 3)), 0).shape == (0, 3)


@pytest.mark.parametrize(("n", "k"), [(9, 9), (9, 0), (500, 3), (500, 500), (1300, 70)])
def test_topk_is_a_stable_sort(small, n, k):
    a = integers(3, n)
    a[0, [2, 7]], a[1, :2] = np.nan, (np.inf, -np.inf)
    expected = np.argsort(-np.nan_to_num(np.float64(a), nan=np.inf), stable=True)[:, :k]
    values, places = cw.nn.topk(cw.array(a, device=small), k)
    equal(places.numpy(), np.int32(expected), strict=True)
    equal(values, np.take_along_axis(a, expected, -1))


def test_topk_of_integers():
    values, places = cw.nn.topk(cw.array([2**24, -5, 2**24 + 1]), 3)
    assert (values.tolist(), places.tolist()) == ([2**24 + 1, 2**24, -5], [2, 0, 1])


def test_take_along_axis(small):
    a, indices = integers(6, 50, 9), np.random.default_rng(0).integers(-50, 50, (1, 70, 9))
    x = cw.array(a, device=small)[:, ::-1]
    equal(cw.take_along_axis(x, indices, 1), np.take_along_axis(a[:, ::-1], indices, 1))
    y = cw.take_along_axis(x[0, :, 0], cw.array([50, -51, -1], device=small))
    equal(y, [np.nan, np.nan, a[0, 0, 0]])


def test_concat(small):
    a = integers(40, 31)
    x = cw.array(a, device=small)
    equal(cw.concat([x[:, 1:], np.float16(a[:, :2]), x[:, :0], x], -1), np.hstack([a[:, 1:], a[:, :2], a]))
    equal(cw.concat([x[:1], x]), np.vstack([a[:1], a]))
    equal(cw.concat([cw.array([2**24 + 1]), [3]]).numpy(), np.int32([2**24 + 1, 3]), strict=True)


@pytest.mark.parametrize(
    ("window", "stride", "padding"), [((3, 3), (2, 2), (1, 1)), ((40, 30), (1, 9), (0, 4))]
)
def test_pooling(small, window, stride, padding):
    a = integers(2, 2, 33, 41)
    a[1, 1, 5, 5] = np.nan
    x, a = cw.array(a, device=small).mT, a.mT
    for pool, reduce, fill in (cw.nn.max_pool2d, np.max, -np.inf), (cw.nn.avg_pool2d, np.mean, 0):
        padded = np.pad(a, ((0, 0), (0, 0), *zip(padding, padding)), constant_values=fill)
        windows = sliding_window_view(padded, window, (2, 3))[:, :, :: stride[0], :: stride[1]]
        np.testing.assert_allclose(pool(x, window, stride, padding), reduce(windows, (4, 5)), 1e-5, 1e-6)


def test_conv2d_adds_a_residual_after_the_activation(small):
    x, w, residual = integers(2, 2, 20, 19), integers(3, 2, 3, 3), integers(2, 3, 17, 18)
    expected = np.maximum(convolved(x, w), 0)
    for addend in residual.mT.copy(), residual.mT[0, :, :, :1]:
        y = cw.conv2d(
            cw.array(x, device=small), w, activation="relu", residual=cw.array(addend.mT, device=small).mT
        )
        equal(y, expected + addend)


def test_conv2d_with_a_quantized_weight(small):
    x, (w, values), bias = normal(2, 16, 9, 11), weights("q8_0", 6, 32, device=small), normal(6)
    options = {"stride": (1, 2), "padding": (1, 0), "dilation": (2, 1), "groups": 2}
    expected = convolved(x, values.reshape(6, 8, 2, 2), bias, **options)
    y = cw.conv2d(x, w, bias, kernel_size=2, residual=expected[0], **options)
    np.testing.assert_allclose(y, expected + expected[0], atol=1e-5 * abs(expected).max())


X = np.ones((2, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cw.sum(X, 2), "axis 2"),
        (lambda: cw.sum(X, 1.0), "1.0"),
        (lambda: cw.max(X[:0]), "empty axis"),
        (lambda: cw.concat([]), "at least one"),
        (lambda: cw.concat([X, X.T]), r"\(2, 3\), \(3, 2\)"),
        (lambda: cw.take_along_axis(X, [0]), r"\(2, 3\) and \(1,\)"),
        (lambda: cw.take_along_axis(X, [[-4]]), "index -4"),
        (lambda: cw.nn.topk(X, 4), "4 values"),
        (lambda: cw.nn.layer_norm(X, bias=X), "bias"),
        (lambda: cw.nn.max_pool2d(X[None], 3), "exceeds"),
        (lambda: cw.nn.avg_pool2d(X[None], 2, padding=2), "half"),
        (lambda: cw.conv2d(X[None], X), "kernel_size"),
        (lambda: cw.conv2d(X[None], X, kernel_size=2), r"\(2, 2\)"),
    ],
)
def test_a_wrong_shape_is_named(call, message):
    with pytest.raises(cw.ShapeError, match=message):
        call()
