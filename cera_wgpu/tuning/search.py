"""The search for a device's best kernels."""

from collections.abc import Callable
from typing import Any


class Report:
    pass


def tune(op: Callable[..., object], /, *args: Any, **kwargs: Any) -> Report:
    raise NotImplementedError
