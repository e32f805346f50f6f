"""An update: what an adapter does to one weight, as shape rules and a formula for a tile."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from adapterctl.tensors.ref import Shape, TensorRef

Matrix = Any
"""A float32 numpy array or torch tensor. Formulas use only the operators that both share."""

_BLOCK_ELEMENTS = 1 << 20


class Device(Protocol):
    def load(self, tensor: TensorRef, start: int = 0, stop: int | None = None) -> Matrix:
        """Rows `start` to `stop`, with all later axes flattened."""

    def add_product(self, tile: Matrix, left: Matrix, right: Matrix) -> None:
        """`tile += left @ right`."""


class Formula(ABC):
    """Applies an update to the rows of one stored tensor, top to bottom."""

    needs_survey = False
    """Whether `survey` must see every tile before `apply` is called."""

    def survey(self, tile: Matrix, start: int) -> None:
        raise NotImplementedError

    @abstractmethod
    def apply(self, tile: Matrix, start: int) -> None:
        """Change `tile`, whose first row is row `start`, in place."""


@dataclass(frozen=True, kw_only=True)
class Update(ABC):
    kind: ClassVar[str]
    sources: tuple[str, ...] = ()
    """The input tensors that it accounts for."""

    @abstractmethod
    def tensors(self) -> dict[str, TensorRef]:
        """Its tensors, each under the ending that peft gives its key."""

    @abstractmethod
    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        """`W + weight·(merged − W)`. `transposed` is for tensors stored as [in, out]."""

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """[out, in, *kernel] of the weight that it expects."""

    def flaw(self) -> str | None:
        """Why its tensors cannot belong together, if so."""
        return None

    def fits(self, shape: Shape) -> bool:
        """Whether it can apply to a weight of [out, in, *kernel]. A flattened or 1×1 kernel fits too."""
        own = self.shape
        if len(own) > 2 and len(shape) > 2:
            return own in (shape, (*shape, 1))  # peft gives a Conv1d's Tucker core a fourth axis.
        return own[:1] == shape[:1] and math.prod(own[1:]) == math.prod(shape[1:])

    @property
    def transposed(self) -> bool | None:
        """Whether its weight is stored as [in, out]; None where the base decides."""
        return None

    @property
    def is_additive(self) -> bool:
        """Whether its effect is the same on any weight, so that it has a meaning without a base."""
        return True

    @property
    def needs_bias(self) -> bool:
        return False

    def on_bias(self) -> Update | None:
        """Its effect on the layer's bias."""
        return None

    def describe(self) -> tuple[str, int | None, float | None, float | None]:
        """Kind, rank, alpha and effective scale, for reports."""
        return self.kind, None, None, None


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
