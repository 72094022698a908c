"""Block geometry, GPU layout and quantizers of the GGML formats. NumPy only."""
