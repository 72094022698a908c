"""Chats with images, against logits that transformers once gave."""

import json
import re
import shutil
from dataclasses import replace
from unittest.mock import Mock

import loopback_hub
import numpy as np
import pytest
import served
from chatty import loaded
from scipy.special import log_softmax
from seeing import (
    CHAT,
    MARK,
    PICTURES,
    RECORDED,
    RECORDS,
    chat_logits,
    data_url,
    encoded,
    picture,
    prompt_of,
    recorded_folder,
    user,
)
from tiny import CHATML, assert_logits

import cera_wgpu as cw
from cera_wgpu.cli import main, run
from cera_wgpu.io.gguf import open_gguf
from cera_wgpu.io.gguf_writer import save_gguf
from cera_wgpu.llm.loading.files import model_files
from cera_wgpu.llm.loading.projectors import candidates
from cera_wgpu.llm.prompts import ContextError
from cera_wgpu.server import create_app

QUESTION = [user(PICTURES[0], "hello")]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: recorded_folder(family, tmp_path_factory.mktemp(family)) for family in RECORDED}


@pytest.fixture(scope="module")
def models(folders):
    return {family: cw.llm.load(folder, precision="exact") for family, folder in folders.items()}


@pytest.fixture
def model(models):
    return models["gemma3"]


@pytest.fixture(scope="module")
def saved(models, tmp_path_factory):
    models["gemma3"].save(path := tmp_path_factory.mktemp("saved") / "tiny-Q8_0.gguf")
    return path


def text_of(model, messages):
    return re.sub("(<image_soft_token>)+", "#", model.detokenize(model.chat_ids(messages)))


@pytest.mark.parametrize("family", RECORDED)
def test_logits_and_a_batch_of_replies(models, family):
    model = models[family]
    assert_logits(chat_logits(model, CHAT)[::5, :6], np.array(RECORDS[family]["logits"]))
    chats = [CHAT, [user("hello", picture(2), "and"), *CHAT[1:]], [user("hello")]]
    replies = model.complete(chats, 3, logprobs=0, cache_salt="batch")
    for chat, reply in zip(chats[:2], replies):
        logs = log_softmax(chat_logits(model, chat, reply.ids)[-4:-1], axis=1)
        np.testing.assert_allclose(reply.logprobs, logs.max(axis=1), atol=1e-4)


def test_an_image_is_encoded_once_and_shares_pages_only_with_itself(model, monkeypatch):
    tower = model.engine.runner.tower
    monkeypatch.setattr(tower, "inputs", inputs := Mock(wraps=tower.inputs))

    def reused(messages, salt="once"):
        (generation,) = model.prepare(
            [messages], replace(cw.llm.options.checked_options(1, 0), cache_salt=salt)
        )
        model.engine.run([generation.sequence])
        return generation.sequence.reused

    before = "hello there, " * 5
    first, changed = [user(before, PICTURES[0], "?")], PICTURES[0].copy()
    start = prompt_of(model, first).images[0].start
    changed.paste("red", (140, 60, 150, 70))
    assert (reused(first), inputs.call_count) == (0, 1)
    assert (reused([*first, CHAT[1], user("more")]), inputs.call_count) == (len(model.chat_ids(first)), 1)
    assert (reused([user(before, changed, "?")]), inputs.call_count) == (start, 2)
    assert (reused([user("elsewhere", encoded(PICTURES[0]))]), inputs.call_count) == (0, 2)
    assert (reused(first, "another client"), inputs.call_count) == (0, 3)


def test_every_way_to_give_an_image(model, tmp_path):
    PICTURES[0].save(path := tmp_path / "a b é.png")
    url = data_url(PICTURES[0])
    parts = [{"type": "image", "image": given} for given in (path, str(path), path.read_bytes(), url)]
    parts += [{"type": "image_url", "image_url": given} for given in ({"url": url, "detail": "auto"}, url)]
    keys = {prompt_of(model, [{"role": "user", "content": [part]}]).images[0].key for part in parts}
    assert keys == {prompt_of(model, QUESTION).images[0].key}


def test_sizes_of_images(models):
    def grid(width, height, **detail):
        part = {"type": "image", "image": picture(0, width, height), **detail}
        return prompt_of(models["qwen3vl"], [{"role": "user", "content": [part]}]).images[0].tile[1:]

    assert [grid(640, 480), grid(640, 480, detail="low"), grid(1, 1)] == [(15, 20), (6, 9), (8, 8)]
    assert grid(3000, 1) == (1, 94)
    with pytest.raises(ContextError, match="images take 2040 tokens"):
        grid(1920, 1080)


def test_images_in_tool_results_and_in_templates_that_know_none(folders, model, monkeypatch):
    shown = "\n\n<start_of_image>#<end_of_image>\n\n"
    chat = [user("a", "b", PICTURES[0], "<start_of_image>"), user(PICTURES[1]) | {"role": "tool"}]
    expected = (
        f"<|im_start|>user\na\nb{shown}<start_of_image><|im_end|>\n<|im_start|>tool\n{shown}<|im_end|>\n"
    )
    assert text_of(model, chat).startswith(expected)
    assert model.chat_ids(chat).count(MARK["<start_of_image>"]) == 2  # what the user typed stays text

    monkeypatch.setattr(model, "_prompter", model.prompter)
    monkeypatch.setattr(model, "tokenizer", model.tokenizer)
    only_parts = re.sub(
        r"{% if m.content is.*?else %}(.*){% endif %}<", r"\1<", model.tokenizer.chat_template
    )
    for template in CHATML, only_parts:
        model.set_chat_template(template)
        assert text_of(model, chat).startswith(expected) and "user\nplain<" in text_of(model, [user("plain")])
    model.set_chat_template("{{ messages[-1].content }}")
    with pytest.raises(cw.FormatError, match="have 2 images, and the chat template writes 1"):
        model.chat_ids(chat)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (user(PICTURES[0]) | {"role": "system"}, "only a user's or a tool's"),
        ({"role": "user", "content": [{"type": "image"}]}, "an image is"),
        ({"role": "user", "content": [{"type": "image", "image": b"", "detail": "tiny"}]}, "detail is"),
        ({"role": "user", "content": "\ud800"}, "not valid Unicode"),
    ],
)
def test_bad_parts(model, message, cause):
    with pytest.raises(cw.FormatError, match=cause):
        model.chat([message])


def test_a_model_that_cannot_see_refuses_and_says_why(folders, tmp_path, caplog):
    for use in loaded().chat, loaded().chat_ids:
        with pytest.raises(cw.FormatError, match="cannot see: it has no vision tower"):
            use(QUESTION)
    folder = shutil.copytree(folders["gemma3"], tmp_path / "m")
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["num_hidden_layers"] = 3
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(cw.FormatError, match=r"cannot see: .*no tensor 'v\.blk\.2"):
        (model := cw.llm.load(folder, precision="exact")).chat(QUESTION)
    model.save(tmp_path / "a.gguf")
    assert "saved without a vision tower" in caplog.text
    caplog.clear()


def test_the_plan_counts_the_tower_and_close_frees_it(folders, device):
    source, tower = folders["qwen3vl"], model_files(folders["qwen3vl"]).checkpoint.projector
    seeing, blind = (cw.llm.plan(source, projector=given).device_bytes[0] for given in (None, False))
    assert seeing - blind > sum(entry.nbytes for entry in tower.tensors.values()) + 8192 * 64 * 4

    before = device.memory_used
    with cw.llm.load(source, precision="exact") as model:
        model.complete([QUESTION], 1)
        assert device.memory_used - before <= model.plan.device_bytes[0]
    assert device.memory_used <= before


def check_sees(model, source, **options):
    assert_logits(
        chat_logits(cw.llm.load(source, precision="exact", **options), CHAT), chat_logits(model, CHAT)
    )


def test_save_writes_an_mmproj_that_load_finds(model, models, saved, tmp_path):
    check_sees(model, saved)
    alone = shutil.copy(saved, tmp_path)
    assert model_files(alone).checkpoint.projector is None
    assert model_files(alone, projector=saved.with_name(f"mmproj-{saved.name}")).checkpoint.projector

    models["qwen3vl"].save(tmp_path / "q.gguf")
    for given, cause in [
        (tmp_path / "mmproj-q.gguf", "is for qwen3vl"),
        (tmp_path / "q.gguf", "no mmproj file"),
        (tmp_path / "absent.gguf", "absent.gguf"),
        (True, "projector is the path"),
    ]:
        with pytest.raises(cw.FormatError, match=cause):
            cw.llm.load(alone, projector=given)


def test_a_tower_in_the_models_own_file_as_ollama_writes_it(model, saved, tmp_path):
    (values, tensors), (keys, tower) = open_gguf(saved), open_gguf(saved.with_name(f"mmproj-{saved.name}"))
    names = {
        "_embd": "_embedding",
        "post_ln": "post_layernorm",
        ".ln": ".layer_norm",
        "attn_out": "attn_output",
    }
    names |= {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2", "mm.": "mm.mm_"}
    pattern = "|".join(map(re.escape, names))
    theirs = {re.sub(pattern, lambda found: names[found[0]], name): tower[name] for name in tower}
    sizes = {key.replace("clip", "gemma3"): value for key, value in keys.items() if "clip.vision" in key}
    save_gguf(tmp_path / "a.gguf", {**tensors, **theirs}, values | sizes)
    check_sees(model, tmp_path / "a.gguf")


def test_an_older_mmproj_with_the_mlps_names_swapped(model, saved, tmp_path):
    keys, tower = open_gguf(saved.with_name(f"mmproj-{saved.name}"))
    swapped = {n.replace("_up", "_x").replace("_down", "_up").replace("_x", "_down"): tower[n] for n in tower}
    save_gguf(tmp_path / "old.gguf", swapped, keys)
    check_sees(model, saved, projector=tmp_path / "old.gguf")


def test_the_mmproj_that_belongs_to_a_model():
    def found(model, *others):
        return list(candidates([model, *others], model))

    usual = "mmproj-F32.gguf", "mmproj-BF16.gguf", "mmproj-F16.gguf"
    assert found("gemma-3-4b-it-UD-Q4_K_XL.gguf", "gemma-3-4b-it-Q8_0.gguf", *usual) == list(usual[::-1])
    named = "mmproj-gemma-3-4b-it-f16.gguf", "mmproj-medgemma-4b-it-f16.gguf"
    assert found("gemma-3-4b-it-Q4_0.gguf", "medgemma-4b-it-Q4_0.gguf", named[1]) == []
    assert found("medgemma-4b-it-Q4_0.gguf", "gemma-3-4b-it-Q4_0.gguf", *named) == [named[1]]
    assert found("gemma-3-4b-it-q4_0.gguf", "mmproj-model-f16-4B.gguf") == ["mmproj-model-f16-4B.gguf"]
    assert found("renamed.gguf", named[0]) == [named[0]]


def test_a_repositorys_mmproj_is_pulled_with_its_model(saved, tmp_path, monkeypatch):
    tower = saved.with_name(f"mmproj-{saved.name}").read_bytes()
    files = {saved.name: saved.read_bytes(), "mmproj-F16.gguf": tower, "mmproj-F32.gguf": tower + bytes(32)}
    with loopback_hub.serving(files, tmp_path, monkeypatch) as hub:
        assert main(["pull", "owner/tiny"]) == 0
        assert [name for name, _ in hub.sent] == [saved.name, "mmproj-F16.gguf"]
        assert model_files("owner/tiny").checkpoint.projector and len(hub.sent) == 2


def test_run(model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run, "load_model", lambda args: model)
    PICTURES[0].save(tmp_path / "a.png")
    assert main(["run", "m", "--image", str(tmp_path / "a.png"), "-n3", "hello"]) == 0
    assert capsys.readouterr().out == model.complete([QUESTION], 3)[0].text + "\n"
    (tmp_path / "b.png").write_text("<html>")
    assert main(["run", "m", "--image", str(tmp_path / "b.png"), "hello"]) == 1
    assert "b.png: the image is damaged" in capsys.readouterr().err


def test_all_three_protocols_and_no_path(model, tmp_path):
    url, text, (reply,) = (
        data_url(PICTURES[0]),
        {"type": "text", "text": "hello"},
        model.complete([QUESTION], 3),
    )
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    PICTURES[0].save(path := tmp_path / "a.png")

    def chat(*parts):
        return [{"role": "user", "content": [*parts, text]}]

    with served.running(create_app({"tiny": model})) as (_, client):
        image = {"type": "image_url", "image_url": {"url": url}}
        said = client.chat.completions.create(**served.TEXT, messages=chat(image), max_tokens=3)
        assert (said.choices[0].message.content, said.usage.prompt_tokens) == (
            reply.text,
            reply.prompt_tokens,
        )
        image = {"type": "input_image", "image_url": url}
        assert (
            client.responses.create(**served.TEXT, input=chat(image), max_output_tokens=3).output_text
            == reply.text
        )
        body = {**served.TEXT, "messages": chat({"type": "image", "source": source}), "max_tokens": 3}
        assert json.loads(served.fetch(client, "/v1/messages", body).text)["content"][0]["text"] == reply.text
        counted = json.loads(served.fetch(client, "/v1/messages/count_tokens", body).text)
        assert counted["input_tokens"] == reply.prompt_tokens

        for part in [
            {"type": "image", "image": str(path)},
            {"type": "image_url", "image_url": {"url": str(path)}},
            {"type": "input_image", "image_url": path.as_uri()},
            {"type": "image", "source": {"type": "url", "url": path.as_uri()}},
        ]:
            for route in *served.ROUTES, "/v1/messages/count_tokens":
                field = {"/v1/responses": "input", "/v1/completions": "prompt"}.get(route, "messages")
                body = {**served.TEXT, field: [chat(part)] if field == "prompt" else chat(part)}
                body |= {"max_tokens": 1} if field == "messages" else {}
                assert served.fetch(client, route, body).status == 400, (route, part)
