"""AWQ in its GEMM layout: 4 bits, packed along the outputs, with a scale and a zero point for each group."""

from __future__ import annotations

from adapterctl.errors import Code
from adapterctl.errors.findings import note
from adapterctl.quantization.codec import Codec
from adapterctl.quantization.decoding import FLOATS, Decoding
from adapterctl.quantization.grid import Grid, find_block, parse_block
from adapterctl.quantization.packing import Flipped, UnpackedDown
from adapterctl.tensors import views
from adapterctl.tensors.dtypes import I32

# A word holds the even outputs of eight, then the odd ones.
_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


def decode(decoding: Decoding) -> None:
    layout = decoding.setting("version", "checkpoint_format", "format", default="gemm")
    if decoding.setting("backend", default="") == "llm-awq":
        layout = "llm-awq"
    if layout != "gemm":
        raise decoding.unsupported(
            f"is an AWQ model in the {layout} layout, which adapterctl does not decode"
        )
    for module in decoding.stems(".qweight"):
        _decode(decoding, module)
    if scaled := decoding.stems(".scales"):
        raise decoding.unsupported(
            "is an AWQ model with scaled activations, which a floating-point model cannot hold", scaled
        )
    if decoding.weights:
        note(
            Code.DECODED,
            "AWQ rescales each layer's channels, so the adapter must have been trained on this AWQ model, "
            "not on the original",
        )


def _decode(decoding: Decoding, module: str) -> None:
    packed = decoding.take(f"{module}.qweight", [I32], axes=[2])
    scales = decoding.take(f"{module}.scales", FLOATS, axes=[2])
    inputs, outputs = packed.rows, packed.columns * len(_PLACES)
    stated = parse_block([1, decoding.settings.get("group_size") or decoding.settings.get("q_group_size")])
    block = find_block((outputs, inputs), (outputs, scales.rows), stated)
    if scales.columns != outputs or block is None:
        raise decoding.damaged(
            f"{module}.scales", f"has the shape {list(scales.shape)} for 4-bit codes of {[inputs, outputs]}"
        )
    points = decoding.take(f"{module}.qzeros", [I32], (scales.rows, packed.columns))
    codes, zeros = (UnpackedDown(Flipped(words), 4, outputs, _PLACES) for words in (packed, points))
    values = views.cast(Grid(codes, Flipped(scales), block, zeros), scales.dtype)
    decoding.put(f"{module}.qweight", f"{module}.weight", "awq", decoding.as_stored(module, values))


CODEC = Codec("awq", decode, settings_file="quant_config.json")
