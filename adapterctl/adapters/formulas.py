"""Formulas, which apply an update to a tile, and what they ask of a device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Protocol

from adapterctl.tensors.ref import TensorRef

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


class Formula(ABC):
    """Applies an update to the rows of one stored tensor, top to bottom."""

    needs_survey = False
    """Whether `survey` must see every tile before `apply` is called."""

    def survey(self, tile: Matrix, start: int) -> None:
        raise NotImplementedError

    @abstractmethod
    def apply(self, tile: Matrix, start: int) -> None:
        """Change `tile`, whose first row is row `start`, in place."""

    def factors(self, start: int, stop: int) -> tuple[Matrix, Matrix] | None:
        """Two matrices, if all that `apply` does to these rows is to add their product."""
        return None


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


class Added(Formula):
    def __init__(self, device: Device, delta: TensorRef, factor: float) -> None:
        self._device, self._delta, self._factor = device, delta, factor

    def apply(self, tile: Matrix, start: int) -> None:
        tile += self._device.load(self._delta, start, start + len(tile)) * self._factor


class Product(Formula):
    def __init__(self, device: Device, left: TensorRef, right: TensorRef, factor: float) -> None:
        self._device = device
        self._left = RowBlocks(device, left)
        self._right = device.load(right) * float(factor)

    def apply(self, tile: Matrix, start: int) -> None:
        self._device.add_product(tile, *self.factors(start, start + len(tile)))

    def factors(self, start: int, stop: int) -> tuple[Matrix, Matrix]:
        return self._left.rows(start, stop), self._right


class Rescaled(Formula):
    """Adds a product, and then gives each row or column a stored length, as DoRA does."""

    def __init__(
        self, device: Device, product: Formula, magnitude: Matrix, weight: float, by_column: bool
    ) -> None:
        self._device, self._product, self._weight = device, product, weight
        self._lengths = magnitude * weight
        self.needs_survey = by_column
        self._column_squares: Matrix = 0.0

    def survey(self, tile: Matrix, start: int) -> None:
        self._product.apply(tile, start)
        self._column_squares = self._column_squares + (tile * tile).sum(0)

    def apply(self, tile: Matrix, start: int) -> None:
        kept = None if self._weight == 1 else tile * (1 - self._weight)
        self._product.apply(tile, start)
        if self.needs_survey:
            tile *= divide_by_root(self._lengths.reshape(1, -1), self._column_squares.reshape(1, -1))
        else:
            self._device.rescale_rows(tile, self._lengths[start : start + len(tile)])
        if kept is not None:
            tile += kept


def divide_by_root(lengths: Matrix, squares: Matrix) -> Matrix:
    """Give the factors that bring vectors to `lengths`. Where `squares` overflowed, give NaN, not 0."""
    return lengths / squares**0.5 + 0 * squares
