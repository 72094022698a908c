"""Reading sound GGUF files. They are made by the gguf package's writer."""

import gc
import os
import subprocess
import sys
import tracemalloc
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
from support import DATA, DTYPES, LAYER, assert_product, normal

import cera_wgpu as cw
from cera_wgpu.errors import MissingTensorError
from cera_wgpu.formats.table import lookup
from cera_wgpu.io.gguf import open_gguf

Kind = gguf.GGUFValueType


def write(path, tensors, describe=lambda writer: None, **options):
    writer = gguf.GGUFWriter(path, "test", **options)
    describe(writer)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def assert_holds(file, tensors):
    assert list(file) == list(tensors)
    for name, values in tensors.items():
        np.testing.assert_array_equal(file[name].numpy(), values, strict=True)


@pytest.fixture
def tensors():
    return {f"blk.{i}.weight": normal(i + 1, 7) for i in range(5)}


def test_a_real_layer_is_as_the_gguf_package_reads_it():
    file, theirs = cw.load_gguf(LAYER), gguf.GGUFReader(LAYER).tensors
    assert list(file) == [tensor.name for tensor in theirs]
    for tensor in theirs:
        ours, values = file[tensor.name], gguf.dequantize(tensor.data, tensor.tensor_type)
        assert (ours.dtype, ours.shape) == (tensor.tensor_type.name.lower(), values.shape)
        assert ours.to_blocks() == tensor.data.tobytes()
    x, w = file["input"], file["weight.q6_k"]
    assert_product(cw.linear(x, w), x.numpy(), w.numpy())


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_format(tmp_path, dtype):
    with np.load(DATA / "ggml_blocks.npz") as ggml:
        blocks = ggml[f"{dtype}.blocks"].view(np.uint8).reshape(-1)

    def describe(writer):  # an int8 array keeps the writer, which lacks Q2_0, from working out the shape
        writer.add_tensor("w", blocks.view(np.int8), (1, 5, 768), lookup(dtype).ggml_id)

    w = cw.load_gguf(write(tmp_path / "a.gguf", {}, describe))["w"]
    assert (w.dtype, w.shape, w.to_blocks()) == (dtype, (1, 5, 768), blocks.tobytes())


def test_metadata_is_plain_python(tmp_path):
    typed = {
        "u8": (255, Kind.UINT8),
        "i8": (-128, Kind.INT8),
        "u16": (65535, Kind.UINT16),
        "i16": (-32768, Kind.INT16),
        "u32": (2**32 - 1, Kind.UINT32),
        "i32": (-(2**31), Kind.INT32),
        "u64": (2**64 - 1, Kind.UINT64),
        "i64": (-(2**63), Kind.INT64),
        "f32": (0.5, Kind.FLOAT32),
        "f64": (0.1, Kind.FLOAT64),
        "bool": (True, Kind.BOOL),
        "text": ("naïve 模型\0{{ 1 }}", Kind.STRING),
    }
    expected = {"general.architecture": "test", "nested": [[1, 2], [["a", ""]]], "invalid": "a\ufffd"}
    for key, (value, _) in typed.items():
        expected |= {key: value, f"{key}s": [value] * 3}

    def describe(writer):
        writer.add_array("nested", expected["nested"])
        writer.add_key_value("invalid", b"a\xff", Kind.STRING)
        for key, (value, kind) in typed.items():
            writer.add_key_value(key, value, kind)
            writer.add_key_value(f"{key}s", [value] * 3, Kind.ARRAY, kind)

    file = cw.load_gguf(write(tmp_path / "a.gguf", {}, describe))
    assert repr(file.metadata) == repr(expected)
    assert len(file) == 0


def test_a_large_vocabulary(tmp_path):
    tokens = [f"Ġ{i}" for i in range(150_000)]
    path = write(tmp_path / "a.gguf", {}, lambda writer: writer.add_token_list(tokens))
    assert cw.load_gguf(path).metadata["tokenizer.ggml.tokens"] == tokens


def test_version_2(tmp_path, tensors):
    path = write(tmp_path / "a.gguf", tensors)
    path.write_bytes(b"GGUF\2" + path.read_bytes()[5:])
    assert_holds(cw.load_gguf(path), tensors)


@pytest.mark.parametrize("alignment", [1, 8, 64, 4096])
def test_custom_alignment(tmp_path, tensors, alignment):
    path = write(tmp_path / "a.gguf", tensors, lambda writer: writer.add_custom_alignment(alignment))
    assert_holds(cw.load_gguf(path), tensors)


def test_a_relative_path_beyond_ascii_survives_a_change_of_folder(tmp_path, monkeypatch):
    tensors = {"вес {{ x }}": normal(3)}
    write(tmp_path / "模型 é.gguf", tensors)
    monkeypatch.chdir(tmp_path)
    file = cw.load_gguf("模型 é.gguf")
    monkeypatch.chdir(tmp_path.parent)
    assert_holds(file, tensors)


def test_scalars_and_empty_tensors(tmp_path):
    tensors = {"scalar": np.array(2, np.float32), "a": normal(2, 1, 3, 2), "empty": normal(0, 4)}
    assert_holds(cw.load_gguf(write(tmp_path / "a.gguf", tensors)), tensors)


@pytest.mark.parametrize("stored", [np.int8, np.int16, np.int32, np.int64, np.float64])
def test_other_plain_types_become_what_array_makes_of_them(tmp_path, stored):
    values = np.random.default_rng(0).integers(-128, 128, (600, 1001)).astype(stored)  # more than one piece
    file = cw.load_gguf(write(tmp_path / "a.gguf", {"a": values}))
    assert_holds(file, {"a": values.astype(np.float32 if stored is np.float64 else np.int32)})


def test_a_value_that_its_dtype_cannot_hold_is_refused(tmp_path):
    file = cw.load_gguf(write(tmp_path / "a.gguf", {"i": np.array([2**40]), "f": np.array([1e300])}))
    for name in file:
        with pytest.raises(cw.FormatError, match=rf"a\.gguf: tensor '{name}'.*not fit {name}32"):
            file[name]


@pytest.mark.parametrize("bare_first", [False, True])
def test_a_split_file_opens_from_any_part(tmp_path, tensors, bare_first):
    write(tmp_path / "a.gguf", tensors, split_max_tensors=2, small_first_shard=bare_first)
    parts = list(tmp_path.iterdir())
    assert len(parts) == 3 + bare_first
    for part in parts:
        file = cw.load_gguf(part)
        assert file.metadata["general.architecture"] == "test"
        assert_holds(file, tensors)


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege")
def test_parts_can_be_links_as_in_hugging_faces_cache(tmp_path, tensors):
    write(tmp_path / "a.gguf", tensors, split_max_tensors=3)
    for i, part in enumerate(list(tmp_path.iterdir())):
        part.symlink_to(part.rename(tmp_path / f"blob{i}"))
    assert_holds(cw.load_gguf(tmp_path / "a-00001-of-00002.gguf"), tensors)


def test_a_merged_file_is_whole(tmp_path, tensors):
    def describe(writer):
        writer.add_uint16("split.no", 0)
        writer.add_uint16("split.count", 0)

    assert_holds(cw.load_gguf(write(tmp_path / "a.gguf", tensors, describe)), tensors)


def test_it_is_a_read_only_mapping():
    file = cw.load_gguf(LAYER)
    assert isinstance(file, Mapping)
    assert file.get("weight") is None
    with pytest.raises(TypeError):
        file["input"] = None
    with pytest.raises(MissingTensorError, match=r"layer\.gguf has no tensor 'weight\.Q4_0'.*'weight\.q4_0'"):
        file["weight.Q4_0"]
    with pytest.raises(KeyError, match="no tensor 0"):
        file[0]


def test_looking_opens_no_device():
    code = """if True:
        import sys, cera_wgpu as cw
        file = cw.load_gguf(sys.argv[1])
        assert "input" in file and "x" not in file.keys() and len(file) == len(list(file)) == 5
        assert file == file and file != {} and "5 tensors" in repr(file) and file.metadata
        print("looked", flush=True)
        file["input"]
    """
    env = os.environ | {"CERA_WGPU_ADAPTER": "no such adapter"}
    result = subprocess.run([sys.executable, "-c", code, LAYER], env=env, capture_output=True, text=True)
    assert result.stdout == "looked\n"
    assert "DeviceError" in result.stderr


def test_a_tensor_is_uploaded_once_while_it_lives(device):
    gc.collect()
    before, file = device.memory_used, cw.load_gguf(LAYER)
    w = file["weight.q4_0"]
    held = device.memory_used
    assert held >= before + w.nbytes
    assert file["weight.q4_0"] is w
    assert device.memory_used == held
    del w
    assert device.memory_used == before


def test_tensors_go_to_the_given_device_in_shards(open_device):
    small = open_device(max_storage_buffer_binding_size=32768)
    file, whole = cw.load_gguf(LAYER, device=small), cw.load_gguf(LAYER)
    for name, tensor in file.items():
        assert tensor.device is small
        assert tensor.to_blocks() == whole[name].to_blocks()
    with pytest.raises(cw.DeviceError, match="'cuda'"):
        cw.load_gguf(LAYER, device="cuda")


def test_threads_can_share_a_file(tmp_path):
    tensors = {str(i): normal(64, 256, seed=i) for i in range(32)}
    file = cw.load_gguf(write(tmp_path / "a.gguf", tensors))
    with ThreadPoolExecutor(8) as pool:
        assert_holds(dict(zip(file, pool.map(file.get, file))), tensors)


def test_the_host_never_holds_a_whole_tensor(tmp_path):
    values = np.ones((4096, 2048), np.float32)
    file = cw.load_gguf(write(tmp_path / "big.gguf", {"w": values}))
    tracemalloc.start()
    try:
        assert file["w"].nbytes == values.nbytes
        assert tracemalloc.get_traced_memory()[1] < values.nbytes / 4
    finally:
        tracemalloc.stop()
    if sys.platform == "linux":
        with open("/proc/self/maps") as maps:
            assert "big.gguf" not in maps.read()


def test_an_entry_reads_any_range(tmp_path):
    values = normal(6, 8)
    metadata, entries = open_gguf(write(tmp_path / "a.gguf", {"w": values}))
    assert metadata == {"general.architecture": "test"}
    assert (entries["w"].format.name, entries["w"].shape) == ("f32", (6, 8))
    assert entries["w"].read(64, 128).tobytes() == values[2:4].tobytes()
