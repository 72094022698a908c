"""The architectures against transformers, on small random models. Needs PyTorch, but no network."""

import numpy as np
import pytest
from tiny import assert_logits, decoded, rounding

import cera_wgpu as cw

pytestmark = pytest.mark.models

SIZES = {
    "vocab_size": 515,
    "hidden_size": 256,
    "intermediate_size": 416,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "eos_token_id": None,
}
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CASES = {
    "llama": ("llama", {"num_key_value_heads": 4}),
    "llama-3": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "qwen3": ("qwen3", {"head_dim": 128, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
}
IDS = np.random.default_rng(0).integers(0, 515, 70).tolist()


def saved(case, folder, stored="float32", dtype=None):
    """Saves a model in shards, and gives its logits in float64, with the matrices rounded to `dtype`."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    architecture, settings = CASES[case]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **SIZES | settings))
    # Left at 1 and 0, the weights of norms and biases would go untested.
    for weight in model.requires_grad_(False).parameters():
        weight.normal_(0, weight.shape[1] ** -0.5) if weight.ndim == 2 else weight.uniform_(0.5, 1.5)
    model.to(getattr(torch, stored)).save_pretrained(folder, max_shard_size="2MB")

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64).requires_grad_(False)
    for weight in model.parameters():
        if dtype and weight.ndim == 2:
            weight.copy_(torch.from_numpy(rounding(dtype)(weight.float().numpy())))
    return lambda ids: model(torch.tensor([ids])).logits[0].numpy()


@pytest.mark.parametrize(
    ("case", "stored", "dtype"),
    [
        ("llama", "float32", None),
        ("llama-3", "bfloat16", "q4_0"),
        ("llama-linear", "float16", None),
        ("qwen2", "bfloat16", None),
        ("qwen2", "bfloat16", "q8_0"),
        ("qwen3", "bfloat16", None),
        ("qwen3", "bfloat16", "q4_0"),
    ],
)
def test_as_one_prompt_and_token_by_token(tmp_path, case, stored, dtype):
    reference = saved(case, tmp_path, stored, dtype)
    expected = reference(IDS)
    for precision, bound in ("fast", 5e-2), ("exact", 1e-4):
        model = cw.llm.load(tmp_path, dtype, precision=precision)
        assert_logits(model.logits(IDS), expected, bound)
        assert_logits(decoded(model, IDS[:3], IDS[3:]), expected[2:-1], bound)
    new = model.generate(IDS[:5], 20)
    assert new == reference(IDS[:5] + new)[4:-1].argmax(axis=1).tolist()


def test_a_prompt_of_several_chunks_and_decoding_after_it(tmp_path):
    expected = saved("llama-3", tmp_path, "bfloat16", "q4_0")(ids := IDS * 9)
    model = cw.llm.load(tmp_path, "q4_0", precision="exact")
    assert_logits(model.logits(ids), expected)
    assert_logits(decoded(model, ids[:-8], ids[-8:]), expected[-9:-1])
