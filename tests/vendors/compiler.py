"""What a stand-in GPU's compiler makes of a kernel, as statistics_layer.c reports it."""

import hashlib
import json
import os
import re
from pathlib import Path
from unittest.mock import patch

import cera_wgpu as cw
from cera_wgpu.errors import CompileError
from cera_wgpu.runtime.folder import cache_folder, write_atomically

# Each driver's names for a figure.
NAMES = {
    "spills": "Spilled VGPRs|Spill Count|Spills|Spills to memory|STP Count",
    "scratch": "Scratch size|Scratch Memory Size|Scratch|SLM size",
    "registers": "VGPRs|GPRs|Number of GPRs|Registers used|Max live registers",
    "waves": "Subgroups per SIMD",
    "subgroup": "Subgroup size",
}
LABEL = re.compile(r"^\s*(?:block\S* (?:\d+ )?)?(BB\d+|LABEL\d+|L\d+|l\d+)\b.*[:{]")
PACKED, FMA = re.compile(r"wmma|dpas|hmma|dot4|dp4a|idp4"), re.compile(r"fma|\bmad\b")


def open_device(route):
    """Nothing executes, so a probe that compiles is taken to pass."""
    with patch("cera_wgpu.runtime.probes._writes_ones", return_value=True):
        return cw.Device(route=route)


def statistics(device, kernel):
    """Returns the figures of NAMES and `loop`, or else `error`. They are cached by the shader's text."""
    source, output = device.pipelines.source_of(kernel), os.environ["STATISTICS"]
    key = repr((source.code, device.adapter, device.stream.backend.package.__version__))
    path = cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"
    if not path.exists():
        Path(f"{output}.tsv").unlink(missing_ok=True)
        try:
            device.pipelines.compiler.compile(source, device.pipelines.route)
        except CompileError as error:
            return {"error": str(error)}
        figures = {"loop": _main_loop(Path(f"{output}.asm").read_text(errors="replace"))}
        for name, value in (line.split("\t") for line in Path(f"{output}.tsv").read_text().splitlines()):
            figures |= {ours: int(value) for ours, names in NAMES.items() if re.fullmatch(names, name, re.I)}
        write_atomically(path, json.dumps(figures).encode())
    return json.loads(path.read_bytes())


def _main_loop(assembly):
    """Counts the instructions of the loop that multiplies most, from its label to the jump back."""
    labels, products, loops = {}, [0], [(0, 0)]
    for line in assembly.splitlines():
        if label := LABEL.match(line):
            labels[label[1]] = len(products) - 1
        elif re.match(r"\s*(?!START|END|\}|\[)[\w(@]", line):
            products.append(products[-1] + 1000 * bool(PACKED.search(line)) + bool(FMA.search(line)))
            starts = (labels[word] for word in re.findall(r"\w+", line) if word in labels)
            loops += [(products[-1] - products[start], len(products) - 1 - start) for start in starts]
    return max(loops)[1]
