"""The plan of attention: writing a step's keys and values to a cache, and attending to it."""

from dataclasses import dataclass, replace
from math import e, log2

from cera_wgpu.formats.table import F32
from cera_wgpu.kernels.attention import AttentionForm, Combine, Decode
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.cache import Append, Heads, Preparation
from cera_wgpu.planning.attention_choice import attention_choice
from cera_wgpu.planning.attention_defaults import AttentionChoice, AttentionProblem, across_heads
from cera_wgpu.planning.builder import Bindings, Builder, Parameters
from cera_wgpu.planning.views import View

UNBOUNDED = 1 << 30  # a window, or a context, that no position reaches


@dataclass(frozen=True)
class BatchShape:
    """The sizes of a step, padding included. Steps of one shape share their plans and their recording."""

    tokens: int
    singles: int  # the first tokens, which attend one by one
    chunks: int  # the runs of tokens after those, each of one sequence
    depth: int  # the most keys that a token sees; it only guides the choice of kernels
    apart: bool  # no two tokens are of one sequence, so each can write its own key while it attends
    images: bool = False  # some tokens are of images, so the batch has each token's place


@dataclass(frozen=True)
class AttentionLayer:
    """The settings of one layer's attention."""

    heads: Heads
    kv_heads: int
    scale: float
    eps: float = 1e-5  # of the norm of q and k
    window: int | None = None  # the latest tokens that a query sees, itself included
    fast: bool = False
    growth: tuple[float, int] | None = None  # (b, n): a query is scaled by 1 + b * ln(1 + position // n)
    ahead: bool = False  # as in AttentionForm


def attend(
    plan: Builder,
    problem: AttentionProblem,
    choice: AttentionChoice,
    bindings: Bindings,
    parameters: Parameters,
) -> None:
    """Launches the chosen kernel, and merges its parts if it is split."""
    heads, splits, rows = problem.form.heads, choice.splits, problem.tokens * problem.heads
    size = 16 * rows * (2 * heads.octets + 1)
    splits = max(min(splits, plan.device.binding_bytes // size), 1) if not plan.device.cpu else splits
    kernel = replace(choice.kernel, split=splits > 1)
    parameters = {
        **parameters,
        "heads": problem.heads,
        "kv_heads": problem.kv_heads,
        "ratio": problem.ratio,
        "chunks": problem.chunks,
        "row_tiles": problem.row_tiles(kernel),
        "splits": splits,
    }
    if kernel.split:
        bindings = {**bindings, "partials": plan.scratch(splits * size)}
    work = 2 * rows * problem.depth * heads.size
    plan.launch(kernel, problem.groups(kernel) * splits, bindings, parameters, work=work, route=choice.route)
    if kernel.split:
        combine = Combine(form=problem.form, unroll=1 if plan.device.cpu else 8)
        plan.launch_each(combine, rows * 2 * heads.octets, bindings, parameters)


def append_and_attend(
    plan: Builder,
    views: dict[str, View],
    layer: AttentionLayer,
    shape: BatchShape,
    preparation: Preparation,
) -> View:
    """Returns causal attention of shape (tokens, heads * head size).

    `views` has `qkv`, an f32 matrix with a token's heads of q, k and v side by side; `cache`; `batch`, a
    Batch's table; and where they apply `turns`, `norm` and `sinks`.
    """
    heads, tokens = layer.heads, shape.tokens
    count = views["qkv"].shape[1] // heads.size - (len(preparation.given) - 1) * layer.kv_heads
    out = plan.tensor(F32, (tokens, count * heads.size))
    if not tokens:
        return out
    form = AttentionForm(
        heads,
        "paged",
        sinks="sinks" in views,
        aligned=heads.size % 4 == 0,
        ahead=layer.ahead and shape.images,
    )
    bindings: dict[str, View | int] = {**views, "out": out}
    parameters: dict[str, int | float] = {f"{name}_base": view.base for name, view in views.items()}
    parameters |= {
        "tokens": tokens,
        "length": tokens,
        "places": tokens + shape.chunks,
        "context": UNBOUNDED,
        "window": layer.window or UNBOUNDED,
    }
    parameters |= {"scale": layer.scale * log2(e), "eps": layer.eps}
    parameters |= dict(zip(("growth", "period"), layer.growth or ()))
    parameters |= {"qkv_stride": views["qkv"].strides[0], "out_base": 0, "out_size": heads.size}
    parameters |= {"out_stride0": 0, "out_stride1": heads.size, "out_stride2": out.shape[1]}
    depth = min(shape.depth, layer.window or UNBOUNDED)
    singles = AttentionProblem(form, shape.singles, 0, count, layer.kv_heads, depth, layer.fast)
    if shape.apart and preparation.given != "q" and not across_heads(singles, plan.device):
        problem = replace(singles, preparation=preparation)
        attend(plan, problem, attention_choice(plan, problem), bindings, parameters)
        return out

    bindings["queries"] = plan.scratch(32 * tokens * count * heads.octets)
    row_tiles = ceil_div(singles.ratio, max(min(1024 // heads.pitch, 8), 1))
    append = Append(heads=heads, preparation=preparation, rows=ceil_div(singles.ratio, row_tiles))
    sizes = {"heads": count, "kv_heads": layer.kv_heads, "ratio": singles.ratio, "row_tiles": row_tiles}
    plan.launch(append, tokens * layer.kv_heads * row_tiles, bindings, parameters | sizes)
    if shape.chunks:  # first, because merging its parts writes every token's output
        problem = replace(singles, tokens=tokens, chunks=shape.chunks)
        attend(plan, problem, choice := attention_choice(plan, problem), bindings, parameters)
        if isinstance(choice.kernel, Decode):  # which has served every token
            return out
    if shape.singles:
        attend(plan, singles, attention_choice(plan, singles), bindings, parameters)
    return out
