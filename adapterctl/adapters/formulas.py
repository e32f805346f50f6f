"""Formulas, which apply an update to a tile, and what they ask of a device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from adapterctl.tensors import TensorRef, views

Matrix = Any
"""A float32 numpy array or torch tensor. Formulas use only the operators that both share."""

_BLOCK_ELEMENTS = 1 << 20


class Device(Protocol):
    def load(self, tensor: TensorRef, start: int = 0, stop: int | None = None) -> Matrix:
        """Rows `start` to `stop`, with all later axes flattened."""

    def add_product(self, tile: Matrix, left: Matrix, right: Matrix) -> None:
        """`tile += left @ right`."""

    def rescale_rows(self, tile: Matrix, lengths: Matrix) -> None:
        """Scale each row so that its norm is the value in that row of `lengths`, which has one column."""


@dataclass(frozen=True)
class Formula:
    """Applies an update to the rows of one stored tensor, top to bottom."""

    apply: Callable[[Matrix, int], None]
    """Changes a tile in place, given the number of its first row."""
    survey: Callable[[Matrix, int], None] | None = None
    """Must see every tile before `apply` is called."""
    factors: Callable[[int, int], tuple[Matrix, Matrix] | None] = lambda start, stop: None
    """Gives two matrices, if all that `apply` does to these rows is to add their product."""


class RowBlocks:
    """The rows of a factor, loaded a block at a time: an embedding's factor is as long as the vocabulary."""

    def __init__(self, device: Device, tensor: TensorRef) -> None:
        self._device, self._tensor = device, tensor
        self._start = self._stop = 0
        self._block: Matrix = None

    def rows(self, start: int, stop: int) -> Matrix:
        if self._block is None or start < self._start or stop > self._stop:
            ahead = max(stop, start + _BLOCK_ELEMENTS // max(1, self._tensor.columns))
            self._start, self._stop = start, min(ahead, self._tensor.rows)
            self._block = self._device.load(self._tensor, self._start, self._stop)
        return self._block[start - self._start : stop - self._start]


def load_column(device: Device, vector: TensorRef) -> Matrix:
    return device.load(views.reshape(vector, (vector.numel, 1)))


def add_product(device: Device, left: TensorRef, right: TensorRef, factor: float) -> Formula:
    blocks, scaled = RowBlocks(device, left), device.load(right) * float(factor)

    def apply(tile: Matrix, start: int) -> None:
        device.add_product(tile, blocks.rows(start, start + len(tile)), scaled)

    return Formula(apply, factors=lambda start, stop: (blocks.rows(start, stop), scaled))


def rescale(device: Device, inner: Formula, magnitude: TensorRef, weight: float, by_column: bool) -> Formula:
    """Apply `inner`, and then give each row a stored length, as DoRA does.

    With `by_column`, each column gets one. A convolution has a column for each position of its kernel.
    """
    lengths = load_column(device, magnitude) * weight
    squares: Matrix = 0.0

    def survey(tile: Matrix, start: int) -> None:
        nonlocal squares
        inner.apply(tile, start)
        squares = squares + (tile * tile).sum(0).reshape(len(lengths), -1).sum(1)

    def apply(tile: Matrix, start: int) -> None:
        kept = None if weight == 1 else tile * (1 - weight)
        inner.apply(tile, start)
        if by_column:
            channels = tile.reshape(len(tile), len(lengths), -1)
            channels *= divide_by_root(lengths, squares[:, None])
        else:
            device.rescale_rows(tile, lengths[start : start + len(tile)])
        if kept is not None:
            tile += kept

    return Formula(apply, survey if by_column else None)


def divide_by_root(lengths: Matrix, squares: Matrix) -> Matrix:
    """Give the factors that bring vectors to `lengths`. Where `squares` overflowed, give NaN, not 0."""
    return lengths / squares**0.5 + 0 * squares
