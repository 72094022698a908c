"""The models of a server, by name."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import NamedTuple

from cera_wgpu.errors import FormatError
from cera_wgpu.llm import EmbeddingModel, Model
from cera_wgpu.server.errors import Refusal

AnyModel = Model | EmbeddingModel


class Summary(NamedTuple):
    """What /v1/models says of a model."""

    longest: int  # prompt
    capabilities: list[str]
    adapters: tuple[str, ...] = ()  # each of which is listed as a model too


def summary(model: AnyModel) -> Summary:
    if isinstance(model, EmbeddingModel):
        return Summary(model.context, ["rerank" if model.ranks else "embeddings"])
    chats = bool(model.tokenizer and model.tokenizer.chat_template)
    return Summary(model.longest, ["chat"] * chats + ["completions"], model.adapters)


class Models:
    def __init__(self, models: Mapping[str, AnyModel]) -> None:
        if not isinstance(models, Mapping) or not models:
            raise FormatError("models must be a dict of one name or more, each with what `load` returned")
        for name, model in models.items():
            if not isinstance(name, str) or not isinstance(model, AnyModel):
                raise FormatError(f"models maps names to what `load` returned, got {name!r}: {model!r:.80}")
        self._models = dict(models)  # those that are loaded
        self._list({name: summary(model) for name, model in models.items()})

    def _list(self, summaries: Mapping[str, Summary]) -> None:
        self._summaries, self._bases = dict(summaries), dict[str, str]()
        for base, described in summaries.items():
            for name in described.adapters:
                if name in self._summaries:
                    raise FormatError(f"the adapter {name!r} has the name of a model or of another adapter")
                self._summaries[name], self._bases[name] = described, base

    def base(self, name: str) -> str:
        """Returns the name of an adapter's model, or a model's own."""
        return self._bases.get(name, name)

    def summaries(self) -> dict[str, Summary]:
        return self._summaries

    def loaded(self) -> list[AnyModel]:
        return list(self._models.values())

    def chosen(self, name: str) -> str:
        """Returns the name of the model that answers to a request's `model`. An only one answers to any."""
        if len(self._summaries) == 1:
            (name,) = self._summaries
        if name not in self._summaries:
            raise self.not_found(name)
        return name

    def not_found(self, name: str) -> Refusal:
        message = f"this server has no model {name!r:.80}; it has {', '.join(self._summaries)}"
        return Refusal(404, message, "model", "model_not_found")

    @asynccontextmanager
    async def using(self, name: str) -> AsyncIterator[AnyModel]:
        """Gives a model, which stays loaded meanwhile."""
        if fault := self._models[name].fault:
            raise Refusal(503, fault)
        yield self._models[name]
