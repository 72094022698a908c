"""Search against transformers: tiny random models, also as llama.cpp converts them, and real ones."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from made import vocabulary_path
from test_search import modules, written
from tiny import assert_logits

import cera_wgpu as cw
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.loading.search_decoders import QWEN3_RERANK
from cera_wgpu.llm.text.tokenizers.encoders import encoder_tokenizer

pytestmark = pytest.mark.models

HERE = Path(__file__).parent
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
TEXTS = [
    " Ｗie spät  ist es? ",
    "",
    "東京は大きい。🙂\u00a0ﬁn ①",
    "Киты дышат\n воздухом.",
    "नमस्ते <mask> مرحبا ☃\ue000",
]
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
POOLED = {"modules.json": modules("Pooling"), "1_Pooling/config.json": {"pooling_mode_lasttoken": True}}
# Each has its class, its tokenizer's repository and its other files.
TINY = {
    "xlm-embedder": ("XLMRobertaModel", "FacebookAI/xlm-roberta-base", POOLED),
    "xlm-reranker": ("XLMRobertaForSequenceClassification", "FacebookAI/xlm-roberta-base", {}),
    "qwen3-embedder": ("Qwen3ForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", POOLED),
    "qwen3-reranker": ("Qwen3ForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", {}),
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Returns each model's folder, which has its GGUF file beside it, and the model in float64."""
    import torch
    import transformers

    root, made = tmp_path_factory.mktemp("search"), {}
    for name, (kind, tokenizer, files) in TINY.items():
        kind, qwen = getattr(transformers, kind), name.startswith("qwen")
        own = (
            {"vocab_size": 49152, "num_key_value_heads": 1, "head_dim": 32} if qwen else {"vocab_size": 4001}
        )
        own |= {} if qwen else {"type_vocab_size": 1, "max_position_embeddings": 66, "num_labels": 1}
        torch.manual_seed(0)
        model = kind(kind.config_class(**SIZES, **own)).eval().requires_grad_(False)
        for weight in model.parameters():
            weight.normal_(0, weight.shape[1] ** -0.5) if weight.ndim == 2 else weight.uniform_(-1, 1.5)
        model.save_pretrained(root / name)
        description = json.loads(Path(hf_hub_download(tokenizer, "tokenizer.json")).read_text("utf-8"))
        if not qwen:  # its likeliest tokens
            description["model"] |= {"type": "Unigram", "vocab": description["model"]["vocab"][:4000]}
            description["added_tokens"][-1]["id"] = 4000
            description["model"]["vocab"] += [["<mask>", 0.0]]
        files = files | {"tokenizer.json": description}
        shutil.copyfile(
            hf_hub_download(tokenizer, "tokenizer_config.json"), root / name / "tokenizer_config.json"
        )
        made[name] = written(root / name, files), model.double()
    converter = subprocess.check_output(
        [HERE.parents[1] / "scripts/fetch-converter", sys.executable], text=True
    )
    folders = [folder for folder, _ in made.values()]
    subprocess.run(
        [sys.executable, HERE / "convert.py", "--vocabulary", converter.strip(), *folders], check=True
    )
    return made


@pytest.mark.parametrize("name", TINY)
def test_a_tiny_model(tiny, name):
    from transformers import PreTrainedTokenizerFast

    (folder, reference), query = tiny[name], "Wer atmet?"
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    texts = [f"{text}." for text in TEXTS[:4]]

    def expected(text):
        if name.endswith("embedder"):
            return reference.base_model(**tokenizer(text, return_tensors="pt"))[0][0, -1].numpy()
        if name.startswith("xlm"):
            return reference(**tokenizer(query, text, return_tensors="pt")).logits.item()
        prompt = tokenizer(QWEN3_RERANK.format(query=query, document=text), return_tensors="pt")
        yes, no = reference(**prompt).logits[0, -1, tokenizer.convert_tokens_to_ids(["yes", "no"])]
        return (yes - no).item()

    wanted = np.array(list(map(expected, texts)))
    for source, precision, bound in (
        (folder, "exact", 1e-4),
        (folder.with_suffix(".gguf"), "exact", 1e-4),
        (folder, "fast", 5e-2),
    ):
        model = cw.llm.load(source, precision=precision)
        if model.ranks:
            assert_logits(model.rerank(query, texts)[None], wanted[None], bound)
        else:  # a GGUF file does not say whether to normalize
            lengths = 1 if source == folder else np.linalg.norm(wanted, axis=1, keepdims=True)
            assert_logits(model.embed(texts), wanted / lengths, bound)


def test_the_multilingual_minilm(tmp_path):
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MULTILINGUAL)
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    with torch.inference_mode():
        sums = (AutoModel.from_pretrained(MULTILINGUAL)(**batch)[0] * batch.attention_mask[..., None]).sum(1)
    expected = (sums / batch.attention_mask.sum(1, keepdim=True)).numpy()
    model = cw.llm.load(MULTILINGUAL, precision="exact")
    assert model.context == 128
    assert_logits(model.embed(TEXTS), expected)
    model.save(tmp_path / "a.gguf")
    assert_logits(cw.llm.load(tmp_path / "a.gguf").embed(TEXTS), expected, 1e-2)


def test_the_ms_marco_cross_encoder():
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    documents = [
        "Berlin has 3.5 million inhabitants.",
        "Berlin is known for its museums.",
        "Whales sing. " * 30,
    ]
    batch = AutoTokenizer.from_pretrained(name)(
        [query] * 3, documents, padding=True, truncation=True, max_length=48, return_tensors="pt"
    )
    with torch.inference_mode():
        expected = AutoModelForSequenceClassification.from_pretrained(name)(**batch).logits[:, 0].numpy()
    for precision, bound in ("exact", 1e-4), ("fast", 1e-2):
        scores = cw.llm.load(name, context=48, precision=precision).rerank(query, documents, truncate=True)
        assert_logits(scores[None], expected[None], bound)


def test_llama_cpps_unigram_vocabulary_gives_transformers_ids():
    from transformers import AutoTokenizer

    path = vocabulary_path("nomic-bert-moe")  # which has XLM-RoBERTa's
    ours = encoder_tokenizer(Settings(cw.load_gguf(path).metadata, path))
    theirs = AutoTokenizer.from_pretrained("FacebookAI/xlm-roberta-base")
    assert [[ours.first, *ours.encode(text), ours.last] for text in TEXTS] == theirs(TEXTS).input_ids
