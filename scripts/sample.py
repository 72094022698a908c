"""A pytest plugin: `--one-in N` keeps every Nth case, in a fixed shuffled order."""

import hashlib
import re

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--one-in", type=int, default=1, help="run this share of each test's cases")
    parser.addoption("--sample-seed", default="", help="another seed gives another share")
    parser.addoption("--always", default="^$", help="keep the cases whose names match this pattern")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    step, seed, always = map(config.getoption, ("--one-in", "--sample-seed", "--always"))
    candidates = [item for item in items if not re.search(always, item.nodeid)]

    def place(item: pytest.Item) -> list[bytes]:
        """A test's cases stay together, so that each test gets its share."""
        return [hashlib.sha256((seed + name).encode()).digest() for name in item.nodeid.partition("[")]

    dropped = set(candidates) - set(sorted(candidates, key=place)[::step])
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]
