"""Plans of what reads a window of an image for each output: pooling, and writing out patches."""

from bisect import bisect_right
from dataclasses import dataclass, replace

from cera_wgpu.errors import LimitError
from cera_wgpu.formats.table import F32
from cera_wgpu.kernels.functions import version
from cera_wgpu.kernels.movement import Access
from cera_wgpu.kernels.reductions import Pool, Unfold
from cera_wgpu.planning.builder import Builder, Parameters
from cera_wgpu.planning.reductions import REDUCTIONS
from cera_wgpu.planning.views import View, Views, addressing, collapsed, counter, pieces

Pair = tuple[int, int]
LARGEST_WINDOW = 1024  # pixels. A larger one is pooled along its rows, and then along its columns.
LONGEST_SIDE = 1 << 14  # keeps a thread's loops under Mesa 22's cap of 65535 trips


@dataclass(frozen=True)
class Geometry:
    window: Pair
    stride: Pair
    padding: Pair
    dilation: Pair = (1, 1)

    def reach(self, axis: int) -> int:
        return self.dilation[axis] * (self.window[axis] - 1) + 1

    def outputs(self, axis: int, size: int) -> int:
        return (size + 2 * self.padding[axis] - self.reach(axis)) // self.stride[axis] + 1


def pooled(plan: Builder, name: str, x: View, geometry: Geometry) -> View:
    """The "max" or the "mean" of each window over the last two axes. Padding counts as zeros in a mean."""
    window, stride, padding = geometry.window, geometry.stride, geometry.padding
    if max(window) > LONGEST_SIDE:
        raise LimitError(f"a pooling window has sides of at most {LONGEST_SIDE}, got {window}")
    if min(window) > 1 and window[0] * window[1] > LARGEST_WINDOW:
        x = pooled(plan, name, x, Geometry((1, window[1]), (1, stride[1]), (0, padding[1])))
        return pooled(plan, name, x, Geometry((window[0], 1), (stride[0], 1), (padding[0], 0)))
    out = plan.tensor(
        F32, (*x.shape[:-2], geometry.outputs(0, x.shape[-2]), geometry.outputs(1, x.shape[-1]))
    )
    reduction, planes = REDUCTIONS[name], (0,) * (len(x.shape) - 2)
    kernel = Pool(x=Access(x.format, "repeated"), rank=0, function=version(reduction.combine), window=window)
    views = _corners(x, out, (*x.strides[:-2], 0, 0), (*planes, stride[0], 0), (*planes, 0, stride[1]))
    _launch(plan, kernel, x, views, padding, {"neutral": reduction.neutral["f32"]})
    return out


def patches(x: View, size: Pair, geometry: Geometry, groups: int) -> Views:
    """Describes the patches of images (N, C, H, W) as (N, group, y, x, channel, dy, dx), for `unfold`."""
    x, (stride, dilation) = x.split(1, groups), (geometry.stride, geometry.dilation)
    shape = counter((*x.shape[:2], *size, x.shape[2], *geometry.window), (0,) * 7)
    rows, columns = (0, 0, stride[0], 0, 0, dilation[0], 0), (0, 0, 0, stride[1], 0, 0, dilation[1])
    return _corners(x, shape, (*x.strides[:2], 0, 0, x.strides[2], 0, 0), rows, columns)


def unfold(plan: Builder, x: View, part: Views, padding: Pair) -> View:
    """Writes out a part of x's `patches`."""
    out = plan.tensor(F32, part["out"].shape)
    _launch(plan, Unfold(x=Access(x.format, "repeated"), rank=0), x, part | {"out": out}, padding, {})
    return out


def _corners(
    x: View, out: View, planes: tuple[int, ...], rows: tuple[int, ...], columns: tuple[int, ...]
) -> Views:
    """The views of nn/window.wgsl, from each output axis's step in x's planes, rows and columns."""
    corner = tuple(a + y * x.strides[-2] + z * x.strides[-1] for a, y, z in zip(planes, rows, columns))
    return {
        "out": out,
        "corner": counter(out.shape, corner, x.offset),
        "plane": counter(out.shape, planes, x.offset),
        "row": counter(out.shape, rows),
        "column": counter(out.shape, columns),
    }


def _launch(plan: Builder, kernel: Unfold, x: View, views: Views, padding: Pair, more: Parameters) -> None:
    parameters = {
        "height": x.shape[-2],
        "width": x.shape[-1],
        "y_step": x.strides[-2],
        "x_step": x.strides[-1],
    }
    parameters |= {"pad_y": padding[0], "pad_x": padding[1]}
    bounds, rank = x.layout.bounds, len(views["out"].shape)
    for piece in pieces(views) if views["out"].size else ():
        plane = piece.pop("plane")
        reached = plane.strided(plane.shape + x.shape[-2:], plane.strides + x.strides[-2:])
        first, last = (min(bisect_right(bounds, end), len(x.slots)) - 1 for end in reached.extent)
        piece = collapsed(piece, rank)
        kernel = replace(kernel, rank=len(piece["out"].shape))
        places = {name: value % 2**32 for name, value in addressing(piece, kernel.rank).items()}
        for i in range(first, last + 1):
            shard = {"first": bounds[i], "held": bounds[i + 1] - bounds[i], "resumes": int(i > first)}
            bindings = {"x": x.slots[i], "out": piece["out"].slot}
            plan.launch_each(kernel, piece["out"].size, bindings, {**parameters, **more, **places, **shard})
