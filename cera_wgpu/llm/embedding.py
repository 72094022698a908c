"""A loaded embedding model: texts in, vectors out."""

from collections.abc import Iterable
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import FormatError
from cera_wgpu.llm.encoder import Encoder
from cera_wgpu.llm.loading.files import ModelFiles
from cera_wgpu.llm.model import Ids, Model
from cera_wgpu.llm.prompts import id_array
from cera_wgpu.runtime.device import Device


class EmbeddingModel(Model):
    """What `load` returns for an encoder. It has no engine, so whatever would generate raises."""

    def __init__(self, encoder: Encoder, files: ModelFiles) -> None:
        self.encoder, self.files = encoder, files

    def _cannot_generate(self) -> NoReturn:
        raise FormatError("this is an embedding model, which has `embed` but predicts no tokens")

    engine = prompter = tokenizer = property(_cannot_generate)

    @property
    def context(self) -> int:
        """The most tokens of one text."""
        return self.encoder.context

    @property
    def device(self) -> Device:
        return self.encoder.device

    def __repr__(self) -> str:
        return f"Model(vocabulary={self.encoder.vocabulary}, context={self.context})"

    def tokenize(self, text: str) -> list[int]:
        return self.encoder.needed_tokenizer().encode(text)

    def detokenize(self, ids: Ids) -> str:
        return self.encoder.needed_tokenizer().decode(id_array(ids, self.encoder.vocabulary).tolist())

    def embed(self, texts: Iterable[str | Ids], *, truncate: bool = False) -> NDArray[np.float32]:
        return self.encoder.embed(self.encoder.ids(texts, truncate))
