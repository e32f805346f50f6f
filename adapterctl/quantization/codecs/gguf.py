"""GGUF's quantized weights. The container decodes them, and the gguf package or ggml itself encodes them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from adapterctl.architectures.part import Part
from adapterctl.containers.container import Slot
from adapterctl.containers.gguf.container import list_block_types
from adapterctl.errors import UnsupportedError
from adapterctl.quantization import llama_cpp
from adapterctl.quantization.codec import Codec, Settings
from adapterctl.quantization.decoding import Decoding
from adapterctl.quantization.encoding import Encoded, Encoder
from adapterctl.tensors import ggml
from adapterctl.tensors.arrays import Array, np
from adapterctl.tensors.dtypes import F16, DType
from adapterctl.tensors.ref import Shape
from adapterctl.tensors.stochastic import Draws, pick_levels

SAME = "same"
"""Each updated weight in the type that it had."""
PLAIN_TYPES = ("q8_0", "q5_1", "q5_0", "q4_1", "q4_0")
"""The gguf package encodes these."""
MIXTURES = ("q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k")
FORMATS = (SAME, *PLAIN_TYPES, *MIXTURES)

# The other types need an importance matrix, without which ggml ends the process.
_GGML_TYPES = ("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs")


@dataclass(frozen=True)
class BlockEncoder(Encoder):
    dtype: DType = F16

    @property
    def takes_draws(self) -> bool:
        return self.name in PLAIN_TYPES

    def encode(self, values: Array, draws: Draws | None = None) -> Encoded:
        if draws:
            packed = _draw_blocks(values.reshape(-1, 32), self.name, draws).reshape(-1)
        elif self.name in PLAIN_TYPES:
            packed = ggml.import_gguf().quantize(values, ggml.find_kind(self.dtype.code)).reshape(-1)
        else:
            packed = llama_cpp.encode_rows(values, self.dtype)

        def restore() -> Array:
            restored = np.empty(values.shape, np.float32)
            ggml.decode_blocks(packed, self.dtype, restored.reshape(-1))
            return restored

        return Encoded(packed, np.empty(0), restore)  # The scales lie inside the blocks.

    def list_slots(self, name: str, shape: Shape, dtype: DType) -> list[Slot]:
        return [Slot(name, self.dtype, (*shape[:-1], shape[-1] // ggml.count_block_values(self.dtype)))]

    def make_config_entry(self, dtype: DType, skipped: list[str]) -> dict[str, Any]:
        return {}


def _draw_blocks(blocks: Array, name: str, draws: Draws) -> Array:
    """Blocks of a plain type. Their levels span all their values, since a clipped one loses its update."""
    bits, low, high = int(name[1]), blocks.min(1, keepdims=True), blocks.max(1, keepdims=True)
    half = 1 << bits - 1
    if name.endswith("_1"):
        levels, least = range(2 * half), _round_half(low, -np.inf)
        scales = _round_half((high - least) / levels[-1], np.inf)
        blocks, fields = blocks - least, [scales, least]
    else:
        # As in ggml, the largest magnitude takes the lowest level, which has no twin above zero.
        levels, is_flipped = range(-half + (bits == 8), half), (high > -low) & (bits < 8)
        down, up = np.where(is_flipped, high, -low), np.where(is_flipped, -low, high)
        scales = _round_half(np.maximum(down / -levels[0], up / levels[-1]), np.inf)
        fields = [np.where(is_flipped, -scales, scales)]
    steps = np.divide(blocks, fields[0], out=np.zeros_like(blocks), where=scales != 0)
    codes = pick_levels(steps, tuple(levels), draws).astype(np.int8)
    if bits == 8:
        fields.append(codes)
    else:
        codes -= levels[0]
        fields += [np.packbits(codes >> 4, axis=1, bitorder="little")] if bits == 5 else []
        fields.append(codes[:, :16] & 15 | codes[:, 16:] << 4)
    return np.hstack([field.view(np.uint8) for field in fields])


def _round_half(values: Array, towards: float) -> Array:
    """To float16, in one direction. What float32's own rounding has added does not count."""
    halves = values.astype(np.float16)
    is_short = (values - halves) * np.sign(towards) > np.abs(values) * 2.0**-22
    return np.where(is_short, np.nextafter(halves, np.float16(towards)), halves)


def require_encoder(dtype: DType) -> None:
    if dtype.name in _GGML_TYPES:
        llama_cpp.load_encoder(llama_cpp.find_program())
    elif dtype.name not in PLAIN_TYPES:
        raise UnsupportedError(
            f"adapterctl does not write {dtype.name}",
            hint="Choose another format, or merge without --quantize and run llama-quantize on the result.",
        )


def decode(decoding: Decoding) -> None:
    base = decoding.base
    assert base.checkpoint.header is not None
    decoding.dtype = F16
    for name in base.tensors:
        dtype = base.checkpoint.header.stored[base.origins[name].name if base.origins else name].dtype
        if ggml.count_block_values(dtype) > 1:
            decoding.put(name, name, dtype.name, decoding.unclaimed.pop(name))


def find_settings(base: Part) -> Settings | None:
    formats = list_block_types(base.checkpoint.header) if base.checkpoint.header else []
    return {"formats": formats} if formats else None


CODEC = Codec("ggml", decode, find_settings=find_settings)
