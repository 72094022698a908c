"""A loaded embedding model: texts in, vectors out."""

from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import FormatError
from cera_wgpu.llm.base import Ids, LoadedModel
from cera_wgpu.llm.encoder import Encoder
from cera_wgpu.llm.loading.files import ModelFiles
from cera_wgpu.llm.prompts import id_array


class MissingMemberError(FormatError, AttributeError):
    """An embedding model was asked for what it lacks, such as `generate`."""


class EmbeddingModel(LoadedModel):
    """What `load` returns for an encoder. Its `context` is the most tokens of one text."""

    def __init__(self, encoder: Encoder, files: ModelFiles) -> None:
        super().__init__([encoder.device], encoder.vocabulary, encoder.plan, files)
        self._encoder, self.tokenizer, self.width = encoder, encoder.tokenizer, encoder.width

    @property
    def encoder(self) -> Encoder:
        self._check_open()
        return self._encoder

    def _release(self) -> None:
        self._encoder.close()

    def __getattr__(self, name: str) -> NoReturn:
        raise MissingMemberError(f"this is an embedding model, which has `embed` and no `{name}`")

    def tokenize(self, text: str) -> list[int]:
        """Returns the text's ids, without [CLS] and [SEP]."""
        return self.encoder.needed_tokenizer().encode(text)

    def detokenize(self, ids: Ids) -> str:
        return self.encoder.needed_tokenizer().decode(id_array(ids, self.vocabulary).tolist())

    def input_ids(self, texts: Iterable[str | Ids], *, truncate: bool = False) -> list[NDArray[Any]]:
        """Returns the ids that `embed` sends to the model for each text."""
        return self.encoder.ids(texts, truncate)

    def embed(self, texts: Iterable[str | Ids], *, truncate: bool = False) -> NDArray[np.float32]:
        """Returns a vector for each text, as an (n, width) array, pooled and normalized as the files say.

        A text that is longer than the context raises, unless `truncate` is set.
        """
        return self.encoder.embed(self.input_ids(texts, truncate=truncate))
