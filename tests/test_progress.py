"""Progress bars on a terminal, in a notebook and in a log file."""

import io
import sys
from unittest.mock import Mock

import pytest

from cera_wgpu.runtime.progress import progress_bar


@pytest.mark.parametrize(("terminal", "hidden"), [(True, False), (True, True), (False, False)])
def test_only_a_terminal_is_written_to(monkeypatch, terminal, hidden):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    with progress_bar(desc="loading", total=2, hidden=hidden) as bar:
        bar.update(2)
    assert "loading: 100%" in stream.getvalue() if terminal and not hidden else not stream.getvalue()


def test_it_is_the_bar_that_tqdm_chooses_for_a_notebook(monkeypatch):
    monkeypatch.setattr("tqdm.auto.tqdm", widget := Mock())
    assert progress_bar(total=2) is widget.return_value
