"""ggml's tensor types, as the gguf package lists them. A quantized type's element is a whole block."""

import functools
import importlib
from collections.abc import Iterable
from typing import Any

from adapterctl.errors import Code, UnsupportedError, missing_extra
from adapterctl.tensors import BY_CODE, F32, Array, DType, TensorRef, floats, kernel, np, split_rows, views

_IN_KERNEL = ("Q8_0", "Q4_0", "Q4_K", "Q5_K", "Q6_K")


def import_gguf() -> Any:
    try:
        return importlib.import_module("gguf")
    except ImportError:
        raise missing_extra("gguf", "reading and writing GGUF") from None


@functools.cache
def list_types() -> dict[int, DType]:
    """ggml's types, by their numbers in a file."""
    return {
        int(kind): BY_CODE.get(kind.name) or DType(kind.name, kind.name.lower(), 8 * size)
        for kind, (_, size) in import_gguf().GGML_QUANT_SIZES.items()
    }


def find_kind(code: str) -> Any:
    """The gguf package's member for a type."""
    return import_gguf().GGMLQuantizationType[code]


def count_block_values(dtype: DType) -> int:
    """The number of values in one element, which is 1 for a type that is not quantized."""
    return 1 if dtype.code in BY_CODE else int(import_gguf().GGML_QUANT_SIZES[find_kind(dtype.code)][0])


def decode_blocks(packed: Array, dtype: DType, out: Array) -> None:
    """From flat bytes to flat float32 values."""
    if dtype.code in _IN_KERNEL and kernel.handles():
        kernel.compiled.decode_ggml(packed, dtype.code, out)
        return
    with np.errstate(all="ignore"):
        out[:] = import_gguf().dequantize(packed.reshape(-1, dtype.size), find_kind(dtype.code)).reshape(-1)


class Dequantized(TensorRef):
    """The values that a tensor of blocks stands for."""

    def __init__(self, packed: TensorRef, shape: Iterable[int]) -> None:
        super().__init__(F32, shape, packed)
        self._packed, self._block = views.flatten(packed), count_block_values(packed.dtype)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        out, block = np.frombuffer(buffer, np.float32), self._block
        first, skip = divmod(offset // F32.size, block)
        if skip or len(out) % block:
            whole = np.empty(-(-(skip + len(out)) // block) * block, np.float32)
            self.read_into(floats.as_bytes(whole), first * block * F32.size)
            out[:] = whole[skip : skip + len(out)]
            return
        dtype = self._packed.dtype
        for start, stop in split_rows(len(out) // block, block, 1 << 18):
            packed = self._packed.read((first + start) * dtype.size, (stop - start) * dtype.size)
            try:
                decode_blocks(np.frombuffer(packed, np.uint8), dtype, out[start * block : stop * block])
            except NotImplementedError:
                raise UnsupportedError(
                    f"{next(self.files()).label} holds {dtype.name} weights, which the gguf package does "
                    "not decode",
                    code=Code.QUANTIZED_BASE,
                    hint="Upgrade it with `pip install -U gguf`, or use another quantization of the model.",
                ) from None
