"""Gemma 4: Gemma 3 with larger heads where there is no window, and a norm of V.

Its models also have some of these: last layers that attend to earlier ones' keys and values, an embedding
for each layer, and experts beside the MLP.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from cera_wgpu.kernels.cache import LARGEST_HEAD
from cera_wgpu.llm.architectures.gemma3 import DEFAULTS, Layer, add_gemma_settings
from cera_wgpu.llm.blocks import (
    Attention,
    Cache,
    Embedding,
    ExpertMLPs,
    GatedMLP,
    Head,
    Linear,
    Network,
    PostNorm,
    RMSNorm,
    plain_rope,
    rope_of,
)
from cera_wgpu.llm.checkpoint import entries
from cera_wgpu.llm.checkpoint.config import Config, optional_number, optional_size
from cera_wgpu.llm.checkpoint.conversion import Conversion
from cera_wgpu.llm.checkpoint.refusals import refuse_unknown_parameters
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.model_ops.batch import Batch
from cera_wgpu.model_ops.experts import route
from cera_wgpu.model_ops.joins import add_normed, gated
from cera_wgpu.ops.copies import concat
from cera_wgpu.ops.take import take
from cera_wgpu.tensor import Tensor

UNROTATED = 1e30  # the divisor of a frequency that is not used


class LayerInputs:
    """Returns an input for each token and layer: a second embedding, mixed with a projection of the first."""

    def __init__(self, config: Config, weights: Weights, size: int, vocabulary: int) -> None:
        self.size, self.eps = size, config.eps * config.width
        self.table = weights.table("per_layer_token_embd.weight", vocabulary, config.layers * size)
        self.projection = Linear.load(weights, "per_layer_model_proj", config.layers * size, config.width)
        self.norm = weights.floats("per_layer_proj_norm.weight", size, scale=size**-0.5)

    def __call__(self, ids: Tensor, x: Tensor) -> Tensor:
        """Returns (rms_norm(projection(x) / sqrt(width)) + table[ids] * sqrt(size)) / sqrt(2)."""
        projected = self.projection(x)
        parts = [take(part, ids) for part in self.table]
        mixed = add_normed(
            projected,
            self.norm,
            parts[0] if len(parts) == 1 else concat(parts, -1),
            eps=self.eps,
            scale=(self.size / 2) ** 0.5,
        )
        return mixed.reshape(len(x), -1, self.size)


class LayerInput:
    """Returns (x + rms_norm(output(gelu(gate(x)) * input))) * scale."""

    def __init__(self, config: Config, weights: Weights, layer: int, size: int, scale: float) -> None:
        self.gate = Linear.load(weights, f"blk.{layer}.inp_gate", size, config.width)
        self.output = Linear.load(weights, f"blk.{layer}.proj", config.width, size)
        self.norm = PostNorm(config, weights, f"blk.{layer}.post_norm", scale)

    def __call__(self, x: Tensor, input: Tensor) -> Tensor:
        hidden = gated(input, self.gate(x), "gelu_tanh")
        return self.norm(self.output(hidden), residual=x)


class MLPAndExperts:
    """Returns rms_norm(mlp(x)) + rms_norm(experts(x)). The router has its own norm of x."""

    def __init__(self, config: Config, weights: Weights, layer: int) -> None:
        block, width = f"blk.{layer}", config.width
        self.mlp = GatedMLP(config, weights, layer, activation="gelu")
        self.mlp_norm = RMSNorm(config, weights, f"{block}.post_ffw_norm_1.weight")
        self.norm = RMSNorm(config, weights, f"{block}.pre_ffw_norm_2.weight")
        self.experts = ExpertMLPs(config, weights, layer, "gelu")
        self.experts_norm = PostNorm(config, weights, f"{block}.post_ffw_norm_2")
        self.router_norm = RMSNorm(config, weights, f"{block}.ffn_gate_inp.scale", scale=width**-0.5)
        self.router = Linear.load(weights, f"{block}.ffn_gate_inp", self.experts.count, width).exact()

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        scores = self.router.after(self.router_norm, x)
        ids, shares = route(scores, self.experts.used, normalize=True, batch=batch)
        mixed = self.experts(self.norm(x), ids, shares)
        return self.experts_norm(mixed, residual=self.mlp_norm(self.mlp(x, batch)))


def network(config: Config, weights: Weights, cache: Cache) -> Network:
    settings, size = config.settings, optional_size(config.settings, "embedding_length_per_layer_input")
    embedding, layers = Embedding(config, weights, scale=config.width**0.5), []
    inputs = LayerInputs(config, weights, size, len(embedding.table)) if size else None
    for i, attention in enumerate(_attentions(config, weights, cache)):
        name = f"blk.{i}.layer_output_scale.weight"
        scale = float(weights.values(name, 1)[0]) if name in weights else 1.0
        layers.append(
            Layer(
                attention,
                PostNorm(config, weights, f"blk.{i}.post_attention_norm"),
                MLPAndExperts(config, weights, i)
                if optional_size(settings, "expert_count")
                else GatedMLP(config, weights, i, activation="gelu"),
                PostNorm(config, weights, f"blk.{i}.post_ffw_norm", 1.0 if size else scale),
                LayerInput(config, weights, i, size, scale) if size else None,
            )
        )
    softcap = optional_number(settings, "final_logit_softcapping")
    return Network(embedding, layers, Head(config, weights, embedding, softcap=softcap), inputs)


def _attentions(config: Config, weights: Weights, cache: Cache) -> list[Attention]:
    """Each of the last layers uses the cache of the last earlier one of its kind."""
    settings = config.settings
    local = replace(config, head_size=settings.size("attention.key_length_swa"))
    settings.expect("attention.value_length_swa", local.head_size, "a value size other than the key size")
    settings.expect("rope.dimension_count_swa", local.head_size, "partial RoPE in the window layers")
    kinds = {
        True: (
            local,
            plain_rope(local, weights, settings.number("rope.freq_base_swa", 1e4)),
            config.window(),
        ),
        False: (config, rope_of(config, weights), None),
    }
    own = config.layers - optional_size(settings, "attention.shared_kv_layers")
    layers: list[Attention] = []
    latest: dict[bool, Attention] = {}
    for i in range(config.layers):
        sizes, rope, window = kinds[slides := config.slides(i, period=6)]
        if i >= own and slides not in latest:
            raise settings.unsupported(
                "attention.shared_kv_layers", "a layer with no earlier one to share with"
            )
        if i >= own:
            weights.discard(f"blk.{i}.attn_k", f"blk.{i}.attn_v")
        raw_keys = f"blk.{i}.attn_k.weight" in weights and f"blk.{i}.attn_v.weight" not in weights
        attention = partial(
            Attention,
            qk_norm=True,
            value_norm=True,
            scale=1.0,
            raw_keys=raw_keys and not slides,
            ahead=slides,
        )
        layers.append(
            attention(
                sizes, weights, i, cache, rope, window=window, shares=latest[slides] if i >= own else None
            )
        )
        latest[slides] = layers[-1]
    return layers


def from_unified(config: Settings) -> Conversion:
    """The language model of the 12B, which has no embedding for each layer."""
    return from_transformers(config, window=1024, layer_input=0)


def from_transformers(config: Settings, window: int = 512, layer_input: int = 256) -> Conversion:
    conversion = Conversion(
        config, "gemma4", **DEFAULTS, sliding_window=window, hidden_size_per_layer_input=layer_input
    )
    config, settings = conversion.config, conversion.settings
    add_gemma_settings(conversion)
    slides = settings["attention.sliding_window_pattern"]
    if type(slides) is not list or slides[-1]:
        raise config.error("layer_types must list each layer, and end in full_attention")
    size, kv_heads = _global_heads(config, slides, settings["attention.head_count_kv"])
    settings |= {f"attention.{part}_length": size for part in ("key", "value")}
    settings |= {f"attention.{part}_length_swa": conversion.head_size for part in ("key", "value")}
    settings |= {
        "rope.dimension_count": size,
        "rope.dimension_count_swa": conversion.head_size,
        "attention.head_count_kv": [settings["attention.head_count_kv"] if s else kv_heads for s in slides],
        "attention.shared_kv_layers": optional_size(config, "num_kv_shared_layers"),
        "embedding_length_per_layer_input": optional_size(config, "hidden_size_per_layer_input"),
    }

    rope = config.section("rope_parameters").section("full_attention")
    refuse_unknown_parameters(rope)
    rope.expect("rope_type", "proportional", "this RoPE")
    rotated = int(min(rope.number("partial_rotary_factor", 1.0 if rope.values else 0.25), 1) * size // 2)
    divisors = np.where(
        np.arange(min(size, LARGEST_HEAD) // 2) < rotated, rope.number("factor", 1.0), UNROTATED
    )
    conversion.tensors["rope_freqs.weight"] = entries.from_values(divisors)
    settings["rope.freq_base"] = rope.number("rope_theta", 1e6)

    if (experts := conversion.expert_count()) and config.flag("enable_moe_block", False):
        conversion.add_experts(experts, used="top_k_experts")
    conversion.names = {
        "layer_scalar": "layer_output_scale.weight",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
    }
    return conversion


def _global_heads(config: Settings, slides: list[bool], kv_heads: int) -> tuple[int, int]:
    """The head size and the number of KV heads of the layers without a window."""
    if config.get("per_layer_config") is None:
        if config.flag("attention_k_eq_v", False):
            kv_heads = config.size("num_global_key_value_heads", kv_heads)
        return config.size("global_head_dim", 512), kv_heads
    listed = config.section("per_layer_config")
    layers = {key.removeprefix(listed.prefix) for key in listed.values}
    last = listed.section(next((key for key in layers if key.lstrip("0") == str(len(slides) - 1)), "0"))
    for layer in map(listed.section, layers):
        if {key.removeprefix(layer.prefix) for key in layer.values} - {"head_dim", "num_key_value_heads"}:
            raise config.unsupported("per_layer_config", "a layer with these settings of its own")
    return last.size("head_dim", config.size("head_dim")), last.size("num_key_value_heads", kv_heads)
