"""The books of the KV cache's pages: who uses each, and which tokens it holds for whoever comes next."""

from collections import OrderedDict
from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(eq=False, repr=False, slots=True)
class Page:
    """Pages whose tokens are known form a tree, where a path from the root spells a sequence's start."""

    number: int
    users: int = 0
    tokens: list[int] = field(default_factory=list)
    parent: "Page | None" = None
    children: dict[int, list["Page"]] = field(default_factory=dict)  # by their first token
    states: dict[int, int] = field(default_factory=dict)  # the row of the final state after so many tokens
    written: int = -1  # the last step that was to write it


class Match(NamedTuple):
    """The longest cached start of some ids."""

    pages: list[Page]  # the last one may match only in part
    length: int


class PagePool:
    """A page that nobody uses keeps its content until it is needed, the least recently used one first."""

    def __init__(self, count: int, size: int, state_rows: range) -> None:
        self.count, self.size = count, size
        self._root = Page(-1)
        self._empty = [Page(number) for number in reversed(range(count))]
        self._idle: dict[Page, None] = OrderedDict()  # a page always comes before its parent
        self._states: dict[int, tuple[Page, int] | None] = OrderedDict.fromkeys(state_rows)

    @property
    def available(self) -> int:
        """The number of pages that nobody uses."""
        return len(self._empty) + len(self._idle)

    def allocate(self) -> Page:
        page = self._empty.pop() if self._empty else next(iter(self._idle))
        self.acquire(page)
        self.truncate(page, 0)
        return page

    def acquire(self, page: Page) -> None:
        page.users += 1
        self._idle.pop(page, None)

    def release(self, pages: list[Page]) -> None:
        for page in reversed(pages):
            page.users -= 1
            if not page.users and page.tokens:
                self._idle[page] = None
            elif not page.users:
                self._empty.append(page)

    def truncate(self, page: Page, length: int) -> None:
        """Forgets all but the first tokens of a page that has no children."""
        if page.parent and not length:
            siblings = page.parent.children[page.tokens[0]]
            siblings.remove(page)
            if not siblings:
                del page.parent.children[page.tokens[0]]
            page.parent = None
        del page.tokens[length:]
        for end in [end for end in page.states if end > length]:
            self._states[page.states.pop(end)] = None

    def publish(self, pages: list[Page], ids: list[int], start: int, stop: int) -> None:
        """Notes that a sequence's pages now also hold its ids from `start` to `stop`."""
        for index in range(start // self.size, -(-stop // self.size)):
            page = pages[index]
            page.tokens = ids[index * self.size : min((index + 1) * self.size, stop)]
            if not page.parent:
                page.parent = pages[index - 1] if index else self._root
                page.parent.children.setdefault(page.tokens[0], []).append(page)

    def match(self, ids: list[int]) -> Match:
        best, length, parents = self._root, 0, [self._root]
        for start in range(0, len(ids), self.size):
            wanted = ids[start : start + self.size]
            shared = {
                page: len(wanted) if page.tokens == wanted else _common(page.tokens, wanted)
                for parent in parents
                for page in parent.children.get(wanted[0], ())
            }
            if not shared:
                break
            best = max(shared, key=lambda page: (shared[page], shared[page] in page.states))
            length = start + shared[best]
            parents = [page for page, count in shared.items() if count == self.size]
        path = []
        while best.parent:
            path.append(best)
            best = best.parent
        return Match(path[::-1], length)

    def state_of(self, page: Page, end: int) -> int | None:
        """Returns the row that holds the final state after the first `end` tokens of a page, if one does."""
        if (row := page.states.get(end)) is not None:
            self._states[row] = self._states.pop(row)
        return row

    def new_state(self, page: Page, end: int, held: Container[int | None]) -> int:
        """Returns a row for that state. The rows that are `held` keep theirs."""
        row = next(row for row in self._states if row not in held)
        if owner := self._states.pop(row):
            del owner[0].states[owner[1]]
        if (earlier := page.states.get(end)) is not None:
            self._states[earlier] = None
        page.states[end], self._states[row] = row, (page, end)
        return row


def _common(a: list[int], b: list[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))
