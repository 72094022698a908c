"""Collects the launches of one operation into a program."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cera_wgpu.errors import LimitError
from cera_wgpu.formats.storage import Layout, lay_out
from cera_wgpu.formats.table import Format
from cera_wgpu.kernels.base import BuiltIn, ceil_div
from cera_wgpu.planning.problem import Choice
from cera_wgpu.planning.views import View
from cera_wgpu.runtime.capabilities import DeviceProfile
from cera_wgpu.runtime.program import Launch, Program

Chooser = Callable[[Any, DeviceProfile], Choice[Any] | None]
"""Overrides the default choice of kernel for a matmul's or an attention's problem, where it gives one."""

Bindings = Mapping[str, View | int]
Parameters = Mapping[str, int | float]


class Builder:
    def __init__(
        self,
        device: DeviceProfile,
        layouts: Sequence[Layout | None],
        chooser: Chooser | None,
        rotates: bool = False,
    ) -> None:
        self.device, self.chooser = device, chooser
        self.rotates = rotates  # fast matmuls may be those of rotation.py
        self.launches: list[Launch] = []
        self._sizes: list[int] = []
        self._inputs = 0
        self.inputs = [layout and self._input(layout) for layout in layouts]

    def _input(self, layout: Layout) -> View:
        first = self._inputs
        self._inputs += len(layout.bounds) - 1
        return View(layout, tuple(range(first, self._inputs)), layout.shape, layout.strides, layout.offset)

    def is_input(self, view: View) -> bool:
        return view.slot < self._inputs

    def scratch(self, size: int) -> int:
        """The slot of a new buffer."""
        if size > self.device.binding_bytes:
            raise LimitError(
                f"this needs {size} bytes in one binding; the device has {self.device.binding_bytes}"
            )
        self._sizes.append(size)
        return self._inputs + len(self._sizes) - 1

    def tensor(self, format: Format, shape: tuple[int, ...]) -> View:
        layout = lay_out(format, shape, self.device.binding_bytes)
        return View(layout, tuple(map(self.scratch, layout.shard_bytes())), shape, layout.strides)

    def launch(
        self,
        kernel: BuiltIn,
        groups: int,
        bindings: Bindings,
        parameters: Parameters,
        *,
        work: int = 0,
        memo: tuple[int, int] | None = None,
        route: str | None = None,
    ) -> None:
        if not kernel.fits(self.device):
            raise LimitError(
                f"the {kernel.variant} kernel needs {kernel.threads} threads and {kernel.workgroup_bytes} "
                f"bytes a workgroup; the device allows {self.device.threads} and "
                f"{self.device.workgroup_bytes}"
            )
        slots = {name: bound.slot if isinstance(bound, View) else bound for name, bound in bindings.items()}
        if groups:
            self.launches.append(Launch(kernel, groups, parameters, slots, work, memo, route))

    def launch_each(self, kernel: BuiltIn, count: int, bindings: Bindings, parameters: Parameters) -> None:
        """Launches a kernel that takes a thread for each of `count` things."""
        self.launch(
            kernel, ceil_div(count, kernel.threads), bindings, {**parameters, "count": count}, work=count
        )

    def finish(self, outputs: Sequence[View]) -> Program:
        results = tuple((v.layout.strided(v.shape, v.strides, v.offset), v.slots) for v in outputs)
        return Program(self._inputs, tuple(self._sizes), tuple(self.launches), results)
