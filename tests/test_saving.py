"""save_gguf and load_safetensors."""

import errno
import os

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file
from support import LAYER, normal

import cera_wgpu as cw
from cera_wgpu.io import gguf_writer

equal = np.testing.assert_array_equal


def test_tensors_come_back_bit_for_bit(tmp_path, monkeypatch):
    monkeypatch.setattr(gguf_writer, "BLOCKS_AT_ONCE", 2)
    a = normal(5, 256)
    tensors = {dtype: cw.quantize(a, dtype) for dtype in ("q4_k", "q2_0", "bf16")}
    tensors |= {"view": cw.array(a).T[1:8], "rows": tensors["q4_k"][::2], "empty": cw.array([])}
    cw.save_gguf(tmp_path / "a.gguf", tensors | {"array": np.float16(a).T, "número": 7})
    tensors |= {"array": cw.array(np.float16(a).T), "número": cw.array(7)}
    loaded = cw.load_gguf(tmp_path / "a.gguf")
    assert (list(loaded), loaded.metadata) == (list(tensors), {})
    for name, t in tensors.items():
        assert (loaded[name].dtype, loaded[name].shape, loaded[name].to_blocks()) == (
            t.dtype,
            t.shape,
            t.to_blocks(),
        )


def test_metadata_has_the_types_that_llama_cpp_asks_for(tmp_path):
    typed = {
        "general.architecture": ("llama", ["STRING"]),
        "general.alignment": (64, ["UINT32"]),
        "negative": (-1, ["INT32"]),
        "large": (2**40, ["UINT64"]),
        "own": (np.uint8(3), ["UINT8"]),
        "eps": (0.5, ["FLOAT32"]),
        "flag": (True, ["BOOL"]),
        "text": ("", ["STRING"]),
        "kinds": ([1, 3], ["ARRAY", "INT32"]),
        "scores": ([0, -1.5], ["ARRAY", "FLOAT32"]),
        "tokens": (["a", "é"], ["ARRAY", "STRING"]),
    }
    metadata = {key: value for key, (value, _) in typed.items()} | {"nested": [[2**40], []], "none": []}
    cw.save_gguf(tmp_path / "a.gguf", {"a": [1.0], "b": [2.0]}, metadata | {"split.count": 2})
    assert cw.load_gguf(tmp_path / "a.gguf").metadata == metadata
    theirs = gguf.GGUFReader(tmp_path / "a.gguf")
    assert {key: [t.name for t in theirs.fields[key].types] for key in typed} == {
        k: v[1] for k, v in typed.items()
    }
    assert [t.data.tolist() for t in theirs.tensors] == [[1], [2]]


def test_a_file_can_be_saved_over_itself(tmp_path):
    (path := tmp_path / "a.gguf").write_bytes(LAYER.read_bytes())
    cw.save_gguf(path, file := cw.load_gguf(path), file.metadata | {"note": "new"})
    old, new = cw.load_gguf(LAYER), cw.load_gguf(path)
    assert new.metadata == old.metadata | {"note": "new"}
    assert all(new[name].to_blocks() == old[name].to_blocks() for name in old)


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt, KeyboardInterrupt), (OSError(errno.ENOSPC, "full"), cw.FormatError)],
)
def test_a_failure_leaves_the_old_file_whole(tmp_path, monkeypatch, failure, raised):
    def fail(_):
        raise failure

    (path := tmp_path / "a.gguf").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        cw.save_gguf(path, {"a": [1.0]})
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"old", [path])


@pytest.mark.parametrize(
    ("name", "tensors", "metadata", "message"),
    [
        ("missing/a.gguf", {}, {}, "cannot write .*a.gguf"),
        (".", {}, {}, "folder"),
        ("a", [[1.0]], {}, "mapping"),
        ("a", {3: [1.0]}, {}, "name .* got 3"),
        ("a", {"w": ["x"]}, {}, "tensor 'w'"),
        ("a", {"w": [1e300]}, {}, "does not fit f32"),
        ("a", {}, {"k": None}, "'k' .* NoneType"),
        ("a", {}, {"k": [1, "a"]}, "'k' .* one type"),
        ("a", {}, {"k": 2**64}, "'k' .* 64 bits"),
        ("a", {}, {"k": 1e300}, "'k'"),
        ("a", {}, {"general.alignment": 24}, "power of two"),
    ],
)
def test_what_cannot_be_saved_is_named(tmp_path, name, tensors, metadata, message):
    with pytest.raises(cw.FormatError, match=message):
        cw.save_gguf(tmp_path / name, tensors, metadata)
    assert not list(tmp_path.iterdir())


def test_load_safetensors(tmp_path):
    arrays = {"a": normal(3, 5), "b": np.float16(normal(7))}
    save_file(arrays, tmp_path / "a.safetensors")
    loaded = cw.load_safetensors(str(tmp_path / "a.safetensors"))
    for name, values in arrays.items():
        equal(loaded[name].numpy(), values, strict=True)
    assert loaded.get("c") is None
    with pytest.raises(cw.FormatError, match="no tensor 'c'"):
        loaded["c"]


def test_other_numbers_in_safetensors_become_what_array_makes_of_them(tmp_path):
    arrays = {str(dtype): np.arange(6).reshape(2, 3).astype(dtype) for dtype in ("?", "i1", "u2", "i8", "f8")}
    save_file(arrays | {"count": np.array(7), "huge": np.array([2**40])}, tmp_path / "a.safetensors")
    loaded = cw.load_safetensors(tmp_path / "a.safetensors")
    for name, values in arrays.items():
        equal(
            loaded[name].numpy(),
            values.astype({"f": "f4", "b": "?"}.get(values.dtype.kind, "i4")),
            strict=True,
        )
    assert loaded["count"].tolist() == 7
    with pytest.raises(cw.FormatError, match="does not fit i32"):
        loaded["huge"]


def test_a_tensor_of_an_unsupported_dtype_raises_only_when_it_is_asked_for(tmp_path):
    save_file({"w": np.zeros(4, np.uint8), "scale": np.float32([2])}, path := tmp_path / "a.safetensors")
    data = path.read_bytes().replace(b'"U8"', b'"F8_E4M3"')
    path.write_bytes((int.from_bytes(data[:8], "little") + 5).to_bytes(8, "little") + data[8:])
    loaded = cw.load_safetensors(path)
    assert (sorted(loaded), "w" in loaded, loaded["scale"].tolist()) == (["scale", "w"], True, [2])
    with pytest.raises(cw.FormatError, match="tensor 'w' has dtype 'F8_E4M3'"):
        loaded["w"]


def test_floats_keep_their_digits(tmp_path):
    kept = {"time": 1700000030.5, "times": [1, 1700000030.5], "nested": [[0.5], [1e-50]], "third": 1 / 3}
    usual = {"eps": 0.1, "llama.attention.scale": 1 / 3}  # llama.cpp takes only f32 for its keys
    cw.save_gguf(tmp_path / "a.gguf", {}, kept | usual)
    expected = kept | {key: float(np.float32(value)) for key, value in usual.items()}
    assert cw.load_gguf(tmp_path / "a.gguf").metadata == expected
