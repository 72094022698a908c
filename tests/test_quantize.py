"""The quantizers, against ggml's own blocks and on values at the edges of each format."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support import DATA, DTYPES, assert_product, normal

import cera_wgpu as cw
from cera_wgpu.formats import quantizers
from cera_wgpu.formats.table import lookup
from cera_wgpu.tuning.reference import dequantize

pytestmark = pytest.mark.filterwarnings("error")

AS_GGML = ["bf16", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q1_0", "q2_0", "mxfp4", "tq1_0", "tq2_0"]
SEARCHED = ["q4_k", "q5_k", "q6_k"]
MADE = AS_GGML + SEARCHED
F16_SCALED = [dtype for dtype in MADE if dtype not in ("bf16", "mxfp4")]


@pytest.fixture(scope="module")
def ggml():
    with np.load(DATA / "ggml_blocks.npz") as file:
        return dict(file)


def restored(values, dtype):
    """The values after quantizing, by gguf's dequantizer."""
    format, w = lookup(dtype), cw.quantize(values, dtype)
    assert (w.dtype, w.shape) == (dtype, values.shape)
    blocks = np.frombuffer(w.to_blocks(), np.uint8).reshape(-1, format.block_bytes)
    return dequantize(blocks, format).reshape(values.shape).astype(np.float64)


def rms(values):
    return np.sqrt(np.mean(np.square(values, dtype=np.float64)))


def sample(kind):
    rng, shape = np.random.default_rng(0), (64, 1024)
    return {
        "normal": lambda: rng.standard_normal(shape),
        "heavy-tailed": lambda: rng.standard_t(3, shape),
        "uniform": lambda: rng.uniform(-1, 1, shape),
        "positive": lambda: rng.standard_normal(shape) + 5,
        "negative": lambda: rng.standard_normal(shape) - 5,
        "small": lambda: rng.standard_normal(shape) * 1e-3,
        "ternary": lambda: rng.integers(-1, 2, shape),
        "ramp": lambda: np.linspace(-1, 1, 64 * 1024).reshape(shape),
    }[kind]().astype(np.float32)


# The RMS errors of Q4_K, Q5_K and Q6_K by ggml_quantize_chunk of llama.cpp b9222, with no importance matrix.
GGML_ERRORS = {
    "normal": (7.143e-02, 3.627e-02, 1.777e-02),
    "heavy-tailed": (1.601e-01, 8.092e-02, 4.392e-02),
    "uniform": (3.163e-02, 1.596e-02, 7.647e-03),
    "positive": (1.225e-01, 6.090e-02, 5.288e-02),
    "negative": (7.396e-02, 3.878e-02, 5.290e-02),
    "small": (7.161e-05, 3.720e-05, 2.023e-05),
    "ternary": (3.726e-04, 6.671e-04, 4.403e-03),
    "ramp": (2.575e-03, 2.548e-03, 1.299e-03),
}


@pytest.mark.parametrize("dtype", ["f32", "f16", *AS_GGML])
def test_bytes_are_ggmls(ggml, dtype):
    assert cw.quantize(ggml["source"], dtype.upper()).to_blocks() == ggml[f"{dtype}.blocks"].tobytes()


@pytest.mark.parametrize("dtype", SEARCHED)
def test_error_on_real_weights_is_no_more_than_ggmls(ggml, dtype):
    source = ggml["source"]
    assert rms(restored(source, dtype) - source) <= rms(ggml[f"{dtype}.values"] - source)


@pytest.mark.parametrize("kind", GGML_ERRORS)
def test_error_is_near_ggmls_on_other_distributions(kind):
    values = sample(kind)
    for dtype, error in zip(SEARCHED, GGML_ERRORS[kind]):
        assert rms(restored(values, dtype) - values) <= 1.1 * error, dtype


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_manuals_table_is_true(dtype):
    lines = (Path(__file__).parents[1] / "docs/formats.md").read_text("utf-8").splitlines()
    row = next(line for line in lines if line.startswith(f"| `{dtype}` |"))
    block, size, bits, made, error = (cell.strip() for cell in row.split("|")[2:7])
    format = lookup(dtype)
    assert (int(block), int(size)) == (format.block, format.block_bytes)
    assert float(bits) == 8 * format.block_bytes / format.block
    assert (made == "yes") == (dtype in ("f32", "f16", *MADE))
    if made == "yes":
        values = sample("normal")
        assert rms(restored(values, dtype) - values) / rms(values) == pytest.approx(float(error), rel=0.05)


def test_a_quantized_weight_multiplies():
    w, x = normal(65, 512), normal(3, 512)
    assert_product(cw.linear(x, cw.quantize(w, "q4_k")), x, restored(w, "q4_k"))


@pytest.mark.parametrize("dtype", sorted(set(DTYPES) - {"f32", "f16", *MADE}))
def test_other_formats_point_to_llama_quantize(dtype):
    for rows in 0, 2:
        with pytest.raises(cw.FormatError, match=f"{dtype}.*llama-quantize"):
            cw.quantize(normal(rows, 256), dtype)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", ["f32", "f16", *MADE])
def test_nan_and_infinity_are_refused_with_their_place(dtype, bad):
    values = np.zeros((300, 256), np.float32, order="F")
    values[299, 7] = bad
    with pytest.raises(cw.FormatError, match=rf"NaN or infinity to {dtype}: found {bad} at index \(299, 7\)"):
        cw.quantize(values, dtype)


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16", "q8_0"])
def test_a_tensor_is_checked_like_an_array(dtype):
    values = normal(2, 32)
    assert cw.quantize(cw.array(values), dtype).to_blocks() == cw.quantize(values, dtype).to_blocks()
    with pytest.raises(cw.FormatError, match="NaN"):
        cw.quantize(cw.array(values * np.nan), dtype)


@pytest.mark.parametrize("dtype", F16_SCALED)
def test_an_overflowing_scale_is_refused_with_its_place(dtype):
    values = np.ones((300, 256), np.float32)
    values[299, 7] = -1e10
    with pytest.raises(cw.FormatError, match=rf"-1e\+10 at index \(299, 7\).*overflows.*{dtype}"):
        cw.quantize(values, dtype)


@pytest.mark.parametrize("dtype", MADE)
def test_every_magnitude_is_kept_or_refused(dtype):
    base = normal(256) / np.abs(normal(256)).max()
    usual = rms(restored(base, dtype) - base) / rms(base)
    lone = np.where(np.arange(256) == 9, 1, base * 1e-30)
    for size in [*10.0 ** np.arange(0, 12), 1e19, 1e20, 1e30, 1e37, np.finfo(np.float32).max]:
        for pattern in base, np.abs(base), -np.abs(base), np.ones(256), -np.ones(256), lone, -lone:
            values = (pattern * np.float64(size)).astype(np.float32)
            try:
                result = restored(values, dtype)
            except cw.FormatError:
                assert size > (65504 if dtype in F16_SCALED else 3e38)
            else:
                assert rms(result - values) <= max(4 * usual, 0.02) * rms(values), size


@pytest.mark.parametrize("dtype", MADE)
def test_zeros_stay_zero_and_tiny_values_stay_tiny(dtype):
    assert not restored(np.zeros((2, 256)), dtype).any()
    sizes = 10.0 ** np.arange(-45, -2)[:, None]
    values = (normal(len(sizes), 256) * sizes).astype(np.float32)
    with np.errstate(all="raise"):
        result = restored(values, dtype)
    # Rounding a subnormal scale can double it, and a block's range is twice its largest value.
    assert (np.abs(result) <= 4 * np.abs(values).max(axis=1, keepdims=True)).all()


@pytest.mark.parametrize("dtype", SEARCHED)
def test_a_subnormal_factor_keeps_its_precision(dtype):
    small, usual = normal(4, 256) * np.float32(1e-5), normal(4, 256)
    assert rms(restored(small, dtype) - small) <= 1.5e-5 * rms(restored(usual, dtype) - usual)


def test_bf16_keeps_nan_and_infinity_but_makes_none():
    values = np.array([np.nan, np.inf, -np.inf, 1.0, 2.0**127], np.float32)
    np.testing.assert_array_equal(cw.array(values, "bf16").numpy(), values)
    with pytest.raises(cw.FormatError, match=r"-3.4e\+38 at index \(1,\).*bf16"):
        cw.array([np.inf, -3.4e38], "bf16")


@pytest.mark.parametrize("dtype", MADE)
def test_any_shape(dtype):
    values = normal(2, 3, 256)
    whole = cw.quantize(values, dtype).to_blocks()
    assert cw.quantize(values.reshape(-1), dtype).to_blocks() == whole
    assert cw.quantize(np.asfortranarray(values).astype(">f8"), dtype).to_blocks() == whole
    for shape in (0,), (0, 256), (3, 0), (2, 0, 256):
        empty = cw.quantize(np.zeros(shape), dtype)
        assert (empty.shape, empty.to_blocks()) == (shape, b"")


def test_a_scalar_becomes_bf16_but_no_block():
    assert cw.quantize(1.5, "bf16").numpy() == 1.5
    for values in 1.5, np.ones((32, 33)):
        with pytest.raises(cw.ShapeError, match="multiple of 32"):
            cw.quantize(values, "q4_0")


@pytest.mark.parametrize("dtype", MADE)
def test_chunks_do_not_show_and_the_input_is_untouched(dtype, monkeypatch):
    values = normal(7, 256)
    values.flags.writeable = False
    whole = quantizers.encode(values, lookup(dtype))
    monkeypatch.setattr(quantizers, "CHUNK", 512)
    np.testing.assert_array_equal(quantizers.encode(values, lookup(dtype)), whole)


@pytest.mark.parametrize("dtype", ["q4_0", "q4_k", "q6_k"])
def test_temporaries_are_small(dtype):
    values = normal(1 << 22)
    tracemalloc.start()
    try:
        result = quantizers.encode(values, lookup(dtype))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak - result.nbytes < values.nbytes / 4
