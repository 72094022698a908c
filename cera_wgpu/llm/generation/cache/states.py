"""Tables whose rows each hold a state after some tokens of a page."""

from collections import OrderedDict
from collections.abc import Container, Mapping

from cera_wgpu.llm.generation.block_table import Page
from cera_wgpu.llm.generation.cache.manager import Manager, Prefix
from cera_wgpu.llm.generation.sequence import Sequence
from cera_wgpu.llm.generation.step import Limits, Step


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

    def take(self, held: Container[int]) -> int | None:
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


class FinalStates(Manager):
    """Keeps the states after prompts' last tokens, so that a prompt that is cached whole computes nothing."""

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self._rows = StateRows(limits.kept_rows)
        self.held: dict[Sequence, int] = {}  # the rows from which sequences have yet to draw

    def match(self, sequence: Sequence, page: Page, before: int, end: int) -> int:
        return end - (before + end == len(sequence.ids) and end not in self._rows.of(page))

    def reserve(self, sequence: Sequence, prefix: Prefix, others: int, step: Step) -> None:
        if prefix.length == len(sequence.ids):
            self.held[sequence] = self._rows.use(prefix.pages[-1], prefix.end)

    def keep(self, sequence: Sequence) -> int:
        """Returns the row that a step is to write a prompt's final state to."""
        row = self._rows.take(set(self.held.values()))
        assert row is not None  # there are more rows than running sequences
        self._rows.tie(row, sequence.table.pages[-1], (len(sequence.ids) - 1) % self.size + 1)
        self.held[sequence] = row
        return row

    def free(self, sequence: Sequence) -> None:
        self.held.pop(sequence, None)

    def forget(self, page: Page, length: int) -> None:
        self._rows.forget(page, length)
