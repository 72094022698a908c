"""GGUF files that say the same in other words: Ollama's, and those with NVFP4's scales."""

import re
import struct

import numpy as np
import pytest
from families import IDS, RECORDS, recorded_folder
from jinja2 import Template
from support import normal
from tiny import Tiny, assert_logits

import cera_wgpu as cw
from cera_wgpu.formats.table import FORMATS
from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.checkpoint import entries, yarn
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import NOWHERE, Weights
from cera_wgpu.llm.loading.files import model_files
from cera_wgpu.llm.text.tokenizers.from_gguf import gguf_tokenizer


def written(path, architecture, keys, tensors=(), others=()):
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()} | dict(others)
    cw.save_gguf(path, dict(tensors), {"general.architecture": architecture} | metadata)
    return path


def read(*arguments):
    checkpoint = model_files(written(*arguments)).checkpoint
    settings = checkpoint.metadata.under(checkpoint.architecture)
    return {key: settings.get(key) for key in settings.names()}, checkpoint.tensors


def values(entry):
    return entries.floats(entry, 0, entry.nbytes // 4).reshape(entry.shape)


def assert_recorded(source, family):
    model = cw.llm.load(source, context=4096, precision="exact")
    assert_logits(model.logits(IDS)[:, :6], np.array(RECORDS[family]["logits"]))


EPS = {"attention.layer_norm_rms_epsilon": 1e-6}


@pytest.mark.parametrize(
    ("layers", "theirs", "ours"),
    [
        (
            6,
            {"rope.global.freq_base": 2e6, "rope.local.freq_base": 500.0},
            {"rope.freq_base": 2e6, "rope.freq_base_swa": 500.0},
        ),
        (26, {"final_logit_softcapping": 30.0}, {"rope.freq_base": 1e6}),
        (34, {}, {"rope.freq_base": 1e6, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0}),
    ],
)
def test_gemma3s_keys(tmp_path, layers, theirs, ours):
    towers = dict.fromkeys(("v.blk.0.attn_q.weight", "mm.0.weight", "a.conv1d.0.weight"), normal(2))
    count = {"block_count": layers}
    assert read(tmp_path / "m", "gemma3", count | theirs, towers) == (count | ours | EPS, {})


def test_gemma3_gets_its_template_and_loses_the_token_that_has_no_row(tmp_path):
    tokens = {
        "tokenizer.ggml.tokens": ["a", "<start_of_turn>", "b", "<image>"],
        "tokenizer.ggml.model": "llama",
    }
    path = written(tmp_path / "m", "gemma3", {"block_count": 6}, {"token_embd.weight": normal(3, 2)}, tokens)
    tokenizer = model_files(path).tokenizer
    messages = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant")]
    prompt = Template(tokenizer.chat_template).render(messages=messages, add_generation_prompt=True)
    turns = "user\ns\n\nu<end_of_turn>\n", "model\na<end_of_turn>\n", "model\n"
    assert (len(tokenizer.tokens), prompt) == (3, "".join(f"<start_of_turn>{turn}" for turn in turns))


def test_gptoss(tmp_path):
    qkv, gate_up, bias = normal(8, 4), normal(2, 6, 4), normal(2, 6)
    tensors = {"attn_qkv.weight": qkv, "ffn_gate_up_exps.weight": gate_up, "ffn_gate_up_exps.bias": bias}
    tensors |= dict.fromkeys(("attn_sinks", "attn_out.bias", "ffn_norm.weight"), normal(2))
    heads = {"attention.head_count": 2, "attention.head_count_kv": 1}
    keys, found = read(tmp_path / "m", "gptoss", heads, {f"blk.0.{k}": v for k, v in tensors.items()})
    assert keys == heads | {"rope.scaling.type": "yarn", "rope.scaling.original_context_length": 4096}
    expected = {f"attn_{name}.weight": part for name, part in zip("qkv", np.split(qkv, [4, 6]))}
    for first, name in enumerate(("gate", "up")):
        expected |= {
            f"ffn_{name}_exps.weight": gate_up[:, first::2],
            f"ffn_{name}_exps.bias": bias[:, first::2],
        }
    expected |= dict.fromkeys(
        ("attn_sinks.weight", "attn_output.bias", "post_attention_norm.weight"), tensors["attn_sinks"]
    )
    assert found.keys() == {f"blk.0.{name}" for name in expected}
    for name, array in expected.items():
        assert np.array_equal(values(found[f"blk.0.{name}"]), np.float32(array))


def test_the_first_gptoss_files_have_their_own_mxfp4(tmp_path):
    codes = np.arange(32, dtype=np.uint8) * 7 // 2 % 16
    block = np.uint8([127, *(codes[0::2] | codes[1::2] << 4)])
    entry = Entry(FORMATS["mxfp4"], (1, 32), lambda start, stop: block[start:stop])
    path = written(tmp_path / "m", "gptoss", {}, {"w": entry})
    path.write_bytes(path.read_bytes().replace(struct.pack("<QI", 1, 39), struct.pack("<QI", 1, 4)))
    assert cw.load_gguf(path)["w"].to_blocks() == bytes([127, *(codes[:16] | codes[16:] << 4)])


@pytest.mark.parametrize(
    ("family", "keys", "ours", "theirs"),
    [
        (
            "qwen35moe",
            {
                "attention.head_count_kv": [0, 2],
                "attention.recurrent_layers": None,
                "rope.mrope_interleaved": True,
            },
            "ssm_dt.bias",
            "ssm_dt",
        ),
        ("lfm2", {}, "token_embd_norm", "output_norm"),
    ],
)
def test_other_families(tmp_path, family, keys, ours, theirs):
    checkpoint = model_files(recorded_folder(family, tmp_path)).checkpoint
    tensors = {name.replace(ours, theirs): entry for name, entry in checkpoint.tensors.items()}
    metadata = dict(checkpoint.metadata.values) | {f"{family}.{key}": value for key, value in keys.items()}
    metadata = {key: value for key, value in metadata.items() if value is not None}
    cw.save_gguf(tmp_path / "m.gguf", tensors | {"mtp.fc.weight": normal(2)}, metadata)
    assert_recorded(tmp_path / "m.gguf", family)


def test_a_missing_pretokenizer_is_the_familys_and_every_listed_end_counts(tmp_path):
    keys = {"tokenizer.ggml.pre": "default", "tokenizer.ggml.eos_token_ids": [5, 7]}
    metadata = model_files(Tiny("qwen3").gguf(tmp_path / "m", keys)).checkpoint.metadata
    assert metadata.get("tokenizer.ggml.pre") == "qwen2"
    assert gguf_tokenizer(metadata).ends >= {5, 7}


@pytest.mark.parametrize(
    ("merges", "name"),
    [
        (["h e"], "default"),
        (["Ġ (", "Ġ 1"], "gpt-2"),
        (["( a", "a B"], "qwen2"),
        (["( a", "a B", "1 2", "( Ã©"], "dbrx"),
    ],
)
def test_or_else_it_is_the_finest_that_cuts_no_token(tmp_path, merges, name):
    path = Tiny().gguf(tmp_path / "m", {"tokenizer.ggml.pre": None, "tokenizer.ggml.merges": merges})
    assert model_files(path).checkpoint.metadata.get("tokenizer.ggml.pre") == name


def test_a_vocabulary_that_no_pretokenizer_fits_is_refused(tmp_path):
    keys = {"tokenizer.ggml.pre": None, "tokenizer.ggml.merges": [f"a{i} Ġb" for i in range(400)]}
    with pytest.raises(cw.FormatError, match=r"names no pre-tokenizer.*convert the model again"):
        model_files(Tiny().gguf(tmp_path / "m", keys))


@pytest.mark.parametrize(("name", "count"), [("tiny_aya", 2), ("kimi-k2", 2), ("youtu", 2), ("glm4", 1)])
def test_a_word_ends_at_a_capital_where_the_models_own_pattern_says_so(name, count):
    keys = {"model": "gpt2", "pre": name, "tokens": ["a", "B", "aB"], "merges": ["a B"]}
    tokenizer = gguf_tokenizer(Settings({f"tokenizer.ggml.{key}": value for key, value in keys.items()}, "m"))
    assert len(tokenizer.encode("aB")) == count


@pytest.mark.parametrize(("stated", "expected"), [(None, 1.138629), (0.878, 1), (0.5, 0.5), (1.3, 1.3)])
def test_yarns_attention_factor(stated, expected):
    settings = Settings({"rope.scaling.yarn_attn_factor": stated}, "m")
    assert yarn.magnitude(settings, 4.0) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("family", ["qwen35moe", "gemma4"])
def test_scales_beside_the_matrices(tmp_path, family):
    checkpoint, rng = model_files(recorded_folder(family, tmp_path)).checkpoint, np.random.default_rng(0)
    tensors = dict(checkpoint.tensors)
    for name, entry in checkpoint.tensors.items():
        if len(entry.shape) > 1 and not re.search("embd|conv|gate_inp", name):
            scales = rng.uniform(2, 9, entry.shape[:-2] or 1)
            tensors[name] = values(entry) / scales.reshape(*entry.shape[:-2], 1, 1)
            tensors |= {name.replace("weight", kind): scales for kind in ("scale", "input_scale")}
    cw.save_gguf(tmp_path / "m.gguf", tensors, checkpoint.metadata.values)
    assert_recorded(tmp_path / "m.gguf", family)


def test_an_embedding_for_each_layer_that_32_bits_cannot_index(tmp_path, monkeypatch):
    monkeypatch.setattr("cera_wgpu.llm.checkpoint.weights.LARGEST", 272 * 50)
    assert_recorded(recorded_folder("gemma4", tmp_path), "gemma4")


def test_the_parts_of_gemma4_e2bs_embedding_are_within_the_limit():
    weights = Weights(
        {"t": Entry(FORMATS["bf16"], (262144, 8960), None)}, cw.default_device(), "fast", NOWHERE
    )
    assert [part.shape for part in weights.table("t", 262144, 8960)] == [(262144, 4480)] * 2
