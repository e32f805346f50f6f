"""One update on one stored tensor."""

from __future__ import annotations

from dataclasses import dataclass

from adapterctl.adapters.update import Update
from adapterctl.tensors.ref import TensorRef, has_same_bytes


@dataclass(frozen=True)
class Placement:
    update: Update
    transposed: bool = False
    """Whether the tensor is stored as [in, out]."""
    weight: float = 1.0
    part: tuple[int, int] = (0, 1)
    """The tensor's rows are cut into `part[1]` equal parts, and the update applies to number `part[0]`."""
    shared: bool = False
    """Whether the weights that are tied to the tensor get the update too."""
    adapter: int = 0
    """Which of a merge's adapters it comes from."""

    def same_effect(self, other: Placement) -> bool:
        first, second = self.update, other.update
        if self._settings() != other._settings():
            return False
        pairs: list[tuple[TensorRef, TensorRef]]
        if (one := first.as_lora()) and (two := second.as_lora()) and first.is_additive:
            pairs = list(zip(one.factors(self.transposed), two.factors(other.transposed), strict=True))
        elif self.transposed == other.transposed and first.tensors().keys() == second.tensors().keys():
            pairs = list(zip(first.tensors().values(), second.tensors().values(), strict=True))
        else:
            return False
        return all(has_same_bytes(*pair) for pair in pairs)

    def _settings(self) -> tuple[object, ...]:
        update = self.update
        return self.weight, self.part, update.label, update.rank, update.alpha, update.scale
