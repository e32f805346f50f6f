"""Tensors on disk, and lazy views of them. Knows nothing of adapters."""
