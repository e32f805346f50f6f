"""The arithmetic of quantized inputs and outputs."""
