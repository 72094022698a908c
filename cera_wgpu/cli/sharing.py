"""How the models of one server share the devices' memory."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from cera_wgpu import llm
from cera_wgpu.errors import LimitError
from cera_wgpu.llm import Plan
from cera_wgpu.llm.checkpoint.pooling import pooling_of
from cera_wgpu.llm.loading.files import model_files
from cera_wgpu.llm.loading.placement import SHORTEST_DEFAULT_CONTEXT
from cera_wgpu.llm.loading.plan import budget_of
from cera_wgpu.server.models import AnyModel, Models
from cera_wgpu.server.on_demand import OnDemand, Source, fit

SMALL_SHARE = 1 / 4  # of the room, for the models that stay beside one that has weights in host memory
FOR_EVERY_KIND = "quantize", "context", "precision", "memory", "device"  # the rest are for generating


def served_models(sources: Mapping[str, str], options: Mapping[str, Any], template: str | None) -> Models:
    """Loads the sources with these arguments of `load`, whose `memory` is for all of them together."""

    def load(name: str, **given: Any) -> AnyModel:
        model = llm.load(sources[name], **given)
        if template is not None and isinstance(model, llm.Model):
            model.set_chat_template(template)
        return model

    if len(sources) == 1:
        return Models({name: load(name, **options) for name in sources})
    common = {key: options[key] for key in FOR_EVERY_KIND}
    own = {
        name: dict(common if pooling_of(model_files(source, remote=True).checkpoint) else options)
        for name, source in sources.items()
    }
    for place, given in enumerate(own.values()):  # an adapter fits only one model
        given["lora"] = None if place else options.get("lora")
    room = [budget_of(device, options["memory"]).device for device in options["device"]]
    found = shares(
        list(sources),
        lambda name, **more: llm.plan(sources[name], **own[name] | more),
        room,
        may_shorten=options["context"] is None,
    )
    loaders = {
        name: Source(partial(load, name, **own[name] | share.options), share.plan.device_bytes)
        for name, share in found.items()
    }
    return OnDemand(loaders, room)


class Share(NamedTuple):
    """A model's plan, and the arguments of `load` that give it, beside the user's."""

    plan: Plan
    options: dict[str, int]


def shares(
    names: Sequence[str], plan: Callable[..., Plan], room: Sequence[float], may_shorten: bool
) -> dict[str, Share]:
    """Plans the models so that the smallest ones, as many as can, stay loaded beside any other.

    Left alone, a model takes all the room for its context or its cache of experts, and would have to be
    closed for every request to a small one. `plan` takes a name, and `context` or `memory`.
    """

    def planned(name: str, **options: int) -> Share:
        made = plan(name, **options)
        return Share(made, options | {"context": made.context})

    def shortened(given: dict[str, Share], most: int) -> dict[str, Share]:
        longer = [name for name, share in given.items() if may_shorten and share.plan.context > most]
        return given | {name: planned(name, **given[name].options | {"context": most}) for name in longer}

    def sizes(given: dict[str, Share], some: Iterable[str]) -> list[tuple[int, ...]]:
        return [given[name].plan.device_bytes for name in some]

    def can_stay(some: list[str], given: dict[str, Share]) -> bool:
        return all(fit(sizes(given, {*some, name}), room) for name in names)

    found = {name: planned(name) for name in names}
    if can_stay(list(names), found):
        return found
    least = shortened(found, SHORTEST_DEFAULT_CONTEXT)
    staying = sorted(names, key=lambda name: sum(least[name].plan.device_bytes))

    small = staying.copy()
    while not fit(sizes(least, small), [SMALL_SHARE * size for size in room]):
        small.pop()
    taken = sum(max(size) for size in sizes(least, small))
    for name in names:
        if taken and least[name].plan.host_bytes and name not in small:
            with suppress(LimitError):
                options = least[name].options | {"memory": int(min(room) - taken)}
                found[name] = least[name] = planned(name, **options)

    while staying and not can_stay(staying, least):
        staying.pop()
    most = 1 << max(share.plan.context - 1 for share in found.values()).bit_length()
    while staying and not can_stay(staying, found):
        most //= 2
        found = least if most <= SHORTEST_DEFAULT_CONTEXT else shortened(found, most)
    return found
