"""LyCORIS's DoRA, on top of any update and along either axis. peft's own is part of `Lora`."""

from __future__ import annotations

from dataclasses import dataclass, replace

from adapterctl.adapters.kinds.lora import Rescaled
from adapterctl.adapters.update import Device, Formula, Matrix, Update, Wrapper
from adapterctl.tensors import views
from adapterctl.tensors.ref import Shape, TensorRef


@dataclass(frozen=True, kw_only=True)
class Decomposed(Wrapper):
    kind = "decomposed"
    direction: Update
    magnitude: TensorRef
    """[out, 1…], or [1, in, 1…] for the length of each input's weights."""

    @property
    def on_inputs(self) -> bool:
        return self.magnitude.rows != self.shape[0]

    @property
    def shape(self) -> Shape:
        return self.direction.shape

    @property
    def inner(self) -> Update:
        return self.direction

    @property
    def core(self) -> Update:
        return self.direction

    @property
    def is_additive(self) -> bool:
        return False

    @property
    def set_values(self) -> TensorRef:
        return self.magnitude

    def with_set_values(self, values: TensorRef) -> Decomposed:
        return replace(self, magnitude=values)

    def fits(self, shape: Shape) -> bool:
        return self.direction.fits(shape) and (not self.on_inputs or shape[1:2] == (self.magnitude.numel,))

    def tensors(self) -> dict[str, TensorRef]:
        return self.direction.tensors() | {"dora_scale": self.magnitude}

    def flaw(self) -> str | None:
        if flaw := self.direction.flaw():
            return flaw
        count = self.magnitude.numel
        if self.on_inputs:
            # A flattened kernel hides the number of inputs, but for being a multiple of it.
            sound = (
                self.magnitude.shape[:2] == (1, count) and len(self.shape) > 1 and not self.shape[1] % count
            )
        else:
            sound = count == self.shape[0]
        return (
            None
            if sound
            else f"dora_scale is {list(self.magnitude.shape)} for a weight of {list(self.shape)}"
        )

    @property
    def label(self) -> str:
        name = "dora" if self.direction.label == "lora" else f"{self.direction.label} with dora"
        return f"{name} on inputs" if self.on_inputs else name

    def with_scale(self, scale: float) -> Decomposed:
        return replace(self, direction=self.direction.with_scale(scale))

    def kohya_tensors(self) -> dict[str, TensorRef] | None:
        direction = self.direction.kohya_tensors()
        return direction and direction | {"dora_scale": self.magnitude}

    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        direction = self.direction.formula(device, 1.0, False)
        magnitude = device.load(views.reshape(self.magnitude, (self.magnitude.numel, 1)))
        if self.on_inputs:
            return _ByInput(direction, magnitude, weight)
        return Rescaled(device, direction, magnitude, weight, False)


class _ByInput(Formula):
    """An input's length is taken over every output and every position of the kernel."""

    needs_survey = True

    def __init__(self, direction: Formula, magnitude: Matrix, weight: float) -> None:
        self._direction, self._magnitude, self._weight = direction, magnitude, weight
        self._squares: Matrix = 0.0

    def survey(self, tile: Matrix, start: int) -> None:
        self._direction.apply(tile, start)
        self._squares = self._squares + (tile * tile).sum(0).reshape(len(self._magnitude), -1).sum(1)

    def apply(self, tile: Matrix, start: int) -> None:
        kept = tile * (1 - self._weight)
        self._direction.apply(tile, start)
        factors = self._magnitude * self._weight / self._squares[:, None] ** 0.5
        tile[:] = (tile.reshape(len(tile), len(factors), -1) * factors).reshape(len(tile), -1) + kept
