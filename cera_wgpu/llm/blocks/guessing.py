"""Multi-token prediction (MTP): a layer after a model's last, which guesses the token after the next."""

from collections.abc import Callable

from cera_wgpu.llm.blocks.cache import Cache
from cera_wgpu.llm.blocks.linear import Linear
from cera_wgpu.llm.blocks.network import Network, PreNormLayer
from cera_wgpu.llm.blocks.norms import RMSNorm
from cera_wgpu.llm.checkpoint.config import Config
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.model_ops.batch import Batch
from cera_wgpu.model_ops.paged import states_before, store_states
from cera_wgpu.ops.copies import concat
from cera_wgpu.tensor import Tensor

NormLoader = Callable[[Config, Weights, str], Callable[[Tensor], Tensor]]


class GuessingLayer:
    """Its input for a token is that token's embedding, beside the model's final state of the token before.

    So what it caches depends on no later token, and its pages are shared and rewound with the model's. The
    final states are in pages too. In a guess, the layer's own result stands for the final state.
    """

    def __init__(
        self,
        config: Config,
        weights: Weights,
        cache: Cache,
        index: int,
        layer: PreNormLayer,
        norm: NormLoader,
    ) -> None:
        block, self.layer = f"blk.{index}.nextn", layer
        self.model_norm = RMSNorm(config, weights, f"{block}.output_norm.weight")
        own = f"{block}.shared_head_norm.weight"
        self.own_norm = norm(config, weights, own) if own in weights else self.model_norm
        self.embedding_norm = RMSNorm(config, weights, f"{block}.enorm.weight")
        self.state_norm = RMSNorm(config, weights, f"{block}.hnorm.weight")
        self.join = Linear.load(weights, f"{block}.eh_proj", config.width, 2 * config.width)
        self.states = cache.states(index, config.width)
        weights.discard(f"{block}.embed_tokens.", f"{block}.shared_head_head.")  # copies of the model's

    def _input(self, embeddings: Tensor, batch: Batch) -> Tensor:
        before = self.state_norm(states_before(self.states, batch))
        return self.join(concat([self.embedding_norm(embeddings), before], -1))

    def __call__(self, x: Tensor, batch: Batch, extra: Tensor | None) -> Tensor:
        """Fills its cache from a step's final states and embeddings, and returns those states unchanged."""
        assert extra is not None
        store_states(self.states, batch, self.model_norm(x))
        self.layer.mixer(self._input(extra, batch), batch)
        return x

    def guess(self, embeddings: Tensor, batch: Batch) -> Tensor:
        """Returns normed states for tokens that the model has yet to see. Their logits guess the next."""
        states = self.own_norm(self.layer(self._input(embeddings, batch), batch, None))
        store_states(self.states, batch, states)
        return states


def with_guesser(
    network: Network,
    config: Config,
    weights: Weights,
    cache: Cache,
    layer: Callable[[int], PreNormLayer],
    norm: NormLoader = RMSNorm,
) -> Network:
    """Adds the layer that guesses, if it is wanted. `layer` builds its blocks, and `norm` its last norm."""
    if config.guesses:
        index = len(network.layers)
        network.guesser = GuessingLayer(config, weights, cache, index, layer(index), norm)
        network.layers = [*network.layers, network.guesser]
    return network
