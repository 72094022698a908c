"""Attention's kernels by their settings, as the tuner and its stored choices see them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cera_wgpu.kernels.attention import Attention, Decode, MatrixAttention
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.planning.attention_defaults import CPU_TILES, SETTINGS, AttentionChoice, AttentionProblem
from cera_wgpu.runtime.capabilities import DeviceProfile


def settings_of(kernel: Attention) -> dict[str, Any]:
    return {name: getattr(kernel, name) for name in SETTINGS[type(kernel)]}


def build(
    kind: type[Any], settings: Mapping[str, Any], problem: AttentionProblem, device: DeviceProfile
) -> Any:
    more: dict[type[Any], dict[str, Any]] = {
        Decode: {"preparation": problem.preparation},
        MatrixAttention: {"units": device.matrix},
    }
    return kind(form=problem.form, split=False, **settings, **more.get(kind, {}))


def allowed(
    choice: AttentionChoice, problem: AttentionProblem, device: DeviceProfile
) -> AttentionChoice | None:
    """The choice with as many splits as the device needs, or None if it does not suit the problem."""
    if not problem.suits(choice.kernel, device):
        return None
    least = ceil_div(problem.depth, choice.kernel.keys * CPU_TILES) if device.cpu else 1
    return replace(choice, splits=max(choice.splits, least))


def name_of(problem: AttentionProblem) -> str:
    """Problems of one name share a choice. It rounds counts up, and ignores how the tokens are addressed."""
    form = problem.form
    words = ["fast" if problem.fast else "exact", "attention"]
    words += [f"mask={form.rule}"] if form.layout == "dense" else ["writing"] * bool(problem.preparation)
    words += [f"kv={form.heads.dtype}", f"heads={problem.heads}/{problem.kv_heads}x{form.heads.size}"]
    counts = {"tokens": problem.tokens, "chunks": problem.chunks, "keys": problem.depth}
    return " ".join(words + [f"{name}<={1 << (n - 1).bit_length()}" for name, n in counts.items() if n])
