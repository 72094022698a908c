"""Quantizes float weights while they are read, so that the host holds only one piece at a time."""

import re
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import FormatError, did_you_mean
from cera_wgpu.formats import host
from cera_wgpu.formats.layout import Bytes
from cera_wgpu.formats.quantizers import QUANTIZERS, check_finite, encode
from cera_wgpu.formats.table import FORMATS, Format, lookup
from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.checkpoint.config import Checkpoint
from cera_wgpu.llm.checkpoint.entries import FLOATS, floats

SUBSTITUTES = tuple(
    FORMATS[name] for name in ("q4_0", "q5_0", "q5_1", "q8_0")
)  # blocks of 32, coarsest first
MIXES = {"q4_k_m": "q4_k", "q5_k_m": "q5_k"}  # and the format of most of their matrices
# Biases, routers, convolutions, classifiers and tables of positions are small, and sensitive.
KEPT = re.compile(
    r"\.bias$|ffn_gate_inp|conv(1d)?\.weight$|ssm_([ad]$|norm)|per_layer_model_proj|position_embd|token_types|^cls"
)


def target_format(dtype: str) -> str:
    """Returns the name of a format or a mix. Raises if it has no quantizer, before any download."""
    known = [name for name, format in FORMATS.items() if format in FLOATS or format.name in QUANTIZERS]
    if not isinstance(dtype, str) or dtype.lower() not in (*known, *MIXES):
        near = did_you_mean(dtype, [*known, *MIXES])
        raise FormatError(
            f"weights cannot be quantized to {dtype!r:.80} here{near}; the formats are "
            f"{', '.join([*known, *MIXES])}. llama.cpp's llama-quantize makes the others"
        )
    return dtype.lower()


def quantized(checkpoint: Checkpoint, target: str) -> Checkpoint:
    """Matrices, and stacks of experts, take the target's formats. Everything else stays as it is."""
    tensors, usual = dict(checkpoint.tensors), MIXES.get(target, target)
    finer = _finer_formats(checkpoint) if target in MIXES else {}
    for name, entry in checkpoint.tensors.items():
        format = lookup(finer.get(name, usual))
        if len(entry.shape) >= 2 and entry.format is not format and not KEPT.search(name):
            if entry.format.name == "mxfp4" and "_exps" in name:  # as gpt-oss's are trained
                continue
            if entry.format not in FLOATS:
                raise FormatError(f"quantize needs float weights, but {name!r:.80} is already {entry.format}")
            tensors[name] = converted(name, entry, _fitting(format, entry))
    return replace(checkpoint, tensors=tensors)


def _finer_formats(checkpoint: Checkpoint) -> dict[str, str]:
    """llama.cpp's mixes spend more bits on the output, and on V and the down projection of some layers."""

    def favoured(index: int, count: int) -> bool:
        return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2

    def layers(kind: str) -> list[tuple[int, str]]:
        found = (re.fullmatch(rf"blk\.(\d{{1,9}})\.(?:{kind})\.weight", name) for name in checkpoint.tensors)
        return sorted((int(match[1]), match[0]) for match in found if match)

    settings = checkpoint.metadata.under(checkpoint.architecture)
    count, values = settings.size("block_count"), layers("attn_v|attn_qkv|attn_qkv_gate")
    heads = settings.get("attention.head_count")
    finer = {"output.weight" if "output.weight" in checkpoint.tensors else "token_embd.weight": "q6_k"}
    if count == 80 and settings.get("attention.head_count_kv") not in (None, heads):  # 70B, whose V is small
        finer |= {name: "q5_k" for _, name in values}
    finer |= {name: "q6_k" for i, (_, name) in enumerate(values) if favoured(i, len(values))}
    finer |= {name: "q6_k" for i, name in layers(r"ffn_down\w*") if favoured(i, count)}
    if settings.get("expert_count") == 8:
        finer |= {name: "q8_0" for _, name in values + layers("attn_k")}
        finer |= {name: "q5_k" for _, name in layers("attn_output")}
    return finer


def _fitting(format: Format, entry: Entry) -> Format:
    """Returns the format, or the next finer one if the rows are no whole number of its blocks."""
    finer = (f for f in SUBSTITUTES if f.block_bytes / f.block > format.block_bytes / format.block)
    return next((f for f in (format, *finer) if entry.shape[-1] % f.block == 0), entry.format)


def converted(name: str, entry: Entry, format: Format) -> Entry:
    """Returns a float tensor in another format. `name` is for errors."""

    def read(start: int, stop: int) -> Bytes:
        first, last = (offset // format.block_bytes * format.block for offset in (start, stop))
        values = floats(entry, first, last)
        try:
            check_finite(values, format)
            return _encoded(values, format)
        except FormatError as error:
            raise FormatError(f"tensor {name!r:.80}, counting from element {first}: {error}") from None

    return entry if format is entry.format else Entry(format, entry.shape, read)


def _encoded(values: NDArray[np.float32], format: Format) -> Bytes:
    if format in host.NUMPY_TYPES:
        return host.converted(values, format).view(np.uint8)
    return encode(values, format)
