"""WGSL templates of cera-wgpu."""
