"""A page of the KV cache, and the pages that one sequence holds."""

import sys
from collections.abc import Hashable
from dataclasses import dataclass, field


@dataclass(eq=False, repr=False, slots=True)
class Page:
    """Pages whose tokens are known form a tree, where a path from the root spells a sequence's start."""

    number: int
    users: int = 0
    tokens: list[int] = field(default_factory=list)
    parent: "Page | None" = None
    children: dict[Hashable, list["Page"]] = field(default_factory=dict)  # by their labels
    label: Hashable = None  # the cache key and the first token

    def path(self) -> list["Page"]:
        """Returns the pages from the root to this one."""
        pages, page = [], self
        while page.parent:
            pages.append(page)
            page = page.parent
        return pages[::-1]


@dataclass(slots=True)
class BlockTable:
    """A running sequence's pages, in order. They are shared only with tables of an equal `key`."""

    key: Hashable = None
    position_offset: int = 0
    limit: int = sys.maxsize  # the length beyond which the sequence needs another key, and so other pages
    pages: list[Page] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)  # of those pages
    published: int = 0  # the tokens that other sequences can find
