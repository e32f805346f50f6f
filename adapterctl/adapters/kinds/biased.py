"""A difference added to a layer's bias, beside any update of its weight: ComfyUI's `.diff_b`."""

from __future__ import annotations

from dataclasses import dataclass, replace

from adapterctl.adapters.kinds.difference import Difference
from adapterctl.adapters.update import Device, Formula, Matrix, Update, Wrapper
from adapterctl.tensors import views
from adapterctl.tensors.ref import Shape, TensorRef


@dataclass(frozen=True, kw_only=True)
class Biased(Wrapper):
    kind = "biased"
    on_weight: Update | None
    bias: TensorRef

    @property
    def shape(self) -> Shape:
        return self.on_weight.shape if self.on_weight else self.bias.shape

    @property
    def inner(self) -> Update:
        return self.on_weight or self.on_bias()

    @property
    def core(self) -> Update | None:
        return self.on_weight and self.on_weight.core

    @property
    def is_additive(self) -> bool:
        return self.on_weight is None or self.on_weight.is_additive

    @property
    def needs_bias(self) -> bool:
        return True

    @property
    def set_values(self) -> TensorRef | None:
        return self.on_weight.set_values if self.on_weight else None

    def with_set_values(self, values: TensorRef) -> Biased:
        return replace(self, on_weight=self.on_weight and self.on_weight.with_set_values(values))

    def fits(self, shape: Shape) -> bool:
        return self.on_weight.fits(shape) if self.on_weight else shape[:1] == self.bias.shape

    def on_bias(self) -> Update:
        return Difference(delta=self.bias)

    def tensors(self) -> dict[str, TensorRef]:
        return (self.on_weight.tensors() if self.on_weight else {}) | {"lora_B.bias": self.bias}

    def flaw(self) -> str | None:
        if flaw := self.on_weight and self.on_weight.flaw():
            return flaw
        sound = len(self.bias.shape) == 1 and self.bias.shape == self.shape[:1]
        if self.on_weight and self.on_weight.as_dense() and len(self.shape) > 2:
            sound |= self.bias.shape == self.shape[1:2]  # A transposed convolution has its inputs first.
        return None if sound else f"the bias is {list(self.bias.shape)} for a weight of {list(self.shape)}"

    def with_scale(self, scale: float) -> Biased:
        return replace(self, on_weight=self.on_weight and self.on_weight.with_scale(scale))

    def reweight(self, weight: float) -> Biased | None:
        on_weight = self.on_weight and self.on_weight.reweight(weight)
        if self.on_weight and not on_weight:
            return None
        return replace(self, on_weight=on_weight, bias=views.scaled(self.bias, weight))

    def idle_values(self) -> list[tuple[TensorRef, float]]:
        return self.on_weight.idle_values() if self.on_weight else []

    def kohya_tensors(self) -> dict[str, TensorRef] | None:
        on_weight = self.on_weight.kohya_tensors() if self.on_weight else {}
        return None if on_weight is None else on_weight | {"diff_b": self.bias}

    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        return self.on_weight.formula(device, weight, False) if self.on_weight else _Unchanged()


class _Unchanged(Formula):
    def apply(self, tile: Matrix, start: int) -> None:
        pass
