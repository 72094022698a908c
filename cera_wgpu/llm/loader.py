"""From a source to a Model."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

from cera_wgpu.errors import DeviceError, FormatError
from cera_wgpu.kernels.cache import CACHE_DTYPES
from cera_wgpu.llm.architectures import ENCODER
from cera_wgpu.llm.checkpoint.config import Checkpoint
from cera_wgpu.llm.checkpoint.pooling import Pooling, pooling_of
from cera_wgpu.llm.checkpoint.quantizing import target_format
from cera_wgpu.llm.decoder import Decoder
from cera_wgpu.llm.embedding import EmbeddingModel
from cera_wgpu.llm.encoder import Encoder
from cera_wgpu.llm.generation.drafts import Drafter
from cera_wgpu.llm.generation.guessing import own_guesses
from cera_wgpu.llm.generation.sampling import whole_number
from cera_wgpu.llm.loading import sizes
from cera_wgpu.llm.loading.adapters import Sources
from cera_wgpu.llm.loading.assembly import Assembly
from cera_wgpu.llm.loading.files import ModelFiles, Projector, model_files
from cera_wgpu.llm.loading.plan import Plan
from cera_wgpu.llm.loading.projectors import checked_tower, with_tower
from cera_wgpu.llm.loading.survey import Recipe
from cera_wgpu.llm.model import Model
from cera_wgpu.llm.text.tokenizers.encoders import encoder_tokenizer
from cera_wgpu.llm.text.tokenizers.tokenizer import Tokenizer
from cera_wgpu.ops.checks import is_fast
from cera_wgpu.runtime.device import Device
from cera_wgpu.tensor import resolve_device


def load(
    source: str | os.PathLike[str],
    quantize: str | None = None,
    context: int | None = None,
    precision: str = "fast",
    device: Device | Sequence[Device] | None = None,
    *,
    cache: str | None = None,
    draft: Literal["ngram", "mtp"] | Model | None = None,
    memory: int | str | None = None,
    projector: Projector = None,
    lora: Sources = None,
) -> Model | EmbeddingModel:
    """Returns the model of a GGUF file, of `owner/repo:Q4_K_M` on the hub, or of a safetensors checkpoint.

    `quantize` is the dtype for float weights. `context` is the number of tokens in the KV cache, which all
    sequences share; it defaults to the trained context, or the most that fits. `cache` is its dtype: "f32",
    "f16" or "q8_0". `draft` guesses tokens ahead: "ngram", "mtp" for the model's own layer for that, or a
    smaller Model with the same vocabulary.

    `memory` is the most that the model may take of each device, in bytes or as a text such as "6GiB". It
    defaults to what is free, less a margin. With several devices, the layers are spread over them in order.

    `projector` is the mmproj file with a GGUF's vision tower. By default it is sought in the model's file,
    beside that and in its repository. False loads no tower.

    `lora` is a PEFT folder or repository, or llama.cpp's GGUF adapter, which applies to everything; or a dict
    of such, from which the option `lora` chooses by name. It defaults to an adapter in the model's folder.
    """
    asked = _checked(quantize, context, precision, device, cache, draft, memory)
    files = asked.files(source, projector, lora)
    if pooling := asked.pooling(files.checkpoint):
        return _embedding_model(files, pooling, asked)
    drafter = Drafter(None) if draft else None
    if isinstance(draft, Model):
        _check_draft(draft, files.checkpoint, files.tokenizer)
        drafter = Drafter(draft.engine.continuations)
    assembly = asked.assembly(files.checkpoint)
    engine = assembly.engine(drafter)
    if asked.guesses:
        engine.drafter = Drafter(partial(own_guesses, engine.runner, engine.scheduler))
    return Model(engine, files.tokenizer, files.ends, files, assembly.plan)


def plan(
    source: str | os.PathLike[str],
    quantize: str | None = None,
    context: int | None = None,
    precision: str = "fast",
    device: Device | Sequence[Device] | None = None,
    *,
    cache: str | None = None,
    draft: Literal["ngram", "mtp"] | Model | None = None,
    memory: int | str | None = None,
    projector: Projector = None,
    lora: Sources = None,
) -> Plan:
    """Returns the Plan that `load` would follow, or raises as it would. It reads only the headers."""
    asked = _checked(quantize, context, precision, device, cache, draft, memory)
    checkpoint = asked.files(source, projector, lora, remote=True).checkpoint
    if (pooling := asked.pooling(checkpoint)) and checkpoint.architecture == ENCODER:
        return asked.encoder(checkpoint, pooling).plan
    return asked.assembly(checkpoint).plan


def _embedding_model(files: ModelFiles, pooling: Pooling, asked: "_Arguments") -> EmbeddingModel:
    if files.checkpoint.architecture != ENCODER:
        assembly = asked.assembly(files.checkpoint)
        decoder = Decoder(assembly.engine(None), assembly.plan, pooling.kind)
        return EmbeddingModel(decoder, files.tokenizer, pooling, files)
    encoder = asked.encoder(files.checkpoint, pooling)
    model = EmbeddingModel(encoder, encoder_tokenizer(files.checkpoint.metadata), pooling, files)
    encoder.upload()
    return model


class _Arguments(NamedTuple):
    quantize: str | None
    context: int | None
    precision: str
    devices: list[Device]
    cache: str | None
    drafts: bool
    guesses: bool  # with the model's own layer
    memory: int | None

    def files(
        self, source: str | os.PathLike[str], projector: Projector, lora: Sources, remote: bool = False
    ) -> ModelFiles:
        files = model_files(
            source, self.quantize, remote=remote, projector=projector, lora=lora, guesses=self.guesses
        )
        check = partial(checked_tower, files.checkpoint, self.devices[0])
        return replace(files, checkpoint=with_tower(files.checkpoint, check, asked=bool(projector)))

    def assembly(self, checkpoint: Checkpoint) -> Assembly:
        cache = self.cache or ("f16" if is_fast(self.precision) else "f32")
        return Assembly(
            Recipe(checkpoint, self.precision, cache, self.guesses), self.devices, self.context, self.memory
        )

    def pooling(self, checkpoint: Checkpoint) -> Pooling | None:
        pooling = pooling_of(checkpoint)
        if pooling and self.drafts:
            raise FormatError("an embedding model or a reranker takes no draft")
        if self.cache and checkpoint.architecture == ENCODER:
            raise FormatError("an encoder has no cache")
        return pooling

    def encoder(self, checkpoint: Checkpoint, pooling: Pooling) -> Encoder:
        """An encoder is small, so it takes only the first device."""
        return Encoder(checkpoint, pooling.kind, self.devices[0], self.precision, self.context, self.memory)


def _checked(
    quantize: Any, context: Any, precision: Any, device: Any, cache: Any, draft: Any, memory: Any
) -> _Arguments:
    """The arguments are checked first, because a download can take an hour."""
    quantize = None if quantize is None else target_format(quantize)
    context = None if context is None else whole_number("context", context, 1)
    memory = None if memory is None else sizes.parsed(memory)
    is_fast(precision)
    if cache is not None and (cache := str(cache).lower()) not in CACHE_DTYPES:
        raise FormatError(f"unknown cache {cache!r:.80}; it is one of {', '.join(CACHE_DTYPES)}")
    if not isinstance(draft, Model | None) and draft not in ("ngram", "mtp"):
        raise FormatError(f"draft must be 'ngram', 'mtp' or a Model, got {draft!r:.80}")
    devices = list(map(resolve_device, device if isinstance(device, list | tuple) else [device]))
    if not devices or len(set(devices)) < len(devices):
        raise DeviceError(f"device must be a Device, or a list of different ones, got {device!r}")
    return _Arguments(quantize, context, precision, devices, cache, bool(draft), draft == "mtp", memory)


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
