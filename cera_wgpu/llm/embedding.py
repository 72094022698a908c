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
        self._encoder, self._files = encoder, files

    def _cannot_generate(self) -> NoReturn:
        raise FormatError("this is an embedding model, which has `embed` but predicts no tokens")

    _engine = _prompter = _tokenizer = property(_cannot_generate)

    @property
    def context(self) -> int:
        """The most tokens of one text."""
        return self._encoder.context

    @property
    def device(self) -> Device:
        return self._encoder.device

    def __repr__(self) -> str:
        return f"Model(vocabulary={self._encoder.vocabulary}, context={self.context})"

    def tokenize(self, text: str) -> list[int]:
        return self._encoder.needed_tokenizer().encode(text)

    def detokenize(self, ids: Ids) -> str:
        return self._encoder.needed_tokenizer().decode(id_array(ids, self._encoder.vocabulary).tolist())

    def embed(self, texts: Iterable[str | Ids], *, truncate: bool = False) -> NDArray[np.float32]:
        return self._encoder.embed(self._encoder.ids(texts, truncate))
