"""The cases of `selftest` for attention."""

from dataclasses import replace
from functools import partial
from itertools import product

from cera_wgpu.formats.table import F32, I32
from cera_wgpu.kernels.attention import AttentionForm
from cera_wgpu.kernels.cache import CACHE_DTYPES, Heads, Preparation
from cera_wgpu.model_ops.batch import FEW_TOKENS
from cera_wgpu.planning.attention_defaults import AttentionProblem
from cera_wgpu.planning.attention_space import AttentionSpace
from cera_wgpu.runtime.device import Device
from cera_wgpu.selftest.survey import Case, Check, Inputs, cover
from cera_wgpu.tuning.attention_workload import attention_workload, bound_of

# The grid on which planning is asked.
_SIZES, _RATIOS = (64, 80, 128, 256, 512), (1, 2, 3, 4, 5, 6, 7, 8)
_TOKENS, _KV_HEADS, _DEPTHS = (1, 3, 24, 96, 512), (2, 8, 32), (300, 3000, 40000)


def attention_cases(device: Device, row: str, full: bool) -> list[Case]:
    case = partial(_case, device)
    first = [
        case(paged(dtype, 64, 2, tokens, 2, 300, dtype != "f32"), row)
        for dtype, tokens in product(CACHE_DTYPES, (1, 96))
    ]
    plain, packed = Heads(64, "f32"), Heads(64, "f16" if device.profile.matrix else "f32")
    for form, fast in (
        (AttentionForm(plain, "dense", "causal"), False),
        (AttentionForm(plain, "dense", "explicit", I32), False),
        (AttentionForm(packed, "dense", "explicit", F32, shifted=packed != plain), True),
    ):
        first.append(case(AttentionProblem(form, 2 * 70, 2, 4, 2, 150, fast), row))
    # A CPU adapter can take minutes to compile the matrix kernel of a large head.
    sizes = [size for size in _SIZES if size <= 128 or full or not device.profile.cpu]
    grid = product(CACHE_DTYPES, sizes, _RATIOS, _TOKENS, _KV_HEADS, _DEPTHS, (False, True))
    problems = sorted((paged(*size) for size in grid), key=_work)
    return cover(device, [row], first, (partial(case, problem) for problem in problems), full)


def paged(
    dtype: str, size: int, ratio: int, tokens: int, kv_heads: int, depth: int, fast: bool
) -> AttentionProblem:
    """One token writes its own key, a few are apart from that, and more are a chunk."""
    form, preparation = AttentionForm(Heads(size, dtype), "paged"), Preparation(True, "halves", size)
    chunks = int(tokens > FEW_TOKENS)
    return AttentionProblem(
        form, tokens, chunks, ratio * kv_heads, kv_heads, depth, fast, preparation if tokens == 1 else None
    )


def _work(problem: AttentionProblem) -> int:
    return problem.tokens * problem.heads * problem.depth * problem.form.heads.size


def _case(device: Device, problem: AttentionProblem, row: str) -> Case:
    def prepare(inputs: Inputs) -> Check:
        workload = attention_workload(problem, inputs.device, turns=False)
        return Check(workload.call, workload.error)

    space = AttentionSpace(problem, device.profile)
    choice = next(space.seeds(), None)
    kernels = [(replace(choice.kernel, split=choice.splits > 1), None)] if choice else []
    size = "many" if problem.chunks else "1 row" if problem.tokens == 1 else "few"
    column = f"{size} {'fast' if problem.fast else 'exact'}"
    return Case(row, column, space.name, bound_of(problem), prepare, [*kernels], known=True)
