"""OFT as sd-scripts and LyCORIS store it: each block of a weight's rows is rotated."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass

from adapterctl.adapters.formulas import Device, Formula, Matrix
from adapterctl.adapters.kind import Tensors
from adapterctl.adapters.update import Update
from adapterctl.tensors import views
from adapterctl.tensors.arrays import np
from adapterctl.tensors.dtypes import F32
from adapterctl.tensors.floats import read_floats
from adapterctl.tensors.ref import MemoryTensor, Shape, TensorRef


@dataclass(frozen=True, kw_only=True)
class Oft(Update):
    kind = "oft"
    is_resizable = False
    states_whole_shape = False
    blocks: TensorRef
    """[count, size, size]. A rotation is the Cayley transform of a block minus its transpose."""
    constraint: TensorRef | None = None
    """The file's alpha. Times the number of rows, it bounds the norm of those differences; 0 does not."""
    rescale: TensorRef | None = None
    """A factor for each row."""

    @property
    def shape(self) -> Shape:
        return (self.blocks.rows * self.blocks.shape[1], 1)

    @property
    def is_additive(self) -> bool:
        return False

    @property
    def label(self) -> str:
        return "rescaled oft" if self.rescale else "oft"

    def fits(self, shape: Shape) -> bool:
        return len(shape) > 1 and shape[0] == self.shape[0]

    def tensors(self) -> dict[str, TensorRef]:
        return {"oft_blocks": self.blocks} | ({"rescale": self.rescale} if self.rescale else {})

    def idle_values(self) -> list[tuple[TensorRef, float]]:
        return [] if self.rescale else [(self.blocks, 0.0)]

    def flaw(self) -> str | None:
        if self.blocks.shape[1] != self.blocks.shape[2]:
            return f"its blocks of {list(self.blocks.shape)} are not square"
        counts = ((self.rescale, self.shape[0]), (self.constraint, 1))
        return next((f"{list(t.shape)} is not {n} values" for t, n in counts if t and t.numel != n), None)

    def kohya_tensors(self) -> dict[str, TensorRef]:
        """Spell it within a bound that it does not reach, as each loader takes alpha for another bound."""
        factor, norm = self._measure()
        alpha = MemoryTensor(F32, (), struct.pack("<f", 2 * factor * norm + 1))
        return self.tensors() | {"oft_blocks": views.scaled(self.blocks, factor), "alpha": alpha}

    def exceeds_alpha(self) -> bool:
        """Whether ComfyUI would shrink it, because it bounds the norm by alpha alone."""
        return 0 < self._read_alpha() < self._measure()[1]

    def _read_alpha(self) -> float:
        return float(read_floats(views.reshape(self.constraint, (1,)))[0]) if self.constraint else 0.0

    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        factor, _ = self._measure()
        size, rescale = self.blocks.shape[1], self.rescale

        def find_rotation(block: Matrix) -> Matrix:
            skew, one = (block - block.T).astype("f8") * factor, np.eye(size)
            return np.linalg.solve(one + skew, one - skew)  # The transpose of (I + Q)(I − Q)⁻¹.

        rotations = [device.load(views.computed((size, size), find_rotation, one)) for one in self._split()]
        factors = device.load(views.reshape(rescale, (rescale.numel, 1))) * weight if rescale else None
        return _Rotated(rotations, factors, weight)

    def _split(self) -> list[TensorRef]:
        size = self.blocks.shape[1]
        return [views.window(self.blocks, n * size * size, (size, size)) for n in range(self.blocks.rows)]

    def _measure(self) -> tuple[float, float]:
        """The factor that keeps the blocks within the constraint, and their norm without it."""
        blocks = (read_floats(one).astype("f8") for one in self._split())
        norm = sum(float(((block - block.T) ** 2).sum()) for block in blocks) ** 0.5
        bound = self._read_alpha() * self.shape[0]
        return (bound / norm if 0 < bound < norm else 1.0), norm


class _Rotated(Formula):
    """A row of the result depends on rows of other tiles, so the survey builds the rotated weight."""

    needs_survey = True

    def __init__(self, rotations: list[Matrix], factors: Matrix | None, weight: float) -> None:
        self._rotations, self._factors, self._weight = rotations, factors, weight
        self._rotated: list[Matrix] = [0.0] * len(rotations)

    def survey(self, tile: Matrix, start: int) -> None:
        for block, inside, rows in self._cut(tile, start):
            self._rotated[block] = self._rotated[block] + self._rotations[block][:, inside] @ tile[rows]

    def apply(self, tile: Matrix, start: int) -> None:
        factors = None if self._factors is None else self._factors[start : start + len(tile)]
        tile *= 1 - self._weight
        for block, inside, rows in self._cut(tile, start):
            tile[rows] += self._rotated[block][inside] * (self._weight if factors is None else factors[rows])

    def _cut(self, tile: Matrix, start: int) -> Iterator[tuple[int, slice, slice]]:
        """Each block that the tile reaches, with the rows that they share, as each of them counts those."""
        size, stop = len(self._rotations[0]), start + len(tile)
        for block in range(start // size, -(-stop // size)):
            top = block * size
            first, last = max(top, start), min(top + size, stop)
            yield block, slice(first - top, last - top), slice(first - start, last - start)


def read_oft(tensors: Tensors) -> Oft | None:
    """Read a module's tensors, with its alpha. None unless they are exactly OFT's."""
    if tensors.keys() - {"alpha", "rescale"} != {"oft_blocks"} or len(tensors["oft_blocks"].shape) != 3:
        return None
    return Oft(blocks=tensors["oft_blocks"], constraint=tensors.get("alpha"), rescale=tensors.get("rescale"))
