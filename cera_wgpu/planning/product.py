"""The plan of a product: cutting it to fit the bindings, choosing a body, and the launches around the body.

Its views share the axes (batch..., m, n, k), with a stride of 0 along those that one of them lacks.
"""

from dataclasses import dataclass, field
from math import prod

from cera_wgpu.errors import LimitError
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.helpers import Reduce, RoundF16, RoundInt8
from cera_wgpu.kernels.operands import Epilogue, Form, Operand
from cera_wgpu.kernels.product import Direct, Product
from cera_wgpu.planning import defaults
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import whole_rows, zeros
from cera_wgpu.planning.problem import Choice, Problem
from cera_wgpu.planning.views import View, Views, addressing, collapsed, halves, pieces, shape_of

M, N, K = -3, -2, -1


@dataclass(frozen=True)
class Options:
    activation: str | None = None
    fast: bool = False
    gains: View | None = None  # of an RMS norm of x
    window: tuple[int, int] | None = None  # makes w an image, whose patches are the rows
    parameters: dict[str, int | float] = field(default_factory=dict)


def spread(plan: Builder, out: View, x: View, weights: list[View], **addends: View | None) -> Views:
    """The views of a product, from x (..., m, k) and weights (..., n, k) whose batches broadcast to out's."""
    shape = (*out.shape, x.shape[-1])
    views = {"x": whole_rows(plan, x).with_axis(N), "out": out.with_axis(K)}
    views |= {name: whole_rows(plan, w).with_axis(M) for name, w in zip(("w", "up"), weights)}
    views |= {name: view.with_axis(K) for name, view in addends.items() if view}
    return {name: view.broadcast(shape) for name, view in views.items()}


def multiply(plan: Builder, views: Views, options: Options) -> None:
    """out = act(x @ w.mT + bias) + residual, or act(x @ w.mT) * (x @ up.mT)."""
    *batch, m, n, k = shape_of(views)
    if not prod(batch) * m * n:
        return
    if not k:  # a sum of nothing is one product of zeros
        zero = zeros(plan).broadcast((*batch, m, n, 1))
        views = {
            name: zero if name in ("x", "w", "up") else view.strided(zero.shape, view.strides)
            for name, view in views.items()
        }
    views = _merged(views)
    x, w = views["x"], views["w"]
    narrow = n < min(x.shape[M], defaults.FEW_ROWS + 1) and not w.format.quantized and not options.gains
    if x.format.quantized or (narrow and "up" not in views):
        views = _merged({name: view.swapped(M, N) for name, view in (views | {"x": w, "w": x}).items()})
    waiting = list(pieces(views))
    while waiting:
        piece = waiting.pop(0)
        if not launch(plan, piece, options):
            size, axis = max((size, axis) for axis, size in enumerate(shape_of(piece)[:K]))
            if size == 1:
                raise LimitError(f"a sum over {k} products needs more than a binding of this device holds")
            waiting[:0] = halves(piece, axis, size // 2)


def _merged(views: Views) -> Views:
    """With the batch in the fewest axes. Matrices of x that share their weights become one."""
    views = collapsed(views, len(shape_of(views)) + M)
    rank = len(shape_of(views))
    if rank > 3 and not any(views[name].strides[M - 1] for name in ("w", "up") if name in views):
        merged = collapsed(views, rank + N)
        if len(shape_of(merged)) < rank:
            return merged
    return views


def problem_of(views: Views, options: Options) -> Problem:
    *batch, m, n, k = shape_of(views)
    weights = tuple(views[name].operand for name in ("w", "up") if name in views)
    if options.window:
        weights = (Operand("patches", views["w"].format, options.window),)
    bias, residual = (views[name].format if name in views else None for name in ("bias", "residual"))
    epilogue = Epilogue(bias, residual, options.activation, "up" in views)
    form = Form(views["x"].operand, weights, epilogue, len(batch), options.gains is not None)
    return Problem(form, m, n, k, prod(batch), options.fast)


def choice_for(plan: Builder, problem: Problem) -> Choice | None:
    chosen = plan.chooser(problem, plan.device) if plan.chooser else None
    return chosen or defaults.choose(problem, plan.device)


def applies_norm(plan: Builder, views: Views, options: Options) -> bool:
    """Whether a kernel can take the RMS norm of x into the product."""
    return all(choice_for(plan, problem_of(_merged(piece), options)) for piece in pieces(views))


def launch(plan: Builder, views: Views, options: Options) -> bool:
    """Launches a product whose views each lie in one shard. False if its scratch would exceed a binding."""
    views = _merged(views)
    problem, room = problem_of(views, options), plan.device.binding_bytes
    choice = choice_for(plan, problem)
    if choice is None:
        raise LimitError(
            f"no matmul kernel fits {plan.device.threads} threads "
            f"and {plan.device.workgroup_bytes} bytes a workgroup"
        )
    form, m, n, k, batch = problem.form, problem.m, problem.n, problem.k, problem.batch
    kernel, length = choice.settled(problem)
    splits = ceil_div(k, length) if kernel.split else 1
    partials = 4 * len(form.weights) * batch * splits * m * n * kernel.split
    if (
        max(
            partials,
            batch * m * (2 * k + 16) * kernel.x.prepared,
            4 * batch * n * (kernel.x.kind == "halves"),
        )
        > room
    ):
        return False

    parameters = {"m": m, "n": n, "k": k, "splits": splits, "split_k": length, **options.parameters}
    parameters |= addressing(views, form.batch_axes)
    for name, view in views.items():
        parameters |= {f"{name}_{axis}_stride": stride for axis, stride in zip("mnk", view.strides[M:])}
        parameters[f"{name}_row_stride"] = view.strides[M if name == "x" else N]
    bindings: dict[str, View | int] = {**views, **_rounded(plan, kernel, problem, views, parameters)}
    if options.gains:
        bindings["gains"] = options.gains
    if kernel.split:
        bindings["out"] = plan.scratch(partials)
    if kernel.tile:
        parameters |= {"tiles_m": ceil_div(m, kernel.tile[0]), "tiles_n": ceil_div(n, kernel.tile[1])}
        groups = splits * problem.tiles(kernel)
    else:
        count = batch * m * n
        if isinstance(kernel, Direct):
            width = int(parameters["out_width"])
            bands = parameters["bands"] = ceil_div(n // width, kernel.pixels)
            count = batch * m * bands * width
        parameters["count"], groups = count, ceil_div(count, kernel.threads)
    work = len(form.weights) * batch * max(m, 16) * n * k  # reading a weight costs about 16 multiplications
    plan.launch(kernel, groups, bindings, parameters, work=work, route=choice.route)
    if kernel.split:
        reduce = Reduce(form.epilogue, form.batch_axes)
        plan.launch_each(reduce, batch * m * n, {**views, "partials": bindings["out"]}, parameters)
    return True


def _rounded(
    plan: Builder, kernel: Product, problem: Problem, views: Views, parameters: dict[str, int | float]
) -> dict[str, int]:
    """Launches what rounds x for the kernel, and returns the bindings of the results."""
    form, rows, k = problem.form, problem.batch * problem.m, problem.k
    if kernel.x.kind == "int8":
        bindings = {"x": plan.scratch(rows * k), "x_scales": plan.scratch(rows * k // 4)}
        rounding = {"x": views["x"].slot, "bytes": bindings["x"], "scales": bindings["x_scales"]}
        plan.launch_each(RoundInt8(form.x, form.batch_axes), rows * k // 32, rounding, dict(parameters))
        return bindings
    if kernel.x.kind != "halves":
        return {}
    bindings = {"x": plan.scratch(16 * rows * ceil_div(k, 8))}
    # With few rows, only wide workgroups keep enough loads in flight.
    width = 64 if plan.device.cpu else min(plan.device.threads, 1024 if rows <= 128 and k > 4096 else 256)
    for name in kernel.operands:
        view = views[name] if name == "x" else views[name].swapped(M, N)
        count = problem.batch * view.shape[M]
        shifts = bindings[f"{name}_shifts"] = plan.scratch(4 * count)
        strides = {"m": view.shape[M], "k": k, "x_row_stride": view.strides[M], "x_k_stride": view.strides[K]}
        plan.launch(
            RoundF16(view.operand, form.batch_axes, name == "x", width),
            count,
            {"x": view, "shifts": shifts, "halves": bindings["x"]},
            strides | addressing({"x": view}, form.batch_axes),
            memo=(view.slot, shifts) if name != "x" and plan.is_input(view) else None,
        )
    return bindings
