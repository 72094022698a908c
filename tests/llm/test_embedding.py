"""BERT: a tiny one against float64, and MiniLM against transformers and llama.cpp's vocabulary."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made import expected_ids, vocabulary_path
from tiny_bert import IDS, TEXTS, TOKENS, WEIGHTS, folder, states

import cera_wgpu as cw
from cera_wgpu.cli import main
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.packing import packed
from cera_wgpu.llm.text.tokenizers.encoders import encoder_tokenizer


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return cw.llm.load(folder(tmp_path_factory.mktemp("bert")), precision="exact")


def test_texts_that_share_rows_keep_to_themselves(model):
    means = np.array([states(ids).mean(0) for ids in IDS])
    vectors = model.embed(TEXTS)
    assert vectors.dtype == np.float32
    np.testing.assert_allclose(vectors, means / np.linalg.norm(means, axis=1, keepdims=True), atol=1e-5)
    np.testing.assert_array_equal(model.embed(IDS), vectors)
    assert model.embed([]).shape == (0, 32)
    assert (model.tokenize(TEXTS[0]), model.detokenize(IDS[0])) == (
        IDS[0][1:-1],
        "[CLS] playing cafe ! [SEP]",
    )


def test_steps_of_one_shape_are_replayed_on_their_own_texts(model, monkeypatch):
    monkeypatch.setattr(model.encoder, "_step_tokens", 8)
    texts = [[2, first, 4, 5, 6, 7, 8, 3] for first in range(4, 8)] + [[2, 3]]
    means = np.array([states(ids).mean(0) for ids in texts])
    expected = means / np.linalg.norm(means, axis=1, keepdims=True)
    np.testing.assert_allclose(model.embed(texts), expected, atol=1e-5)
    assert model.encoder._recorded[0] == ((1, 1, 8), False)


@pytest.mark.parametrize(("pooling", "place"), [("cls_token", 0), ("lasttoken", -1)])
def test_pooling_follows_the_files_also_into_gguf(tmp_path, pooling, place):
    loaded = cw.llm.load(folder(tmp_path, pooling, ("Transformer", "Pooling")), precision="exact")
    loaded.save(tmp_path / "bert.gguf")
    for model in loaded, cw.llm.load(tmp_path / "bert.gguf", precision="exact"):
        assert model.context == 16
        np.testing.assert_allclose(model.embed(TEXTS), [states(ids)[place] for ids in IDS], atol=1e-5)


def test_quantizing_leaves_the_small_tables(tmp_path):
    assert main(["quantize", str(folder(tmp_path)), str(tmp_path / "q.gguf"), "--to", "q4_k_m"]) == 0
    file = cw.load_gguf(tmp_path / "q.gguf")
    names = "token_embd", "blk.0.attn_q", "position_embd", "token_types"
    assert [file[f"{name}.weight"].dtype for name in names] == ["q8_0", "q5_0", "f32", "f32"]


def test_a_vocabulary_of_another_size_than_the_embedding(tmp_path):
    source = folder(tmp_path)
    (source / "vocab.txt").write_text("\n".join([*TOKENS, "extra"]))
    with pytest.raises(cw.Error, match="token id 9 is outside"):
        cw.llm.load(source).embed(["extra"])
    (source / "vocab.txt").write_text("\n".join(TOKENS[:-1]) + "\n\n \n")
    assert main(["quantize", str(source), str(tmp_path / "a.gguf"), "--to", "f32"]) == 0
    metadata = cw.load_gguf(tmp_path / "a.gguf").metadata
    assert metadata["tokenizer.ggml.tokens"][-2:] == ["▁!", "[PAD8]"]
    assert len(metadata["tokenizer.ggml.token_type"]) == len(TOKENS)


def test_a_long_text_is_refused_or_cut(model):
    with pytest.raises(cw.LimitError, match=r"text 1 has 17 tokens.* 16.*truncate=True"):
        model.embed(["play", "play " * 15])
    cut, whole = model.embed(["play " * 15, "play " * 14, "play"], truncate=True)[:2]
    np.testing.assert_allclose(cut, whole, atol=1e-6)


def test_what_an_embedding_model_refuses(model):
    for call, message in [
        (lambda: model.embed("play"), "in a list"),
        (lambda: model.embed({"text": "play"}), "list of texts"),
        (lambda: model.embed(np.array("play")), "list of texts"),
        (lambda: model.embed(["play", float("nan")]), "text 1 must be a str"),
        (lambda: model.embed([("play", "cafe")]), "text 0 must be a str"),
        (lambda: model.embed([[99]]), "99"),
        (lambda: model.embed([[]]), "empty"),
        (lambda: model.generate("play"), "embedding model"),
        (lambda: model.logits([1]), "embedding model"),
    ]:
        with pytest.raises(cw.Error, match=message):
            call()


def test_nan_is_an_error_and_no_vector(tmp_path, monkeypatch):
    monkeypatch.setitem(WEIGHTS, "embeddings.LayerNorm.bias", np.full(32, np.nan, np.float32))
    with pytest.raises(cw.Error, match="NaN"):
        cw.llm.load(folder(tmp_path), precision="exact").embed(TEXTS)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pooling": "max_tokens"}, "max_tokens"),
        ({"modules": ("Transformer", "Pooling", "Dense")}, "Dense"),
        ({"position_embedding_type": "relative_key"}, "relative"),
        ({"num_attention_heads": 3}, "3 heads"),
        ({"intermediate_size": 96}, "ffn_up"),
    ],
)
def test_a_model_that_would_come_out_wrong_is_refused(tmp_path, settings, message):
    with pytest.raises(cw.FormatError, match=message):
        cw.llm.load(folder(tmp_path, **settings))


@given(st.lists(st.integers(1, 100)), st.integers(1, 400))
def test_packing_places_each_text_once(lengths, tokens):
    steps = list(packed(lengths, tokens))
    assert sorted(number for _, rows in steps for row in rows for number in row) == list(range(len(lengths)))
    for length, rows in steps:
        assert len(rows) * length <= max(tokens, length)
        assert all(0 < sum(lengths[number] for number in row) <= length for row in rows)


def test_packing_wastes_little():
    lengths = np.random.default_rng(0).integers(3, 257, 500).tolist()
    computed = sum(length * len(rows) for length, rows in packed(lengths, 8192))
    assert computed - sum(lengths) < (max(lengths) * len(lengths) - sum(lengths)) / 10  # of plain padding


@pytest.mark.models
def test_minilm_matches_transformers(tmp_path):
    import torch
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["A naïve CAFÉ owner's 12,000 crêpes.", "", "東京 is ##big 🙂 [MASK]", "Whales breathe air. " * 4]
    batch = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    with torch.inference_mode():
        sums = (AutoModel.from_pretrained(name)(**batch)[0] * batch.attention_mask[..., None]).sum(1)
    expected = torch.nn.functional.normalize(sums).numpy()
    model = cw.llm.load(name, precision="exact")
    model.save(tmp_path / "minilm.gguf")
    assert model.context == 256
    assert np.linalg.norm(model.embed(texts) - expected, axis=1).max() < 1e-4
    assert np.linalg.norm(cw.llm.load(tmp_path / "minilm.gguf").embed(texts) - expected, axis=1).max() < 1e-2


@pytest.mark.models
def test_wordpiece_gives_llama_cpps_ids():
    path = vocabulary_path("bert-bge")
    tokenizer = encoder_tokenizer(Settings(cw.load_gguf(path).metadata, path))
    for text, ids in expected_ids("bert-bge"):
        assert tokenizer.encode(text) == ids
