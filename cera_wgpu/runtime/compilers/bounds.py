"""Bounds checks for a user's kernel on Dawn, made by clamping each index in its source.

Dawn's own checks are set for a whole device, and ours has them off, because they slow the built-in kernels.
"""

import re
from collections.abc import Callable
from itertools import count

from cera_wgpu.runtime.compilers import spirv
from cera_wgpu.runtime.compilers.own_source import uncommented
from cera_wgpu.runtime.compilers.spirv import Op

_LITERAL = re.compile(r"\s*\d+[iu]?\s*")


def clamped(wgsl: str, error_of: Callable[[str], str]) -> str:
    """Returns valid WGSL with every index clamped. `error_of` gives Tint's objection to a shader.

    Tint tells the length of whatever is indexed, in its error for a constant index that is too large. That
    saves us from inferring types. Only a buffer's length is unknown to it.
    """
    code, edits = uncommented(wgsl), []
    opening = _openings(code)
    for end, start in opening.items():
        if code[end] != "]":
            continue
        before, after = code[: start + 1], code[end:]
        if known := re.search(r"out of bounds \[0\.\.(\d+)\]", error_of(f"{before}2147483647{after}")):
            if _LITERAL.fullmatch(code, start + 1, end):  # which Tint has checked
                continue
            last = f"{known[1]}u"
        else:
            head = code[:start].rstrip()
            buffer = head[opening[len(head) - 1] :] if head[-1] == ")" else re.findall(r"\w+", head)[-1]
            is_pointer = error_of(f"{before}arrayLength(&{buffer}){after}")
            last = f"arrayLength({'' if is_pointer else '&'}{buffer}) - 1u"
        edits += [(start + 1, "clamp(u32("), (end, f"), 0u, {last})")]
    for at, text in sorted(edits, reverse=True):
        code = code[:at] + text + code[at:]
    return code


def _openings(code: str) -> dict[int, int]:
    """Maps the place of each closing bracket or parenthesis to that of its opening one."""
    places, stack = {}, []
    for match in re.finditer(r"[][()]", code):
        if match[0] in "[(":
            stack.append(match.start())
        else:
            places[match.start()] = stack.pop()
    return places


def spirv_clamped(code: bytes) -> bytes:
    """Returns valid SPIR-V in which an access chain's index that is out of bounds becomes zero."""
    module = spirv.Module(code)
    ids, words = count(module.words[3]), list(module.words[:5])
    declared: list[int] = []  # new types and constants, which go ahead of the functions
    type_of: dict[int, int] = {}  # of each pointer
    roots: dict[int, tuple[int, ...]] = {}  # each chain's base, and its indices from there

    def emit(into: list[int], op: Op, *types: int, operands: tuple[int, ...] = ()) -> int:
        result: int = next(ids)
        into += [(2 + len(types) + len(operands)) << 16 | op, *types, result, *operands]
        return result

    def type_id(op: Op, *operands: int) -> int:
        found = (id for id, type in module.types.items() if type == (op, operands))
        return next(found, 0) or emit(declared, op, operands=operands)

    uint, boolean = type_id(Op.INT, 32, 0), type_id(Op.BOOL)
    zero, functions = emit(declared, Op.CONSTANT, uint, operands=(0,)), 0

    def checked_chain(base: int, indices: tuple[int, ...]) -> tuple[int, ...]:
        type, path = module.types[type_of[base]][1][1], roots.get(base, (base,))
        for index in indices:
            kind, parts = module.types[type]
            if kind == Op.STRUCT:
                type, path = parts[module.constants[index]], (*path, index)
                continue
            if kind == Op.RUNTIME_ARRAY:
                length = emit(words, Op.ARRAY_LENGTH, uint, operands=(path[0], module.constants[path[1]]))
            else:
                length = (
                    parts[1] if kind == Op.ARRAY else emit(declared, Op.CONSTANT, uint, operands=parts[1:])
                )
            unsigned = emit(words, Op.ADD, uint, operands=(index, zero))
            inside = emit(words, Op.LESS_THAN, boolean, operands=(unsigned, length))
            type, path = parts[0], (*path, emit(words, Op.SELECT, uint, operands=(inside, unsigned, zero)))
        return path

    for _, op, operands in module.instructions():
        if op == Op.FUNCTION:
            functions = functions or len(words)
        elif op in (Op.VARIABLE, Op.PARAMETER, Op.COPY, Op.CHAIN, Op.IN_BOUNDS_CHAIN):
            type_of[operands[1]] = operands[0]
        if op in (Op.CHAIN, Op.IN_BOUNDS_CHAIN):
            path = roots[operands[1]] = checked_chain(operands[2], operands[3:])
            operands = (*operands[:2], *path)
        words += [(1 + len(operands)) << 16 | op, *operands]
    words[functions:functions] = declared
    words[3] = next(ids)
    return spirv.packed(words)
