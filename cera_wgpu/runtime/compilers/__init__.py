"""From WGSL or SPIR-V to a shader module."""
