"""A tiny BERT's folder, and its states in float64."""

import json

import numpy as np
from safetensors.numpy import save_file
from scipy import special
from support import normal

TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "play", "##ing", "cafe", "!", "##s"]
TEXTS = ["Playing café!", "", "plays " * 5, "xyz", "cafes"]
IDS = [[2, 4, 5, 6, 7, 3], [2, 3], [2, *[4, 8] * 5, 3], [2, 1, 3], [2, 6, 8, 3]]
LAYER = "encoder.layer.0"
SHAPES = {
    "embeddings.word_embeddings": (len(TOKENS), 32),
    "embeddings.position_embeddings": (20, 32),
    "embeddings.token_type_embeddings": (2, 32),
    "embeddings.LayerNorm": (32,),
    **{
        f"{LAYER}.attention.{name}": (32, 32)
        for name in ("self.query", "self.key", "self.value", "output.dense")
    },
    f"{LAYER}.attention.output.LayerNorm": (32,),
    f"{LAYER}.intermediate.dense": (64, 32),
    f"{LAYER}.output.dense": (32, 64),
    f"{LAYER}.output.LayerNorm": (32,),
    "pooler.dense": (32, 32),
}
WEIGHTS = {f"{name}.weight": normal(*shape, seed=i) / 4 for i, (name, shape) in enumerate(SHAPES.items())}
WEIGHTS |= {f"{n}.bias": normal(s[0], seed=50 + i) / 4 for i, (n, s) in enumerate(SHAPES.items()) if i > 2}


def states(ids, kinds=0, first=0):
    w = {name: values.astype(np.float64) for name, values in WEIGHTS.items()}

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-12)
        return x * w[f"{name}.LayerNorm.weight"] + w[f"{name}.LayerNorm.bias"]

    def dense(x, name):
        return x @ w[f"{LAYER}.{name}.weight"].T + w[f"{LAYER}.{name}.bias"]

    words, positions, types = (
        w[f"embeddings.{n}_embeddings.weight"] for n in ("word", "position", "token_type")
    )
    x = norm(words[ids] + positions[first:][: len(ids)] + types[kinds], "embeddings")
    q, k, v = (
        dense(x, f"attention.self.{n}").reshape(-1, 2, 16).swapaxes(0, 1) for n in ("query", "key", "value")
    )
    attended = (special.softmax(q @ k.mT / 4, -1) @ v).swapaxes(0, 1).reshape(x.shape)
    x = norm(x + dense(attended, "attention.output.dense"), f"{LAYER}.attention.output")
    hidden = dense(x, "intermediate.dense")
    return norm(x + dense(hidden * special.ndtr(hidden), "output.dense"), f"{LAYER}.output")


def folder(path, pooling="mean_tokens", modules=("Transformer", "Pooling", "Normalize"), **config):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    documents = {
        "config.json": {"model_type": "bert", "hidden_act": "gelu", "max_position_embeddings": 20}
        | sizes
        | config,
        "sentence_bert_config.json": {"max_seq_length": 16},
        "modules.json": [{"path": f"{i}_{name}", "type": f"models.{name}"} for i, name in enumerate(modules)],
        "1_Pooling/config.json": {f"pooling_mode_{pooling}": True, "pooling_mode_weightedmean_tokens": False},
    }
    (path / "1_Pooling").mkdir()
    for name, document in documents.items():
        (path / name).write_text(json.dumps(document))
    (path / "vocab.txt").write_text("\n".join(TOKENS) + "\n")
    save_file(WEIGHTS | {"embeddings.position_ids": np.arange(20)[None]}, path / "model.safetensors")
    return path
