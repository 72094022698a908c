"""Adapters against peft, on tiny random models: from PEFT's files, and from llama.cpp's converter."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from families import FAMILIES, IDS, SIZES
from test_architectures import logits, randomized
from tiny import assert_logits, decoded

import cera_wgpu as cw
from cera_wgpu.llm.checkpoint.lora import ALWAYS, values
from cera_wgpu.llm.loading.files import model_files
from cera_wgpu.llm.saving import save_model

pytestmark = pytest.mark.models

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
PATTERNS = {
    "rank_pattern": {"k_proj": 64, "down_proj": 3},
    "alpha_pattern": {"o_proj": 2},
    "use_rslora": True,
}
# Between them: paired rows, fused and halved matrices, reordered rows and columns, and a tied head.
TARGETS = {
    "granite": {
        "target_modules": [*ATTENTION, "gate_proj", "down_proj", "embed_tokens", "lm_head"],
        **PATTERNS,
    },
    "granite-4": {},
    "phi3-longrope": {},
    "qwen35": {},
    "lfm2": {},
    "gemma4": {},
    "qwen3moe": {"target_modules": ATTENTION},
}


def finetuned(family, root):
    """Writes a model and its adapter, and returns their folders and the two together in peft."""
    import peft
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    kind, settings = FAMILIES[family]
    config = AutoConfig.for_model(kind, **SIZES | settings)
    model = randomized(AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    model.save_pretrained(root / "base")
    torch.manual_seed(0)
    options = {"r": 6, "lora_alpha": 3, "target_modules": "all-linear", "init_lora_weights": False}
    model = peft.get_peft_model(model, peft.LoraConfig(**options | TARGETS[family])).eval()
    model.save_pretrained(root / "adapter", save_embedding_layers=False)
    return root / "base", root / "adapter", model


def changes(source, lora):
    loras = model_files(source, lora=lora).checkpoint.adapters[ALWAYS]
    return {name: lora.scale * values(lora.b) @ values(lora.a) for name, lora in loras.items()}


def assert_same_changes(actual, expected):
    assert actual.keys() == expected.keys()
    for name, change in expected.items():
        np.testing.assert_allclose(actual[name], change, atol=1e-6)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", TARGETS)
def test_a_peft_adapter(tmp_path, family, caplog):
    base, adapter, reference = finetuned(family, tmp_path)
    expected, model = logits(reference, IDS), cw.llm.load(base, precision="exact", lora=adapter)
    with reference.disable_adapter():
        assert np.linalg.norm(logits(reference, IDS) - expected) > 0.1 * np.linalg.norm(expected)
    assert_logits(model.logits(IDS), expected)
    assert_logits(decoded(model, IDS[:1], IDS[1:6]), logits(reference, IDS[:5]))
    if family in ("granite", "phi3-longrope"):
        assert_logits(cw.llm.load(base, lora={"a": adapter}).logits(IDS, lora="a"), expected, 5e-2)
    save_model(model_files(base), tmp_path / "base.gguf")
    caplog.clear()  # of the warning that it has no vocabulary
    assert_same_changes(changes(tmp_path / "base.gguf", adapter), changes(base, adapter))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_llama_cpps_adapter(tmp_path, monkeypatch):
    """Its converter keeps neither patterns nor rsLoRA."""
    monkeypatch.setitem(TARGETS, "granite", {"target_modules": TARGETS["granite"]["target_modules"]})
    base, adapter, _ = finetuned("granite", tmp_path)
    fetch = Path(__file__).parents[2] / "scripts/fetch-converter"
    script = Path(
        subprocess.check_output([fetch, sys.executable], text=True).strip(), "convert_lora_to_gguf.py"
    )
    options = "--base", base, "--outtype", "f32", "--outfile", tmp_path / "a.gguf"
    subprocess.run([sys.executable, script, *options, adapter], check=True)
    assert_same_changes(changes(base, tmp_path / "a.gguf"), changes(base, adapter))
