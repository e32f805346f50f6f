"""Bounds on what an input may ask of us. Each is far above real use, and is refused quickly past it."""

HEADER_BYTES = 100_000_000  # The safetensors format's own limit.
TEXT_BYTES = 256_000_000
PICKLE_BYTES = 256_000_000
TENSORS = 2_000_000
TENSOR_AXES = 32
JSON_DEPTH = 64
PATTERN_CHARACTERS = 100_000
PATTERN_SECONDS = 2.0
PATTERNS = 2_000  # In one map. Plain module names do not count.
