"""The operations that language models are made of. They are not public, and `nn` is built on some."""
