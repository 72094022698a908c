"""Every format against ggml's own values, and in every kernel body."""

import gc

import numpy as np
import pytest
from support import (
    DATA,
    DTYPES,
    QUANTIZED,
    VARIANTS,
    assert_product,
    bytelike,
    forced,
    normal,
    rows_for,
    weights,
)

import cera_wgpu as cw
from cera_wgpu.formats.table import lookup
from cera_wgpu.tuning.reference import dequantize


@pytest.fixture(scope="module")
def ggml():
    with np.load(DATA / "ggml_blocks.npz") as file:
        return dict(file)


def test_the_formats_are_those_of_ggml(ggml):
    assert sorted(DTYPES) == sorted(name.removesuffix(".blocks") for name in ggml if name.endswith(".blocks"))


@pytest.mark.parametrize("dtype", DTYPES)
def test_values_and_bytes_are_ggmls(ggml, dtype):
    blocks, values = ggml[f"{dtype}.blocks"], ggml[f"{dtype}.values"]
    w = cw.from_blocks(blocks, dtype.upper(), values.shape)
    assert (w.dtype, w.shape, w.nbytes) == (dtype, values.shape, blocks.nbytes)
    assert w.to_blocks() == blocks.tobytes()
    np.testing.assert_array_equal(w.numpy(), values)
    np.testing.assert_array_equal(cw.take(w, [[4, 0], [2, 4]]), values[[[4, 0], [2, 4]]])
    oracle = dequantize(blocks.view(np.uint8).reshape(-1, lookup(dtype).block_bytes), lookup(dtype))
    np.testing.assert_array_equal(oracle.reshape(values.shape), values)


@pytest.mark.parametrize("dtype", QUANTIZED)
def test_random_bytes_with_any_finite_scale(dtype):
    format = lookup(dtype)
    blocks = np.random.default_rng(1).integers(0, 256, (4000, format.block_bytes), np.uint8)
    values = dequantize(blocks, format)
    usable = np.isfinite(values).all(axis=1)
    blocks, values = blocks[usable][:3003], values[usable][:3003]
    w = cw.from_blocks(blocks, dtype, (1001, 3 * format.block))
    assert w.to_blocks() == blocks.tobytes()
    # An offset can cancel a product that was rounded differently, and GPUs may flush f32 subnormals.
    room = 2.0**-22 * np.abs(values).max(axis=1, keepdims=True) * format.offsets + 2.0**-126
    assert (np.abs(w.numpy().reshape(values.shape) - values) <= room).all()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_body(dtype, variant):
    block = max(lookup(dtype).block, 32)
    with forced(variant) as precision:
        w, values = weights(dtype, 130, 17 * block)
        x = normal(*rows_for(variant, 35), 17 * block)
        assert_product(cw.linear(x, w, precision=precision), x, values, precision)
        for n, k in (65, 3 * block), (5, block):
            w, values = weights(dtype, n, k)
            for m in rows_for(variant, 3, 33):
                x = bytelike(m, k)  # which int8 holds without loss, so only f16 may round anything
                y = cw.linear(x, w, precision=precision)
                assert_product(y, x, values, precision if "matrix" in variant else "exact")


@pytest.mark.parametrize("dtype", QUANTIZED)
def test_a_large_weight_takes_little_more_than_its_bytes(device, dtype):
    format = lookup(dtype)
    shape = 129, -(-(1 << 20) // (129 * format.block_bytes)) * format.block
    gc.collect()
    before = device.memory_used
    w = cw.from_blocks(bytes(format.nbytes(shape)), dtype, shape)
    assert w.nbytes <= device.memory_used - before <= 1.1 * w.nbytes
