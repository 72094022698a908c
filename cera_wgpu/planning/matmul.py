"""The plan of a matmul: cutting it to fit the bindings, choosing a kernel, and the launches around it.

Its views share the axes (batch..., m, n, k), with a stride of 0 along those that one of them lacks.
"""

from dataclasses import dataclass, field, replace
from math import prod

from cera_wgpu.errors import LimitError
from cera_wgpu.formats.table import F32
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.helpers import Reduce
from cera_wgpu.kernels.matmul import Direct, Matmul
from cera_wgpu.kernels.operands import ROTATED, Epilogue, Form, LowRank, Operand
from cera_wgpu.kernels.short_matrix import ShortMatrix
from cera_wgpu.kernels.staged import Matrix
from cera_wgpu.planning import defaults, rotation, rounding, rows
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import whole_rows, zeros
from cera_wgpu.planning.problem import FEW_ROWS, Choice, Problem
from cera_wgpu.planning.views import (
    View,
    Views,
    addressing,
    collapsed,
    named_strides,
    pieces,
    shape_of,
    split_at,
)

M, N, K = -3, -2, -1


@dataclass(frozen=True)
class Options:
    activation: str | None = None
    fast: bool = False
    norm: rounding.Norm | None = None  # an RMS norm of x comes first
    window: tuple[int, int] | None = None  # makes w an image, whose patches are the rows
    parameters: dict[str, int | float] = field(default_factory=dict)
    constant_weights: bool = True  # so that what is derived from them can be kept
    low_rank: LowRank | None = None  # whose operands are the views "shrunk" and "expansion"
    # What has been made of x, for the other matmuls that get these options.
    normed: dict[View, View] = field(default_factory=dict)
    rounded: dict[tuple[View, Operand, int], dict[str, int]] = field(default_factory=dict)


def spread(plan: Builder, out: View, x: View, weights: list[View], **addends: View | None) -> Views:
    """The views of a matmul, from x (..., m, k) and weights (..., n, k) whose batches broadcast to out's."""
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
    if options.norm and not may_fuse(options.norm.weight, n, views["w"]):
        _multiply_after_norm(plan, views, options)
        return
    if not k:  # a sum of nothing is one product of zeros
        zero = zeros(plan).broadcast((*batch, m, n, 1))
        views = {
            name: zero if name in ("x", "w", "up") else view.strided(zero.shape, view.strides)
            for name, view in views.items()
        }
    views = _merged(views)
    x, w = views["x"], views["w"]
    narrow = n < min(x.shape[M], FEW_ROWS + 1) and not w.format.quantized
    if x.format.quantized or (narrow and "up" not in views):
        views = _merged({name: view.swapped(M, N) for name, view in (views | {"x": w, "w": x}).items()})
    waiting = list(pieces(views))
    while waiting:
        piece = waiting.pop(0)
        if not launch(plan, piece, options):
            size, axis = max((size, axis) for axis, size in enumerate(shape_of(piece)[:K]))
            if size == 1:
                raise LimitError(f"a matmul with K = {k} needs more than a binding of this device holds")
            waiting[:0] = split_at(piece, axis, size // 2)


def may_fuse(norm: View, n: int, w: View) -> bool:
    """Whether kernels can read the norm's weights, and x will not change places with a narrow w."""
    plain = norm.format is F32 and norm.operand.kind == "aligned" and not norm.cut() and norm.size > 0
    return plain and (w.format.quantized or n > FEW_ROWS)


def _merged(views: Views) -> Views:
    """With the batch in the fewest axes. Matrices of x that share their weights become one."""
    views = collapsed(views, len(shape_of(views)) + M)
    rank = len(shape_of(views))
    if rank > 3 and not any(views[name].strides[M - 1] for name in ("w", "up") if name in views):
        merged = collapsed(views, rank + N)
        if len(shape_of(merged)) < rank:
            return merged
    return views


def form_of(views: Views, options: Options) -> Form:
    weights = tuple(views[name].operand for name in ("w", "up") if name in views)
    if options.window:
        weights = (Operand("patches", views["w"].format, options.window),)
    addends = {name: views[name].format for name in ("bias", "up_bias", "residual") if name in views}
    epilogue = Epilogue(
        bias=addends.get("bias"),
        up_bias=addends.get("up_bias"),
        residual=addends.get("residual"),
        activation=options.activation,
        gated="up" in views,
        low_rank=options.low_rank,
    )
    return Form(views["x"].operand, weights, epilogue, len(shape_of(views)) + M)


def choice_for(plan: Builder, problem: Problem) -> Choice[Matmul] | None:
    chosen = rotation.choose(problem, plan.device) if plan.rotates else None
    chosen = chosen or (plan.chooser(problem, plan.device) if plan.chooser else None)
    return chosen or defaults.choose(problem, plan.device)


def required_choice(plan: Builder, problem: Problem) -> Choice[Matmul]:
    if choice := choice_for(plan, problem):
        return choice
    raise LimitError(
        f"no matmul kernel fits {plan.device.threads} threads "
        f"and {plan.device.workgroup_bytes} bytes a workgroup"
    )


def choice_with_norm(plan: Builder, problem: Problem) -> Choice[Matmul] | None:
    """A kernel that applies the norm itself, or whose x is rounded by one that does."""
    normed = replace(problem, form=replace(problem.form, norm=True))
    if problem.m == 1 and (choice := choice_for(plan, normed)):
        return choice
    choice = required_choice(plan, problem)
    if isinstance(choice.kernel, ShortMatrix):
        return replace(choice, kernel=replace(choice.kernel, inline=False))
    if choice.kernel.x.prepared:
        return choice
    choice = replace(choice, kernel=replace(choice.kernel, form=normed.form))
    return choice if choice.splits == 1 and normed.allows(choice.kernel, plan.device) else None


def _multiply_after_norm(plan: Builder, views: Views, options: Options) -> None:
    assert options.norm
    x = without(views["x"], N)
    if x not in options.normed:
        options.normed[x] = rows.rms_norm(plan, x, options.norm.weight, options.norm.eps)
    normed = whole_rows(plan, options.normed[x]).with_axis(N).broadcast(shape_of(views))
    multiply(plan, views | {"x": normed}, replace(options, norm=None))


def without(view: View, axis: int) -> View:
    """The view at the start of one axis, which it then lacks."""
    shape, strides = list(view.shape), list(view.strides)
    del shape[axis], strides[axis]
    return view.strided(tuple(shape), tuple(strides))


def parameters_of(kernel: Matmul, views: Views) -> dict[str, int | float]:
    """The sizes, bases and strides with which a kernel walks the views."""
    *batch, m, n, k = shape_of(views)
    parameters: dict[str, int | float] = {"m": m, "n": n, "k": k, **rounding.patch_sizes(kernel, k)}
    parameters |= addressing(views, len(batch)) | named_strides(views, "mnk")
    for name, view in views.items():
        parameters[f"{name}_row_stride"] = view.strides[M if name == "x" else N]
    if kernel.x is ROTATED:  # which spreads values into the padding
        parameters["k"] = parameters["padded_k"]
    return parameters | ({"w_base": 0, "up_base": 0} if kernel.operands["w"].patched else {})


def bindings_of(
    plan: Builder, kernel: Matmul, views: Views, x: View, options: Options
) -> dict[str, View | int]:
    """A kernel's buffers, after the launches that prepare its operands. x is (batch..., m, k)."""
    bindings: dict[str, View | int] = dict(views)
    if kernel.x.prepared:
        key = x, kernel.x, kernel.x.patched and rounding.padded_k(kernel, x.shape[-1])
        if key not in options.rounded:
            prepared = rotation.rotated_x if kernel.x is ROTATED else rounding.rounded
            options.rounded[key] = prepared(plan, kernel, x, options.norm)
        bindings |= options.rounded[key]
    elif options.norm:
        bindings["norm"] = options.norm.weight
    names = (name for branch in kernel.branches for name in branch.form.named_weights)
    for name in names if kernel.arithmetic in ("f16", "i8") else ():
        w, constant = without(views[name], M), options.constant_weights
        if kernel.x is ROTATED:
            bindings |= rotation.rotated_weight(plan, kernel, name, w, constant)
        elif kernel.bound_operands[name].patched:
            bindings[name], bindings[f"{name}_shifts"] = rounding.rounded(plan, kernel, w, None).values()
        else:
            bindings[f"{name}_shifts"] = rounding.weight_shifts(plan, kernel, w, constant)
    return bindings


def _in_quads(views: Views, kernel: Matrix) -> bool:
    """Whether the output, and what is added to it, lie in vectors of four neighbouring columns."""
    ends = [without(views[name], K) for name in ("out", *kernel.form.epilogue.addends)]
    return (
        not kernel.split
        and not kernel.form.epilogue.low_rank
        and all(v.format is F32 and v.aligned for v in ends)
    )


def launch(plan: Builder, views: Views, options: Options) -> bool:
    """Launches a matmul whose views each lie in one shard. False if its scratch would exceed a binding."""
    views = _merged(views)
    *batches, m, n, k = shape_of(views)
    problem = Problem(form_of(views, options), m, n, k, prod(batches), options.fast)
    choice = choice_with_norm(plan, problem) if options.norm else required_choice(plan, problem)
    if not choice:
        _multiply_after_norm(plan, views, options)
        return True
    return launch_choice(plan, problem, choice, views, options)


def launch_choice(
    plan: Builder, problem: Problem, choice: Choice[Matmul], views: Views, options: Options
) -> bool:
    """The rest of `launch`. Where the kernel has a tail, the views of the two weights have their own N."""
    form, m, n, k, batch = problem.form, problem.m, problem.n, problem.k, problem.batch
    kernel, length = problem.launched(choice)
    if isinstance(kernel, Matrix) and _in_quads(views, kernel):
        kernel = replace(kernel, quads=True)
    splits = ceil_div(k, length) if kernel.split else 1
    partials = 4 * len(form.weights) * batch * splits * m * n * kernel.split
    x, w = without(views["x"], N), without(views["w"], M)
    if max(partials, rounding.largest_buffer(kernel, x, w)) > plan.device.binding_bytes:
        return False

    parameters = parameters_of(kernel, views) | {"splits": splits, "split_k": length} | options.parameters
    parameters |= options.norm.parameters if options.norm else {}
    bindings = bindings_of(plan, kernel, views, x, options)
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
        reduce = Reduce(epilogue=form.epilogue, batch_axes=form.batch_axes)
        plan.launch_each(reduce, batch * m * n, {**views, "partials": bindings["out"]}, parameters)
    return True
