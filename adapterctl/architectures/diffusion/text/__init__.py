"""The text encoders of pipelines."""
