"""bitsandbytes' 8-bit format, LLM.int8(): integer codes, and a scale for each row."""

from __future__ import annotations

import math
from typing import Any

from adapterctl.containers.container import Slot
from adapterctl.quantization.codec import Codec
from adapterctl.quantization.decoding import FLOATS, Decoding
from adapterctl.quantization.encoding import Encoded, Encoder, invert_safely, make_constant
from adapterctl.quantization.grid import Grid
from adapterctl.tensors import views
from adapterctl.tensors.arrays import Array, np
from adapterctl.tensors.dtypes import F16, F32, I8, I32, I64, U8, DType
from adapterctl.tensors.ref import Shape
from adapterctl.tensors.stochastic import Draws, pick_levels

_LEVELS = tuple(range(-127, 128))


def decode(decoding: Decoding) -> None:
    for module in decoding.stems(".SCB"):
        _decode(decoding, module)


def _decode(decoding: Decoding, module: str) -> None:
    name = f"{module}.weight"
    codes = decoding.take(name, [I8], axes=[2])
    scales = decoding.take(f"{module}.SCB", FLOATS, (codes.rows, 1))
    layout = decoding.take_any(f"{module}.weight_format", (U8, I8, I32, I64), ())
    if layout is not None and any(layout.read()):
        raise decoding.unsupported(f"holds {name} in a tiled int8 layout of early bitsandbytes releases")
    block = (1, codes.columns)
    values = Grid(codes, scales, block, factor=1 / 127)
    error = Grid(views.zeros(I8, codes.shape), scales, block, offset=-1, factor=1 / 127 / math.sqrt(12))
    decoding.put(name, name, "int8", decoding.as_stored(module, values), decoding.as_stored(module, error))


class _RowEncoder(Encoder):
    rounds_first_to = F16
    restores_to = F32

    def encode(self, values: Array, draws: Draws | None = None) -> Encoded:
        largest = np.abs(values).max(1, keepdims=True)
        steps = values * (invert_safely(largest) * np.float32(127))
        codes = (pick_levels(steps, _LEVELS, draws) if draws else np.rint(steps)).astype(np.int8)
        return Encoded(codes, largest, lambda: codes * largest * np.float32(1 / 127))

    def list_slots(self, name: str, shape: Shape, dtype: DType) -> list[Slot]:
        module = name.removesuffix(".weight")
        layout = make_constant(f"{module}.weight_format", U8, (), b"\0")
        return [Slot(name, I8, shape), Slot(f"{module}.SCB", F32, shape[:1]), layout]

    def make_config_entry(self, dtype: DType, skipped: list[str]) -> dict[str, Any]:
        return {
            "quant_method": "bitsandbytes",
            "load_in_4bit": False,
            "load_in_8bit": True,
            "llm_int8_skip_modules": skipped,
            "llm_int8_threshold": 6.0,
            "llm_int8_has_fp16_weight": False,
        }


CODEC = Codec(
    "bitsandbytes", decode, (_RowEncoder("int8"),), marker_key="load_in_8bit", describes_itself=True
)
