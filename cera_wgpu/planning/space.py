"""The settings that each matmul kernel can take: what the tuner tries, and what a stored choice may hold."""

from collections.abc import Mapping
from typing import Any

from cera_wgpu.kernels.few_row import FewRow
from cera_wgpu.kernels.matmul import Direct, Matmul, Tiny
from cera_wgpu.kernels.operands import Form
from cera_wgpu.kernels.staged import Matrix, Tiled
from cera_wgpu.runtime.capabilities import DeviceProfile


def _powers(first: int, last: int) -> tuple[int, ...]:
    return tuple(1 << i for i in range(first.bit_length() - 1, last.bit_length()))


_TILES = {"tile_m": _powers(16, 256), "tile_n": _powers(16, 256), "buffers": (1, 2)}
SETTINGS: dict[type[Matmul], dict[str, tuple[Any, ...]]] = {
    FewRow: {
        "slices": _powers(1, 256),
        "columns": _powers(1, 4),
        "unroll": _powers(1, 4),
        "ahead": (False, True),
        "rounding": ("inline", "before", "none"),
        "rows": (1, 2, 4, 5, 6, 8, 16),
        "lanes": _powers(1, 64),
    },
    Tiled: {
        **_TILES,
        "tile_k": _powers(8, 128),
        "thread_m": _powers(2, 16),
        "thread_n": _powers(1, 8),
        "int8": (False, True),
    },
    Matrix: {
        **_TILES,
        "tile_k": _powers(32, 256),
        "groups_m": _powers(1, 8),
        "groups_n": _powers(1, 8),
        "groups_k": _powers(1, 8),
        "prefetch": _powers(1, 4),
    },
    Direct: {"pixels": _powers(1, 8)},
    Tiny: {},
}


def settings_of(kernel: Matmul) -> dict[str, Any]:
    return {name: getattr(kernel, name) for name in SETTINGS[type(kernel)]}


def build(kind: type[Matmul], settings: Mapping[str, Any], form: Form, device: DeviceProfile) -> Matmul:
    more: dict[str, Any] = {"units": device.matrix} if kind is Matrix else {}
    return kind(form=form, split=False, **settings, **more)
