"""Where a model's layers and weights go, and how long its context is. It works on sizes alone."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from math import inf
from typing import NamedTuple

from cera_wgpu.llm.checkpoint.weights import Kind

SHORTEST_DEFAULT_CONTEXT = 8192
CONTEXT_STEP = 256


class Weight(NamedTuple):
    """A matrix that can lie in host memory."""

    name: str
    nbytes: int
    kind: Kind


@dataclass(frozen=True)
class Part:
    """What has to be on one device: a layer, layers that share a cache, or the embedding and the head."""

    weights: tuple[Weight, ...]
    fixed: Callable[[int], int]  # for a context, the bytes that cannot leave the device, such as the cache
    experts: int = 0  # their number, if they can be cached

    @property
    def expert_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights if weight.kind == "experts")

    def nbytes(self, context: int) -> int:
        return self.fixed(context) + sum(weight.nbytes for weight in self.weights)


class Budget(NamedTuple):
    """What a model may take of a device, and of the host memory that the device can read."""

    device: float = inf
    host: float = 0


@dataclass(frozen=True)
class Share:
    """One device's parts."""

    parts: range
    device_bytes: int
    host_bytes: int = 0
    on_host: frozenset[str] = frozenset()
    slots: Mapping[int, int] = field(default_factory=dict)  # of the caches of experts, by part
    expert_bytes: int = 0  # of those on the host
    cached_bytes: int = 0  # of those caches

    def fits(self, budget: Budget) -> bool:
        return self.device_bytes <= budget.device and self.host_bytes <= budget.host


class Placement(NamedTuple):
    context: int
    shares: list[Share]

    def fits(self, budgets: Sequence[Budget]) -> bool:
        return all(share.fits(budget) for share, budget in zip(self.shares, budgets))


@dataclass(frozen=True)
class Needs:
    """The first part is the embedding and the head, which stay on the first device."""

    parts: Sequence[Part]
    scratch: Callable[[int, int], int]  # for a device's index and a context, what its steps take

    def place(self, budgets: Sequence[Budget], context: int) -> Placement:
        """Returns the best placement with this context. If none fits, it is the one that comes nearest."""
        shares = [
            self._fitted(parts, index, context, budget)
            for index, (parts, budget) in enumerate(zip(self._spread(budgets, context), budgets))
        ]
        return Placement(context, shares)

    def default_context(self, budgets: Sequence[Budget], longest: int) -> int:
        """Returns the longest context with which no weight leaves its device, but no short one."""
        resident = [budget._replace(host=0) for budget in budgets]
        return max(self.longest_context(resident, longest), min(longest, SHORTEST_DEFAULT_CONTEXT))

    def longest_context(self, budgets: Sequence[Budget], longest: int) -> int:
        """Returns the longest context that fits, or 0."""
        contexts = [0, *range(CONTEXT_STEP, longest, CONTEXT_STEP), longest]
        if self.place(budgets, longest).fits(budgets):
            return longest
        too_long = bisect_left(contexts, True, 1, key=lambda c: not self.place(budgets, c).fits(budgets))
        return contexts[too_long - 1]

    def _spread(self, budgets: Sequence[Budget], context: int) -> list[range]:
        """Cuts the parts into a run for each device, so that the fullest device is as empty as it can be."""
        ends = [0, *accumulate(part.nbytes(context) for part in self.parts)]
        room = [min(budget.device, 2.0**60) or 1 for budget in budgets]

        def fullness(index: int, start: int, stop: int) -> float:
            return (ends[stop] - ends[start] + self.scratch(index, context)) / room[index]

        # For each number of parts that the devices so far can take: the worst fullness, and the cuts.
        best: dict[int, tuple[float, tuple[int, ...]]] = {0: (0, (0,))}
        for index in range(len(budgets)):
            stops = range(index + 1, len(ends)) if budgets[index + 1 :] else [len(self.parts)]
            best = {
                stop: min(
                    (max(worst, fullness(index, start, stop)), (*cuts, stop))
                    for start, (worst, cuts) in best.items()
                    if start < stop
                )
                for stop in stops
            }
        return [range(start, stop) for start, stop in pairwise(best[len(self.parts)][1])]

    def _fitted(self, indices: range, device: int, context: int, budget: Budget) -> Share:
        """Moves the experts to the host, and then as few other weights as have to go."""
        parts = {index: self.parts[index] for index in indices}
        size = self.scratch(device, context) + sum(part.nbytes(context) for part in parts.values())
        if size <= budget.device or not budget.host:
            return Share(indices, size)

        # Every layer's experts leave, since a cache serves most of a layer with a part of its memory. Where
        # the host has no room for all of them, the first layers keep theirs.
        hosted, expert_bytes = [], 0
        for index, part in reversed(parts.items()):
            wanted = expert_bytes + part.expert_bytes <= budget.host or size - expert_bytes > budget.device
            if part.expert_bytes and wanted:
                hosted.append(index)
                expert_bytes += part.expert_bytes
        moved = [weight for index in hosted for weight in parts[index].weights if weight.kind == "experts"]
        moved += _covering(list(parts.values()), size - expert_bytes - budget.device)
        host_bytes = sum(weight.nbytes for weight in moved)
        size -= host_bytes

        slots, cached = dict.fromkeys(hosted, 0), 0
        costs = {i: -(-parts[i].expert_bytes // parts[i].experts) for i in hosted if parts[i].experts}
        for count in range(1, max((parts[index].experts for index in costs), default=0)):
            for index, cost in costs.items():
                if (
                    slots[index] == count - 1 < parts[index].experts - 1
                    and size + cached + cost <= budget.device
                ):
                    slots[index], cached = count, cached + cost
        names = frozenset(weight.name for weight in moved)
        return Share(indices, size + cached, host_bytes, names, slots, expert_bytes, cached)


def _covering(parts: list[Part], excess: float) -> list[Weight]:
    """Returns weights other than experts that make up the excess, with little to spare.

    Tables cost nothing on the host. Any other byte costs the same in decoding, so the parts go in order,
    which puts the head first: a prompt needs it for one token only.
    """
    weights = [weight for part in parts for weight in part.weights if weight.kind != "experts"]
    moved = []
    for weight in sorted(weights, key=lambda weight: weight.kind != "table"):
        if excess > 0:
            moved.append(weight)
            excess -= weight.nbytes
    for weight in sorted(moved, key=lambda weight: (weight.kind == "table", -weight.nbytes)):
        if weight.nbytes <= -excess:
            moved.remove(weight)
            excess += weight.nbytes
    return moved
