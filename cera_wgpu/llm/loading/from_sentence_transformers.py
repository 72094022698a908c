"""A BERT folder, with the files that sentence-transformers keeps in it, as GGUF's metadata and tensors."""

import re
from dataclasses import replace

import gguf

from cera_wgpu.errors import FormatError
from cera_wgpu.formats.table import F32
from cera_wgpu.io.safetensors import FLOATS, NUMBERS, open_safetensors
from cera_wgpu.io.text import json_object
from cera_wgpu.llm.checkpoint.config import Checkpoint
from cera_wgpu.llm.checkpoint.folder import Folder
from cera_wgpu.llm.checkpoint.quantizing import converted
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.loading.adapters import merged, read_adapter
from cera_wgpu.llm.text.tokenizers.wordpiece_files import wordpiece_metadata

ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "relu": "relu"}
POOLINGS = {
    "mean": gguf.PoolingType.MEAN,
    "mean_tokens": gguf.PoolingType.MEAN,
    "cls": gguf.PoolingType.CLS,
    "cls_token": gguf.PoolingType.CLS,
    "lasttoken": gguf.PoolingType.LAST,
}
UNUSED = ("pooler.", "cls.", "embeddings.position_ids", "embeddings.token_type_ids")  # by the final states
MOST_LAYERS = 1024


def bert_checkpoint(folder: Folder) -> Checkpoint:
    model = folder.settings("config.json")
    model.expect("quantization_config", None, "a checkpoint that is already quantized")
    model.expect("is_decoder", False, "BERT as a decoder")
    model.expect("position_embedding_type", "absolute", "a relative position embedding")
    options = folder.settings("config_sentence_transformers.json")
    options.expect("default_prompt_name", None, "a default prompt")
    options.expect("truncate_dim", None, "cutting the vectors short")
    layers, trained = model.size("num_hidden_layers"), model.size("max_position_embeddings")
    context = min(trained, _longest_text(folder, trained))
    pooling, normalized = _pooling(folder)
    values = {
        "block_count": layers,
        "context_length": context,
        "embedding_length": model.size("hidden_size"),
        "feed_forward_length": model.size("intermediate_size"),
        "attention.head_count": model.size("num_attention_heads"),
        "attention.layer_norm_epsilon": model.number("layer_norm_eps", 1e-12),
        "attention.causal": False,
        "hidden_activation": ACTIVATIONS[model.choice("hidden_act", ACTIVATIONS, "activation")],
        "pooling_type": int(pooling),
        "normalize_embeddings": normalized,
    }
    metadata = {"general.architecture": "bert"} | {f"bert.{key}": value for key, value in values.items()}
    metadata |= wordpiece_metadata(folder) | {
        "tokenizer.ggml.token_type_count": model.size("type_vocab_size", 2)
    }

    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, min(layers, MOST_LAYERS)), {}
    adapter = read_adapter(folder, lambda name: name.startswith(UNUSED))
    entries = open_safetensors(
        folder.weights("model.safetensors"), lambda name: NUMBERS if name.endswith("_ids") else FLOATS
    )
    for stored, entry in (merged(entries, adapter) if adapter else entries).items():
        name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", stored.removeprefix("bert.")))
        if not name.startswith(UNUSED):
            name = names.get_name(name, (".weight", ".bias")) or name
            tensors[name] = converted(stored, entry, F32) if len(entry.shape) == 1 else entry
    if (table := tensors.get("position_embd.weight")) and table.shape[:1] == (trained,):
        tensors["position_embd.weight"] = replace(table, shape=(context, *table.shape[1:]))
    return Checkpoint(Settings(metadata, model.origin), tensors)


def _longest_text(folder: Folder, trained: int) -> int:
    """Returns the most tokens of a text. Tokenizers that have no limit state a huge one."""
    limit = folder.settings("tokenizer_config.json").get("model_max_length")
    usual = limit if type(limit) is int and 0 < limit < trained else trained
    return folder.settings("sentence_bert_config.json").size("max_seq_length", usual)


def _pooling(folder: Folder) -> tuple[gguf.PoolingType, bool]:
    """Returns how the tokens' states become one vector, and whether that is normalized."""
    if "modules.json" not in folder.files:
        return gguf.PoolingType.MEAN, False
    origin = f"{folder.name}/modules.json"
    listed = Settings(json_object(b'{"modules":%b}' % folder.text("modules.json").encode(), origin), origin)
    modules = [Settings(module, origin) for module in listed.list_of("modules", dict)]
    kinds = [module.text("type").rpartition(".")[2] for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise FormatError(
            f"{origin}: only Transformer, Pooling and Normalize are supported, got {kinds!r:.200}"
        )
    folder.path(file := f"{modules[1].text('path')}/config.json")
    settings = folder.settings(file)
    modes = [
        key.removeprefix("pooling_mode_")
        for key, on in settings.values.items()
        if key.startswith("pooling_mode_") and on
    ]
    modes = [settings.text("pooling_mode")] if settings.get("pooling_mode") else modes
    if len(modes) != 1 or modes[0] not in POOLINGS:
        raise settings.error(
            f"only pooling by the mean, the first or the last token is supported, got {modes!r:.200}"
        )
    return POOLINGS[modes[0]], "Normalize" in kinds
