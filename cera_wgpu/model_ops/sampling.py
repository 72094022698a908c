"""Choosing a token for each row of logits, with that row's own settings, on the GPU."""

import struct
from collections.abc import Mapping, Sequence
from itertools import accumulate
from math import log
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.formats.table import I32
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.sampling import Adjust, Draw, Histogram, Pick, Scan
from cera_wgpu.model_ops.buffers import in_one_binding, mutable, overwrite
from cera_wgpu.ops.launch import launch
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import as_f32
from cera_wgpu.planning.views import View
from cera_wgpu.runtime.device import Device
from cera_wgpu.tensor import Tensor

MOST_PARTS = 64  # of a row
NO_ROUND = -1
EDIT = np.dtype([("id", "<u4"), ("added", "<f4"), ("penalty", "<f4"), ("unused", "<u4")])
BIAS = np.dtype([("id", "<u4"), ("added", "<f4")])
CHOSEN = np.dtype([("id", "<i4"), ("logprob", "<f4"), ("log_total", "<f4"), ("unused", "<u4")])
"""What a row gives. The id is -1 if its largest logit is NaN or infinite, or if its mask allows nothing."""

_ROW = struct.Struct("<fIff8I")


class RowSettings(NamedTuple):
    """The edits, the bias and the mask apply first, then the temperature, and then the filters in order."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    key: tuple[int, int] = (0, 0)  # from the seed
    position: int = 0
    edits: NDArray[np.void] | None = None  # of dtype EDIT, with no id twice
    mask: NDArray[np.uint32] | None = None  # a bit for each id, which is set if it is allowed
    forced: int = -1  # an id to take in place of a choice, for its log-probability
    bias: NDArray[np.void] | None = None  # from `bias_table`


class Stages(NamedTuple):
    """The parts of sampling that any row needs."""

    adjusts: bool = False
    draws: bool = False
    top_k: bool = False
    top_p: bool = False
    logprobs: bool = False


def bias_table(bias: Mapping[int, float]) -> NDArray[np.void]:
    """Returns a BIAS whose id is the number of entries, and then the entries in the order of their ids."""
    return np.array([(len(bias), 0), *sorted(bias.items())], BIAS)


class Biases:
    """Keeps rows' bias tables on the device, so that a step uploads none that the step before had."""

    def __init__(self, device: Device) -> None:
        self.tensor = mutable(device, I32, 1024)
        self._tables: list[NDArray[np.void]] = []  # kept alive, so that their ids stay theirs
        self.starts: dict[int, int] = {}  # by the id() of a table. No table starts at 0.

    def hold(self, tables: list[NDArray[np.void]]) -> None:
        """Uploads the tables unless all are there. `tensor` is replaced if it is too small."""
        if all(id(table) in self.starts for table in tables):
            return
        self.starts = {}
        self._tables = list({id(table): table for table in tables}.values())
        data = np.concatenate([np.zeros(1, BIAS), *self._tables]).view(np.uint8)
        if data.nbytes > self.tensor.nbytes:
            self.tensor = mutable(self.tensor.device, I32, data.nbytes // 2)
        overwrite(self.tensor, data.data)
        self.starts = dict(zip(map(id, self._tables), accumulate(map(len, self._tables), initial=1)))


def encoded(
    rows: Sequence[RowSettings], count: int, logprobs: bool, biases: Biases | None = None
) -> tuple[bytes, Stages]:
    """Returns the settings of `count` rows as the kernels read them. Those that are not given are greedy.

    A row has three vectors of four words: the filters; the key, the position and the forced id plus one; and
    the first vector of its edits, their number, the first vector of its mask, and the start of its bias in
    `biases`, which must hold it. Edits and masks follow.
    """
    tail: list[bytes] = []
    heads, end, biased = [], 3 * count, False
    for row in rows:
        edits = b"" if row.edits is None else row.edits.tobytes()
        mask = b"" if row.mask is None else row.mask.tobytes() + bytes(-row.mask.nbytes % 16)
        coldness = row.temperature and min(max(1 / float(row.temperature), 1e-30), 1e30)
        filters = coldness, min(row.top_k, 2**31), row.top_p, log(row.min_p) if row.min_p else -3e38
        bias = 0
        if row.bias is not None and biases:
            bias, biased = biases.starts[id(row.bias)], True
        places = end, len(edits) // 16, (end + len(edits) // 16) * bool(mask), bias
        heads.append(_ROW.pack(*filters, *row.key, row.position, row.forced + 1, *places))
        tail += edits, mask
        end += (len(edits) + len(mask)) // 16
    drawn = [row for row in rows if row.temperature]
    stages = Stages(
        biased or end > 3 * count,
        bool(drawn),
        any(row.top_k for row in drawn),
        any(row.top_p < 1 for row in drawn),
        logprobs,
    )
    return b"".join([*heads, bytes(_ROW.size * (count - len(rows))), *tail]), stages


def sample(
    logits: Tensor, settings: Tensor, chosen: Tensor, stages: Stages, biases: Biases | None = None
) -> None:
    """Writes a CHOSEN for each row of `logits` to the mutable Tensor `chosen`."""
    launch(_plan, (logits, settings, chosen, biases.tensor if biases else settings), stages)


def _plan(plan: Builder, raw: View, settings: View, chosen: View, biases: View, stages: Stages) -> None:
    rows, vocabulary = raw.shape
    parts = min(ceil_div(vocabulary, 2048), MOST_PARTS)
    shape = {"unroll": 1 if plan.device.cpu else 5, "width": 256 if plan.device.threads >= 256 else 128}
    groups, sizes = rows * parts, {"vocabulary": vocabulary, "parts": parts}
    raw = in_one_binding(as_f32(plan, raw))
    bound: dict[str, View | int] = {"settings": settings, "logits": raw}

    def scanned(at_one: bool, totals: bool) -> int:
        scans = plan.scratch(16 * groups)
        plan.launch(
            Scan(**shape), groups, bound | {"scans": scans}, sizes | {"raw": at_one, "totals": totals}
        )
        return scans

    raw_scans = scanned(True, True) if stages.logprobs else None
    if stages.adjusts:
        adjusted = plan.scratch(4 * raw.size)
        plan.launch(Adjust(**shape), groups, bound | {"out": adjusted, "biases": biases}, sizes)
        bound["logits"] = adjusted
    reuses = raw_scans and not stages.adjusts and not stages.top_p
    candidates = raw_scans if raw_scans and reuses else scanned(False, stages.top_p)
    if stages.draws:
        bound |= dict.fromkeys(("scans", "histograms", "searches"), candidates)
        before = NO_ROUND
        for round in [0, 1, 2, 3] * stages.top_k + [4, 5, 6, 7] * stages.top_p:
            made = {"histograms": plan.scratch(1024 * groups), "searches": plan.scratch(16 * rows)}
            written = {f"next_{name}": slot for name, slot in made.items()}
            plan.launch(
                Histogram(**shape), groups, bound | written, sizes | {"round": round, "before": before}
            )
            bound, before = bound | made, round
        candidates = plan.scratch(16 * groups)
        plan.launch(Draw(**shape), groups, bound | {"candidates": candidates}, sizes | {"before": before})
    bound |= {"logits": raw, "scans": raw_scans or candidates, "candidates": candidates, "chosen": chosen}
    plan.launch(Pick(unroll=1, logprobs=stages.logprobs), rows, bound, sizes)
