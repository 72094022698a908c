"""Every architecture against transformers, from safetensors and through llama.cpp's converter."""

import json
import subprocess
import sys
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from families import FAMILIES, IDS, RECORDED, RECORDS, SIZES, check_fast, check_serving, weight
from tiny import assert_logits, decoded

import cera_wgpu as cw
from cera_wgpu.cli import main
from cera_wgpu.llm.checkpoint.entries import floats
from cera_wgpu.llm.loading.files import model_files

pytestmark = pytest.mark.models

HERE = Path(__file__).parent
# The converter drops what makes these differ from their families' usual models.
NOT_CONVERTED = {"mistral", "qwen3moe-unnormalized", "granite-4-no-rope", "gemma3-own-pattern"}
NOT_CONVERTED |= {"deepseek3-plain-queries"}
# The setting that llama.cpp would ignore.
NOT_SAVED = {
    "mistral": "sliding_window",
    "phi3": "sliding_window",
    "qwen3-yarn": "beta_fast",
    "qwen3moe-unnormalized": "norm_topk_prob",
    "deepseek3-plain-queries": "epsilon",
    "lfm3-plain": "use_attention_gate",
}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
MUSE_VISION = {"vision_config": TOWER, "out_hidden_size": 128, "projector_hidden_size": 32}


def randomized(model):
    import torch

    for name, tensor in model.requires_grad_(False).state_dict().items():
        if name != "lm_head.weight" or not getattr(model.config, "tie_word_embeddings", False):
            tensor.copy_(torch.from_numpy(weight(name, tensor.shape)))
    return model.eval()


def logits(model, ids):
    import torch

    with torch.no_grad():
        return model(torch.tensor([ids]), use_cache=False).logits[0].numpy()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each family's folder, and its model in transformers."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    root, models = tmp_path_factory.mktemp("families"), {}
    for family, (kind, settings) in FAMILIES.items():
        auto, given = AutoModelForCausalLM, SIZES | settings
        if kind == "muse_glimmer":  # which has a head only beside its vision tower
            auto, given = AutoModelForImageTextToText, {"text_config": given} | MUSE_VISION
        model = randomized(auto.from_config(AutoConfig.for_model(kind, **given), attn_implementation="eager"))
        model.save_pretrained(root / family)
        models[family] = root / family, model
    return models


@pytest.fixture(scope="module")
def converted(saved):
    converter = subprocess.check_output(
        [HERE.parents[1] / "scripts/fetch-converter", sys.executable], text=True
    )
    folders = {family: folder for family, (folder, _) in saved.items() if family not in NOT_CONVERTED}
    # The converter knows only the names that these models' own files have.
    for family, old, new in [
        ("granite-4", "full_attention", "attention"),
        ("granite-mamba", "full_attention", "attention"),
        ("granite-mamba-experts", "full_attention", "attention"),
        ("gemma4-unified", "ForCausalLM", "ForConditionalGeneration"),
    ]:
        config = folders[family] / "config.json"
        config.write_text(config.read_text().replace(old, new))
    subprocess.run([sys.executable, HERE / "convert.py", converter.strip(), *folders.values()], check=True)
    return {family: folder.with_suffix(".gguf") for family, folder in folders.items()}


def check(source, reference):
    model = cw.llm.load(source, precision="exact")
    expected = logits(reference, IDS)
    # With LongRoPE, a sequence's first tokens have other logits while it is short.
    growing = np.concatenate([logits(reference, IDS[:36]), expected[36:-1]])
    assert_logits(decoded(model, IDS[:1], IDS[1:]), growing)
    assert_logits(model.logits(IDS), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_from_safetensors(saved, family):
    check(*saved[family])


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in NOT_CONVERTED])
def test_from_llama_cpps_converter(saved, converted, family):
    check(converted[family], saved[family][1])
    ours, theirs = (model_files(source).checkpoint for source in (saved[family][0], converted[family]))
    for name in ours.tensors.keys() & theirs.tensors.keys():
        a, b = (floats(e, 0, e.nbytes // 4) for e in (ours.tensors[name], theirs.tensors[name]))
        np.testing.assert_allclose(a, b, rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("family", FAMILIES)
def test_saved_as_gguf(saved, tmp_path, caplog, capsys, family):
    folder, reference = saved[family]
    status = main(["quantize", str(folder), str(tmp_path / "a.gguf"), "--to", "f32"])
    assert status == (family in NOT_SAVED)
    if status:
        assert NOT_SAVED[family] in capsys.readouterr().err
        return
    caplog.clear()  # these have no vocabulary
    assert_logits(cw.llm.load(tmp_path / "a.gguf", precision="exact").logits(IDS), logits(reference, IDS))


@pytest.mark.parametrize(
    "family", ["lfm2moe", "qwen35", "gemma4", "gpt-oss", "nemotron-h", "lfm3", "deepseek3"]
)
def test_serving_with_each_kind_of_cache(saved, family):
    folder, reference = saved[family]
    model = cw.llm.load(folder, context=4096, precision="exact")
    limits = model.engine.scheduler.limits
    assert limits.window_pages or limits.slots or family == "deepseek3"
    check_serving(model, partial(logits, reference))
    assert_logits(model.logits(IDS * 14), logits(reference, IDS * 14), 1e-3)  # in two steps


@pytest.mark.parametrize("family", FAMILIES)
def test_fast_precision(saved, family):
    check_fast(saved[family][0], logits(saved[family][1], IDS))


@pytest.mark.parametrize("family", ["qwen35moe", "gemma4", "gpt-oss", "glm4-flash"])
def test_fast_precision_with_quantized_weights_and_cache(saved, family):
    """Rounding can change a token's choice of experts, so the bound is on the median token."""
    folder, reference = saved[family]
    model, expected = cw.llm.load(folder, "q8_0", cache="q8_0"), logits(reference, IDS)[29:-1]
    errors = np.linalg.norm(decoded(model, IDS[:30], IDS[30:]) - expected, axis=1)
    assert np.median(errors / np.linalg.norm(expected, axis=1)) < 0.1


@pytest.mark.parametrize(
    ("kind", "family"),
    [("gemma3", "gemma3"), ("qwen3_5", "qwen35"), ("gemma4", "gemma4"), ("gemma4_unified", "gemma4-unified")],
)
def test_a_checkpoint_with_a_vision_tower_loads_its_language_model(tmp_path, kind, family):
    from transformers import AutoConfig, AutoModelForImageTextToText

    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"depth": 1, "num_heads": 2} if family == "qwen35" else {"num_key_value_heads": 2}
    config = AutoConfig.for_model(kind, text_config=SIZES | FAMILIES[family][1], vision_config=vision)
    config.text_config.final_logit_softcapping = None  # which transformers skips for a multimodal Gemma 3
    config.text_config.pad_token_id = 0
    model = randomized(AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    model.save_pretrained(tmp_path)
    assert_logits(cw.llm.load(tmp_path, precision="exact").logits(IDS), logits(model, IDS))


def test_gpt_oss_in_mxfp4(saved, tmp_path):
    import torch
    from safetensors.torch import save_file
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    (folder, model), rng = saved["gpt-oss"], np.random.default_rng(0)
    tensors = (model := deepcopy(model)).state_dict()
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, k, n = tensors[name].shape
        blocks = torch.from_numpy(rng.integers(0, 256, (experts, n, k // 32, 16), np.uint8))
        scales = torch.from_numpy(rng.integers(120, 124, blocks.shape[:-1], np.uint8))
        tensors.pop(name).copy_(convert_moe_packed_tensors(blocks, scales))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {
        "quantization_config": {"quant_method": "mxfp4"}
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_logits(cw.llm.load(tmp_path, "f32", precision="exact").logits(IDS), logits(model, IDS))


def test_the_recorded_logits_are_transformers(saved, tmp_path):
    records = {}
    for family in RECORDED:
        folder, model = saved[family]
        shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
        if model.config.tie_word_embeddings:
            del shapes["lm_head.weight"]
        config = json.loads((folder / "config.json").read_text())
        first = logits(model, IDS)[:, :6].astype(float).round(6).tolist()
        records[family] = {"config": config, "shapes": shapes, "logits": first}
    (tmp_path / "architectures.json").write_text(json.dumps(records) + "\n")  # to copy, when a family changes
    for family, record in RECORDS.items():
        assert record["shapes"] == records[family]["shapes"]
        np.testing.assert_allclose(record["logits"], records[family]["logits"], atol=1e-4)


@pytest.mark.parametrize("name", ["granite-4.0-350m", "granite-3.1-1b-a400m-instruct"])
def test_real_weights(name):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    repository, text = f"ibm-granite/{name}", "The capital of France is Paris, and the capital of Italy is"
    ids = AutoTokenizer.from_pretrained(repository)(text).input_ids
    expected = logits(AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32), ids)
    model = cw.llm.load(repository, context=256, precision="exact")
    assert model.tokenize(text) == ids
    assert_logits(decoded(model, ids[:-3], ids[-3:]), expected[-4:-1], 1e-3)
    assert_logits(model.logits(ids), expected, 1e-3)
    assert model.generate(text, 2).startswith(" Rome")
