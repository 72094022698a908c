"""Several sequences in one step, over scattered pages."""

import numpy as np
import pytest
from attending import attention_as_on_a_gpu, attention_on, reference
from support import normal, normed, rotated

import cera_wgpu as cw
from cera_wgpu.kernels.cache import PAGE, Heads
from cera_wgpu.model_ops.batch import FEW_TOKENS, Batch, Span
from cera_wgpu.model_ops.paged import copy_rows, new_pages, paged_attention
from cera_wgpu.planning.attention import AttentionLayer
from cera_wgpu.tuning.reference import row_error

BOUNDS = {"f32": 1e-5, "f16": 5e-3, "q8_0": 3e-2}
# The tokens that each of three sequences brings to each step: prompts, single tokens, and both at once.
STEPS = [(70, 0, 9), (1, 37, 3), (1, 1, 1)]


def check(dtype, heads, kv_heads, size, *, window=None, sinks=None, rotary=0, steps=STEPS):
    device, lengths = cw.default_device(), np.sum(steps, axis=0).tolist()
    each = max(lengths) // PAGE + 1
    tables = np.random.default_rng(0).permutation(3 * each).reshape(3, each).tolist()
    layer = AttentionLayer(Heads(size, dtype), kv_heads, size**-0.5, 1e-5, window, dtype != "f32")
    pages, batch = new_pages(device, layer.heads, kv_heads, 3 * each), Batch(device, sum(lengths), 3, each)
    inputs = [2 * normal(length, heads + 2 * kv_heads, size, seed=i) for i, length in enumerate(lengths)]
    norm = 1 + normal(2, size) / 4
    options = {"rope": cw.nn.Rope(rotary, 100, pairing="halves"), "norm": cw.array(norm)} if rotary else {}
    options["sinks"] = None if sinks is None else cw.array(sinks)

    results = [np.empty((0, heads * size))] * 3
    for counts in steps:
        order = sorted(np.flatnonzero(counts), key=lambda i: counts[i] > FEW_TOKENS)
        batch.describe([Span([0] * counts[i], len(results[i]), tables[i]) for i in order])
        qkv = np.full((batch.shape.tokens, heads + 2 * kv_heads, size), np.nan, np.float32)
        qkv[: sum(counts)] = np.concatenate([inputs[i][len(results[i]) :][: counts[i]] for i in order])
        out = paged_attention(cw.array(qkv.reshape(len(qkv), -1)), pages, batch, layer, **options).numpy()
        for i, rows in zip(order, np.split(out, np.cumsum([counts[i] for i in order]))):
            results[i] = np.concatenate([results[i], rows])

    for x, result in zip(inputs, results):
        q, k, v = np.split(x, [heads, heads + kv_heads], axis=1)
        if rotary:
            q, k = normed(q, norm[0]), normed(k, norm[1])
            for a in q, k:
                a[..., :rotary] = rotated(
                    a[..., :rotary], 0, 100.0 ** -(np.arange(0, rotary, 2) / rotary), "halves"
                )
        keep = np.tri(len(x), dtype=bool) & ~np.tri(len(x), k=-(window or len(x)), dtype=bool)
        expected = reference(*(a.swapaxes(0, 1) for a in (q, k, v)), keep, sinks=sinks)
        assert row_error(result, expected.swapaxes(0, 1).reshape(len(x), -1)) <= BOUNDS[dtype]
    return np.concatenate(results)


@pytest.mark.parametrize(
    ("kernel", "dtype", "splits"),
    [
        ("decode", "f32", 1),
        ("decode", "q8_0", 2),
        ("tiled", "f16", 3),
        ("lean tiled", "q8_0", 2),
        ("matrix", "f16", 1),
        ("matrix", "q8_0", 2),
    ],
)
def test_prompts_and_single_tokens_mixed(kernel, dtype, splits):
    with attention_on(kernel, splits):
        check(dtype, 6, 2, 40)


def test_four_threads_to_a_row_and_an_odd_number_of_subgroups():
    with attention_on("matrix, lean"):
        check("f16", 3, 1, 16, steps=[(70, 1, 9)])


def test_a_large_head_that_is_loaded_in_batches():
    with attention_on("lean decode", 2):
        check("f32", 2, 1, 160, steps=[(40, 3, 1)])


@pytest.mark.parametrize(("dtype", "splits"), [("f16", 1), ("q8_0", 2)])
def test_a_token_meets_its_own_key_and_value_as_the_cache_rounds_them(dtype, splits):
    """Tokens that come one by one are written by the kernel that attends, and the others before it."""
    with attention_on("decode", splits):
        apart, together = (check(dtype, 6, 2, 40, steps=steps) for steps in ([(1, 1, 1)] * 2, [(2, 2, 2)]))
    assert row_error(apart, together) <= BOUNDS["f32"]


@pytest.mark.parametrize(("kernel", "dtype"), [("tiled", "f32"), ("matrix", "f16")])
def test_window_sinks_norm_and_partial_rope(kernel, dtype):
    with attention_on(kernel):
        check(dtype, 3, 1, 18, window=33, sinks=normal(3), rotary=8)


@pytest.mark.parametrize(
    ("dtype", "shape"), [("f16", (8, 2, 128)), ("f16", (9, 1, 256)), ("q8_0", (2, 1, 512))]
)
def test_the_kernels_that_a_gpu_gets(device, dtype, shape):
    if device.adapter.kind == "cpu":
        pytest.skip("the tiles of large heads compile slowly on a CPU")
    with attention_as_on_a_gpu():
        check(
            dtype, *shape, rotary=shape[2], steps=[(600, 0, 9), (1, 2000, 3), (1, 1, 1), (1, 0, 0), (0, 0, 1)]
        )


def test_rows_are_copied_in_place():
    table = cw.array(values := normal(5, 8))
    copy_rows(table, cw.array([[0, 3], [4, 1], [0, 2]]))
    np.testing.assert_array_equal(table, values[[0, 4, 0, 0, 4]])
