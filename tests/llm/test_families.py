"""Architectures with recurrent layers, windows and experts, against logits that transformers once gave."""

import json
from dataclasses import replace

import numpy as np
import pytest
from families import IDS, RECORDED, RECORDS, check_serving, recorded_folder
from safetensors.numpy import load_file, save_file
from support import normal
from tiny import assert_logits, decoded

import cera_wgpu as cw
from cera_wgpu.formats.table import F32
from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.checkpoint import entries
from cera_wgpu.llm.checkpoint.config import Checkpoint
from cera_wgpu.llm.checkpoint.llama_cpp import for_llama_cpp
from cera_wgpu.llm.checkpoint.quantizing import quantized
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.loading.files import model_files


def load(family, folder):
    return cw.llm.load(recorded_folder(family, folder), context=4096, precision="exact")


@pytest.mark.parametrize("family", RECORDED)
def test_token_by_token_and_as_one_prompt(tmp_path, family):
    model, expected = load(family, tmp_path), np.array(RECORDS[family]["logits"])
    assert_logits(decoded(model, IDS[:1], IDS[1:])[:, :6], expected[:-1])
    assert_logits(model.logits(IDS)[:, :6], expected)


def test_batches_checkpoints_and_drafts_of_a_recurrent_model(tmp_path):
    check_serving(load("lfm2", tmp_path), load("lfm2", tmp_path).logits)


def changed(family, folder, **changes):
    config = RECORDS[family]["config"] | changes
    (recorded_folder(family, folder) / "config.json").write_text(json.dumps(config))
    return folder


def test_the_latent_cache_holds_one_latent_and_one_key_a_token(tmp_path):
    (stage,) = load("deepseek3", tmp_path).engine.runner.stages
    assert [table.row_bytes for table in stage.cache.tables] == [32 * (64 + 16) * 4] * 2


def test_layers_that_guess_tokens_ahead_are_left_out(tmp_path):
    file = changed("deepseek3", tmp_path, num_nextn_predict_layers=1) / "model.safetensors"
    save_file(load_file(file) | {"model.layers.2.eh_proj.weight": np.ones((128, 256), np.float32)}, file)
    assert cw.llm.plan(tmp_path).context == 1024
    (tmp_path / "config.json").write_text(
        json.dumps(RECORDS["deepseek3"]["config"] | {"num_nextn_predict_layers": 0})
    )
    with pytest.raises(cw.FormatError, match="no use for"):
        cw.llm.plan(tmp_path)


@pytest.mark.parametrize(
    ("family", "key", "value", "message"),
    [
        ("deepseek3", "scoring_func", "softmax", "scoring_func"),
        ("deepseek3", "kv_lora_rank", 40, "kv_lora_rank"),
        ("deepseek3", "attention_bias", True, "attention_bias"),
        ("deepseek3", "n_group", 3, "2 of 3 groups"),
        ("nemotron-h-moe", "time_step_limit", [0.1, 1], "time_step_limit"),
        ("nemotron-h-moe", "ssm_state_size", 512, "a state of 512"),
        ("nemotron-h-moe", "n_groups", 3, "4 heads in 3 groups"),
        ("nemotron-h-moe", "layers_block_type", ["mamba", "rwkv"], "'rwkv'"),
        ("nemotron-h-moe", "mlp_hidden_act", "gelu", "mlp_hidden_act"),
    ],
)
def test_what_is_unsupported_shows_in_the_configuration_alone(tmp_path, family, key, value, message):
    (changed(family, tmp_path, **{key: value}) / "model.safetensors").write_bytes(b"")
    with pytest.raises(cw.FormatError, match=message):
        model_files(tmp_path)


@pytest.mark.parametrize("key", ["mscale", "mscale_all_dim"])
def test_a_yarn_that_llama_cpp_scales_otherwise_is_not_saved(tmp_path, key):
    rope = RECORDS["deepseek3"]["config"]["rope_parameters"] | {key: None}
    with pytest.raises(cw.FormatError, match=r"cannot be saved.*mscale"):
        for_llama_cpp(model_files(changed("deepseek3", tmp_path, rope_parameters=rope)).checkpoint)


def test_rearranged_entries_can_be_read_in_any_pieces():
    values, order = normal(3, 6, 10).astype(np.float32), np.array([4, 1, 2])
    entry = entries.from_values(values)
    for made, expected in [
        (entries.rows(entry, order), values[:, order]),
        (entries.rows(entries.from_values(values[0, 0]), order), values[0, 0, order]),
        (entries.columns(entry, order), values[..., order]),
        (entries.transposed(entry), values.mT),
    ]:
        pieces = [made.read(at, min(at + 28, made.nbytes)) for at in range(0, made.nbytes, 28)]
        assert np.array_equal(np.concatenate(pieces).view(np.float32).reshape(made.shape), expected)


def test_a_mix_follows_llama_cpp_and_takes_in_experts():
    sizes = {"block_count": 16, "embedding_length": 256, "attention.head_count": 4, "context_length": 64}
    sizes |= {"attention.layer_norm_rms_epsilon": 1e-5}
    metadata = {"general.architecture": "llama"} | {f"llama.{key}": value for key, value in sizes.items()}
    parts = {"attn_v": (8, 256), "attn_q": (8, 256), "ffn_down_exps": (2, 8, 256), "ffn_gate_inp": (2, 256)}
    shapes = {f"blk.{i}.{part}.weight": shape for i in range(16) for part, shape in parts.items()}
    tensors = {
        name: Entry(F32, shape, None) for name, shape in (shapes | {"token_embd.weight": (8, 256)}).items()
    }
    checkpoint = Checkpoint(Settings(metadata, "m"), tensors)

    def formats(checkpoint, mix, part):
        chosen = quantized(checkpoint, mix).tensors
        return "".join(entry.format.name[1] for name, entry in chosen.items() if part in name)

    for part in "attn_v", "ffn_down":
        assert formats(checkpoint, "q4_k_m", part) == "6644644644644666"
        assert formats(checkpoint, "q5_k_m", part) == "6655655655655666"
    assert [formats(checkpoint, "q4_k_m", part)[0] for part in ("attn_q", "token_embd", "gate_inp")] == [
        "4",
        "6",
        "3",
    ]
    mixtral = replace(checkpoint, metadata=Settings(metadata | {"llama.expert_count": 8}, "m"))
    assert formats(mixtral, "q4_k_m", "attn_v") == "8" * 16
