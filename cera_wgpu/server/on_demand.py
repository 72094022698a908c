"""Models that may not fit together, so that one is closed to make room for another."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

from cera_wgpu.server.errors import Refusal, refusal
from cera_wgpu.server.models import AnyModel, Models, summary

logger = logging.getLogger("cera_wgpu")


class Source(NamedTuple):
    load: Callable[[], AnyModel]
    device_bytes: Sequence[int]  # as in its Plan


def fit(sizes: Iterable[Sequence[int]], room: Sequence[float]) -> bool:
    """Returns whether models fit together. Each size, and the room, has the bytes of each device."""
    return all(sum(taken) <= most for most, *taken in zip_longest(room, *sizes, fillvalue=0))


@dataclass
class _Stay:
    """One model from its loading to its closing, and the requests that use it or wait for it."""

    loading: "asyncio.Task[Refusal | None] | None" = None
    users: int = 0
    idle: asyncio.Event = field(default_factory=asyncio.Event)


class OnDemand(Models):
    """A model is closed only after its last request, and later ones wait until it is loaded again.

    So no reply is cut off, and a busy model cannot keep another out for ever.
    """

    def __init__(self, sources: Mapping[str, Source], room: Sequence[float]) -> None:
        """Loads each model once, so that a fault shows now. The first ones stay loaded."""
        self._sources, self._room, self._turn = sources, room, asyncio.Lock()
        self._stays = OrderedDict[str, _Stay]()  # the one that was used last is last
        self._models, summaries = {}, {}
        for name in reversed(list(sources)):
            for other in self._in_the_way_of(name):
                del self._stays[other]
                self._models.pop(other).close()
            self._models[name], self._stays[name] = sources[name].load(), _Stay()
            summaries[name] = summary(self._models[name])
        self._list({name: summaries[name] for name in sources})

    @asynccontextmanager
    async def using(self, name: str) -> AsyncIterator[AnyModel]:
        if name not in self._stays:
            self._stays[name] = _Stay(asyncio.create_task(self._load(name)))
        stay = self._stays[name]
        stay.users += 1
        stay.idle.clear()
        try:
            if stay.loading and (failure := await asyncio.shield(stay.loading)):
                raise failure
            async with super().using(name) as model:
                yield model
        finally:
            stay.users -= 1
            if not stay.users:
                stay.idle.set()
            if self._stays.get(name) is stay:
                self._stays.move_to_end(name)

    async def _load(self, name: str) -> Refusal | None:
        async with self._turn:
            if not self._stays[name].users:  # they have left meanwhile
                del self._stays[name]
                return None
            try:
                leaving = {other: self._stays.pop(other) for other in self._in_the_way_of(name)}
                for other, stay in leaving.items():
                    if stay.users:
                        await stay.idle.wait()
                    logger.info("closing %s, to make room for %s", other, name)
                    await asyncio.to_thread(self._models.pop(other).close)
                self._models[name] = await asyncio.to_thread(self._sources[name].load)
            except Exception as error:
                del self._stays[name]  # so the next request tries again
                cause = error if isinstance(error, OSError) else refusal(error)
                logger.error("%s", message := f"{name} could not be loaded: {cause}")
                return Refusal(503, message)
        return None

    def _in_the_way_of(self, name: str) -> list[str]:
        """Keeps as many as fit: first those in use, and then those that were used last."""
        kept, others = [self._sources[name].device_bytes], []
        loaded = [other for other in reversed(self._stays) if other in self._models]
        for other in sorted(loaded, key=lambda other: not self._stays[other].users):
            if fit([*kept, size := self._sources[other].device_bytes], self._room):
                kept.append(size)
            else:
                others.append(other)
        return others[::-1]
