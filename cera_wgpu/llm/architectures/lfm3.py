"""LFM3: LFM2's short convolutions, between layers that attend to a window or to everything.

Each head of attention has a gate, and each block a norm after it as well as before.
"""

import numpy as np

from cera_wgpu.kernels.cache import LARGEST_HEAD
from cera_wgpu.llm.architectures import gemma3
from cera_wgpu.llm.architectures.gemma4 import UNROTATED
from cera_wgpu.llm.architectures.lfm2 import KV_HEADS
from cera_wgpu.llm.blocks import (
    Attention,
    Block,
    Cache,
    Embedding,
    GatedMLP,
    Head,
    Network,
    PostNorm,
    PreNormLayer,
    ShortConv,
    plain_rope,
    rope_of,
)
from cera_wgpu.llm.blocks.recurrent import conv_taps
from cera_wgpu.llm.checkpoint import entries
from cera_wgpu.llm.checkpoint.config import EPSILON, Config, optional_size
from cera_wgpu.llm.checkpoint.conversion import Conversion
from cera_wgpu.llm.checkpoint.refusals import refuse_unknown_parameters
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights

ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.5},
}
DEFAULTS = {"head_dim": 128, "num_key_value_heads": 4, "sliding_window": 256, "tie_word_embeddings": True}
NAMES = {
    "self_attn.gate_proj": "attn_gate",
    "self_attn.g_proj": "attn_gate",
    "post_operator_norm": "post_attention_norm",
    "post_ffn_norm": "post_ffw_norm",
}


def network(config: Config, weights: Weights, cache: Cache) -> Network:
    rope, window = rope_of(config, weights), config.window()
    local_rope = plain_rope(config, weights, config.settings.number("rope.freq_base_swa"))

    def mixer(i: int) -> Block:
        if config.of_layer(KV_HEADS, i).get(KV_HEADS) == 0:
            return ShortConv(config, weights, i, cache)
        its_rope, its_window = (local_rope, window) if config.slides(i, period=1) else (rope, None)
        gate = f"blk.{i}.attn_gate.weight" in weights
        return Attention(config, weights, i, cache, its_rope, qk_norm=True, window=its_window, head_gate=gate)

    def layer(i: int) -> gemma3.Layer | PreNormLayer:
        first, second = mixer(i), GatedMLP(config, weights, i)
        if f"blk.{i}.post_attention_norm.weight" not in weights:
            return PreNormLayer(first, second)
        norms = [PostNorm(config, weights, f"blk.{i}.post_{name}_norm") for name in ("attention", "ffw")]
        return gemma3.Layer(first, norms[0], second, norms[1])

    embedding = Embedding(config, weights)
    return Network(embedding, [layer(i) for i in range(config.layers)], Head(config, weights, embedding))


def from_transformers(config: Settings) -> Conversion:
    conversion = Conversion(config, "lfm3", **DEFAULTS, rope_parameters=ROPES, conv_L_cache=7)
    config, settings = conversion.config, conversion.settings
    config.expect("attention_bias", False, "a bias in attention")
    types = conversion.layer_types("conv", "sliding_attention", "full_attention") or [
        "full_attention" if i % 4 == 2 else "sliding_attention" if i and i % 4 == 0 else "conv"
        for i in range(min(conversion.layers, 1 << 16))
    ]
    settings |= {
        KV_HEADS: [settings[KV_HEADS] * (kind != "conv") for kind in types],
        EPSILON: config.number("norm_eps", 1e-5),
        "attention.sliding_window": optional_size(config, "sliding_window"),
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in types],
        "shortconv.l_cache": conv_taps(config, "conv_L_cache"),
    }
    _add_ropes(conversion)
    conversion.named_as = "lfm2"
    conversion.names = {f"{theirs}.weight": f"{ours}.weight" for theirs, ours in NAMES.items()}
    conversion.outer_names = {"embedding_norm.weight": "output_norm.weight"}
    conversion.edit("shortconv.conv.weight", to=entries.squeezed)
    return conversion


def _add_ropes(conversion: Conversion) -> None:
    """The layers that see everything rotate only their fastest pairs."""
    local, full = (conversion.config.section("rope_parameters").section(kind) for kind in ROPES)
    for rope, kinds in (local, ["default"]), (full, ["default", "proportional"]):
        refuse_unknown_parameters(rope)
        if rope.text("rope_type", rope.text("type", "default")) not in kinds:
            raise rope.unsupported("rope_type", "this RoPE")
    pairs, proportional = (
        min(conversion.head_size, LARGEST_HEAD) // 2,
        full.get("rope_type") == "proportional",
    )
    share, factor = (
        full.number(key, 1.0) if proportional else 1 for key in ("partial_rotary_factor", "factor")
    )
    divisors = np.where(np.arange(pairs) < int(min(share, 1) * pairs), factor, UNROTATED)
    conversion.tensors["rope_freqs.weight"] = entries.from_values(divisors)
    conversion.settings |= {
        "rope.freq_base": full.number("rope_theta", 1e6),
        "rope.freq_base_swa": local.number("rope_theta", 1e6),
        "rope.dimension_count": conversion.head_size,
    }
