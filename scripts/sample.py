"""A pytest plugin: `--one-in N` keeps every Nth case of each test, in a fixed shuffled order."""

import hashlib
import re
from collections import Counter

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--one-in", type=int, default=1, help="run this share of each test's cases")
    parser.addoption("--sample-seed", default="", help="another seed gives another share")
    parser.addoption("--always", default="^$", help="keep the cases whose names match this pattern")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    step, seed, always = map(config.getoption, ("--one-in", "--sample-seed", "--always"))
    candidates = [item for item in items if not re.search(always, item.nodeid)]
    seen: Counter[str] = Counter()
    dropped = set()
    for item in sorted(candidates, key=lambda item: hashlib.sha256((seed + item.nodeid).encode()).digest()):
        test = item.nodeid.partition("[")[0]
        if seen[test] % step:
            dropped.add(item)
        seen[test] += 1
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]
