"""Several models, `create_app`, and the command."""

import os
import signal
import subprocess
import sys

import openai
import pytest
import tiny_bert
from chatty import HI, loaded, path
from served import KEY, ROUTES, anthropic_of, body_for, client_of, fetch, running
from starlette.applications import Starlette
from starlette.routing import Mount

import cera_wgpu as cw
from cera_wgpu.cli import main
from cera_wgpu.server import create_app

pytest_plugins = ["served"]


def test_several_models_mounted_in_another_application(tmp_path):
    encoder = cw.llm.load(tiny_bert.folder(tmp_path), precision="exact")
    app = create_app({"tiny": loaded(), "owner/bert": encoder}, api_keys=[KEY])
    with running(Starlette(routes=[Mount("/llm", app)])) as (_, outer):
        client = client_of(str(outer.base_url).replace("/v1", "/llm/v1"))
        listed = [(model.id, model.capabilities, model.max_model_len) for model in client.models.list()]
        assert listed == [("tiny", ["chat", "completions"], 128), ("owner/bert", ["embeddings"], 16)]
        assert [model.display_name for model in anthropic_of(client).models.list()] == ["tiny", "owner/bert"]
        assert client.embeddings.create(model="owner/bert", input="play").model == "owner/bert"
        assert fetch(client, "/llm/health", Authorization="").status == 200
        for route in ROUTES:
            bodies = [body_for(route, model=name) for name in ("tiny", "owner/bert", "other")]
            responses = [fetch(client, f"/llm{route}", body) for body in bodies]
            assert [response.status for response in responses] == [200, 400, 404]
            assert "it has tiny, owner/bert" in responses[2].text


@pytest.mark.parametrize(
    ("models", "guards"), [({}, {}), ({"a": "model.gguf"}, {}), (None, {"api_keys": "one string"})]
)
def test_create_app_refuses(models, guards):
    with pytest.raises(cw.FormatError):
        create_app({"tiny": loaded()} if models is None else models, **guards)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--host=0.0.0.0"], "--allow-no-key"),
        (["--api-key="], "not empty"),
        (["--port=70000"], "--port"),
        (["--allow-origin=*"], "--allow-origin"),
        (["--allow-host=http://proxy"], "--allow-host"),
        (["--chat-template=absent.jinja"], "absent.jinja"),
        (["absent.gguf"], "two models have the name"),
        (["name="], "NAME=SOURCE"),
        (["--port=BUSY"], "cannot listen"),
    ],
)
def test_the_command_refuses(client, flags, named, capsys, monkeypatch):
    monkeypatch.delenv("CERA_WGPU_API_KEY", raising=False)
    port = str(client.base_url.port)
    assert main(["serve", "absent.gguf", *(flag.replace("BUSY", port) for flag in flags)]) == 1
    assert named in capsys.readouterr().err


def test_the_command_prints_its_url_and_ends_on_sigterm(tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ messages[0].content }}!", "utf-8-sig")
    command = [sys.executable, "-m", "cera_wgpu", "serve", path(), f"second={path()}", "--port=0"]
    command += ["--chat-template", template]
    environment = os.environ | {"CERA_WGPU_API_KEY": KEY}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            base = process.stdout.readline().split()[-1]
            assert base.startswith("http://127.0.0.1:")
            assert [model.id for model in client_of(base).models.list()] == ["tiny.gguf", "second"]
            counted = anthropic_of(client_of(base)).messages.count_tokens(model="second", messages=HI)
            assert counted.input_tokens == len(loaded().tokenize("hi!"))
            with pytest.raises(openai.AuthenticationError):
                client_of(base, key="wrong").models.list()
        finally:
            process.terminate()
        assert process.wait(60) in (0, 1 if os.name == "nt" else -signal.SIGTERM)
