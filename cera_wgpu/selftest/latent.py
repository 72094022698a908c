"""The cases of `selftest` for latent attention."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from cera_wgpu.formats.table import I32
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.cache import PAGE, Heads
from cera_wgpu.model_ops.batch import Batch, Span
from cera_wgpu.model_ops.buffers import mutable
from cera_wgpu.model_ops.latent import LatentLayer, latent_attention
from cera_wgpu.model_ops.rope import Rotation, base_frequencies
from cera_wgpu.selftest.survey import Case, Check, Inputs, against
from cera_wgpu.tensor import Tensor
from cera_wgpu.tuning.reference import BOUNDS, normed, softmax

HEADS, PLAIN, VALUE = 20, 32, 32


def latent_check(
    cached: int, tokens: int, dtype: str, inputs: Inputs, rank: int = 0, scale: float = 0.1
) -> Check:
    """Attends with `tokens` tokens, after a step that brought the `cached` ones. The pages run backwards."""
    device, total = inputs.device, cached + tokens
    rank = rank or (64 if device.profile.cpu else 512)
    rotary, count = max(rank // 8, 16), ceil_div(total, PAGE)
    (q, queries), (compressed, rows) = (
        inputs.normal(total, HEADS * (PLAIN + rotary)),
        inputs.normal(total, rank + rotary),
    )
    (keys, to_keys), (norm, gains) = inputs.normal(HEADS, rank, PLAIN, spread=rank**-0.5), inputs.normal(rank)
    values, to_values = inputs.normal(HEADS, VALUE, rank)
    layer, frequencies = (
        LatentLayer(Heads(rank + rotary, dtype), scale, 1e-5, dtype != "f32"),
        base_frequencies(rotary, 1e4),
    )
    pages, rope = (
        mutable(device, I32, count, PAGE * layer.row.token_bytes(1) // 8),
        Rotation(frequencies, "adjacent", device),
    )

    def step(start: int, stop: int) -> Tensor:
        batch = Batch(device, total, 1, count)
        batch.describe([Span([0] * (stop - start), start, range(count)[::-1])])
        part = slice(start, start + batch.shape.tokens)
        return latent_attention(
            q[part], compressed[part], pages, batch, layer, rope=rope, norm=norm, keys=keys, values=values
        )

    def call() -> Tensor:
        if cached:
            step(0, cached)
        return step(cached, total)

    def expected() -> Any:
        turns = np.exp(1j * np.outer(np.arange(total), frequencies))
        heads, latents = (
            queries.reshape(total, HEADS, -1).swapaxes(0, 1)[:, cached:],
            normed(rows[:, :rank], gains),
        )
        ends = heads[..., PLAIN:].copy().view(complex) * turns[cached:]
        scores = heads[..., :PLAIN] @ (latents @ to_keys).mT
        scores += (ends @ (rows[:, rank:].copy().view(complex) * turns).conj().T).real
        shares = softmax(np.where(np.tri(tokens, total, cached), scale * scores, -np.inf))
        return (shares @ (latents @ to_values.mT)).swapaxes(0, 1).reshape(tokens, -1)

    return against(call, expected)


def latent_cases(cpu: bool) -> Iterator[Case]:
    """Its errors are those of two matmuls and an attention. No step here needs padding."""
    for precision, bound in BOUNDS.items():
        dtype = "f16" if precision == "fast" else "f32"
        for size, cached, tokens in (
            [("1 row", 48, 1)] if cpu else [("1 row", 320, 1), ("few", 704, 3), ("many", 64, 128)]
        ):
            label = f"{tokens} tokens after {cached}, {precision}"
            yield Case(
                "latent",
                f"{size} {precision}",
                label,
                3 * bound,
                partial(latent_check, cached, tokens, dtype),
            )
