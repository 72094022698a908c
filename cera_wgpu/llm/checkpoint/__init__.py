"""A model's settings and weights in GGUF's layout, which architectures are built from."""
