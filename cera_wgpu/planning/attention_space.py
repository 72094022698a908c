"""The attention kernels by their settings: what the tuner tries, and what a stored choice may hold."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from cera_wgpu.kernels.attention import Decode, MatrixAttention, TiledAttention
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.planning.attention_defaults import CPU_TILES, AttentionKernel, AttentionProblem, choices
from cera_wgpu.planning.space import AnyChoice, Settings, Space

MOST_SPLITS = 128
_LOADS = {"unroll": (1, 2, 4), "ahead": (False, True)}
SETTINGS: Settings = {
    Decode: {"rows": (1, 2, 3, 4, 5, 6, 7, 8), "width": (32, 64, 128, 256, 512), **_LOADS},
    TiledAttention: {"rows": (8, 16, 32, 64), "keys": (32, 64), **_LOADS},
    MatrixAttention: {
        "groups_m": (1, 2, 3, 4, 6, 8),
        "groups_n": (1, 2, 4),
        "down": (1, 2, 4),
        "keys": (16, 32, 64),
    },
}


class AttentionSpace(Space[AttentionProblem]):
    settings = SETTINGS

    @property
    def name(self) -> str:
        """It rounds counts up, and ignores how the tokens are addressed."""
        problem, form = self.problem, self.problem.form
        words = ["fast" if problem.fast else "exact", "attention"]
        words += [f"mask={form.rule}"] if form.layout == "dense" else ["writing"] * bool(problem.preparation)
        words += [f"kv={form.heads.dtype}", f"heads={problem.heads}/{problem.kv_heads}x{form.heads.size}"]
        counts = {"tokens": problem.tokens, "chunks": problem.chunks, "keys": problem.depth}
        return " ".join(words + [f"{name}<={1 << (n - 1).bit_length()}" for name, n in counts.items() if n])

    def seeds(self) -> Iterator[AnyChoice]:
        """Yields the default, and what it would fall back to."""
        # Without a cache, keys are packed as f16 only for matrix units. Other kernels are asked for with f32.
        form, found = self.problem.form, choices(self.problem, self.device)
        matrix_only = form.layout == "dense" and form.heads.dtype != "f32"
        return (choice for choice in found if not matrix_only or isinstance(choice.kernel, MatrixAttention))

    def build(self, kind: Any, settings: Mapping[str, Any]) -> Any:
        more: dict[type, dict[str, Any]] = {
            Decode: {"preparation": self.problem.preparation},
            MatrixAttention: {"units": self.device.matrix, "apart": not self.problem.chunks},
        }
        return kind(form=self.problem.form, split=False, **settings, **more.get(kind, {}))

    def allowed(self, choice: AnyChoice) -> AnyChoice | None:
        if not self.problem.suits(choice.kernel, self.device):
            return None
        least = ceil_div(self.problem.depth, choice.kernel.keys * CPU_TILES) if self.device.cpu else 1
        return replace(choice, splits=max(choice.splits, least))

    def most_splits(self, kernel: AttentionKernel) -> int:
        return min(ceil_div(self.problem.depth, kernel.keys), MOST_SPLITS)

    def worth_trying(self, kernel: AttentionKernel) -> bool:
        """More rows than share a KV head would only idle."""
        return not isinstance(kernel, Decode) or kernel.rows <= self.problem.ratio
