"""Every family that sees against transformers: from safetensors, from llama.cpp's converter, and as saved."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import seeing
from numpy.linalg import norm
from PIL import Image, ImageDraw
from safetensors.numpy import load_file
from scipy.special import log_softmax
from seeing import CHAT, FAMILIES, MARK, PICTURES, RECORDED, RECORDS, chat_logits, prompt_of, user
from tiny import assert_logits

import cera_wgpu as cw
from cera_wgpu.io.gguf import open_gguf
from cera_wgpu.io.gguf_writer import save_gguf
from cera_wgpu.llm.checkpoint.entries import floats

pytestmark = pytest.mark.models

HERE = Path(__file__).parent
NOT_CONVERTED = {"gemma4-causal"}  # llama.cpp tells such a model by its width
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def built(family, folder):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    kind, token, text, tower, whole, _ = FAMILIES[family]
    parts = {"text_config": seeing.TEXT | text, "vision_config": tower, "image_token_id": MARK[token]}
    config = AutoConfig.for_model(kind, **parts | whole)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    model.requires_grad_(False).save_pretrained(folder)
    # The weights go by the names in the file, which can differ from those in the model.
    file = folder / "model.safetensors"
    tensors = {name: seeing.tensor(name, values.shape) for name, values in load_file(file).items()}
    seeing.save_file(tensors, file, {"format": "pt"})
    model = type(model).from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)
    return seeing.add_text_files(family, folder), model.requires_grad_(False)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("seeing")
    return {family: built(family, root / family) for family in FAMILIES}


def processed(family, folder, ours):
    """transformers' inputs for CHAT. Where its processor needs torchvision, they come from our tiles."""
    import torch
    import transformers as t

    settings, prompt = FAMILIES[family][5], prompt_of(ours, CHAT)
    ids = torch.tensor([prompt.ids])
    kinds = (ids == MARK[FAMILIES[family][1]]).long()
    if family in ("lfm2", "gemma4-unified"):
        return {"input_ids": ids, **from_tiles(family, [image.tile.pixels for image in prompt.images], kinds)}
    names = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": FAMILIES[family][1]}
    if family == "gemma3":
        names |= {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    tokenizer = t.PreTrainedTokenizerFast.from_pretrained(folder, extra_special_tokens=names)
    text = tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    if family == "smolvlm":
        processor = t.Idefics3Processor(t.Idefics3ImageProcessorPil(**settings), tokenizer, image_seq_len=16)
    elif family == "gemma3":
        processor = t.Gemma3Processor(t.Gemma3ImageProcessorPil(**settings), tokenizer, image_seq_length=16)
    else:  # whose processors also want ones for video, which need torchvision
        is_qwen = family.startswith("qwen")
        images = t.Qwen2VLImageProcessorPil if is_qwen else t.Gemma4ImageProcessorPil
        inputs = dict(images(**settings)(PICTURES, return_tensors="pt"))
        counts = inputs["image_grid_thw"].prod(1) // 4 if is_qwen else inputs.pop("num_soft_tokens_per_image")
        token, around = names["image_token"], "{}" if is_qwen else "<|image>{}<image|>"
        text = text.replace(token, around).format(*(token * int(count) for count in counts))
        assert tokenizer(text)["input_ids"] == prompt.ids
        return {"input_ids": ids, "mm_token_type_ids": kinds, **inputs}
    inputs = processor(images=[PICTURES], text=[text], return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == prompt.ids
    return {name: value for name, value in inputs.items() if name != "attention_mask"}


def from_tiles(family, tiles, kinds):
    import torch

    settings, size = FAMILIES[family][5], 16 if family == "lfm2" else 12
    grids = [(len(tile) // size, tile.shape[1] // size) for tile in tiles]
    patches = np.zeros((len(tiles), 72, 3 * size * size), np.float32)
    places = np.full((len(tiles), 72, 2), -1)
    for i, (tile, (rows, columns)) in enumerate(zip(tiles, grids)):
        scaled = (tile / 255 - settings["image_mean"]) / settings["image_std"]
        by_patch = scaled.reshape(rows, size, columns, -1).swapaxes(1, 2)
        patches[i, : rows * columns] = by_patch.reshape(rows * columns, -1)
        places[i, : rows * columns] = [(x, y) for y in range(rows) for x in range(columns)]
    others = {"spatial_shapes": grids, "pixel_attention_mask": (places[..., 0] >= 0).astype(np.int32)}
    others = others if family == "lfm2" else {"image_position_ids": places, "mm_token_type_ids": kinds}
    return {name: torch.as_tensor(value) for name, value in (others | {"pixel_values": patches}).items()}


def reference(model, inputs, more=()):
    import torch

    longer = {name: value for name, value in inputs.items() if name.endswith("type_ids")}
    longer = {name: torch.nn.functional.pad(value, (0, len(more))) for name, value in longer.items()}
    longer["input_ids"] = torch.tensor([inputs["input_ids"][0].tolist() + list(more)])
    if model.config.model_type == "gemma4_unified":
        # Left to itself, its forward pass lets an image's tokens see each other in every layer. Its own masks
        # for generation, the other Gemma 4 models and llama.cpp all do so only in the window layers.
        states = torch.zeros(*longer["input_ids"].shape, 1)
        arguments = model.config, states, None, None, None, longer["mm_token_type_ids"]
        longer["attention_mask"] = model.create_masks_for_generate(*arguments)
    return model(**inputs | longer, use_cache=False).logits[0].numpy()


@pytest.fixture(scope="module")
def expected(saved):
    """The logits of CHAT, and the family's model in exact precision."""
    known = {}

    def of(family):
        if family not in known:
            folder, model = saved[family]
            ours = cw.llm.load(folder, precision="exact")
            assert not ours.files.checkpoint.blind
            inputs = processed(family, folder, ours)
            known[family] = reference(model, inputs), ours, inputs
        return known[family]

    return of


@pytest.mark.parametrize("family", FAMILIES)
def test_from_safetensors(saved, expected, family):
    logits, ours, inputs = expected(family)
    assert_logits(chat_logits(ours, CHAT), logits)
    (reply,) = ours.complete(
        [CHAT], 4, logprobs=0, logit_bias=dict.fromkeys([*MARK.values(), *ours.ends], -100)
    )
    logs = log_softmax(reference(saved[family][1], inputs, reply.ids)[-5:-1], axis=1)
    np.testing.assert_allclose(reply.logprobs, logs[range(4), reply.ids], atol=1e-3)
    if family in RECORDED:
        shapes = {
            name: list(v.shape) for name, v in load_file(saved[family][0] / "model.safetensors").items()
        }
        config = json.loads((saved[family][0] / "config.json").read_text())
        record = {
            "config": config,
            "shapes": shapes,
            "logits": logits[::5, :6].astype(float).round(5).tolist(),
        }
        (saved[family][0] / "record.json").write_text(json.dumps(record))  # for when it has to be renewed
        np.testing.assert_allclose(RECORDS[family]["logits"], record["logits"], atol=1e-4)


@pytest.mark.parametrize("family", ["smolvlm", "gemma3", "qwen3vl", "qwen35", "gemma4", "lfm2"])
def test_in_fast_precision(saved, expected, family):
    logits, fast = expected(family)[0], chat_logits(cw.llm.load(saved[family][0]), CHAT)
    assert np.median(norm(fast - logits, axis=1) / norm(logits, axis=1)) < 1e-2


@pytest.fixture(scope="module")
def converted(saved, tmp_path_factory):
    converter = subprocess.check_output(
        [HERE.parents[1] / "scripts/fetch-converter", sys.executable], text=True
    )
    root = tmp_path_factory.mktemp("converted")
    folders = [shutil.copytree(saved[name][0], root / name) for name in saved if name not in NOT_CONVERTED]
    # The converter knows only the names and layouts that these models' own files have.
    for file in root / "gemma3/model.safetensors", root / "lfm2/model.safetensors":
        names = r"vision_tower\.(?!vision_model)", "vision_tower.vision_model."
        seeing.save_file({re.sub(*names, name): values for name, values in load_file(file).items()}, file)
    tensors = load_file(file := root / "qwen3vl-moe/model.safetensors")
    seeing.save_file(tensors | {k: v.mT.copy() for k, v in tensors.items() if ".experts." in k}, file)
    subprocess.run([sys.executable, HERE / "convert.py", converter.strip(), *folders], check=True)
    return root


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in NOT_CONVERTED])
def test_from_llama_cpps_converter(converted, expected, tmp_path, family):
    folder, (logits, ours, _) = converted / family, expected(family)
    ours.save(tmp_path / "ours.gguf")
    assert_logits(chat_logits(cw.llm.load(tmp_path / "ours.gguf", precision="exact"), CHAT), logits)

    theirs, their_tensors = open_gguf(folder.with_name(f"mmproj-{family}.gguf"))
    keys, tensors = open_gguf(tmp_path / "mmproj-ours.gguf")
    assert set(tensors) == {name for name in their_tensors if not name.startswith(("a.", "mm.a."))}
    for name, entry in tensors.items():
        assert entry.shape == their_tensors[name].shape
        a, b = (floats(each, 0, np.prod(each.shape)) for each in (entry, their_tensors[name]))
        np.testing.assert_allclose(a, b, rtol=1e-6, err_msg=name)

    # The converter writes no vocabulary here, and leaves out the budgets that only these tiny models change.
    vocabulary = {
        key: value for key, value in open_gguf(tmp_path / "ours.gguf")[0].items() if "tokenizer" in key
    }
    values, weights = open_gguf(folder.with_suffix(".gguf"))
    save_gguf(tmp_path / "theirs.gguf", weights, values | vocabulary)
    budgets = {key: keys[key] for key in keys if key.endswith("_pixels") and not family.startswith("qwen")}
    save_gguf(tmp_path / "eyes.gguf", their_tensors, theirs | budgets)
    model = cw.llm.load(tmp_path / "theirs.gguf", precision="exact", projector=tmp_path / "eyes.gguf")
    assert_logits(chat_logits(model, CHAT), logits)


def test_the_real_smolvlm():
    import torch
    from transformers import (
        AutoModelForImageTextToText,
        AutoTokenizer,
        Idefics3ImageProcessorPil,
        Idefics3Processor,
    )

    def circle(colour):
        ImageDraw.Draw(image := Image.new("RGB", (300, 200), "white")).ellipse((90, 40, 210, 160), colour)
        return image

    model, question = cw.llm.load(SMOLVLM, context=1024, precision="exact"), "What colour is the circle?"
    tokenizer = AutoTokenizer.from_pretrained(SMOLVLM)
    processor = Idefics3Processor(Idefics3ImageProcessorPil.from_pretrained(SMOLVLM), tokenizer, 64)
    chat = [user(circle("red"), question)]
    text = tokenizer.apply_chat_template(
        chat, chat_template=model.tokenizer.chat_template, tokenize=False, add_generation_prompt=True
    )
    assert model.chat_ids(chat) == processor(images=[circle("red")], text=text)["input_ids"][0]

    chat[0]["content"][0]["detail"] = "low"
    inputs = processor(images=[circle("red")], text=text, do_image_splitting=False, return_tensors="pt")
    theirs = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32).requires_grad_(False)
    assert_logits(chat_logits(model, chat), theirs(**inputs).logits[0].numpy())
    assert "red" in "".join(model.chat(chat, 6)).lower()
