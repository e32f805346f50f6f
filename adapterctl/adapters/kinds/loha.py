"""LoHa: Δ is the element-wise product of two low-rank matrices."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from adapterctl.adapters.kind import Kind, Settings, Tensors
from adapterctl.adapters.kinds.factored import Factored, MatrixPair
from adapterctl.adapters.update import Device, Formula, Matrix, RowBlocks
from adapterctl.tensors import views
from adapterctl.tensors.ref import Shape, TensorRef


@dataclass(frozen=True, kw_only=True)
class LoHa(MatrixPair):
    kind = "loha"
    peft_method = "LOHA"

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

    def peft_settings(self) -> dict[str, Any]:
        return {"use_effective_conv2d": True} if self.w1.core else {}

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


def _read_kohya(tensors: Tensors) -> LoHa | None:
    w1, w2 = (Factored.pick(tensors, f"hada_w{side}", f"hada_t{side}") for side in (1, 2))
    update = LoHa(w1=w1, w2=w2) if w1 and w2 and w1.second and w2.second else None
    return update if update and update.tensors().keys() == tensors.keys() else None


def _read(module: str, tensors: Tensors, config: Settings) -> LoHa | None:
    update = _read_kohya(tensors)
    return update and update.configured(module, config)


KIND = Kind(
    "LOHA",
    ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b", "hada_t1", "hada_t2"),
    _read,
    _read_kohya,
    alpha_field="alpha",
)
