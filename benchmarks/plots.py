"""The manual's plots, from rows of the results file."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

Rows = list[dict[str, Any]]
CONTENDERS = {  # label, colour, line
    "ours": ("cera-wgpu on wgpu", "#0072b2", "o-"),
    "dawn": ("cera-wgpu on Dawn", "#009e73", "o-"),
    "ggml": ("ggml Vulkan", "#d55e00", "s-"),
    "ggml off": ("ggml Vulkan, matrix units off", "#999999", "s--"),
}


def _axes(title: str) -> Any:
    axes = Figure(figsize=(9, 4.5), dpi=110, layout="constrained").subplots()
    axes.set(title=title, axisbelow=True)
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def time_against_rows(rows: Rows, adapter: dict[str, str], path: Path) -> None:
    axes = _axes(f"Q4_0 matmul, 4096↔14336, on {adapter['name']}")
    for name, (label, colour, line) in CONTENDERS.items():
        if points := [(row["m"], row[name]["us"]) for row in rows if name in row]:
            axes.loglog(*zip(*points), line, label=label, color=colour, markersize=4)
    axes.set(xlabel="input rows (M)", ylabel="µs a matmul (lower is better)")
    axes.set_xscale("log", base=2)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter("{x:.0f}")
    axes.legend(frameon=False)
    axes.figure.savefig(path)


def bandwidth(rows: Rows, ceiling: float, adapter: dict[str, str], path: Path) -> None:
    """`ceiling` is in GB/s."""
    axes = _axes(f"One input row on {adapter['name']}, widest format first")
    rows = sorted(rows, key=lambda row: -row["bytes"])
    for shift, name in (-0.2, "ours"), (0.2, "ggml"):
        shares = {
            i + shift: row["bytes"] / row[name]["us"] / 1e3 / ceiling
            for i, row in enumerate(rows)
            if name in row
        }
        axes.bar(shares.keys(), shares.values(), 0.4, label=CONTENDERS[name][0], color=CONTENDERS[name][1])
    axes.set_xticks(range(len(rows)), [row["dtype"].upper() for row in rows], rotation=90)
    axes.set_ylabel(f"weight bytes a second, of a copy's {ceiling:.0f} GB/s")
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.legend(frameon=False)
    axes.figure.savefig(path)
