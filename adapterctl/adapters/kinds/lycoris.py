"""LoHa, LoKr and OFT, the kinds of LyCORIS."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from adapterctl.adapters.formulas import Device, Formula, Matrix, RowBlocks
from adapterctl.adapters.kind import Kind, ModuleFault, Settings, Tensors
from adapterctl.adapters.update import Update, state_alpha
from adapterctl.errors import Code
from adapterctl.tensors import views
from adapterctl.tensors.arrays import np
from adapterctl.tensors.dtypes import F32
from adapterctl.tensors.floats import read_floats
from adapterctl.tensors.ref import MemoryTensor, Shape, TensorRef


@dataclass(frozen=True)
class Factored:
    """A matrix stored whole, as two factors, or with a Tucker core as well."""

    first: TensorRef
    second: TensorRef | None = None
    core: TensorRef | None = None
    """[rank, rank, *kernel]. Its first two axes contract with the first axes of the factors."""

    @classmethod
    def pick(cls, parts: Tensors, stem: str, core: str) -> Factored | None:
        """Pick `stem`, or `stem_a` and `stem_b`, out of `parts`. None if neither form is complete."""
        present = [name for name in (stem, f"{stem}_a", f"{stem}_b", core) if name in parts]
        if present == [stem]:
            return cls(parts[stem])
        if present[:2] == [f"{stem}_a", f"{stem}_b"]:
            return cls(*(parts[name] for name in present))
        return None

    def named(self, stem: str, core: str) -> dict[str, TensorRef]:
        if self.second is None:
            return {stem: self.first}
        return {f"{stem}_a": self.first, f"{stem}_b": self.second} | ({core: self.core} if self.core else {})

    @property
    def rank(self) -> int | None:
        return None if self.second is None else self.second.rows

    @property
    def shape(self) -> Shape:
        if self.second is None:
            return self.first.shape
        if self.core is None:
            return (self.first.rows, *self.second.shape[1:])
        return (self.first.columns, self.second.columns, *self.core.shape[2:])

    def flaw(self) -> str | None:
        shapes = [part.shape for part in (self.first, self.second, self.core) if part is not None]
        sound = all(len(shape) >= 2 for shape in shapes)
        if sound and self.second is not None:
            ranks = (self.first.columns, self.second.rows)
            sound = self.core.shape[:2] == (self.first.rows, ranks[1]) if self.core else ranks[0] == ranks[1]
        return (
            None
            if sound
            else f"factors of {' and '.join(str(list(shape)) for shape in shapes)} do not multiply"
        )

    def pair(self) -> tuple[TensorRef, TensorRef]:
        """The two factors, as [out, rank] and [rank, in·kernel], with any core in the second."""
        assert self.second is not None
        if self.core is None:
            return views.as_matrix(self.first), views.as_matrix(self.second)
        return views.transpose(views.as_matrix(self.first)), views.as_matrix(
            with_core(self.second, self.core)
        )


@dataclass(frozen=True, kw_only=True)
class MatrixPair(Update):
    """An update that is some product of two such matrices."""

    w1: Factored
    w2: Factored
    scale: float = 1.0
    alpha: float | None = None

    def configured(self, module: str, config: Settings) -> Self:
        scale = config.scale(module, self.rank or config.rank(module))
        return replace(self, scale=scale, alpha=config.alpha(module))

    def with_scale(self, scale: float) -> Self:
        w1 = replace(self.w1, first=views.scaled(self.w1.first, self.scale / scale))
        return replace(self, w1=w1, scale=scale, alpha=self.rank and scale * self.rank)

    def kohya_tensors(self) -> dict[str, TensorRef] | None:
        update, alpha = state_alpha(self)
        return update.tensors() | {"alpha": alpha}


def with_core(down: TensorRef, core: TensorRef) -> TensorRef:
    """The A of a plain convolution LoRA, [rank, in, *kernel], from a 1×1 A and a Tucker core."""
    return views.computed(
        (core.rows, down.columns, *core.shape[2:]),
        lambda down, core: down.reshape(len(down), -1).T @ core.reshape(*core.shape[:2], -1),
        down,
        core,
    )


@dataclass(frozen=True, kw_only=True)
class LoHa(MatrixPair):
    """Δ is the element-wise product of two low-rank matrices."""

    kind = "loha"
    peft_method = "LOHA"

    @property
    def rank(self) -> int | None:
        return self.w1.rank

    @property
    def shape(self) -> Shape:
        return self.w1.shape

    def tensors(self) -> dict[str, TensorRef]:
        return self.w1.named("hada_w1", "hada_t1") | self.w2.named("hada_w2", "hada_t2")

    def flaw(self) -> str | None:
        unequal = f"its two products are {list(self.w1.shape)} and {list(self.w2.shape)}"
        return self.w1.flaw() or self.w2.flaw() or (None if self.w1.shape == self.w2.shape else unequal)

    def peft_settings(self) -> dict[str, Any]:
        return {"use_effective_conv2d": True} if self.w1.core else {}

    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        pairs = [side.pair() for side in (self.w1, self.w2)]
        if transposed:
            pairs = [(views.transpose(right), views.transpose(left)) for left, right in pairs]
        return _Hadamard(device, pairs, weight * self.scale)


class _Hadamard(Formula):
    def __init__(self, device: Device, pairs: list[tuple[TensorRef, TensorRef]], factor: float) -> None:
        self._pairs = [(RowBlocks(device, left), device.load(right)) for left, right in pairs]
        self._factor = factor

    def apply(self, tile: Matrix, start: int) -> None:
        first, second = (left.rows(start, start + len(tile)) @ right for left, right in self._pairs)
        first *= second
        first *= self._factor
        tile += first


def _read_kohya_loha(tensors: Tensors) -> LoHa | None:
    w1, w2 = (Factored.pick(tensors, f"hada_w{side}", f"hada_t{side}") for side in (1, 2))
    update = LoHa(w1=w1, w2=w2) if w1 and w2 and w1.second and w2.second else None
    return update if update and update.tensors().keys() == tensors.keys() else None


def _read_loha(module: str, tensors: Tensors, config: Settings) -> LoHa | None:
    update = _read_kohya_loha(tensors)
    return update and update.configured(module, config)


LOHA = Kind(
    "LOHA",
    ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b", "hada_t1", "hada_t2"),
    _read_loha,
    _read_kohya_loha,
    alpha_field="alpha",
)


@dataclass(frozen=True, kw_only=True)
class LoKr(MatrixPair):
    """Δ is the Kronecker product of two small matrices."""

    kind = "lokr"
    peft_method = "LOKR"
    swapped: bool = False
    """w2 ⊗ w1, with the kernel still last: what peft computes for a Conv1d whose w2 is stored whole."""

    @property
    def rank(self) -> int | None:
        """The rank of a factored matrix, or None where neither is factored."""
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


def _read_kohya_lokr(tensors: Tensors) -> LoKr | None:
    w1, w2 = (Factored.pick(tensors, f"lokr_w{side}", f"lokr_t{side}") for side in (1, 2))
    update = LoKr(w1=w1, w2=w2) if w1 and w2 else None
    return update if update and update.tensors().keys() == tensors.keys() else None


def _read_lokr(module: str, tensors: Tensors, config: Settings) -> LoKr | None:
    if (update := _read_kohya_lokr(tensors)) is None:
        return None
    if update.rank is None and "r" not in config.values:
        raise ModuleFault(Code.NEEDS_CONFIG, "is not factored, so only the config has its rank")
    swapped = len(update.w2.shape) == 3 and update.w2.second is None
    return replace(update, swapped=swapped).configured(module, config)


LOKR = Kind(
    "LOKR",
    ("lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b", "lokr_t2"),
    _read_lokr,
    _read_kohya_lokr,
    alpha_field="alpha",
    config_fields=("rank_dropout_scale",),
    shape_fields=("decompose_factor",),
)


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
