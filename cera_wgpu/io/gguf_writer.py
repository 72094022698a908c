"""Writing GGUF files."""

import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from gguf import MODEL_ARCH_NAMES, GGUFValueType, GGUFWriter

from cera_wgpu.errors import FormatError, LimitError
from cera_wgpu.formats import host
from cera_wgpu.formats.layout import Bytes
from cera_wgpu.io.entry import Entry
from cera_wgpu.io.gguf import Tensors
from cera_wgpu.io.gguf_header import MOST_AXES, InvalidText
from cera_wgpu.ops.readback import blocks_of
from cera_wgpu.tensor import Operand, Tensor

BLOCKS_AT_ONCE = 1 << 14  # times 16 for the formats whose block is one value
_SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")  # would call the one file a part of several
# llama.cpp refuses a float of any type but f32 under these.
_F32_PREFIXES = ("tokenizer.", "general.sampling.", "adapter.", *(f"{n}." for n in MODEL_ARCH_NAMES.values()))


def save_gguf(
    path: str | os.PathLike[str],
    tensors: Mapping[str, "Operand | Entry"],
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Writes Tensors of any format, or arrays, to a GGUF file. The host holds one of them at a time.

    The file appears whole or not at all, so a failure leaves an older one as it was.
    """
    if not isinstance(tensors, Mapping) or not isinstance(metadata, Mapping | None):
        raise FormatError("save_gguf takes a mapping of names to tensors, and one of keys to metadata")
    writer = _Writer(None, "")
    writer.kv_data[0].clear()  # the architecture is for the metadata to name
    for key, value in (metadata or {}).items():
        if key not in _SPLIT_KEYS:
            _add_metadata(writer, _name("a metadata key", key), value)
    source = tensors.entries if isinstance(tensors, Tensors) else tensors  # which need no device
    entries = {_name("a tensor's name", name): _entry(name, value) for name, value in source.items()}
    for name, entry in entries.items():
        # Any dtype but uint8 makes the writer take the shape as it is.
        writer.add_tensor_info(name, entry.shape, np.dtype("f4"), entry.nbytes, entry.format.ggml_id)  # type: ignore[arg-type]
    with _replacing(path) as temporary, closing(writer):
        writer.write_header_to_file(temporary)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        assert writer.fout
        (file,) = writer.fout
        writer.write_padding(file, file.tell())
        for name in list(entries):
            entry = entries.pop(name)
            step = BLOCKS_AT_ONCE * entry.format.block_bytes * (1 if entry.format.quantized else 16)
            for start in range(0, entry.nbytes, step):
                file.write(entry.read(start, min(start + step, entry.nbytes)).data)
            writer.write_padding(file, entry.nbytes)
        file.flush()
        os.fsync(file.fileno())


class _Writer(GGUFWriter):
    """Also takes what gguf's writer refuses or would cut to 32 bits: empty lists, and those within lists."""

    def check(self, value: Any, kind: GGUFValueType) -> None:
        """Raises now what writing the value would raise later."""
        self._pack_val(value, kind, True)

    def _pack_val(self, val: Any, vtype: GGUFValueType, add_vtype: bool, sub_type: Any = None) -> bytes:
        if vtype == GGUFValueType.ARRAY:
            sub_type, val = _element_type(val), val.tolist() if isinstance(val, np.ndarray) else val
            if not val:
                return self._pack("I", vtype) * add_vtype + self._pack("I", sub_type) + self._pack("Q", 0)
        return super()._pack_val(
            val.data if isinstance(val, InvalidText) else val, vtype, add_vtype, sub_type
        )


def _name(what: str, name: object) -> str:
    if not isinstance(name, str) or not name or name.encode(errors="replace").decode() != name:
        raise FormatError(f"{what} must be a str of valid Unicode that is not empty, got {name!r:.80}")
    return name


def _add_metadata(writer: _Writer, key: str, value: Any) -> None:
    try:
        writer.check(value, kind := _type(value))  # so that an error can name its key
        if not key.startswith(_F32_PREFIXES):
            kind = _type(value := _widened(value))
    except (ValueError, OverflowError) as error:
        raise FormatError(f"metadata {key!r:.80} cannot be stored: {error}") from None
    if key == "general.alignment":
        if kind != GGUFValueType.UINT32 or not value or value & (value - 1):
            raise FormatError(f"general.alignment must be a power of two, got {value!r:.80}")
        writer.data_alignment = int(value)
    writer.add_key_value(key, value, kind)


def _widened(value: Any) -> Any:
    """Returns Python floats as f64 if f32 would lose one of their digits: 1700000030.5, but not 0.1."""
    numbers = value if isinstance(value, list | tuple) else [value]
    kinds = set(map(type, numbers))
    if float not in kinds or not kinds <= {int, float}:
        return list(map(_widened, value)) if kinds & {list, tuple} else value
    wide = np.array(numbers, np.float64)
    if any(type(number) is int and float(number) != number for number in numbers):
        raise ValueError("an integer among floats does not fit f64")
    inexact = wide[np.isfinite(wide) & (wide.astype(np.float32) != wide)]
    if np.array_equal(inexact.astype(np.float32).astype(str).astype(np.float64), inexact):
        return value
    return wide if numbers is value else wide[0]


def _type(value: Any) -> GGUFValueType:
    """Python's numbers get the types that llama.cpp asks for. NumPy's keep their own."""
    if isinstance(value, str):
        return GGUFValueType.STRING
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return GGUFValueType.ARRAY
    if isinstance(value, np.generic):
        return _numpy_type(value.dtype)
    if isinstance(value, bool | float):
        return GGUFValueType.BOOL if isinstance(value, bool) else GGUFValueType.FLOAT32
    if isinstance(value, int):
        return _integer_type(value, value, "u4", "i4", "u8", "i8")
    raise ValueError(f"GGUF has numbers, booleans, strings and lists of them, but no {type(value).__name__}")


def _element_type(values: Any) -> GGUFValueType:
    if isinstance(values, np.ndarray) and values.ndim == 1:
        return _numpy_type(values.dtype)
    kinds = set(map(type, values))
    if kinds <= {int}:
        return _integer_type(min(values, default=0), max(values, default=0), "i4", "i8", "u8")
    types = {GGUFValueType.FLOAT32} if kinds == {int, float} else set(map(_type, values))
    if len(types) > 1:
        raise ValueError("the items of a list must be of one type")
    return types.pop()


def _integer_type(low: int, high: int, *dtypes: str) -> GGUFValueType:
    for dtype in dtypes:
        if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
            return _numpy_type(np.dtype(dtype))
    raise ValueError("an integer does not fit 64 bits")


def _numpy_type(dtype: np.dtype[Any]) -> GGUFValueType:
    name = "STRING" if dtype.kind == "U" else "FLOAT32" if dtype == np.float16 else dtype.name.upper()
    if name not in GGUFValueType.__members__:
        raise ValueError(f"GGUF has no {dtype}")
    return GGUFValueType[name]


def _entry(name: str, value: "Operand | Entry") -> Entry:
    """Returns an Entry that reads the value back, or converts it, only when it is written."""
    if isinstance(value, Entry):
        return value
    if isinstance(value, Tensor):
        value.check_block_axis(f"saving {name!r:.80}")
        format, shape = value.layout.format, value.shape
    else:
        try:
            values = host.numbers(value)
        except ValueError as error:
            raise FormatError(f"tensor {name!r:.80}: {error}") from None
        format, shape = host.natural_format(values), values.shape
    if len(shape) > MOST_AXES:
        raise LimitError(f"tensor {name!r:.80} has {len(shape)} axes, and a GGUF file takes {MOST_AXES}")

    @cache
    def data() -> Bytes:
        if isinstance(value, Tensor):
            return blocks_of(value)
        return host.converted(host.numbers(value), format).reshape(-1).view(np.uint8)

    return Entry(format, shape, lambda start, stop: data()[start:stop])


def target_path(path: str | os.PathLike[str]) -> Path:
    """Returns the file that saving to `path` replaces."""
    try:
        return Path(os.path.realpath(os.path.expanduser(os.fsdecode(path))))
    except (TypeError, ValueError):
        raise FormatError(f"expected the path of a file, got {path!r:.80}") from None


@contextmanager
def _replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a temporary name beside the file, and renames it unless the block raises."""
    target = target_path(path)
    temporary = target.parent / f".{secrets.token_hex(8)}.partial"
    try:
        if target.exists() and not target.is_file():
            raise FormatError(f"cannot write {path}: it is a folder, pipe or device")
        temporary.touch(exist_ok=False)
        try:
            if target.exists():
                shutil.copymode(target, temporary)
            yield temporary
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise FormatError(f"cannot write {path}: {error.strerror or error}") from error
