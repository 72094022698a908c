"""`pull`, `list` and `rm`."""

import io
import random
import sys

import pytest
from huggingface_hub import file_download
from loopback_hub import serving
from tiny import Tiny

from cera_wgpu.cli import main
from cera_wgpu.llm.loading.sources import locate

SIZES = {
    "m-Q4_K_M.gguf": 40_000,
    "Q8_0/m-Q8_0-00001-of-00002.gguf": 50_000,
    "Q8_0/m-Q8_0-00002-of-00002.gguf": 30_000,
    "m-UD-Q6_K.gguf": 1_500,
}
FILES = {name: random.Random(size).randbytes(size) for name, size in SIZES.items()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(FILES, tmp_path / "cache", monkeypatch) as hub:
        yield hub


@pytest.fixture
def command(hub, capsys, monkeypatch):
    def command(line, typed=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        return main(line.split()), *capsys.readouterr()

    return command


@pytest.fixture
def interrupted(command, monkeypatch):
    """Presses Ctrl-C after 10,000 bytes of m-Q4_K_M.gguf."""
    http_get = file_download.http_get

    def get_some(url, out, **options):
        def write(chunk):
            if out.tell() >= 10_000:
                raise KeyboardInterrupt
            out.write(chunk)

        http_get(url, type("Impatient", (), {"write": staticmethod(write)}), **options)

    def interrupted():
        with monkeypatch.context() as patch:
            patch.setattr("cera_wgpu.cli.downloading.http_get", get_some)
            assert command("pull o/m")[0] == 130

    return interrupted


def listed(command):
    return [" ".join(line.split()) for line in command("list")[1].splitlines()]


@pytest.mark.parametrize(("has_ranges", "sent"), [(True, 30_000), (False, 40_000)])
def test_a_pull_goes_on_where_it_stopped(hub, command, interrupted, has_ranges, sent):
    interrupted()
    assert listed(command) == ["o/m 10.0 kB unfinished download"]
    hub.sent, hub.has_ranges = [], has_ranges
    assert command("pull hf.co/o/m")[0] == command("pull o/m:q4_k_m")[0] == 0
    assert locate("o/m").read_bytes() == FILES["m-Q4_K_M.gguf"]
    assert hub.sent == [("m-Q4_K_M.gguf", sent)]
    assert listed(command) == ["o/m:Q4_K_M 40.0 kB GGUF"]


def test_a_damaged_beginning_is_not_kept(hub, command, interrupted):
    interrupted()
    next(hub.cache.glob("*/blobs/*.incomplete")).write_bytes(bytes(10_000))
    status, _, err = command("pull o/m")
    assert (status, "SHA-256" in err, listed(command)) == (1, True, [])
    assert command("pull o/m")[0] == 0
    assert locate("o/m").read_bytes() == FILES["m-Q4_K_M.gguf"]


def test_a_pull_gets_just_what_loading_reads(hub, command, tmp_path):
    (folder := tmp_path / "model").mkdir()
    Tiny().folder(folder, shards=2)
    needed = {file.name: file.read_bytes() for file in folder.iterdir()}
    hub.files = needed | {"pytorch_model.bin": b"old"}
    assert command("pull o/m")[0] == 0
    assert sorted(name for name, _ in hub.sent) == sorted(needed)
    assert listed(command)[0].endswith("kB safetensors")
    assert "nothing to download" in command(f"pull {folder}")[2]


@pytest.mark.parametrize("links", [True, False])
def test_rm_shows_asks_and_deletes_only_what_is_named(hub, command, links, monkeypatch):
    monkeypatch.setattr(file_download, "are_symlinks_supported", lambda *_: links)
    assert "No model is downloaded" in command("list")[2]
    assert command("rm o/m")[0] == 1
    for source in "o/m", "o/m:Q8_0", "o/m:UD-Q6_K", "o/copy":
        assert command(f"pull {source}")[0] == 0
    copy, small, _, smallest = everything = listed(command)
    assert everything == [
        "o/copy:Q4_K_M 40.0 kB GGUF",
        "o/m:Q4_K_M 40.0 kB GGUF",
        "o/m:Q8_0 80.0 kB GGUF",
        "o/m:UD-Q6_K 1.50 kB GGUF",
    ]
    for answer in "", "\n", "no\n":
        status, out, _ = command("rm o/m:q8_0", answer)
        assert (status, out.count("Q8_0/m-Q8_0-"), "Delete 80.0 kB?" in out) == (1, 2, True)
    assert "did you mean o/m:UD-Q6_K?" in command("rm -y o/m:Q6_K")[2]
    assert listed(command) == everything

    assert command("rm hf.co/o/m:Q8_0", "y\n")[0] == 0
    assert listed(command) == [copy, small, smallest]
    stored = [file for file in hub.cache.rglob("*") if file.is_file() and not file.is_symlink()]
    assert sum(size for file in stored if (size := file.stat().st_size) > 1000) == 81_500
    assert command("rm --yes o/m")[0] == 0
    assert listed(command) == [copy]


def test_content_that_another_name_shares_stays(hub, command):
    hub.files["m-Q4_0.gguf"] = FILES["m-Q4_K_M.gguf"]
    assert command("pull o/m")[0] == command("pull o/m:Q4_0")[0] == command("rm -y o/m:m-Q4_0.gguf")[0] == 0
    assert locate("o/m").read_bytes() == FILES["m-Q4_K_M.gguf"]
    assert len(hub.sent) == 1


def test_rm_deletes_an_unfinished_download(hub, command, interrupted):
    interrupted()
    assert "Deleted 10.0 kB" in command("rm o/m", "yes\n")[1]
    assert not list(hub.cache.glob("models--*"))
