"""`diff` by the values of tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

from adapterctl.adapters.selection import Selection
from adapterctl.binding.lookup import Lookup
from adapterctl.commands.diff.report import DiffReport, TensorChange
from adapterctl.compute.statistics import measure_tensor_distance
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.errors import Code
from adapterctl.errors.findings import note
from adapterctl.execution.threads import map_with_progress
from adapterctl.models.model import Model, decode_if_known
from adapterctl.tensors.ref import TensorRef, has_same_bytes

Value = TypeVar("Value")
TensorPair = tuple[dict[str, TensorRef], dict[str, TensorRef]]


def pair_weights(a: Checkpoint, b: Checkpoint, selection: Selection) -> TensorPair:
    bases = [decode_if_known(Model.of(checkpoint).stored) for checkpoint in (a, b)]
    first, second = (
        {n: t for n, t in base.tensors.items() if selection.keeps(n) and selection.keeps_layer(n)}
        for base in bases
    )
    if first.keys() != second.keys():
        lookups = [Lookup(base) for base in bases]
        # A tied head is the same weight, whether or not a file holds it.
        for own, other, lookup in ((first, second, lookups[0]), (second, first, lookups[1])):
            stored = filter(None, (lookup.stored.get(lookup.memory_name(name)) for name in other))
            own.update({name: lookup.tensors[name] for name in stored if name not in lookup.base.tensors})
        second = align_names(first, second, lookups[0].memory_name, lookups[1].memory_name)
    return first, second


def align_names(
    first: Mapping[str, Value],
    second: Mapping[str, Value],
    first_key: Callable[[str], str],
    second_key: Callable[[str], str],
) -> dict[str, Value]:
    """`second`, under `first`'s names wherever the keys say that two names mean the same."""
    spare = {first_key(name): name for name in first if name not in second}
    names = {name: name if name in first else spare.pop(second_key(name), name) for name in second}
    moved = [(old, new) for old, new in names.items() if old != new]
    for old, new in moved[:1]:
        note(Code.NAMES_MOVED, f"{len(moved):,} names are spelled differently, as in {new} and {old}")
    return {names[name]: value for name, value in second.items()}


def compare_tensors(pair: TensorPair, atol: float, rtol: float, jobs: int | None) -> DiffReport:
    first, second = pair
    shared = [name for name in first if name in second]

    def compare(name: str) -> TensorChange | None:
        return _compare_tensor(name, first[name], second[name], atol, rtol)

    sizes = [first[name].nbytes for name in shared]
    changes = list(filter(None, map_with_progress("comparing", compare, shared, sizes, jobs)))
    if recast := sum(first[name].dtype != second[name].dtype for name in shared):
        note(Code.OTHER_DTYPE, f"{recast:,} tensors have another dtype, and are compared by value")
    return DiffReport(
        added=[name for name in second if name not in first],
        removed=[name for name in first if name not in second],
        changed=changes,
        same=len(shared) - len(changes),
    )


def _compare_tensor(name: str, a: TensorRef, b: TensorRef, atol: float, rtol: float) -> TensorChange | None:
    if a.shape != b.shape:
        return TensorChange(name, cause=f"{list(a.shape)} → {list(b.shape)}")
    if has_same_bytes(a, b):
        return None
    cause = None if a.dtype == b.dtype else f"{a.dtype.name} → {b.dtype.name}"
    if min(a.dtype.bits, b.dtype.bits) < 8:
        return TensorChange(name, cause=cause or "other bytes")
    distance = measure_tensor_distance(a, b, atol, rtol)
    return (
        None if distance.within_tolerance else TensorChange(name, distance.largest, distance.relative, cause)
    )
