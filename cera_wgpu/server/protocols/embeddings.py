"""OpenAI's `/v1/embeddings`."""

import base64
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from cera_wgpu.llm import EmbeddingModel, Input, Model
from cera_wgpu.server.bodies import Body, List, listed
from cera_wgpu.server.errors import Json, Refusal

MOST_INPUTS = 2048


class EmbeddingBody(Body):
    model: str = ""
    input: str | Annotated[List[str] | List[int] | List[List[int]], Field(min_length=1)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool = False
    raw_ids: bool = False
    prompt_name: str | None = None

    def served_by(self, name: str, model: Model | EmbeddingModel) -> EmbeddingModel:
        if not isinstance(model, EmbeddingModel) or model.ranks:
            raise Refusal(400, f"{name} gives no embeddings; serve an embedding model for those")
        return model

    def inputs(self, model: EmbeddingModel) -> list[Input]:
        if self.dimensions not in (None, model.width):
            raise Refusal(400, f"dimensions can only be {model.width} with this model", "dimensions")
        if len(inputs := listed(self.input)) > MOST_INPUTS:
            raise Refusal(400, f"input can have at most {MOST_INPUTS} texts", "input")
        # Another tokenizer's ids would give wrong vectors in silence, and only their ends tell them apart.
        if model.tokenizer and not (self.raw_ids or isinstance(inputs[0], str)):
            before, after = model.inputs.before, model.inputs.after
            ends = (ids[: len(before)] + ids[len(ids) - len(after) :] for ids in inputs)
            if not (before or after) or any(found != before + after for found in ends):
                raise Refusal(
                    400,
                    f"these token ids seem to be another tokenizer's, such as tiktoken's: this model's start "
                    f"with {before} and end with {after}. Send text, as LangChain's OpenAIEmbeddings does "
                    'with check_embedding_ctx_length=False, or add "raw_ids": true if they are its own',
                    "input",
                )
        return model.inputs.texts(inputs, self.truncate, self.prompt_name)

    def response(self, name: str, vectors: list[NDArray[np.float32]], tokens: int) -> Json:
        def written(vector: NDArray[np.float32]) -> object:
            packed = self.encoding_format == "base64"
            return base64.b64encode(vector.astype("<f4").data).decode() if packed else vector.tolist()

        data = [{"object": "embedding", "index": i, "embedding": written(v)} for i, v in enumerate(vectors)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": data, "model": name, "usage": usage}
