"""Runs examples/*.py, and the Python blocks of README.md and docs/*.md, from the repository's root.

A page's blocks run in order, in one process. `<!-- not run -->` on the line before a block leaves it out.
What needs the network runs only with --models: examples named llm_*, ray_* or hub_*, and each page that has a
block marked `<!-- needs models -->`, then with those blocks.

tests/released/ has the examples and the manual's blocks of release 0.1.0, which must go on running unchanged.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]
RELEASED = ROOT / "tests/released"
ONLINE = ("llm_", "ray_", "hub_")
IN_TURN = "import runpy, sys; [runpy.run_path(sys.argv.pop(1), run_name='__main__') for _ in sys.argv[1:]]"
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


def scripts(folder: Path, pattern: str, models: bool) -> list[str]:
    return [str(path) for path in sorted(folder.glob(pattern)) if path.name.startswith(ONLINE) == models]


def passes(name: str, arguments: list[str], folder: Path = ROOT) -> bool:
    print("==", name, flush=True)
    return not subprocess.run([sys.executable, *arguments], cwd=folder, stdin=subprocess.DEVNULL).returncode


def released_pass(models: bool) -> bool:
    """In a copy that has the examples' data. Those without a model share a process, and so their kernels."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(shutil.copytree(RELEASED, Path(temporary, "released")))
        shutil.copytree(ROOT / "examples/data", folder / "examples/data")
        paths = scripts(folder, "*/*.py", models)
        if not models:
            return passes("released examples and manual", ["-c", IN_TURN, *paths], folder)
        return all(passes(f"released {Path(path).name}", [path], folder) for path in paths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", action="store_true")
    models = parser.parse_args().models
    jobs = {Path(path): [path] for path in scripts(ROOT, "examples/*.py", models)}
    for page in ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")):
        if code := program(page, models):
            jobs[page] = ["-c", code]
    named = {path.relative_to(ROOT).as_posix(): arguments for path, arguments in jobs.items()}
    failed = [name for name, arguments in named.items() if not passes(name, arguments)]
    if not released_pass(models):
        failed.append("tests/released")
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
