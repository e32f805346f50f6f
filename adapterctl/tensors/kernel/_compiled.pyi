"""Buffers are contiguous, and a type is `F32`, `BF16` or `F16`. Sizes that disagree raise ValueError.

An output may be the very buffer of the source, if their types are of one width.
"""

from adapterctl.tensors import Array

_Buffer = Array | memoryview
_Draws = tuple[int, int] | None

def convert(source: _Buffer, source_type: str, out: _Buffer, out_type: str, draws: _Draws, /) -> bool:
    """Returns whether every value is finite in `out_type`. If not, and with `draws`, `out` is garbage."""

def add_product(
    source: _Buffer,
    source_type: str,
    left: _Buffer,
    right: _Buffer,
    rank: int,
    out: _Buffer,
    out_type: str,
    draws: _Draws,
    /,
) -> bool:
    """`out = source + left @ right`. Returns whether it is finite. If not, a 16-bit `out` is garbage."""

def rescale_rows(tile: _Buffer, lengths: _Buffer, /) -> None:
    """Gives each row of a float32 tile its length."""

def decode(
    codes: _Buffer, table: _Buffer | None, scales: _Buffer, block: int, out: _Buffer, out_type: str, /
) -> None:
    """Each byte's one or two values in `table`, or else as E4M3, times the scale of their block."""

def decode_ggml(blocks: _Buffer, block_type: str, out: _Buffer, /) -> None:
    """To float32, from `Q8_0`, `Q4_0`, `Q4_K`, `Q5_K` or `Q6_K`."""

def audit(
    before: _Buffer, exact: _Buffer, stored: _Buffer, stored_type: str, grid_type: str, /
) -> tuple[float, ...]:
    """The fields of `compute.measure.Sums`."""

def compare(
    first: _Buffer, first_type: str, second: _Buffer, second_type: str, atol: float, rtol: float, /
) -> tuple[float, float, float, float, bool]:
    """The largest gap; the squares of the gaps, of `first` and of `second`; and whether all are tolerated."""

def find_largest(values: _Buffer, out: _Buffer, /) -> None:
    """The largest magnitude in each of as many equal blocks as `out` has values. Both are float32."""

def encode(values: _Buffer, factors: _Buffer, out: _Buffer, bounds: _Buffer = ..., /) -> None:
    """Equal blocks, each times its factor, as E4M3, or as pairs of 4-bit places among 15 `bounds`."""

def count_magnitudes(values: _Buffer, high: int, counts: _Buffer, /) -> None:
    """Counts the low 16 bits of the magnitudes that have these `high` bits, or with -1 all high bits."""

def elect_signs(parts: _Buffer, floors: _Buffer, weights: _Buffer, out: _Buffer, /) -> None:
    """As `_elect_signs` in `compute.mixing`. No weight may be 0."""

def list_instruction_sets() -> list[str]:
    """Those that this processor has, the fastest first."""

def select_instruction_set(name: str, /) -> None: ...
