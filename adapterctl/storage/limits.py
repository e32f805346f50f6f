"""Bounds on what an input may ask of us. Each is far above real use, and is refused quickly past it."""

from adapterctl.errors import Code, InputError
from adapterctl.text import human_size

HEADER_BYTES = 100_000_000  # The safetensors format's own limit.
TEXT_BYTES = 256_000_000
PICKLE_BYTES = 256_000_000
LEGACY_PICKLE_OPCODES = 400_000  # About 12,000 tensors.
TENSORS = 2_000_000
TENSOR_AXES = 32
GGUF_ALIGNMENT = 1 << 16
JSON_DEPTH = 64
PATTERN_CHARACTERS = 100_000
PATTERN_SECONDS = 2.0
PATTERNS = 2_000  # In one map. Plain module names do not count.


class Exceeded(ValueError):
    """Raised by a parser that does not know its file's name. The text says what the file holds."""


def explain_excess(label: str, what: object) -> InputError:
    return InputError(f"{label} holds {what}", code=Code.LIMIT)


def check_pickle_size(size: int) -> None:
    if size > PICKLE_BYTES:
        raise Exceeded(f"a pickle of more than {human_size(PICKLE_BYTES)}, not counting its tensors' data")


def explain_depth(label: str) -> InputError:
    return InputError(f"{label} is nested more than {JSON_DEPTH} levels deep", code=Code.LIMIT)
