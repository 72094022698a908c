"""From a source to a Model."""

import os
from pathlib import Path

from cera_wgpu.io.gguf import open_gguf
from cera_wgpu.llm.generation.engine import Engine
from cera_wgpu.llm.generation.sampling import whole_number
from cera_wgpu.llm.loading.checkpoint import Checkpoint, Config
from cera_wgpu.llm.loading.from_gguf import gguf_checkpoint
from cera_wgpu.llm.loading.from_safetensors import safetensors_checkpoint, safetensors_config
from cera_wgpu.llm.loading.quantizing import quantized, target_format
from cera_wgpu.llm.loading.settings import Settings
from cera_wgpu.llm.loading.sources import Folder, locate
from cera_wgpu.llm.model import Model
from cera_wgpu.llm.text.tokenizer import Tokenizer
from cera_wgpu.llm.text.tokenizer_gguf import gguf_tokenizer
from cera_wgpu.llm.text.tokenizer_json import configured_ends, json_tokenizer
from cera_wgpu.ops.checks import is_fast
from cera_wgpu.runtime.device import Device
from cera_wgpu.tensor import resolve_device

LONGEST_DEFAULT_CONTEXT = 8192
DEFAULT_CACHE_BYTES = 1 << 30
CONTEXT_STEP = 256


def load(
    source: str | os.PathLike[str],
    quantize: str | None = None,
    context: int | None = None,
    precision: str = "fast",
    device: Device | None = None,
) -> Model:
    """Loads a GGUF file, `owner/repo:Q4_K_M` on the Hugging Face hub, or a safetensors folder or repository.

    `quantize` is the dtype for float weights. `context` defaults to the model's, cut to 8192 tokens and to
    1 GiB of KV cache.
    """
    # The arguments are checked first, because a download can take an hour.
    format = None if quantize is None else target_format(quantize)
    context = None if context is None else whole_number("context", context, 1)
    fast = is_fast(precision)
    device = resolve_device(device)

    checkpoint, tokenizer, ends = read(locate(source))
    if format is not None:
        checkpoint = quantized(checkpoint, format)
    context = context or default_context(checkpoint.config, fast)
    return Model(Engine(checkpoint, context, precision, device), tokenizer, ends)


def read(place: Path | Folder) -> tuple[Checkpoint, Tokenizer | None, frozenset[int]]:
    """The weights, the tokenizer, and the tokens that end a generation."""
    if isinstance(place, Folder):
        config = safetensors_config(place)
        tokenizer, ends = json_tokenizer(place), configured_ends(place)
        checkpoint = safetensors_checkpoint(place, config)
    else:
        values, entries = open_gguf(place)
        metadata = Settings(values, place)
        checkpoint, tokenizer, ends = (
            gguf_checkpoint(metadata, entries),
            gguf_tokenizer(metadata),
            frozenset(),
        )
    return checkpoint, tokenizer, (ends | tokenizer.ends) if tokenizer else ends


def default_context(config: Config, fast: bool) -> int:
    token_bytes = 2 * config.layers * config.kv_heads * config.head_size * (2 if fast else 4)
    affordable = max(DEFAULT_CACHE_BYTES // max(token_bytes, 1) // CONTEXT_STEP, 1) * CONTEXT_STEP
    return min(config.context, LONGEST_DEFAULT_CONTEXT, affordable)
