"""The gemv whose own workgroups apply a LoRA adapter."""

import numpy as np
import pytest
from support import normal, normed, weights

import cera_wgpu as cw
from cera_wgpu.model_ops.low_rank import Factors, adapted_linear, mailbox
from cera_wgpu.planning import adapted_gemv
from cera_wgpu.tuning.reference import BOUNDS, row_error, silu

K = 512


@pytest.mark.parametrize(
    ("dtypes", "ranks", "precision", "chosen"),
    [
        (("q4_k", "q6_k"), (40,), "fast", 2),
        (("iq4_xs", "iq4_xs"), (8, 16), "fast", 1),
        (("q8_0",), (16,), "exact", 0),
        (("q8_0",), (16,), "exact", -1),
    ],
)
def test_it_gives_the_same_bits_whether_or_not_it_waits(
    dtypes, ranks, precision, chosen, device, monkeypatch
):
    gated, fast = len(ranks) > 1, precision == "fast"
    if device.profile.storage_buffers < 9 or (
        fast and not (device.profile.subgroups and device.profile.int8_dot)
    ):
        pytest.skip("it needs more buffers, or a gemv that applies the norm")
    matrices, values = zip(*(weights(dtype, 21, K) for dtype in dtypes))
    x, gains, n = normal(1, K), normal(K), 21 if gated else 21 * len(dtypes)
    a, b = (
        cw.array(each, "bf16" if fast else "f32")
        for each in (normal(3, sum(ranks), K), normal(3, n, sum(ranks)))
    )
    options = {"activation": "silu"} if gated else {"residual": cw.array(residual := normal(1, n))}
    options |= {"norm": cw.array(gains), "eps": 1e-5} if fast else {}
    operands = cw.array(x), matrices, Factors(a, b, ranks), cw.array([chosen])

    def call():
        return adapted_linear(*operands, mailbox=mailbox(device, 80), precision=precision, **options)

    results = []
    for polls in 0, 100:
        monkeypatch.setitem(adapted_gemv.POLLS, device.profile.family, polls)
        device.executor.programs.clear()
        assert "shrink" not in str(cw.explain(call))
        results.append(call().numpy())
    np.testing.assert_array_equal(*results)

    rows = normed(x, gains) if fast else x.astype(np.float64)
    terms = b.astype("f32").numpy()[chosen] * (rows @ a.astype("f32").numpy()[chosen].T) * (chosen >= 0)
    if gated:
        gate, up = (rows @ w.T + part.sum(1) for w, part in zip(values, np.split(terms, ranks[:1], 1)))
    expected = silu(gate) * up if gated else rows @ np.concatenate(values).T + terms.sum(1) + residual
    assert row_error(results[0], expected) <= BOUNDS[precision]
