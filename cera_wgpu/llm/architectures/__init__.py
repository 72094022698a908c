"""The architectures: their networks by GGUF's names, and their conversions by transformers' model types."""

from collections.abc import Callable
from typing import Protocol

from cera_wgpu.llm.architectures import (
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    lfm2,
    llama,
    phi3,
    qwen2,
    qwen3,
    qwen35,
)
from cera_wgpu.llm.blocks import Cache, Head
from cera_wgpu.llm.checkpoint.config import Config
from cera_wgpu.llm.checkpoint.conversion import Conversion
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.model_ops.batch import Batch
from cera_wgpu.tensor import Tensor


class Network(Protocol):
    """What generation needs of a model."""

    head: Head

    def __call__(self, ids: Tensor, batch: Batch) -> Tensor:
        """Returns the final state of each of the batch's tokens, for `head` to turn into logits."""


ENCODER = "bert"  # in both kinds of file. It embeds, and all the others generate.

ARCHITECTURES: dict[str, Callable[[Config, Weights, Cache], Network]] = {
    "llama": llama.Llama,
    "qwen2": qwen2.Qwen2,
    "qwen3": qwen3.Qwen3,
    "qwen3moe": qwen3.Qwen3,
    "qwen35": qwen35.Qwen35,
    "qwen35moe": qwen35.Qwen35,
    "gemma3": gemma3.Gemma3,
    "gemma4": gemma4.Gemma4,
    "gpt-oss": gpt_oss.GptOss,
    "granite": granite.Granite,
    "granitemoe": granite.Granite,
    "lfm2": lfm2.Lfm2,
    "lfm2moe": lfm2.Lfm2,
    "phi3": phi3.Phi3,
}

MODEL_TYPES: dict[str, Callable[[Settings], Conversion]] = {
    "llama": llama.from_transformers,
    "qwen2": qwen2.from_transformers,
    "qwen3": qwen3.from_transformers,
    "qwen3_moe": qwen3.from_moe,
    "qwen3_5_text": qwen35.from_transformers,
    "qwen3_5_moe_text": qwen35.from_moe,
    "gemma3_text": gemma3.from_transformers,
    "gemma4_text": gemma4.from_transformers,
    "gemma4_unified_text": gemma4.from_unified,
    "gpt_oss": gpt_oss.from_transformers,
    "granite": granite.from_transformers,
    "granitemoe": granite.from_transformers,
    "granitemoeshared": granite.from_transformers,
    "granitemoehybrid": granite.from_hybrid,
    "lfm2": lfm2.from_transformers,
    "lfm2_moe": lfm2.from_moe,
    "mistral": llama.from_mistral,
    "mixtral": llama.from_mixtral,
    "phi3": phi3.from_transformers,
}
