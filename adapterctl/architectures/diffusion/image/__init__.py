"""The families of image models."""
