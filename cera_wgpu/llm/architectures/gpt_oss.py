"""gpt-oss: attention with sinks, a window on every other layer, YaRN, and experts with a clamped SwiGLU."""

from itertools import product

import numpy as np

from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.blocks import Attention, Cache, Embedding, Experts, Head, Network, PreNormLayer, rope_of
from cera_wgpu.llm.checkpoint import entries
from cera_wgpu.llm.checkpoint.config import Config
from cera_wgpu.llm.checkpoint.conversion import Conversion
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights


def network(config: Config, weights: Weights, cache: Cache) -> Network:
    rope, window = rope_of(config, weights, truncate=False), config.window()
    bias = "blk.0.attn_q.bias" in weights
    embedding, layers = Embedding(config, weights), []
    for i in range(config.layers):
        its_window = window if config.slides(i, period=2) else None
        attention = Attention(config, weights, i, cache, rope, bias=bias, sinks=True, window=its_window)
        experts = Experts(config, weights, i, norm="post_attention_norm", activation="swiglu_oai")
        layers.append(PreNormLayer(attention, experts))
    return Network(embedding, layers, Head(config, weights, embedding))


def from_transformers(config: Settings) -> Conversion:
    yarn = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
    defaults = {"head_dim": 64, "rms_norm_eps": 1e-5, "sliding_window": 128, "rope_theta": 150000.0}
    conversion = Conversion(config, "gpt-oss", **defaults, rope_parameters=yarn)
    config.expect("swiglu_limit", 7, "this limit of SwiGLU")
    config.expect("swiglu_alpha", 1.702, "this slope of SwiGLU")
    conversion.add_rope()
    conversion.add_window(period=2)
    conversion.add_experts(conversion.expert_count())
    conversion.names["self_attn.sinks"] = "attn_sinks.weight"
    conversion.edits.append((("gate_up_exps.bias",), _alternate))
    if conversion.config.get("quantization_config") is None:
        conversion.edits.append((("gate_up_exps.weight",), _alternate))
        conversion.edit("_exps.weight", to=lambda e: entries.transposed(e) if len(e.shape) == 3 else e)
    else:
        _add_mxfp4(conversion)
    return conversion


def _add_mxfp4(conversion: Conversion) -> None:
    """The published files have the experts in MXFP4, with their blocks and their scales apart."""
    quantization = conversion.config.section("quantization_config")
    if quantization.get("quant_method") != "mxfp4":
        raise quantization.unsupported("quant_method", "a checkpoint that is already quantized")
    conversion.packed = "_blocks", "_scales"
    for part, kind in product(("gate_up", "down"), ("blocks", "scales")):
        conversion.names[f"mlp.experts.{part}_proj_{kind}"] = f"ffn_{part}_exps.{kind}"
    waiting: dict[str, Entry] = {}

    def set_aside(name: str, scales: Entry) -> dict[str, Entry]:
        waiting[name.replace(".scales", ".blocks")] = scales
        return {}

    def join(name: str, blocks: Entry) -> dict[str, Entry]:
        scales = waiting.get(name)
        if not scales or len(scales.shape) != 3 or not scales.nbytes or blocks.shape != (*scales.shape, 16):
            raise quantization.error(f"tensor {name!r:.80} of shape {blocks.shape} has no scales that fit it")
        name, entry = name.replace(".blocks", ".weight"), entries.mxfp4(blocks, scales)
        return _alternate(name, entry, axis=-2) if "gate_up" in name else {name: entry}

    conversion.edits += [(("_exps.scales",), set_aside), (("_exps.blocks",), join)]


def _alternate(name: str, entry: Entry, axis: int = -1) -> dict[str, Entry]:
    """The gate's outputs and up's take turns. In a float tensor, each has a column."""
    count = entry.shape[axis] if entry.shape and entry.nbytes else 0
    pick = entries.columns if axis == -1 else entries.rows
    parts = enumerate((name.replace("gate_up", "gate"), name.replace("gate_up", "up")))
    return {part: pick(entry, np.arange(first, count, 2)) if count else entry for first, part in parts}
