"""Language models.

Most programs need only `load`. The names after `Reply` are for those that run replies step by step, with
`Model.prepare` and `Model.arun`, as the server does.
"""

from cera_wgpu.llm.embedding import EmbeddingModel
from cera_wgpu.llm.generation.sequence import Token
from cera_wgpu.llm.inputs import Input
from cera_wgpu.llm.loader import load, plan
from cera_wgpu.llm.loading.plan import Plan
from cera_wgpu.llm.model import Model
from cera_wgpu.llm.options import checked_options
from cera_wgpu.llm.prompts import ContextError
from cera_wgpu.llm.reply import Generation, Reply, Update

__all__ = [  # noqa: RUF022
    "load",
    "plan",
    "Plan",
    "Model",
    "EmbeddingModel",
    "Reply",
    "ContextError",
    "Generation",
    "Input",
    "Token",
    "Update",
    "checked_options",
]
