"""Progress bars: a line on a terminal, a widget in a notebook, and nothing in a log file."""

from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from tqdm import tqdm

Bar: TypeAlias = "tqdm[Any]"


def progress_bar(*, hidden: bool = False, **options: Any) -> Bar:
    """Takes tqdm's options."""
    from tqdm.auto import tqdm  # only now, because in a notebook this imports the widgets

    return tqdm(disable=hidden or None, **options)
