"""The plan of a convolution: a matmul of the filters with the patches of the images."""

from cera_wgpu.errors import LimitError
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import contiguous, copied, whole_rows, zeros
from cera_wgpu.planning.long_sums import multiply_any
from cera_wgpu.planning.matmul import Options, launch
from cera_wgpu.planning.views import View, Views, shape_of, split_at
from cera_wgpu.planning.windows import Geometry, Pair, patches, unfold

IMAGE, GROUP, CHANNEL, ROW, COLUMN = range(5)
PATCH_BYTES = 32 << 20  # of patches that are written out at one time


def convolve(
    plan: Builder,
    out: View,
    images: View,
    filters: View,
    bias: View | None,
    geometry: Geometry,
    groups: int,
    activation: str | None,
    residual: View | None = None,
) -> None:
    """All in NCHW order. The pieces share the output's axes (image, group, channel, row, column)."""
    if not out.size:
        return
    if not images.size:  # every tap is padding, or there is none
        channels = max(images.shape[1] // groups, 1)
        images = zeros(
            plan, (images.shape[0], groups * channels, *(max(size, 1) for size in images.shape[2:]))
        )
        filters = filters if filters.size else zeros(plan, (filters.shape[0], 1, *geometry.window))
    if filters.format.quantized:
        addends = {
            "bias": bias and bias.with_axis(-1).with_axis(-1).broadcast(out.shape),
            "residual": residual,
        }
        views = {name: view.split(1, groups) for name, view in {"out": out, **addends}.items() if view}
        return _convolve_quantized(plan, views, images, filters.split(0, groups), geometry, activation)
    k = filters.size // filters.shape[0]
    rows = whole_rows(plan, contiguous(plan, filters, any_base=True).reshaped(filters.shape[0], k))
    views = {"out": out.split(1, groups), "x": rows.strided(rows.shape[:1], rows.strides[:1])}
    for name, view in (("x", views["x"]), ("bias", bias)):
        if view:
            views[name] = view.split(0, groups).with_axis(-1).with_axis(-1).broadcast(views["out"].shape)
    if residual:
        follow = residual.strides[2] == residual.strides[3] * out.shape[3]  # as a piece's pixels must
        views["residual"] = (residual if follow else copied(plan, residual)).split(1, groups)
    waiting = [(views, contiguous(plan, images, any_base=True).split(1, groups), (0, 0))]
    while waiting:
        piece, image, corner = waiting.pop()
        if cut := _launch_or_cut(plan, piece, image, corner, k, geometry, activation):
            axis, at = cut
            if not at:
                raise LimitError(
                    "the window of one output of this convolution, over its group's channels, "
                    f"exceeds the {plan.device.binding_bytes} bytes of one binding"
                )
            first, second = split_at(piece, axis, at)
            parts = (
                [half["w"] for half in split_at({"w": image}, axis, at)] if axis < CHANNEL else [image, image]
            )
            later = corner[0] + at * (axis == ROW), corner[1] + at * (axis == COLUMN)
            waiting += [(second, parts[1], later), (first, parts[0], corner)]


def _convolve_quantized(
    plan: Builder, views: Views, images: View, filters: View, geometry: Geometry, activation: str | None
) -> None:
    """A matmul reads blocks only as its weight, so the patches are written out as x, a band at a time."""
    (groups, _, k), (height, width) = filters.shape, shape_of(views)[ROW:]
    by_pixel = {name: view.permuted(IMAGE, GROUP, ROW, COLUMN, CHANNEL) for name, view in views.items()}
    waiting = [(patches(images, (height, width), geometry, groups), by_pixel)]
    while waiting:
        source, band = waiting.pop()
        shape = shape_of(source)[:4]
        axis = next((axis for axis in (0, 2, 3) if shape[axis] > 1), None)
        if axis is not None and 4 * source["out"].size > min(PATCH_BYTES, plan.device.binding_bytes):
            waiting += zip(split_at(source, axis, shape[axis] // 2), split_at(band, axis, shape[axis] // 2))
            continue
        rows = unfold(plan, images, source, geometry.padding).reshaped(*shape, k)
        options, addends = Options(activation), (band.get("bias"), band.get("residual"))
        multiply_any(plan, band["out"], rows, filters.with_axis(1), options, *addends)


def _cropped(image: View, axis: int, first: int, count: int, geometry: Geometry) -> tuple[View, int]:
    """The part of the image under `count` outputs from `first` on, and the padding that is left before it."""
    along, size = axis - ROW, image.shape[axis]
    edge = first * geometry.stride[along] - geometry.padding[along]
    start = min(max(edge, 0), size - 1)
    stop = min(edge + (count - 1) * geometry.stride[along] + geometry.reach(along), size)
    return image.slice(axis, start, max(stop, start + 1)), start - edge


def _launch_or_cut(
    plan: Builder, piece: Views, image: View, corner: Pair, k: int, geometry: Geometry, activation: str | None
) -> tuple[int, int] | None:
    """Launches the piece that starts at output pixel `corner`, or says where to cut it first.

    Only a single row is cut into columns, so the pixels of a piece always follow one another in memory.
    """
    shape = shape_of(piece)
    image, pad_y = _cropped(image, ROW, corner[0], shape[ROW], geometry)
    pad_x = geometry.padding[1] - corner[1] * geometry.stride[1]
    cuts = [cut for view in piece.values() if (cut := view.cut())]
    straddles = image.cut()
    if straddles and straddles[0] < CHANNEL:
        cuts.append(straddles)
    if cuts:
        return min(cuts)
    if straddles:
        image, pad_x = _cropped(image, COLUMN, corner[1], shape[COLUMN], geometry)
        if image.size * image.format.block_bytes > plan.device.binding_bytes:
            axis = ROW if shape[ROW] > 1 else COLUMN
            return axis, shape[axis] // 2
        image = copied(plan, image)

    sizes = (*shape[:ROW], shape[ROW] * shape[COLUMN], k)
    views = {
        name: view.strided(sizes, (*view.strides[:ROW], view.strides[COLUMN], int(name == "x")))
        for name, view in piece.items()
    }
    views["w"] = image.strided(sizes, (*image.strides[:CHANNEL], 0, 0, 0))
    parameters: dict[str, int | float] = {
        "out_width": shape[COLUMN],
        "height": image.shape[ROW],
        "width": image.shape[COLUMN],
        "channel_stride": image.strides[CHANNEL],
        "pad_y": pad_y,
        "pad_x": pad_x,
    }
    for axis, name in enumerate("yx"):
        parameters |= {f"stride_{name}": geometry.stride[axis], f"dilation_{name}": geometry.dilation[axis]}
    if launch(plan, views, Options(activation, window=geometry.window, parameters=parameters)):
        return None
    size, axis = max((size, axis) for axis, size in enumerate(shape[:COLUMN]))
    return (axis, size // 2) if size > 1 else (COLUMN, shape[COLUMN] // 2)
