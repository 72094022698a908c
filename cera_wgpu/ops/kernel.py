"""Users' own kernels."""

import re
import struct
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from math import prod
from types import SimpleNamespace
from typing import Any

import jinja2
import numpy as np

from cera_wgpu.errors import FormatError, LimitError, ShapeError
from cera_wgpu.formats import host
from cera_wgpu.formats.storage import Layout, lay_out
from cera_wgpu.formats.table import BOOL, F32, Format, lookup
from cera_wgpu.ops import checks, kernel_types
from cera_wgpu.ops.launch import device_of
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import as_f32, contiguous, in_fewest_shards, map_into
from cera_wgpu.planning.views import View
from cera_wgpu.runtime.capabilities import DeviceProfile
from cera_wgpu.runtime.compilers import own_source, spirv
from cera_wgpu.runtime.program import Launch, Program
from cera_wgpu.runtime.source import Source, templates
from cera_wgpu.tensor import Operand, Tensor, array

Shape = int | tuple[int, ...]
Scalar = tuple[str, str, int]  # a parameter's name, WGSL type and bits
_SIZES = ("size", "rows", "columns", "row_stride", "k_stride")  # the last two are for lib/readers.wgsl
_reader_formats: ContextVar[list[Format]] = ContextVar("reader_formats")


def _reader_format(dtype: object) -> Format:
    _reader_formats.get().append(format := lookup(dtype))
    return format


_HELPERS = SimpleNamespace(
    lookup=_reader_format, with_own_k=lambda wgsl, name: re.sub(r"\bp\.k\b", f"p.{name}_columns", wgsl)
)


@dataclass(frozen=True)
class _Shader:
    linked: Source
    trusted: bool
    variant: str = "own"
    tile: tuple[int, ...] = ()

    def source(self) -> Source:
        return self.linked


class Kernel:
    """A compute shader to run on Tensors: a Jinja template of WGSL, or the bytes of a SPIR-V module.

    The template sees the `constants`, and its inputs' `dtypes`. `checked` keeps every index in bounds,
    whatever the device's route. It defaults to True for WGSL and to False for SPIR-V.
    """

    def __init__(
        self,
        source: str | bytes,
        *,
        constants: Mapping[str, object] | None = None,
        checked: bool | None = None,
    ) -> None:
        self._code: jinja2.Template | bytes
        if isinstance(source, str):
            try:
                self._code = templates().from_string(source, {"cera": _HELPERS})
            except jinja2.TemplateSyntaxError as error:
                line = source.split("\n")[error.lineno - 1].strip()
                raise FormatError(f"line {error.lineno} of the template, {line!r}: {error.message}") from None
        elif isinstance(source, bytes | bytearray | memoryview):
            if constants:
                raise FormatError("constants are for templates, and SPIR-V is already compiled")
            self._code = bytes(source)
            spirv.Module(self._code)
        else:
            raise FormatError(f"a Kernel takes WGSL as str or SPIR-V as bytes, got a {type(source).__name__}")
        self._constants = _named("constants", constants)
        self._checked = isinstance(source, str) if checked is None else bool(checked)

    def __call__(
        self,
        *inputs: Operand,
        shape: Shape | list[Shape],
        grid: Shape,
        dtype: str | list[str] = "f32",
        parameters: Mapping[str, Any] | None = None,
        zeroed: bool = False,
    ) -> Any:
        """Launches `grid` workgroups. Gives a Tensor of `shape`, or a tuple of them for a list of shapes.

        The inputs go to the read-only buffers in order, and the outputs to the writable ones.
        """
        outputs, groups = _outputs(shape, dtype), _grid(grid)
        scalars = tuple(_scalar(*item) for item in _named("parameters", parameters).items())
        device = device_of(inputs)
        tensors = [x if isinstance(x, Tensor) else array(x, device=device) for x in inputs]
        tensors = [x.astype("i32") if x.layout.format is BOOL else x for x in tensors]
        layouts = [tensor.layout for tensor in tensors]
        key = (self, outputs, groups, scalars, bool(zeroed), *layouts)
        executor = device.executor
        prepared = executor.programs.get(key) or executor.prepare(
            key, lambda profile: self._plan(profile, layouts, outputs, groups, scalars, zeroed)
        )
        slots = executor.run(prepared, [shard for tensor in tensors for shard in tensor.shards])
        results = tuple(Tensor(device, layout, (slots[slot],)) for layout, (slot,) in prepared.outputs)
        return results if isinstance(shape, list) else results[0]

    def _plan(
        self,
        device: DeviceProfile,
        layouts: Sequence[Layout],
        outputs: Sequence[tuple[Format, tuple[int, ...]]],
        grid: tuple[int, int, int],
        scalars: Sequence[Scalar],
        zeroed: bool,
    ) -> Program:
        source, readers = self._source(tuple(layout.format.name for layout in layouts), scalars)
        read = [name for name, writable in source.bindings if not writable]
        written = [name for name, writable in source.bindings if writable]
        if (len(read), len(written)) != (len(layouts), len(outputs)):
            raise ShapeError(
                f"the kernel reads {read} and writes {written}, and got {len(layouts)} inputs and "
                f"{len(outputs)} output shapes. Tensors are immutable, so an input's buffer must be read-only"
            )
        if len(source.bindings) > device.storage_buffers:
            raise LimitError(
                f"the kernel has {len(source.bindings)} buffers; the device allows {device.storage_buffers}"
            )
        plan = Builder(device, layouts, None)
        types = kernel_types.declared(source)
        for name, (format, _) in zip(written, outputs):
            kernel_types.check_output(name, types[name], format)
        views = {
            name: _input(plan, name, view, readers.get(name) or types[name])
            for name, view in zip(read, plan.inputs)
            if view
        }
        views |= {name: _output(plan, name, *output, zeroed) for name, output in zip(written, outputs)}
        values = {
            f"{name}_{size}": n for name, view in views.items() for size, n in zip(_SIZES, _sizes(view))
        }
        values |= {name: bits for name, _, bits in scalars}
        if prod(grid):
            slots = {name: view.slot for name, view in views.items()}
            plan.launches.append(Launch(_Shader(source, not self._checked), grid, values, slots))
        return plan.finish([views[name] for name in written])

    def _source(self, dtypes: tuple[str, ...], scalars: Sequence[Scalar]) -> tuple[Source, dict[str, Format]]:
        """The shader, and the format that each of its readers was made for."""
        types = {name: type for name, type, _ in scalars}
        if isinstance(self._code, bytes):
            return own_source.from_spirv(self._code, tuple(types)), {}
        formats: list[Format] = []
        token = _reader_formats.set(formats)
        try:
            wgsl = self._code.render({"dtypes": dtypes} | self._constants)
        except Exception as error:  # a template can run any of its author's code
            raise FormatError(
                f"cannot render the template for inputs of dtypes {dtypes}: {error!r}"
            ) from error
        finally:
            _reader_formats.reset(token)
        code = own_source.uncommented(wgsl)
        if "fn start_readers(" in code and code.count("start_readers") == 1:
            raise FormatError("a kernel with readers must call start_readers(thread) first, in every thread")
        names = re.findall(r"\bfn (\w+)_run\(row: u32, run: u32\) -> array<vec4<f32>, 8>", wgsl)
        return own_source.from_wgsl(wgsl, types, _SIZES), dict(zip(names, formats))


def _named(what: str, values: Mapping[str, Any] | None) -> dict[str, Any]:
    values = {} if values is None else values
    if not isinstance(values, Mapping) or not all(isinstance(n, str) and n.isidentifier() for n in values):
        raise FormatError(f"{what} must map identifiers to values, got {values!r}")
    return dict(values)


def _outputs(
    shape: Shape | list[Shape], dtype: str | list[str]
) -> tuple[tuple[Format, tuple[int, ...]], ...]:
    shapes = [host.sizes(one) for one in (shape if isinstance(shape, list) else [shape])]
    formats = [lookup(one) for one in (dtype if isinstance(dtype, list) else [dtype] * len(shapes))]
    if not shapes or len(formats) != len(shapes):
        raise ShapeError(f"each of one or more outputs needs a shape and a dtype, got {shape} and {dtype!r}")
    if any(size < 0 for sizes in shapes for size in sizes):
        raise ShapeError(f"a shape has no negative sizes, got {shape}")
    if any(format.quantized or format is BOOL for format in formats):
        raise FormatError(f"an output is f32, f16, bf16 or i32, got {dtype!r}")
    return tuple(zip(formats, shapes))


def _grid(grid: Shape) -> tuple[int, int, int]:
    sizes = host.sizes(grid)
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0:
        raise ShapeError(f"a grid is one to three counts of workgroups, got {grid}")
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z


def _scalar(name: str, value: object) -> Scalar:
    """Bits go into a plan's key, because 1 equals 1.0 and NaN equals nothing."""
    if isinstance(value, float | np.floating):
        type, code = "f32", "<f"
    elif isinstance(value, int | np.integer):
        type, code = ("i32", "<i") if isinstance(value, np.int32) else ("u32", "<I")
    else:
        raise FormatError(f"parameter {name} must be an int or a float, got {value!r}")
    try:
        return name, type, int.from_bytes(struct.pack(code, value), "little")
    except (struct.error, OverflowError):
        raise FormatError(
            f"parameter {name} = {value} does not fit {type}; an int is a u32, and a numpy.int32 an i32"
        ) from None


def _input(plan: Builder, name: str, view: View, declared: Format | str | None) -> View:
    checks.blocks_along(view, -1, name, "pass it without .T")
    if kernel_types.input_format(name, declared, view.format) is not view.format:
        view = as_f32(plan, view)
    view = contiguous(plan, in_fewest_shards(plan, view))
    _require_one_binding(plan, name, view)
    return view


def _output(plan: Builder, name: str, format: Format, shape: tuple[int, ...], zeroed: bool) -> View:
    view = plan.tensor(format, shape)
    _require_one_binding(plan, name, view)
    if zeroed:
        words = (-(-format.nbytes(shape) // 4),)
        map_into(plan, "zero", View(lay_out(F32, words, plan.device.binding_bytes), view.slots, words, (1,)))
    return view


def _require_one_binding(plan: Builder, name: str, view: View) -> None:
    if view.cut():
        raise LimitError(
            f"{name} ({view.format}, shape {view.shape}) lies in {len(view.slots)} buffers; a Kernel takes "
            f"only Tensors that fit the {plan.device.binding_bytes} bytes of one binding"
        )


def _sizes(view: View) -> tuple[int, ...]:
    columns = view.shape[-1] if view.shape else 1
    return view.size, prod(view.shape[:-1]), columns, 1 if view.format.quantized else columns, 1
