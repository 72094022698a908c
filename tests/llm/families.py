"""A tiny configuration of each architecture, and its weights, which depend only on their names and shapes."""

import json
import zlib

import numpy as np
from numpy.linalg import norm
from safetensors.numpy import save_file
from scipy.special import log_softmax
from support import DATA
from tiny import decoded

import cera_wgpu as cw
from cera_wgpu.llm.generation.drafts import Drafter

VOCABULARY = 272
IDS = np.random.default_rng(0).integers(0, VOCABULARY, 44).tolist()
# In tests/data/architectures.json, for tests without transformers.
RECORDED = ("qwen35moe", "gemma4", "lfm2", "deepseek3", "nemotron-h-moe")
RECORDS = json.loads((DATA / "architectures.json").read_text())
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-2,  # large enough to matter
    **dict.fromkeys(("eos_token_id", "bos_token_id", "pad_token_id")),
}
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}
NAMED_EXPERTS = {"num_experts_per_tok": 2, "num_experts": 4, "moe_intermediate_size": 96}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.3,
    "attention_multiplier": 0.1,
    "logits_scaling": 4.0,
}
HYBRID = GRANITE | {"layer_types": ["attention"] * 2, "shared_intermediate_size": 96, "mamba_n_heads": 8}
YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 8.0, "original_max_position_embeddings": 128}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": np.linspace(1, 2, 12).tolist(),
    "long_factor": np.linspace(1.5, 9, 12).tolist(),
}
LFM2 = {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3, "norm_eps": 1e-2}
GEMMA = {"head_dim": 32, "sliding_window": 12, "final_logit_softcapping": 3.0}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e3},
    "sliding_attention": {"rope_type": "default", "rope_theta": 200.0},
}
GEMMA4 = GEMMA | {"global_head_dim": 64, "vocab_size_per_layer_input": VOCABULARY}
ALTERNATING = ["sliding_attention", "full_attention"]
QWEN35 = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e3,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
    },
}
MSCALES = {"mscale": 1.5, "mscale_all_dim": 1.5}
# Its queries grow from the 17th token on.
MINISTRAL = YARN | {"original_max_position_embeddings": 16, "mscale": 1.0, "llama_4_scaling_beta": 0.5}
GROUPED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
GROUPED |= {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5}
LATENT = GROUPED | {"kv_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 48}
LATENT |= {"num_key_value_heads": 4, "q_lora_rank": 96}
MAMBA = HYBRID | {"layer_types": ["mamba", "attention"], "mamba_d_state": 16, "mamba_chunk_size": 16}
NEMOTRON = {"head_dim": 32, "mamba_num_heads": 4, "mamba_head_dim": 48, "ssm_state_size": 24, "n_groups": 2}
NEMOTRON |= {"chunk_size": 16, "layer_norm_epsilon": 1e-2, "num_hidden_layers": 3}
LFM3 = {"head_dim": 32, "sliding_window": 12, "norm_eps": 1e-2, "num_hidden_layers": 3}
LFM3 |= {"layer_types": ["conv", *ALTERNATING]}
FAMILIES = {
    "mistral": ("mistral", {"sliding_window": 12}),
    "mixtral": ("mixtral", EXPERTS),
    "qwen3-yarn": (
        "qwen3",
        {"head_dim": 32, "rope_parameters": YARN | {"attention_factor": 1.3, "beta_fast": 8.0}},
    ),
    "qwen3moe": ("qwen3_moe", NAMED_EXPERTS | {"norm_topk_prob": True}),
    "qwen3moe-unnormalized": ("qwen3_moe", NAMED_EXPERTS),
    "granite": ("granite", GRANITE | {"attention_bias": True}),
    "granite-4": (
        "granitemoehybrid",
        HYBRID | dict.fromkeys(EXPERTS, 0) | {"position_embedding_type": "rope"},
    ),
    "granite-4-no-rope": ("granitemoehybrid", HYBRID | EXPERTS),
    "granitemoe": ("granitemoe", GRANITE | EXPERTS),
    "granitemoe-shared": ("granitemoeshared", GRANITE | EXPERTS | {"shared_intermediate_size": 96}),
    "phi3": ("phi3", {"sliding_window": 12}),
    "phi3-longrope": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 36}),
    "lfm2": ("lfm2", LFM2 | {"block_auto_adjust_ff_dim": False}),
    "lfm2moe": ("lfm2_moe", LFM2 | NAMED_EXPERTS | {"num_dense_layers": 1}),
    "gemma3": (
        "gemma3_text",
        GEMMA | {"num_hidden_layers": 7, "query_pre_attn_scalar": 32, "rope_parameters": GEMMA3_ROPE},
    ),
    "gemma3-own-pattern": ("gemma3_text", GEMMA | {"layer_types": ALTERNATING, "query_pre_attn_scalar": 50}),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {"layer_types": ALTERNATING * 2, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 32, "use_double_wide_mlp": True},
    ),
    "gemma4-experts": (
        "gemma4_text",
        GEMMA4
        | {"layer_types": ALTERNATING, "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 96},
    ),
    "gemma4-unified": (
        "gemma4_unified_text",
        GEMMA
        | {"layer_types": ALTERNATING, "global_head_dim": 64}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "gpt-oss": (
        "gpt_oss",
        EXPERTS | {"head_dim": 32, "sliding_window": 12, "rope_parameters": YARN | {"truncate": False}},
    ),
    "qwen35": ("qwen3_5_text", QWEN35),
    "qwen35moe": ("qwen3_5_moe_text", QWEN35 | NAMED_EXPERTS | {"shared_expert_intermediate_size": 96}),
    "ministral3": ("ministral3", {"head_dim": 32, "rope_parameters": MINISTRAL | {"mscale_all_dim": 0.5}}),
    "deepseek3": (
        "deepseek_v3",
        LATENT | {"first_k_dense_replace": 1, "rope_parameters": YARN | MSCALES, "rms_norm_eps": 1e-6},
    ),
    "deepseek3-plain-queries": (
        "deepseek_v3",
        LATENT
        | {"first_k_dense_replace": 0, "q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}
        | {"n_shared_experts": 2, "rope_parameters": YARN | MSCALES | {"mscale": 0.7}},
    ),
    "glm4-flash": ("glm4_moe_lite", LATENT | {"n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-5}),
    "glm4moe": ("glm4_moe", GROUPED | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True}),
    "granite-mamba": ("granitemoehybrid", MAMBA | dict.fromkeys(EXPERTS, 0)),
    "granite-mamba-experts": ("granitemoehybrid", MAMBA | EXPERTS | {"mamba_n_groups": 2}),
    "nemotron-h": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M*-"}),
    "nemotron-h-moe": (
        "nemotron_h",
        NEMOTRON
        | GROUPED
        | {
            "hybrid_override_pattern": "ME*",
            "moe_shared_expert_intermediate_size": 96,
            "moe_latent_size": 64,
        },
    ),
    "lfm3": ("lfm3", LFM3),
    "lfm3-plain": ("lfm3", LFM3 | {"use_sandwich_norm": False, "use_attention_gate": False}),
    "muse-glimmer": ("muse_glimmer", GEMMA | {"qk_scale_factor": 1.3}),
}


def weight(name, shape):
    """Left at 1 and 0, norms, biases and sinks would go untested."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    if name.endswith(("bias", "sinks", "A_log")):
        values = rng.normal(
            0, 4 if "gate_up" in name else 0.2 if "expert" in name else 1, shape
        )  # 4 reaches a clamp
    elif len(shape) == 1:
        values = rng.uniform(0.5, 1.5, shape)
    else:
        values = rng.normal(0, shape[-1] ** -0.5, shape)
    return values.astype(np.float32)


def recorded_folder(family, folder):
    record = RECORDS[family]
    (folder / "config.json").write_text(json.dumps(record["config"]))
    tensors = {name: weight(name, shape) for name, shape in record["shapes"].items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def check_fast(folder, expected):
    """Rounding can change a token's choice of experts, so the bounds are on the median token."""

    def errors(*arguments, **options):
        """As one prompt, and token by token from where LongRoPE's reference holds."""
        model = cw.llm.load(folder, *arguments, **options)
        pairs = (model.logits(IDS), expected), (decoded(model, IDS[:37], IDS[37:]), expected[36:-1])
        return np.array([np.median(norm(a - b, axis=1) / norm(b, axis=1)) for a, b in pairs])

    assert (errors() < 1e-2).all()
    # With Q8_0 weights, states are rounded to 8 bits too, which adds about as much error as the weights do.
    assert (errors("q8_0") < 2 * errors("q8_0", precision="exact")).all()


def check_serving(model, logits):
    """A batch, its next turns from the cache, and drafts that are partly rejected, against `logits(ids)`."""

    def checked(prompts, count):
        replies = model.complete(prompts, count, logprobs=0)
        for prompt, reply in zip(prompts, replies):
            logs = log_softmax(logits(prompt + reply.ids)[len(prompt) - 1 : -1], axis=1)
            assert reply.ids == logs.argmax(axis=1).tolist()
            np.testing.assert_allclose(reply.logprobs, logs.max(axis=1), atol=1e-3)
        return [prompt + reply.ids for prompt, reply in zip(prompts, replies)]

    def tokens_fed(prompts, count):
        runner, forward, fed = model.engine.runner, model.engine.runner.forward, []
        runner.forward = lambda step: fed.extend(len(span.ids) for span in step.spans) or forward(step)
        model.complete(prompts, count)
        del runner.forward
        return sum(fed)

    start = IDS[::-1]
    turns = [ids + IDS[:2] for ids in checked([start, start[:40] + IDS[:1]], 12)]
    assert tokens_fed(turns, 1) == 6
    (whole,) = checked(turns[:1], 12)

    def guess(sequences, counts):
        length = len(sequences[0].ids)
        return [[(id + (i > length % 2)) % VOCABULARY for i, id in enumerate(whole[length:][:3])]]

    model.engine.drafter = drafter = Drafter(guess)
    assert checked(turns[:1], 12) == [whole]
    assert 0 < drafter.accepted < drafter.guessed
