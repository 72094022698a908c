"""The optional packages, imported when a model first needs them."""

from importlib import import_module
from typing import Any

from cera_wgpu.errors import Error


def extra(package: str, name: str = "llm") -> Any:
    try:
        return import_module(package)
    except ImportError as error:
        raise Error(f"this needs the {package} package: install cera-wgpu with its [{name}] extra") from error
