"""Errors that depend on values which only the device has."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from cera_wgpu.errors import LimitError
from cera_wgpu.runtime.executor import recorder
from cera_wgpu.tensor import Tensor

_collected: ContextVar[list[tuple[Tensor, str]] | None] = ContextVar("collected", default=None)


def require(condition: Tensor, message: str) -> None:
    """Waits for a bool Tensor, and raises a LimitError unless all of it is true.

    Nothing can be read while a function is recorded, so `compile` checks the condition after each replay.
    """
    if not recorder.get():
        if not condition.numpy().all():
            raise LimitError(message)
    elif (conditions := _collected.get()) is not None:
        conditions.append((condition, message))


@contextmanager
def collecting() -> Iterator[list[tuple[Tensor, str]]]:
    """Gives a list that receives the arguments of each `require` that is recorded in the block."""
    conditions: list[tuple[Tensor, str]] = []
    token = _collected.set(conditions)
    try:
        yield conditions
    finally:
        _collected.reset(token)
