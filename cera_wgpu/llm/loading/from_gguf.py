"""A checkpoint from a GGUF file's metadata and tensors."""

from collections.abc import Mapping
from dataclasses import replace

from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.architectures import ARCHITECTURES, ENCODER
from cera_wgpu.llm.checkpoint.config import Checkpoint
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.loading.ollama import standardized
from cera_wgpu.llm.text.tokenizers.inferring import inferred_pretokenizer

# The pre-tokenizers of the families that have only one.
PRETOKENIZERS = {
    **dict.fromkeys(("qwen2", "qwen3", "qwen3moe"), "qwen2"),
    **dict.fromkeys(("qwen35", "qwen35moe"), "qwen35"),
    **dict.fromkeys(("lfm2", "lfm2moe"), "lfm2"),
    "gpt-oss": "gpt-4o",
}
LLAMA3_END = 128009, "<|eot_id|>"  # by which its vocabulary is known


def gguf_checkpoint(metadata: Settings, entries: Mapping[str, Entry]) -> Checkpoint:
    metadata.expect("general.type", "model", "loading this kind of file as a model")
    if metadata.get("general.architecture") != "gptoss":
        metadata.choice("general.architecture", [*ARCHITECTURES, ENCODER], "architecture")
    for key in metadata.values:
        if key.startswith("prism.hadamard."):
            raise metadata.unsupported(key, "a Hadamard rotation of the activations")
    return _with_pretokenizer(standardized(metadata, entries))


def _with_pretokenizer(checkpoint: Checkpoint) -> Checkpoint:
    """Old files name no pre-tokenizer, and Ollama's call one that it does not know "default"."""
    metadata, tokenizer = checkpoint.metadata, checkpoint.metadata.under("tokenizer.ggml")
    if tokenizer.get("model") != "gpt2" or tokenizer.text("pre", "") not in ("", "default"):
        return checkpoint
    id, token = LLAMA3_END
    is_llama3 = tokenizer.list_of("tokens", str)[id : id + 1] == [token]
    name = "llama-bpe" if is_llama3 else PRETOKENIZERS.get(checkpoint.architecture)
    name = name or inferred_pretokenizer(tokenizer)
    named = replace(metadata, values={**metadata.values, "tokenizer.ggml.pre": name})
    return replace(checkpoint, metadata=named)
