"""The books of a table whose rows each hold a state after some tokens of a page."""

from collections import OrderedDict
from collections.abc import Container, Mapping

from cera_wgpu.llm.generation.pages import Page


class StateRows:
    """A row keeps its state until it is needed, the least recently used one first."""

    def __init__(self, rows: range) -> None:
        self._owners: OrderedDict[int, tuple[Page, int] | None] = OrderedDict.fromkeys(rows)
        self._rows: dict[Page, dict[int, int]] = {}

    def of(self, page: Page) -> Mapping[int, int]:
        """Returns a page's rows, by the number of its tokens that their states come after."""
        return self._rows.get(page, {})

    def use(self, page: Page, end: int) -> int:
        self._owners.move_to_end(row := self._rows[page][end])
        return row

    def take(self, held: Container[int | None]) -> int | None:
        """Returns a row to overwrite, unless all are `held`."""
        row = next((row for row in self._owners if row not in held), None)
        if row is not None:
            self.free(row)
            self._owners.move_to_end(row)
        return row

    def tie(self, row: int, page: Page, end: int) -> None:
        """Notes that a row that was taken has the state after the first `end` tokens of a page."""
        if end in self.of(page):
            self.free(self._rows[page][end])
        self._rows.setdefault(page, {})[end], self._owners[row] = row, (page, end)
        self._owners.move_to_end(row)

    def free(self, row: int) -> None:
        if owner := self._owners[row]:
            del self._rows[owner[0]][owner[1]]
        self._owners[row] = None
        self._owners.move_to_end(row, last=False)

    def forget(self, page: Page, length: int) -> None:
        for row in [row for end, row in self.of(page).items() if end > length]:
            self.free(row)
