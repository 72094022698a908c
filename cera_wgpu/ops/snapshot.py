"""What the arguments of a compiled function hold, so that a change to them is noticed."""

import array
import io
import pickle
import random
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import setitem
from types import (
    CellType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from cera_wgpu.errors import Error
from cera_wgpu.formats import host
from cera_wgpu.tensor import Tensor

PLAIN = (int, float, complex, str, bytes, np.generic, type(None))
# Their objects, such as a logger or a KVCache, change in ways that no recording depends on.
OPAQUE_PACKAGES = sys.stdlib_module_names | {"cera_wgpu"}
CONTAINERS = (SimpleNamespace, Namespace, Mapping, Sequence)  # which are looked into, whoever made them


def is_array(value: object) -> bool:
    return hasattr(type(value), "__array__") and not isinstance(value, np.generic)


class Snapshot:
    """The contents of a value, through its containers and attributes.

    Two snapshots have the same `state` if they hold equal numbers, text and arrays, and the same Tensors.
    """

    def __init__(self, value: object) -> None:
        self.state: list[object] = []
        self.has_iterator = False  # whose place can be neither seen nor put back
        self._undo: list[Callable[[], object]] = []
        self._places: dict[int, int] = {}
        self._held: list[object] = []  # so that no id is used again
        waiting = [value]
        while waiting:
            waiting += self._visit(waiting.pop())

    def restore(self) -> None:
        """Puts back what the containers, attributes and NumPy arrays held."""
        for undo in self._undo:
            undo()

    def _visit(self, value: Any) -> list[object]:
        """Adds a value to the state, and returns the values inside it."""
        if isinstance(value, PLAIN):
            self.state.append((type(value), repr(value)))
            return []
        if id(value) in self._places:
            self.state.append(self._places[id(value)])
            return []
        self._places[id(value)] = len(self.state)
        self._held.append(value)
        if is_array(value) and not isinstance(value, Tensor):
            with suppress(Error):  # what is not numbers, such as a table of text, counts as any object
                self._visit_array(value)
                return []
        parts = self._parts(value)
        self.state.append(("id", id(value)) if parts is None else (type(value), len(parts)))
        return parts or []

    def _visit_array(self, value: Any) -> None:
        values = value if isinstance(value, np.ndarray) else host.numbers(value)
        data = values.tobytes()
        self.state.append((values.dtype, values.shape, data))
        if values.flags.writeable and not values.dtype.hasobject:
            self._undo.append(lambda: np.copyto(values, np.ndarray(values.shape, values.dtype, data)))

    def _parts(self, value: Any) -> list[object] | None:
        """Returns None for an object that counts by its identity."""
        if isinstance(value, dict):
            self._undo += value.clear, partial(value.update, dict(value))
            return [*value, *value.values()]
        if isinstance(value, list | deque | set):
            refill = value.update if isinstance(value, set) else value.extend
            self._undo += value.clear, partial(refill, list(value))
            return list(value)
        if isinstance(value, tuple | frozenset):
            return list(value)
        if isinstance(value, MappingProxyType):
            return [*value, *value.values()]
        if isinstance(value, bytearray | array.array):
            self._undo.append(partial(setitem, value, slice(None), value[:]))
            return [bytes(value)]
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self.has_iterator = True
            return None
        if (random_state := self._random_state(value)) is not None:
            return [random_state]
        if isinstance(value, FunctionType):
            return [id(value), value.__defaults__, value.__kwdefaults__, *(value.__closure__ or ())]
        if isinstance(value, CellType):
            with suppress(ValueError):  # it is empty
                self._undo.append(partial(setattr, value, "cell_contents", value.cell_contents))
                return [value.cell_contents]
        if isinstance(value, MethodType):
            return [id(value.__func__), value.__self__]
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, type):
            return None if _is_opaque(value) else [id(value), *value.__bases__, *self._class_data(value)]
        if isinstance(value, ModuleType) or (_is_opaque(type(value)) and not isinstance(value, CONTAINERS)):
            return None
        parts: list[object] = [vars(value)] if hasattr(value, "__dict__") else []
        for base in type(value).__mro__:
            for name in vars(base) if "__slots__" in vars(base) else ():
                if isinstance(slot := vars(base)[name], MemberDescriptorType) and hasattr(value, name):
                    parts.append(getattr(value, name))
                    self._undo.append(partial(slot.__set__, value, parts[-1]))
        return [type(value), *parts] if parts else None

    def _class_data(self, kind: type) -> Iterator[object]:
        for name, value in vars(kind).items():
            if not name.startswith("_") and not hasattr(value, "__get__"):
                self._undo.append(partial(_put_back, kind, name, value))
                yield value

    def _random_state(self, value: object) -> bytes | None:
        """Returns None for what is no random number generator."""
        if isinstance(value, np.random.Generator):
            self._undo.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
            return pickle.dumps(value.bit_generator.state)
        if isinstance(value, np.random.RandomState):
            self._undo.append(partial(value.set_state, value.get_state()))
            return pickle.dumps(value.get_state())
        if type(value) is random.Random:
            self._undo.append(partial(value.setstate, value.getstate()))
            return pickle.dumps(value.getstate())
        return None


def _is_opaque(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in OPAQUE_PACKAGES


def _put_back(kind: type, name: str, value: object) -> None:
    if vars(kind).get(name) is not value:  # an Enum refuses even the same value
        setattr(kind, name, value)
