"""How transformers' tensors become a checkpoint's, which a PEFT adapter has to follow."""

from collections.abc import Callable
from functools import partial

from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.architectures import ENCODER, MODEL_TYPES
from cera_wgpu.llm.checkpoint.config import Checkpoint
from cera_wgpu.llm.checkpoint.conversion import Conversion
from cera_wgpu.llm.checkpoint.pooling import CLASSIFIER
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.loading.from_safetensors import UNUSED, in_gguf_layout
from cera_wgpu.llm.loading.from_sentence_transformers import BERT_HEAD, ROBERTA_HEAD, in_bert_layout
from cera_wgpu.llm.loading.peft import Layout

# A GGUF file has no config.json. For these architectures, a conversion's names and orders of rows depend
# only on the keys below.
CONVERSIONS: dict[str, Callable[[Settings], Conversion]] = {
    **{name: MODEL_TYPES[name] for name in ("llama", "qwen2", "qwen3", "granite", "lfm2", "phi3")},
    **dict.fromkeys(("granitemoe", "granitehybrid"), MODEL_TYPES["granite"]),
    **dict.fromkeys(("qwen35", "qwen35moe"), MODEL_TYPES["qwen3_5_text"]),
    "mistral3": MODEL_TYPES["llama"],
    "gemma3": MODEL_TYPES["gemma3_text"],
    "lfm2moe": MODEL_TYPES["lfm2"],
    **{
        name: partial(Conversion, architecture=name)
        for name in ("qwen3moe", "qwen3vl", "qwen3vlmoe", "gemma4", "gpt-oss", "glm4moe")
    },
}
KEYS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "linear_num_key_heads": "ssm.group_count",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_value_heads": "ssm.time_step_rank",
}


def layout_of(checkpoint: Checkpoint, conversion: Conversion | None) -> Layout:
    """`conversion` is the one that made the checkpoint, if it came from a decoder's folder."""
    if checkpoint.architecture == ENCODER:
        head = BERT_HEAD | ROBERTA_HEAD if f"{CLASSIFIER}.weight" in checkpoint.tensors else {}
        return partial(in_bert_layout, head=head, layers=checkpoint.metadata.size("bert.block_count"))
    own = conversion or _conversion(checkpoint)

    def layout(tensors: dict[str, Entry]) -> dict[str, Entry]:
        return in_gguf_layout({k: v for k, v in tensors.items() if not UNUSED.match(k)}, "the adapter", own)

    return layout


def _conversion(checkpoint: Checkpoint) -> Conversion:
    if (architecture := checkpoint.architecture) not in CONVERSIONS:
        raise checkpoint.metadata.error(
            f"a PEFT adapter cannot be fitted to a GGUF file of {architecture!r}; load the model's "
            "safetensors, or convert the adapter with llama.cpp's convert_lora_to_gguf.py"
        )
    settings, config = checkpoint.metadata.under(architecture), checkpoint.config()
    found = {theirs: settings.get(ours) for theirs, ours in KEYS.items()}
    values = {key: max(value, default=0) if type(value) is list else value for key, value in found.items()}
    values["head_dim"] = config.head_size
    if heads := values["linear_num_value_heads"]:
        values["linear_value_head_dim"] = settings.size("ssm.inner_size") // heads
    conversion = CONVERSIONS[architecture](Settings(values, settings.origin))
    conversion.architecture = architecture
    return conversion
