"""A look at each value's top byte, which clears a healthy adapter in less time than importing numpy takes."""

from __future__ import annotations

from adapterctl.adapters.adapter import Adapter
from adapterctl.tensors.ref import TensorRef, split_rows

# Below this, a top byte less its sign is that of a finite value in every floating-point type.
_LARGE = 0x7C
_ORDINARY = bytes(byte for byte in range(256) if byte & 0x7F < _LARGE)
_ZERO = b"\x00\x80"


def looks_trained(adapter: Adapter) -> bool:
    """Whether `find_value_faults` is sure to find nothing."""
    updates = adapter.updates.values()
    tensors = [tensor for update in updates for tensor in update.tensors().values()]
    tensors += [saved.tensor for saved in adapter.saved.values()]
    plain = all(update.as_lora() and update.scale for update in updates)
    return plain and all(map(_is_finite_and_not_zero, tensors))


def _is_finite_and_not_zero(tensor: TensorRef) -> bool:
    if not tensor.dtype.is_float:
        return False
    size, has_values = tensor.dtype.size, False
    for start, stop in split_rows(tensor.numel, 1):
        tops = tensor.read(start * size, (stop - start) * size)[size - 1 :: size]
        if tops.translate(None, _ORDINARY):
            return False
        has_values = has_values or bool(tops.strip(_ZERO))
    return has_values
