"""Saving and restoring the adapters of a model in training."""
