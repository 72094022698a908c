"""Tiny random models, the files that hold them, and a float64 decoder to check them against."""

import json
from dataclasses import dataclass, field
from functools import cached_property

import gguf
import numpy as np
from safetensors.numpy import save_file
from support import ACTIVATIONS

from cera_wgpu.llm.generation.sequence import Sequence
from cera_wgpu.llm.text.tokenizers.tokenizer import BYTE_CHARACTERS

WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD, LAYERS, EPS, BASE = 64, 96, 4, 2, 32, 2, 1e-3, 500.0
MERGES = ["h e", "l l", "he ll", "hell o", "Ġ hello", "! !"]
SPECIALS = ["<s>", "<|im_start|>", "<|im_end|>", "<|endoftext|>"]
TOKENS = [*BYTE_CHARACTERS, *(merge.replace(" ", "") for merge in MERGES), *SPECIALS, "<think>"]
ID = {token: id for id, token in enumerate(TOKENS)}
VOCABULARY = len(TOKENS) + 5  # padded, as Qwen's is
IDS = np.random.default_rng(0).integers(0, VOCABULARY, 12).tolist()
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCABULARY_KEYS = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "qwen2",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [3 if t in SPECIALS else 4 if t == "<think>" else 1 for t in TOKENS],
    "tokenizer.ggml.merges": MERGES,
    "tokenizer.ggml.bos_token_id": ID["<s>"],
    "tokenizer.ggml.eos_token_id": ID["<|im_end|>"],
    "tokenizer.chat_template": CHATML,
}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
TOKENIZER_JSON = {
    "version": "1.0",
    "added_tokens": [
        {"id": ID[t], "content": t, "special": t in SPECIALS}
        | dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        for t in [*SPECIALS, "<think>"]
    ],
    "pre_tokenizer": _BYTE_LEVEL,
    "decoder": _BYTE_LEVEL,
    "model": {"type": "BPE", "vocab": {t: ID[t] for t in TOKENS[: ID["<s>"]]}, "merges": MERGES},
}


def without_none(values):
    return {key: value for key, value in values.items() if value is not None}


@dataclass
class Tiny:
    """`weights` are named and laid out as in transformers."""

    architecture: str = "llama"
    tied: bool = False
    divisors: np.ndarray = field(default_factory=lambda: np.ones(HEAD // 2))

    @cached_property
    def weights(self):
        rng = np.random.default_rng(1)
        queries, keys = HEADS * HEAD, KV_HEADS * HEAD
        shapes = {"model.embed_tokens.weight": (VOCABULARY, WIDTH), "model.norm.weight": (WIDTH,)}
        if not self.tied:
            shapes["lm_head.weight"] = VOCABULARY, WIDTH
        layer = {
            "input_layernorm.weight": (WIDTH,),
            "post_attention_layernorm.weight": (WIDTH,),
            "self_attn.o_proj.weight": (WIDTH, queries),
            "mlp.gate_proj.weight": (HIDDEN, WIDTH),
            "mlp.up_proj.weight": (HIDDEN, WIDTH),
            "mlp.down_proj.weight": (WIDTH, HIDDEN),
        }
        for name, rows in zip("qkv", (queries, keys, keys)):
            layer[f"self_attn.{name}_proj.weight"] = rows, WIDTH
            if self.architecture == "qwen2":
                layer[f"self_attn.{name}_proj.bias"] = (rows,)
            if self.architecture == "qwen3" and name != "v":
                layer[f"self_attn.{name}_norm.weight"] = (HEAD,)
        shapes |= {f"model.layers.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
        return {
            name: (
                rng.normal(0, shape[1] ** -0.5, shape) if shape[1:] else rng.uniform(0.5, 1.5, shape)
            ).astype(np.float32)
            for name, shape in shapes.items()
        }

    def logits(self, ids, rounded=lambda matrix: matrix):
        w = {k: (rounded(v) if v.ndim == 2 else v).astype(np.float64) for k, v in self.weights.items()}
        angles = np.outer(np.arange(len(ids)), BASE ** -(np.arange(0, HEAD, 2) / HEAD) / self.divisors)

        def norm(x, name):
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPS) * w[f"{name}.weight"]

        def project(x, name):
            return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

        def heads(x, name):
            x = project(x, f"{name}_proj").reshape(len(ids), -1, HEAD).swapaxes(0, 1)
            x = norm(x, f"{name}_norm") if f"{name}_norm.weight" in w else x
            return np.repeat(x, HEADS // len(x), axis=0)

        def turned(x):
            return (x[..., : HEAD // 2] + 1j * x[..., HEAD // 2 :]) * np.exp(1j * angles)

        x = w["model.embed_tokens.weight"][ids]
        for layer in (f"model.layers.{i}" for i in range(LAYERS)):
            q, k, v = (heads(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn.{n}") for n in "qkv")
            shares = np.tril(np.exp((turned(q) @ turned(k).conj().mT).real / np.sqrt(HEAD)))
            mixed = (shares / shares.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(len(ids), -1)
            x = x + project(mixed, f"{layer}.self_attn.o_proj")
            h = norm(x, f"{layer}.post_attention_layernorm")
            gate, up = project(h, f"{layer}.mlp.gate_proj"), project(h, f"{layer}.mlp.up_proj")
            x = x + project(ACTIVATIONS["silu"](gate) * up, f"{layer}.mlp.down_proj")
        return project(norm(x, "model.norm"), "model.embed_tokens" if self.tied else "lm_head")

    def greedy(self, ids, count):
        ids = list(ids)
        for _ in range(count):
            ids.append(int(self.logits(ids)[-1].argmax()))
        return ids[len(ids) - count :]

    def gguf(self, path, keys=(), tensors=(), dtype="F32", **options):
        """As llama.cpp's converter writes it. In `keys` and `tensors`, None removes."""
        sizes = {
            "block_count": LAYERS,
            "context_length": 128,
            "embedding_length": WIDTH,
            "attention.head_count": HEADS,
            "attention.head_count_kv": KV_HEADS,
            "attention.key_length": HEAD,
            "attention.layer_norm_rms_epsilon": EPS,
            "rope.freq_base": BASE,
        }
        metadata = {f"{self.architecture}.{key}": value for key, value in sizes.items()} | VOCABULARY_KEYS
        names, stored = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, LAYERS), {}
        for name, values in self.weights.items():
            if self.architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
                values = values.reshape(-1, 2, HEAD // 2, WIDTH).swapaxes(1, 2).reshape(values.shape)
            stored[names.get_name(name, (".weight", ".bias"))] = values

        writer = gguf.GGUFWriter(path, self.architecture, **options)
        for key, value in without_none(metadata | dict(keys)).items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, values in without_none(stored | dict(tensors)).items():
            kind = gguf.GGMLQuantizationType[dtype if values.ndim == 2 else "F32"]
            writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def folder(self, path, config=(), tensors=(), shards=1, files=()):
        """As transformers writes it. In `config`, `tensors` and `files`, None removes."""
        path.mkdir(exist_ok=True)
        described = {
            "model_type": self.architecture,
            "hidden_size": WIDTH,
            "num_hidden_layers": LAYERS,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": HEAD,
            "max_position_embeddings": 128,
            "rms_norm_eps": EPS,
            "rope_theta": BASE,
            "tie_word_embeddings": self.tied,
        }
        documents = {
            "config.json": without_none(described | dict(config)),
            "tokenizer.json": TOKENIZER_JSON,
            "tokenizer_config.json": {"bos_token": "<s>", "eos_token": "<|im_end|>", "chat_template": CHATML},
        }
        weights = without_none(self.weights | dict(tensors))
        places = dict.fromkeys(weights, "model.safetensors")
        if shards > 1:
            places = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(weights)}
            documents["model.safetensors.index.json"] = {"weight_map": places}
        for file in set(places.values()):
            save_file({name: weights[name] for name in weights if places[name] == file}, path / file)
        for file, content in without_none(documents | dict(files)).items():
            (path / file).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
        return path


def rounding(dtype):
    kind = gguf.GGMLQuantizationType[dtype.upper()]
    return lambda matrix: gguf.dequantize(gguf.quantize(matrix, kind), kind)


def assert_logits(actual, expected, bound=1e-4):
    assert (actual.dtype, actual.shape) == (np.float32, expected.shape)
    assert (np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max() <= bound


def decoded(model, prompt, rest):
    """The logits that generation sees one token at a time, when it is made to take the given tokens."""
    runner, rows = model.engine.runner, []

    class Follow:
        def mask(self):
            rows.append(runner.logits(0, 1)[0])
            return np.packbits(
                np.arange(-(-runner.vocabulary // 32) * 32) == rest[len(rows) - 1], bitorder="little"
            ).view("u4")

        def accept(self, id):
            assert id == rest[len(rows) - 1]

    model.engine.run([Sequence(prompt, len(rest), constraint=Follow())])
    return np.stack(rows)
