"""An HTTP server that speaks OpenAI's and Anthropic's protocols. `cera-wgpu serve` starts it."""

from cera_wgpu.server.app import create_app

__all__ = ["create_app"]
