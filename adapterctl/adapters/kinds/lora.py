"""LoRA and DoRA: Δ = scale·B·A, and for DoRA each output unit rescaled to a stored length."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from adapterctl.adapters.kind import Kind, Settings, Tensors
from adapterctl.adapters.kinds.difference import Difference
from adapterctl.adapters.kinds.factored import state_alpha, with_core
from adapterctl.adapters.update import Device, Formula, Matrix, RowBlocks, Update
from adapterctl.tensors import views
from adapterctl.tensors.ref import Shape, TensorRef


@dataclass(frozen=True, kw_only=True)
class Lora(Update):
    kind = "lora"
    peft_method = "LORA"
    sums_exactly = True
    a: TensorRef
    """[rank, in, *kernel]"""
    b: TensorRef
    """[out, rank, 1…]"""
    scale: float
    alpha: float | None = None
    magnitude: TensorRef | None = None
    bias: TensorRef | None = None
    embedding: bool = False

    @property
    def rank(self) -> int:
        return self.a.rows

    @property
    def shape(self) -> Shape:
        return (self.b.rows, *self.a.shape[1:])

    @property
    def transposed(self) -> bool | None:
        return True if self.embedding else None

    @property
    def is_additive(self) -> bool:
        return self.magnitude is None

    @property
    def needs_bias(self) -> bool:
        return self.bias is not None

    def tensors(self) -> dict[str, TensorRef]:
        names = (
            ("lora_embedding_A", "lora_embedding_B") if self.embedding else ("lora_A.weight", "lora_B.weight")
        )
        optional = {"lora_B.bias": self.bias, "lora_magnitude_vector": self.magnitude}
        return {names[0]: self.a, names[1]: self.b} | {k: v for k, v in optional.items() if v is not None}

    def flaw(self) -> str | None:
        a, b = self.a.shape, self.b.shape
        if len(b) < 2 or len(a) < 2 or a[0] != b[1] or math.prod(b[2:]) != 1:
            grouped = len(a) > 2 and len(b) > 2 and b[1] and a[0] > b[1] and a[0] % b[1] == 0
            cause = (
                "it is a grouped convolution, which peft does not merge" if grouped else "their ranks differ"
            )
            return f"A is {list(a)} and B is {list(b)}: {cause}"
        for name, tensor in (("magnitude", self.magnitude), ("bias", self.bias)):
            if tensor is not None and tensor.numel != b[0]:
                return f"the {name} has {tensor.numel} values for {b[0]} outputs"
        return None

    def on_bias(self) -> Update | None:
        return None if self.bias is None else Difference(delta=self.bias, factor=self.scale)

    @property
    def label(self) -> str:
        return "lora" if self.magnitude is None else "dora"

    @property
    def set_values(self) -> TensorRef | None:
        return self.magnitude

    def with_set_values(self, values: TensorRef) -> Lora:
        return replace(self, magnitude=values)

    def as_lora(self) -> Lora:
        return self

    def idle_values(self) -> list[tuple[TensorRef, float]]:
        return [(self.a, 0.0), (self.b, 0.0)]

    def kohya_tensors(self) -> dict[str, TensorRef] | None:
        if self.embedding:
            return None
        lora, alpha = state_alpha(self)
        tensors = {"lora_down.weight": lora.a, "lora_up.weight": lora.b, "alpha": alpha}
        if lora.magnitude:
            tensors["dora_scale"] = views.reshape(lora.magnitude, (lora.b.rows, *(1 for _ in lora.shape[1:])))
        if lora.bias:
            tensors["diff_b"] = views.scaled(lora.bias, lora.scale)
        return tensors

    def factors(self, transposed: bool = False) -> tuple[TensorRef, TensorRef]:
        """Two matrices whose product, times `scale`, has the stored weight's orientation."""
        a, b = views.as_matrix(self.a), views.as_matrix(self.b)
        return (views.transpose(a), views.transpose(b)) if transposed else (b, a)

    def with_scale(self, scale: float) -> Lora:
        factor = self.scale / scale
        bias = self.bias and views.scaled(self.bias, factor)
        return replace(self, b=views.scaled(self.b, factor), bias=bias, scale=scale, alpha=scale * self.rank)

    def padded(self, rank: int) -> Lora:
        """The same update of a matrix at a higher rank, filled up with zeros."""
        if not (extra := rank - self.rank):
            return self
        a = views.join([self.a, views.zeros(self.a.dtype, (extra, self.a.columns))])
        b = views.join([self.b, views.zeros(self.b.dtype, (self.b.rows, extra))], axis=1)
        return replace(self, a=a, b=b)

    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        if self.magnitude is None:
            return _Product(self, device, weight, transposed)
        magnitude = device.load(views.reshape(self.magnitude, (self.magnitude.numel, 1)))
        return Rescaled(device, _Product(self, device, 1.0, transposed), magnitude, weight, transposed)


class _Product(Formula):
    def __init__(self, lora: Lora, device: Device, weight: float, transposed: bool) -> None:
        left, right = lora.factors(transposed)
        self._device = device
        self._left = RowBlocks(device, left)
        self._right = device.load(right) * float(lora.scale * weight)

    def apply(self, tile: Matrix, start: int) -> None:
        self._device.add_product(tile, *self.factors(start, start + len(tile)))

    def factors(self, start: int, stop: int) -> tuple[Matrix, Matrix]:
        return self._left.rows(start, stop), self._right


class Rescaled(Formula):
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
            tile *= self._lengths.reshape(1, -1) / self._column_squares.reshape(1, -1) ** 0.5
        else:
            self._device.rescale_rows(tile, self._lengths[start : start + len(tile)])
        if kept is not None:
            tile += kept


def from_factors(module: str, tensors: Tensors, config: Settings) -> Lora | None:
    embedding = "lora_embedding_A" in tensors
    pair = ("lora_embedding_A", "lora_embedding_B") if embedding else ("lora_A", "lora_B")
    if tensors.keys() - {"lora_magnitude_vector", "lora_B.bias"} != set(pair):
        return None
    a, b = (tensors[role] for role in pair)
    return Lora(
        a=a,
        b=b,
        scale=config.scale(module, a.rows),
        alpha=config.alpha(module),
        magnitude=tensors.get("lora_magnitude_vector"),
        bias=tensors.get("lora_B.bias"),
        embedding=embedding,
    )


def _read(module: str, tensors: Tensors, config: Settings) -> Lora | None:
    return None if config.method == "ADALORA" else from_factors(module, tensors, config)


def _read_kohya(tensors: Tensors) -> Lora | None:
    if tensors.keys() - {"lora_mid"} != {"lora_A", "lora_B"}:
        return None
    a, middle = tensors["lora_A"], tensors.get("lora_mid")
    if middle is not None:
        if len(a.shape) < 2 or middle.shape[1:2] != (a.rows,) or a.columns != a.shape[1]:
            return None
        a = with_core(a, middle)
    return Lora(a=a, b=tensors["lora_B"], scale=1.0)


KIND = Kind(
    "LORA",
    ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector"),
    _read,
    _read_kohya,
    alpha_field="lora_alpha",
    config_fields=("use_rslora", "use_dora", "lora_bias", "init_lora_weights", "target_parameters"),
    occurs_in_lora=True,
)
