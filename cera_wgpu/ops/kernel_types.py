"""The types that a user's shader declares for its buffers, against the dtypes of its Tensors."""

import re

from cera_wgpu.errors import FormatError
from cera_wgpu.formats.table import BF16, F16, F32, I32, Format
from cera_wgpu.runtime.compilers import own_source, spirv
from cera_wgpu.runtime.source import Source

_SUFFIXES = {"f": "f32", "h": "f16", "i": "i32", "u": "u32"}


def declared(source: Source) -> dict[str, str | None]:
    """Each buffer's scalar type: f32, f16, i32 or u32, or None for a struct that mixes them.

    It is "bits" for u32 in a shader that has a bitcast, which may be how it means to handle floats.
    """
    names = [name for name, _ in source.bindings]
    if isinstance(source.code, bytes):
        module = spirv.Module(source.code)
        pointers = {variable[1]: variable[0] for variable in module.by_op[spirv.Op.VARIABLE]}
        found = [_spirv_scalars(module, pointers[variable.id]) for variable in module.variables]
        casts = bool(module.by_op[spirv.Op.BITCAST])
    else:
        code = own_source.uncommented(source.code)
        types = dict(re.findall(r"\bvar\s*<\s*storage[^>]*>\s*(\w+)\s*:([^;]*);", code))
        found, casts = [_wgsl_scalars(code, types[name]) for name in names], "bitcast" in code
    scalars = [next(iter(kinds)) if len(kinds) == 1 else None for kinds in found]
    return {name: "bits" if casts and scalar == "u32" else scalar for name, scalar in zip(names, scalars)}


def _wgsl_scalars(code: str, type: str, outer: tuple[str, ...] = ()) -> set[str]:
    found = set()
    for word in re.findall(r"\b[^\W\d]\w*\b(?!\s*:)", type):
        if word in _SUFFIXES.values():
            found.add(word)
        elif short := re.fullmatch(r"(?:vec\d|mat\dx\d)([fhiu])", word):
            found.add(_SUFFIXES[short[1]])
        elif word not in outer and (
            own := re.search(rf"\balias\s+{word}\s*=[^;]*|\bstruct\s+{word}\b[^}}]*", code)
        ):
            found |= _wgsl_scalars(code, own[0], (*outer, word))
    return found


def _spirv_scalars(module: spirv.Module, type: int, outer: tuple[int, ...] = ()) -> set[str]:
    op, operands = module.types.get(type, (None, ()))
    if op == spirv.Op.FLOAT and operands:
        return {f"f{operands[0]}"}
    if op == spirv.Op.INT and len(operands) == 2:
        return {f"{'ui'[bool(operands[1])]}{operands[0]}"}
    inner = operands if op == spirv.Op.STRUCT else operands[1:2] if op == spirv.Op.POINTER else operands[:1]
    return {
        found for one in inner if one not in outer for found in _spirv_scalars(module, one, (*outer, type))
    }


def input_format(name: str, scalar: Format | str | None, format: Format) -> Format:
    """The format in which the shader must get an input, given its scalar type or its reader's format."""
    if scalar in ("f32", F32) and format in (F16, BF16, I32):
        return F32
    if isinstance(scalar, Format):
        if scalar is not format:
            raise FormatError(f"the kernel's reader of {name} is for {scalar}, and got {format}")
    elif not _holds(scalar, format):
        advice = "read it with the readers macro" if format.quantized else "convert it with astype"
        raise FormatError(f"the kernel declares {name} with {scalar} elements, and got {format}; {advice}")
    return format


def check_output(name: str, scalar: str | None, format: Format) -> None:
    if not _holds(scalar, format):
        raise FormatError(
            f"the kernel declares {name} with {scalar} elements, and its dtype is {format}; "
            "pass the dtype that it writes"
        )


def _holds(scalar: str | None, format: Format) -> bool:
    if scalar == "u32":
        return format is not F32
    return scalar not in ("f32", "f16", "i32") or scalar == format.name
