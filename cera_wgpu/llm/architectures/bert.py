"""BERT: an encoder whose tokens all attend to each other, with a layer norm after each residual."""

from dataclasses import dataclass
from functools import partial

from cera_wgpu import nn
from cera_wgpu.errors import FormatError, MissingTensorError
from cera_wgpu.llm.blocks import Linear
from cera_wgpu.llm.checkpoint.pooling import CLASSIFIER
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.ops.elementwise import tanh
from cera_wgpu.ops.take import take
from cera_wgpu.tensor import Tensor


@dataclass(frozen=True)
class BertConfig:
    layers: int
    width: int
    hidden: int
    heads: int
    context: int
    eps: float
    activation: str  # "gelu", "gelu_tanh" or "relu"


def bert_config(model: Settings) -> BertConfig:
    model.expect("attention.causal", False, "causal attention in an encoder")
    config = BertConfig(
        layers=model.size("block_count"),
        width=model.size("embedding_length"),
        hidden=model.size("feed_forward_length"),
        heads=model.size("attention.head_count"),
        context=model.size("context_length"),
        eps=model.number("attention.layer_norm_epsilon"),
        activation=model.text("hidden_activation", "gelu"),
    )
    if config.activation not in ("gelu", "gelu_tanh", "relu"):
        raise model.unsupported("hidden_activation", "an activation other than GELU or ReLU")
    if config.width % config.heads:
        raise model.error(f"{config.heads} heads do not divide a width of {config.width}")
    return config


def _norm(config: BertConfig, weights: Weights, name: str) -> "partial[Tensor]":
    weight, bias = (weights.floats(f"{name}.{kind}", config.width) for kind in ("weight", "bias"))
    return partial(nn.layer_norm, weight=weight, bias=bias, eps=config.eps)


class Layer:
    def __init__(self, config: BertConfig, weights: Weights, block: str) -> None:
        width, self.heads, self.precision = config.width, config.heads, weights.precision
        self.qkv = Linear.joined(weights, {f"{block}.attn_{name}": width for name in "qkv"}, width, bias=True)
        self.output = Linear.load(weights, f"{block}.attn_output", width, width, bias=True)
        self.attention_norm = _norm(config, weights, f"{block}.attn_output_norm")
        self.up = Linear.load(weights, f"{block}.ffn_up", config.hidden, width, bias=True)
        self.down = Linear.load(weights, f"{block}.ffn_down", width, config.hidden, bias=True)
        self.output_norm = _norm(config, weights, f"{block}.layer_output_norm")
        # A matmul applies only GELU's tanh form, which is within 5e-4 of the exact one.
        self.exact_gelu = config.activation == "gelu" and weights.precision == "exact"
        self.activation = config.activation.removesuffix("_tanh")

    def __call__(self, x: Tensor, mask: Tensor | None) -> Tensor:
        q, k, v = self.qkv(x).reshape(*x.shape[:2], 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
        attended = nn.scaled_dot_product_attention(q, k, v, mask, precision=self.precision)
        x = self.attention_norm(self.output(attended.transpose(0, 2, 1, 3).reshape(x.shape), residual=x))
        hidden = nn.gelu(self.up(x)) if self.exact_gelu else self.up(x, activation=self.activation)
        return self.output_norm(self.down(hidden, residual=x))


class Classifier:
    """Returns a cross-encoder's score, from the state of the first token."""

    def __init__(self, config: BertConfig, weights: Weights) -> None:
        if "cls.weight" not in weights:
            raise MissingTensorError(
                "this cross-encoder lacks cls.weight, BERT's pooler, which llama.cpp's converter leaves out; "
                "load the model's safetensors"
            )
        if (labels := weights.rows(f"{CLASSIFIER}.weight") or 1) != 1:
            raise FormatError(f"a reranker gives one score, and this classifier has {labels} labels")
        self.pooler = Linear.load(weights, "cls", config.width, config.width, bias=None).exact()
        shape = (1, config.width) if weights.rows(f"{CLASSIFIER}.weight") else (config.width,)
        matrix = weights.floats(f"{CLASSIFIER}.weight", *shape).reshape(1, config.width)
        self.output = Linear({CLASSIFIER: 1}, (matrix,), weights.optional(f"{CLASSIFIER}.bias", 1), "exact")

    def __call__(self, x: Tensor) -> Tensor:
        return self.output(tanh(self.pooler(x)))


class Bert:
    def __init__(self, config: BertConfig, weights: Weights) -> None:
        self.tokens, self.positions, self.types = (
            weights.matrix(name, rows or weights.rows(name), config.width)
            for name, rows in (
                ("token_embd.weight", None),
                ("position_embd.weight", config.context),
                ("token_types.weight", None),
            )
        )
        self.norm = _norm(config, weights, "token_embd_norm")
        self.layers = [Layer(config, weights, f"blk.{i}") for i in range(config.layers)]
        self.classifier = Classifier(config, weights) if f"{CLASSIFIER}.weight" in weights else None

    def __call__(self, ids: Tensor, positions: Tensor, types: Tensor | None, mask: Tensor | None) -> Tensor:
        """Returns the final state of each token. `ids`, `positions` and `types` have shape (rows, tokens)."""
        typed = self.types[0].astype("f32") if types is None else take(self.types, types)
        x = self.norm(take(self.tokens, ids) + take(self.positions, positions) + typed)
        for layer in self.layers:
            x = layer(x, mask)
        return x
