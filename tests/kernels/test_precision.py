"""The precision promise at its edges, in every kernel variant."""

from functools import cache

import gguf
import numpy as np
import pytest
from support import LAYER, PRECISIONS, VARIANTS, assert_product, forced, normal, rows_for, weights

import cera_wgpu as cw
from cera_wgpu.tuning.reference import BOUNDS, row_error

every_variant = pytest.mark.parametrize("variant", VARIANTS)


@cache
def real_layer():
    return {tensor.name: tensor for tensor in gguf.GGUFReader(LAYER).tensors}


def product(variant, x, w, operation=cw.linear):
    """A gemv takes the rows one at a time."""
    with forced(variant) as precision:
        batches = np.split(x, len(x) // rows_for(variant, len(x))[0])
        return np.concatenate(
            [operation(rows, w, precision=precision).numpy() for rows in batches]
        ), precision


@every_variant
@pytest.mark.parametrize("dtype", ["f16", "q4_0", "q8_0", "q6_k"])
def test_a_real_layer_with_its_outliers(dtype, variant):
    stored, x = real_layer()[f"weight.{dtype}"], np.array(real_layer()["input"].data, np.float32)
    values = gguf.dequantize(stored.data, stored.tensor_type).astype(np.float64)
    assert abs(x).max() > 1000 * np.median(abs(x))
    y, precision = product(variant, x, cw.from_blocks(stored.data, dtype, values.shape))
    assert row_error(y, x @ values.T) <= {"exact": 1e-5, "fast": 3e-2}[precision]


@every_variant
@pytest.mark.parametrize("dtype", ["f16", "q4_1", "q6_k"])
def test_huge_and_tiny_rows_side_by_side(dtype, variant):
    w, values = weights(dtype, 64, 256)
    x = normal(7, 256) * np.float32([[1e33], [1e-30], [1e10], [1e-10], [1], [7e4], [0]])
    y, precision = product(variant, x, w)
    assert_product(y, x, values, precision)


@every_variant
def test_the_largest_activations_meet_the_smallest_scales(variant):
    quants = np.random.default_rng(0).integers(0, 256, (64, 32), np.uint8)
    w = cw.from_blocks(b"".join(b"\x01\x00" + row.tobytes() for row in quants), "q8_0", (64, 32))
    x, values = np.sign(normal(2, 32)) * np.finfo(np.float32).max, quants.view(np.int8) * 2.0**-24
    y, precision = product(variant, x, w)
    assert_product(y, x, values, precision)


@every_variant
@pytest.mark.parametrize(
    ("dtype", "data"),
    [
        ("q8_0", np.float16(65504).tobytes() + bytes(32)),
        ("q4_0", np.float16(65504).tobytes() + b"\x88" * 16),
        ("q4_1", np.float16([4096, -61440]).tobytes() + b"\xff" * 16),
        ("mxfp4", b"\xfe" + bytes(16)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_largest_activations_times_zeros_with_a_large_scale_are_finite(dtype, data, variant):
    x = np.stack([np.full(32, np.finfo(np.float32).max), normal(32) * np.float32(1e37)])
    y, _ = product(variant, x, cw.from_blocks(data, dtype, (1, 32)))
    assert np.isfinite(y).all()


@every_variant
@pytest.mark.parametrize(("exponent", "size"), [(127, 2.0**-20), (127, 2.0**-99), (0, 1), (-120, 2.0**120)])
def test_the_whole_range_of_mxfp4_scales(exponent, size, variant):
    blocks = np.random.default_rng(0).integers(0, 256, (64 * 8, 17), np.uint8)
    blocks[:, 0] = 127 + exponent
    blocks[:, 1:] &= 0xBB if exponent == 127 else 0xFF  # a larger code times this scale exceeds f32
    values = gguf.dequantize(blocks, gguf.GGMLQuantizationType.MXFP4).reshape(64, 256)
    x = normal(2, 256) * np.float32(size)
    y, precision = product(variant, x, cw.from_blocks(blocks, "mxfp4", (64, 256)))
    assert_product(y, x, values, precision)


@every_variant
def test_f32_weights_far_outside_the_range_of_f16(variant):
    for size in 1e-30, 1e30:
        x, w = normal(2, 64) / np.float32(size), normal(64, 64) * np.float32(size)
        y, precision = product(variant, x, w)
        assert_product(y, x, w, precision)


@every_variant
@pytest.mark.parametrize(("dtype", "k"), [("q4_0", 96), ("q4_1", 96), ("f16", 33)])
def test_nan_and_infinity_show_in_their_own_row_only(dtype, k, variant):
    w, values = weights(dtype, 65, k)
    x = normal(9, k)
    x[1, 0], x[3, -1], x[5, 0], x[7, -1] = np.nan, -np.nan, np.inf, -np.inf
    y, precision = product(variant, x, w)
    assert_product(y[::2], x[::2], values, precision)
    assert np.isnan(y[[1, 3]]).all()
    assert not np.isfinite(y[[5, 7]]).any()


@every_variant
@pytest.mark.parametrize("dtype", ["q8_0", "f16"])
def test_a_nan_weight_shows_in_its_own_column_only(dtype, variant):
    w, values = weights(dtype, 66, 96)
    data = np.frombuffer(w.to_blocks(), np.float16).reshape(66, -1).copy()
    data[0, 0] = data[-1, -17] = np.nan  # in Q8_0, the scales of the first block and of the last
    y, precision = product(variant, normal(3, 96), cw.from_blocks(data, dtype, w.shape))
    assert np.isnan(y[:, [0, -1]]).all()
    assert_product(y[:, 1:-1], normal(3, 96), values[1:-1], precision)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("activation", ["relu", "gelu", "silu"])
def test_an_activation_lets_nan_through(activation, precision):
    x = np.float32([[np.nan], [-np.nan], [1]])
    y = cw.linear(x, np.ones((1, 1)), activation=activation, precision=precision).numpy()
    assert np.isnan(y).ravel().tolist() == [True, True, False]


@every_variant
@pytest.mark.slow
def test_a_sum_of_a_million_products(variant):
    """All positive, so that a loop cut short or a running sum that stops growing shows."""
    k, rng = 1 << 20, np.random.default_rng(0)
    blocks = rng.integers(0, 128, (2 * k // 32, 34), np.uint8)
    blocks[:, :2] = np.frombuffer(np.float16(0.01).tobytes(), np.uint8)
    values = blocks[:, 2:].reshape(2, k) * np.float64(np.float16(0.01))
    x = rng.random((rows_for(variant, 2)[0], k), np.float32)
    y, precision = product(variant, x, cw.from_blocks(blocks, "q8_0", (2, k)))
    assert row_error(y, x @ values.T) <= BOUNDS[precision]
