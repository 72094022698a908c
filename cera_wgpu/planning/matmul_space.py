"""The matmul kernels by their settings: what the tuner tries, and what a stored choice may hold."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.few_row import FewRow
from cera_wgpu.kernels.matmul import Direct, Matmul, Tiny
from cera_wgpu.kernels.short_matrix import ShortMatrix
from cera_wgpu.kernels.staged import Matrix, Staged, Tiled
from cera_wgpu.planning import defaults
from cera_wgpu.planning.problem import FEW_ROWS, Choice, Problem
from cera_wgpu.planning.space import AnyChoice, Settings, Space


def _powers(first: int, last: int) -> tuple[int, ...]:
    return tuple(1 << i for i in range(first.bit_length() - 1, last.bit_length()))


_TILES = {"tile_m": _powers(16, 256), "tile_n": _powers(16, 256), "buffers": (1, 2)}
SETTINGS: Settings = {
    FewRow: {
        "slices": _powers(1, 256),
        "columns": _powers(1, 4),
        "unroll": _powers(1, 4),
        "ahead": (False, True),
        "rounding": ("inline", "before", "none"),
        "rows": (1, 2, 3, 4, 5, 6, 8, 16),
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
        "groups_m": _powers(1, 16),
        "groups_n": _powers(1, 16),
        "groups_k": _powers(1, 8),
        "prefetch": _powers(1, 4),
        "prepared": (False, True),
    },
    ShortMatrix: {
        "rows": (8, 16, 32),
        "tile_n": _powers(16, 64),
        "slices": _powers(2, 16),
        "depth": (1, 2),
        "inline": (False, True),
    },
    Direct: {"pixels": _powers(1, 8)},
    Tiny: {},
}


class MatmulSpace(Space[Problem]):
    settings = SETTINGS
    pairs = (  # each keeps a workgroup's size or a thread's work
        ("slices", "lanes", -1),
        ("slices", "unroll", -1),
        ("slices", "tile_n", 1),
        ("tile_m", "tile_n", -1),
        ("tile_m", "thread_m", 1),
        ("tile_n", "thread_n", 1),
        ("thread_m", "thread_n", -1),
        ("tile_m", "groups_m", 1),
        ("tile_n", "groups_n", 1),
        ("tile_k", "groups_k", 1),
        ("groups_m", "groups_n", -1),
    )

    @property
    def name(self) -> str:
        """It ignores what is added to the sums, and rounds M up."""
        problem, form = self.problem, self.problem.form
        words = ["fast" if problem.fast else "exact", *["norm"] * form.norm, *["experts"] * form.experts]
        for name, operand in {"x": form.x, **form.named_weights}.items():
            window = "x".join(map(str, operand.window or ()))
            layout = "" if operand.kind in ("blocks", "aligned") else f"/{operand.kind}{window}"
            words.append(f"{name}={operand.format}{layout}")
        words += [f"batch={problem.batch}"] * (problem.batch > 1)
        return " ".join([*words, f"M<={1 << (problem.m - 1).bit_length()} N={problem.n} K={problem.k}"])

    def seeds(self) -> Iterator[AnyChoice]:
        """Yields the default, what it would fall back to, and the defaults of nearby sizes."""
        problem, device = self.problem, self.device
        yield from (
            c for i, c in enumerate(defaults.choices(problem, device)) if not i or self.lists(c.kernel)
        )
        others: list[Matmul] = [Direct(problem.form, split=False, pixels=4)] if problem.m <= 32 else []
        if problem.m <= 4 * FEW_ROWS:
            others += defaults.few_rows(replace(problem, m=min(problem.m, FEW_ROWS)), device)
        yield from (Choice(kernel) for kernel in others if problem.suits(kernel, device))

    def build(self, kind: Any, settings: Mapping[str, Any]) -> Any:
        more = {"units": self.device.matrix} if kind in (Matrix, ShortMatrix) else {}
        return kind(form=self.problem.form, split=False, **settings, **more)

    def allowed(self, choice: AnyChoice) -> AnyChoice | None:
        return choice if self.problem.suits(choice.kernel, self.device) else None

    def most_splits(self, kernel: Matmul) -> int:
        splittable = kernel.tile and not self.problem.form.whole_sums
        return ceil_div(self.problem.k, kernel.tile[2]) if splittable else 1

    def worth_trying(self, kernel: Matmul) -> bool:
        """Kernels are unrolled. One that outgrows the registers is slow, and can take minutes to compile."""
        weights, room = len(self.problem.form.weights), 1 if self.device.cpu else 2
        if not self.problem.suits(kernel, self.device):
            return False
        if isinstance(kernel, FewRow):
            sums = kernel.rows * kernel.columns * weights
            return (
                kernel.rows < 2 * self.problem.m and sums * kernel.unroll <= 32 * room and kernel.threads >= 8
            )
        if isinstance(kernel, ShortMatrix):
            return kernel.rows <= FEW_ROWS or kernel.rows < 2 * self.problem.m
        if not isinstance(kernel, Staged):
            return True
        sums = kernel.tile_m * kernel.tile_n * weights // kernel.threads
        if isinstance(kernel, Matrix):
            sums *= kernel.groups_k
        if isinstance(kernel, Tiled) and sums * kernel.depth > 1024 * room:
            return False
        return sums <= 64 * room and sum(stage.turns for stage in kernel.stages) <= 8 * room
