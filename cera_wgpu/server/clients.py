"""What the server remembers between requests."""

import logging
import secrets
import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

STORED_BYTES = 32 << 20  # for each key
STORED_ITEMS = 4096
MOST_LOGGED = 1024


class Store:
    """Values by id. When it is full, the one that was unused longest is forgotten. Any thread may use it."""

    def __init__(self) -> None:
        self._values: OrderedDict[str, tuple[Any, int]] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def put(self, id: str, value: Any, size: int) -> None:
        with self._lock:
            self._values[id] = value, size
            self._bytes += size
            while self._bytes > STORED_BYTES or len(self._values) > STORED_ITEMS:
                self._bytes -= self._values.popitem(last=False)[1][1]

    def get(self, id: str) -> Any:
        """Returns the value, or None."""
        with self._lock:
            if id not in self._values:
                return None
            self._values.move_to_end(id)
            return self._values[id][0]

    def delete(self, id: str) -> None:
        with self._lock:
            self._bytes -= self._values.pop(id, (None, 0))[1]


@dataclass(frozen=True)
class Client:
    """All who use one API key. They share cached pages and stored responses, and no one else does."""

    logged: set[str]  # shared by all clients
    store: Store = field(default_factory=Store)
    salt: str = field(default_factory=secrets.token_hex)  # so that two applications can share a model

    def log_ignored(self, kind: str, name: object) -> None:
        """Logs that a part of a request was left out, the first time that it is."""
        what = f"{kind} {name!r:.80}"
        if what not in self.logged and len(self.logged) < MOST_LOGGED:
            self.logged.add(what)
            logging.getLogger("cera_wgpu").warning("the server ignores the %s", what)
