"""IA3: each output, or for feed-forward layers each input, is multiplied by a learned number."""

from __future__ import annotations

from dataclasses import dataclass, replace

from adapterctl.adapters.formulas import Device, Formula, Matrix
from adapterctl.adapters.kind import Kind, ModuleFault, Settings, Tensors
from adapterctl.adapters.update import Update
from adapterctl.errors import Code
from adapterctl.tensors import views
from adapterctl.tensors.ref import Shape, TensorRef


@dataclass(frozen=True, kw_only=True)
class Ia3(Update):
    kind = "ia3"
    peft_method = "IA3"
    is_resizable = False
    states_whole_shape = False
    vector: TensorRef
    on_inputs: bool

    @property
    def shape(self) -> Shape:
        return (1, self.vector.numel) if self.on_inputs else (self.vector.numel, 1)

    @property
    def is_additive(self) -> bool:
        return False

    @property
    def is_feedforward(self) -> bool:
        return self.on_inputs

    @property
    def set_values(self) -> TensorRef:
        return self.vector

    def with_set_values(self, values: TensorRef) -> Ia3:
        return replace(self, vector=values)

    def idle_values(self) -> list[tuple[TensorRef, float]]:
        return [(self.vector, 1.0)]

    def tensors(self) -> dict[str, TensorRef]:
        return {"ia3_l": self.vector}

    def flaw(self) -> str | None:
        return (
            None if self.vector.numel in self.vector.shape else f"{list(self.vector.shape)} is not a vector"
        )

    def fits(self, shape: Shape) -> bool:
        return shape[self.on_inputs :][:1] == (self.vector.numel,)

    def on_bias(self) -> Update | None:
        return None if self.on_inputs else self

    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        vector = device.load(views.reshape(self.vector, (self.vector.numel, 1)))
        return _Multiplied(vector * weight + (1 - weight), by_row=self.on_inputs == transposed)


class _Multiplied(Formula):
    def __init__(self, vector: Matrix, by_row: bool) -> None:
        self._vector, self._by_row = vector, by_row

    def apply(self, tile: Matrix, start: int) -> None:
        if self._by_row:
            tile *= self._vector[start : start + len(tile)]
        else:
            channels = tile.reshape(len(tile), len(self._vector), -1)  # A convolution's kernel comes last.
            channels *= self._vector


def _read(module: str, tensors: Tensors, config: Settings) -> Ia3 | None:
    if tensors.keys() != {"ia3_l"}:
        return None
    vector = tensors["ia3_l"]
    if len(vector.shape) == 2 and vector.numel > 1:
        return Ia3(vector=vector, on_inputs=vector.rows == 1)
    if "feedforward_modules" not in config.values:
        raise ModuleFault(Code.NEEDS_CONFIG, "may scale inputs or outputs; only the config says which")
    return Ia3(vector=vector, on_inputs=config.matches("feedforward_modules", module))


KIND = Kind("IA3", ("ia3_l",), _read, config_fields=("feedforward_modules",))
