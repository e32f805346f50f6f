"""Steps: what each output tensor is, before any byte moves."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from adapterctl.binding.placement import Placement
from adapterctl.containers.container import Slot as Slot
from adapterctl.quantization.encoding import Encoder
from adapterctl.tensors import views
from adapterctl.tensors.dtypes import DType
from adapterctl.tensors.ref import TensorRef


class RoundingRule(NamedTuple):
    method: str = "nearest"
    """`nearest`, `stochastic`, or `auto`, which takes the first for a weight whose update survives it."""
    seed: str = ""
    """What the draws follow from, beside a tensor's name."""


NEAREST = RoundingRule()


@dataclass(frozen=True, slots=True)
class Merge:
    """`source` with each placement applied in float32, and rounded once."""

    source: TensorRef
    placements: tuple[Placement, ...]
    dtype: DType
    original: TensorRef | None = None
    """The base's tensor, where `source` is a saved one that replaces it."""
    rounding: RoundingRule = NEAREST

    def inputs(self) -> Iterator[TensorRef]:
        yield self.source
        yield from filter(None, [self.original])
        for placement in self.placements:
            yield from placement.update.tensors().values()


@dataclass(frozen=True, slots=True)
class Step:
    """A copy, unless it has a `merge`."""

    slots: tuple[Slot, ...]
    """One, unless an encoder also makes scales."""
    source: TensorRef
    merge: Merge | None = None
    encoder: Encoder | None = None
    """Quantizes the merged values, straight from float32."""

    def inputs(self) -> Iterator[TensorRef]:
        return self.merge.inputs() if self.merge else iter([self.source])

    @property
    def name(self) -> str:
        return self.slots[0].name

    @property
    def nbytes(self) -> int:
        return sum(slot.nbytes for slot in self.slots)


def copy_step(name: str, tensor: TensorRef, dtype: DType | None = None) -> Step:
    """A copy, in which floating-point values are cast to `dtype` if that is given."""
    if dtype is not None and tensor.dtype.is_float:
        tensor = views.cast(tensor, dtype)
    return Step((Slot(name, tensor.dtype, tensor.shape, tensor),), tensor)


def merge_step(name: str, merge: Merge) -> Step:
    return Step((Slot(name, merge.dtype, merge.source.shape),), merge.source, merge)


def set_rounding(step: Step, rule: RoundingRule) -> Step:
    """Only a weight that gets an update: a tensor that was saved whole is rounded as a loader would."""
    if step.merge and step.merge.placements:
        return replace(step, merge=replace(step.merge, rounding=rule))
    return step


def quantize_step(name: str, merge: Merge, encoder: Encoder) -> Step:
    encoder = replace(encoder, weight_type=merge.dtype)
    return Step(
        tuple(encoder.list_slots(name, merge.source.shape, merge.dtype)), merge.source, merge, encoder
    )
