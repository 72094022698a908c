"""A loaded model for search: texts in, and vectors or scores out."""

from collections.abc import Iterable
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import Error, FormatError
from cera_wgpu.llm.base import Ids, LoadedModel
from cera_wgpu.llm.checkpoint.pooling import Pooling
from cera_wgpu.llm.decoder import Decoder
from cera_wgpu.llm.encoder import Encoder
from cera_wgpu.llm.inputs import Input, Inputs
from cera_wgpu.llm.loading.files import ModelFiles
from cera_wgpu.llm.prompts import id_array
from cera_wgpu.llm.text.tokenizers.encoders import EncoderTokenizer
from cera_wgpu.llm.text.tokenizers.tokenizer import Tokenizer, checked_text


class MissingMemberError(FormatError, AttributeError):
    """An embedding model was asked for what it lacks, such as `generate`."""


class EmbeddingModel(LoadedModel):
    """What `load` returns for a model that can `embed`, or that `ranks` and can `rerank`.

    Its `context` is the most tokens of one text, or of a query and a document together.
    """

    def __init__(
        self,
        encoder: Encoder | Decoder,
        tokenizer: Tokenizer | EncoderTokenizer | None,
        pooling: Pooling,
        files: ModelFiles,
    ) -> None:
        super().__init__(encoder.devices, encoder.vocabulary, encoder.plan, files)
        self.context = min(encoder.context, pooling.longest or encoder.context)
        self._encoder, self.tokenizer, self.width = encoder, tokenizer, encoder.width
        self.ranks, self.prompts, self._normalizes = pooling.ranks, pooling.prompts, pooling.normalizes
        self._inputs = Inputs(tokenizer, pooling, files.checkpoint.metadata, self.vocabulary, self.context)

    @property
    def encoder(self) -> Encoder | Decoder:
        self._check_open()
        return self._encoder

    @property
    def inputs(self) -> Inputs:
        """What checks and tokenizes texts, for `run`."""
        self._check_open()
        return self._inputs

    def _release(self) -> None:
        self._encoder.close()

    def __getattr__(self, name: str) -> NoReturn:
        raise self._lacks(name)

    def _lacks(self, name: str) -> MissingMemberError:
        ranks = vars(self).get("ranks")
        kind = "a reranker, which has `rerank`" if ranks else "an embedding model, which has `embed`"
        return MissingMemberError(f"this is {kind} and no `{name}`")

    def tokenize(self, text: str) -> list[int]:
        """Returns the text's ids, without those that go around it, such as [CLS] and [SEP]."""
        return self.inputs.needed_tokenizer().encode(checked_text(text))

    def detokenize(self, ids: Ids) -> str:
        return self.inputs.needed_tokenizer().decode(id_array(ids, self.vocabulary).tolist())

    def embed(
        self, texts: Iterable[str | Ids], *, truncate: bool = False, prompt_name: str | None = None
    ) -> NDArray[np.float32]:
        """Returns a vector for each text, as an (n, width) array, pooled and normalized as the files say.

        `prompt_name` chooses one of the model's `prompts`, such as "query", to go before each text. A text
        that is longer than the context raises, unless `truncate` is set.
        """
        if self.ranks:
            raise self._lacks("embed")
        return self.run(self.inputs.texts(texts, truncate, prompt_name))

    def rerank(self, query: str, documents: Iterable[str], *, truncate: bool = False) -> NDArray[np.float32]:
        """Returns the model's raw score for each document. A higher one is more relevant to the query.

        A pair that is longer than the context raises, unless `truncate` is set.
        """
        if not self.ranks:
            raise self._lacks("rerank")
        return self.run(self.inputs.pairs(query, documents, truncate))

    def run(self, inputs: list[Input]) -> NDArray[np.float32]:
        """Returns the vectors or the scores of what `inputs` prepared."""
        values = self.encoder.pooled(inputs)
        if not np.isfinite(values).all():
            raise Error("the model's results hold NaN or infinity, so its weights are probably damaged")
        if self.ranks:  # a decoder has the logits of yes and of no
            return np.asarray(values[:, 0] - values[:, 1:].sum(1))
        if self._normalizes:
            values /= np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-12)
        return values
