"""MXFP4, as gpt-oss ships it: [experts, out, in/32, 16] bytes, for a weight of [experts, in, out]."""

from __future__ import annotations

from adapterctl.quantization.codec import Codec, Decoding
from adapterctl.quantization.views import E2M1, Flipped, Grid, UnpackedDown, as_exponents, map_matrices
from adapterctl.tensors import views
from adapterctl.tensors.dtypes import F8_E8M0, U8
from adapterctl.tensors.ref import TensorRef

_BLOCK = 32


def decode(decoding: Decoding) -> None:
    for name in decoding.stems("_blocks"):
        packed = decoding.take(f"{name}_blocks", [U8], axes=[4])
        experts, outputs, blocks, block_bytes = packed.shape
        if 2 * block_bytes != _BLOCK:
            raise decoding.damaged(f"{name}_blocks", f"has blocks of {block_bytes} bytes")
        scales = as_exponents(decoding.take(f"{name}_scales", (U8, F8_E8M0), packed.shape[:-1]))
        packed = views.reshape(packed, (experts, outputs, blocks * block_bytes))
        decoding.put(f"{name}_blocks", name, "mxfp4", map_matrices(_decode_expert, packed, scales))


def _decode_expert(packed: TensorRef, scales: TensorRef) -> Grid:
    return Grid(
        UnpackedDown(Flipped(packed), 4, 2 * packed.columns), Flipped(scales), (_BLOCK, 1), table=E2M1
    )


CODEC = Codec("mxfp4", decode, fields="dequantize")
