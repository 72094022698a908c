"""Files that are damaged, or no GGUF files at all. Each gives a FormatError with the file and the cause."""

import os
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cera_wgpu as cw
from cera_wgpu.io.gguf import open_gguf

U8, U32, F32, STRING, ARRAY = 0, 4, 6, 8, 9
VALUES = np.arange(64, dtype=np.float32)


def text(value):
    return struct.pack("<Q", len(value)) + value.encode()


def key(name, kind, payload):
    return text(name) + struct.pack("<I", kind) + payload


def number(name, value):
    return key(name, U32, struct.pack("<I", value))


def array(kind, count):
    return struct.pack("<IQ", kind, count)


def tensor(name, shape=(8,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, offset)


def file(keys=(), tensors=(), version=3, counts=None):
    header = struct.pack("<4sIQQ", b"GGUF", version, *(counts or (len(tensors), len(keys))))
    header += b"".join([*keys, *tensors])
    return header + bytes(-len(header) % 32) + VALUES.tobytes()


SOUND = file(
    [
        number("general.alignment", 32),
        key("name", STRING, text("sample")),
        key("tokens", ARRAY, array(STRING, 2) + text("a") + text("bc")),
        key("nested", ARRAY, array(ARRAY, 1) + array(F32, 2) + bytes(8)),
    ],
    [tensor("a"), tensor("q", (2, 32), 2, 32), tensor("i", (4,), 25, 96), tensor("z", (4, 8), 0, 128)],
)

BAD = {
    "empty": (b"", "empty"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"),
    "html": (b"\n<!DOCTYPE html><html>404</html>", "HTML"),
    "text": (b"Entry not found", "not a GGUF file.*Entry not found"),
    "version 1": (file(version=1), "version 1 "),
    "version 4": (file(version=4), "version 4 "),
    "big-endian": (file(version=3 << 24), "big-endian"),
    "value type": (file([key("k", 13, b"")]), "'k'.*unknown value type 13"),
    "element type": (file([key("k", ARRAY, array(99, 0))]), "'k'.*unknown value type 99"),
    "nesting": (file([key("k", ARRAY, array(ARRAY, 1) * 5000)]), "'k'.*nested"),
    "same key": (file([number("k", 1)] * 2), "'k' appears twice"),
    "same tensor": (file([], [tensor("a"), tensor("a", offset=32)]), "'a' appears twice"),
    "alignment 0": (file([number("general.alignment", 0)]), "alignment.*got 0"),
    "alignment text": (file([key("general.alignment", STRING, text("x"))]), "alignment.*got 'x'"),
    "misaligned": (file([], [tensor("a", offset=4)]), "'a' has offset 4.*alignment 32"),
    "offset": (file([], [tensor("a", offset=2**64 - 32)]), "'a'.*past the end"),
    "offset of an unknown type": (file([], [tensor("a", kind=999, offset=256)]), "'a'.*past the end"),
    "size": (file([], [tensor("a", (65,))]), "truncated.*'a'.*past the end"),
    "overlap": (file([], [tensor("a", (9,)), tensor("b", offset=32)]), "'b' overlaps tensor 'a'"),
    "part of a block": (file([], [tensor("a", (32, 33), 2)]), "'a'.*multiple of 32"),
    "quantized scalar": (file([], [tensor("a", (), 2)]), "'a'.*multiple of 32"),
    "size that wraps": (file([], [tensor("a", (2**32, 2**32))]), "'a'.*too large"),
    "empty but huge": (file([], [tensor("a", (0, 2**63))]), "'a'.*too large"),
    "axes": (file([], [text("a") + struct.pack("<I", 2**32 - 1)]), "'a' claims 4294967295 axes"),
    "part number": (file([number("split.no", 2), number("split.count", 2)]), "split.no 2.*no part"),
    "part count": (file([key("split.count", STRING, text("x"))]), "split.count 'x'"),
    "renamed part": (file([number("split.count", 2)]), "must end in -00001-of-00002.gguf"),
}

CLAIMS = {
    "tensors": lambda n: file(counts=(n, 0)),
    "keys": lambda n: file(counts=(0, n)),
    "name": lambda n: file([struct.pack("<Q", n)]),
    "string": lambda n: file([key("k", STRING, struct.pack("<Q", n))], counts=(0, 3)),
    "element": lambda n: file([key("k", ARRAY, array(STRING, 1) + struct.pack("<Q", n))]),
    "numbers": lambda n: file([key("k", ARRAY, array(U8, n))], counts=(0, 3)),
    "strings": lambda n: file([key("k", ARRAY, array(STRING, n))], counts=(0, 3)),
    "arrays": lambda n: file([key("k", ARRAY, array(ARRAY, n))]),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "bad.gguf"


@pytest.mark.parametrize("case", BAD)
def test_the_error_names_the_file_and_the_cause(path, case):
    data, cause = BAD[case]
    path.write_bytes(data)
    with pytest.raises(cw.FormatError, match=rf"bad\.gguf: .*{cause}"):
        cw.load_gguf(path)


def test_a_download_cut_at_any_byte(path):
    for size in range(1, len(SOUND)):
        path.write_bytes(SOUND[:size])
        with pytest.raises(cw.FormatError, match=r"bad\.gguf: the file is truncated"):
            cw.load_gguf(path)
    path.write_bytes(SOUND)
    np.testing.assert_array_equal(cw.load_gguf(path)["z"], VALUES[32:].reshape(4, 8))


@pytest.mark.parametrize("count", [4_000_000, 50_000_000, 2**32, 2**63, 2**64 - 1])
@pytest.mark.parametrize("claim", CLAIMS)
def test_an_absurd_count_allocates_little_even_if_the_file_could_hold_it(path, claim, count):
    path.write_bytes(CLAIMS[claim](count))
    os.truncate(path, 64 << 20)
    tracemalloc.start()
    try:
        with pytest.raises(cw.FormatError, match=r"bad\.gguf: .*(corrupt|appears twice)"):
            cw.load_gguf(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_paths_that_are_no_file(path):
    with pytest.raises(cw.FormatError, match=r"bad\.gguf: ") as caught:
        cw.load_gguf(path)
    assert isinstance(caught.value.__cause__, FileNotFoundError)
    with pytest.raises(cw.FormatError, match="folder"):
        cw.load_gguf(path.parent)
    with pytest.raises(cw.FormatError, match="null"):
        cw.load_gguf("a\0b")
    with pytest.raises(cw.FormatError, match="path of a GGUF file, got a NoneType"):
        cw.load_gguf(None)


@pytest.mark.skipif(os.name == "nt", reason="needs a named pipe")
def test_a_pipe_does_not_hang(path):
    os.mkfifo(path)
    with pytest.raises(cw.FormatError, match="pipe"):
        cw.load_gguf(path)


@pytest.mark.parametrize(("kind", "shown"), [(999, "999"), (31, "31"), (15, r"15 \(Q8_K\)")])
def test_an_unknown_type_hides_no_other_tensor(path, kind, shown):
    path.write_bytes(file([], [tensor("odd", kind=kind), tensor("a", offset=32)]))
    tensors = cw.load_gguf(path)
    assert list(tensors) == ["odd", "a"]
    assert "odd" in tensors
    with pytest.raises(cw.FormatError, match=rf"bad\.gguf: tensor 'odd'.*type {shown}"):
        tensors.get("odd")
    np.testing.assert_array_equal(tensors["a"], VALUES[8:16])


def rewrite(path):
    path.write_bytes(SOUND[:-4] + bytes(4))
    os.utime(path, (1e9, 1e9))  # the file system's clock may not have ticked yet


@pytest.mark.parametrize("change", [lambda path: os.truncate(path, 0), rewrite, os.remove])
def test_a_file_that_changes_after_it_was_opened(path, change):
    path.write_bytes(SOUND)
    tensors = cw.load_gguf(path)
    early = tensors["a"]
    change(path)
    with pytest.raises(cw.FormatError, match=r"bad\.gguf: tensor 'z': "):
        tensors["z"]
    np.testing.assert_array_equal(early, VALUES[:8])


def part(index, name, total=2):
    keys = [number("split.no", index), number("split.count", 2), number("split.tensors.count", total)]
    return file(keys, [tensor(name)])


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (part(0, "a"), None, r"part 2 of 2 is missing: m-00002-of-00002\.gguf"),
        (None, part(1, "b"), r"part 1 of 2 is missing: m-00001-of-00002\.gguf"),
        (part(0, "a"), part(1, "b")[:-250], r"m-00002-of-00002\.gguf: the file is truncated"),
        (part(0, "a"), part(0, "b"), r"m-00002-of-00002\.gguf: it holds part 1 of 2"),
        (part(0, "a"), part(1, "a"), r"'a' is also in m-00001"),
        (part(0, "a", 3), part(1, "b", 3), "hold 2 tensors, not 3"),
    ],
    ids=["no second", "no first", "truncated", "copied", "same tensor", "too few"],
)
def test_split_files(tmp_path, first, second, cause):
    for i, data in enumerate([first, second], 1):
        if data:
            (tmp_path / f"m-0000{i}-of-00002.gguf").write_bytes(data)
    with pytest.raises(cw.FormatError, match=cause):
        cw.load_gguf(min(tmp_path.iterdir()))


EDGES = [0, 1, 2, 8, 9, 24, 28, 255, 2**16, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
PATCHES = st.binary(max_size=9) | st.sampled_from(EDGES).map(lambda n: struct.pack("<Q", n))
EDITS = st.tuples(st.integers(0, len(SOUND) - VALUES.nbytes), PATCHES, st.none() | st.integers(0, 9))


@settings(max_examples=500)
@given(st.lists(EDITS, min_size=1, max_size=3))
def test_any_edit_gives_whole_tensors_or_a_format_error(tmp_path_factory, edits):
    data, path = bytearray(SOUND), tmp_path_factory.getbasetemp() / "edited.gguf"
    for at, patch, replaced in edits:
        data[at : at + (len(patch) if replaced is None else replaced)] = patch
    path.write_bytes(data)
    try:
        for entry in open_gguf(path)[1].values():
            assert len(entry.read(0, entry.nbytes)) == entry.nbytes
    except cw.FormatError as error:
        assert "edited.gguf" in str(error)
        assert "after it was opened" not in str(error), "a bad extent got past the header's checks"
