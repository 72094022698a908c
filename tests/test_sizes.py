"""Tensors larger than a binding and grids larger than an axis: under lowered limits, and at full size."""

from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import (
    PRECISIONS,
    VARIANTS,
    assert_product,
    convolved,
    forced,
    normal,
    rows_for,
    sigmoid,
    weights,
)

import cera_wgpu as cw
from cera_wgpu.formats.table import lookup
from cera_wgpu.tuning.reference import BOUNDS, RandomWeights, matmul_error, row_error

BINDING = 4112  # an odd number of vectors, so that shards end in awkward places
EXAMPLES = 25


@pytest.fixture(scope="module")
def small(open_device):
    return open_device(max_storage_buffer_binding_size=BINDING, max_compute_workgroups_per_dimension=11)


@pytest.fixture(scope="module")
def common(open_device):
    """The limits that most GPUs without a driver of their vendor's have."""
    return open_device(max_storage_buffer_binding_size=128 << 20, max_compute_workgroups_per_dimension=65535)


def integers(*shape):
    """Small enough for every sum of their products to be exact."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float32)


def stored(values, storage, device):
    """The values as a Tensor whose shards follow its rows, its columns, or neither."""
    if storage == "transposed":
        return cw.array(values.T, device=device).T
    if storage == "flat":
        return cw.array(values.ravel(), device=device).reshape(values.shape)
    return cw.array(values, storage, device=device)


storages = st.sampled_from(["f32", "f16", "transposed", "flat"])


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", ["f16", "q4_0"])
def test_every_variant_with_every_operand_in_shards(small, dtype, variant):
    w, values = weights(dtype, 1100, 96, device=small)
    (m,) = rows_for(variant, 13)
    x, bias, residual = normal(m, 96), normal(1100), normal(m, 1100)
    with forced(variant) as precision:
        y = cw.linear(x, w, bias, residual=residual, precision=precision)
    assert len(w.shards) > 1 < len(y.shards)
    assert_product(y.numpy() - bias - residual, x, values, precision)


@settings(max_examples=EXAMPLES)
@given(
    st.sampled_from(["q4_0", "q6_k", "iq4_nl"]),
    st.sampled_from([(), (3,)]),
    st.integers(1, 40),
    st.integers(1, 90),
    st.sampled_from(PRECISIONS),
)
def test_quantized_weights_in_shards(small, dtype, batch, m, n, precision):
    w, values = weights(dtype, *batch, n, 256, device=small)
    x = normal(*(2 * size for size in batch), m, 256)
    assert_product(
        cw.linear(x, w, precision=precision), x, values.repeat(2, 0) if batch else values, precision
    )
    np.testing.assert_array_equal(w.numpy(), values)
    assert w.to_blocks() == RandomWeights(lookup(dtype), w.shape).blocks.tobytes()


@settings(max_examples=EXAMPLES)
@given(
    st.sampled_from([((), ()), ((3,), ()), ((2, 1), (3,))]),
    st.tuples(*[st.sampled_from([1, 5, 38, 70])] * 3),
    storages,
    storages,
)
def test_matmul_in_shards(small, batches, sizes, first, second):
    m, k, n = sizes
    a, b = integers(*batches[0], m, k), integers(*batches[1], k, n)
    np.testing.assert_array_equal(stored(a, first, small) @ stored(b, second, small), a @ b)


@pytest.mark.parametrize(
    ("first", "second"), [((2, 300), (300, 12)), ((300,), (300, 12)), ((9, 5, 20), (9, 20, 12))]
)
def test_a_transposed_matrix_in_shards_is_not_copied(small, first, second):
    a, b = integers(*first), integers(*second)
    x, w = cw.array(a, device=small), cw.array(b, device=small)
    assert len(w.shards) > 2
    assert "copy" not in [dispatch.variant for dispatch in cw.explain(cw.matmul, x, w)]
    np.testing.assert_array_equal(x @ w, a @ b)


def test_the_epilogue_comes_once_in_a_sum_through_shards(small):
    x, w, bias = integers(2, 300), integers(12, 300), integers(12)
    y = cw.linear(x, stored(w, "transposed", small), bias, activation="relu", residual=-bias)
    np.testing.assert_array_equal(y, np.maximum(x @ w.T + bias, 0) - bias)


@pytest.mark.parametrize("storage", ["f32", "f16", "transposed"])
def test_sums_longer_than_a_binding(small, storage):
    x, w, bias = integers(3, 2500), integers(2, 2500), integers(2)
    xs, ws = stored(x, storage, small), stored(w, "flat", small)
    y = cw.linear(xs, ws, bias, activation="relu", residual=-bias)
    np.testing.assert_array_equal(y, np.maximum(x @ w.T + bias, 0) - bias)
    np.testing.assert_array_equal(xs.reshape(-1) @ x.ravel(), (x * x).sum())
    np.testing.assert_allclose(cw.swiglu(xs, ws, w), (x @ w.T) ** 2 * sigmoid(x @ w.T), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("m", [1, 19])
@pytest.mark.parametrize("other", ["q8_0", "f16"])
def test_swiglu_with_weights_whose_shards_end_apart(small, other, m, precision):
    (gate, gates), (up, ups) = weights("q4_0", 100, 256, device=small), weights(other, 100, 256, device=small)
    x = normal(m, 256)
    expected = x @ gates.T * sigmoid(x @ gates.T) * (x @ ups.T)
    assert row_error(cw.swiglu(x, gate, up, precision=precision).numpy(), expected) <= 3 * BOUNDS[precision]


def pairs(least, most):
    return st.tuples(*[st.integers(least, most)] * 2)


@settings(max_examples=EXAMPLES)
@given(
    st.sampled_from([(1, 4, 30, 31), (3, 2, 9, 40), (2, 6, 20, 20), (1, 2, 3, 1500), (1, 2, 700, 3)]),
    st.sampled_from([2, 16]),
    st.sampled_from([(1, 1), (3, 3)]),
    st.fixed_dictionaries(
        {"stride": pairs(1, 3), "padding": pairs(0, 4), "dilation": pairs(1, 2), "groups": st.integers(1, 2)}
    ),
    st.sampled_from(["f32", "transposed", "flat"]),
)
def test_conv2d_in_shards(small, shape, outputs, window, options, storage):
    assume(all(size + 2 * pad > 4 for size, pad in zip(shape[2:], options["padding"])))
    x, w, bias = (
        integers(*shape),
        integers(outputs, shape[1] // options["groups"], *window),
        integers(outputs),
    )
    y = cw.conv2d(stored(x, storage, small), w, bias, **options)
    np.testing.assert_array_equal(y, convolved(x, w, bias, **options))


def test_conv2d_with_filters_in_shards(small):
    x, w = integers(2, 20, 5, 6), integers(33, 20, 3, 3)
    np.testing.assert_array_equal(cw.conv2d(x, stored(w, "flat", small)), convolved(x, w))


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16", "q4_0", "iq4_nl", "transposed", "flat"])
def test_take_in_shards(small, dtype):
    if dtype in ("transposed", "flat"):
        w = stored(values := integers(150, 96), dtype, small)
    else:
        w, values = weights(dtype, 150, 96, device=small)
    indices = np.random.default_rng(0).integers(0, 150, (3, 15))
    np.testing.assert_array_equal(cw.take(w, indices), values[indices])
    y = cw.take(w, cw.array([149, 150, -1, 0], device=small)).numpy()
    np.testing.assert_array_equal(y, [values[149], values[0] * np.nan, values[0] * np.nan, values[0]])


def test_take_with_indices_in_shards(small):
    w, indices = integers(600, 2), np.random.default_rng(0).integers(0, 600, (40, 50))
    np.testing.assert_array_equal(cw.take(w, stored(indices, "transposed", small)), w[indices])


@settings(max_examples=EXAMPLES)
@given(st.sampled_from([(3000,), (3, 1100), (57, 61), (5, 21, 23)]), st.data(), storages, storages)
def test_sums_products_and_reshapes_in_shards(small, shape, data, first, second):
    a, b = integers(*shape), integers(*(data.draw(st.sampled_from([size, 1])) for size in shape))
    x, y = stored(a, first, small), stored(b, second, small)
    np.testing.assert_array_equal(x + y, a + b)
    np.testing.assert_array_equal(x.T * y.T, a.T * b.T)
    np.testing.assert_array_equal(x.T.reshape(3, -1), a.T.reshape(3, -1))
    assert x.T.to_blocks() == x.numpy().T.tobytes()


@pytest.mark.parametrize(
    "limits",
    [{"max_compute_invocations_per_workgroup": 128}, {"max_compute_workgroup_storage_size": 6144}],
    ids=["threads", "workgroup memory"],
)
def test_smaller_workgroups(open_device, limits):
    w, values = weights("q4_0", 70, 256, device=open_device(**limits))
    for m, precision in (1, "fast"), (130, "exact"):
        assert_product(cw.linear(normal(m, 256), w, precision=precision), normal(m, 256), values, precision)


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"max_compute_invocations_per_workgroup": 16}, "16 threads"),
        ({"max_compute_workgroup_storage_size": 64}, "64 bytes"),
        ({"max_compute_workgroups_per_dimension": 1}, "exceeds the device's 1 along"),
        ({"max_storage_buffer_binding_size": 256}, "256"),
    ],
)
def test_limits_too_low_for_any_kernel(open_device, limits, message):
    with pytest.raises(cw.LimitError, match=message):
        cw.linear(normal(300, 64), weights("q4_0", 300, 64, device=open_device(**limits))[0])


def huge(*shape):
    return np.broadcast_to(np.float32(1), shape)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cw.array(huge(2**31)), "32-bit"),
        (lambda: cw.quantize(huge(2**20, 2**20), "f16"), "32-bit"),
        (lambda: cw.quantize(huge(2**30, 2**30), "q4_0"), "out of memory"),
        (lambda: cw.linear(huge(2**16, 2**16), huge(1, 2**16)), "32-bit"),
        (lambda: cw.matmul(huge(50000, 1), huge(1, 50000)), r"\(50000, 50000\)"),
        (lambda: cw.array([[1.0], [2.0]]) * huge(2**30), "32-bit"),
        (lambda: cw.take(huge(1, 2**16), np.zeros(2**15, int)), "32-bit"),
        (lambda: cw.conv2d(huge(1, 1, 1), huge(1, 1, 1, 1), padding=2**15), "32-bit"),
        (lambda: cw.conv2d(huge(1, 1, 1), huge(1, 1, 1, 1), padding=2**31, stride=2**31), "32-bit"),
        (lambda: cw.array([]).reshape(0, 2**31), "32-bit"),
        (lambda: cw.from_blocks(b"", "f32", (0, *[2**30] * 3)), "32-bit"),
        (lambda: cw.array(1.0).reshape([1] * 65), "64 axes"),
    ],
)
def test_past_the_limits_nothing_is_launched(device, call, message):
    hits = device.pipelines.hits
    with pytest.raises(cw.LimitError, match=message):
        call()
    assert device.pipelines.hits == hits


def test_what_must_fit_one_binding(small):
    with pytest.raises(cw.LimitError, match=f"8 rows of 512 q8_0 .* {BINDING}"):
        weights("q8_0", 1, 512, device=small)
    with pytest.raises(cw.LimitError, match=f"a row of 1100 .* {BINDING}"):
        cw.take(cw.array(integers(2, 1100), device=small), [0])
    with pytest.raises(cw.LimitError, match=f"a row of 2048 .* {BINDING}"):
        x = cw.array(integers(1, 2048), "f16", device=small)
        cw.nn.normed_linear(x, integers(2048), cw.quantize(x, "q1_0"), precision="fast")
    with pytest.raises(cw.LimitError, match=f"one output .* {BINDING}"):
        cw.conv2d(cw.array(integers(1, 40, 40), device=small), integers(1, 1, 2, 2), dilation=39)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow
def test_a_quarter_of_a_million_rows(common, variant):
    w, values = weights("q4_0", 262145, 32, device=common)
    with forced(variant) as precision:
        y = cw.linear(normal(1, 32), w, precision=precision).numpy()
    room = 3 * BOUNDS[precision] * np.linalg.norm(normal(1, 32)) * np.linalg.norm(values, axis=1) / 32**0.5
    assert (abs(y - normal(1, 32) @ values.T) <= room).all()


@pytest.mark.parametrize("variant", [None, "few_row"])
def test_a_batch_of_65536(common, variant):
    a, b = integers(65536, 2, 4), integers(65536, 4, 2)
    with forced(variant) if variant else nullcontext():
        np.testing.assert_array_equal(cw.array(a, device=common) @ b, a @ b)


def test_weights_past_128_mib(common):
    random, x = RandomWeights(lookup("q8_0"), (30841, 4096)), normal(1, 4096)
    w = cw.from_blocks(random.blocks, "q8_0", random.shape, device=common)
    assert len(w.shards) == 2
    for precision in PRECISIONS:
        y = cw.linear(x, w, precision=precision).numpy()
        assert np.count_nonzero(y) == y.size
        for rows in np.s_[:256], np.s_[::101], np.s_[-256:]:
            assert matmul_error(y[:, rows], x, random.values(rows)) <= BOUNDS[precision]
    ends = [0, 30839, 30840]
    np.testing.assert_array_equal(cw.take(w, ends), random.values(ends))


@pytest.mark.slow
def test_an_output_past_128_mib_and_2_to_the_24_elements_is_exact(common):
    x, w = integers(683, 12), integers(49152, 12)
    y, expected = cw.linear(x, cw.array(w, device=common)), x @ w.T
    assert len(y.shards) == 2
    assert np.array_equal(y + w[:, 0], expected + w[:, 0])
    assert np.array_equal(y @ w[:, :1], expected @ w[:, :1])


def test_a_convolution_past_128_mib(common):
    x, w = np.tile(integers(1, 1, 5800, 10), 580), integers(1, 1, 2, 1)
    y = cw.conv2d(cw.array(x, device=common), w)
    assert len(y.shards) == 2
    assert np.array_equal(y, x[..., :-1, :] * w[0, 0, 0] + x[..., 1:, :] * w[0, 0, 1])


@pytest.mark.parametrize("m", [1, 17])
@pytest.mark.slow
def test_dense_sums_of_a_million_products(m):
    """Mesa 22 silently ends a thread's loops after 65535 trips."""
    k = 1 << 20
    x = cw.array(np.ones((m, k), np.float16))
    assert (cw.linear(x, x).numpy() == k).all()


@pytest.mark.parametrize(("channels", "window"), [(1 << 14, (1, 1)), (1 << 13, (2, 1)), (1 << 16, (4, 4))])
@pytest.mark.slow
def test_convolutions_with_long_sums(channels, window):
    x = np.ones((1, channels, *window), np.float32)
    assert cw.conv2d(x, x).numpy().item() == x.size
