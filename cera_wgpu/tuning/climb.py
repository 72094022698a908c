"""The search for one problem's best kernel: from the best so far to its neighbours, until none is faster."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from statistics import median
from typing import Any

from cera_wgpu.errors import CompileError, LimitError
from cera_wgpu.planning import stored
from cera_wgpu.planning.attention_defaults import AttentionProblem
from cera_wgpu.planning.problem import Problem
from cera_wgpu.planning.space import AnyChoice, Space
from cera_wgpu.runtime.device import Device
from cera_wgpu.tuning.attention_workload import attention_workload
from cera_wgpu.tuning.report import Result, describe
from cera_wgpu.tuning.timing import Contender, beats, duel
from cera_wgpu.tuning.workload import MatmulWorkload, Workload

SCREEN, FINAL = 3, 9  # pairs of samples
HOPELESS = 1.3  # times the best, in a first pair

_WORKLOADS: dict[type, Callable[[Any, Device], Workload]] = {
    Problem: MatmulWorkload,
    AttentionProblem: attention_workload,
}


class Climb:
    """A hill climb through one Space."""

    def __init__(self, space: Space[Any], device: Device, deadline: float, tick: Callable[[], None]) -> None:
        self.result, self._table = Result(space.name), stored.table(device)
        self._deadline, self._tick = deadline, tick
        self._workload = _WORKLOADS[type(space.problem)](space.problem, device)
        self._space = stored.space_of(self._workload.problem, device.profile)  # whose form can differ
        self._seen: set[AnyChoice] = set()
        self._best: Contender | None = None
        self._ranking: list[tuple[float, AnyChoice]] = []  # of those whose neighbours are still to be tried
        self._best_cost = 1.0  # as a multiple of the first contender's time

    def run(self) -> AnyChoice | None:
        """The winner, or None if the default stays."""
        space, routes = self._space, self._table.routes
        default = self._try(first := next(space.seeds()))
        if earlier := self._table.choose(space.problem, space.device):  # even with no time left, to keep it
            self._try(earlier)
        for route in routes[1:]:
            if self._in_time() and (other := self._try(replace(first, route=route))) and default:
                self.result.routes[route] = median(a / b for a, b in duel(other, default, SCREEN))
        self._try_all(space.seeds())
        while self._ranking and self._in_time():
            cost, centre = min(self._ranking, key=lambda entry: entry[0])
            self._ranking.remove((cost, centre))
            best = self._best
            self._try_all(space.neighbours(centre, routes), until_better=True)
            if self._best is not best:
                self._ranking.append((cost, centre))
        return self._verdict(default)

    def _in_time(self) -> bool:
        self._tick()
        return time.perf_counter() < self._deadline

    def _try_all(self, choices: Iterable[AnyChoice], until_better: bool = False) -> None:
        best = self._best
        for choice in choices:
            if not self._in_time() or (until_better and self._best is not best):
                return
            self._try(choice)

    def _try(self, choice: AnyChoice) -> Contender | None:
        choice = replace(choice, route=choice.route or self._table.routes[0])
        if choice in self._seen:
            return None
        self._seen.add(choice)
        self.result.tried += 1
        try:
            contender = Contender(self._workload, choice)
            excess = contender.excess()
        except (CompileError, LimitError) as error:
            self.result.excluded[describe(choice)] = " ".join(str(error).split())
            return None
        if excess > 1:
            self.result.excluded[describe(choice)] = f"wrong: its error is {excess:.3g} times the bound"
            return None
        self._rank(contender)
        return contender

    def _rank(self, contender: Contender) -> None:
        """Clocks drift, so a time counts only beside the best's, taken at the same moment."""
        if self._best is None:
            contender.settle(self._deadline)
            self._best, ratio = contender, 1.0
        else:
            pairs = duel(contender, self._best, 1)
            if pairs[0][0] < HOPELESS * pairs[0][1]:
                pairs += duel(contender, self._best, SCREEN - 1)
            ratio = median(a / b for a, b in pairs)
            if beats(pairs):
                self._best, self._best_cost, ratio = contender, self._best_cost * ratio, 1.0
        self._ranking.append((self._best_cost * ratio, contender.choice))

    def _verdict(self, default: Contender | None) -> AnyChoice | None:
        """Samples afresh, since the best of many is also the luckiest."""
        best, result = self._best, self.result
        if best is None:
            return None
        best.settle(time.perf_counter() + 1)
        if default is None or default is best:
            result.seconds, won = best.seconds(), default is None
            result.default_seconds = result.seconds if default else None
        else:
            pairs = duel(best, default, FINAL)
            seconds, result.default_seconds = (median(times) for times in zip(*pairs))
            won = beats(pairs, spare=1)
            result.seconds = seconds if won else result.default_seconds
        if result.default_seconds:
            ratios = {self._table.routes[0]: 1.0, **result.routes}
            result.routes = {route: ratio * result.default_seconds for route, ratio in ratios.items()}
        result.winner = describe(best.choice) if won else None
        return best.choice if won else None
