"""Checkpoints that several processes saved, each its own part."""
