"""Files to Tensors."""
