"""Image and video models."""
