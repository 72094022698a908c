"""Sampling on the GPU against NumPy."""

import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from scipy.stats import chisquare
from support import normal

import cera_wgpu as cw
from cera_wgpu.formats.table import I32
from cera_wgpu.model_ops.buffers import mutable
from cera_wgpu.model_ops.sampling import CHOSEN, EDIT, Biases, RowSettings, bias_table, encoded, sample


def sampled(logits, rows, logprobs=False):
    biases = Biases(cw.default_device())
    biases.hold([row.bias for row in rows if row.bias is not None])
    data, stages = encoded(rows, len(rows), logprobs, biases)
    chosen = mutable(cw.default_device(), I32, len(rows), 4)
    logits = np.broadcast_to(logits, (len(rows), logits.shape[-1]))
    sample(cw.array(logits), cw.array(np.frombuffer(data, np.int32)), chosen, stages, biases)
    return chosen.numpy().view(CHOSEN)[:, 0]


def shares(logits, row):
    order = np.argsort(-logits)[: row.top_k or None]
    weights = softmax(logits[order].astype(np.float64) / row.temperature)
    kept = (np.cumsum(weights) - weights < row.top_p) & (weights >= row.min_p * weights[0])
    kept[0] = True
    return np.bincount(order[kept], weights[kept], len(logits)) / weights[kept].sum()


@pytest.mark.parametrize(
    "row",
    [RowSettings(1.0), RowSettings(3.0, 9, 0.8), RowSettings(0.7, top_p=0.9), RowSettings(2.0, min_p=0.3)],
    ids=str,
)
def test_draws_follow_the_filtered_distribution(row):
    logits = normal(24)
    rows = [row._replace(key=(i % 40, 7), position=i // 40) for i in range(800)]
    counts, expected = np.bincount(sampled(logits, rows)["id"], minlength=24), shares(logits, row)
    assert not counts[expected == 0].any()
    assert chisquare(counts[expected > 0], 800 * expected[expected > 0]).pvalue > 1e-3


def test_the_filters_are_exact_over_a_whole_vocabulary():
    """A draw keeps its token for just as long as the filter does, since its noise is the same."""
    logits, rows = 2 * normal(9001) - 1, [RowSettings(4.0, key=(i, 1)) for i in range(6)]
    ids = sampled(logits, rows)["id"]
    ranks = [int((logits > logits[id]).sum()) for id in ids]
    assert min(ranks) > 2 and max(ranks) > 2000
    weights = np.sort(softmax(logits.astype(np.float64) / 4))[::-1]
    totals = np.cumsum(weights)
    for inside in 1, 0:
        middles = [totals[rank + inside - 1] - weights[rank + inside - 1] / 2 for rank in ranks]
        filtered = [row._replace(top_k=rank + inside) for row, rank in zip(rows, ranks)]
        filtered += [row._replace(top_p=middle) for row, middle in zip(rows, middles)]
        filtered += [r._replace(top_k=9000, top_p=middle / totals[8999]) for r, middle in zip(rows, middles)]
        filtered += [
            r._replace(min_p=weights[i + inside - 1 :][:2].mean() / weights[0]) for r, i in zip(rows, ranks)
        ]
        assert ((sampled(logits, filtered)["id"] == np.tile(ids, 4)) == inside).all()


def test_greedy_rows_extreme_settings_and_ties():
    logits = normal(5000)
    logits[[77, 4100]], logits[5] = 9, -np.inf
    rows = [
        RowSettings(),
        RowSettings(1e-300),
        RowSettings(1.0, top_p=0),
        RowSettings(1e300, min_p=1),
        RowSettings(9.0, 2),
    ]
    ids = sampled(logits, rows)["id"]
    assert ids[0] == 77 and set(ids) <= {77, 4100}


def test_edits_masks_and_raw_logprobs():
    logits = normal(5000)
    first, second = np.argsort(-logits)[:2]
    allowed = np.zeros(5024, bool)
    allowed[[3, 4999]] = True
    mask = np.packbits(allowed, bitorder="little").view(np.uint32)
    rows = [
        RowSettings(edits=np.array([(first, 0, 9, 0)], EDIT)),
        RowSettings(edits=np.array([(4321, 50, 1, 0), (9, 20, 1, 0)], EDIT)),
        RowSettings(1.0, mask=mask, edits=np.array([(first, 99, 1, 0), (3, -99, 1, 0)], EDIT)),
        RowSettings(forced=12),
    ]
    chosen = sampled(logits, rows, logprobs=True)
    assert chosen["id"].tolist() == [second, 4321, 4999, 12]
    np.testing.assert_allclose(chosen["logprob"], log_softmax(logits)[chosen["id"]], atol=1e-5)


def test_a_bias_reaches_every_part_of_its_own_row_after_the_penalty():
    ids = [0, 1666, 1667, 3333, 3334, 4999]  # at the ends of a row's three parts
    others = dict.fromkeys(range(4999, -1, -1), -9.0)
    rows = [RowSettings(bias=bias_table(others | {id: 0.5})) for id in ids]
    rows.append(RowSettings(bias=bias_table({7: 0.9}), edits=np.array([(7, 0, 4, 0)], EDIT)))
    rows.append(RowSettings(bias=bias_table({2: 3e30, 0: 1e30}), mask=np.full(157, 2, np.uint32)))
    assert sampled(np.ones(5000), [*rows, RowSettings()])["id"].tolist() == [*ids, 7, 1, 0]


@pytest.mark.parametrize("row", [RowSettings(), RowSettings(1.0, 5, 0.5)], ids=["greedy", "sampled"])
def test_nan_or_infinity_gives_no_token_in_its_row_alone(row):
    logits = normal(5, 5000)
    logits[0, 4999], logits[1, 0], logits[2] = np.nan, np.inf, -np.inf
    rows = [row] * 3 + [row._replace(mask=np.zeros(157, np.uint32)), row]
    assert (sampled(logits, rows)["id"] >= 0).tolist() == [False] * 4 + [True]
