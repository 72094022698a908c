"""Reading a repository's headers without downloading its weights."""

import numpy as np
import pytest
from loopback_hub import serving
from tiny import Tiny

import cera_wgpu as cw
from cera_wgpu.llm.loading import remote
from cera_wgpu.llm.loading.files import model_files

WRITERS = {
    "gguf": lambda folder: Tiny().gguf(folder / "m-F32.gguf"),
    "split gguf": lambda folder: Tiny().gguf(folder / "m-F32.gguf", split_max_tensors=12),
    "safetensors": lambda folder: Tiny().folder(folder, shards=2),
}


@pytest.fixture
def hub(tmp_path, monkeypatch, request):
    (folder := tmp_path / "model").mkdir()
    WRITERS[getattr(request, "param", "gguf")](folder)
    monkeypatch.setattr(remote, "FIRST_BYTES", 512)
    with serving(
        {file.name: file.read_bytes() for file in folder.iterdir()}, tmp_path / "cache", monkeypatch
    ) as hub:
        hub.local = model_files(folder).checkpoint
        yield hub


def assert_same(checkpoint, local):
    assert checkpoint.metadata.values == local.metadata.values
    shapes = [{name: (e.format, e.shape) for name, e in each.tensors.items()} for each in (checkpoint, local)]
    assert shapes[0] == shapes[1]
    norms = (each.tensors["output_norm.weight"].read(4, 64) for each in (checkpoint, local))
    assert np.array_equal(*norms)


@pytest.mark.parametrize("hub", WRITERS, indirect=True)
def test_only_headers_and_what_is_asked_for_are_read(hub):
    assert_same(model_files("o/m", remote=True).checkpoint, hub.local)
    weights = [name for name in hub.files if name.endswith((".gguf", ".safetensors"))]
    assert (
        sum(size for name, size in hub.sent if name in weights)
        < sum(len(hub.files[name]) for name in weights) / 10
    )
    assert not {file.name for file in hub.cache.rglob("*")} & {*weights}


def test_a_downloaded_file_is_read_from_the_cache(hub):
    model_files("o/m")
    hub.sent.clear()
    assert_same(model_files("o/m", remote=True).checkpoint, hub.local)
    assert not hub.sent


def test_a_server_without_ranges(hub, monkeypatch):
    hub.has_ranges = False
    assert_same(checkpoint := model_files("o/m", remote=True).checkpoint, hub.local)
    monkeypatch.setattr(remote, "MOST_SKIPPED", 100)
    with pytest.raises(cw.Error, match="does not send parts"):
        checkpoint.tensors["output_norm.weight"].read(0, 4)


@pytest.mark.parametrize("size", [2000, -100])
def test_a_truncated_file(hub, size):
    hub.files["m-F32.gguf"] = hub.files["m-F32.gguf"][:size]
    with pytest.raises(cw.FormatError, match=r"o/m/m-F32\.gguf: the file is truncated"):
        model_files("o/m", remote=True)
