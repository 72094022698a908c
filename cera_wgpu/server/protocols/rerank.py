"""`/v1/rerank`, as Jina, Cohere and llama.cpp have it."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from cera_wgpu.llm import EmbeddingModel, Input, Model
from cera_wgpu.server.bodies import Body, List
from cera_wgpu.server.errors import Json, Refusal
from cera_wgpu.server.protocols.embeddings import MOST_INPUTS

MOST_QUERY_CHARACTERS = 1 << 26  # times the documents, since each is read with the query


class Document(Body):
    text: str


class RerankBody(Body):
    unsupported = {
        "max_tokens_per_doc": (),
        "max_chunks_per_doc": (),
        "rank_fields": (["text"],),
        "instruction": (),
    }

    model: str = ""
    query: str
    documents: Annotated[List[str | Document], Field(max_length=MOST_INPUTS)]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = False
    truncate: bool = False

    def served_by(self, name: str, model: Model | EmbeddingModel) -> EmbeddingModel:
        if not isinstance(model, EmbeddingModel) or not model.ranks:
            raise Refusal(400, f"{name} is no reranker; serve a cross-encoder or Qwen3-Reranker", "model")
        return model

    def _texts(self) -> list[str]:
        return [document if isinstance(document, str) else document.text for document in self.documents]

    def inputs(self, model: EmbeddingModel) -> list[Input]:
        if len(self.query) * len(self.documents) > MOST_QUERY_CHARACTERS:
            raise Refusal(400, "the query is too long for so many documents", "query")
        return model.inputs.pairs(self.query, self._texts(), self.truncate)

    def response(self, name: str, scores: list[NDArray[np.float32]], tokens: int) -> Json:
        texts, order = self._texts(), sorted(range(len(scores)), key=lambda i: -float(scores[i]))
        results = [
            {"index": i, "relevance_score": float(scores[i])}
            | ({"document": {"text": texts[i]}} if self.return_documents else {})
            for i in order[: self.top_n]
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "results": results, "model": name, "usage": usage}
