"""Seeded damage to a model's files. Each must be read, or refused with one of our errors.

CERA_WGPU_FUZZ_ROUNDS makes the run longer.
"""

import json
import os
import random
import tracemalloc

import pytest
from test_text import SENTENCEPIECE
from tiny import VOCABULARY_KEYS, Tiny

import cera_wgpu as cw
from cera_wgpu.io.gguf import open_gguf
from cera_wgpu.io.safetensors import open_safetensors
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.loading.sources import locate
from cera_wgpu.llm.text.chat.prompt import chat_parts
from cera_wgpu.llm.text.tokenizers.from_gguf import gguf_tokenizer
from cera_wgpu.llm.text.tokenizers.from_json import configured_ends, json_tokenizer

ROUNDS = int(os.environ.get("CERA_WGPU_FUZZ_ROUNDS", 60))
ODD = [
    None,
    True,
    -1,
    0,
    1,
    2**31,
    2**64,
    0.5,
    float("nan"),
    "",
    "a",
    " ",
    "\ud800",
    [],
    [[]],
    ["a"],
    {},
    {"a": 1},
]
SAMPLE = "hello <s>é\n<think> <|im_end|>"


def with_damaged_value(value, rng):
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        copy = type(value)(value)
        key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
        if rng.random() < 0.15:
            del copy[key]
        else:
            copy[key] = with_damaged_value(copy[key], rng)
        return copy
    return rng.choice(ODD)


def with_damaged_bytes(data, rng, header):
    at = rng.randrange(header)
    patch = rng.choice(
        [rng.randbytes(1), b"\xff" * 8, b"\0" * 8, (1 << rng.randrange(64)).to_bytes(8, "little")]
    )
    return rng.choice(
        [data[:at], data[:at] + data[at + 1 :], *[data[:at] + patch + data[at + len(patch) :]] * 6]
    )


def use(tokenizer):
    if tokenizer:
        tokenizer.decode([*tokenizer.prompt(SAMPLE), *range(300)])
        tokenizer.encode_parts(chat_parts(tokenizer, [{"role": "user", "content": SAMPLE}]))


def read_all(entries):
    for entry in entries.values():
        assert len(entry.read(0, entry.nbytes)) == entry.nbytes


def fuzz(attempt):
    refused = 0
    tracemalloc.start()
    try:
        for seed in range(ROUNDS):
            try:
                attempt(random.Random(seed))
            except cw.Error:
                refused += 1
            except Exception as error:
                error.add_note(f"seed {seed}")
                raise
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
    assert 0 < refused < ROUNDS


@pytest.fixture(autouse=True)
def warnings_are_expected(caplog):
    caplog.set_level("ERROR", "cera_wgpu")


def test_gguf_bytes(tmp_path):
    data = Tiny().gguf(tmp_path / "m.gguf").read_bytes()

    def attempt(rng):
        (tmp_path / "m.gguf").write_bytes(with_damaged_bytes(data, rng, data.rindex(b"blk.") + 64))
        values, entries = open_gguf(tmp_path / "m.gguf")
        read_all(entries)
        use(gguf_tokenizer(Settings(values, "test")))

    fuzz(attempt)


@pytest.mark.parametrize("keys", [VOCABULARY_KEYS, SENTENCEPIECE], ids=["bpe", "sentencepiece"])
def test_gguf_vocabulary(keys):
    def attempt(rng):
        damaged = json.dumps(with_damaged_value(keys, rng)).replace("\\ud800", "?")  # GGUF's text is decoded
        if isinstance(values := json.loads(damaged), dict):
            use(gguf_tokenizer(Settings(values, "test")))

    fuzz(attempt)


def test_safetensors(tmp_path):
    path = Tiny().folder(tmp_path) / "model.safetensors"
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")

    def attempt(rng):
        header = json.dumps(with_damaged_value(json.loads(data[8:end]), rng)).encode()
        rewritten = len(header).to_bytes(8, "little") + header + data[end:]
        path.write_bytes(rng.choice([rewritten, with_damaged_bytes(data, rng, end)]))
        read_all(open_safetensors(path))

    fuzz(attempt)


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json"])
def test_tokenizer_files(tmp_path, file):
    declared = {"300": {"content": "<new>", "special": True}}
    whole = json.loads((Tiny().folder(tmp_path) / file).read_text("utf-8"))
    whole |= {"added_tokens_decoder": declared} if "config" in file else {}

    def attempt(rng):
        (tmp_path / file).write_text(json.dumps(with_damaged_value(whole, rng)))
        configured_ends(locate(tmp_path))
        use(json_tokenizer(locate(tmp_path)))

    fuzz(attempt)
