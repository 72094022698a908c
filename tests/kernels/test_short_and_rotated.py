"""The matmuls on matrix units for a few rows, and for the many rows of a model's prompt."""

import numpy as np
import pytest
from rotating import rotated_and_rounded
from support import ACTIVATIONS, assert_product, forced, normal, normed, weights

import cera_wgpu as cw
from cera_wgpu.ops.launch import rotating
from cera_wgpu.planning import rotation
from cera_wgpu.tuning.reference import row_error

ROUNDED_TO_F16 = 2e-3


@pytest.mark.parametrize(
    ("variant", "dtype", "m", "k"),
    [
        ("short_matrix", "q4_0", 5, 448),
        ("short_matrix", "q6_k", 11, 256),
        ("short_matrix-split", "q4_1", 13, 416),
        ("short_matrix-split", "iq4_xs", 19, 256),
        ("short_matrix-tall", "q4_k", 27, 512),
    ],
)
def test_a_short_matrix(variant, dtype, m, k):
    x, (w, values), bias = normal(2, m, k), weights(dtype, 2, 24, k), normal(24)
    with forced(variant):
        y = cw.linear(x, w, bias, precision="fast").numpy()
    assert row_error(y, x @ values.mT + bias) <= ROUNDED_TO_F16


def test_a_short_matrix_rescales_rows_whose_first_values_mislead():
    x, (w, values) = normal(8, 448), weights("q4_0", 24, 448)
    x[0, 300], x[1, :128], x[2], x[3], x[4] = 1e9, 0, x[2] * 1e-30, x[3] * 1e30, 0
    x[5, 3], x[6, 400] = 3e4, np.nan
    with forced("short_matrix"):
        y = cw.linear(x, w, precision="fast").numpy()
    sound = [0, 1, 2, 3, 5, 7]
    assert row_error(y[sound], x[sound].astype(np.float64) @ values.T) <= ROUNDED_TO_F16
    assert not y[4].any() and np.isnan(y[6]).all()


def test_a_short_matrix_with_a_norm_and_a_gate():
    (gate, gate_values), (up, up_values) = (weights("q4_k", 21, 512, seed=seed) for seed in range(2))
    x, gains = normal(7, 512), (1 + normal(512) / 4) / float(gate_values.std() * 512**0.5)
    x[1, 300] = 1e6
    with forced("short_matrix"):
        y = cw.nn.normed_swiglu(x, gains, gate, up, precision="fast").numpy()
    n = normed(x, gains)
    assert row_error(y, ACTIVATIONS["silu"](n @ gate_values.T) * (n @ up_values.T)) <= 3 * ROUNDED_TO_F16


def test_a_tile_whose_height_is_no_power_of_two():
    x, (w, values) = normal(101, 288), weights("q4_1", 37, 288)
    with forced("matrix-tall"):
        y = cw.linear(x, w, precision="fast").numpy()
    assert row_error(y, x @ values.T) <= ROUNDED_TO_F16


@pytest.mark.parametrize(("variant", "n"), [("prepared", 36), ("prepared", 37), ("wide", 100)])
def test_a_matrix_whose_dense_weights_are_rounded_ahead(variant, n):
    """With 36 or 100 columns, outputs are stored four at a time."""
    x, (w, values), residual = normal(45, 100), weights("bf16", n + 3, 100), normal(45, n)
    with forced(f"matrix-{variant}"):
        y = cw.linear(x, w[3:], activation="relu", residual=residual, precision="fast").numpy()
    assert row_error(y - residual, np.maximum(x @ values[3:].T, 0)) <= ROUNDED_TO_F16


@pytest.fixture
def rotates(device, monkeypatch):
    if not device.profile.int8_matrix:
        pytest.skip("needs matrix units for int8")
    monkeypatch.setattr(rotation, "doubles_the_rate", lambda device: True)
    monkeypatch.setattr(rotation, "FEWEST_ROWS", 40)


def test_a_rotated_matrix_computes_what_the_test_on_real_models_assumes(rotates):
    x, (w, values) = normal(41, 352) + 3, weights("q4_0", 45, 352)
    x[0, 7], x[1], x[2, 5] = 1e3, 0, np.nan
    with rotating():
        y = cw.linear(x, w[8:], precision="fast").numpy()
        assert_product(cw.linear(x[3:].repeat(2, 0), w), x[3:].repeat(2, 0), values)  # exact stays exact
    assert np.isnan(y[2]).all() and not y[1].any()
    x, y = np.delete(x, [1, 2], 0).astype(np.float64), np.delete(y, [1, 2], 0)
    assert row_error(y, rotated_and_rounded(x) @ rotated_and_rounded(values[8:]).T) <= 1e-3
    assert 2e-3 < row_error(y, x @ values[8:].T) <= 3e-2


def test_a_rotated_matrix_with_a_norm_and_a_gate(rotates):
    (gate, gate_values), (up, up_values) = (weights("q4_k", 20, 256, seed=seed) for seed in range(2))
    x, gains = normal(40, 256), (1 + normal(256) / 4) / float(gate_values.std() * 256**0.5)
    with rotating():
        y = cw.nn.normed_swiglu(x, gains, gate, up, precision="fast").numpy()
    n, gate_values, up_values = map(rotated_and_rounded, (normed(x, gains), gate_values, up_values))
    assert row_error(y, ACTIVATIONS["silu"](n @ gate_values.T) * (n @ up_values.T)) <= 3e-3


def test_only_a_model_rotates_a_matrix_and_only_in_some_formats(rotates):
    def kernels(dtype):
        return str(cw.explain(cw.linear, normal(41, 352), weights(dtype, 37, 352)[0], precision="fast"))

    assert "rotate" not in kernels("q4_0")
    with rotating():
        assert "rotate" in kernels("q4_0") and "rotate" not in kernels("q8_0")
