"""IA3: each output, or for feed-forward layers each input, is multiplied by a learned number."""

from dataclasses import dataclass

from adapterctl.adapters.kind import Kind, ModuleFault, Settings, Tensors
from adapterctl.adapters.update import Device, Formula, Matrix, Update, load_column
from adapterctl.errors import Code
from adapterctl.tensors import Shape, TensorRef


@dataclass(frozen=True, kw_only=True)
class Ia3(Update):
    kind = "ia3"
    peft_method = "IA3"
    is_additive = is_resizable = states_whole_shape = False
    set_field = "vector"
    vector: TensorRef
    on_inputs: bool

    @property
    def shape(self) -> Shape:
        return (1, self.vector.numel) if self.on_inputs else (self.vector.numel, 1)

    def idle_values(self) -> list[tuple[TensorRef, float]]:
        return [(self.vector, 1.0)]

    def tensors(self) -> dict[str, TensorRef]:
        return {"ia3_l": self.vector}

    def flaw(self) -> str | None:
        shape = self.vector.shape
        return None if self.vector.numel in shape else f"{list(shape)} is not a vector"

    def fits(self, shape: Shape) -> bool:
        return shape[self.on_inputs :][:1] == (self.vector.numel,)

    def on_bias(self) -> Update | None:
        return None if self.on_inputs else self

    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        vector = load_column(device, self.vector) * weight + (1 - weight)

        def apply(tile: Matrix, start: int) -> None:
            if self.on_inputs == transposed:
                tile *= vector[start : start + len(tile)]
            else:
                channels = tile.reshape(len(tile), len(vector), -1)  # A convolution's kernel comes last.
                channels *= vector

        return Formula(apply)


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
