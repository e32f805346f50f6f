"""GGUF's quantized weights. The container decodes them, and the gguf package or llama.cpp encodes them."""

import ctypes
import functools
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from adapterctl.architectures.part import Part
from adapterctl.containers.checkpoint import Slot
from adapterctl.containers.gguf import Gguf, list_block_types
from adapterctl.errors import Code, UnsupportedError
from adapterctl.quantization.codec import Codec, Decoding, Encoded, Encoder, Settings
from adapterctl.tensors import F16, F32, Array, DType, Shape, ggml, np
from adapterctl.tensors.floats import Draws, pick_levels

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
            packed = encode_rows(values, self.dtype)

        def restore() -> Array:
            restored = np.empty(values.shape, np.float32)
            ggml.decode_blocks(packed, self.dtype, restored.reshape(-1))
            return restored

        return Encoded(packed, np.empty(0), restore)  # The scales lie inside the blocks.

    def list_slots(self, name: str, shape: Shape, dtype: DType) -> list[Slot]:
        return [Slot(name, self.dtype, (*shape[:-1], shape[-1] // ggml.count_block_values(self.dtype)))]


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
    """Round to float16, in one direction. What float32's own rounding has added does not count."""
    halves = values.astype(np.float16)
    is_short = (values - halves) * np.sign(towards) > np.abs(values) * 2.0**-22
    return np.where(is_short, np.nextafter(halves, np.float16(towards)), halves)


def require_encoder(dtype: DType) -> None:
    if dtype.name in _GGML_TYPES:
        load_encoder(find_program())
    elif dtype.name not in PLAIN_TYPES:
        raise UnsupportedError(
            f"adapterctl does not write {dtype.name}",
            hint="Choose another format, or merge without --quantize and run llama-quantize on the result.",
        )


def decode(decoding: Decoding) -> None:
    base = decoding.base
    assert base.checkpoint.header is not None
    decoding.dtype = F32
    for name in base.tensors:
        dtype = base.checkpoint.header.stored[base.origins[name].name if base.origins else name].dtype
        if ggml.count_block_values(dtype) > 1:
            decoding.put(name, dtype.name, decoding.unclaimed.pop(name))


def find_settings(base: Part) -> Settings | None:
    formats = list_block_types(base.checkpoint.header) if base.checkpoint.header else []
    return {"formats": formats} if formats else None


CODEC = Codec("ggml", decode, find_settings=find_settings)


_PROGRAM = "llama-quantize"
_LIBRARIES = ("libggml-base.so*", "libggml-base*.dylib", "ggml-base.dll")
_CHOICE = re.compile(r"^\[ *\d+/ *\d+\] +(\S+) +- \[.*type = +(\w+)(?:.*\((\w+)\))?", re.MULTILINE)


def find_program() -> Path:
    if found := shutil.which(_PROGRAM):
        return Path(found).resolve()
    raise _explain_absence(f"{_PROGRAM} is not on the PATH")


@functools.cache
def load_encoder(program: Path) -> Any:
    """ggml's `ggml_quantize_chunk`, from the library that was installed with `program`."""
    folders = (program.parent, program.parent.parent / "lib", program.parent.parent / "lib64")
    paths = [path for folder in folders for pattern in _LIBRARIES for path in sorted(folder.glob(pattern))]
    if not paths:
        raise _explain_absence(f"{program} has no ggml-base library beside it")
    try:
        function = ctypes.CDLL(str(paths[0])).ggml_quantize_chunk
    except (OSError, AttributeError) as error:
        raise _explain_absence(f"{paths[0]} does not load ({error})") from None
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    function.argtypes = (ctypes.c_int, pointer, pointer, count, count, count, pointer)
    function.restype = ctypes.c_size_t
    return function


def encode_rows(values: Array, dtype: DType) -> Array:
    values = np.ascontiguousarray(values, np.float32)
    packed = np.empty(values.size // ggml.count_block_values(dtype) * dtype.size, np.uint8)
    kind = int(ggml.find_kind(dtype.code))
    load_encoder(find_program())(kind, values.ctypes.data, packed.ctypes.data, 0, *values.shape, None)
    return packed


def choose_mixture(mixture: str, slots: Sequence[Slot], entries: Mapping[str, Any]) -> dict[str, str]:
    """The code of each tensor's type. The program's dry run is shown a file with a header and no data."""
    parts = Gguf().lay_out(slots, entries)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "outline.gguf")
        with path.open("wb") as file:
            file.write(next(part for part in parts if isinstance(part, bytes)))
            file.truncate(sum(len(part) if isinstance(part, bytes) else part.nbytes for part in parts))
        command = [str(find_program()), "--dry-run", "--allow-requantize", str(path), mixture.upper()]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=folder)
    chosen = {name: (new or old).upper() for name, old, new in _CHOICE.findall(done.stderr + done.stdout)}
    if done.returncode or chosen.keys() != {slot.name for slot in slots}:
        raise UnsupportedError(
            f"`{_PROGRAM} --dry-run` did not say which types {mixture} gives this model's tensors",
            details=done.stderr.splitlines()[-3:],
            hint=f"Update llama.cpp, or merge without --quantize and run {_PROGRAM} on the result.",
        )
    return chosen


def _explain_absence(cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"this format is encoded by llama.cpp, and {cause}",
        code=Code.MISSING_EXTRA,
        hint="Install llama.cpp with its shared libraries, as in `conda install -c conda-forge llama.cpp`. "
        "--quantize q8_0 works without it.",
    )
