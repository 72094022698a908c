"""A language model: an embedding, a list of layers and a head, and the one loop that runs them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from cera_wgpu.llm.blocks.ends import Embedding, Head
from cera_wgpu.llm.checkpoint.config import GUESSING_LAYERS, Config, optional_size
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.model_ops.batch import Batch
from cera_wgpu.model_ops.low_rank import Adapters, Selection
from cera_wgpu.ops.copies import concat
from cera_wgpu.ops.elementwise import where
from cera_wgpu.ops.launch import rotating
from cera_wgpu.tensor import Tensor


class Layer(Protocol):
    def __call__(self, x: Tensor, batch: Batch, extra: Tensor | None) -> Tensor:
        """Returns the states after the layer. `extra` is its part of what `embed` gives the layers."""


class Block(Protocol):
    """Attention, a recurrence, an MLP or experts."""

    def __call__(self, x: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor: ...


class Guesser(Layer, Protocol):
    """A last layer that only guesses tokens ahead. Its `extra` is the embeddings."""

    def guess(self, embeddings: Tensor, batch: Batch) -> Tensor: ...


@dataclass
class PreNormLayer:
    """The usual layer. Each block normalizes its input. Its result is added to the states, as is `extra`."""

    mixer: Block
    mlp: Block

    def __call__(self, x: Tensor, batch: Batch, extra: Tensor | None) -> Tensor:
        x = self.mixer(x, batch, residual=x)
        x = self.mlp(x, batch, residual=x)
        return x if extra is None else x + extra


class Pictured(NamedTuple):
    """What a vision tower gives for a step's tokens. The rows of text are 0."""

    mask: Tensor  # (tokens, 1), which is 1 for an image's
    states: Tensor  # (tokens, 1 + depth, width): embeddings, and what is added after the first layers


def generating_layers(config: Config, weights: Weights) -> range:
    """Returns a model's layers without those that only guess ahead. It leaves out their unwanted weights."""
    count = config.layers - optional_size(config.settings, GUESSING_LAYERS)
    for i in range(max(count, 1) + config.guesses, min(config.layers, count + 8)):
        weights.discard(f"blk.{i}.")
    if config.guesses:
        weights.duplicate("output_norm.weight", f"blk.{count}.nextn.output_norm.weight")
    return range(count)


@dataclass
class Network:
    """What an architecture builds. `layer_inputs(ids, embeddings)` has shape (tokens, layers, size)."""

    embedding: Embedding
    layers: Sequence[Layer]
    head: Head
    layer_inputs: Callable[[Tensor, Tensor], Tensor] | None = None
    adapters: Adapters = field(default_factory=lambda: Adapters((), Selection(False), Selection(False)))
    guesser: Guesser | None = None  # which is also the last of the layers

    def embed(self, ids: Tensor, images: Pictured | None = None) -> tuple[Tensor, ...]:
        """Returns the states of ids, and then the layers' own inputs if the network or an image has them."""
        x = self.embedding(ids)
        if images:
            x = where(images.mask, images.states[:, 0], x)
        inputs = [self.layer_inputs(ids, x)] if self.layer_inputs else []
        if images and images.states.shape[1] > 1:
            inputs = [images.states[:, 1:]]
        if self.guesser:
            inputs = [concat([*inputs, x[:, None]], 1)]
        return x, *inputs

    def through(self, layers: Iterable[int], batch: Batch, x: Tensor, inputs: Tensor | None = None) -> Tensor:
        """Returns the states after some of the layers. After the last, `head` turns them into logits."""
        with rotating(), self.adapters.tokens.step():
            for i in layers:
                own = None
                if inputs is not None and self.layers[i] is self.guesser:
                    own = inputs[:, -1]
                elif inputs is not None and i < inputs.shape[1] - bool(self.guesser):
                    own = inputs[:, i]
                x = self.layers[i](x, batch, own)
        return x
