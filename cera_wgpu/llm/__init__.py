"""Language models."""

from cera_wgpu.llm.loading.load import load
from cera_wgpu.llm.model import Model

__all__ = ["Model", "load"]
