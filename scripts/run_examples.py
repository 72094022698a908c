"""Runs examples/*.py, and the Python blocks of README.md and docs/*.md, from the repository's root.

A page's blocks run in order, in one process. `<!-- not run -->` on the line before a block leaves it out.
What needs the network runs only with --models: examples named llm_*, ray_* or hub_*, and each page that has a
block marked `<!-- needs models -->`, then with those blocks.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]
ONLINE = ("llm_", "ray_", "hub_")
BLOCK = re.compile(r"^(?: *<!-- (not run|needs models) -->\n)?( *)```python\n(.*?)^\2```", re.M | re.S)


def program(page: Path, models: bool) -> str:
    """The page's blocks, each on its own lines, so that a traceback gives the page's line numbers."""
    text, code = page.read_text("utf-8"), ""
    blocks = list(BLOCK.finditer(text))
    if models and not any(block[1] == "needs models" for block in blocks):
        return ""
    for block in blocks:
        if block[1] is None or (models and block[1] == "needs models"):
            code += "\n" * (text.count("\n", 0, block.start(3)) - code.count("\n")) + textwrap.dedent(
                block[3]
            )
    return code


def local_ray(home: Path) -> dict[str, str]:
    """Returns the variables that keep Ray on the loopback address, and give it time on a slow machine.

    Even with its statistics off, Ray asks the clouds' metadata services where it runs, unless the home folder
    has a cluster's settings.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    caches = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    off = dict.fromkeys(["RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"], "0")
    patient = {f"RAY_SERVE_PROXY_{kind}_CHECK_TIMEOUT_S": "60" for kind in ("READY", "HEALTH")}
    return {"HOME": str(home), "XDG_CACHE_HOME": caches, **off, **patient}


def passes(name: str, arguments: list[str]) -> bool:
    print("==", name, flush=True)
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | (local_ray(Path(home)) if name.startswith("examples/ray_") else {})
        command = [sys.executable, *arguments]
        return not subprocess.run(command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", action="store_true")
    models = parser.parse_args().models
    examples = sorted(ROOT.glob("examples/*.py"))
    jobs = {path: [str(path)] for path in examples if path.name.startswith(ONLINE) == models}
    for page in ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")):
        if code := program(page, models):
            jobs[page] = ["-c", code]
    named = {path.relative_to(ROOT).as_posix(): arguments for path, arguments in jobs.items()}
    failed = [name for name, arguments in named.items() if not passes(name, arguments)]
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
