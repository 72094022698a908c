"""model.save and `cera-wgpu quantize`."""

import json
import os

import numpy as np
import pytest
from families import recorded_folder
from made import made_models
from tiny import CHATML, HIDDEN, IDS, MERGES, TOKENIZER_JSON, VOCABULARY, Tiny, assert_logits, rounding

import cera_wgpu as cw
from cera_wgpu.cli import main
from cera_wgpu.llm.checkpoint import entries
from cera_wgpu.llm.checkpoint.config import Checkpoint
from cera_wgpu.llm.checkpoint.llama_cpp import for_llama_cpp
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.loading.files import model_files
from cera_wgpu.llm.saving import save_model
from cera_wgpu.llm.text.tokenizers import to_gguf

TEXT = "hello hello!! <think><|im_end|>é"


def saved_metadata(folder):
    assert main(["quantize", str(folder), str(folder / "a.gguf"), "--to", "f32"]) == 0
    return cw.load_gguf(folder / "a.gguf").metadata


def test_a_saved_folder_is_the_same_model(tmp_path):
    tiny = Tiny()
    model = cw.llm.load(tiny.folder(tmp_path / "tiny", {"eos_token_id": 7}), "q8_0", precision="exact")
    model.save(tmp_path / "tiny.gguf")
    saved = cw.llm.load(tmp_path / "tiny.gguf", precision="exact")
    assert_logits(saved.logits(IDS), tiny.logits(IDS, rounding("q8_0")))
    assert (saved.tokenize(TEXT), saved.ends) == (model.tokenize(TEXT), model.ends)
    metadata = cw.load_gguf(tmp_path / "tiny.gguf").metadata
    keys = "llama.feed_forward_length", "tokenizer.ggml.pre", "tokenizer.chat_template", "general.file_type"
    assert [metadata[key] for key in keys] == [HIDDEN, "gpt-2", CHATML, 7]
    assert len(metadata["tokenizer.ggml.tokens"]) == VOCABULARY


def test_quantize_keeps_a_files_metadata(tmp_path):
    source, out = Tiny("qwen2").gguf(tmp_path / "f32.gguf"), tmp_path / "q4_0.gguf"
    assert main(["quantize", str(source), str(out), "--to", "Q4_0"]) == 0
    old, new = cw.load_gguf(source), cw.load_gguf(out)
    assert new.metadata == old.metadata | {"general.file_type": 2, "general.quantization_version": 2}
    for name in "blk.1.attn_q.weight", "blk.1.attn_q.bias":
        expected = cw.quantize(old[name], "q4_0") if name.endswith("weight") else old[name]
        assert new[name].to_blocks() == expected.to_blocks()


def test_a_failure_halfway_leaves_the_old_file(tmp_path, capsys):
    tiny, out = Tiny(), tmp_path / "old.gguf"
    tiny.weights["model.layers.1.mlp.up_proj.weight"][3, 3] = np.nan
    out.write_bytes(b"old")
    assert main(["quantize", str(tiny.folder(tmp_path / "tiny")), str(out), "--to", "q8_0"]) == 1
    assert "blk.1.ffn_up.weight" in capsys.readouterr().err
    assert (out.read_bytes(), len(list(tmp_path.iterdir()))) == (b"old", 2)


@pytest.mark.parametrize("kind", ["folder", "gguf"])
def test_weights_that_changed_since_loading_are_not_saved(tmp_path, kind):
    source = getattr(Tiny(), kind)(tmp_path / "tiny")
    model = cw.llm.load(source)
    os.utime(source / "model.safetensors" if kind == "folder" else source, ns=(0, 0))
    with pytest.raises(cw.FormatError, match="changed after it was opened"):
        model.save(tmp_path / "a.gguf")


def test_a_tokenizer_that_gguf_cannot_name_is_refused(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(to_gguf, "PRETOKENIZERS", {"gpt-2": to_gguf.PRETOKENIZERS["gpt-2"]})
    by_letter = {"type": "Split", "pattern": {"Regex": "l"}, "behavior": "Isolated", "invert": False}
    cutter = {"type": "Sequence", "pretokenizers": [by_letter, TOKENIZER_JSON["pre_tokenizer"]]}
    source = Tiny().folder(
        tmp_path / "tiny", files={"tokenizer.json": TOKENIZER_JSON | {"pre_tokenizer": cutter}}
    )
    assert main(["quantize", str(source), str(tmp_path / "a.gguf"), "--to", "q8_0"]) == 1
    assert "GGUF has no tokenizer" in capsys.readouterr().err


def test_gpt_osss_pretokenizer_gets_the_name_that_llama_cpp_gives_it(tmp_path, monkeypatch):
    families = {name: to_gguf.PRETOKENIZERS[name] for name in ("gpt-4o", "inkling2")}
    monkeypatch.setattr(to_gguf, "PRETOKENIZERS", families)
    (pattern,) = families["gpt-4o"].patterns
    words = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    steps = [words, TOKENIZER_JSON["pre_tokenizer"] | {"use_regex": False}]
    description = TOKENIZER_JSON | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    description["model"] = description["model"] | {"ignore_merges": True}
    source = Tiny().folder(tmp_path / "tiny", files={"tokenizer.json": description})
    assert saved_metadata(source)["tokenizer.ggml.pre"] == "gpt-4o"


def test_gemma4_states_the_sizes_of_both_ropes_and_a_missing_vocabulary_is_told(tmp_path, caplog):
    metadata = saved_metadata(recorded_folder("gemma4", tmp_path))
    assert [metadata[f"gemma4.rope.dimension_count{kind}"] for kind in ("", "_swa")] == [64, 32]
    assert "no vocabulary" in caplog.text
    caplog.clear()


@pytest.mark.models
def test_smollm2_is_saved_as_llama_cpp_writes_it(tmp_path):
    models = made_models()
    assert (
        main(["quantize", "HuggingFaceTB/SmolLM2-135M-Instruct", str(tmp_path / "a.gguf"), "--to", "q8_0"])
        == 0
    )
    ours, theirs = cw.load_gguf(tmp_path / "a.gguf"), cw.load_gguf(models / "SmolLM2-135M-Instruct-Q8_0.gguf")
    for key, value in theirs.metadata.items():
        assert key.startswith("general.") or ours.metadata[key] == value, key
    assert set(ours) == set(theirs)
    for name in "blk.3.attn_q.weight", "blk.29.attn_k.weight", "blk.7.ffn_norm.weight":
        assert ours[name].dtype == theirs[name].dtype
        # llama.cpp's went through f16, which can move a weight to the next step.
        np.testing.assert_allclose(ours[name], theirs[name], atol=abs(theirs[name].numpy()).max() / 120)


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_no_file_of_the_source_is_overwritten(tmp_path, capsys, link):
    folder, part = Tiny().folder(tmp_path / "hf", shards=2), "m-0000{}-of-00003.gguf".format
    Tiny().gguf(tmp_path / "m.gguf", split_max_tensors=8)
    cases = [(folder, folder / name) for name in ("model-1.safetensors", "config.json", "tokenizer.json")]
    for i, (source, file) in enumerate([*cases, *((tmp_path / part(1), tmp_path / part(n)) for n in (1, 3))]):
        before, out = file.read_bytes(), tmp_path / f"link{i}" if link else file
        if link:
            link(file, out)
        assert main(["quantize", str(source), str(out), "--to", "q8_0"]) == 1
        assert "overwrite the model's source" in capsys.readouterr().err
        assert file.read_bytes() == before


def test_the_tokenizer_and_template_are_saved_as_they_were_loaded(tmp_path):
    files = model_files(Tiny().folder(tmp_path))
    changed = TOKENIZER_JSON | {"model": TOKENIZER_JSON["model"] | {"merges": MERGES[:2]}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(changed))
    (tmp_path / "tokenizer_config.json").write_text('{"chat_template": "other"}')
    save_model(files, tmp_path / "a.gguf")
    metadata = cw.load_gguf(tmp_path / "a.gguf").metadata
    assert (metadata["tokenizer.ggml.merges"], metadata["tokenizer.chat_template"]) == (MERGES, CHATML)


def test_text_that_is_not_utf8_keeps_its_bytes(tmp_path):
    path = Tiny().gguf(tmp_path / "m.gguf", {"general.name": "my name"})
    path.write_bytes(path.read_bytes().replace(b"my name", b"my n\xe4me").replace(b"<think>", b"<th\xffnk>"))
    assert main(["quantize", str(path), str(tmp_path / "a.gguf"), "--to", "q8_0"]) == 0
    saved = (tmp_path / "a.gguf").read_bytes()
    assert b"my n\xe4me" in saved and b"<th\xffnk>" in saved


def converted(architecture, keys, tensors=()):
    sizes = {"block_count": 4, "embedding_length": 64, "attention.head_count": 2, "context_length": 64}
    sizes |= {"attention.layer_norm_rms_epsilon": 1e-5}
    values = {f"{architecture}.{key}": value for key, value in (sizes | keys).items()}
    return for_llama_cpp(
        Checkpoint(Settings(values | {"general.architecture": architecture}, "m"), dict(tensors))
    )


WINDOW, PATTERN = {"attention.sliding_window": 8}, "attention.sliding_window_pattern"
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 256}


@pytest.mark.parametrize(
    ("architecture", "keys", "named"),
    [
        ("llama", WINDOW, "sliding_window"),
        ("phi3", WINDOW, "sliding_window"),
        ("qwen3moe", {"expert_count": 4, "expert_weights_norm": False}, "norm_topk_prob"),
        ("qwen3", YARN | {"rope.scaling.yarn_beta_fast": 4.0}, "beta_fast"),
        ("qwen2", YARN | {"rope.scaling.yarn_truncate": False}, "truncate"),
        ("gpt-oss", YARN | {"rope.scaling.yarn_beta_slow": 4.0}, "beta_slow"),
        ("gemma3", WINDOW | {PATTERN: [False, True, True, False]}, "sliding_window_pattern"),
        (
            "gemma4",
            {PATTERN: [False, True, True, False], "attention.shared_kv_layers": 2},
            "shared_kv_layers",
        ),
        ("bert", {"hidden_activation": "relu"}, "hidden_activation"),
    ],
)
def test_what_llama_cpp_would_ignore_is_refused(architecture, keys, named):
    with pytest.raises(cw.FormatError, match=f"llama.cpp would ignore.*{named}"):
        converted(architecture, keys)


def test_what_llama_cpp_would_ignore_is_written_in_a_form_that_it_reads():
    norm = "blk.0.attn_q_norm.weight"
    keys = WINDOW | {PATTERN: [True, False] * 2, "attention.scale": 2 * 32**-0.5}
    gemma = converted("gemma3", keys, {norm: entries.from_values([1, 3])})
    assert (gemma.metadata.get(f"gemma3.{PATTERN}"), gemma.metadata.get("gemma3.attention.scale")) == (
        2,
        None,
    )
    assert entries.floats(gemma.tensors[norm], 0, 2).tolist() == [2, 6]
    granite = converted("granitemoe", {"rope.scaling.finetuned": False})
    assert (granite.architecture, granite.metadata.get("granite.rope.scaling.finetuned")) == (
        "granite",
        False,
    )
    qwen = converted("qwen3", YARN | {"rope.scaling.yarn_attn_factor": 1.5}).metadata.under(
        "qwen3.rope.scaling"
    )
    assert (qwen.get("yarn_attn_factor"), qwen.get("attn_factor")) == (None, pytest.approx(1.5 / 1.138629))


def test_a_llamas_own_yarn_is_saved_as_divisors_of_its_frequencies(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "beta_fast": 4.0}
    model = cw.llm.load(Tiny().folder(tmp_path, {"rope_scaling": yarn}), context=128, precision="exact")
    model.save(path := tmp_path / "a.gguf")
    saved = cw.load_gguf(path)
    assert ("rope_freqs.weight" in saved, saved.metadata["llama.context_length"]) == (True, 512)
    assert not [key for key in saved.metadata if "yarn" in key or "scaling.type" in key]
    assert_logits(cw.llm.load(path, context=128, precision="exact").logits(IDS), model.logits(IDS))
