"""A PEFT adapter in the model's folder."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from tiny import HIDDEN, IDS, VOCABULARY, WIDTH, Tiny, assert_logits

import cera_wgpu as cw
from cera_wgpu.llm.checkpoint.entries import floats
from cera_wgpu.llm.loading.files import model_files

Q, UP = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.up_proj"
RNG = np.random.default_rng(0)


def pair(module, rows, columns, rank=4, kinds=("lora_A.weight", "lora_B.weight")):
    """Returns the adapter's two tensors, and their product."""
    a, b = (RNG.normal(0, 0.1, shape).astype(np.float32) for shape in ((rank, columns), (rows, rank)))
    return {f"{module}.{kinds[0]}": a, f"{module}.{kinds[1]}": b}, b @ a


def adapted(folder, tensors, tiny=None, **config):
    (tiny or Tiny()).folder(folder)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file({f"base_model.model.{k}": v for k, v in tensors.items()}, folder / "adapter_model.safetensors")
    return folder


def values(folder, name):
    entry = model_files(folder).checkpoint.tensors[name]
    return floats(entry, 0, entry.nbytes // 4).reshape(entry.shape)


def test_it_is_applied_and_saved(tmp_path):
    (q, q_change), (up, up_change) = pair(Q, 128, WIDTH), pair(UP, HIDDEN, WIDTH, rank=9)
    patterns = {"rank_pattern": {"up_proj": 9}, "alpha_pattern": {r"layers\.0\..*": 2, "proj": 99}}
    model = cw.llm.load(adapted(tmp_path, q | up, use_rslora=True, **patterns), precision="exact")
    expected = Tiny()
    expected.weights[f"{Q}.weight"] += 2 / 2 * q_change
    expected.weights[f"{UP}.weight"] += 8 / 3 * up_change
    assert_logits(model.logits(IDS), expected.logits(IDS))
    model.save(tmp_path / "a.gguf")
    np.testing.assert_allclose(
        values(tmp_path / "a.gguf", "blk.1.ffn_up.weight"), expected.weights[f"{UP}.weight"], atol=1e-6
    )
    with pytest.raises(cw.FormatError, match="source"):
        model.save(tmp_path / "adapter_model.safetensors")


def test_an_embeddings_adapter_leaves_a_tied_head_as_it_was(tmp_path):
    tensors, change = pair(
        "model.embed_tokens", WIDTH, VOCABULARY, kinds=("lora_embedding_A", "lora_embedding_B")
    )
    tiny, norm = Tiny(tied=True), np.full(WIDTH, 2, np.float32)
    folder, table = (
        adapted(tmp_path, tensors | {"model.norm.weight": norm}, tiny),
        tiny.weights["model.embed_tokens.weight"],
    )
    np.testing.assert_allclose(values(folder, "token_embd.weight"), table + 2 * change.T, atol=1e-6)
    assert np.array_equal(values(folder, "output.weight"), table)
    assert np.array_equal(values(folder, "output_norm.weight"), norm)


def test_dora_sets_the_length_of_each_row(tmp_path):
    (tensors, change), lengths = pair(UP, HIDDEN, WIDTH), np.linspace(1, 2, HIDDEN, dtype=np.float32)
    folder = adapted(tmp_path, tensors | {f"{UP}.lora_magnitude_vector": lengths}, use_dora=True)
    rows = Tiny().weights[f"{UP}.weight"] + 2 * change
    expected = rows * (lengths / np.linalg.norm(rows, axis=1))[:, None]
    np.testing.assert_allclose(values(folder, "blk.1.ffn_up.weight"), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("module", "config", "removed", "named"),
    [
        (UP, {"peft_type": "IA3"}, None, "IA3"),
        (UP, {"init_lora_weights": "pissa"}, None, "pissa"),
        (UP, {"alora_invocation_tokens": [1]}, None, "alora_invocation_tokens"),
        (UP, {"use_dora": True}, None, "use_dora"),
        (UP, {"r": 5}, None, "rank 5"),
        (UP, {"rank_pattern": {"(": 4}}, None, "invalid pattern"),
        (Q, {}, None, "does not fit.*q_proj"),
        ("model.layers.7.mlp.up_proj", {}, None, "layers.7"),
        (UP, {}, "adapter_model.safetensors", "adapter_model.safetensors"),
        (UP, {}, "adapter_config.json", "adapter_config.json"),
        (UP, {"base_model_name_or_path": "a/b"}, "config.json", "only an adapter.*a/b"),
    ],
)
def test_what_cannot_be_applied_is_refused(tmp_path, module, config, removed, named):
    adapted(tmp_path, pair(module, HIDDEN, WIDTH)[0], **config)
    if removed:
        (tmp_path / removed).unlink()
    with pytest.raises(cw.FormatError, match=named):
        model_files(tmp_path)


def test_an_adapter_beside_a_gguf_is_not_passed_over(tmp_path):
    (adapted(tmp_path, pair(UP, HIDDEN, WIDTH)[0]) / "model.safetensors").unlink()
    Tiny().gguf(tmp_path / "m.gguf")
    with pytest.raises(cw.FormatError, match=r"adapter.*m\.gguf"):
        model_files(tmp_path)
