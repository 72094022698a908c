"""Random operands for an attention, with a sample of the right result in float64."""

from abc import abstractmethod
from dataclasses import replace
from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.formats.table import I32
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.cache import PAGE
from cera_wgpu.model_ops.batch import FEW_TOKENS, Batch, Span
from cera_wgpu.model_ops.paged import copy_rows, new_pages, paged_attention
from cera_wgpu.nn.rope import Rope
from cera_wgpu.nn.sdpa import scaled_dot_product_attention
from cera_wgpu.ops.take import take
from cera_wgpu.planning.attention import AttentionLayer
from cera_wgpu.planning.attention_defaults import AttentionChoice, AttentionProblem
from cera_wgpu.runtime.device import Device
from cera_wgpu.runtime.source import Shader
from cera_wgpu.tensor import Tensor, array
from cera_wgpu.tuning.reference import BOUNDS, normed, rotated, row_error, softmax
from cera_wgpu.tuning.workload import Values, Workload, copies_for, copy_of, sample

DISTINCT = 1024  # tokens, from which a history of any length is drawn


def attention_workload(problem: AttentionProblem, device: Device, turns: bool = True) -> "AttentionWorkload":
    """With `turns`, calls take turns among more copies of the cache than the device's own cache holds."""
    if problem.form.layout == "dense":
        return _Dense(problem, device)
    return _Paged(problem, device, turns)


def bound_of(problem: AttentionProblem) -> float:
    """The error that a workload allows. A norm or RoPE leaves a new key that the cache has to round."""
    prepared = problem.preparation
    rounds = problem.form.heads.dtype != "f32" and prepared and (prepared.norm or prepared.pairing)
    return BOUNDS["fast" if problem.fast or rounds else "exact"]


def _storable(rng: np.random.Generator, *shape: int) -> NDArray[np.float32]:
    """Values of about 1 that f16 and Q8_0 hold exactly."""
    codes = np.clip(np.rint(48 * rng.standard_normal(shape, np.float32)), -127, 127)
    codes[..., ::32] = np.copysign(127, codes[..., ::32])
    return np.asarray(codes / 64, np.float32)


class AttentionWorkload(Workload):
    problem: AttentionProblem
    _tokens: int | None = None  # where the padding of a result starts

    def kernel_of(self, choice: AttentionChoice) -> Shader:
        return replace(choice.kernel, form=self.problem.form, split=choice.splits > 1)

    def _attended(
        self, q: Values, k: Values, v: Values, added: Values, sinks: Values | None = None
    ) -> Values:
        """One query (heads, size) over keys (count, KV heads, size). `added` goes to each key's score."""
        problem = self.problem
        grouped = q.reshape(problem.kv_heads, problem.ratio, -1)
        scores = grouped @ k.transpose(1, 2, 0) / q.shape[-1] ** 0.5
        scores = scores + added
        if sinks is not None:
            scores = np.concatenate([scores, sinks.reshape(*grouped.shape[:2], 1)], axis=-1)
        result: Values = softmax(scores)[..., : len(k)] @ v.swapaxes(0, 1)
        return result.reshape(q.shape)

    @abstractmethod
    def _sampled(self, result: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Some queries' results, and what they should be."""

    def error(self, result: NDArray[Any]) -> float:
        got, expected = self._sampled(result)
        return row_error(got, expected) if np.isfinite(result[: self._tokens]).all() else np.inf

    def _excess(self, result: NDArray[Any]) -> float:
        return self.error(result) / bound_of(self.problem)


class _Paged(AttentionWorkload):
    """Each sequence adds its tokens to a copy of one history."""

    def __init__(self, problem: AttentionProblem, device: Device, turns: bool) -> None:
        self.problem, self.device, rng = problem, device, np.random.default_rng(0)
        heads, prepared = problem.form.heads, problem.preparation
        sequences = (
            max(min(problem.chunks, problem.tokens // (FEW_TOKENS + 1)), 1)
            if problem.chunks
            else problem.tokens
        )
        self._count = problem.tokens // sequences
        page_bytes, own = PAGE * heads.token_bytes(problem.kv_heads), ceil_div(self._count, PAGE)
        room = max(device.profile.binding_bytes // page_bytes - sequences * own, 0)
        shared = min(max(problem.depth - self._count, 0) // PAGE, room)
        histories = min(sequences, copies_for(device, shared * page_bytes or 1), room // max(shared, 1)) or 1
        pages = new_pages(device, heads, problem.kv_heads, histories * shared + sequences * own)

        self._layer = AttentionLayer(heads, problem.kv_heads, heads.size**-0.5, fast=problem.fast)
        width = problem.heads + 2 * problem.kv_heads
        self._distinct = _storable(rng, DISTINCT, width, heads.size)
        self._history = rng.integers(0, DISTINCT, shared * PAGE)
        self._write_history(pages, histories)

        firsts = [(i % histories * shared, histories * shared + i * own) for i in range(sequences)]
        tables = [[*range(old, old + shared), *range(new, new + own)] for old, new in firsts]
        self._batch = Batch(device, problem.tokens, sequences, shared + own)
        self._batch.describe([Span([0] * self._count, len(self._history), table) for table in tables])
        self._batch.shape = replace(self._batch.shape, depth=problem.depth, apart=prepared is not None)
        self._new = _storable(rng, self._batch.shape.tokens, width, heads.size)
        self._qkv = array(self._new.reshape(len(self._new), -1), device=device)
        self._tokens = sequences * self._count
        self._checked = sample(self._tokens, 6)
        self._norm = np.linspace(0.5, 1.5, 2 * heads.size, dtype=np.float32).reshape(2, -1)
        self._sinks = np.linspace(0, 6, problem.heads) if problem.form.sinks else None
        self._options: dict[str, Any] = {
            "sinks": None if self._sinks is None else array(self._sinks, device=device)
        }
        if prepared and prepared.norm:
            self._options["norm"] = array(self._norm, device=device)
        if prepared and prepared.pairing:
            self._options["rope"] = Rope(prepared.rotary, pairing=prepared.pairing, device=device)
        self.copies = copies_for(device, pages.nbytes) if turns else 1
        self._pages = cycle([pages, *(copy_of(pages) for _ in range(self.copies - 1))])

    def _write_history(self, pages: Tensor, histories: int) -> None:
        """With a window of one token, since the attention is not wanted."""
        distinct, shared = (
            array(self._distinct.reshape(DISTINCT, -1), device=self.device),
            len(self._history) // PAGE,
        )
        batch, layer = Batch(self.device, 512, 1, shared), replace(self._layer, window=1)
        for start in range(0, len(self._history), 512):
            ids = self._history[start : start + 512]
            batch.describe([Span([0] * len(ids), start, range(shared))])
            paged_attention(take(distinct, np.resize(ids, batch.shape.tokens)), pages, batch, layer)
        if pairs := [(page % shared, page) for page in range(shared, histories * shared)]:
            copy_rows(pages, array(pairs, device=self.device))

    def call(self) -> Tensor:
        return paged_attention(self._qkv, next(self._pages), self._batch, self._layer, **self._options)

    def _prepared(self, heads: Values, which: int) -> Values:
        """The heads of q or of k of one sequence's new tokens."""
        prepared = self.problem.preparation
        if prepared and prepared.norm:
            heads = normed(heads, self._norm[which])
        if prepared and prepared.pairing:
            turned = rotated(
                heads[..., : prepared.rotary], len(self._history) + np.arange(len(heads)), prepared.pairing
            )
            heads = np.concatenate([turned, heads[..., prepared.rotary :]], axis=-1)
        return heads

    def _sampled(self, result: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        ends = [self.problem.heads, self.problem.heads + self.problem.kv_heads]
        rows, counts = np.unique(self._history, return_counts=True)
        _, old_k, old_v = np.split(self._distinct[rows].astype(np.float64), ends, axis=1)
        expected = []
        for token in self._checked:
            q, k, v = np.split(
                self._new[token - token % self._count : token + 1].astype(np.float64), ends, axis=1
            )
            keys, values = np.concatenate([old_k, self._prepared(k, 1)]), np.concatenate([old_v, v])
            repeats = np.log(np.concatenate([counts, np.ones(len(k))]))
            expected.append(self._attended(self._prepared(q, 0)[-1], keys, values, repeats, self._sinks))
        return result[self._checked].reshape(np.shape(expected)), np.array(expected)


class _Dense(AttentionWorkload):
    def __init__(self, problem: AttentionProblem, device: Device) -> None:
        self.problem, self.device, rng = problem, device, np.random.default_rng(0)
        form, length = problem.form, problem.tokens // problem.chunks
        self._q = _storable(rng, problem.chunks, problem.heads, length, form.heads.size)
        self._k, self._v = _storable(rng, 2, problem.chunks, problem.kv_heads, problem.depth, form.heads.size)
        dtype = "f32" if form.shifted else form.heads.dtype
        self._operands = [
            array(self._q, device=device),
            *(array(a, dtype, device=device) for a in (self._k, self._v)),
        ]
        self._mask = None
        if form.mask:
            self._mask = rng.integers(0, 4, (length, problem.depth), np.int8)
            self._mask[:, 0] = 1
            self._operands.append(array(self._mask, form.mask.name, device=device))

    def call(self) -> Tensor:
        precision, causal = "fast" if self.problem.fast else "exact", self.problem.form.rule == "causal"
        return scaled_dot_product_attention(*self._operands, is_causal=causal, precision=precision)

    def _sampled(self, result: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        form, got, expected = self.problem.form, [], []
        for token in sample(self.problem.chunks * self._q.shape[2], 6):
            sequence, query = divmod(token, self._q.shape[2])
            added = np.where((np.arange(self.problem.depth) > query) & (form.rule == "causal"), -np.inf, 0.0)
            if self._mask is not None:
                added = np.where(self._mask[query], 0.0, -np.inf) if form.mask is I32 else self._mask[query]
            k, v = (a[sequence].swapaxes(0, 1) for a in (self._k, self._v))
            expected.append(self._attended(self._q[sequence, :, query].astype(np.float64), k, v, added))
            got.append(result[sequence, :, query])
        return np.array(got), np.array(expected)
