"""Inputs of the kinds that have broken other GPU matmul libraries, in every kernel variant."""

import numpy as np
import pytest
from support import PRECISIONS, VARIANTS, assert_product, forced, normal, rows_for, weights

import cera_wgpu as cw
from cera_wgpu.tuning.reference import BOUNDS, row_error

every_variant = pytest.mark.parametrize("variant", VARIANTS)


def half(value):
    return np.float16(value).tobytes()


def assert_rows(variant, x, w, expected, **options):
    """The row x, alone or 64 times over, gives `expected`."""
    with forced(variant) as precision:
        for m in rows_for(variant, 1, 64):
            y = cw.linear(np.tile(x, (m, 1)), w, precision=precision, **options)
            np.testing.assert_allclose(y, np.tile(expected, (m, 1)), rtol=BOUNDS[precision], atol=1e-30)


@every_variant
@pytest.mark.parametrize("dtype", ["q8_0", "f16"])
@pytest.mark.parametrize(("x", "expected"), [([4096] * 32, 131072), ([1e5] + [0] * 31, 1e5)])
def test_neither_sums_nor_tiles_overflow_f16(x, expected, dtype, variant):
    data = half(1) + b"\x01" * 32 if dtype == "q8_0" else half(1) * 32
    assert_rows(variant, x, cw.from_blocks(data, dtype, (1, 32)), [expected])


ROWS_OF = {  # a block whose weights all equal d
    "q4_0": (32, lambda d: half(d) + b"\x99" * 16),
    "q6_k": (256, lambda d: b"\x11" * 128 + b"\xaa" * 64 + b"\x01" * 16 + half(d)),
    "mxfp4": (32, lambda d: bytes([127] + [{1: 0x22, 2: 0x44, 3: 0x55}[d]] * 16)),
}


@every_variant
@pytest.mark.parametrize("dtype", ROWS_OF)
def test_byte_counts_that_are_no_multiple_of_four(dtype, variant):
    k, block = ROWS_OF[dtype]
    data = block(1) + block(2) + block(3)
    w = cw.from_blocks(data, dtype, (3, k))
    assert len(data) % 4
    assert w.to_blocks() == data
    assert_rows(variant, np.full(k, 32 / k), w, [32, 64, 96])


@every_variant
def test_a_format_is_read_with_its_own_header(variant):
    w = cw.from_blocks(half(1) + half(-3) + bytes(15) + b"\xff", "q4_1", (1, 32))
    assert_rows(variant, np.ones(32), w, [-66])


@every_variant
@pytest.mark.parametrize(("dtype", "expected"), [("q8_0", 4064), ("f16", 32)])
def test_subnormal_halves_are_not_flushed(dtype, expected, variant):
    data = b"\x01\x00" + b"\x7f" * 32 if dtype == "q8_0" else b"\x01\x00" * 32
    assert_rows(variant, np.full(32, 2.0**24), cw.from_blocks(data, dtype, (1, 32)), [expected])


@every_variant
@pytest.mark.parametrize(("dtype", "k"), [("q4_0", 96), ("f16", 33)])
def test_ragged_edges_give_each_row_as_when_run_alone(dtype, k, variant):
    w, values = weights(dtype, 65, k)
    x = normal(65, k)
    with forced(variant) as precision:
        alone = np.array([cw.linear(row, w, precision=precision).numpy() for row in x])
        for m in rows_for(variant, 1, 2, 33, 65):
            y = cw.linear(x[:m], w, precision=precision).numpy()
            assert_product(y, x[:m], values, precision)
            assert row_error(y, alone[:m]) <= BOUNDS["exact"]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_batches_broadcast(precision):
    y = cw.matmul(np.arange(1, 17).reshape(2, 2, 2, 2), np.arange(1, 5).reshape(2, 2, 1), precision=precision)
    assert y.shape == (2, 2, 2, 1)
    assert y.numpy().ravel().tolist() == [5, 11, 39, 53, 29, 35, 95, 109]


@pytest.mark.parametrize("variant", [name for name in VARIANTS if name != "gemv"])
def test_batches_broadcast_in_every_body(variant):
    a, b = np.arange(1, 17).reshape(2, 2, 2, 2), np.arange(1, 5).reshape(2, 2, 1)
    with forced(variant) as precision:
        y = cw.matmul(a, b, precision=precision)
    assert y.numpy().ravel().tolist() == [5, 11, 39, 53, 29, 35, 95, 109]


@every_variant
@pytest.mark.parametrize("activation", ["gelu", "silu"])
def test_activations_do_not_overflow(activation, variant):
    sums = np.array({"gelu": [-13.24, 20.6, -6e4, 6e4], "silu": [-1000, 1000, -6e4, 6e4]}[activation])
    w = cw.from_blocks(b"".join(half(d) + b"\x01" * 32 for d in sums), "q8_0", (4, 32))
    for scale in 1, 1e30:
        expected = np.maximum(sums.astype(np.float16), 0).astype(np.float64) * scale
        assert_rows(variant, np.full(32, scale / 32), w, expected, activation=activation)


@every_variant
@pytest.mark.parametrize(("dtype", "k"), [("q4_0", 96), ("f16", 33)])
def test_nan_left_in_pooled_buffers_stays_out(dtype, k, variant):
    """The fixture also fills every new buffer, and so the padding of each operand, with NaN."""
    (m,) = rows_for(variant, 3)
    stale = [cw.array(np.full(size, np.nan)) for size in (m * k + 1, m * 5, m * k // 4) for _ in range(4)]
    del stale
    w, values = weights(dtype, 5, k)
    with forced(variant) as precision:
        assert_product(cw.linear(normal(m, k), w, precision=precision), normal(m, k), values, precision)


@pytest.mark.parametrize("outputs", [1, 16], ids=["direct", "tiled"])
def test_a_convolution_never_multiplies_a_neighbour_in_place_of_padding(outputs):
    x = np.ones((3, 2, 5, 5), np.float32)
    x[0] = x[2] = x[1, :, :, -1] = np.nan
    y = cw.conv2d(x, np.ones((outputs, 2, 3, 3)), padding=1).numpy()
    assert (y[1, :, :, :3] == 2 * np.outer([2, 3, 3, 3, 2], [2, 3, 3])).all()
    assert np.isnan(y[1, :, :, 3:]).all()
