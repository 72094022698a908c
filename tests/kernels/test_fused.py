"""The fused matmuls of a transformer layer against float64."""

import numpy as np
import pytest
from support import ACTIVATIONS, forced, normal, normed, weights

import cera_wgpu as cw
from cera_wgpu.model_ops.fused import gated_mlp, normed_projections
from cera_wgpu.tuning.reference import BOUNDS, row_error

K = 256


@pytest.mark.parametrize(
    ("variant", "m", "dispatches"),  # `explain` also lists the scan that matrix units need once for a weight
    [("few_row-inline", 3, 2), ("few_row-int8", 5, 3), ("tiled", 21, 3), ("matrix", 21, 5)],
)
def test_projections_of_views_in_two_formats_share_one_norm(variant, m, dispatches):
    (q, q_values), (v, v_values) = weights("q4_0", 70, K), weights("q8_0", 27, K)
    x, norm, bias = 50 * normal(m, 2, K), 1 + normal(2, K) / 4, normal(188)
    views = cw.array(x)[::-1, 1], cw.array(norm)[1], (q[3:], v), cw.array(bias)[::2]
    with forced(variant) as precision:
        y = normed_projections(*views, eps=100.0, precision=precision)
        steps = cw.explain(normed_projections, *views, precision=precision)
    expected = normed(x[::-1, 1], norm[1], 100.0) @ np.concatenate([q_values[3:], v_values]).T + bias[::2]
    assert row_error(y.numpy(), expected) <= BOUNDS[precision]
    assert len(steps) == dispatches


@pytest.mark.parametrize(
    ("variant", "m", "dtypes"),
    [
        ("gemv-inline", 1, ("q4_k", "q6_k")),
        ("few_row-inline", 3, ("q5_0", "iq4_xs")),
        ("few_row-split", 5, ("iq4_nl", "q4_k")),
        ("short_matrix-split", 13, ("q4_k", "q6_k")),
        ("matrix", 21, ("q4_k", "q6_k")),
        ("matrix-prefetch", 21, ("q8_0", "iq2_xxs")),
    ],
)
def test_projections_in_two_formats_are_one_matmul(variant, m, dtypes):
    (q, q_values), (v, v_values) = weights(dtypes[0], 67, 2 * K), weights(dtypes[1], 49, 2 * K)
    x, norm, bias = normal(m, 2 * K), 1 + normal(2 * K) / 4, normal(108) / 8
    views = cw.array(x), cw.array(norm), (q[3:], v[5:]), cw.array(bias)
    with forced(variant) as precision:
        y = normed_projections(*views, precision=precision).numpy()
        steps = cw.explain(normed_projections, *views, precision=precision)
    assert row_error(y[:, :64], normed(x, norm) @ q_values[3:].T + bias[:64]) <= BOUNDS[precision]
    assert row_error(y[:, 64:], normed(x, norm) @ v_values[5:].T + bias[64:]) <= BOUNDS[precision]
    assert sum(step.variant == variant.split("-")[0] for step in steps) == 1


def test_a_norm_of_rows_with_several_runs_for_each_thread_that_rounds_them():
    k = 8192 + K
    (w, values), x, norm = weights("q8_0", 70, k), 50 * normal(5, k), 1 + normal(k) / 4
    x[:, -K:] *= 8  # so that the last runs count
    with forced("few_row-int8") as precision:
        y = normed_projections(x, norm, (w,), precision=precision)
    assert row_error(y.numpy(), normed(x, norm) @ values.T) <= BOUNDS[precision]


def test_a_norm_that_kernels_cannot_read_runs_first():
    (w, values), x, norm = weights("q8_0", 70, K), normal(1, K), 1 + normal(2 * K) / 4
    y = normed_projections(x, cw.array(norm)[::2], (w, w), precision="fast")
    assert row_error(y.numpy(), np.tile(normed(x, norm[::2]) @ values.T, 2)) <= BOUNDS["fast"]


@pytest.mark.parametrize(("m", "activation", "precision"), [(1, "silu", "fast"), (1, "gelu", "exact")])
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
