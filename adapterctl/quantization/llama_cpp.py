"""What only llama.cpp can do: choose the types of a mixture such as Q4_K_M, and encode K-quants."""

from __future__ import annotations

import ctypes
import functools
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from adapterctl.containers.container import Slot
from adapterctl.containers.gguf.container import Gguf
from adapterctl.errors import Code, UnsupportedError
from adapterctl.tensors import ggml
from adapterctl.tensors.arrays import Array, np
from adapterctl.tensors.dtypes import DType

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
