"""LoKr: Δ is the Kronecker product of two small matrices."""

from __future__ import annotations

from dataclasses import dataclass, replace

from adapterctl.adapters.kind import Kind, ModuleFault, Settings, Tensors
from adapterctl.adapters.kinds.factored import Factored, MatrixPair
from adapterctl.adapters.update import Device, Formula, Matrix
from adapterctl.errors import Code
from adapterctl.tensors.ref import Shape, TensorRef


@dataclass(frozen=True, kw_only=True)
class LoKr(MatrixPair):
    kind = "lokr"
    peft_method = "LOKR"
    swapped: bool = False
    """w2 ⊗ w1, with the kernel still last: what peft computes for a Conv1d whose w2 is stored whole."""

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

    def kohya_tensors(self) -> dict[str, TensorRef] | None:
        return None if self.swapped else super().kohya_tensors()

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


def _read_kohya(tensors: Tensors) -> LoKr | None:
    w1, w2 = (Factored.pick(tensors, f"lokr_w{side}", f"lokr_t{side}") for side in (1, 2))
    update = LoKr(w1=w1, w2=w2) if w1 and w2 else None
    return update if update and update.tensors().keys() == tensors.keys() else None


def _read(module: str, tensors: Tensors, config: Settings) -> LoKr | None:
    if (update := _read_kohya(tensors)) is None:
        return None
    if update.rank is None and "r" not in config.values:
        raise ModuleFault(Code.NEEDS_CONFIG, "is not factored, so only the config has its rank")
    swapped = len(update.w2.shape) == 3 and update.w2.second is None
    return replace(update, swapped=swapped).configured(module, config)


KIND = Kind(
    "LOKR",
    ("lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b", "lokr_t2"),
    _read,
    _read_kohya,
    alpha_field="alpha",
    config_fields=("rank_dropout_scale",),
    shape_fields=("decompose_factor",),
)
