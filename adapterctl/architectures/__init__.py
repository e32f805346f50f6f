"""All that we know of models."""
