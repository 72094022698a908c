"""Gemma 3: a norm before and after each block, GeGLU, and a window on five layers of six."""

from collections.abc import Callable
from dataclasses import dataclass

from cera_wgpu.llm.blocks import (
    Attention,
    Block,
    Cache,
    Embedding,
    GatedMLP,
    Head,
    Network,
    PostNorm,
    plain_rope,
    rope_of,
)
from cera_wgpu.llm.checkpoint import entries
from cera_wgpu.llm.checkpoint.config import Config, optional_number
from cera_wgpu.llm.checkpoint.conversion import Conversion
from cera_wgpu.llm.checkpoint.llama_cpp import gemma3_usual_scale
from cera_wgpu.llm.checkpoint.refusals import refuse_unknown_parameters
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.model_ops.batch import Batch
from cera_wgpu.tensor import Tensor

DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_size": 2304,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}


@dataclass
class Layer:
    attention: Block
    attention_norm: PostNorm
    mlp: Callable[[Tensor, Batch], Tensor]
    mlp_norm: PostNorm
    add_extra: Callable[[Tensor, Tensor], Tensor] | None = None  # in Gemma 4

    def __call__(self, x: Tensor, batch: Batch, extra: Tensor | None) -> Tensor:
        x = self.attention_norm(self.attention(x, batch), residual=x)
        x = self.mlp_norm(self.mlp(x, batch), residual=x)
        return self.add_extra(x, extra) if self.add_extra and extra is not None else x


def network(config: Config, weights: Weights, cache: Cache) -> Network:
    settings, window = config.settings, config.window()
    rope = rope_of(config, weights)
    local_rope = plain_rope(config, weights, settings.number("rope.freq_base_swa", 1e4))
    scale = optional_number(settings, "attention.scale") or gemma3_usual_scale(config)
    embedding, layers = Embedding(config, weights, scale=config.width**0.5), []
    for i in range(config.layers):
        slides = bool(settings.get("attention.sliding_window")) and config.slides(i, period=6)
        its_rope, its_window = (local_rope, window) if slides else (rope, None)
        layers.append(
            Layer(
                Attention(
                    config,
                    weights,
                    i,
                    cache,
                    its_rope,
                    qk_norm=True,
                    scale=scale,
                    window=its_window,
                    ahead=True,
                ),
                PostNorm(config, weights, f"blk.{i}.post_attention_norm"),
                GatedMLP(config, weights, i, activation="gelu"),
                PostNorm(config, weights, f"blk.{i}.post_ffw_norm"),
            )
        )
    softcap = optional_number(settings, "final_logit_softcapping")
    return Network(embedding, layers, Head(config, weights, embedding, softcap=softcap))


def add_gemma_settings(conversion: Conversion) -> None:
    """Adds what Gemma 3 and 4 have in common."""
    config = conversion.config
    for key in "hidden_activation", "hidden_act":
        config.expect(key, "gelu_pytorch_tanh", "this activation")
    conversion.add_window(period=config.size("sliding_window_pattern", 6))
    local = config.section("rope_parameters").section("sliding_attention")
    refuse_unknown_parameters(local)
    local.expect("type", "default", "a scaled RoPE in the window layers")
    local.expect("rope_type", "default", "a scaled RoPE in the window layers")
    local.expect("partial_rotary_factor", 1, "partial RoPE in the window layers")
    conversion.settings |= {
        "rope.freq_base_swa": local.number("rope_theta", config.number("rope_local_base_freq", 1e4)),
        "final_logit_softcapping": optional_number(config, "final_logit_softcapping") or 0.0,
    }


def from_transformers(config: Settings) -> Conversion:
    conversion = Conversion(config, "gemma3", **DEFAULTS, sliding_window=4096, rope_theta=1e6)
    add_gemma_settings(conversion)
    rope = conversion.rope_parameters()
    conversion.add_rope(rope.section("full_attention") if rope.get("full_attention") else rope)
    conversion.settings["attention.scale"] = config.number("query_pre_attn_scalar", 256.0) ** -0.5
    conversion.edit("norm.weight", to=entries.plus_one)
    return conversion
