"""The architectures, by their GGUF names."""

from collections.abc import Callable
from typing import Protocol

from cera_wgpu.llm.architectures.llama import Llama
from cera_wgpu.llm.architectures.qwen2 import Qwen2
from cera_wgpu.llm.architectures.qwen3 import Qwen3
from cera_wgpu.llm.blocks import Cache, Head
from cera_wgpu.llm.loading.checkpoint import Config
from cera_wgpu.llm.loading.weights import Weights
from cera_wgpu.nn.batch import Batch
from cera_wgpu.tensor import Tensor


class Network(Protocol):
    """What generation needs of a model."""

    head: Head

    def __call__(self, ids: Tensor, batch: Batch) -> Tensor:
        """Returns the final state of each of the batch's tokens, for `head` to turn into logits."""


ARCHITECTURES: dict[str, Callable[[Config, Weights, Cache], Network]] = {
    "llama": Llama,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
}
