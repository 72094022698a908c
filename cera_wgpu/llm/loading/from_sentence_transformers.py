"""A BERT or XLM-RoBERTa folder as GGUF's metadata and tensors."""

import re
from collections.abc import Mapping

import gguf
import numpy as np

from cera_wgpu.errors import MissingTensorError
from cera_wgpu.formats.table import F32
from cera_wgpu.io.entry import Entry
from cera_wgpu.io.safetensors import FLOATS, NUMBERS, open_safetensors
from cera_wgpu.llm.checkpoint.config import Checkpoint
from cera_wgpu.llm.checkpoint.entries import rows
from cera_wgpu.llm.checkpoint.folder import Folder
from cera_wgpu.llm.checkpoint.pooling import CLASSIFIER
from cera_wgpu.llm.checkpoint.quantizing import converted
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.loading.modules import longest_text, modules_of, pooling_settings, prompt_settings
from cera_wgpu.llm.loading.search_decoders import classifies_sequences
from cera_wgpu.llm.text.tokenizers.encoder_files import encoder_vocabulary

ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "relu": "relu"}
UNUSED = ("cls.", "lm_head.", "embeddings.position_ids", "embeddings.token_type_ids")  # by the final states
# A cross-encoder's two matrices, under BERT's names and under XLM-RoBERTa's.
BERT_HEAD = {"pooler.dense": "cls", "classifier": CLASSIFIER}
ROBERTA_HEAD = {"classifier.dense": "cls", "classifier.out_proj": CLASSIFIER}
MOST_LAYERS = 1024


def bert_checkpoint(folder: Folder) -> Checkpoint:
    model = folder.settings("config.json")
    model.expect("quantization_config", None, "a checkpoint that is already quantized")
    model.expect("is_decoder", False, "BERT as a decoder")
    model.expect("position_embedding_type", "absolute", "a relative position embedding")
    roberta, modules = model.get("model_type") != "bert", modules_of(folder)
    ranks = classifies_sequences(model) and "Pooling" not in modules
    head = (ROBERTA_HEAD if roberta else BERT_HEAD) if ranks else {}
    # XLM-RoBERTa's positions start after its padding token's id.
    first = 0 if not roberta else 1 if model.get("pad_token_id") == 0 else 1 + model.size("pad_token_id", 1)
    layers, trained = model.size("num_hidden_layers"), model.size("max_position_embeddings")
    context = min(trained - first, longest_text(folder, trained))
    values = {
        "block_count": layers,
        "context_length": context,
        "embedding_length": model.size("hidden_size"),
        "feed_forward_length": model.size("intermediate_size"),
        "attention.head_count": model.size("num_attention_heads"),
        "attention.layer_norm_epsilon": model.number("layer_norm_eps", 1e-12),
        "attention.causal": False,
        "hidden_activation": ACTIVATIONS[model.choice("hidden_act", ACTIVATIONS, "activation")],
    }
    if ranks:
        values |= {"pooling_type": int(gguf.PoolingType.RANK)} | prompt_settings(folder)
    else:
        values |= pooling_settings(folder, modules)
    metadata = {"general.architecture": "bert"} | {f"bert.{key}": value for key, value in values.items()}
    metadata |= encoder_vocabulary(folder) | {
        "tokenizer.ggml.token_type_count": model.size("type_vocab_size", 2)
    }

    entries = open_safetensors(
        folder.weights("model.safetensors"), lambda name: NUMBERS if name.endswith("_ids") else FLOATS
    )
    tensors = in_bert_layout(entries, head, layers)
    if missing := [theirs for theirs, ours in head.items() if f"{ours}.weight" not in tensors]:
        raise MissingTensorError(f"{folder.name} has no tensor '{missing[0]}.weight'")
    if (table := tensors.get("position_embd.weight")) and table.shape[:1] == (trained,):
        tensors["position_embd.weight"] = rows(table, np.arange(first, first + context))
    return Checkpoint(Settings(metadata, model.origin), tensors)


def in_bert_layout(entries: Mapping[str, Entry], head: Mapping[str, str], layers: int) -> dict[str, Entry]:
    """Renames transformers' tensors. `head` has the names of a cross-encoder's."""
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, min(layers, MOST_LAYERS)), {}
    for stored in entries:
        name = re.sub(r"^(bert|roberta)\.", "", stored)
        module, _, kind = name.rpartition(".")
        kind = {"beta": "bias", "gamma": "weight"}.get(kind, kind)
        if module in head or not name.startswith((*UNUSED, "pooler.")):
            entry, module = entries[stored], head.get(module) or names.get_name(module) or module
            tensors[f"{module}.{kind}"] = converted(stored, entry, F32) if len(entry.shape) == 1 else entry
    return tensors
