"""A language model: an embedding, a list of layers and a head, and the one loop that runs them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from cera_wgpu.llm.blocks.ends import Embedding, Head
from cera_wgpu.model_ops.batch import Batch
from cera_wgpu.tensor import Tensor


class Layer(Protocol):
    def __call__(self, x: Tensor, batch: Batch, extra: Tensor | None) -> Tensor:
        """Returns the states after the layer. `extra` is its part of the network's `layer_inputs`."""


class Mixer(Protocol):
    """A block through which tokens see earlier ones: attention, or a recurrence."""

    def __call__(self, x: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor: ...


class FeedForward(Protocol):
    """A block that works on each token alone."""

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor: ...


@dataclass
class PreNormLayer:
    """The usual layer. Each block normalizes its input, and its result is added to the states."""

    mixer: Mixer
    mlp: FeedForward

    def __call__(self, x: Tensor, batch: Batch, extra: Tensor | None) -> Tensor:
        x = self.mixer(x, batch, residual=x)
        return self.mlp(x, residual=x)


@dataclass
class Network:
    """What an architecture builds. `layer_inputs(ids, embeddings)` has shape (tokens, layers, size)."""

    embedding: Embedding
    layers: Sequence[Layer]
    head: Head
    layer_inputs: Callable[[Tensor, Tensor], Tensor] | None = None

    def embed(self, ids: Tensor) -> tuple[Tensor, ...]:
        """Returns the states of ids, and then the layers' own inputs if the network has them."""
        x = self.embedding(ids)
        return (x, self.layer_inputs(ids, x)) if self.layer_inputs else (x,)

    def through(self, layers: range, batch: Batch, x: Tensor, inputs: Tensor | None = None) -> Tensor:
        """Returns the states after some of the layers. After the last, `head` turns them into logits."""
        for i in layers:
            x = self.layers[i](x, batch, None if inputs is None else inputs[:, i])
        return x
