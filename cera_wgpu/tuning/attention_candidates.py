"""The choices that a search for an attention kernel starts from, and those next to one that it has found."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from cera_wgpu.kernels.attention import Decode, MatrixAttention
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.planning import attention_space
from cera_wgpu.planning.attention_defaults import SETTINGS, AttentionChoice, AttentionProblem, choices
from cera_wgpu.runtime.capabilities import DeviceProfile

MOST_SPLITS = 128


def seeds(problem: AttentionProblem, device: DeviceProfile) -> Iterator[AttentionChoice]:
    """The default, and what it would fall back to."""
    # Without a cache, keys are packed as f16 only for matrix units. Other kernels are asked for with f32.
    matrix_only = problem.form.layout == "dense" and problem.form.heads.dtype != "f32"
    return (c for c in choices(problem, device) if not matrix_only or isinstance(c.kernel, MatrixAttention))


def neighbours(
    choice: AttentionChoice, problem: AttentionProblem, device: DeviceProfile, routes: Sequence[str]
) -> Iterator[AttentionChoice]:
    """Those that need little compiling come first."""
    kernel, values = choice.kernel, SETTINGS[type(choice.kernel)]
    most = min(ceil_div(problem.depth, kernel.keys), MOST_SPLITS)
    near = [replace(choice, splits=n) for n in (2 * choice.splits, choice.splits // 2, 1) if 0 < n <= most]
    near += [replace(choice, route=route) for route in routes]
    settings = attention_space.settings_of(kernel)
    for name, value in settings.items():
        smaller, larger = [v for v in values[name] if v < value], [v for v in values[name] if v > value]
        if isinstance(kernel, Decode) and name == "rows" and value >= problem.ratio:
            larger = []  # more rows than share a KV head would only idle
        for other in larger[:1] + smaller[-1:]:
            changed = attention_space.build(type(kernel), settings | {name: other}, problem, device)
            near.append(replace(choice, kernel=changed))
    return (allowed for other in near if (allowed := attention_space.allowed(other, problem, device)))
