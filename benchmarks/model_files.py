"""GGUF files of random weights in the shapes of real models."""

import os
import string
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from cera_wgpu.formats.table import F32, Format
from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.checkpoint.config import Checkpoint
from cera_wgpu.llm.checkpoint.quantizing import quantized
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.tuning.reference import RandomWeights

Shapes = dict[str, tuple[int, ...]]


class Design(NamedTuple):
    architecture: str
    layers: int
    width: int
    vocabulary: int
    settings: dict[str, Any]
    layer: Callable[[int], Shapes]
    outer: Shapes  # beside the embedding
    dtype: str = "q4_k_m"  # a `quantize` of `load`
    tokenizer: bool = False


def _heads(heads: int, kv_heads: int | list[int], size: int) -> dict[str, Any]:
    sizes = {"head_count": heads, "head_count_kv": kv_heads, "key_length": size, "value_length": size}
    return {f"attention.{key}": value for key, value in sizes.items()}


def _attention(width: int, heads: int, kv_heads: int, size: int) -> Shapes:
    shapes: Shapes = {"attn_q": (heads * size, width), "attn_output": (width, heads * size)}
    shapes |= dict.fromkeys(("attn_k", "attn_v"), (kv_heads * size, width))
    return shapes | dict.fromkeys(("attn_q_norm", "attn_k_norm"), (size,))


def _mlp(width: int, hidden: int, *experts: int) -> Shapes:
    shapes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    return {f"ffn_{name}{'_exps' * len(experts)}": (*experts, *shape) for name, shape in shapes.items()}


def _norms(width: int, *names: str) -> Shapes:
    return {f"{name}_norm": (width,) for name in names}


def _llama(layers: int, width: int, hidden: int, size: int) -> Design:
    settings = _heads(32, 8, size) | {"feed_forward_length": hidden}
    layer = {name: shape for name, shape in _attention(width, 32, 8, size).items() if "norm" not in name}
    layer |= _mlp(width, hidden) | _norms(width, "attn", "ffn")
    outer = _norms(width, "output") | {"output": (128256, width)}
    return Design("llama", layers, width, 128256, settings, lambda i: layer, outer, "q4_0", True)


def _qwen3(layers: int, width: int, hidden: int, heads: int, dtype: str) -> Design:
    settings = _heads(heads, 8, 128) | {"feed_forward_length": hidden}
    layer = _attention(width, heads, 8, 128) | _mlp(width, hidden) | _norms(width, "attn", "ffn")
    outer = _norms(width, "output")
    return Design("qwen3", layers, width, 151936, settings, lambda i: layer, outer, dtype, True)


def _qwen3_moe(layers: int) -> Design:
    experts = {"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 768}
    settings = _heads(32, 4, 128) | experts | {"feed_forward_length": 6144}
    layer = _attention(2048, 32, 4, 128) | _mlp(2048, 768, 128) | _norms(2048, "attn", "ffn")
    layer |= {"ffn_gate_inp": (128, 2048)}
    outer = _norms(2048, "output") | {"output": (151936, 2048)}
    return Design("qwen3moe", layers, 2048, 151936, settings, lambda i: layer, outer)


def _gemma3(layers: int) -> Design:
    settings = _heads(8, 4, 256) | {"feed_forward_length": 10240, "attention.sliding_window": 1024}
    settings |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    layer = _attention(2560, 8, 4, 256) | _mlp(2560, 10240)
    layer |= _norms(2560, "attn", "post_attention", "ffn", "post_ffw")
    return Design("gemma3", layers, 2560, 262144, settings, lambda i: layer, _norms(2560, "output"))


def _lfm2(layers: int) -> Design:
    kv_heads = [8 * (i in (2, 5, 8, 10, 12, 14)) for i in range(layers)]
    settings = _heads(32, kv_heads, 64) | {"feed_forward_length": 8192, "shortconv.l_cache": 3}
    conv: Shapes = {
        "shortconv.in_proj": (6144, 2048),
        "shortconv.conv": (2048, 3),
        "shortconv.out_proj": (2048, 2048),
    }

    def layer(i: int) -> Shapes:
        mixer = _attention(2048, 32, 8, 64) if kv_heads[i] else conv
        return mixer | _mlp(2048, 8192) | _norms(2048, "attn", "ffn")

    return Design("lfm2", layers, 2048, 65536, settings, layer, _norms(2048, "token_embd"))


def _qwen35(layers: int) -> Design:
    ssm = {"conv_kernel": 4, "state_size": 128, "group_count": 16, "time_step_rank": 32, "inner_size": 4096}
    settings = _heads(16, 4, 256) | {f"ssm.{key}": value for key, value in ssm.items()}
    settings |= {"feed_forward_length": 9216, "full_attention_interval": 4}
    settings |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    attention = _attention(2560, 16, 4, 256) | {"attn_q": (8192, 2560)}
    delta: Shapes = {"attn_qkv": (8192, 2560), "attn_gate": (4096, 2560), "ssm_out": (2560, 4096)}
    delta |= {"ssm_beta": (32, 2560), "ssm_alpha": (32, 2560), "ssm_conv1d": (8192, 4)}
    delta |= {"ssm_a": (32,), "ssm_dt.bias": (32,), "ssm_norm": (128,)}

    def layer(i: int) -> Shapes:
        return (
            (attention if i % 4 == 3 else delta) | _mlp(2560, 9216) | _norms(2560, "attn", "post_attention")
        )

    return Design("qwen35", layers, 2560, 248320, settings, layer, _norms(2560, "output"))


def _glm_flash(layers: int) -> Design:
    """Latent attention, and experts after the first layer."""
    sizes = {"key_length": 576, "value_length": 512, "key_length_mla": 256, "value_length_mla": 256}
    sizes |= {"head_count": 20, "head_count_kv": 1, "kv_lora_rank": 512, "q_lora_rank": 768}
    experts = {"count": 64, "used_count": 4, "shared_count": 1, "feed_forward_length": 1536, "gating_func": 2}
    settings: dict[str, Any] = {f"attention.{key}": value for key, value in sizes.items()}
    settings |= {f"expert_{key}": value for key, value in experts.items()}
    settings |= {"expert_weights_norm": True, "expert_weights_scale": 1.8, "leading_dense_block_count": 1}
    settings |= {"feed_forward_length": 10240, "rope.dimension_count": 64}
    attention: Shapes = {"attn_q_a": (768, 2048), "attn_q_b": (5120, 768), "attn_kv_a_mqa": (576, 2048)}
    attention |= {"attn_k_b": (20, 512, 192), "attn_v_b": (20, 256, 512), "attn_output": (2048, 5120)}
    attention |= _norms(768, "attn_q_a") | _norms(512, "attn_kv_a") | _norms(2048, "attn", "ffn")
    mixture = _mlp(2048, 1536, 64) | {f"{name}_shexp": shape for name, shape in _mlp(2048, 1536).items()}
    mixture |= {"ffn_gate_inp": (64, 2048), "exp_probs_b.bias": (64,)}
    outer = _norms(2048, "output") | {"output": (154880, 2048)}
    return Design(
        "deepseek2",
        layers,
        2048,
        154880,
        settings,
        lambda i: attention | (mixture if i else _mlp(2048, 10240)),
        outer,
    )


def _granite_hybrid(layers: int) -> Design:
    """Mamba-2, with attention in one layer of ten."""
    kv_heads = [8 * (i % 10 == 5) for i in range(layers)]
    ssm = {"conv_kernel": 4, "state_size": 128, "group_count": 1, "time_step_rank": 64, "inner_size": 4096}
    settings = _heads(32, kv_heads, 64) | {f"ssm.{key}": value for key, value in ssm.items()}
    settings |= {"feed_forward_length": 8192, "rope.scaling.finetuned": False, "attention.scale": 2**-6}
    settings |= {"embedding_scale": 12.0, "residual_scale": 0.22, "logit_scale": 8.0}
    attention = {name: shape for name, shape in _attention(2048, 32, 8, 64).items() if "norm" not in name}
    mamba: Shapes = {"ssm_in": (8512, 2048), "ssm_conv1d": (4352, 4), "ssm_conv1d.bias": (4352,)}
    mamba |= {
        "ssm_a": (64, 1),
        "ssm_d": (64, 1),
        "ssm_dt.bias": (64,),
        "ssm_norm": (1, 4096),
        "ssm_out": (2048, 4096),
    }

    def layer(i: int) -> Shapes:
        return (attention if kv_heads[i] else mamba) | _mlp(2048, 8192) | _norms(2048, "attn", "ffn")

    return Design("granitehybrid", layers, 2048, 100352, settings, layer, _norms(2048, "output"))


DESIGNS = {
    "8B": _llama(32, 4096, 14336, 128),
    "4B": _qwen3(36, 2560, 9728, 32, "q4_k_m"),
    "1B": _llama(16, 2048, 8192, 64),
    "0.6B": _qwen3(28, 1024, 3072, 16, "q8_0"),
    "Qwen3-30B-A3B": _qwen3_moe(24),  # half of its layers
    "Gemma-3-4B": _gemma3(34),
    "LFM2-1.2B": _lfm2(16),
    "Qwen3.5-4B": _qwen35(32),
    "GLM-4.7-Flash": _glm_flash(12),  # a quarter of its layers
    "Granite-4.0-H-Micro": _granite_hybrid(40),
}


def written(names: Iterable[str], folder: Path) -> dict[str, Path]:
    """Returns the files of some DESIGNS, and writes those that the folder lacks."""
    paths = {name: folder / f"{name}.gguf" for name in names}
    missing = {name: path for name, path in paths.items() if not path.exists()}
    with ProcessPoolExecutor() as pool:
        list(pool.map(_write_named, missing, missing.values()))
    os.sync()
    return paths


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """SentencePiece's special tokens, ASCII's bytes, and short strings. llama-server fails on other bytes."""
    letters = "▁" + string.ascii_letters + string.digits + '.,:"{}[]'
    words = ("".join(word) for length in (1, 2, 3) for word in product(letters, repeat=length))
    writer.add_tokenizer_model("llama")
    writer.add_token_list(
        ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(128)), *islice(words, size - 131)]
    )
    writer.add_token_types([2, 3, 3] + [6] * 128 + [1] * (size - 131))


def _write_named(name: str, path: Path) -> None:
    write(DESIGNS[name], path)


def write(design: Design, path: Path, sparse: bool = False) -> None:
    """A `sparse` file's tensors are all zeros, and take no room."""
    settings = {
        "block_count": design.layers,
        "embedding_length": design.width,
        "vocab_size": design.vocabulary,
    }
    settings |= {
        "context_length": 32768,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
    } | design.settings
    metadata = {f"{design.architecture}.{key}": value for key, value in settings.items()}
    shapes = {"token_embd": (design.vocabulary, design.width)} | design.outer
    shapes |= {
        f"blk.{i}.{part}": shape for i in range(design.layers) for part, shape in design.layer(i).items()
    }
    unread = {
        part if part.endswith(("ssm_a", "ssm_d", ".bias")) else f"{part}.weight": Entry(
            F32, shape, lambda *_: np.empty(0, np.uint8)
        )
        for part, shape in shapes.items()
    }
    described = Settings(metadata | {"general.architecture": design.architecture}, path)

    @cache
    def blocks(format: Format, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        return RandomWeights(format, shape, rms=design.width**-0.5).blocks.reshape(*shape[:-1], -1)

    writer, rng = gguf.GGUFWriter(path, design.architecture), np.random.default_rng(0)
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    _add_vocabulary(writer, design.vocabulary) if design.tokenizer else writer.add_tokenizer_model("no_vocab")
    for part, entry in quantized(Checkpoint(described, unread), design.dtype).tensors.items():
        raw = gguf.GGMLQuantizationType[entry.format.name.upper()]
        if sparse:
            writer.add_tensor_info(part, entry.shape, np.dtype(np.float32), entry.nbytes, raw)
        elif entry.format is not F32:
            writer.add_tensor(part, blocks(entry.format, entry.shape), raw_dtype=raw)
        elif (
            len(entry.shape) > 1 and 1 not in entry.shape
        ):  # each layer's own router, so that the layers choose different experts
            writer.add_tensor(part, rng.normal(0, entry.shape[1] ** -0.5, entry.shape).astype(np.float32))
        else:
            writer.add_tensor(part, np.full(entry.shape, -0.1 if part.endswith("ssm_a") else 1, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file() if sparse else writer.write_tensors_to_file()
    writer.close()
    if sparse:
        sizes = (writer.ggml_pad(tensor.nbytes, 32) for tensor in writer.tensors[0].values())
        os.truncate(path, writer.ggml_pad(path.stat().st_size, 32) + sum(sizes))
