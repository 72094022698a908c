"""Every kind of file gives the float64 decoder's logits, and what would change them is refused by name."""

import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from support import normal
from tiny import BASE, HEAD, IDS, WIDTH, Tiny, assert_logits, rounding

import cera_wgpu as cw
from cera_wgpu.io.safetensors import open_safetensors
from cera_wgpu.llm.checkpoint.config import Checkpoint
from cera_wgpu.llm.checkpoint.entries import floats
from cera_wgpu.llm.checkpoint.quantizing import quantized
from cera_wgpu.llm.loading.files import model_files

LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def exact(source, **options):
    return cw.llm.load(source, precision="exact", **options).logits(IDS)


def checkpoint(source):
    return model_files(source).checkpoint


def llama3_divisors():
    turns = 64 * BASE ** -(np.arange(0, HEAD, 2) / HEAD) / (2 * np.pi)
    return 1 / np.interp(turns, [1, 4], [1 / 8, 1])


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("form", ["gguf", "folder"])
def test_logits(tmp_path, architecture, form):
    tiny = Tiny(architecture, tied=architecture == "qwen2")
    assert_logits(exact(getattr(tiny, form)(tmp_path / "model")), tiny.logits(IDS))


def test_a_quantized_file_in_both_precisions(tmp_path):
    path, expected = Tiny().gguf(tmp_path / "m.gguf", dtype="Q8_0"), Tiny().logits(IDS, rounding("q8_0"))
    assert_logits(exact(path), expected)
    assert_logits(cw.llm.load(path).logits(IDS), expected, 5e-2)


def test_split_and_sharded_files(tmp_path):
    Tiny().gguf(tmp_path / "m.gguf", split_max_tensors=8)
    for source in tmp_path / "m-00001-of-00003.gguf", tmp_path, Tiny().folder(tmp_path / "hf", shards=3):
        assert_logits(exact(source), Tiny().logits(IDS))


@pytest.mark.parametrize("form", ["gguf", "folder"])
def test_quantizing_while_loading(tmp_path, form):
    source = getattr(Tiny(), form)(tmp_path / "model")
    assert_logits(exact(source, quantize="Q8_0"), Tiny().logits(IDS, rounding("q8_0")))


def test_rows_that_are_no_whole_blocks_get_a_finer_format(tmp_path):
    tensors = {"a": normal(2, 256), "b": normal(2, 96), "c": normal(2, 40), "d": normal(256)}
    stored = checkpoint(Tiny().folder(tmp_path, tensors=tensors))
    for dtype, expected in [
        ("q4_k", "q4_k q5_0 f32 f32"),
        ("q6_k", "q6_k q8_0 f32 f32"),
        ("tq2_0", "tq2_0 q4_0 f32 f32"),
        ("q4_0", "q4_0 q4_0 f32 f32"),
        ("f16", "f16 f16 f16 f32"),
    ]:
        entries = quantized(stored, dtype).tensors
        assert " ".join(entries[name].format.name for name in tensors) == expected


def test_quantizing_holds_one_piece_at_a_time(tmp_path):
    values = normal(16384, 1024).astype(np.float16)
    entry = checkpoint(Tiny().folder(tmp_path, tensors={"big": values})).tensors["big"]
    tracemalloc.start()
    tensor = quantized(Checkpoint(None, {"big": entry}), "q8_0").tensors["big"].upload(None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes * 0.6
    assert tensor.to_blocks() == cw.quantize(values, "q8_0").to_blocks()


def test_bf16_is_read_exactly(tmp_path):
    header = json.dumps({"x": {"dtype": "BF16", "shape": [3], "data_offsets": [0, 6]}}).encode()
    (tmp_path / "x").write_bytes(len(header).to_bytes(8, "little") + header + bytes.fromhex("803f 49c0 0100"))
    assert floats(open_safetensors(tmp_path / "x")["x"], 0, 3).tolist() == [1, -3.140625, 2.0**-133]


@pytest.mark.parametrize(
    ("keys", "stored", "divisors"),
    [
        ({"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4.0}, False, 4),
        ({"llama.rope.scale_linear": 4.0}, False, 4),
        ({"llama.rope.scaling.type": "none", "llama.rope.scaling.factor": 4.0}, False, 1),
        ({}, True, llama3_divisors()),
        ({"llama.rope.scaling.factor": 2.0}, True, 2 * llama3_divisors()),
    ],
)
def test_rope_scaling_in_gguf(tmp_path, keys, stored, divisors):
    tensors = {"rope_freqs.weight": llama3_divisors().astype(np.float32) if stored else None}
    assert_logits(exact(Tiny().gguf(tmp_path / "m", keys, tensors)), Tiny(divisors=divisors).logits(IDS))


@pytest.mark.parametrize(
    ("config", "divisors"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 4}}, 4),
        ({"rope_scaling": {"rope_type": "llama3", **LLAMA3}}, llama3_divisors()),
        ({"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": BASE}}, 1),
    ],
)
def test_rope_scaling_in_config_json(tmp_path, config, divisors):
    assert_logits(exact(Tiny().folder(tmp_path, config)), Tiny(divisors=divisors).logits(IDS))


def test_what_a_checkpoint_stores_without_using_is_left_out(tmp_path):
    tiny = Tiny("qwen2", tied=True)
    spare = {
        "lm_head.weight": tiny.weights["model.embed_tokens.weight"].copy(),
        "model.layers.0.self_attn.rotary_emb.inv_freq": normal(16),
    }
    unused_window = {
        "sliding_window": 8,
        "use_sliding_window": False,
        "max_window_layers": 1,
        "use_mrope": False,
    }
    assert len(checkpoint(tiny.folder(tmp_path, unused_window, spare)).tensors) == len(tiny.weights)
    spare["lm_head.weight"][-1, -1] += 1
    assert "output.weight" in checkpoint(tiny.folder(tmp_path, (), spare)).tensors


@pytest.mark.parametrize(
    ("keys", "tensors", "named"),
    [
        ({"llama.rope.scaling.type": "longrope"}, {}, "longrope"),
        ({"llama.rope.novel": 2.0}, {}, "llama.rope.novel"),
        ({"llama.rope.local.freq_base": 7.0}, {}, "freq_base_swa"),
        ({"llama.rope.global.freq_base": 7.0}, {}, "contradict"),
        ({"llama.attention.window_size": 8}, {}, "window_size"),
        ({"llama.attention.sliding_window": 8, "llama.attention.sliding_window_pattern": 2}, {}, "pattern"),
        ({"general.type": "adapter"}, {}, "adapter"),
        ({"llama.rope.scaling.yarn_log_multiplier": 0.1}, {}, "YaRN"),
        ({"llama.rope.dimension_count": 16}, {}, "partial RoPE"),
        ({"llama.expert_count": 8}, {}, "expert_used_count"),
        ({"llama.expert_count": 2, "llama.expert_used_count": 3}, {}, "3 of 2 experts"),
        ({"llama.expert_weights_scale": 2.5}, {}, "expert_weights_scale"),
        ({"llama.residual_scale": 0.5}, {}, "residual_scale"),
        ({"llama.attention.head_count_kv": [2]}, {}, "a value for each layer"),
        ({"llama.attention.causal": False}, {}, "causal"),
        ({"llama.attention.value_length": 16}, {}, "value_length"),
        ({"llama.final_logit_softcapping": 30.0}, {}, "softcapping"),
        ({"llama.block_count": None}, {}, "llama.block_count is missing"),
        ({"llama.block_count": 1 << 30}, {}, "blk.2"),
        ({"llama.attention.head_count": 0}, {}, "head_count must be a positive integer"),
        ({"llama.attention.head_count": [4, 2]}, {}, "head_count must be a positive integer"),
        ({"llama.attention.layer_norm_rms_epsilon": float("nan")}, {}, "epsilon"),
        ({"llama.rope.freq_base": "1.0); evil("}, {}, "freq_base"),
        ({"tokenizer.ggml.pre": "novel"}, {}, "pre-tokenizer 'novel'"),
        ({"tokenizer.ggml.model": "bert"}, {}, "'bert'"),
        ({"tokenizer.ggml.token_type": [1]}, {}, "token_type"),
        ({"tokenizer.ggml.tokens": [1]}, {}, "tokens"),
        ({"tokenizer.ggml.eos_token_id": 9999}, {}, "eos_token_id"),
        ({}, {"blk.1.ffn_up.weight": None}, "blk.1.ffn_up.weight"),
        ({}, {"blk.1.ffn_up.weight": normal(3, WIDTH)}, "blk.1.ffn_up.weight"),
        ({}, {"blk.0.attn_q.bias": normal(128)}, "blk.0.attn_k.bias"),
        ({}, {"blk.1.attn_q.bias": normal(128)}, "blk.1.attn_q.bias"),
        ({"prism.hadamard.size": 64}, {}, "prism.hadamard.size"),
        ({}, {"rope_freqs.weight": normal(3)}, "rope_freqs"),
        ({}, {"rope_freqs.weight": normal(HEAD // 2)}, "rope_freqs"),
    ],
)
def test_a_gguf_is_refused_before_any_upload(tmp_path, monkeypatch, keys, tensors, named):
    monkeypatch.delattr("cera_wgpu.io.entry.Entry.upload")
    with pytest.raises(cw.FormatError, match=named):
        cw.llm.load(Tiny().gguf(tmp_path / "m", keys, tensors))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"config": {"rope_scaling": {"rope_type": "yarn", "factor": 4, "mscale": 0.7}}}, "mscale"),
        ({"config": {"model_type": "granitemoehybrid", "layer_types": ["rwkv", "attention"]}}, "'rwkv'"),
        ({"config": {"model_type": "gemma3_text", "use_bidirectional_attention": True}}, "not causal"),
        ({"config": {"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}}, "soft capping"),
        ({"config": {"model_type": "lfm2", "conv_bias": True}}, "conv_bias"),
        ({"config": {"model_type": "gpt_oss", "swiglu_limit": 3.0}}, "swiglu_limit"),
        ({"config": {"model_type": "qwen3", "use_sliding_window": True, "sliding_window": 16}}, "window"),
        ({"config": {"text_config": {"model_type": "mamba"}}}, "architecture 'mamba'"),
        ({"tensors": {"model.layers.0.mlp.experts.1.up_proj.weight": normal(2, 2)}}, "one is missing"),
        ({"config": {"rope_parameters": {"rope_type": "dynamic"}}}, "dynamic"),
        ({"config": {"rope_scaling": {"factor": 4}}}, "rope_scaling.type is missing"),
        ({"config": {"rope_scaling": {"type": "llama3", "factor": 4}}}, "original_max"),
        ({"config": {"rope_parameters": {"partial_rotary_factor": 0.5}}}, "partial RoPE"),
        ({"config": {"rope_scaling": {"type": "linear", "factor": 2, "beta": 1}}}, "rope_scaling.beta"),
        ({"config": {"interleaved_sliding_window": [8, None]}}, "interleaved_sliding_window"),
        ({"config": {"no_rope_layers": [1, 0]}}, "no_rope_layers"),
        ({"config": {"hidden_act": "gelu"}}, "gelu"),
        ({"config": {"num_experts": 8}}, "experts"),
        ({"config": {"sliding_window": 16}}, "sliding window"),
        ({"config": {"layer_types": ["full_attention", "sliding_attention"]}}, "sliding window"),
        ({"config": {"quantization_config": {"quant_method": "awq"}}}, "awq"),
        ({"config": {"hidden_size": "64"}}, "hidden_size"),
        ({"tensors": {"lm_head.weight": None}}, "lm_head.weight"),
        ({"tensors": {"model.norm.weight": None}}, "output_norm.weight"),
        ({"tensors": {"model.adapter.weight": normal(2, 2)}}, "model.adapter.weight"),
        ({"tensors": {"lm_head.weight": np.zeros((2, 2), np.int8)}}, "I8"),
        ({"files": {"config.json": None}}, "config.json"),
        ({"files": {"config.json": "<html>"}}, "config.json is not JSON"),
        ({"files": {"tokenizer.json": {"model": 1}}}, "tokenizer.json"),
        ({"files": {"generation_config.json": {"eos_token_id": "2"}}}, "eos_token_id"),
        ({"files": {"model.safetensors": "version https://git-lfs.github.com/spec/v1"}}, "Git LFS"),
        ({"files": {"model.safetensors": "<!DOCTYPE html>"}}, "not a safetensors file"),
        ({"files": {"model.safetensors": ""}}, "truncated"),
        (
            {"shards": 2, "files": {"model.safetensors.index.json": {"weight_map": {"a": "../x"}}}},
            "no file '../x'",
        ),
    ],
)
def test_a_folder_is_refused(tmp_path, changes, named):
    with pytest.raises(cw.FormatError, match=named):
        cw.llm.load(Tiny().folder(tmp_path, **changes))


@pytest.mark.parametrize(
    ("key", "named"), [("attention.sliding_window", "window"), ("expert_count", "experts")]
)
def test_what_only_other_architectures_have_is_refused(tmp_path, key, named):
    with pytest.raises(cw.FormatError, match=f"{named} is not supported .qwen2.{key}"):
        cw.llm.load(Tiny("qwen2").gguf(tmp_path / "m", {f"qwen2.{key}": 16}))


@pytest.mark.parametrize("form", ["gguf", "folder"])
def test_an_unknown_architecture_is_named(tmp_path, form):
    with pytest.raises(cw.FormatError, match=r"architecture 'mamba'.*llama, qwen2, qwen3"):
        cw.llm.load(getattr(Tiny("mamba"), form)(tmp_path / "model"))


@pytest.mark.parametrize(
    ("record", "named"),
    [
        ({"dtype": "F32", "shape": [4], "data_offsets": [0, 16]}, "truncated"),
        ({"dtype": "F32", "shape": [1 << 60], "data_offsets": [0, 8]}, "has 8 bytes"),
        ({"dtype": "F32", "shape": [-1, -2], "data_offsets": [0, 8]}, "no valid"),
        ({"dtype": "F32", "shape": [2], "data_offsets": [-8, 0]}, "no valid"),
        (7, "no valid"),
    ],
)
def test_a_damaged_safetensors_header(tmp_path, record, named):
    header = json.dumps({"x": record}).encode()
    (tmp_path / "x").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    with pytest.raises(cw.FormatError, match=f"tensor 'x' .*{named}"):
        open_safetensors(tmp_path / "x")


def test_weights_that_cannot_be_quantized(tmp_path):
    with pytest.raises(cw.FormatError, match="already q8_0"):
        cw.llm.load(Tiny().gguf(tmp_path / "m", dtype="Q8_0"), quantize="q4_0")
    tiny = Tiny()
    tiny.weights["model.layers.1.mlp.up_proj.weight"][3, 3] = np.nan
    with pytest.raises(cw.FormatError, match=r"blk.1.ffn_up.weight.*NaN"):
        cw.llm.load(tiny.folder(tmp_path / "hf"), quantize="q8_0")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"quantize": "q9"}, "q9(?!.*iq2).*q4_0"),
        ({"quantize": "iq2_s"}, "iq2_s"),
        ({"quantize": "i32"}, "i32"),
        ({"cache": "q4_0"}, "f32, f16, q8_0"),
        ({"draft": "small"}, "ngram"),
        ({"context": 0}, "context"),
        ({"context": 1.5}, "context"),
        ({"precision": "best"}, "best"),
        ({"device": "gpu"}, "device"),
        ({}, "no such file"),
    ],
)
def test_arguments_are_checked_before_the_source(tmp_path, arguments, named):
    with pytest.raises(cw.Error, match=named):
        cw.llm.load(tmp_path / "absent", **arguments)


@pytest.mark.parametrize(
    ("scaling", "longest"),
    [(None, 128), ({"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}, 256)],
)
def test_a_prompt_past_the_trained_context_is_refused(tmp_path, scaling, longest):
    model = cw.llm.load(Tiny().folder(tmp_path, {"rope_scaling": scaling}), context=512)
    for call in model.generate, model.logits:
        with pytest.raises(cw.LimitError, match=f"trained context of {longest}"):
            call([1] * 300)


def test_a_llama_with_biases(tmp_path):
    tiny = Tiny("qwen2")
    assert_logits(exact(tiny.folder(tmp_path, {"model_type": "llama"})), tiny.logits(IDS))


def test_importing_needs_no_extra():
    code = (
        "import sys, cera_wgpu as cw; cw.llm.load; print({'tokenizers', 'huggingface_hub'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    for package, source in ("tokenizers", Tiny().gguf(tmp_path / "m")), ("huggingface_hub", "owner/model"):
        monkeypatch.setitem(sys.modules, package, None)
        with pytest.raises(cw.Error, match=rf"{package}.*\[llm\]"):
            cw.llm.load(source)


def test_suppressed_tokens_are_never_chosen(tmp_path):
    first, second = np.argsort(-Tiny().logits(IDS)[-1])[:2].tolist()
    folder = Tiny().folder(tmp_path, files={"generation_config.json": {"suppress_tokens": [first, 10**6]}})
    model = cw.llm.load(folder, precision="exact")
    assert model.generate(IDS, 1) == [second]
    assert model.generate(IDS, 1, 1e-9, logit_bias={first: 100}) == [second]
    model.save(tmp_path / "m.gguf")
    assert model_files(tmp_path / "m.gguf").tokenizer.suppressed == {first}
