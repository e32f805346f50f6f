"""Tensors that are still on disk, and lazy views of them."""
