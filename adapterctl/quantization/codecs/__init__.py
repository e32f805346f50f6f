"""One file for each quantized format."""
