"""A decoder's folder that holds an embedding model or a reranker, such as Qwen3's."""

import re
from dataclasses import replace
from pathlib import PurePath

import numpy as np
from gguf import PoolingType

from cera_wgpu.errors import FormatError, MissingTensorError
from cera_wgpu.llm.checkpoint import entries
from cera_wgpu.llm.checkpoint.config import Checkpoint
from cera_wgpu.llm.checkpoint.conversion import Conversion
from cera_wgpu.llm.checkpoint.folder import Folder
from cera_wgpu.llm.checkpoint.pooling import CLASSIFIER, RERANK_TEMPLATE
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.loading.from_safetensors import safetensors_checkpoint
from cera_wgpu.llm.loading.modules import longest_text, modules_of, pooling_settings
from cera_wgpu.llm.text.chat.sandbox import TemplateFailure, render
from cera_wgpu.llm.text.tokenizers.tokenizer import Tokenizer

# The prompt that Qwen3-Reranker was trained on. Its first release has it only in the model card.
QWEN3_RERANK = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def decoder_checkpoint(folder: Folder, conversion: Conversion, tokenizer: Tokenizer | None) -> Checkpoint:
    """Returns the folder's checkpoint, with pooling or a classifier in place of its head if it has those."""
    modules, config = modules_of(folder), folder.settings("config.json")
    classifies = classifies_sequences(config)
    if "Pooling" in modules:
        folder.settings("sentence_bert_config.json").expect(
            "do_lower_case", False, "lowering a decoder's text"
        )
        conversion.settings |= pooling_settings(folder, modules)
        conversion.settings["longest_text"] = longest_text(folder, conversion.context)
        conversion.tied = True  # since it needs no head
        checkpoint = safetensors_checkpoint(folder, conversion)
        return replace(
            checkpoint, tensors={k: v for k, v in checkpoint.tensors.items() if k != "output.weight"}
        )
    if not (classifies or "LogitScore" in modules or _is_qwen3_reranker(folder, config)):
        return safetensors_checkpoint(folder, conversion)

    if tokenizer is None:
        raise FormatError(f"{folder.name} has no tokenizer.json, which a reranker needs")
    template = _template(folder, tokenizer, conversion.architecture)
    rows = [0] if classifies else _answers(folder, modules.get("LogitScore"), tokenizer)
    conversion.settings |= {"pooling_type": int(PoolingType.RANK), "classifier.output_labels": ["yes", "no"]}
    conversion.tied |= classifies
    checkpoint = safetensors_checkpoint(folder, conversion)
    tensors = dict(checkpoint.tensors)
    head = tensors.pop("output.weight", tensors.get("token_embd.weight"))
    head = tensors.pop("score.weight", None) if classifies else head
    if not head or len(head.shape) != 2 or max(rows) >= head.shape[0] or head.format not in entries.FLOATS:
        raise MissingTensorError(f"{folder.name} lacks the matrix that gives its score")
    if classifies and head.shape[0] != 1:
        raise config.error(f"a reranker gives one score, and this classifier has {head.shape[0]} labels")
    # The score is the first row's logit less the second's, of which llama.cpp takes the softmax.
    width = head.shape[1]
    pair = [*(entries.floats(head, row * width, (row + 1) * width) for row in rows), np.zeros(width)][:2]
    tensors[f"{CLASSIFIER}.weight"] = entries.from_values(pair)
    metadata = replace(checkpoint.metadata, values={**checkpoint.metadata.values, RERANK_TEMPLATE: template})
    return Checkpoint(metadata, tensors)


def classifies_sequences(config: Settings) -> bool:
    classes = config.list_of("architectures", str, default=[])
    return any(name.endswith("ForSequenceClassification") for name in classes)


def _is_qwen3_reranker(folder: Folder, config: Settings) -> bool:
    """Nothing but its name and its model card tells the first release from a model that generates."""
    if config.get("model_type") != "qwen3":
        return False
    names = PurePath(folder.name).name, PurePath(config.text("_name_or_path", "")).name
    if any("qwen3-reranker" in name.lower() for name in names):
        return True
    return "README.md" in folder.files and bool(
        re.search(rb"(?im)^# qwen3-reranker", folder.read("README.md"))
    )


def _answers(folder: Folder, score: Settings | None, tokenizer: Tokenizer) -> list[int]:
    """Returns the token that says that a document is relevant, and perhaps the one for the opposite."""
    if score is None:
        ids = [id for word in ("yes", "no") for id in tokenizer.encode(word)]
        if len(ids) != 2:
            raise FormatError(f'{folder.name}: this reranker needs one token each for "yes" and "no"')
        return ids
    ids = [
        score.get("true_token_id"),
        *[score.get("false_token_id")] * (score.get("false_token_id") is not None),
    ]
    if not all(type(id) is int and id >= 0 for id in ids):
        raise score.error(f"true_token_id and false_token_id must be ids, got {ids!r:.80}")
    return ids


def _template(folder: Folder, tokenizer: Tokenizer, architecture: str) -> str:
    """sentence-transformers gives the chat template a pair as two roles, after its prompt as the system's."""
    options = folder.settings("config_sentence_transformers.json")
    name = options.text("default_prompt_name", "")
    turns = {"system": options.section("prompts").text(name)} if name else {}
    turns |= {"query": "{query}", "document": "{document}"}
    messages = [{"role": role, "content": content} for role, content in turns.items()]
    if all(re.search(f"[\"']{role}[\"']", tokenizer.chat_template) for role in ("query", "document")):
        try:
            text = render(tokenizer.chat_template, {**tokenizer.named_tokens, "messages": messages})
        except TemplateFailure as error:
            raise FormatError(
                f"{folder.name}: its template for a query and a document failed: {error}"
            ) from None
        if "{query}" in text and "{document}" in text:
            return text
    elif architecture == "qwen3":
        return QWEN3_RERANK
    raise FormatError(
        f"{folder.name}: a decoder that reranks needs a chat template for a query and a document"
    )
