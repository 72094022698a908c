"""The fused matmuls of a transformer layer against float64."""

import numpy as np
import pytest
from support import ACTIVATIONS, PRECISIONS, normal, normed, weights

import cera_wgpu as cw
from cera_wgpu.nn.fused import gated_mlp, normed_projections
from cera_wgpu.tuning.reference import BOUNDS, row_error

K = 256


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("m", [1, 2, 21])
def test_projections_of_two_formats_lie_side_by_side(m, precision):
    (q, q_values), (v, v_values) = weights("q4_0", 70, K), weights("q8_0", 27, K)
    x, norm, bias = 50 * normal(m, K), 1 + normal(K) / 4, normal(97)
    y = normed_projections(x, norm, (q, v), bias, eps=100.0, precision=precision)
    expected = normed(x, norm, 100.0) @ np.concatenate([q_values, v_values]).T + bias
    assert row_error(y.numpy(), expected) <= BOUNDS[precision]


@pytest.mark.parametrize(
    ("m", "activation", "precision"), [(1, "silu", "fast"), (21, "gelu", "fast"), (1, "gelu", "exact")]
)
def test_gated_mlp(m, activation, precision):
    (gate, g), (up, u), (down, d) = (weights("q8_0", K, K, seed=seed) for seed in range(3))
    x, norm, residual = normal(m, K), (1 + normal(K) / 4) / 8, normal(m, K, seed=1)
    y = gated_mlp(x, norm, gate, up, down, activation=activation, residual=residual, precision=precision)
    n = normed(x, norm)
    expected = (ACTIVATIONS[activation](n @ g.T) * (n @ u.T)) @ d.T + residual
    assert row_error(y.numpy(), expected) <= 3 * BOUNDS[precision]


def test_bad_operands_are_named():
    x, w = normal(2, K), normal(8, K)
    with pytest.raises(cw.ShapeError, match="differ in K"):
        normed_projections(x, normal(K), (w, normal(8, 32)))
    with pytest.raises(cw.FormatError, match="unknown activation 'relu'"):
        gated_mlp(x, normal(K), w, w, w.T, activation="relu")
