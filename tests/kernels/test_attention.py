import numpy as np
import pytest
from attending import attention_as_on_a_gpu
from support import normal, normed, rotated

import cera_wgpu as cw
from cera_wgpu.tuning.reference import row_error


def attended(q, k, v):
    """Causal attention in float64. The queries are the last tokens."""
    k, v = (a.astype(np.float64).repeat(q.shape[1] // a.shape[1], axis=1) for a in (k, v))
    scores = np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[2])
    scores = np.where(np.tri(len(q), len(k), len(k) - len(q), dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(axis=-1, keepdims=True), v)


def check_in_pieces(heads, kv_heads, size, dtype, pieces):
    total = sum(pieces)
    q, k, v = (
        2 * normal(total, heads, size),
        normal(total, kv_heads, size, seed=1),
        normal(total, kv_heads, size, seed=2),
    )
    cache = cw.nn.KVCache(kv_heads, size, total + 40, layers=2, dtype=dtype)
    results = []
    for count in pieces:
        new = slice(cache.length, cache.length + count)
        results.append(cw.nn.attention(cache, q[new], k[new], v[new], layer=1).numpy())
        cache.advance(count)
    stored = np.float16 if dtype == "f16" else np.float32
    # A driver may round to f16 toward zero, which NumPy does not.
    assert row_error(np.concatenate(results), attended(q, k.astype(stored), v.astype(stored))) <= (
        5e-3 if dtype == "f16" else 1e-5
    )


@pytest.mark.parametrize("dtype", ["f32", "f16"])
@pytest.mark.parametrize("shape", [(4, 4, 64), (9, 3, 10), (7, 1, 80), (2, 1, 256)])
def test_a_prompt_in_pieces_and_then_single_tokens(shape, dtype):
    check_in_pieces(*shape, dtype, [1, 62, 1, 1, 37, 1])


@pytest.mark.parametrize(("dtype", "shape"), [("f16", (8, 2, 128)), ("f32", (6, 2, 24))])
def test_the_tiles_that_a_gpu_gets(dtype, shape):
    with attention_as_on_a_gpu():
        check_in_pieces(*shape, dtype, [150, 1, 21])


def test_decoding_is_split_over_a_long_context():
    q, k, v = normal(1, 2, 8), normal(3000, 1, 8, seed=1), normal(3000, 1, 8, seed=2)
    cache = cw.nn.KVCache(1, 8, 40000, dtype="f32")
    cw.nn.attention(cache, k, k, v)  # only to fill the cache, so one query head will do
    cache.advance(2999)
    dispatches = cw.explain(cw.nn.attention, cache, q, k[-1:], v[-1:])
    assert [dispatch.variant for dispatch in dispatches[-2:]] == ["attention_decode", "combine"]
    assert row_error(cw.nn.attention(cache, q, k[-1:], v[-1:]).numpy(), attended(q, k, v)) <= 1e-5


@pytest.mark.parametrize("pairing", ["adjacent", "halves"])
def test_norm_and_rope_of_heads_side_by_side(pairing):
    qkv, gains = normal(9, 8, 12), 1 + normal(2, 12) / 4
    cache, rope = cw.nn.KVCache(2, 12, 16, dtype="f32"), cw.nn.Rope(12, 100, pairing=pairing)
    cw.nn.attention(cache, qkv[:5], rope=rope, gains=gains)
    cache.advance(5)
    y = cw.nn.attention(cache, qkv[5:].reshape(4, 96), rope=rope, gains=gains)
    frequencies = 100.0 ** (-np.arange(6) / 6)
    q, k = (rotated(normed(a, g), 0, frequencies, pairing) for a, g in zip((qkv[:, :4], qkv[:, 4:6]), gains))
    assert row_error(y.numpy(), attended(q[5:], k, qkv[:, 6:]).reshape(4, 48)) <= 1e-5


def test_a_nan_reaches_no_earlier_token_and_is_forgotten_by_truncate():
    q, k, v = normal(6, 2, 8), normal(6, 1, 8, seed=1), normal(6, 1, 8, seed=2)
    bad = v.copy()
    bad[4] = np.nan
    cache = cw.nn.KVCache(1, 8, 70, dtype="f32")
    y = cw.nn.attention(cache, q, k, bad).numpy()
    assert row_error(y[:4], attended(q, k, v)[:4]) <= 1e-5
    assert np.isnan(y[4:]).all()
    cache.advance(6)
    cache.truncate(3)
    assert row_error(cw.nn.attention(cache, q[3:4], k[3:4], v[3:4]).numpy(), attended(q, k, v)[3:4]) <= 1e-5


def test_a_full_cache_refuses_more_also_in_a_replay():
    cache, qkv = cw.nn.KVCache(1, 8, 5), normal(1, 3, 8)

    @cw.compile
    def two_steps(qkv):
        for _ in range(2):
            y = cw.nn.attention(cache, qkv)
            cache.advance(1)
        return y

    two_steps(qkv)
    two_steps(qkv)
    with pytest.raises(cw.LimitError, match="context of 5"):
        two_steps(qkv)
    assert cache.length == cache.table.numpy()[0] == 4
    with pytest.raises(cw.LimitError, match="2 tokens after 4"):
        cw.nn.attention(cache, normal(2, 3, 8))


@pytest.mark.parametrize(
    "shapes", [[(2, 3, 8)] * 3, [(2, 16), (1, 16), (2, 16)], [(2, 4, 8)], [(2, 6, 4)], [(48,)]]
)
def test_wrong_shapes(shapes):
    with pytest.raises(cw.ShapeError):
        cw.nn.attention(cw.nn.KVCache(2, 8, 50), *(normal(*shape) for shape in shapes))


def test_views_with_offsets():
    wide, gains = cw.array(normal(12, 3, 40)), cw.array(normal(3, 8))
    q, k, v = wide[1:, :2, 3:11], wide[1:, 2, 30:22:-1], wide[:-1, 1:2, ::5]
    rope = cw.nn.Rope(8)
    results = [
        cw.nn.attention(cw.nn.KVCache(1, 8, 70, dtype="f32"), *operands[:3], rope=rope, gains=operands[3])
        for operands in ([q, k, v, gains[1:]], [t.numpy() for t in (q, k, v, gains[1:])])
    ]
    assert np.isfinite(results[0].numpy()).all()
    np.testing.assert_array_equal(*results)
    np.testing.assert_array_equal(rope(q, 3), rope(q.numpy(), 3))


def test_the_default_cache_keeps_values_past_the_range_of_f16():
    cache, q, v = cw.nn.KVCache(1, 8, 70), np.zeros((1, 1, 8)), np.full((1, 1, 8), 1e5)
    for _ in range(2):
        np.testing.assert_allclose(cw.nn.attention(cache, q, v, v), v, 1e-6)
        cache.advance(1)
