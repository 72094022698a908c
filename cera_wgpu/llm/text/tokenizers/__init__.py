"""Tokenizers, from GGUF metadata or from a folder's files."""
