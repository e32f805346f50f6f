"""The steps of a quantized output: each format's tensors and config entry, as transformers reads them."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from adapterctl.plan.steps import Merge, Recipe, Slot, Step
from adapterctl.quantization.codecs.bitsandbytes import LEVELS, STATE
from adapterctl.tensors.dtypes import F8_E4M3, F32, I8, U8, DType
from adapterctl.tensors.ref import Shape, TensorRef

BLOCK_4BIT = 64
_FP8_BLOCKS = (128, 64, 32)


@dataclass(frozen=True)
class Quantize(Recipe):
    """`merge`, quantized straight from float32. Its slots are the codes, the scales, then `constants`."""

    merge: Merge
    format: str
    block: int
    constants: tuple[bytes, ...] = ()

    def inputs(self) -> Iterator[TensorRef]:
        return self.merge.inputs()


def quantize_step(name: str, merge: Merge, format: str, block: int) -> Step:
    rows, columns = shape = merge.source.shape
    module = name.removesuffix(".weight")
    constants: tuple[bytes, ...] = ()
    if format == "fp8":
        grid = (math.ceil(rows / block), math.ceil(columns / block))
        slots = [Slot(name, F8_E4M3, shape), Slot(f"{name}_scale_inv", F32, grid)]
    elif format == "int8":
        constants = (b"\0",)
        slots = [
            Slot(name, I8, shape),
            Slot(f"{module}.SCB", F32, (rows,)),
            Slot(f"{module}.weight_format", U8, ()),
        ]
    else:
        state = {"quant_type": format, "blocksize": block, "dtype": merge.dtype.name, "shape": shape}
        constants = (struct.pack("<16f", *LEVELS[format]), json.dumps(state).encode())
        slots = [
            Slot(name, U8, (math.ceil(rows * columns / 2), 1)),
            Slot(f"{name}.absmax", F32, (math.ceil(rows * columns / block),)),
            Slot(f"{name}.quant_map", F32, (16,)),
            Slot(name + STATE + format, U8, (len(constants[1]),)),
        ]
    return Step(tuple(slots), Quantize(merge, format, block, constants))


def fp8_block(shapes: Sequence[Shape]) -> int:
    """128, which all kernels take, unless most of the weights do not divide by it."""
    for block in _FP8_BLOCKS:
        fitting = sum(math.prod(shape) for shape in shapes if fits_fp8(shape, block))
        if 2 * fitting > sum(map(math.prod, shapes)):
            return block
    return _FP8_BLOCKS[0]


def fits_fp8(shape: Shape, block: int) -> bool:
    """transformers' decoder and kernels disagree on a partial block, unless it is the only one."""
    return all(size < block or size % block == 0 for size in shape)


def config_entry(format: str, block: int, dtype: DType, skipped: list[str]) -> dict[str, Any]:
    if format == "fp8":
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [block, block],
            "modules_to_not_convert": skipped,
        }
    entry = {
        "quant_method": "bitsandbytes",
        "load_in_4bit": format != "int8",
        "load_in_8bit": format == "int8",
        "llm_int8_skip_modules": skipped,
    }
    if format == "int8":
        return entry | {"llm_int8_threshold": 6.0, "llm_int8_has_fp16_weight": False}
    return entry | {
        "bnb_4bit_quant_type": format,
        "bnb_4bit_compute_dtype": dtype.name,
        "bnb_4bit_quant_storage": "uint8",
        "bnb_4bit_use_double_quant": False,
    }
