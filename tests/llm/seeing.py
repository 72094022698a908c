"""A tiny model of each family that sees, and pictures and chats for them."""

import base64
import io
import json

import numpy as np
from families import ALTERNATING, GEMMA, LFM2, NAMED_EXPERTS, QWEN35, SIZES, weight
from PIL import Image
from safetensors.numpy import save_file
from support import DATA
from tiny import TOKENIZER_JSON, TOKENS

from cera_wgpu.llm.generation.sequence import Sequence
from cera_wgpu.llm.options import checked_options

MARKS = """
    <image> <fake_token_around_image> <global-img> <row_1_col_1> <row_1_col_2> <end_of_utterance>
    <start_of_image> <end_of_image> <image_soft_token> <|image|> <|image> <image|> <|audio|> <|video|>
    <|vision_start|> <|image_pad|> <|vision_end|> <|video_pad|> <|image_start|> <|image_end|>
    <|img_thumbnail|> <|img_row_1_col_1|> <|img_row_1_col_2|>
""".split()  # noqa: SIM905
MARK = {token: id for id, token in enumerate(MARKS, len(TOKENS))}
VOCABULARY = 320
TEXT = SIZES | {"vocab_size": VOCABULARY, "pad_token_id": 0}
SIGLIP = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 2}
SIGLIP |= {"layer_norm_eps": 1e-2}
SCALING = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
UNSCALED = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3, "do_normalize": False}
QWEN_TOWER = {"depth": 3, "hidden_size": 64, "intermediate_size": 80, "num_heads": 2, "patch_size": 16}
QWEN_TOWER |= {"out_hidden_size": 128, "num_position_embeddings": 25}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [7, 5, 4]}
QWEN_TEXT = {"head_dim": 32, "num_hidden_layers": 3, "rope_parameters": QWEN_ROPE}
QWEN_SIZES = SCALING | {"patch_size": 16, "size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}}
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
GEMMA3_TEXT = GEMMA | {"num_hidden_layers": 6, "query_pre_attn_scalar": 32, "final_logit_softcapping": None}
GEMMA4_TEXT = GEMMA | {"layer_types": ALTERNATING, "global_head_dim": 64, "hidden_size_per_layer_input": 32}
GEMMA4_TEXT |= {"vocab_size_per_layer_input": VOCABULARY, "use_bidirectional_attention": "vision"}
GEMMA4_TOWER = {key: value for key, value in SIGLIP.items() if key != "layer_norm_eps"}
GEMMA4_TOWER |= {"num_key_value_heads": 2, "head_dim": 32, "patch_size": 4, "position_embedding_size": 99}
GEMMA4_SIZES = UNSCALED | {"patch_size": 4, "max_soft_tokens": 70}


def _qwen(kind, text, taps=None):
    tower = QWEN_TOWER | ({"deepstack_visual_indexes": taps} if taps else {})
    return kind, "<|image_pad|>", text, tower, {}, QWEN_SIZES


# transformers' model type, the image's token, and settings of the text, tower, whole model and processor
FAMILIES = {
    "smolvlm": (
        *("idefics3", "<image>", LLAMA, SIGLIP | {"image_size": 32, "patch_size": 4}),
        {"scale_factor": 2},
        SCALING | {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
    ),
    "gemma3": (
        *("gemma3", "<image_soft_token>", GEMMA3_TEXT),
        SIGLIP | {"image_size": 48, "patch_size": 3, "vision_use_head": False},
        {"mm_tokens_per_image": 16},
        SCALING | {"size": {"height": 48, "width": 48}, "image_seq_length": 16},
    ),
    "qwen3vl": _qwen("qwen3_vl", QWEN_TEXT, [0, 1]),
    "qwen3vl-moe": _qwen("qwen3_vl_moe", QWEN_TEXT | NAMED_EXPERTS, [1]),
    "qwen35": _qwen("qwen3_5", QWEN35),
    "gemma4": (
        *("gemma4", "<|image|>", GEMMA4_TEXT),
        GEMMA4_TOWER | {"use_clipped_linears": True, "standardize": True},
        *({}, GEMMA4_SIZES),
    ),
    "gemma4-causal": (
        *("gemma4", "<|image|>", GEMMA4_TEXT | {"use_bidirectional_attention": None}),
        *(GEMMA4_TOWER, {}, GEMMA4_SIZES),
    ),
    "gemma4-unified": (
        *("gemma4_unified", "<|image|>", GEMMA | {"layer_types": ALTERNATING, "global_head_dim": 64}),
        {"patch_size": 4, "mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 80},
        *({"audio_config": {"audio_embed_dim": 16}}, GEMMA4_SIZES),
    ),
    "lfm2": (
        *(
            "lfm2_vl",
            "<image>",
            LFM2 | {"block_auto_adjust_ff_dim": False, "architectures": ["Lfm2ForCausalLM"]},
        ),
        SIGLIP
        | {"num_patches": 36, "vision_use_head": False, "num_hidden_layers": 3},  # the converter's fewest
        {"projector_hidden_size": 96},
        SCALING | {"tile_size": 64, "min_image_tokens": 4, "max_image_tokens": 8, "max_tiles": 2},
    ),
}
WRITTEN = {"gemma3": "<start_of_image>", "qwen3": "<|vision_start|><|image_pad|><|vision_end|>"}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'MARK' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
RECORDED = ("gemma3", "qwen3vl")  # in tests/data/vision.json, for tests without transformers
RECORDS = json.loads((DATA / "vision.json").read_text())


def tensor(name, shape):
    """llama.cpp's converter rounds Gemma 3's projection to f16, and Gemma 4's limits have to clip."""
    if name.endswith(("_min", "_max")):
        return np.full(shape, 1.5 if name.endswith("_max") else -1.25, np.float32)
    values = weight(name, shape)
    if len(shape) > 3 and "patch_embed" in name:
        values *= (shape[-1] / np.prod(shape[1:])) ** 0.5
    return values.astype(np.float16).astype(np.float32) if "mm_input_projection" in name else values


def add_text_files(family, folder):
    special = TOKENIZER_JSON["added_tokens"][0]
    added = [special | {"id": id, "content": token} for token, id in MARK.items()]
    mark = next((mark for start, mark in WRITTEN.items() if family.startswith(start)), FAMILIES[family][1])
    documents = {
        "tokenizer.json": TOKENIZER_JSON | {"added_tokens": TOKENIZER_JSON["added_tokens"] + added},
        "tokenizer_config.json": {"eos_token": "<|im_end|>", "chat_template": TEMPLATE.replace("MARK", mark)},
        "preprocessor_config.json": FAMILIES[family][5],
    }
    for file, content in documents.items():
        (folder / file).write_text(json.dumps(content))
    return folder


def recorded_folder(family, folder):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(RECORDS[family]["config"]))
    tensors = {name: tensor(name, shape) for name, shape in RECORDS[family]["shapes"].items()}
    save_file(tensors, folder / "model.safetensors")
    return add_text_files(family, folder)


def picture(seed, width=150, height=70):
    """Blocks of colour, whose sharp edges tell one kind of resampling from another."""
    blocks = np.random.default_rng(seed).integers(0, 256, (height // 5 + 1, width // 5 + 1, 3), np.uint8)
    return Image.fromarray(blocks.repeat(5, 0).repeat(5, 1)[:height, :width])


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(encoded(image)).decode()


def user(*items):
    parts = [
        {"type": "text", "text": item} if isinstance(item, str) else {"type": "image", "image": item}
        for item in items
    ]
    return {"role": "user", "content": parts}


PICTURES = [picture(0), picture(1, 50, 90)]
CHAT = [
    user("hello", PICTURES[0], "and"),
    {"role": "assistant", "content": "ok"},
    user(PICTURES[1], "which?"),
]


def prompt_of(model, messages):
    return model.prompter.chat(messages, checked_options(1, 0))


def chat_logits(model, messages, more=()):
    """The logits after each token of a chat, and of more ids."""
    prompt = prompt_of(model, messages)
    logits = np.empty((len(prompt.ids) + len(more), model.vocabulary), np.float32)
    model.engine.run([Sequence([*prompt.ids, *more], 0, logits=logits, images=prompt.images)])
    return logits
