"""From a source to a Model."""

import os
from typing import Literal

from cera_wgpu.errors import FormatError
from cera_wgpu.kernels.cache import CACHE_DTYPES
from cera_wgpu.llm.architectures import ENCODER
from cera_wgpu.llm.checkpoint.config import Checkpoint
from cera_wgpu.llm.checkpoint.quantizing import target_format
from cera_wgpu.llm.embedding import EmbeddingModel
from cera_wgpu.llm.encoder import Encoder
from cera_wgpu.llm.generation.drafts import Drafter
from cera_wgpu.llm.generation.sampling import whole_number
from cera_wgpu.llm.loading.assembly import assembled
from cera_wgpu.llm.loading.files import model_files
from cera_wgpu.llm.model import Model
from cera_wgpu.llm.text.tokenizers.tokenizer import Tokenizer
from cera_wgpu.ops.checks import is_fast
from cera_wgpu.runtime.device import Device
from cera_wgpu.tensor import resolve_device


def load(
    source: str | os.PathLike[str],
    quantize: str | None = None,
    context: int | None = None,
    precision: str = "fast",
    device: Device | None = None,
    *,
    cache: str | None = None,
    draft: Literal["ngram"] | Model | None = None,
) -> Model:
    """Returns the model of a GGUF file, of `owner/repo:Q4_K_M` on the hub, or of a safetensors checkpoint.

    `quantize` is the dtype for float weights. `context` is the number of tokens in the KV cache, which all
    sequences share; it defaults to the model's, cut to 8192 tokens and to 1 GiB. `cache` is its dtype: "f32",
    "f16" or "q8_0". `draft` guesses tokens ahead: "ngram", or a smaller Model with the same vocabulary.
    """
    # The arguments are checked first, because a download can take an hour.
    format = None if quantize is None else target_format(quantize)
    context = None if context is None else whole_number("context", context, 1)
    usual = "f16" if is_fast(precision) else "f32"
    if (cache_dtype := usual if cache is None else str(cache).lower()) not in CACHE_DTYPES:
        raise FormatError(f"unknown cache {cache!r:.80}; it is one of {', '.join(CACHE_DTYPES)}")
    if not isinstance(draft, Model | None) and draft != "ngram":
        raise FormatError(f"draft must be 'ngram' or a Model, got {draft!r:.80}")
    device = resolve_device(device)

    files = model_files(source, format)
    checkpoint, tokenizer = files.checkpoint, files.tokenizer
    if checkpoint.architecture == ENCODER:
        if cache or draft:
            raise FormatError("an embedding model has no cache, and takes no draft")
        return EmbeddingModel(Encoder(checkpoint, device, precision, context), files)
    drafter = Drafter(None) if draft else None
    if isinstance(draft, Model):
        _check_draft(draft, checkpoint, tokenizer)
        drafter = Drafter(draft.engine.continuations)
    engine = assembled(checkpoint, device, precision, cache_dtype, context, drafter)
    return Model(engine, tokenizer, files.ends, files)


def _check_draft(draft: Model, checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> None:
    """Models of one family can pad the same vocabulary to different sizes."""
    if tokenizer and draft.tokenizer:
        theirs = draft.tokenizer.tokens
        for id, token in tokenizer.tokens.items():
            if theirs.get(id, token) != token:
                raise FormatError(
                    f"the draft has another vocabulary: its token {id} is {theirs[id]!r:.80}, "
                    f"not {token!r:.80}"
                )
    elif (table := checkpoint.tensors.get("token_embd.weight")) and table.shape[0] != draft.engine.vocabulary:
        raise FormatError(
            f"the draft has another vocabulary, of {draft.engine.vocabulary} tokens and not {table.shape[0]}"
        )
