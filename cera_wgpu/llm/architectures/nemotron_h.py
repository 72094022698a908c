"""Nemotron-H and Nemotron 3: each layer is one block, of Mamba-2, of attention without RoPE, or an MLP.

An MLP has no gate, and squares a ReLU. In Nemotron 3 it is a mixture, with DeepSeek-V3's router.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from gguf import ExpertGatingFuncType

from cera_wgpu.llm.architectures import deepseek3, llama
from cera_wgpu.llm.blocks import (
    Attention,
    Block,
    Cache,
    Embedding,
    Head,
    Linear,
    Mamba2,
    Network,
    PreNormLayer,
    RMSNorm,
    Router,
    generating_layers,
    with_guesser,
)
from cera_wgpu.llm.blocks.experts import expert_counts
from cera_wgpu.llm.blocks.mamba import MambaSizes, add_mamba
from cera_wgpu.llm.checkpoint.config import EPSILON, Config, optional_size
from cera_wgpu.llm.checkpoint.conversion import Conversion
from cera_wgpu.llm.checkpoint.refusals import pass_over
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.model_ops.batch import Batch
from cera_wgpu.model_ops.expert_cache import ExpertCache
from cera_wgpu.model_ops.experts import expert_mlp
from cera_wgpu.model_ops.joins import gated
from cera_wgpu.nn.rows import layer_norm
from cera_wgpu.ops.take import take
from cera_wgpu.tensor import Tensor

LETTERS = {
    "linear_attention": "M",
    "mamba": "M",
    "full_attention": "*",
    "attention": "*",
    "mlp": "-",
    "moe": "E",
}
NAMES = {
    "norm": "attn_norm",
    **{f"mixer.{part}_proj": f"attn_{part}" for part in "qkv"},
    "mixer.o_proj": "attn_output",
    **{f"mixer.{part}_proj": f"ffn_{part}" for part in ("up", "down")},
    **{f"mixer.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("up", "down")},
    "mixer.gate": "ffn_gate_inp",
    "mixer.fc1_latent_proj": "ffn_latent_down",
    "mixer.fc2_latent_proj": "ffn_latent_up",
}
GUESSING = {
    "mtp.layers.0.": "",
    "mtp.layers.1.norm.": "post_attention_layernorm.",
    "mtp.layers.1.final_layernorm.": "shared_head.norm.",
    "mtp.layers.1.mixer.": "mixer.",
}


@dataclass
class Layer:
    block: Block

    def __call__(self, x: Tensor, batch: Batch, extra: Tensor | None) -> Tensor:
        return self.block(x, batch, residual=x)


def _projections(weights: Weights, name: str, width: int, *experts: int) -> tuple[Linear, Linear]:
    """Loads the up and the down projection, whose names fill in the braces of `name`."""
    hidden = weights.rows(name.format("up") + ".weight")
    up = Linear.load(weights, name.format("up"), *experts, hidden, width)
    return up, Linear.load(weights, name.format("down"), *experts, width, hidden)


def _relu_squared(x: Tensor) -> Tensor:
    return gated(x, x, "relu")


class MLP:
    """Returns down(relu(up(rms_norm(x)))²) + residual."""

    def __init__(self, config: Config, weights: Weights, layer: int) -> None:
        self.norm = RMSNorm(config, weights, f"blk.{layer}.attn_norm.weight")
        self.up, self.down = _projections(weights, f"blk.{layer}.ffn_{{}}", config.width)

    def __call__(self, x: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        return self.down(_relu_squared(self.up.after(self.norm, x)), residual=residual)


class Mixture:
    """Returns the residual plus a shared MLP and the chosen experts, which can work in a narrower latent."""

    def __init__(self, config: Config, weights: Weights, layer: int, norm: str = "attn_norm") -> None:
        name, width, count = f"blk.{layer}.ffn", config.width, expert_counts(config)[0]
        self.norm = RMSNorm(config, weights, f"blk.{layer}.{norm}.weight")
        self.router = Router(config, weights, layer, "sigmoid", grouped=True)
        self.shared = _projections(weights, f"{name}_{{}}_shexp", width)
        self.latent = None
        if size := optional_size(config.settings, "moe_latent_size"):
            narrow = Linear.load(weights, f"{name}_latent_down", size, width)
            self.latent = narrow, Linear.load(weights, f"{name}_latent_up", width, size)
        self.up, self.down = (
            part.matrix for part in _projections(weights, f"{name}_{{}}_exps", size or width, count)
        )
        scales = weights.scales(f"{name}_up_exps", count) ** 2 * weights.scales(f"{name}_down_exps", count)
        self.scales = weights.constant(name, scales[:, None]) if (scales != 1).any() else None
        slots, self.precision = weights.residence.slots.get(layer), weights.precision
        self.cache = ExpertCache([None, self.up, self.down, None, None, None], slots) if slots else None

    def __call__(self, x: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        (x, ids, shares), (up, down) = self.router.after(self.norm, x, batch), self.shared
        residual = down(_relu_squared(up(x)), residual=residual)
        if self.latent:
            narrow, widen = self.latent
            return widen(self._experts(narrow(x), ids, shares, None), residual=residual)
        return self._experts(x, ids, shares, residual)

    def _experts(self, x: Tensor, ids: Tensor, shares: Tensor, residual: Tensor | None) -> Tensor:
        if self.scales is not None:
            shares = shares * take(self.scales, ids).reshape(*ids.shape)
        operands = x, ids, shares, None, self.up, self.down
        return expert_mlp(
            *operands,
            activation="relu_squared",
            residual=residual,
            precision=self.precision,
            cache=self.cache,
        )


def network(config: Config, weights: Weights, cache: Cache) -> Network:
    config.settings.expect("expert_gating_func", int(ExpertGatingFuncType.SIGMOID), "this scoring of experts")
    pass_over(
        config.settings, "expert_count", "expert_group_count", "expert_weights_scale"
    )  # in dense files too

    def block(i: int) -> Block:
        if f"blk.{i}.ssm_in.weight" in weights:
            return Mamba2(config, weights, i, cache, config.eps)
        if f"blk.{i}.attn_output.weight" in weights:
            return Attention(config, weights, i, cache, None)
        return (Mixture if f"blk.{i}.ffn_gate_inp.weight" in weights else MLP)(config, weights, i)

    embedding = Embedding(config, weights)
    layers = [Layer(block(i)) for i in generating_layers(config, weights)]
    network = Network(embedding, layers, Head(config, weights, embedding))

    def guessing(i: int) -> PreNormLayer:
        """Attention and experts, which here count as one layer."""
        return PreNormLayer(block(i), Mixture(config, weights, i, "post_attention_norm"))

    return with_guesser(network, config, weights, cache, guessing, _layer_norm)


def _layer_norm(config: Config, weights: Weights, name: str) -> Callable[[Tensor], Tensor]:
    return partial(layer_norm, weight=weights.floats(name, config.width), eps=config.eps)


def _pattern(config: Settings) -> str:
    """Returns a letter for each layer's kind, as older files have it."""
    key = "hybrid_override_pattern" if config.get("layers_block_type") is None else "layers_block_type"
    kinds = config.text(key) if key == "hybrid_override_pattern" else config.list_of(key, str)
    letters = [LETTERS.get(kind, kind) for kind in kinds]
    if unknown := set(letters) - set(LETTERS.values()):
        raise config.unsupported(key, f"a layer of type {min(unknown)!r:.80}")
    return "".join(letters)


def from_transformers(config: Settings) -> Conversion:
    pattern = _pattern(config)
    config = replace(config, values={**config.values, f"{config.prefix}num_hidden_layers": len(pattern)})
    architecture = "nemotron_h_moe" if "E" in pattern else "nemotron_h"
    conversion = Conversion(
        config, architecture, head_dim=128, num_key_value_heads=8, max_position_embeddings=4096
    )
    config, settings = conversion.config, conversion.settings
    config.expect("mlp_hidden_act", "relu2", "this activation")
    config.expect("mamba_hidden_act", "silu", "this activation")
    config.expect("mlp_bias", False, "a bias in the MLP")
    heads = config.size("mamba_num_heads", 128)
    sizes = MambaSizes(
        heads=heads,
        inner=heads * config.size("mamba_head_dim", 64),
        groups=config.size("mamba_n_groups", config.size("n_groups", 8)),
        state=config.size("ssm_state_size", 128),
        taps=config.size("mamba_d_conv", config.size("conv_kernel", 4)),
    )
    add_mamba(conversion, "mixer", sizes)
    llama.pair_rows(conversion)  # as the converter does, though without RoPE their order changes nothing
    hidden = {
        "-": optional_size(config, "intermediate_size"),
        "E": optional_size(config, "moe_intermediate_size"),
    }
    settings[EPSILON] = settings["attention.layer_norm_epsilon"] = config.number("layer_norm_epsilon", 1e-5)
    settings["attention.head_count_kv"] = [
        settings["attention.head_count_kv"] * (kind == "*") for kind in pattern
    ]
    settings["feed_forward_length"] = [hidden.get(kind, 0) for kind in pattern]
    if "E" in pattern:
        deepseek3.add_experts(conversion, "mixer")
        settings["moe_latent_size"] = optional_size(config, "moe_latent_size")
        conversion.guessing = GUESSING if conversion.guessing else {}
        conversion.names["post_attention_layernorm.weight"] = "post_attention_norm.weight"
    pass_over(config, "num_local_experts", "routed_scaling_factor")
    conversion.names |= {f"{theirs}.weight": f"{ours}.weight" for theirs, ours in NAMES.items()}
    conversion.outer_names = {"embeddings.weight": "token_embd.weight", "norm_f.weight": "output_norm.weight"}
    return conversion
