"""How a model for search turns its final states into a text's vector, or into a pair's score."""

from collections.abc import Mapping
from dataclasses import dataclass

from gguf import PoolingType

from cera_wgpu.llm.checkpoint.config import Checkpoint, optional_size

CLASSIFIER = "cls.output"  # a reranker's last matrix
RERANK_TEMPLATE = "tokenizer.chat_template.rerank"  # a decoder's, with {query} and {document} in it


@dataclass(frozen=True)
class Pooling:
    kind: PoolingType
    normalizes: bool
    prompts: Mapping[str, str]  # by name: texts that go before the user's
    default_prompt: str  # its name, or empty
    pools_prompt: bool
    longest: int  # the most tokens of a text, or 0 for all that the model takes

    @property
    def ranks(self) -> bool:
        return self.kind == PoolingType.RANK


def pooling_of(checkpoint: Checkpoint) -> Pooling | None:
    """Returns None for a model that generates. llama.cpp reads only `pooling_type` of these keys."""
    model, kind = checkpoint.metadata.under(checkpoint.architecture), PoolingType.RANK
    if f"{CLASSIFIER}.weight" not in checkpoint.tensors:
        if (kind := model.get("pooling_type")) in (None, PoolingType.NONE, -1):
            if checkpoint.architecture != "bert":
                return None
            kind = PoolingType.MEAN
        if kind == PoolingType.RANK:
            raise model.error(f"this reranker lacks its classifier, {CLASSIFIER}.weight; convert it again")
        if kind not in (PoolingType.MEAN, PoolingType.CLS, PoolingType.LAST):
            raise model.unsupported(
                "pooling_type", "pooling other than by the mean, the first or the last token"
            )
    names, texts = (model.list_of(f"prompts.{key}", str, default=[]) for key in ("names", "texts"))
    prompts, default = dict(zip(names, texts)), model.text("prompts.default", "")
    if default and default not in prompts:
        raise model.error(f"the default prompt, {default!r:.80}, is none of its prompts, {[*prompts]!r:.200}")
    return Pooling(
        PoolingType(kind),
        model.flag("normalize_embeddings", True),  # as llama.cpp's programs do
        prompts,
        default,
        model.flag("prompts.pooled", True),
        optional_size(model, "longest_text"),
    )
