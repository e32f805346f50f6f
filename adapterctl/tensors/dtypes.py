"""Element types, under their safetensors and torch names."""

from __future__ import annotations

from typing import NamedTuple

from adapterctl.errors import UsageError


class DType(NamedTuple):
    code: str
    name: str
    bits: int
    numpy: str | None = None

    @property
    def size(self) -> int:
        return self.bits // 8

    @property
    def is_float(self) -> bool:
        """True for types that hold a weight by themselves. FP8 and narrower need scales, so they don't."""
        return self.code in ("F16", "BF16", "F32", "F64")


BOOL = DType("BOOL", "bool", 8, "?")
U8 = DType("U8", "uint8", 8, "u1")
I8 = DType("I8", "int8", 8, "i1")
I32 = DType("I32", "int32", 32, "<i4")
I64 = DType("I64", "int64", 64, "<i8")
F8_E4M3 = DType("F8_E4M3", "float8_e4m3fn", 8)
F8_E5M2 = DType("F8_E5M2", "float8_e5m2", 8)
F8_E8M0 = DType("F8_E8M0", "float8_e8m0fnu", 8)
F16 = DType("F16", "float16", 16, "<f2")
BF16 = DType("BF16", "bfloat16", 16)
F32 = DType("F32", "float32", 32, "<f4")
F64 = DType("F64", "float64", 64, "<f8")

_ALL = (
    *(BOOL, U8, I8, I32, I64, F8_E4M3, F8_E5M2, F8_E8M0, F16, BF16, F32, F64),
    DType("F4", "float4_e2m1", 4),
    DType("F6_E2M3", "float6_e2m3", 6),
    DType("F6_E3M2", "float6_e3m2", 6),
    DType("F8_E4M3FNUZ", "float8_e4m3fnuz", 8),
    DType("F8_E5M2FNUZ", "float8_e5m2fnuz", 8),
    DType("I16", "int16", 16, "<i2"),
    DType("U16", "uint16", 16, "<u2"),
    DType("U32", "uint32", 32, "<u4"),
    DType("U64", "uint64", 64, "<u8"),
    DType("C64", "complex64", 64, "<c8"),
)
BY_CODE = {dtype.code: dtype for dtype in _ALL}
BY_NAME = {dtype.name: dtype for dtype in _ALL}

_OUTPUT_SPELLINGS = {
    **dict.fromkeys(("bfloat16", "bf16"), BF16),
    **dict.fromkeys(("float16", "fp16"), F16),
    **dict.fromkeys(("float32", "fp32"), F32),
}


def parse_output_dtype(name: str | None) -> DType | None:
    """The type that a `--dtype` value asks for."""
    if name is None:
        return None
    try:
        return _OUTPUT_SPELLINGS[str(name).lower().removeprefix("torch.")]
    except KeyError:
        raise UsageError(f"--dtype {name} is not known", hint="Use bfloat16, float16 or float32.") from None
