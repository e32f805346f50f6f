"""Some rows of an update, on a stored tensor that keeps them in other places than the weight in memory."""

from __future__ import annotations

from dataclasses import dataclass

from adapterctl.adapters.update import Device, Formula, Matrix, Update, Wrapper
from adapterctl.tensors.ref import Shape, TensorRef


@dataclass(frozen=True, kw_only=True)
class Scattered(Wrapper):
    kind = "scattered"
    whole: Update
    turned: bool
    """Whether `whole` applies transposed, as an embedding's factors do."""
    runs: tuple[tuple[range, int], ...]
    """Rows of the stored tensor, each with the row in memory at which they begin."""
    stored_shape: Shape

    @property
    def inner(self) -> Update:
        return self.whole

    @property
    def shape(self) -> Shape:
        return self.stored_shape

    @property
    def is_additive(self) -> bool:
        return self.whole.is_additive

    def tensors(self) -> dict[str, TensorRef]:
        return self.whole.tensors()

    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        return _OnRuns(self.whole.formula(device, weight, self.turned), self.runs)


class _OnRuns(Formula):
    def __init__(self, formula: Formula, runs: tuple[tuple[range, int], ...]) -> None:
        self._formula, self._runs = formula, runs

    def apply(self, tile: Matrix, start: int) -> None:
        for rows, first in self._runs:
            skipped = max(0, -((rows.start - start) // rows.step))
            if skipped < len(rows) and rows[skipped] < start + len(tile):
                inside = slice(rows[skipped] - start, rows[-1] + 1 - start, rows.step)
                values = tile[inside] * 1  # Formulas want rows that lie side by side.
                self._formula.apply(values, first + skipped)
                tile[inside] = values
