"""`cera-wgpu run`."""

import io
import json
import re
import sys
from unittest.mock import Mock

import pytest
from chatty import FLAG, TOOLS, loaded, path
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from test_text import tokenizer
from tiny import ID

import cera_wgpu as cw
from cera_wgpu.cli import main, run


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setattr(run, "load_model", lambda args: loaded())

    def command(*arguments, typed=b""):
        monkeypatch.setattr(sys, "stdin", None if typed is None else io.TextIOWrapper(io.BytesIO(typed)))
        return main(["run", "tiny.gguf", "-n5", *map(str, arguments)]), *capsys.readouterr()

    return command


def reply(*turns):
    roles = ["user", "assistant"] * len(turns)
    return (
        loaded().complete([[{"role": role, "content": text} for role, text in zip(roles, turns)]], 5)[0].text
    )


def test_the_recommended_sampling_applies_where_no_flag_names_one(command, monkeypatch):
    monkeypatch.setattr(loaded(), "recommended_sampling", {"temperature": 2.0, "top_k": 5})
    for flags, options in ([], {"top_k": 5}), (["--top-k=9"], {"top_k": 9}):
        expected = loaded().generate("a", 8, 2.0, seed=1, **options)
        assert command("-pa", "--raw", "-n8", "--seed=1", *flags)[1] == f"{expected}\n"


def test_the_loading_flags_reach_load(device, monkeypatch):
    calls, model = [], loaded()
    monkeypatch.setattr(cw.llm, "load", lambda *given, **named: calls.append((given[:4], named)) or model)
    monkeypatch.setattr("cera_wgpu.cli.Device", lambda *given, **named: device)
    flags = ["--quantize=q4_0", "--context=99", "--cache=q8_0", f"--draft={path()}", "-pa", "-n0"]
    assert main(["run", str(path()), "--memory=1GiB", *flags]) == 0
    both = {"quantize": "q4_0", "context": 99, "precision": "fast", "cache": "q8_0", "lora": None}
    left = (1 << 30) - model.plan.device_bytes[0]
    assert calls == [
        ((str(path()),), both | {"memory": 1 << 30, "device": device, "projector": False}),
        ((str(path()),), both | {"memory": left, "device": [device], "draft": model, "projector": None}),
    ]


def test_a_prompt(command):
    status, out, err = command("-p", "hello", typed=None)
    assert (status, out) == (0, reply("hello") + "\n")
    assert err.count("tokens/s") == 2
    assert "prompt: 20 tokens" in err
    assert "stopped by --max-tokens" in command("-p", "hello", "-n1")[2]
    sampled = loaded().generate("hello", 5, 2.0, seed=1, presence_penalty=1)
    assert (
        command("-phello", "--raw", "--temperature=2", "--seed=1", "--presence-penalty=1")[1]
        == sampled + "\n"
    )


def test_a_prompt_needs_no_flag(command):
    assert command("hello")[:2] == command("hello", "--top-k=1")[:2] == (0, reply("hello") + "\n")
    assert "two prompts" in command("-p", "hello", "there")[2]


def test_a_chat_in_a_terminal(command, monkeypatch, capsys):
    paste, ctrl_c, ctrl_d, alt_enter = "\x1b[200~{}\x1b[201~", "\x03", "\x04", "\x1b\r"
    keys = paste.format("// a\r\nb\r") + f"c\r/claer\r/clear\rwrong{ctrl_c}{ctrl_c}d{alt_enter}e\r{ctrl_d}"
    monkeypatch.setattr(sys, "stdin", Mock(isatty=lambda: True))
    with create_pipe_input() as keyboard, create_app_session(keyboard):
        keyboard.send_text(keys)
        assert main(["run", "tiny.gguf", "-n5"]) == 0
    out, err = capsys.readouterr()
    assert out.splitlines() == [reply("// a\nb\nc"), reply("d\ne")]
    assert re.findall(r"prompt: (\d+) tokens", err) == ["27", "22"]  # of which the template has 19
    assert "did you mean /clear?" in err
    assert err.count("Ctrl-D or /exit leaves") == 1


def test_a_chat_keeps_the_conversation_past_what_it_cannot_send(command):
    typed = f"\ufeffa\r\n\n{'x' * 200}\n/nope\n/help\nb\n/clear\n//b\n/exit\nc\n"
    status, out, err = command(typed=typed.encode())
    first = reply("a")
    assert (status, out) == (1, f"{first}\n{reply('a', first, 'b')}\n{reply('/b')}\n")
    for said in "longer than the context", "cached", "'/nope' is no command", "forgets the conversation":
        assert said in err


def test_a_full_context_drops_the_oldest_turns(command):
    a, b, c = (letter * 25 for letter in "abc")
    status, out, err = command(typed=f"{a}\n{b}\n{c}\n".encode())
    second = reply(a, reply(a), b)
    assert (status, out) == (0, f"{reply(a)}\n{second}\n{reply(b, second, c)}\n")
    assert err.count("oldest turn is dropped") == 1


def test_documents(command, tmp_path):
    (file := tmp_path / "a.txt").write_bytes("é\r\nb".encode("utf-8-sig"))
    assert command("--file", file, "--file=-", "-pq", typed=b"c")[:2] == (0, reply("é\nb\n\nc\n\nq") + "\n")
    assert command("--file", file, typed=b"q\n")[:2] == (0, reply("é\nb\n\nq") + "\n")
    file.write_text("é", "utf-16")
    assert "a.txt is not UTF-8" in command("--file", file)[2]


@pytest.mark.parametrize("flags", [(), ("--file=-",)])
@pytest.mark.parametrize(
    ("typed", "named"),
    [
        (None, "closed"),
        ("a\n".encode("utf-16"), "UTF-8"),
        ("é\n".encode("cp1252"), "UTF-8"),
        ("a\n".encode("utf-16-le"), "NUL"),
    ],
)
def test_standard_input_that_cannot_be_read(command, flags, typed, named):
    status, out, err = command(*flags, typed=typed)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert "standard input" in err
    assert named in err


def test_structure_reasoning_and_scores(command, tmp_path):
    (tmp_path / "schema").write_text(json.dumps(FLAG))
    (tmp_path / "tools").write_text(json.dumps(TOOLS))
    flags = ["-pa", "-n90", "--variable=opening=</think>", "--logit-bias=10=-100", "--logit-bias=116=50"]
    assert json.loads(command(*flags, "--schema", tmp_path / "schema")[1]) == {"on": True}
    out = command(*flags, "--tools", tmp_path / "tools", "--tool-choice=set")[1]
    assert out == '{"name": "set", "arguments": {"on": true}}\n'
    _, out, err = command("-pa", "-n2", f"--logit-bias={ID['<think>']}=100", "--logprobs=1")
    assert (out, err[:7], err.count("'<think>' -")) == ("\n", "<think>", 2)


def test_a_redirected_reply_is_utf_8_in_any_locale(command, monkeypatch):
    monkeypatch.setattr(sys, "stdout", file := io.TextIOWrapper(io.BytesIO(), "cp1252", newline=""))
    assert command("-pa", "--raw", "--regex=日")[0] == 0
    assert file.buffer.getvalue() == "日\n".encode()


def test_without_a_chat_template(command, monkeypatch):
    text = tokenizer(template="")
    monkeypatch.setattr(run, "load_model", lambda args: cw.llm.Model(loaded().engine, text, text.ends))
    assert command("-p", "hello")[1] == loaded().generate("hello", 5) + "\n"
    assert "no chat template" in command()[2]
