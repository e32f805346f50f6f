"""The compiled kernel, where the installation could build it. Every caller has a numpy path beside it."""

from __future__ import annotations

import functools
import importlib
import os
from typing import TYPE_CHECKING

from adapterctl.errors import UsageError
from adapterctl.tensors import BF16, F16, F32, DType

if TYPE_CHECKING:
    from adapterctl.tensors.kernel import _compiled as compiled
else:
    try:
        compiled = importlib.import_module(f"{__name__}._compiled")
    except ImportError:
        compiled = None

__all__ = ["choose_path", "compiled", "handles", "list_paths", "multiplies"]

NUMPY = "numpy"
VARIABLE = "ADAPTERCTL_KERNEL"

_WIDE_PATHS = ("avx512", "avx2")
_HIGHEST_NARROW_RANK = 16
_TYPES = frozenset((F32, BF16, F16))


def list_paths() -> list[str]:
    """The ways of computing that can run here, the fastest first."""
    return [NUMPY] if compiled is None else [*compiled.list_instruction_sets(), NUMPY]


@functools.cache
def choose_path() -> str:
    paths = list_paths()
    path = os.environ.get(VARIABLE, "").strip().lower() or paths[0]
    if path not in paths:
        raise UsageError(
            f"{VARIABLE} is {path}, which this installation cannot run on this processor",
            hint=f"Unset it, or set it to {' or '.join(paths)}.",
        )
    if path != NUMPY:
        compiled.select_instruction_set(path)
    return path


def handles(*dtypes: DType) -> bool:
    """Whether `compiled` is to be used for values of these types."""
    return choose_path() != NUMPY and _TYPES.issuperset(dtypes)


def multiplies(rank: int) -> bool:
    """Whether `compiled` is to compute a product. With 128-bit vectors, a high rank is left to BLAS."""
    return handles() and rank > 0 and (rank <= _HIGHEST_NARROW_RANK or choose_path() in _WIDE_PATHS)
