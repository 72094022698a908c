"""The architectures: their networks by GGUF's names, and their conversions by transformers' model types."""

from collections.abc import Callable

from cera_wgpu.llm.architectures import (
    deepseek3,
    gemma3,
    gemma4,
    glm4_moe,
    gpt_oss,
    granite,
    lfm2,
    lfm3,
    llama,
    ministral3,
    muse_glimmer,
    nemotron_h,
    phi3,
    qwen2,
    qwen3,
    qwen35,
)
from cera_wgpu.llm.blocks import Cache, Network
from cera_wgpu.llm.checkpoint.config import Config
from cera_wgpu.llm.checkpoint.conversion import Conversion
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights

ENCODER = "bert"  # all the others are decoders
ENCODER_TYPES = ("bert", "xlm-roberta")

ARCHITECTURES: dict[str, Callable[[Config, Weights, Cache], Network]] = {
    "llama": llama.network,
    "qwen2": qwen2.network,
    "qwen3": qwen3.network,
    "qwen3moe": qwen3.network,
    "qwen3vl": qwen3.network,
    "qwen3vlmoe": qwen3.network,
    "qwen35": qwen35.network,
    "qwen35moe": qwen35.network,
    "gemma3": gemma3.network,
    "gemma4": gemma4.network,
    "gpt-oss": gpt_oss.network,
    "granite": granite.network,
    "granitemoe": granite.network,
    "granitehybrid": granite.network,
    "lfm2": lfm2.network,
    "lfm2moe": lfm2.network,
    "lfm3": lfm3.network,
    "phi3": phi3.network,
    "mistral3": ministral3.network,
    "deepseek2": deepseek3.network,
    "glm4moe": glm4_moe.network,
    "nemotron_h": nemotron_h.network,
    "nemotron_h_moe": nemotron_h.network,
    "muse-glimmer": muse_glimmer.network,
}

MODEL_TYPES: dict[str, Callable[[Settings], Conversion]] = {
    "llama": llama.from_transformers,
    "qwen2": qwen2.from_transformers,
    "qwen3": qwen3.from_transformers,
    "qwen3_moe": qwen3.from_moe,
    "qwen3_vl_text": qwen3.from_vl,
    "qwen3_vl_moe_text": qwen3.from_vl_moe,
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
    "lfm3": lfm3.from_transformers,
    "mistral": llama.from_mistral,
    "mixtral": llama.from_mixtral,
    "phi3": phi3.from_transformers,
    "ministral3": ministral3.from_transformers,
    "deepseek_v3": deepseek3.from_transformers,
    "glm4_moe": glm4_moe.from_transformers,
    "glm4_moe_lite": deepseek3.from_flash,
    "nemotron_h": nemotron_h.from_transformers,
    "muse_glimmer_text": muse_glimmer.from_transformers,
}
