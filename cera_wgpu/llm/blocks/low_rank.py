"""The LoRA adapters of a projection or of the embedding, stacked so that each token can take its own."""

from collections.abc import Callable, Mapping
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import FormatError
from cera_wgpu.formats.table import BF16, F32
from cera_wgpu.io.entry import Entry
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.llm.checkpoint.lora import Lora, values
from cera_wgpu.llm.checkpoint.quantizing import converted
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.model_ops.low_rank import RANK_STEP, Factors, Selection, expand, shrink
from cera_wgpu.ops.elementwise import where
from cera_wgpu.ops.take import take
from cera_wgpu.tensor import Tensor

Filler = Callable[[NDArray[np.float32], int, int, Lora], None]
"""Writes a Lora into its adapter's matrix, given its first output and its first rank."""


class LowRank(NamedTuple):
    """Several projections of one input share a stack, in which each has its own ranks and outputs."""

    factors: Factors
    selection: Selection

    @classmethod
    def load(
        cls, weights: Weights, rows: Mapping[str, int], columns: int, gated: bool = False
    ) -> "LowRank | None":
        """Returns None if no adapter changes these projections. If `gated`, they are a gate and up."""
        loras = [weights.take_loras(f"{name}.weight") for name in rows]
        if not any(map(any, loras)):
            return None
        ranks = [_padded_rank(each) for each in loras]
        starts = [0, 0] if gated else [0, *accumulate(rows.values())]
        places = list(zip(loras, starts, [0, *accumulate(ranks)]))
        outputs, name = max(rows.values()) if gated else starts[-1], min(rows)

        def fill_a(a: NDArray[np.float32], start: int, first: int, lora: Lora) -> None:
            a[first : first + lora.rank, :columns] = values(lora.a)

        def fill_b(b: NDArray[np.float32], start: int, first: int, lora: Lora) -> None:
            b[start : start + lora.shape[0], first : first + lora.rank] = lora.scale * values(lora.b)

        a = _stack(weights, f"{name}.lora_a", (sum(ranks), ceil_div(columns, 4) * 4), places, fill_a)
        b = _stack(weights, f"{name}.lora_b", (outputs, sum(ranks)), places, fill_b)
        selection = weights.adapters.head if name == "output" else weights.adapters.tokens
        selection.used = True
        return cls(Factors(a, b, tuple(ranks) if gated else (sum(ranks),)), selection)

    def added(self, x: Tensor, bias: Tensor | None = None) -> tuple[Tensor, ...]:
        """Returns what the adapters add to the projection of x, plus the bias; or to the gate and to up."""
        shrunk = shrink(x, self.factors.a, self.selection.rows)
        return expand(shrunk, self.factors.b, self.factors.ranks, bias)


class LowRankTable:
    """An embedding's adapters. A table has a row of zeros, and then what `shrink` would give for each id."""

    def __init__(self, weights: Weights, name: str, loras: list[Lora | None], shape: tuple[int, ...]) -> None:
        (self.ids, width), rank, places = shape, _padded_rank(loras), [(loras, 0, 0)]

        def fill_table(table: NDArray[np.float32], start: int, first: int, lora: Lora) -> None:
            table[1:, 0], table[1:, 4 : 4 + lora.rank] = loras.index(lora), lora.scale * values(lora.b)

        def fill_b(b: NDArray[np.float32], start: int, first: int, lora: Lora) -> None:
            b[:, : lora.rank] = values(lora.a).T

        table = _stack(weights, f"{name}.lora_a", (1 + self.ids, 4 + rank), places, fill_table, exact=True)
        self.table = table.reshape(-1, 4 + rank)
        self.b = _stack(weights, f"{name}.lora_b", (width, rank), places, fill_b)
        self.selection = weights.adapters.tokens
        self.selection.used = True

    def added(self, ids: Tensor) -> Tensor:
        adapters = self.selection.rows[: len(ids)]
        rows = where(adapters < 0, 0, adapters * (1 + self.ids) + ids + 1)
        return expand(take(self.table, rows), self.b, self.b.shape[2:])[0]


def _padded_rank(loras: list[Lora | None]) -> int:
    return ceil_div(max(lora.rank if lora else 0 for lora in loras), RANK_STEP) * RANK_STEP


def _stack(
    weights: Weights,
    name: str,
    shape: tuple[int, int],
    places: list[tuple[list[Lora | None], int, int]],
    fill: Filler,
    exact: bool = False,
) -> Tensor:
    """Returns a matrix for each adapter, with 0 where none fills it. It is read only if it is uploaded."""
    names = weights.adapters.names

    @cache
    def content() -> NDArray[np.uint8]:
        stack = np.zeros((len(names), *shape), np.float32)
        for index, matrix in enumerate(stack):
            for loras, start, first in places:
                if lora := loras[index]:
                    fill(matrix, start, first, lora)
            if not np.isfinite(matrix).all():
                whose = f"the adapter {names[index]!r:.80}" if names[index] else "the adapter"
                raise FormatError(f"{whose} has NaN or infinity in {name}, so its file is probably damaged")
        return stack.reshape(-1).view(np.uint8)

    entry = Entry(F32, (len(names), *shape), lambda start, stop: content()[start:stop])
    return weights.made(
        name, entry if exact or weights.precision == "exact" else converted(name, entry, BF16)
    )
