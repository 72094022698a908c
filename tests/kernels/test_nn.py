"""RMS norm, RoPE, softmax and argmax against float64."""

import numpy as np
import pytest
from support import ACTIVATIONS, PRECISIONS, assert_product, normal, normed, rotated, weights

import cera_wgpu as cw
from cera_wgpu.tuning.reference import BOUNDS, row_error

LLAMA3 = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}


@pytest.mark.parametrize("shape", [(1,), (3, 2, 33), (2, 4096), (0, 4)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_rms_norm(shape, dtype):
    x, gains = (9000 * normal(*shape)).astype(dtype), normal(shape[-1]).astype(dtype)
    np.testing.assert_allclose(cw.nn.rms_norm(x, gains, eps=0.5), normed(x, gains, 0.5), rtol=2e-6)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("m", [1, 5])
def test_a_norm_ahead_of_a_product(device, m, precision):
    (gate, g), (up, u) = weights("q4_0", 300, 544), weights("q4_0", 300, 544, seed=1)
    x, gains = 50 * normal(m, 544), 0.1 + normal(544) / 50
    h = normed(x, gains, 100.0)
    options = {"eps": 100.0, "precision": precision}
    assert_product(
        cw.nn.normed_linear(x, gains, gate, normal(300), **options) + -normal(300), h, g, precision
    )
    y = cw.nn.normed_swiglu(x, gains, gate, up, **options).numpy()
    assert row_error(y, ACTIVATIONS["silu"](h @ g.T) * (h @ u.T)) <= 3 * BOUNDS[precision]
    if m == 1 and precision == "fast" and device.profile.subgroups and device.profile.int8_dot:
        assert len(cw.explain(cw.nn.normed_swiglu, x, gains, gate, up, **options)) == 1


def llama3(frequencies):
    wavelengths = 2 * np.pi / frequencies
    smooth = (8192 / wavelengths - 1) / (4 - 1)
    between = (1 - smooth) * frequencies / 8 + smooth * frequencies
    return np.where(
        wavelengths < 8192 / 4, frequencies, np.where(wavelengths > 8192, frequencies / 8, between)
    )


@pytest.mark.parametrize("pairing", ["adjacent", "halves"])
@pytest.mark.parametrize(
    ("scaling", "change"),
    [
        (None, lambda f: f),
        ({"type": "linear", "factor": 4}, lambda f: f / 4),
        ({"type": "llama3", **LLAMA3}, llama3),
        ({"type": "divisors", "divisors": range(1, 33)}, lambda f: f / np.arange(1, 33)),
    ],
)
def test_rope(pairing, scaling, change):
    rope, x = cw.nn.Rope(64, 500000, pairing=pairing, scaling=scaling), normal(3, 2, 64)
    frequencies = change(500000.0 ** (-np.arange(32) / 32))
    for position in 0, 255, 131069:
        np.testing.assert_allclose(rope(x, position), rotated(x, position, frequencies, pairing), atol=2e-6)


def test_an_unknown_rope_scaling_is_named():
    with pytest.raises(cw.FormatError, match="yarn"):
        cw.nn.Rope(64, scaling={"type": "yarn"})


@pytest.mark.parametrize("shape", [(1,), (2, 3, 77), (2, 150000)])
def test_softmax(shape):
    x = 3 * normal(*shape) + 1000
    x[..., 1::7] = -np.inf
    reference = np.exp(x.astype(np.float64) - x.max(axis=-1, keepdims=True))
    np.testing.assert_allclose(cw.nn.softmax(x), reference / reference.sum(-1, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize("shape", [(1,), (2, 3, 77), (3, 1025), (2, 1100000)])
def test_argmax_takes_the_first_of_equals(shape):
    for x in normal(*shape), np.round(normal(*shape)), -np.abs(np.round(normal(*shape))):
        np.testing.assert_array_equal(cw.nn.argmax(x), x.argmax(axis=-1).astype(np.int32), strict=True)


def test_argmax_of_special_values():
    x = np.array([[-np.inf] * 3, [np.inf, np.nan, np.nan], [-0.0, 0.0, -1]], np.float32)
    np.testing.assert_array_equal(cw.nn.argmax(x), [0, 1, 0])


def test_rows_in_several_bindings(open_device):
    x, gains = normal(70, 100), normal(100)
    t = cw.array(x.T, device=open_device(max_storage_buffer_binding_size=4096)).T
    np.testing.assert_allclose(cw.nn.rms_norm(t, gains), normed(x, gains), rtol=2e-6)
    np.testing.assert_array_equal(cw.nn.argmax(cw.nn.softmax(t)), x.argmax(axis=1))
