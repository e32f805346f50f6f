"""Checkpoint to Adapter and back. Never writes a file."""
