"""Dialects, which read a checkpoint as an `Adapter` and spell one as tensors. They write no file."""
