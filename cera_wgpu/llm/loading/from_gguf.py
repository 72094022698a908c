"""A checkpoint from a GGUF file's metadata and tensors."""

from collections.abc import Mapping

from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.architectures import ARCHITECTURES, ENCODER
from cera_wgpu.llm.checkpoint.config import Checkpoint
from cera_wgpu.llm.checkpoint.settings import Settings


def gguf_checkpoint(metadata: Settings, entries: Mapping[str, Entry]) -> Checkpoint:
    metadata.choice("general.architecture", [*ARCHITECTURES, ENCODER], "architecture")
    for key in metadata.values:
        if key.startswith("prism.hadamard."):
            raise metadata.unsupported(key, "a Hadamard rotation of the activations")
    return Checkpoint(metadata, dict(entries))
