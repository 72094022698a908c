"""Runs examples/*.py, and the Python blocks of README.md and docs/*.md, from the repository's root.

A page's blocks run in order, in one process. `<!-- not run -->` on the line before a block leaves it out.
What needs the network runs only with --models: examples named llm_*, ray_* or hub_*, and each page that has a
block marked `<!-- needs models -->`, then with those blocks.
"""

import argparse
import re
import subprocess
import sys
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


def passes(name: str, arguments: list[str]) -> bool:
    print("==", name, flush=True)
    return not subprocess.run([sys.executable, *arguments], cwd=ROOT, stdin=subprocess.DEVNULL).returncode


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
