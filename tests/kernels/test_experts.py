"""Matmuls over experts, routing, and the block that they make, against float64."""

import numpy as np
import pytest
from support import ACTIVATIONS, assert_product, forced, normal, normed, sigmoid, weights

import cera_wgpu as cw
from cera_wgpu.model_ops.batch import Batch, Span
from cera_wgpu.model_ops.experts import expert_mlp, route
from cera_wgpu.model_ops.router import normed_logits
from cera_wgpu.ops.expert_linear import expert_linear
from cera_wgpu.tuning.reference import BOUNDS, row_error

E, N, K = 5, 67, 256
# Expert 1 gets most of the pairs and expert 3 none. Some tokens choose one expert twice.
SKEWED = np.random.default_rng(0).choice(E, (23, 2), p=[0.1, 0.75, 0.1, 0, 0.05])


def by_experts(x, values, ids):
    rows = x if x.ndim == 3 else x[:, None].repeat(ids.shape[1], axis=1)
    return np.einsum("mjk,mjnk->mjn", rows.astype(np.float64), values[ids])


@pytest.mark.parametrize("variant", ["gemv", "few_row-int8", "tiled", "matrix"])
def test_skewed_repeated_unused_and_unknown_experts_in_every_kernel(variant):
    (w, values), bias = weights("q8_0", E, N, K), normal(E, N)
    ids = SKEWED.copy()
    ids[4, 1], ids[9, 0] = E, -1
    known = ids == SKEWED
    with forced(variant) as precision:
        for x in normal(23, K), normal(23, 2, K):
            y = expert_linear(x, w, cw.array(ids), bias, precision=precision).numpy()
            expected = by_experts(x, values, SKEWED) + bias[SKEWED]
            assert np.isnan(y[~known]).all()
            assert row_error(y[known], expected[known]) <= BOUNDS[precision]


@pytest.mark.parametrize(("dtype", "k"), [("f16", 33), ("iq4_nl", 32)])
def test_one_token_reads_only_its_experts(dtype, k):
    (w, values), x = weights(dtype, E, N, k), normal(1, k)
    assert_product(expert_linear(x, w, [[4]]).numpy()[0], x, values[4])
    assert [dispatch.variant for dispatch in cw.explain(expert_linear, x, w, [[4]])] == ["gemv"]


@pytest.mark.parametrize("variant", ["gemv", "tiled"])
def test_views_of_experts_and_tokens_larger_than_a_binding(open_device, variant):
    small = open_device(max_storage_buffer_binding_size=8192)
    (w, values), x, bias = weights("q8_0", E + 1, N, K, device=small), normal(24, K), normal(E, N)
    assert len(w.shards) > E
    ids = cw.array(SKEWED.T.copy(), device=small).T
    with forced(variant):
        y = expert_linear(cw.array(x, device=small)[1:], w[:0:-1], ids, bias)
    assert row_error(y.numpy(), by_experts(x[1:], values[:0:-1], SKEWED) + bias[SKEWED]) <= BOUNDS["exact"]


def test_bad_and_empty_operands():
    w = normal(E, 3, 4)
    with pytest.raises(IndexError, match="index 5 is out of range for 5 experts"):
        expert_linear(normal(1, 4), w, [[5]])
    with pytest.raises(cw.ShapeError, match=r"w must have shape \(E, N, 8\)"):
        expert_linear(normal(1, 8), w, [[0]])
    with pytest.raises(cw.ShapeError, match="ids need shape"):
        expert_linear(normal(2, 4), w, [[0]])
    assert expert_linear(normal(0, 4), w, np.zeros((0, 2), int)).shape == (0, 2, 3)
    assert expert_linear(normal(1, 0), w[..., :0], [[2]], w[..., 0]).tolist() == [[w[2, :, 0].tolist()]]


@pytest.mark.parametrize(
    ("scoring", "normalize", "biased"),
    [("softmax", True, False), ("softmax", False, True), ("sigmoid", True, True)],
)
def test_route(scoring, normalize, biased):
    logits, bias = normal(4, 150), normal(150) / 50 * biased
    logits[1], logits[2, 7] = -0.5, 200
    wide = logits.astype(np.float64)
    scores = sigmoid(wide) if scoring == "sigmoid" else np.exp(wide) / np.exp(wide).sum(axis=1, keepdims=True)
    expected = np.argsort(-(scores + bias), axis=1, kind="stable")[:, :3]
    chosen = np.take_along_axis(scores, expected, axis=1)
    ids, shares = route(
        logits, 3, scoring=scoring, normalize=normalize, selection_bias=bias if biased else None
    )
    assert ids.tolist() == expected.tolist()
    divisor = chosen.sum(axis=1, keepdims=True) if normalize else 1
    np.testing.assert_allclose(shares, chosen / divisor, rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize(
    ("tokens", "experts", "dtype", "dispatches"),
    [(1, 8, "f32", 1), (3, 24, "bf16", 1), (2, 8, "f16", 2), (33, 8, "f32", 2)],
)
def test_the_norm_and_the_routers_logits(tokens, experts, dtype, dispatches):
    x, gains, (w, values), bias = (
        normal(tokens, 1100),
        normal(1100),
        weights(dtype, experts, 1100),
        normal(experts),
    )
    operands = cw.array(x), cw.array(gains), w, cw.array(bias), 1e-5
    assert min(len(cw.explain(normed_logits, *operands)), 2) == dispatches
    n, logits = normed_logits(*operands)
    assert row_error(n.numpy(), normed(x, gains)) <= BOUNDS["exact"]
    assert row_error(logits.numpy(), normed(x, gains) @ values.T + bias) <= BOUNDS["exact"]


@pytest.mark.parametrize("counts", [[1] * 7, [9], [1, 16], [65]])
def test_padding_gets_no_expert(counts, device):
    batch, real = Batch(device, 80, 8, 3), sum(counts)
    batch.describe([Span([0] * count, 0, [0, 1, 2]) for count in counts])
    logits = normal(batch.shape.tokens, 150)
    logits[-1] = np.nan
    ids = route(logits, 2, normalize=True, batch=batch)[0].tolist()
    assert ids[:real] == np.argsort(-logits[:real])[:, :2].tolist()
    assert ids[real:] and all(row == [-1, -1] for row in ids[real:])


def test_a_nan_logit_shows_in_the_weights():
    ids, shares = route([[1, np.nan, 2]], 2, normalize=True)
    assert ids.tolist() == [[1, 2]]
    assert np.isnan(shares.numpy()).all()


@pytest.mark.parametrize(
    ("tokens", "activation", "precision", "up_dtype"),
    [(1, "silu", "fast", "q8_0"), (5, "swiglu_oai", "exact", "q8_0"), (1, "swiglu_oai", "exact", "f32")],
)
def test_expert_mlp_with_gate_and_up_from_one_tensor(tokens, activation, precision, up_dtype):
    (fused, values), (down, down_values) = weights("q8_0", E, 64, K), weights("q8_0", E, N, 32)
    x, ids, shares = normal(tokens, K), SKEWED[:tokens], abs(normal(tokens, 2))
    bias, down_bias, residual = normal(E, 64), normal(E, N), normal(tokens, N)
    biases = {"gate_bias": cw.array(bias)[:, :32], "up_bias": bias[:, 32:], "down_bias": down_bias}
    options = {"activation": activation, "residual": residual, "precision": precision, **biases}
    up = fused[:, 32:] if up_dtype == "q8_0" else cw.array(values[:, 32:], up_dtype)
    y = expert_mlp(x, ids, shares, fused[:, :32], up, down, **options)
    g, u = np.split(by_experts(x, values, ids) + bias[ids], 2, axis=-1)
    if activation == "swiglu_oai":
        hidden = np.minimum(g, 7) * sigmoid(1.702 * np.minimum(g, 7)) * (np.clip(u, -7, 7) + 1)
    else:
        hidden = ACTIVATIONS[activation](g) * u
    results = by_experts(hidden, down_values, ids) + down_bias[ids]
    assert row_error(y.numpy(), (shares[..., None] * results).sum(axis=1) + residual) <= 3 * BOUNDS[precision]


@pytest.mark.parametrize(
    ("tokens", "choices", "dtype", "precision"),
    [(1, 8, "q4_k", "fast"), (2, 3, "iq4_xs", "fast"), (3, 1, "q6_k", "exact"), (1, 6, "q4_1", "exact")],
)
def test_few_tokens_mix_their_experts_in_the_last_matmul(tokens, choices, dtype, precision, device):
    (up, up_values), (down, down_values) = weights("q8_0", E, 768, K), weights(dtype, E, N, 768)
    x, shares, residual = normal(tokens, K), abs(normal(tokens, choices)), normal(N, tokens).T
    ids = np.random.default_rng(0).integers(0, E, (tokens, choices))
    operands = cw.array(x), cw.array(ids), cw.array(shares), None, up, down
    options = {"activation": "relu_squared", "residual": cw.array(residual.T).T, "precision": precision}
    results = by_experts(np.maximum(by_experts(x, up_values, ids), 0) ** 2, down_values, ids)
    expected = (shares[..., None] * results).sum(axis=1) + residual
    assert row_error(expert_mlp(*operands, **options).numpy(), expected) <= 3 * BOUNDS[precision]
    if precision == "exact" or (device.profile.subgroups and device.profile.int8_dot):
        assert cw.explain(expert_mlp, *operands, **options)[-1].variant == "mixing_gemv"

    ids[0, -1] = E
    y = expert_mlp(x, cw.array(ids), *operands[2:], **options).numpy()
    assert y[1:].tolist() == expert_mlp(*operands, **options).numpy()[1:].tolist()


@pytest.mark.parametrize("variant", ["few_row-inline", "matrix"])
def test_tokens_without_experts_leave_the_others_as_they_are(variant):
    stacks = [weights("q8_0", E, K, K, seed=seed)[0] for seed in range(3)]
    x, shares, ids = normal(24, K) / 8, abs(normal(24, 2)), np.arange(48).reshape(24, 2) ** 2 % E
    with forced(variant) as precision:
        expected = expert_mlp(x, ids, shares, *stacks, precision=precision).numpy()
        x[17:], ids[17:] = np.nan, -1
        y = expert_mlp(x, cw.array(ids), shares, *stacks, precision=precision).numpy()
    assert np.isfinite(expected).all() and y[:17].tolist() == expected[:17].tolist()
