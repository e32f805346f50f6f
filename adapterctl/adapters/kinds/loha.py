"""LoHa: Δ is the element-wise product of two low-rank matrices."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from adapterctl.adapters.kinds.factored import Factored
from adapterctl.adapters.update import Device, Formula, Matrix, RowBlocks, Update
from adapterctl.tensors import views
from adapterctl.tensors.ref import Shape, TensorRef


@dataclass(frozen=True, kw_only=True)
class LoHa(Update):
    kind = "loha"
    w1: Factored
    w2: Factored
    scale: float = 1.0
    alpha: float | None = None

    @classmethod
    def from_parts(cls, parts: Mapping[str, TensorRef]) -> LoHa | None:
        """At scale 1, from tensors named as peft and LyCORIS name them. None if some are missing."""
        w1, w2 = (Factored.pick(parts, f"hada_w{side}", f"hada_t{side}") for side in (1, 2))
        return cls(w1=w1, w2=w2) if w1 and w2 and w1.second and w2.second else None

    @property
    def rank(self) -> int | None:
        return self.w1.rank

    @property
    def shape(self) -> Shape:
        return self.w1.shape

    def tensors(self) -> dict[str, TensorRef]:
        return self.w1.named("hada_w1", "hada_t1") | self.w2.named("hada_w2", "hada_t2")

    def flaw(self) -> str | None:
        unequal = f"its two products are {list(self.w1.shape)} and {list(self.w2.shape)}"
        return self.w1.flaw() or self.w2.flaw() or (None if self.w1.shape == self.w2.shape else unequal)

    def describe(self) -> tuple[str, int | None, float | None, float | None]:
        return self.kind, self.rank, self.alpha, self.scale

    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        pairs = [side.pair() for side in (self.w1, self.w2)]
        if transposed:
            pairs = [(views.transpose(right), views.transpose(left)) for left, right in pairs]
        return _Hadamard(device, pairs, weight * self.scale)


class _Hadamard(Formula):
    def __init__(self, device: Device, pairs: list[tuple[TensorRef, TensorRef]], factor: float) -> None:
        self._pairs = [(RowBlocks(device, left), device.load(right)) for left, right in pairs]
        self._factor = factor

    def apply(self, tile: Matrix, start: int) -> None:
        first, second = (left.rows(start, start + len(tile)) @ right for left, right in self._pairs)
        first *= second
        first *= self._factor
        tile += first
