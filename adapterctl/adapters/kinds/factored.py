"""What LyCORIS's kinds share: matrices stored whole, as two factors, or with a Tucker core as well."""

from __future__ import annotations

import struct
from dataclasses import dataclass, replace
from typing import Self, TypeVar, cast

from adapterctl.adapters.kind import Settings, Tensors
from adapterctl.adapters.update import Update
from adapterctl.tensors import views
from adapterctl.tensors.dtypes import F32
from adapterctl.tensors.ref import MemoryTensor, Shape, TensorRef

Scaled = TypeVar("Scaled", bound=Update)

_LARGEST_ALPHA = 3e38


@dataclass(frozen=True)
class Factored:
    first: TensorRef
    second: TensorRef | None = None
    core: TensorRef | None = None
    """[rank, rank, *kernel]. Its first two axes contract with the first axes of the factors."""

    @classmethod
    def pick(cls, parts: Tensors, stem: str, core: str) -> Factored | None:
        """From `stem`, or from `stem_a` and `stem_b`. None if `parts` has neither form complete."""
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
        """[out, rank] and [rank, in·kernel], with any core multiplied into the second."""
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


def state_alpha(update: Scaled) -> tuple[Scaled, TensorRef]:
    """`update` at a scale that kohya's alpha tensor can state, and that tensor."""
    # kohya takes an alpha of 0 for the rank, and ignores the alpha of a LoKr that is not factored.
    if not 0 < abs(update.plain_alpha or 0) < _LARGEST_ALPHA and update.scale != 1:
        update = cast(Scaled, update.with_scale(1.0))
    return update, MemoryTensor(F32, (), struct.pack("<f", update.plain_alpha or 1))


def with_core(down: TensorRef, core: TensorRef) -> TensorRef:
    """The A of a plain convolution LoRA, [rank, in, *kernel], from a 1×1 A and a Tucker core."""
    return views.computed(
        (core.rows, down.columns, *core.shape[2:]),
        lambda down, core: down.reshape(len(down), -1).T @ core.reshape(*core.shape[:2], -1),
        down,
        core,
    )
