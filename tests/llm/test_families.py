"""Architectures with recurrent layers, windows and experts, against logits that transformers once gave."""

from dataclasses import replace

import numpy as np
import pytest
from families import IDS, RECORDED, RECORDS, check_serving, recorded_folder
from support import normal
from tiny import assert_logits, decoded

import cera_wgpu as cw
from cera_wgpu.formats.table import F32
from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.checkpoint import entries
from cera_wgpu.llm.checkpoint.config import Checkpoint
from cera_wgpu.llm.checkpoint.quantizing import quantized
from cera_wgpu.llm.checkpoint.settings import Settings


def load(family, folder):
    return cw.llm.load(recorded_folder(family, folder), context=4096, precision="exact")


@pytest.mark.parametrize("family", RECORDED)
def test_token_by_token_and_as_one_prompt(tmp_path, family):
    model, expected = load(family, tmp_path), np.array(RECORDS[family]["logits"])
    assert_logits(decoded(model, IDS[:1], IDS[1:])[:, :6], expected[:-1])
    assert_logits(model.logits(IDS)[:, :6], expected)


def test_batches_checkpoints_and_drafts_of_a_recurrent_model(tmp_path):
    check_serving(load("lfm2", tmp_path), load("lfm2", tmp_path).logits)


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
