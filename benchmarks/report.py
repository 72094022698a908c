"""Prints the results as tables, and writes them and the plots into the README and the manual.

A table replaces what stands between `<!-- table: NAME -->` and `<!-- end -->`.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import plots

Row = dict[str, Any]
Lines = Iterator[Sequence[object]]  # the heading first
ROOT = Path(__file__).parents[1]
SLOT = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.S)
RESULTS = json.loads((ROOT / "benchmarks/results.json").read_bytes())
HEADLINES = (
    ("8B", "tg128", "8B model, decoding"),
    ("8B", "16 sequences", "8B model, 16 sequences"),
    ("8B", "pp4096", "8B model, a prompt of 4096 tokens"),
    ("4B", "16 sequences", "4B model, 16 sequences"),
    ("0.6B", "tg128", "0.6B model, decoding"),
    ("Qwen3-30B-A3B", "tg128", "Expert model, decoding"),
    ("Qwen3-30B-A3B", "tg128 at 16384", "Expert model, decoding after 16384 tokens"),
)
PEERS = {"cuda": "CUDA", "vulkan": "Vulkan"}
TABLES: dict[str, Callable[[], Lines]] = {}


def table(lines: Callable[[], Lines]) -> Callable[[], Lines]:
    TABLES[lines.__name__] = lines
    return lines


def rows(group: str, **wanted: object) -> list[Row]:
    return [row for row in RESULTS.get(group, {"rows": []})["rows"] if wanted.items() <= row.items()]


def ceiling() -> float:
    """GB/s of a copy."""
    copy = rows("ceilings")[0]
    return float(copy["bytes"] / copy["copy"]["us"] / 1e3)


def time(row: Row, name: str) -> str:
    return f"{row[name]['us']:.{int(row[name]['us'] < 100)}f}" if name in row else ""


def ratio(row: Row, peer: str, name: str = "ours") -> str:
    return f"{row[peer]['us'] / row[name]['us']:.2f}" if peer in row and name in row else ""


def teraflops(row: Row, name: str = "ours") -> str:
    return f"{row['flops'] / row[name]['us'] / 1e6:.1f}"


def rate(row: Row, name: str) -> str:
    return f"{row[name]:.0f}" if name in row else ""


def leads(row: Row) -> list[str]:
    return [f"{row['ours'] / row[peer]:.2f}" for peer in PEERS if peer in row]


def beside_llama(row: Row) -> str:
    """Our tokens/s, and then that over each of llama.cpp's."""
    return f"{rate(row, 'ours')} ({', '.join(leads(row))})" if leads(row) else rate(row, "ours")


def grid(found: list[Row], down: str, across: str, cell: Callable[[Row], str], label: str = "") -> Lines:
    cells = {(row[down], row[across]): cell(row) for row in found}
    columns = dict.fromkeys(row[across] for row in found)
    yield "", *(f"{label}{column}" for column in columns)
    for line in dict.fromkeys(row[down] for row in found):
        yield line, *(cells.get((line, column), "") for column in columns)


@table
def headline() -> Lines:
    peers = [peer for peer in PEERS if any(peer in row for row in rows("whole_models"))]
    yield "Tokens a second", "Ours", *(f"llama.cpp on {PEERS[peer]}" for peer in peers)
    for model, test, label in HEADLINES:
        for row in rows("whole_models", model=model, test=test):
            yield label, rate(row, "ours"), *(rate(row, peer) for peer in peers)


@table
def machine() -> Lines:
    runs: dict[tuple[str, str], list[str]] = {}
    for group, result in RESULTS.items():
        runs.setdefault((result["date"], result["adapter"]["name"].split(" (")[0]), []).append(group)
    yield "Date", "Adapter", "Groups"
    yield from ((*run, ", ".join(f"`{group}`" for group in groups)) for run, groups in runs.items())


@table
def ceilings() -> Lines:
    host = rows("ceilings")[1]
    yield "Measure", "Value"
    yield "Copy bandwidth, read and written", f"{ceiling():.0f} GB/s"
    yield "Host time a dispatch, eager `linear`", f"{host['eager']:.1f} µs"
    yield "Host time a dispatch, replayed by `compile`", f"{host['replay']:.1f} µs"


def _on_each_runtime(row: Row) -> str:
    names = [name for name in ("ours", "dawn") if name in row]
    return ", ".join(f"{time(row, name)} ({ratio(row, 'ggml', name)})" for name in names)


@table
def matmuls() -> Lines:
    found = [row | {"dtype": row["dtype"].upper()} for row in rows("rows") if row["m"] in (1, 8, 16, 64, 512)]
    return grid(found, "dtype", "m", _on_each_runtime, "M=")


@table
def shapes() -> Lines:
    found = [row | {"layer": "↔".join(map(str, row["shape"]))} for row in rows("shapes")]
    return grid(found, "layer", "m", _on_each_runtime, "M=")


@table
def kernels() -> Lines:
    yield "Case", "Ours", "TFLOP/s", "cuBLAS or cuDNN", "Ratio"
    for row in rows("kernels"):
        yield row["case"], time(row, "ours"), teraflops(row), time(row, "torch"), ratio(row, "torch")


@table
def routes() -> Lines:
    names = "naga", "unchecked", "spirv", "dawn"
    yield "Q4_0", *(f"`{name}`" for name in names)
    for row in rows("routes", dtype="q4_0", kernel="default"):
        yield f"M={row['m']}, {row['precision']}", *(time(row, name) for name in names)


def _speeds(group: str) -> list[Row]:
    return [row for row in rows(group) if re.match(r"tg\d|pp\d|\d+ sequences", row["test"])]


@table
def models() -> Lines:
    return grid(_speeds("whole_models"), "test", "model", beside_llama)


@table
def without_dawn() -> Lines:
    found = [row for row in _speeds("whole_models") if "wgpu" in row]
    found = [
        row for row in found if row["test"] in ("tg128", "16 sequences", "pp32", "pp512", "pp512 at 16384")
    ]
    return grid(found, "model", "test", lambda row: rate(row, "wgpu"))


@table
def architectures() -> Lines:
    return grid(_speeds("architectures"), "model", "test", beside_llama)


@table
def latent_and_mamba() -> Lines:
    return grid(_speeds("latent_and_mamba"), "model", "test", beside_llama)


def _by_model(tests: Sequence[str], cell: Callable[[Row], str]) -> Lines:
    return grid([row for row in rows("whole_models") if row["test"] in tests], "test", "model", cell)


@table
def sampling() -> Lines:
    def share(row: Row) -> str:
        return f"{row['ours'] / rows('whole_models', model=row['model'], test='tg128')[0]['ours']:.0%}"

    tests = "top_p=0.9", "top_k=40, a penalty", "a JSON schema", "a wrong draft", "steps with 4 guesses"
    return _by_model(tests, share)


@table
def offload() -> Lines:
    def cell(row: Row) -> str:
        return f"{row['ours']:.0%}" if row["test"] == "hit rate" else beside_llama(row)

    found = [row | {"case": f"{row['model']}, {row['case']}"} for row in rows("memory") if "case" in row]
    return grid(found, "case", "test", cell)


@table
def plans() -> Lines:
    yield "Model", "Context", "Plan", "Peak", "Left after `close`"
    for row in rows("memory"):
        if "plan" in row:
            model = row["model"] + " in 2 GiB" * bool(row["host"])
            yield model, row["context"], *(row[size] >> 20 for size in ("plan", "peak", "overhead"))


@table
def start() -> Lines:
    def figures(row: Row) -> str:
        ours, *peers = (f"{row[who]:.{2 * (row[who] < 50)}f}" for who in ("ours", *PEERS) if who in row)
        return f"{ours} ({', '.join(peers)})" if peers else ours

    return _by_model(("start, s", "cold start, s", "worst stall, s", "memory while loading, MiB"), figures)


@table
def cliffs() -> Lines:
    yield "Model", "Curve", "Points", "Those under 90%"
    for model, curve in dict.fromkeys((row["model"], row["curve"]) for row in rows("sweeps")):
        points = rows("sweeps", model=model, curve=curve)
        slow = (f"{row['size']} ({row['share']:.0%})" for row in points if row.get("share", 1) < 0.9)
        yield model, f"{curve}, {points[0]['size']} to {points[-1]['size']}", len(points), ", ".join(slow)


@table
def lora() -> Lines:
    yield "Case", "Without, tokens/s", "With", "Share"
    for row in rows("adapters"):
        yield row["case"], rate(row, "without"), rate(row, "with"), f"{row['with'] / row['without']:.0%}"


@table
def server() -> Lines:
    measures = [
        "tokens/s",
        *(f"{wait}, {at}" for wait in ("first token", "between tokens") for at in ("median", "p99")),
    ]
    yield "", *measures
    for row in rows("server"):
        yield f"`{row['contender']}`", *(f"{row[name]:.1f}" if name in row else "" for name in measures)


@table
def bandwidths() -> Lines:
    found = [row for row in rows("tensors") if "of_copy" in row and len(row["shape"]) == 2]
    lengths = sorted({row["shape"][1] for row in found})
    yield "Row length", *lengths
    for case, count in Counter(row["case"] for row in found).items():
        if count == 1:  # an elementwise operation, measured at one length
            continue
        cells = {row["shape"][1]: row for row in found if row["case"] == case}
        shares = {
            length: f"{row['of_copy']:.0%} ({row['torch_of_copy']:.0%})" for length, row in cells.items()
        }
        yield case, *(shares.get(length, "") for length in lengths)


@table
def networks() -> Lines:
    yield "Case", "Input", "Ours", "PyTorch", "Ratio"
    for row in rows("tensors"):
        if "of_copy" not in row:
            shape = "×".join(map(str, row["shape"]))
            yield row["case"], shape, rate(row, "us"), rate(row, "torch_us"), f"{row['ratio']:.2f}"


@table
def real() -> Lines:
    yield "Case", "Tokens", "Value"
    yield from ((row["case"], row["tokens"], row["value"]) for row in rows("real"))


def markdown(name: str) -> str:
    heading, *body = TABLES[name]()
    if not body:  # as `tensors` is without PyTorch
        return "This has not been measured.\n"
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in (heading, ["---"] * len(heading), *body))


def main() -> None:
    for name in TABLES:
        print(f"{name}\n{markdown(name)}")
    for page in ROOT / "README.md", *ROOT.glob("docs/*.md"):
        text = SLOT.sub(lambda slot: slot[1] + markdown(slot[2]) + slot[3], page.read_text("utf-8"))
        page.write_text(text, "utf-8")
    plots.time_against_rows(rows("rows", dtype="q4_0"), RESULTS["rows"]["adapter"], ROOT / "docs/rows.png")
    plots.bandwidth(rows("formats"), ceiling(), RESULTS["formats"]["adapter"], ROOT / "docs/formats.png")


if __name__ == "__main__":
    main()
