"""Muse Glimmer: gated attention, a norm before and after each block, and a window on three layers of four.

Only the window layers have RoPE. The embedding is normalized, and the logits are scaled and capped.
"""

from dataclasses import replace

import numpy as np

from cera_wgpu.kernels.cache import LARGEST_HEAD
from cera_wgpu.llm.architectures import gemma3, llama
from cera_wgpu.llm.blocks import Attention, Cache, Embedding, GatedMLP, Head, Network, PostNorm, rope_of
from cera_wgpu.llm.checkpoint import entries
from cera_wgpu.llm.checkpoint.config import Config, optional_number
from cera_wgpu.llm.checkpoint.conversion import Conversion
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.nn.norm import rms_norm
from cera_wgpu.tensor import Tensor

POST_NORM_EPS = 1e-8
DEFAULTS = {"head_dim": 128, "num_key_value_heads": 2, "rms_norm_eps": 1e-5, "sliding_window": 2048}


class NormedEmbedding(Embedding):
    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(config, weights)
        self.ones, self.eps = weights.constant("token_embd_norm", np.ones(config.width)), config.eps

    def __call__(self, ids: Tensor) -> Tensor:
        return rms_norm(super().__call__(ids), self.ones, eps=self.eps)


def network(config: Config, weights: Weights, cache: Cache) -> Network:
    settings, rope, window = config.settings, rope_of(config, weights, "adjacent"), config.window()
    after = replace(config, eps=POST_NORM_EPS)
    embedding, layers = NormedEmbedding(config, weights), []
    for i in range(config.layers):
        its_rope, its_window = (rope, window) if config.slides(i, period=4) else (None, None)
        layers.append(
            gemma3.Layer(
                Attention(config, weights, i, cache, its_rope, qk_norm=True, window=its_window, gate=True),
                PostNorm(after, weights, f"blk.{i}.post_attention_norm"),
                GatedMLP(config, weights, i),
                PostNorm(after, weights, f"blk.{i}.post_ffw_norm"),
            )
        )
    scale, softcap = settings.number("logit_scale"), optional_number(settings, "final_logit_softcapping")
    return Network(embedding, layers, Head(config, weights, embedding, scale=scale, softcap=softcap))


def from_transformers(config: Settings) -> Conversion:
    conversion = Conversion(config, "muse-glimmer", **DEFAULTS)
    config, layers = conversion.config, range(min(conversion.layers, 1 << 16))
    config.expect("hidden_activation", "silu", "this activation")
    config.expect("attention_bias", False, "a bias in attention")
    config.expect("post_norm_eps", POST_NORM_EPS, "this epsilon of the norms after blocks")
    conversion.add_rope()
    conversion.add_window()
    llama.pair_rows(conversion)
    usual = [(conversion.layers - 1 - i) % 4 != 0 for i in layers]
    types = conversion.layer_types("sliding_attention", "full_attention")
    slides = [kind == "sliding_attention" for kind in types] if types else usual
    if list(map(bool, config.list_of("layer_rope_theta", float, int, default=usual))) != slides:
        raise config.unsupported("layer_rope_theta", "RoPE in other layers than those with a window")
    conversion.settings |= {
        "attention.sliding_window_pattern": slides,
        "logit_scale": config.number("output_multiplier", 26**-0.5),
        "final_logit_softcapping": config.number("final_logit_softcapping", 20.0),
    }
    # The norms of Q and K have no weights in transformers. In GGUF, they hold a scale of the scores.
    for name, scale in ("q", config.number("qk_scale_factor", 3.87)), ("k", 1.0):
        weight = entries.from_values(np.full(min(conversion.head_size, LARGEST_HEAD), scale))
        conversion.tensors |= {f"blk.{i}.attn_{name}_norm.weight": weight for i in layers}
    conversion.named_as, conversion.unused = "gemma3", ("model.vision_adapter.", "model.vision_projection.")
    conversion.names["self_attn.gate_proj.weight"] = "attn_gate.weight"
    norms = "attn", "post_attention", "ffn", "post_ffw"
    conversion.edit(*(f".{name}_norm.weight" for name in norms), to=entries.plus_one)
    return conversion
