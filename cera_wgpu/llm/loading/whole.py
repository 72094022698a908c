"""Planning for a network that has no cache and stays on one device, such as an encoder."""

from collections.abc import Callable
from typing import NamedTuple

from cera_wgpu.errors import LimitError
from cera_wgpu.llm.checkpoint.weights import Residence, Weights
from cera_wgpu.llm.loading.placement import Needs, Part, Weight
from cera_wgpu.llm.loading.plan import Plan, budget_of
from cera_wgpu.llm.loading.sizes import spelled
from cera_wgpu.llm.loading.survey import derived_bytes, scratch_of
from cera_wgpu.runtime.ahead import Trace


class Fit(NamedTuple):
    plan: Plan
    residence: Residence
    step_tokens: int


def fit(dry: Weights, step: Callable[[int], object], tokens: int, context: int, memory: int | None) -> Fit:
    """Shortens the steps, to one text at the least, and then moves weights to the host until the rest fits.

    `step(tokens)` makes the calls of the largest step, on a network that `dry` built without memory.
    """
    device, budget = dry.device, budget_of(dry.device, memory)
    sizes = [sum(device.footprint(shard.size) for shard in each.tensor.shards) for each in dry.handed_out]
    movable = tuple(
        Weight(each.name, size, each.kind) for each, size in zip(dry.handed_out, sizes) if each.kind
    )

    def needs(tokens: int) -> Needs:
        # A recorded step keeps its own buffers, beside those of a step of another shape.
        scratch = 2 * scratch_of(device, Trace().follow(lambda: step(tokens))).nbytes
        fixed = sum(derived_bytes(each.tensor) for each in dry.handed_out)
        fixed += sum(sizes) - sum(weight.nbytes for weight in movable)
        return Needs([Part(movable, lambda _: fixed)], lambda *_: scratch)

    if not device.binds_host_memory:
        budget = budget._replace(host=0)
    while True:
        (share,) = needs(tokens).place([budget], context).shares
        if tokens <= context or (share.fits(budget) and not share.on_host):
            break
        tokens = max(tokens // 4, context)
    if not share.fits(budget):
        raise LimitError(
            f"this model needs {spelled(share.device_bytes)} of {device.adapter.name}, and may take "
            f"{spelled(budget.device)}. It needs less with a smaller context=, quantize= or a smaller file."
        )
    note = f"{spelled(share.host_bytes)} of weights are in host memory" * bool(share.host_bytes)
    plan = Plan(
        context, (share.device_bytes,), share.host_bytes, ((device.adapter.name, "all layers"),), note
    )
    return Fit(plan, Residence(on_host=share.on_host), tokens)
