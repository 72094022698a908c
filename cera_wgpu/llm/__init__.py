"""Language models."""

from cera_wgpu.llm.loader import load, plan
from cera_wgpu.llm.loading.plan import Plan
from cera_wgpu.llm.model import Model
from cera_wgpu.llm.reply import Reply

__all__ = ["Model", "Plan", "Reply", "load", "plan"]
