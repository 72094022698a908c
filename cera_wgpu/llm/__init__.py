"""Language models."""

from cera_wgpu.llm.loader import load
from cera_wgpu.llm.model import Model
from cera_wgpu.llm.reply import Reply

__all__ = ["Model", "Reply", "load"]
