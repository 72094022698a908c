"""An HTTP server that speaks OpenAI's protocol. `cera-wgpu serve` starts it."""
