"""The architectures, by their GGUF names."""

from cera_wgpu.llm.architectures.llama import Llama
from cera_wgpu.llm.architectures.qwen2 import Qwen2
from cera_wgpu.llm.architectures.qwen3 import Qwen3
from cera_wgpu.llm.decoder import Decoder

ARCHITECTURES: dict[str, type[Decoder]] = {"llama": Llama, "qwen2": Qwen2, "qwen3": Qwen3}
