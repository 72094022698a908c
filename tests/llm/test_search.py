"""Unigram, prompts, decoders that embed, and rerankers: tiny models against float64."""

import json

import numpy as np
import pytest
import tiny_bert
from safetensors.numpy import save_file
from served import fetch, serving
from support import normal
from tiny import ID, TOKENIZER_JSON, WIDTH, Tiny
from tiny_bert import WEIGHTS, states

import cera_wgpu as cw
from cera_wgpu.cli import main
from cera_wgpu.llm.loading.files import model_files
from cera_wgpu.llm.loading.search_decoders import QWEN3_RERANK
from cera_wgpu.llm.text.tokenizers.encoders import encoder_tokenizer

HEAD = {"classifier.weight": normal(1, 32, seed=90), "classifier.bias": normal(1, seed=91)}
PROMPTS = {"prompts": {"query": "cafe ", "document": ""}}
PIECES = {
    "<s>": 0,
    "<pad>": 0,
    "</s>": 0,
    "<unk>": 0,
    "▁play": -2,
    "ing": -2,
    "▁": -3,
    "▁playing": -5,
    "s": -3,
}
UNIGRAM = {
    "normalizer": {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "},
    "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
    "model": {"type": "Unigram", "unk_id": 3, "vocab": [*PIECES.items()]},
}
QWEN3 = Tiny("qwen3")


def written(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def modules(*kinds):
    return [
        {"path": f"{i}_{kind}", "type": f"models.{kind}"} for i, kind in enumerate(("Transformer", *kinds))
    ]


def cross_encoder(path, tensors=HEAD, **config):
    tiny_bert.folder(
        path, modules=["Transformer"], **{"architectures": ["BertForSequenceClassification"]} | config
    )
    save_file(
        {name: values for name, values in (WEIGHTS | tensors).items() if values is not None},
        path / "model.safetensors",
    )
    return path


def score(ids, types=0, first=0):
    pooled = np.tanh(
        states(ids, types, first)[0] @ WEIGHTS["pooler.dense.weight"].T + WEIGHTS["pooler.dense.bias"]
    )
    return (pooled @ HEAD["classifier.weight"][0] + HEAD["classifier.bias"]).item()


def bert_score(query, document):
    return score([2, *query, 3, *document, 3], [0] * (len(query) + 2) + [1] * (len(document) + 1))


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return cw.llm.load(cross_encoder(tmp_path_factory.mktemp("cross")), precision="exact")


def test_a_cross_encoder_scores_pairs(reranker):
    scores = reranker.rerank("cafes", ["playing!", "", "plays cafe"])
    assert (scores.dtype, reranker.rerank("a", []).shape) == (np.float32, (0,))
    expected = [bert_score([6, 8], document) for document in ([4, 5, 7], [], [4, 8, 6])]
    np.testing.assert_allclose(scores, expected, atol=1e-5)


def test_the_longer_of_a_pair_is_cut_first(reranker):
    with pytest.raises(cw.LimitError, match=r"document 1 has 17 tokens.* 16.*truncate=True"):
        reranker.rerank("cafe", ["play", "play " * 13])
    for query, document, kept in (1, 20, 1), (20, 2, 11), (9, 9, 6), (10, 9, 7):
        (cut,) = reranker.rerank("cafe " * query, ["play " * document], truncate=True)
        assert cut == pytest.approx(bert_score([6] * kept, [4] * (13 - kept)), abs=1e-5)


def test_what_a_reranker_refuses(reranker, tmp_path):
    for call, message in [
        (lambda: reranker.rerank("a", "b"), "single document in a list"),
        (lambda: reranker.rerank(["a"], ["b"]), "query must be a str"),
        (lambda: reranker.rerank("a", ["b", None]), "document 1 must be a str"),
        (lambda: reranker.embed(["a"]), "reranker, which has `rerank`"),
        (lambda: reranker.save(tmp_path / "a.gguf"), "ignore the token type"),
        (lambda: cw.llm.load(tiny_bert.folder(tmp_path)).rerank("a", ["b"]), "has `embed` and no `rerank`"),
    ]:
        with pytest.raises(cw.FormatError, match=message):
            call()


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"classifier.weight": normal(3, 32), "classifier.bias": normal(3)}, "3 labels"),
        (HEAD | {"pooler.dense.weight": None}, "pooler.dense.weight"),
    ],
)
def test_a_classifier_that_gives_no_score_is_refused(tmp_path, tensors, message):
    with pytest.raises(cw.Error, match=message):
        cw.llm.plan(cross_encoder(tmp_path, tensors))


def test_the_servers_route(reranker):
    texts = ["playing!", "", "plays cafe"]
    scores, body = reranker.rerank("cafes", texts).tolist(), {"query": "cafes", "documents": texts}
    best = sorted(range(3), key=scores.__getitem__, reverse=True)
    with serving(reranker) as (_, client):

        def post(**changes):
            response = fetch(client, "/v1/rerank", body | changes)
            return response.status, json.loads(response.text)

        assert post()[1]["results"] == [{"index": i, "relevance_score": scores[i]} for i in best]
        _, top = post(top_n=1, return_documents=True, documents=[{"text": text} for text in texts])
        assert [result["document"]["text"] for result in top["results"]] == [texts[best[0]]]
        assert (top["usage"]["total_tokens"], post(documents=[])[1]["results"]) == (21, [])
        assert post(query="play " * 20, truncate=True)[0] == 200
        for changes, message in [
            ({"query": "play " * 20}, "context_length_exceeded"),
            ({"top_n": 0}, "top_n"),
            ({"documents": [1]}, "documents"),
        ]:
            status, answer = post(**changes)
            assert status == 400 and message in str(answer)
        assert "no embeddings" in fetch(client, "/v1/embeddings", {"input": "a"}).text


def test_xlm_roberta_from_its_folder_and_from_gguf(tmp_path):
    head = {"classifier.out_proj" + name.removeprefix("classifier"): values for name, values in HEAD.items()}
    head |= {f"classifier.dense.{kind}": WEIGHTS[f"pooler.dense.{kind}"] for kind in ("weight", "bias")}
    config = {"model_type": "xlm-roberta", "architectures": ["XLMRobertaForSequenceClassification"]}
    folder = written(cross_encoder(tmp_path, head, **config), {"tokenizer.json": UNIGRAM})
    loaded = cw.llm.load(folder, precision="exact")
    loaded.save(tmp_path / "a.gguf")
    for model in loaded, cw.llm.load(tmp_path / "a.gguf", precision="exact"):
        assert model.tokenize(" playing  ?? s ") == [4, 5, 6, 3, 6, 8]
        assert model.detokenize([4, 5, 6, 8]) == "playing s"
        expected = score([0, 4, 8, 2, 2, 4, 5, 2], first=2)
        assert model.rerank("plays", ["playing"]) == pytest.approx([expected], abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"normalizer": {"type": "NFD"}}, "NFD"),
        ({"normalizer": {"type": "Precompiled", "precompiled_charsmap": "AAA"}}, "base64"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "word splitter"),
        ({"model": {"type": "Unigram", "vocab": [["a"]]}}, "with their scores"),
        ({"added_tokens": [{"id": 4, "content": "<mask>", "special": True}]}, "<mask>"),
    ],
)
def test_a_unigram_tokenizer_that_would_give_other_ids_is_refused(tmp_path, changes, message):
    with pytest.raises(cw.FormatError, match=message):
        model_files(written(tiny_bert.folder(tmp_path), {"tokenizer.json": UNIGRAM | changes}))


def test_unigram_is_saved_with_a_score_for_each_row(tmp_path):
    short = UNIGRAM | {"model": UNIGRAM["model"] | {"vocab": [*PIECES.items()][:-1]}}
    folder = written(tiny_bert.folder(tmp_path), {"tokenizer.json": short})
    assert main(["quantize", str(folder), str(tmp_path / "a.gguf"), "--to", "f32"]) == 0
    assert encoder_tokenizer(model_files(tmp_path / "a.gguf").checkpoint.metadata).encode("[PAD8]") == [6, 3]


def test_prompts_come_from_the_files(tmp_path):
    folder = tiny_bert.folder(tmp_path, modules=("Transformer", "Pooling"))
    written(folder, {"config_sentence_transformers.json": PROMPTS | {"default_prompt_name": "query"}})
    cw.llm.load(folder).save(tmp_path / "a.gguf")
    model, prompted = cw.llm.load(tmp_path / "a.gguf", precision="exact"), states([2, 6, 4, 3])
    np.testing.assert_allclose(model.embed(["play"])[0], prompted.mean(0), atol=1e-5)
    np.testing.assert_allclose(
        model.embed(["play"], prompt_name="document")[0], states([2, 4, 3]).mean(0), atol=1e-5
    )
    with pytest.raises(cw.FormatError, match=r"no prompt 'passage'.*query, document"):
        model.embed(["play"], prompt_name="passage")
    written(folder, {"1_Pooling/config.json": {"pooling_mode": "mean", "include_prompt": False}})
    model = cw.llm.load(folder, precision="exact")
    np.testing.assert_allclose(model.embed(["play"])[0], prompted[2:].mean(0), atol=1e-5)
    with pytest.raises(cw.FormatError, match="leaves out the prompt"):
        model.save(tmp_path / "b.gguf")


def final_states(ids):
    bare = Tiny("qwen3")
    bare.weights["lm_head.weight"] = np.eye(WIDTH)
    return bare.logits(ids)


def embedder(path, mode):
    end = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    ending = {
        "type": "TemplateProcessing",
        "single": [{"Sequence": {"id": "A", "type_id": 0}}, end],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [ID["<s>"]], "tokens": ["<s>"]}},
    }
    ending["pair"] = [*ending["single"], {"Sequence": {"id": "B", "type_id": 0}}]
    files = {
        "tokenizer.json": TOKENIZER_JSON | {"post_processor": ending},
        "modules.json": modules("Pooling", "Normalize"),
        "1_Pooling/config.json": {"pooling_mode": mode},
        "config_sentence_transformers.json": PROMPTS,
    }
    return written(QWEN3.folder(path, tensors={"lm_head.weight": None}), files)


@pytest.mark.parametrize("mode", ["lasttoken", "mean"])
def test_a_decoder_embeds(tmp_path, mode):
    texts, model = (
        ["a" * 70, "", "b c", "a" * 70, "a" * 40],
        cw.llm.load(embedder(tmp_path, mode), precision="exact"),
    )
    if mode == "lasttoken":
        model.save(tmp_path / "a.gguf")
        model = cw.llm.load(tmp_path / "a.gguf", precision="exact")
    found = [final_states([*f"cafe {text}".encode(), ID["<s>"]]) for text in texts]
    expected = np.array([each.mean(0) if mode == "mean" else each[-1] for each in found])
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(model.embed(texts, prompt_name="query"), expected, atol=1e-5)
    cut, whole = model.embed(["a" * 200, "a" * 127], truncate=True)
    np.testing.assert_allclose(cut, whole, atol=1e-6)
    with pytest.raises(cw.Error, match="embedding model"):
        model.generate("a")


def test_a_decoder_reranks_with_its_own_template(tmp_path):
    template = "{% for m in messages if m.role in ('system', 'query', 'document') %}"
    template += "{{ m.content }}<|im_end|>{% endfor %}?"
    files = {
        "modules.json": modules("LogitScore"),
        "1_LogitScore/config.json": {"true_token_id": 121, "false_token_id": 110},
        "chat_template.jinja": template,
        "config_sentence_transformers.json": {"prompts": {"query": "S"}, "default_prompt_name": "query"},
    }
    cw.llm.load(written(QWEN3.folder(tmp_path), files)).save(tmp_path / "a.gguf")
    model, end = cw.llm.load(tmp_path / "a.gguf", precision="exact"), ID["<|im_end|>"]
    documents = ["a", "<|im_end|>", "{query}", "b" * 200]
    pairs = ([*b"S", end, *b"{document}", end, *text[:113].encode(), end, *b"?"] for text in documents)
    expected = [QWEN3.logits(ids)[-1, [121, 110]] @ [1, -1] for ids in pairs]
    np.testing.assert_allclose(model.rerank("{document}", documents, truncate=True), expected, atol=1e-4)
    with pytest.raises(cw.LimitError, match="leaves a document no room"):
        model.rerank("q" * 200, ["a"], truncate=True)


def test_qwen3s_reranker_is_known_by_its_card_or_its_class(tmp_path):
    row = normal(1, WIDTH)
    config = {"architectures": ["Qwen3ForSequenceClassification"]}
    folder = QWEN3.folder(tmp_path / "a", config, {"lm_head.weight": None, "score.weight": row})
    checkpoint = model_files(folder).checkpoint
    assert checkpoint.metadata.get("tokenizer.chat_template.rerank") == QWEN3_RERANK
    assert np.array_equal(
        checkpoint.tensors["cls.output.weight"].read(0, 8 * WIDTH).view("f4"), [*row[0], *row[0] * 0]
    )
    with pytest.raises(cw.FormatError, match='one token each for "yes"'):
        model_files(QWEN3.folder(tmp_path / "b", files={"README.md": "---\n# Qwen3-Reranker-0.6B\n"}))
