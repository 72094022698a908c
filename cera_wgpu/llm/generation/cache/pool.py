"""The KV cache's pages: who uses each, and which tokens it holds for whoever comes next."""

from collections import OrderedDict
from collections.abc import Callable, Hashable

from cera_wgpu.llm.generation.block_table import BlockTable, Page


class PagePool:
    """A page that nobody uses keeps its content until it is needed, the least recently used one first.

    The `listeners` hear when a page forgets all but so many of its tokens.
    """

    def __init__(self, count: int, size: int) -> None:
        self.count, self.size = count, size
        self.listeners: list[Callable[[Page, int], None]] = []
        self._root = Page(-1)
        self._empty = [Page(number) for number in reversed(range(count))]
        self._idle: dict[Page, None] = OrderedDict()  # a page always comes before its parent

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
            siblings = page.parent.children[page.label]
            siblings.remove(page)
            if not siblings:
                del page.parent.children[page.label]
            page.parent = None
        del page.tokens[length:]
        for forget in self.listeners:
            forget(page, length)

    def publish(self, table: BlockTable, ids: list[int], stop: int) -> None:
        """Notes that a sequence's pages now also hold its ids up to `stop`."""
        pages, start, table.published = table.pages, table.published, stop
        for index in range(start // self.size, -(-stop // self.size)):
            page = pages[index]
            page.tokens = ids[index * self.size : min((index + 1) * self.size, stop)]
            if not page.parent:
                page.parent = pages[index - 1] if index else self._root
                page.label = table.key, page.tokens[0]
                page.parent.children.setdefault(page.label, []).append(page)

    def match(self, ids: list[int], key: Hashable) -> list[dict[Page, int]]:
        """Returns the cached pages for each place in a block table, with how many of the ids each has."""
        levels, parents = [], [self._root]
        for start in range(0, len(ids), self.size):
            wanted = ids[start : start + self.size]
            shared = {
                page: len(wanted) if page.tokens == wanted else _common(page.tokens, wanted)
                for parent in parents
                for page in parent.children.get((key, wanted[0]), ())
            }
            if not shared:
                break
            levels.append(shared)
            parents = [page for page, count in shared.items() if count == self.size]
        return levels


def _common(a: list[int], b: list[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))
