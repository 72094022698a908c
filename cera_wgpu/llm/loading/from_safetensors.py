"""A checkpoint from a folder in transformers' layout: config.json and safetensors files."""

import re
from typing import Any

import numpy as np

from cera_wgpu.errors import FormatError, MissingTensorError
from cera_wgpu.formats.table import F32
from cera_wgpu.formats.transfer import PIECE_BYTES
from cera_wgpu.io.entry import Entry
from cera_wgpu.io.safetensors import open_safetensors
from cera_wgpu.llm.architectures import ARCHITECTURES
from cera_wgpu.llm.loading.checkpoint import Checkpoint, Config
from cera_wgpu.llm.loading.quantizing import converted
from cera_wgpu.llm.loading.settings import Settings
from cera_wgpu.llm.loading.sources import Folder

INDEX = "model.safetensors.index.json"
OUTER_NAMES = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
LLAMA3_KEYS = ("factor", "low_freq_factor", "high_freq_factor")


def safetensors_config(folder: Folder) -> Config:
    folder.path("config.json")
    model = folder.settings("config.json")
    architecture = model.choice("model_type", ARCHITECTURES, "architecture")
    width, heads = model.size("hidden_size"), model.size("num_attention_heads")
    layers, context = model.size("num_hidden_layers"), model.size("max_position_embeddings")

    model.expect("quantization_config", None, "a checkpoint that is already quantized")
    model.expect("is_causal", True, "attention that is not causal")
    model.expect("rope_interleaved", False, "interleaved RoPE")
    if model.text("hidden_act", "silu") not in ("silu", "swish"):
        raise model.unsupported("hidden_act", "an activation other than SiLU")
    for key in ("num_experts", "num_local_experts"):
        model.expect(key, 0, "a mixture of experts")
    _refuse_window(model, architecture, layers, context)

    # transformers 5 writes rope_parameters. Earlier versions wrote rope_scaling, with rope_theta beside it.
    rope = model.section("rope_scaling" if model.get("rope_scaling") else "rope_parameters")
    for settings in (model, rope):
        settings.expect("partial_rotary_factor", 1, "partial RoPE")
    # The defaults are those of transformers' configuration classes.
    return Config(
        architecture=architecture,
        layers=layers,
        width=width,
        heads=heads,
        kv_heads=model.size("num_key_value_heads", heads),
        head_size=model.size("head_dim", 128 if architecture == "qwen3" else width // heads),
        context=context,
        eps=model.number("rms_norm_eps", 1e-6),
        rope_base=rope.number("rope_theta", model.number("rope_theta", 10000.0)),
        rope_pairing="halves",
        rope_scaling=_scaling(rope),
    )


def _refuse_window(model: Settings, architecture: str, layers: int, context: int) -> None:
    """Qwen's files state a window whether or not any layer uses it."""
    if model.get("layer_types") is not None:
        if set(model.list_of("layer_types", str)) - {"full_attention"}:
            raise model.unsupported("layer_types", "a sliding window, or another kind of layer,")
    elif model.flag("use_sliding_window", architecture == "llama") and model.get("sliding_window"):
        first = model.size("max_window_layers") if model.get("max_window_layers") else 0
        if first < layers and model.size("sliding_window") < context:
            raise model.unsupported("sliding_window", "a sliding window")


def _scaling(rope: Settings) -> dict[str, Any] | None:
    key = "type" if rope.get("rope_type") is None else "rope_type"
    kind = rope.text(key, None if rope.get("factor") else "default")
    if kind == "default":
        return None
    if kind == "linear":
        return {"type": kind, "factor": rope.number("factor")}
    if kind == "llama3":
        original = "original_max_position_embeddings"
        return {"type": kind, original: rope.size(original)} | {key: rope.number(key) for key in LLAMA3_KEYS}
    raise rope.unsupported(key, f"the RoPE scaling {kind!r:.80}")


def safetensors_checkpoint(folder: Folder, config: Config) -> Checkpoint:
    tensors: dict[str, Entry] = {}
    for file in _shards(folder):
        for name, entry in open_safetensors(folder.path(file)).items():
            # Old checkpoints store RoPE's frequencies, which transformers ignores too.
            if name.endswith("rotary_emb.inv_freq"):
                continue
            if (renamed := _gguf_name(name)) in tensors:
                raise FormatError(f"{folder.name}: tensor {name!r:.80} appears twice")
            tensors[renamed] = converted(name, entry, F32) if len(entry.shape) == 1 else entry

    output, embedding = tensors.get("output.weight"), tensors.get("token_embd.weight")
    if not folder.settings("config.json").flag("tie_word_embeddings", False):
        if output is None:
            raise MissingTensorError(
                f"{folder.name} has no tensor 'lm_head.weight', and tie_word_embeddings is not set"
            )
    elif output and embedding and _equal(output, embedding):
        del tensors["output.weight"]
    return Checkpoint(config, tensors)


def _shards(folder: Folder) -> list[str]:
    if "model.safetensors" in folder.files or INDEX not in folder.files:
        return ["model.safetensors"]
    index = folder.settings(INDEX).section("weight_map")
    return sorted({index.text(key.removeprefix(index.prefix)) for key in index.values})


def _gguf_name(name: str) -> str:
    """An unknown name is kept, so that it is reported as unused."""
    module, _, kind = name.rpartition(".")
    if module in OUTER_NAMES:
        return f"{OUTER_NAMES[module]}.{kind}"
    if (layer := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", module)) and layer[2] in LAYER_NAMES:
        return f"blk.{layer[1]}.{LAYER_NAMES[layer[2]]}.{kind}"
    return name


def _equal(a: Entry, b: Entry) -> bool:
    pieces = ((start, min(start + PIECE_BYTES, a.nbytes)) for start in range(0, a.nbytes, PIECE_BYTES))
    same_kind = (a.format, a.shape) == (b.format, b.shape)
    return same_kind and all(np.array_equal(a.read(*piece), b.read(*piece)) for piece in pieces)
