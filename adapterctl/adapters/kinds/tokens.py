"""Trainable tokens: chosen rows of an embedding table are replaced."""

from __future__ import annotations

import bisect
from dataclasses import dataclass, replace

from adapterctl.adapters.formulas import Device, Formula, Matrix
from adapterctl.adapters.kind import Kind, ModuleFault, Settings, Tensors
from adapterctl.adapters.update import Update
from adapterctl.errors import Code
from adapterctl.tensors.ref import Shape, TensorRef


@dataclass(frozen=True, kw_only=True)
class TokenRows(Update):
    kind = "tokens"
    is_resizable = False
    rows: TensorRef
    token_indices: tuple[int, ...]
    table: TensorRef | None = None
    """The table before any update, known once it is bound. The effect is the difference from its rows."""

    @property
    def shape(self) -> Shape:
        return (max(self.token_indices, default=0) + 1, self.rows.columns)

    @property
    def transposed(self) -> bool:
        return False

    @property
    def is_additive(self) -> bool:
        return False

    @property
    def set_values(self) -> TensorRef:
        return self.rows

    def with_set_values(self, values: TensorRef) -> TokenRows:
        return replace(self, rows=values)

    def on_table(self, table: TensorRef) -> TokenRows:
        return replace(self, table=table)

    def idle_values(self) -> list[tuple[TensorRef, float]]:
        return []

    def tensors(self) -> dict[str, TensorRef]:
        return {"token_adapter.trainable_tokens_delta": self.rows}

    def flaw(self) -> str | None:
        count = len(self.token_indices)
        if len(self.rows.shape) != 2 or self.rows.rows != count:
            return f"the rows are {list(self.rows.shape)}, for {count} token indices in the config"
        if len(set(self.token_indices)) != count or min(self.token_indices, default=0) < 0:
            return "its token indices repeat or are negative"
        return None

    def fits(self, shape: Shape) -> bool:
        return len(shape) == 2 and shape[0] >= self.shape[0] and shape[1] == self.shape[1]

    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        assert self.table is not None
        return _Replaced(device, self.table, device.load(self.rows), self.token_indices, weight)


class _Replaced(Formula):
    def __init__(
        self, device: Device, table: TensorRef, rows: Matrix, indices: tuple[int, ...], weight: float
    ) -> None:
        self._device, self._table, self._rows, self._weight = device, table, rows, weight
        self._tokens = sorted((token, position) for position, token in enumerate(indices))

    def apply(self, tile: Matrix, start: int) -> None:
        first, last = (bisect.bisect_left(self._tokens, (row, 0)) for row in (start, start + len(tile)))
        for token, position in self._tokens[first:last]:
            # In two steps, so that a lone adapter at weight 1 gives its rows exactly.
            tile[token - start] -= self._device.load(self._table, token, token + 1)[0] * self._weight
            tile[token - start] += self._rows[position] * self._weight


def _read(module: str, tensors: Tensors, config: Settings) -> TokenRows | None:
    if tensors.keys() != {"trainable_tokens_delta"}:
        return None
    if (indices := config.token_indices(module)) is None:
        raise ModuleFault(Code.NEEDS_CONFIG, "holds trainable tokens, whose indices only the config has")
    return TokenRows(rows=tensors["trainable_tokens_delta"], token_indices=indices)


KIND = Kind(
    "TRAINABLE_TOKENS",
    ("trainable_tokens_delta",),
    _read,
    config_fields=("trainable_token_indices", "token_indices"),
    occurs_in_lora=True,
)
