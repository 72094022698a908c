"""Llama, and the models that share its shape, such as SmolLM2."""

from cera_wgpu.llm.decoder import Decoder


class Llama(Decoder):
    """The shared decoder as it is."""
