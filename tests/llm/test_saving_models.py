"""model.save and `cera-wgpu quantize`."""

import os

import numpy as np
import pytest
from families import recorded_folder
from made import made_models
from tiny import CHATML, HIDDEN, IDS, TOKENIZER_JSON, VOCABULARY, Tiny, assert_logits, rounding

import cera_wgpu as cw
from cera_wgpu.cli import main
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
