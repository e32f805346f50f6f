"""A dense difference, added as it is: ComfyUI's `.diff`, and LoRA's effect on a bias."""

from __future__ import annotations

from dataclasses import dataclass, replace

from adapterctl.adapters.update import Device, Formula, Matrix, Update
from adapterctl.tensors import views
from adapterctl.tensors.ref import Shape, TensorRef


@dataclass(frozen=True, kw_only=True)
class Difference(Update):
    kind = "difference"
    sums_exactly = True
    is_resizable = False
    delta: TensorRef
    factor: float = 1.0

    @property
    def shape(self) -> Shape:
        return self.delta.shape

    @property
    def transposed(self) -> bool:
        return False

    def tensors(self) -> dict[str, TensorRef]:
        return {"diff": self.delta}

    def as_dense(self, weight: float = 1.0) -> TensorRef:
        return views.scaled(self.delta, self.factor * weight)

    def reweight(self, weight: float) -> Difference:
        return replace(self, factor=self.factor * weight)

    def kohya_tensors(self) -> dict[str, TensorRef]:
        return {"diff": self.as_dense()}

    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        return _Added(device, views.transpose(self.delta) if transposed else self.delta, weight * self.factor)


class _Added(Formula):
    def __init__(self, device: Device, delta: TensorRef, factor: float) -> None:
        self._device, self._delta, self._factor = device, delta, factor

    def apply(self, tile: Matrix, start: int) -> None:
        tile += self._device.load(self._delta, start, start + len(tile)) * self._factor
