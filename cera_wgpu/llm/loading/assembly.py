"""From a checkpoint to a plan, and from the plan to an engine on its devices."""

from collections.abc import Sequence

from cera_wgpu.errors import FormatError, LimitError
from cera_wgpu.llm.checkpoint.weights import Residence
from cera_wgpu.llm.generation.drafts import Drafter
from cera_wgpu.llm.generation.engine import Engine
from cera_wgpu.llm.generation.runner import Runner
from cera_wgpu.llm.generation.stage import Stage
from cera_wgpu.llm.loading.placement import Budget, Needs, Share
from cera_wgpu.llm.loading.plan import Plan, budget_of, give_back
from cera_wgpu.llm.loading.sizes import spelled
from cera_wgpu.llm.loading.survey import Recipe, Survey
from cera_wgpu.runtime.device import Device
from cera_wgpu.runtime.staging import Uploads


class Assembly:
    """Plans a model when it is made, and raises if it cannot fit. Only `engine` uploads."""

    def __init__(
        self, recipe: Recipe, devices: Sequence[Device], context: int | None, memory: int | None
    ) -> None:
        self._recipe, self._context, self._memory = recipe, context, memory
        self._trained, self._devices = recipe.checkpoint.config().context, devices
        budgets = [budget_of(device, memory) for device in devices]
        self._place(budgets)
        pairs = zip(devices, self._placement.shares)
        if any(share.on_host and not device.binds_host_memory for device, share in pairs):
            self._devices = [device if device.binds_host_memory else device.on_wgpu for device in devices]
            self._place(budgets)
        self.plan = self._described(rerouted=self._devices is not devices)

    def _place(self, budgets: list[Budget]) -> None:
        survey = self._survey = Survey(self._recipe, self._devices)
        if len(budgets) > len(survey.groups):
            raise FormatError(f"this model can be spread over {len(survey.groups)} devices at most")
        self._longest = self._context or min(self._trained, survey.longest_context or 1)
        if self._longest > survey.longest_context:
            raise LimitError(
                f"a layer's KV cache for a context of {self._longest} exceeds one binding of the device; "
                f"use a context of {survey.longest_context} or less"
            )
        for small in False, True:
            self._scratch = [survey.scratch(index, self._longest, small) for index in range(len(budgets))]
            needs = survey.needs(self._scratch, small)
            context = self._context or needs.default_context(budgets, self._longest)
            self._placement, self._small = needs.place(budgets, context), small
            if self._placement.fits(budgets):
                return
        raise LimitError(self._refusal(needs, budgets))

    def _refusal(self, needs: Needs, budgets: list[Budget]) -> str:
        context, shares = self._placement
        share, budget, device = next(x for x in zip(shares, budgets, self._devices) if not x[0].fits(x[1]))
        if share.device_bytes > budget.device:
            needed, there, where = share.device_bytes, budget.device, device.adapter.name
            where += " even with its weights in host memory" * bool(share.on_host)
        else:
            needed, there, where = share.host_bytes, budget.host, "host memory"
        ways = [f"context={most}" for most in [needs.longest_context(budgets, context)] if most]
        if self._memory and where != "host memory":
            ways.append(f'memory="{-(-max(share.device_bytes for share in shares) >> 20)}MiB"')
        fits = f"It fits with {' or with '.join(ways)}. " * bool(ways)
        hints = ['cache="q8_0"'] * (self._recipe.cache_dtype != "q8_0") + ["quantize=", "a smaller file"]
        return (
            f"with a context of {context} this model needs {spelled(needed)} of {where}, and may take "
            f"{spelled(there)}. {fits}"
            f"It needs less with {', '.join(hints[:-1])} or {hints[-1]}."
        )

    def _layers(self, share: Share) -> range:
        groups = self._survey.groups
        return range(groups[share.parts[0]].start, groups[share.parts[-1]].stop)

    def _described(self, rerouted: bool) -> Plan:
        context, shares = self._placement
        places = tuple(
            (device.adapter.name, f"layers {layers[0]} to {layers[-1]}" if layers else "embedding and head")
            for device, layers in zip(self._devices, map(self._layers, shares))
        )
        host, experts = sum(share.host_bytes for share in shares), sum(share.expert_bytes for share in shares)
        cached = sum(share.cached_bytes for share in shares)
        done = {
            f"the context is {context} tokens and not {self._longest}": context < self._longest,
            f"{spelled(experts)} of experts are in host memory": experts,
            f"the device caches {cached / (experts or 1):.0%} of them": cached,
            f"{spelled(host - experts)} of {'other ' * bool(experts)}weights are in host memory": host
            - experts,
            "steps are short": self._small,
            "wgpu runs it in place of Dawn, which cannot read host memory here": rerouted,
        }
        note = "; ".join(words for words, applies in done.items() if applies)
        return Plan(context, tuple(share.device_bytes for share in shares), host, places, note)

    def engine(self, drafter: Drafter | None) -> Engine:
        self.plan.announce()
        context = self.plan.context
        limits = self._survey.limits(context, self._small)
        self._survey.compile_ahead(context, limits)
        try:
            return Engine(self._runner(), limits, context, drafter, self._trained)
        except LimitError as error:
            cause = str(error)
        give_back(self._devices)  # outside the handler, whose traceback holds what was uploaded
        free = [spelled(size) for device in self._devices if (size := device.memory_free) is not None]
        now = f"and {' and '.join(free)} is free now" if free else "which it did not get"
        raise LimitError(
            f"this model needs {' and '.join(map(spelled, self.plan.device_bytes))} of the GPU's memory, "
            f"{now}; another program may have taken some. Load it again, or with a smaller memory= ({cause})"
        )

    def _runner(self) -> Runner:
        stages, towers, groups = [], [], self._survey.groups
        limits = self._survey.limits(self.plan.context, self._small)
        for device, share, scratch in zip(self._devices, self._placement.shares, self._scratch):
            slots = {layer: count for part, count in share.slots.items() for layer in groups[part]}
            residence = Residence(self._layers(share), 0 in share.parts, share.on_host, slots)
            with Uploads() as uploads:
                network, _, cache, tower = self._recipe.built(device, residence, limits, uploads)
            stages.append(Stage(network, self._layers(share), cache, limits, scratch.buffers))
            towers.append(tower)
        return Runner(stages, limits, towers[0])
