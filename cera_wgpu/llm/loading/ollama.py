"""Ollama's GGUF files, rewritten with the keys and tensor names of llama.cpp's."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from cera_wgpu.formats.table import F32
from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.checkpoint import entries
from cera_wgpu.llm.checkpoint.config import Checkpoint
from cera_wgpu.llm.checkpoint.quantizing import converted
from cera_wgpu.llm.checkpoint.settings import Settings

# Ollama keeps the encoders of images and sound, and the layers that guess tokens ahead, in the model's file.
OTHER_NETWORKS = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")
KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "norm_top_k_prob": "expert_weights_norm",
}
GEMMA3_TEMPLATE = (
    "{{ bos_token }}{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}"
    "{% for message in (messages[1:] if system else messages) %}"
    "<start_of_turn>{{ 'model' if message.role == 'assistant' else 'user' }}\n"
    "{{ system if loop.first else '' }}{{ message.content | trim }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)


class _File:
    """A copy of a file's metadata and tensors, to be edited."""

    def __init__(self, metadata: Settings, tensors: Mapping[str, Entry]) -> None:
        self.values = {re.sub(r"^gptoss\.", "gpt-oss.", key): value for key, value in metadata.values.items()}
        self.architecture = metadata.text("general.architecture")
        if self.architecture == "gptoss":
            self.values["general.architecture"] = "gpt-oss"
        self.metadata = Settings(self.values, metadata.origin)
        self.settings = self.metadata.under(self.values["general.architecture"])
        self.tensors = {name: tensors[name] for name in tensors if not name.startswith(OTHER_NETWORKS)}
        self.has_other_networks = len(self.tensors) < len(tensors)

    def set(self, key: str, value: Any) -> None:
        self.values[self.settings.prefix + key] = value

    def default(self, key: str, value: Any) -> None:
        """Ollama writes 0 for a setting that it did not find."""
        self.set(key, self.settings.get(key) or value)

    def pop(self, key: str) -> Any:
        return self.values.pop(self.settings.prefix + key, None)

    def rename(self, pattern: str, new: str) -> None:
        for name in list(self.tensors):
            if (renamed := re.sub(pattern, new, name)) not in self.tensors:
                self.tensors[renamed] = self.tensors.pop(name)


def standardized(metadata: Settings, tensors: Mapping[str, Entry]) -> Checkpoint:
    """Returns the file's checkpoint. One that llama.cpp's converter wrote stays as it is."""
    file = _File(metadata, tensors)
    if edit := FAMILIES.get(file.architecture):
        edit(file)
    for theirs, ours in KEYS.items():
        if (value := file.pop(theirs)) is not None:
            if file.settings.get(ours) not in (None, value):
                raise metadata.error(f"{file.settings.prefix}{theirs} and {ours} contradict each other")
            file.set(ours, value)
    return Checkpoint(file.metadata, file.tensors)


def _gemma3(file: _File) -> None:
    """Ollama leaves settings out of these files, and its own code knows them by the number of layers."""
    settings, eps = file.settings, "attention.layer_norm_rms_epsilon"
    own_keys = any(settings.get(key) for key in (*KEYS, "mm.tokens_per_image"))
    if own_keys or file.has_other_networks or settings.get(eps) is None:
        layers = settings.size("block_count")
        if layers in (34, 48, 62) and settings.get("rope.scaling.type") is None:  # 4B, 12B and 27B
            file.set("rope.scaling.type", "linear")
            file.default("rope.scaling.factor", 8.0)
        if layers == 26 and settings.get("final_logit_softcapping") == 30:  # Gemma 2's, left in the 1B
            file.pop("final_logit_softcapping")
        tokens = file.metadata.list_of("tokenizer.ggml.tokens", str, default=[])
        if "<start_of_turn>" in tokens:
            file.values.setdefault("tokenizer.chat_template", GEMMA3_TEMPLATE)
        if table := file.tensors.get("token_embd.weight"):  # which has no row for the image's token
            for key in "tokens", "scores", "token_type":
                if type(values := file.values.get(key := f"tokenizer.ggml.{key}")) is list:
                    file.values[key] = values[: sum(table.shape[:1])]
    file.default(eps, 1e-6)
    if settings.get("rope.global.freq_base") is None:
        file.default("rope.freq_base", 1e6)


def _gemma4(file: _File) -> None:
    file.rename(r"ffn_gate_inp\.per_expert_scale$", "ffn_down_exps.scale")
    if file.values.get("tokenizer.ggml.model") == "llama" and file.values.get("tokenizer.ggml.merges"):
        file.values["tokenizer.ggml.model"] = "gemma4"


def _gpt_oss(file: _File) -> None:
    settings, tensors = file.settings, file.tensors
    file.default("rope.scaling.type", "yarn")
    file.default("rope.scaling.original_context_length", 4096)
    file.rename(r"\.attn_out\.", ".attn_output.")
    file.rename(r"\.attn_sinks$", ".attn_sinks.weight")
    file.rename(r"\.ffn_norm\.", ".post_attention_norm.")
    heads, kv_heads = settings.size("attention.head_count"), settings.size("attention.head_count_kv")
    for name, entry in list(tensors.items()):
        if entry.format in entries.FLOATS and name.endswith((".bias", "norm.weight", "sinks.weight")):
            tensors[name] = entry = converted(name, entry, F32)  # llama.cpp takes only that
        if not entry.nbytes or not entry.shape:
            continue
        if ".attn_qkv." in name and len(entry.shape) <= 2:
            size = entry.shape[0] // (heads + 2 * kv_heads)
            parts = np.split(np.arange(entry.shape[0]), [heads * size, (heads + kv_heads) * size])
            del tensors[name]
            tensors |= {
                name.replace("qkv", part): entries.rows(entry, rows) for part, rows in zip("qkv", parts)
            }
        elif ".ffn_gate_up_exps." in name and len(entry.shape) >= 2:  # the gate's outputs and up's take turns
            pick, count = (
                (entries.rows, entry.shape[-2])
                if name.endswith("weight")
                else (entries.columns, entry.shape[-1])
            )
            del tensors[name]
            for first, part in enumerate(("gate", "up")):
                tensors[name.replace("gate_up", part)] = pick(entry, np.arange(first, count, 2))
    if down := tensors.get("blk.0.ffn_down_exps.weight"):
        file.default("expert_feed_forward_length", sum(down.shape[-1:]))


def _qwen35(file: _File) -> None:
    settings = file.settings
    settings.expect("ssm.v_head_reordered", True, "value heads in transformers' order")
    file.rename(r"\.ssm_dt$", ".ssm_dt.bias")
    if type(settings.get(key := "attention.head_count_kv")) is list and 0 in (
        counts := settings.list_of(key, int)
    ):
        file.default("attention.recurrent_layers", [not count for count in counts])
        file.set(key, max(counts))
    if len(sections := settings.list_of("rope.dimension_sections", int, default=[])) == 3:
        file.set("rope.dimension_sections", [*sections, 0])


def _lfm2(file: _File) -> None:
    file.rename(r"^output_norm\.", "token_embd_norm.")
    gate = file.tensors.get("blk.0.ffn_gate.weight")
    if gate and type(file.settings.get("feed_forward_length")) is int:  # some files state it before rounding
        file.set("feed_forward_length", sum(gate.shape[:1]))


FAMILIES: dict[str, Callable[[_File], None]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gptoss": _gpt_oss,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2,
}
