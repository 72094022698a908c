"""The interface of a user's shader, which was not written to the built-in templates' conventions."""

import re
from collections.abc import Mapping

from cera_wgpu.errors import FormatError
from cera_wgpu.runtime.compilers import spirv
from cera_wgpu.runtime.source import Source, uniform

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_STORAGE = re.compile(
    r"((?:@(?:group|binding)\s*\([^)]*\)\s*)*)\bvar\s*<\s*storage\s*(?:,\s*(\w+)\s*)?>\s*(\w+)\s*:\s*(array\b)?"
)
_ENTRY = re.compile(r"@compute\b.*?\bfn\s+(\w+)", re.DOTALL)
_WORKGROUP = re.compile(r"\bvar\s*<\s*workgroup\s*>\s*\w+\s*:\s*([^;]+);")


def uncommented(wgsl: str) -> str:
    """With blanks for comments, so that every place stays where it was."""
    return _COMMENT.sub(lambda match: " " * len(match[0]), wgsl)


def workgroup_types(wgsl: str) -> list[str]:
    # naga counts a byte for a bool, and drivers four.
    return [re.sub(r"\bbool\b", "u32", type) for type in _WORKGROUP.findall(uncommented(wgsl))]


def from_wgsl(wgsl: str, given: Mapping[str, str], sizes: tuple[str, ...]) -> Source:
    """Numbers the storage variables and declares `p`.

    Its members are those `given`, with their types, and each NAME_size of the `sizes` that is read.
    """
    code = uncommented(wgsl)
    if len(entries := _ENTRY.findall(code)) != 1:
        raise FormatError(f"a kernel's WGSL has one @compute function, and this has {len(entries)}")
    if re.search(r"\bvar\s*<\s*uniform\b", code):
        raise FormatError("a kernel declares no uniform; pass parameters={'name': value}, and read p.name")
    variables = list(_STORAGE.finditer(code))
    for i, match in reversed(list(enumerate(variables))):
        attributes, _, name, array = match.groups()
        if not array:
            raise FormatError(f"declare {name} as array<T>, because it stands for a Tensor")
        if not attributes:
            wgsl = f"{wgsl[: match.start()]}@group(0) @binding({i}) {wgsl[match.start() :]}"
        elif sorted(re.findall(r"(\w+)\s*\(\s*(\d+)", attributes)) != [("binding", str(i)), ("group", "0")]:
            raise FormatError(
                f"{name} must be @group(0) @binding({i}), by the order of declaration, or have no numbers"
            )
    bindings = tuple((match[3], match[2] == "read_write") for match in variables)
    read = set(re.findall(r"(?<![\w.])p\s*\.\s*(\w+)", code))
    types = {member: "u32" for name, _ in bindings for size in sizes if (member := f"{name}_{size}") in read}
    types |= given
    return Source(wgsl + uniform(types, len(bindings)), bindings, tuple(types), entries[0], own=True)


def from_spirv(code: bytes, parameters: tuple[str, ...]) -> Source:
    module = spirv.Module(code)
    variables = module.variables
    storage = [variable for variable in variables if variable.kind != "uniform"]
    numbers = [variable.binding for variable in variables]
    if numbers != list(range(len(variables))) or storage not in (variables, variables[:-1]):
        found = ", ".join(f"{variable.binding} ({variable.kind})" for variable in variables)
        raise FormatError(
            f"the SPIR-V must bind storage buffers from 0 on, and then at most one uniform; it binds {found}"
        )
    wanted = sum(variable.size for variable in variables[len(storage) :]) // 4
    if wanted != len(parameters):
        raise FormatError(f"the SPIR-V's uniform holds {wanted} parameters of 32 bits, got {len(parameters)}")
    bindings = tuple((f"binding {variable.binding}", variable.kind == "read_write") for variable in storage)
    return Source(module.sealed(), bindings, parameters, module.entry, own=True)
