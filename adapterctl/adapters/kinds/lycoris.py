"""LoHa, LoKr and OFT, the kinds of LyCORIS."""

from __future__ import annotations

import operator
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from adapterctl.adapters.kind import Kind, ModuleFault, Settings, Tensors
from adapterctl.adapters.update import Device, Formula, Matrix, RowBlocks, Update, load_column, read_number
from adapterctl.errors import Code
from adapterctl.tensors import F32, MemoryTensor, Shape, TensorRef, np, views
from adapterctl.tensors.floats import read_floats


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
        shapes = [list(part.shape) for part in (self.first, self.second, self.core) if part]
        sound = all(len(shape) >= 2 for shape in shapes)
        if sound and self.second is not None:
            ranks = (self.first.columns, self.second.rows)
            sound = self.core.shape[:2] == (self.first.rows, ranks[1]) if self.core else ranks[0] == ranks[1]
        return None if sound else f"factors of {' and '.join(map(str, shapes))} do not multiply"

    def pair(self) -> tuple[TensorRef, TensorRef]:
        """The two factors, as [out, rank] and [rank, in·kernel], with any core in the second."""
        assert self.second is not None
        first = views.as_matrix(self.first)
        if self.core is None:
            return first, views.as_matrix(self.second)
        return views.transpose(first), views.as_matrix(with_core(self.second, self.core))

    def multiplied_out(self) -> Factored:
        return Factored(views.computed(self.shape, operator.matmul, *self.pair())) if self.second else self

    def load(self, device: Device) -> Matrix:
        if self.second is None:
            return device.load(self.first)
        left, right = self.pair()
        return device.load(left) @ device.load(right)


@dataclass(frozen=True, kw_only=True)
class MatrixPair(Update):
    """An update that is some product of two such matrices."""

    stem: ClassVar[str]
    """How its roles begin."""

    w1: Factored
    w2: Factored
    scale: float = 1.0
    alpha: float | None = None

    @classmethod
    def read_kohya(cls, tensors: Tensors) -> Self | None:
        w1, w2 = (Factored.pick(tensors, f"{cls.stem}_w{n}", f"{cls.stem}_t{n}") for n in (1, 2))
        update = cls(w1=w1, w2=w2) if w1 and w2 else None
        return update if update and update.tensors().keys() == tensors.keys() else None

    @classmethod
    def read(cls, module: str, tensors: Tensors, config: Settings) -> Self | None:
        if (update := cls.read_kohya(tensors)) is None:
            return None
        if update.rank is None and "r" not in config.values:
            raise ModuleFault(Code.NEEDS_CONFIG, "is not factored, so only the config has its rank")
        scale = config.scale(module, update.rank or config.rank(module))
        return replace(update, scale=scale, alpha=config.alpha(module))

    def tensors(self) -> dict[str, TensorRef]:
        stem = self.stem
        return self.w1.named(f"{stem}_w1", f"{stem}_t1") | self.w2.named(f"{stem}_w2", f"{stem}_t2")

    def with_scale(self, scale: float) -> Self:
        w1 = replace(self.w1, first=views.scaled(self.w1.first, self.scale / scale))
        return replace(self, w1=w1, scale=scale, alpha=self.rank and scale * self.rank)

    def kohya_tensors(self) -> dict[str, TensorRef] | None:
        update, alpha = self.state_alpha()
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
    stem = "hada"

    @property
    def rank(self) -> int | None:
        return self.w1.rank

    @property
    def shape(self) -> Shape:
        return self.w1.shape

    def flaw(self) -> str | None:
        unequal = f"its two products are {list(self.w1.shape)} and {list(self.w2.shape)}"
        return self.w1.flaw() or self.w2.flaw() or (None if self.w1.shape == self.w2.shape else unequal)

    def peft_settings(self) -> dict[str, Any]:
        return {"use_effective_conv2d": True} if self.w1.core else {}

    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        pairs = [side.pair() for side in (self.w1, self.w2)]
        if transposed:
            pairs = [(views.transpose(right), views.transpose(left)) for left, right in pairs]
        loaded = [(RowBlocks(device, left), device.load(right)) for left, right in pairs]

        def apply(tile: Matrix, start: int) -> None:
            first, second = (left.rows(start, start + len(tile)) @ right for left, right in loaded)
            first *= second
            first *= weight * self.scale
            tile += first

        return Formula(apply)


LOHA = Kind(
    "LOHA",
    ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b", "hada_t1", "hada_t2"),
    LoHa.read,
    LoHa.read_kohya,
    alpha_field="alpha",
)


@dataclass(frozen=True, kw_only=True)
class LoKr(MatrixPair):
    """Δ is the Kronecker product of two small matrices."""

    kind = "lokr"
    peft_method = "LOKR"
    stem = "lokr"

    swapped: bool = False
    """w2 ⊗ w1, with the kernel still last: what peft computes for a Conv1d whose w2 is stored whole."""

    @classmethod
    def read(cls, module: str, tensors: Tensors, config: Settings) -> Self | None:
        update = super().read(module, tensors, config)
        return update and replace(update, swapped=len(update.w2.shape) == 3 and update.w2.second is None)

    @property
    def rank(self) -> int | None:
        """The rank of a factored matrix, or None where neither is factored."""
        return self.w2.rank or self.w1.rank

    @property
    def shape(self) -> Shape:
        w1, w2 = self.w1.shape, self.w2.shape
        return (w1[0] * w2[0], w1[1] * w2[1], *w2[2:])

    def flaw(self) -> str | None:
        return self.w1.flaw() or self.w2.flaw() or (None if len(self.w1.shape) == 2 else "w1 is not a matrix")

    def kohya_tensors(self) -> dict[str, TensorRef] | None:
        return None if self.swapped else super().kohya_tensors()

    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        outer, inner, kernel = self.w1.load(device) * (weight * self.scale), self.w2.load(device), 1
        if self.swapped:
            outer, inner, kernel = inner, outer, self.w2.shape[2]
        elif transposed:
            outer, inner = outer.T, inner.T
        outer, inner = outer.reshape(len(outer), -1, 1, kernel), inner[:, None, :, None]

        def apply(tile: Matrix, start: int) -> None:
            rows, height = range(start, start + len(tile)), len(inner)
            product = outer[[row // height for row in rows]] * inner[[row % height for row in rows]]
            tile += product.reshape(len(tile), -1)

        return Formula(apply)


LOKR = Kind(
    "LOKR",
    ("lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b", "lokr_t2"),
    LoKr.read,
    LoKr.read_kohya,
    alpha_field="alpha",
    config_fields=("rank_dropout_scale",),
    shape_fields=("decompose_factor",),
)


@dataclass(frozen=True, kw_only=True)
class Oft(Update):
    kind = "oft"
    is_additive = is_resizable = states_whole_shape = False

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
        return read_number(self.constraint) if self.constraint else 0.0

    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        """A row of the result depends on rows of other tiles, so the survey builds the rotated weight."""
        factor, size = self._measure()[0], self.blocks.shape[1]

        def find_rotation(block: Matrix) -> Matrix:
            skew, one = (block - block.T).astype("f8") * factor, np.eye(size)
            return np.linalg.solve(one + skew, one - skew)  # The transpose of (I + Q)(I − Q)⁻¹.

        blocks = views.unstack(self.blocks)
        rotations = [device.load(views.computed(one.shape, find_rotation, one)) for one in blocks]
        factors = load_column(device, self.rescale) * weight if self.rescale else None
        rotated: list[Matrix] = [0.0] * len(rotations)

        def cut(tile: Matrix, start: int) -> Iterator[tuple[int, slice, Matrix]]:
            """Each block that the tile reaches, with the rows that they share: its own, and the tile's."""
            for top in range(start - start % size, start + len(tile), size):
                first, last = max(top, start), min(top + size, start + len(tile))
                yield top // size, slice(first - top, last - top), tile[first - start : last - start]

        def survey(tile: Matrix, start: int) -> None:
            for block, inside, rows in cut(tile, start):
                rotated[block] = rotated[block] + rotations[block][:, inside] @ rows

        def apply(tile: Matrix, start: int) -> None:
            tile *= 1 - weight
            for block, inside, rows in cut(tile, start):
                own = weight if factors is None else factors[block * size :][inside]
                rows += rotated[block][inside] * own

        return Formula(apply, survey)

    def _measure(self) -> tuple[float, float]:
        """The factor that keeps the blocks within the constraint, and their norm without it."""
        blocks = (read_floats(one).astype("f8") for one in views.unstack(self.blocks))
        norm = sum(float(((block - block.T) ** 2).sum()) for block in blocks) ** 0.5
        bound = self._read_alpha() * self.shape[0]
        return (bound / norm if 0 < bound < norm else 1.0), norm


def read_oft(tensors: Tensors) -> Oft | None:
    """Read a module's tensors, with its alpha. None unless they are exactly OFT's."""
    if tensors.keys() - {"alpha", "rescale"} != {"oft_blocks"} or len(tensors["oft_blocks"].shape) != 3:
        return None
    return Oft(blocks=tensors["oft_blocks"], constraint=tensors.get("alpha"), rescale=tensors.get("rescale"))
