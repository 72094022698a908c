"""Reading a SPIR-V module: its interface, and what it asks of a device.

The numbers are those of the SPIR-V specification. This is no validator.
"""

import struct
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import IntEnum
from math import prod
from typing import NamedTuple

from cera_wgpu.errors import CompileError, FormatError, LimitError

MAGIC = struct.pack("<I", 0x07230203)


class Op(IntEnum):
    NAME = 5
    EXTENSION = 10
    ENTRY_POINT = 15
    EXECUTION_MODE = 16
    CAPABILITY = 17
    BOOL = 20
    INT = 21
    FLOAT = 22
    VECTOR = 23
    MATRIX = 24
    ARRAY = 28
    RUNTIME_ARRAY = 29
    STRUCT = 30
    POINTER = 32
    CONSTANT = 43
    SPEC_CONSTANT = 50
    FUNCTION = 54
    PARAMETER = 55
    FUNCTION_END = 56
    VARIABLE = 59
    CHAIN = 65
    IN_BOUNDS_CHAIN = 66
    ARRAY_LENGTH = 68
    DECORATE = 71
    MEMBER_DECORATE = 72
    COPY = 83
    BITCAST = 124
    ADD = 128
    SELECT = 169
    LESS_THAN = 176
    EXECUTION_MODE_ID = 331


_BUFFER_BLOCK, _NON_WRITABLE, _BINDING, _SET = 3, 24, 33, 34
_UNIFORM_CONSTANT, _UNIFORM, _WORKGROUP, _PUSH_CONSTANT, _STORAGE_BUFFER = 0, 2, 4, 9, 12
_COMPUTE, _LOCAL_SIZE, _LOCAL_SIZE_ID = 5, 17, 38

# The capabilities that come with each of wgpu's features. Matrix and Shader need none.
_CAPABILITIES = {"shader-f16": (9, 4433, 4434), "subgroup": (61, 62, 63, 64, 65, 66)}
_EXTENSIONS = ("SPV_KHR_storage_buffer_storage_class", "SPV_KHR_16bit_storage")  # part of Vulkan 1.1


class Variable(NamedTuple):
    """A buffer."""

    binding: int
    kind: str  # read, read_write or uniform
    block: str  # the name of its type
    id: int
    size: int  # bytes, without padding and without an array of run-time length
    place: int  # the word that holds `binding`


class Module:
    """Raises FormatError unless the bytes have the outline of one compute shader that uses only buffers."""

    def __init__(self, code: bytes) -> None:
        if code[:4] != MAGIC or len(code) % 4 or len(code) < 20:
            raise FormatError(
                f"these {len(code)} bytes are no SPIR-V, whose 32-bit words start with {MAGIC.hex(' ')}"
            )
        self.words = struct.unpack(f"<{len(code) // 4}I", code)
        self.by_op: dict[int, list[tuple[int, ...]]] = defaultdict(list)
        self._decorations: dict[tuple[int, int], int] = {}  # the place of the operand
        op = None
        for at, op, operands in self.instructions():
            self.by_op[op].append(operands)
            if op == Op.DECORATE and len(operands) >= 2:
                self._decorations[operands[0], operands[1]] = at + 3
        if op != Op.FUNCTION_END:
            raise FormatError("the SPIR-V is cut short: it does not end with a whole function")
        try:
            self._read_interface()
        except FormatError:
            raise
        except (LookupError, ValueError, RecursionError):
            raise FormatError("the SPIR-V is malformed: a declaration is incomplete") from None

    def instructions(self) -> Iterator[tuple[int, int, tuple[int, ...]]]:
        at = 5
        while at < len(self.words):
            length, op = divmod(self.words[at], 1 << 16)
            if not 0 < length <= len(self.words) - at:
                raise FormatError(
                    f"the SPIR-V is malformed: the instruction at word {at} has length {length}"
                )
            yield at, op, self.words[at + 1 : at + length]
            at += length

    def _read_interface(self) -> None:
        by_op = self.by_op
        entries = [operands for operands in by_op[Op.ENTRY_POINT] if operands[0] == _COMPUTE]
        if len(entries) != 1:
            raise FormatError(f"the SPIR-V must have one compute entry point, and has {len(entries)}")
        self.entry = _text(entries[0][2:])
        self._capabilities = {capability for (capability,) in by_op[Op.CAPABILITY]}
        self._extensions = [_text(name) for name in by_op[Op.EXTENSION]]
        self.constants = {c[1]: c[2] for c in by_op[Op.CONSTANT] + by_op[Op.SPEC_CONSTANT]}
        self.types = {t[0]: (op, t[1:]) for op in range(Op.BOOL, Op.POINTER + 1) for t in by_op[op]}
        modes = {m[1]: m[2:] for m in by_op[Op.EXECUTION_MODE] + by_op[Op.EXECUTION_MODE_ID]}
        x, y, z = modes.get(_LOCAL_SIZE) or [self.constants[name] for name in modes[_LOCAL_SIZE_ID]]
        self._workgroup_size = x, y, z
        self._workgroup_bytes = 0
        self.variables: list[Variable] = []
        for pointer, name, space, *_ in by_op[Op.VARIABLE]:
            if space in (_UNIFORM_CONSTANT, _PUSH_CONSTANT):
                raise FormatError(
                    "the SPIR-V uses images, samplers or push constants; only buffers are bound"
                )
            _, (_, pointee) = self.types[pointer]
            if space == _WORKGROUP:
                self._workgroup_bytes += self._size(pointee)
            elif space in (_UNIFORM, _STORAGE_BUFFER):
                self.variables.append(self._variable(name, space, pointee))
        self.variables.sort()

    def _size(self, name: int) -> int:
        op, operands = self.types[name]
        match op:
            case Op.BOOL:
                return 4
            case Op.INT | Op.FLOAT:
                return operands[0] // 8
            case Op.VECTOR | Op.MATRIX:
                return self._size(operands[0]) * operands[1]
            case Op.ARRAY:
                return self._size(operands[0]) * self.constants[operands[1]]
            case Op.STRUCT:
                return sum(map(self._size, operands))
        return 0

    def _variable(self, name: int, space: int, block: int) -> Variable:
        op, members = self.types[block]
        if op != Op.STRUCT or self.words[self._decorations[name, _SET]]:
            raise FormatError("each buffer of the SPIR-V must be a single block in descriptor set 0")
        sealed = {d[1] for d in self.by_op[Op.MEMBER_DECORATE] if (d[0], d[2]) == (block, _NON_WRITABLE)}
        if space == _UNIFORM and (block, _BUFFER_BLOCK) not in self._decorations:
            kind = "uniform"
        elif (name, _NON_WRITABLE) in self._decorations or len(sealed) == len(members):
            kind = "read"
        else:
            kind = "read_write"
        label = next((_text(n[1:]) for n in self.by_op[Op.NAME] if n[0] == block), "")
        place = self._decorations[name, _BINDING]
        return Variable(self.words[place], kind, label, name, self._size(block), place)

    def require_limits(self, limits: Mapping[str, int]) -> None:
        needs = {f"workgroup-size-{axis}": size for axis, size in zip("xyz", self._workgroup_size)}
        needs["invocations-per-workgroup"] = prod(self._workgroup_size)
        needs["workgroup-storage-size"] = self._workgroup_bytes
        for name, need in needs.items():
            if need > (limit := limits[f"max-compute-{name}"]):
                raise LimitError(f"the kernel needs {need}, and the device's max-compute-{name} is {limit}")

    def require_features(self, features: Collection[str]) -> None:
        """Refuses what a device with these features has not enabled, which a driver need not notice."""
        enabled = {0, 1}.union(*(_CAPABILITIES.get(feature, ()) for feature in features))
        missing = [f"capability {number}" for number in sorted(self._capabilities - enabled)]
        missing += [name for name in self._extensions if name not in _EXTENSIONS]
        if missing:
            raise CompileError(f"its SPIR-V needs {', '.join(missing)}, which the device has not enabled")

    def rebound(self, bindings: Mapping[str, int]) -> bytes:
        """The module with each buffer at the binding that its type's name maps to."""
        words = list(self.words)
        for variable in self.variables:
            words[variable.place] = bindings[variable.block]
        return packed(words)

    def sealed(self) -> bytes:
        """The module with NonWritable on each read-only variable. naga overlooks it on a block's members."""
        words = list(self.words)
        for variable in sorted(self.variables, key=lambda variable: -variable.place):
            if variable.kind == "read" and (variable.id, _NON_WRITABLE) not in self._decorations:
                after = variable.place + 1
                words[after:after] = 3 << 16 | Op.DECORATE, variable.id, _NON_WRITABLE
        return packed(words)


def packed(words: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(words)}I", *words)


def _text(words: Sequence[int]) -> str:
    return packed(words).partition(b"\0")[0].decode(errors="replace")
