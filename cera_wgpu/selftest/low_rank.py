"""The cases of `selftest` for matmuls with LoRA adapters."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from cera_wgpu.model_ops.low_rank import Factors, Selection, adapted_linear
from cera_wgpu.selftest.survey import RMS, Case, Check, Inputs, against
from cera_wgpu.tensor import Tensor, array
from cera_wgpu.tuning.reference import BOUNDS, normed, silu

ADAPTERS, RANK, N, K = 3, 16, 205, 1280


def _adapted(tokens: int, gated: bool, precision: str, inputs: Inputs) -> Check:
    """The adapters add as much as the weights do. Every fourth token has none."""
    matrices, values = zip(*(inputs.weights("q4_0", N, K) for _ in range(1 + gated)))
    (x, rows), (norm, gains) = inputs.normal(tokens, K), inputs.normal(K, spread=1 / (RMS * K**0.5))
    ranks, chosen = (RANK,) * (1 + gated), (np.arange(tokens) + 2) % (ADAPTERS + 1) - 1
    a, _ = inputs.normal(ADAPTERS, sum(ranks), K, spread=RMS)
    b, _ = inputs.normal(ADAPTERS, N, sum(ranks), spread=RANK**-0.5)
    dtype = "bf16" if precision == "fast" else "f32"
    factors = Factors(a.astype(dtype), b.astype(dtype), ranks)
    options: dict[str, Any] = {"norm": norm, "eps": 1e-5, "activation": "silu" if gated else None}
    adapters = array(chosen, device=inputs.device)

    def expected() -> Any:
        n = normed(rows, gains)
        a, b = (each.astype("f32").numpy().astype(np.float64)[chosen] for each in factors[:2])
        terms = np.einsum("mrk,mk,mnr->mnr", a, n * (chosen >= 0)[:, None], b, optimize=True)
        sums = [n @ w.T + part.sum(-1) for w, part in zip(values, np.split(terms, len(ranks), -1))]
        return silu(sums[0]) * sums[1] if gated else sums[0]

    def call() -> Tensor:
        with (selection := Selection(always=False)).step():
            mailbox = selection.mailbox(x, len(matrices) * sum(ranks))
            return adapted_linear(
                x, matrices, factors, adapters, mailbox=mailbox, precision=precision, **options
            )

    return against(call, expected)


def low_rank_cases() -> Iterator[Case]:
    for precision, bound in BOUNDS.items():
        for size, tokens, gated in (
            ("1 row", 1, True),
            ("few", 7, False),
            ("few", 13, False),
            ("many", 150, True),
        ):
            prepare = partial(_adapted, tokens, gated, precision)
            yield Case(
                "lora", f"{size} {precision}", f"{tokens} tokens, {precision}", bound * 3**gated, prepare
            )
