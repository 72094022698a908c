"""The tiny model with a chat template that knows reasoning and tools, shared by the tests of its text."""

import tempfile
from functools import cache
from pathlib import Path

from tiny import CHATML, Tiny

import cera_wgpu as cw

HI = [{"role": "user", "content": "hi"}]
TEMPLATE = (
    '{# </think> <tool_call>{"arguments": and tool_calls #}'
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}" + CHATML + "{{ opening }}"
)
FLAG = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}},
    "required": ["on"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "set", "parameters": FLAG}}]
PLAIN = {"opening": "</think>"}  # variables that leave no room to reason

_folder = tempfile.TemporaryDirectory()


@cache
def path():
    return Tiny().gguf(Path(_folder.name) / "tiny.gguf", {"tokenizer.chat_template": TEMPLATE})


@cache
def loaded():
    return cw.llm.load(path(), precision="exact")
