"""LoKr: Δ is the Kronecker product of two small matrices."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from adapterctl.adapters.kinds.factored import Factored
from adapterctl.adapters.update import Device, Formula, Matrix, Update
from adapterctl.tensors.ref import Shape, TensorRef


@dataclass(frozen=True, kw_only=True)
class LoKr(Update):
    kind = "lokr"
    w1: Factored
    w2: Factored
    scale: float = 1.0
    alpha: float | None = None
    swapped: bool = False
    """w2 ⊗ w1, with the kernel still last: what peft computes for a Conv1d whose w2 is stored whole."""

    @classmethod
    def from_parts(cls, parts: Mapping[str, TensorRef]) -> LoKr | None:
        """At scale 1, from tensors named as peft and LyCORIS name them. None if some are missing."""
        w1, w2 = (Factored.pick(parts, f"lokr_w{side}", f"lokr_t{side}") for side in (1, 2))
        return cls(w1=w1, w2=w2) if w1 and w2 else None

    @property
    def rank(self) -> int | None:
        """None where neither matrix is factored."""
        return self.w2.rank or self.w1.rank

    @property
    def shape(self) -> Shape:
        w1, w2 = self.w1.shape, self.w2.shape
        return (w1[0] * w2[0], w1[1] * w2[1], *w2[2:])

    def tensors(self) -> dict[str, TensorRef]:
        return self.w1.named("lokr_w1", "lokr_t1") | self.w2.named("lokr_w2", "lokr_t2")

    def flaw(self) -> str | None:
        return self.w1.flaw() or self.w2.flaw() or (None if len(self.w1.shape) == 2 else "w1 is not a matrix")

    def describe(self) -> tuple[str, int | None, float | None, float | None]:
        return self.kind, self.rank, self.alpha, self.scale

    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        w1, w2 = (_whole(device, side) for side in (self.w1, self.w2))
        w1 = w1 * (weight * self.scale)
        if self.swapped:
            return _Kronecker(w2, w1, kernel=self.w2.shape[2])
        return _Kronecker(w1.T, w2.T) if transposed else _Kronecker(w1, w2)


def _whole(device: Device, side: Factored) -> Matrix:
    if side.second is None:
        return device.load(side.first)
    left, right = side.pair()
    return device.load(left) @ device.load(right)


class _Kronecker(Formula):
    def __init__(self, outer: Matrix, inner: Matrix, kernel: int = 1) -> None:
        self._outer, self._inner = outer.reshape(len(outer), -1, 1, kernel), inner[:, None, :, None]

    def apply(self, tile: Matrix, start: int) -> None:
        rows, height = range(start, start + len(tile)), len(self._inner)
        outer = self._outer[[row // height for row in rows]]
        inner = self._inner[[row % height for row in rows]]
        tile += (outer * inner).reshape(len(tile), -1)
