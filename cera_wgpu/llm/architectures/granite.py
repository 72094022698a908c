"""Granite, dense or with experts: Llama with scales on the embedding, scores, blocks and logits."""

from dataclasses import replace

from cera_wgpu.llm.architectures import llama
from cera_wgpu.llm.blocks import Attention, Cache, Embedding, Head, feed_forward, rope_of
from cera_wgpu.llm.checkpoint.config import Config, optional_number, optional_size
from cera_wgpu.llm.checkpoint.conversion import Conversion
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.model_ops.batch import Batch
from cera_wgpu.tensor import Tensor

SCALES = {
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


class Granite:
    """The paper adds r * block(x) to x. The states here are x / r, which the norms cannot tell from x once
    their epsilon is divided by r², so that the blocks need no scale."""

    def __init__(self, config: Config, weights: Weights, cache: Cache) -> None:
        embedding, scale, residual, logit = (optional_number(config.settings, key) for key in SCALES)
        config = replace(config, eps=config.eps / (residual or 1) / (residual or 1))
        rope = (
            rope_of(config, weights, "adjacent")
            if config.settings.flag("rope.scaling.finetuned", True)
            else None
        )
        bias = "blk.0.attn_q.bias" in weights
        self.embedding, self.embedding_scale = Embedding(config, weights), (embedding or 1) / (residual or 1)
        self.layers = [
            (
                Attention(config, weights, i, cache, rope, bias=bias, scale=scale),
                feed_forward(config, weights, i, shared=True),
            )
            for i in range(config.layers)
        ]
        self.head = Head(config, weights, self.embedding, scale=1 / (logit or 1))

    def __call__(self, ids: Tensor, batch: Batch) -> Tensor:
        x = self.embedding(ids) * self.embedding_scale
        for attention, mlp in self.layers:
            x = attention(x, batch, residual=x)
            x = mlp(x, residual=x)
        return x


def from_transformers(config: Settings) -> Conversion:
    conversion = llama.from_transformers(config, "granite")
    config = conversion.config
    conversion.settings |= {key: config.number(name, 1.0) for key, name in SCALES.items()}
    shared = ""  # Granite 4 calls its only MLP the shared one
    if experts := conversion.expert_count():
        conversion.architecture, shared = "granitemoe", "_shexp"
        conversion.add_experts(experts)
        conversion.settings["expert_shared_feed_forward_length"] = optional_size(
            config, "shared_intermediate_size"
        )
    conversion.names = {
        "block_sparse_moe.input_linear.weight": "ffn_gate_up_exps.weight",
        "block_sparse_moe.output_linear.weight": "ffn_down_exps.weight",
        "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
        "shared_mlp.input_linear.weight": f"ffn_gate_up{shared}.weight",
        "shared_mlp.output_linear.weight": f"ffn_down{shared}.weight",
    }
    conversion.halve(f"gate_up{shared}.weight", f"gate{shared}.weight", f"up{shared}.weight")
    return conversion


def from_hybrid(config: Settings) -> Conversion:
    """Granite 4's class also has Mamba layers, which some of its models do without."""
    conversion = from_transformers(config)
    if not conversion.layer_types("attention", "full_attention"):
        raise config.unsupported("layer_types", "a layer of type 'mamba'")
    conversion.settings["rope.scaling.finetuned"] = config.get("position_embedding_type") == "rope"
    return conversion
