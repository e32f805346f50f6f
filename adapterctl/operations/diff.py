"""`diff`: how two checkpoints differ."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from adapterctl.adapter.kinds.difference import Difference
from adapterctl.adapter.kinds.lora import Lora
from adapterctl.adapter.kinds.tokens import TokenRows
from adapterctl.adapter.model import Adapter
from adapterctl.adapter.selection import Selection
from adapterctl.adapter.update import Update
from adapterctl.binding.base import stored_base
from adapterctl.binding.lookup import Lookup
from adapterctl.binding.quantized import decoded
from adapterctl.checkpoint import views
from adapterctl.checkpoint.source import Source
from adapterctl.checkpoint.table import Checkpoint
from adapterctl.checkpoint.tensor import TensorRef, same_bytes
from adapterctl.compute.distance import tensor_distance, update_distance
from adapterctl.diagnoses.faults import require_sound
from adapterctl.dialects.registry import detect, read_adapter
from adapterctl.errors import UnsupportedError, UsageError
from adapterctl.execution.progress import tracking
from adapterctl.execution.workers import parallel_map
from adapterctl.operations.inputs import Names, open_named, read_options
from adapterctl.operations.report import Report, operation

Value = TypeVar("Value")

# Folding a scale into float32 factors moves an update by less than this.
_UPDATE_RTOL = 1e-6
_OPAQUE = ("prompt-method", "no-formula", "not-mergeable")


@dataclass
class TensorChange:
    name: str
    largest: float | None = None
    """The largest difference between two elements."""
    relative: float | None = None
    """The norm of the difference, over the larger tensor's."""
    cause: str | None = None
    """A change of shape or dtype."""


@dataclass
class UpdateChange:
    module: str
    norm_a: float
    norm_b: float
    relative: float
    """The norm of the difference, over the larger update's."""
    cosine: float
    differs: bool


@dataclass(kw_only=True)
class DiffReport(Report):
    a: str
    b: str
    mode: str = "tensors"
    """`updates` for two adapters, and otherwise `tensors`."""
    same: int = 0
    """Tensors and updates that agree within the tolerances."""
    added: list[str] = field(default_factory=list)
    """Only in B."""
    removed: list[str] = field(default_factory=list)
    """Only in A."""
    changed: list[TensorChange] = field(default_factory=list)
    updates: list[UpdateChange] = field(default_factory=list)
    """Every module that both adapters update."""

    @property
    def ok(self) -> bool:
        return not (self.added or self.removed or self.changed or any(u.differs for u in self.updates))


@operation
def diff(
    a: Source,
    b: Source,
    *,
    atol: float = 0.0,
    rtol: float | None = None,
    revision: str | None = None,
    adapter_name: str | None = None,
    alpha: float | None = None,
    config: Source | None = None,
    ignore_field: Names = (),
    include: Names = (),
    exclude: Names = (),
    jobs: int | None = None,
) -> DiffReport:
    """Compare two models tensor by tensor, or two adapters by each module's effective update."""
    if not all(0 <= tolerance < math.inf for tolerance in (atol, rtol or 0)):
        raise UsageError("--atol and --rtol must be finite and not negative")
    options = replace(read_options(adapter_name, alpha, config, ignore_field), one_of_several=True)
    opened = [open_named(source, options, revision) for source in (a, b)]
    report = DiffReport(a=opened[0][0].label, b=opened[1][0].label)
    selection = Selection(include, exclude)
    adapters = []
    if all(detect(checkpoint) for checkpoint, _ in opened):
        adapters = [read_adapter(checkpoint, own, selection) for checkpoint, own in opened]
    if adapters and not any(fault.code in _OPAQUE for adapter in adapters for fault in adapter.faults):
        for adapter in adapters:
            require_sound(adapter, allow=["residual-base", "missing-head"])
            report.notes += adapter.notes
            adapter.checkpoint.download()
        selection.require_all_used()
        tensors = _compare_updates(
            adapters[0], adapters[1], atol, _UPDATE_RTOL if rtol is None else rtol, jobs, report
        )
    else:
        tensors = _weights(opened[0][0], opened[1][0], selection, report)
        selection.require_all_used()
    _compare_tensors(
        *tensors, atol, rtol or (_UPDATE_RTOL if rtol is None and report.updates else 0.0), jobs, report
    )
    return report


def _weights(
    a: Checkpoint, b: Checkpoint, selection: Selection, report: DiffReport
) -> tuple[dict[str, TensorRef], dict[str, TensorRef]]:
    bases = [stored_base(checkpoint) for checkpoint in (a, b)]
    with contextlib.suppress(UnsupportedError):  # A format that we cannot decode is compared as it is stored.
        bases = [decoded(base) for base in bases]
    first, second = ({n: t for n, t in base.tensors.items() if selection.keeps(n)} for base in bases)
    if first.keys() != second.keys():
        lookups = [Lookup(base) for base in bases]
        # A tied head is the same weight, whether or not a file holds it.
        for own, other, lookup in ((first, second, lookups[0]), (second, first, lookups[1])):
            stored = filter(None, (lookup.stored.get(lookup.memory_name(name)) for name in other))
            own.update({name: lookup.tensors[name] for name in stored if name not in lookup.base.tensors})
        second = _aligned(first, second, lookups[0].memory_name, lookups[1].memory_name, report)
    for checkpoint in (a, b):
        checkpoint.download()
    return first, second


def _aligned(
    first: Mapping[str, Value],
    second: Mapping[str, Value],
    first_key: Callable[[str], str],
    second_key: Callable[[str], str],
    report: DiffReport,
) -> dict[str, Value]:
    """`second`, under `first`'s names wherever the keys say that two names mean the same."""
    spare = {first_key(name): name for name in first if name not in second}
    names = {name: name if name in first else spare.pop(second_key(name), name) for name in second}
    if moved := [(old, new) for old, new in names.items() if old != new]:
        report.notes.append(
            f"{len(moved):,} names are spelled differently, as in {moved[0][1]} and {moved[0][0]}"
        )
    return {names[name]: value for name, value in second.items()}


def _compare_updates(
    a: Adapter, b: Adapter, atol: float, rtol: float, jobs: int | None, report: DiffReport
) -> tuple[dict[str, TensorRef], dict[str, TensorRef]]:
    """Returns what is left to compare as tensors."""
    report.mode = "updates"
    first, second = a.updates, b.updates
    if first.keys().isdisjoint(second) and a.dialect != b.dialect:  # Only one names its component.
        second = _aligned(first, second, _without_component, _without_component, report)
    report.added += [name for name in second if name not in first]
    report.removed += [name for name in first if name not in second]
    tensors = [{name: saved.tensor for name, saved in adapter.saved.items()} for adapter in (a, b)]
    comparable = []
    for module in (name for name in first if name in second):
        pair = first[module], second[module]
        if len({update.indices for update in pair if isinstance(update, TokenRows)}) > 1:
            report.changed.append(TensorChange(module, cause="other token indices"))
        elif not all(map(_has_product, pair)):
            for side, update in zip(tensors, pair, strict=True):
                side |= {f"{module}.{role}": tensor for role, tensor in update.tensors().items()}
        elif not pair[0].fits(pair[1].shape):
            report.changed.append(
                TensorChange(module, cause=f"{list(pair[0].shape)} → {list(pair[1].shape)}")
            )
        else:
            comparable.append(module)
            for side, update in zip(tensors, pair, strict=True):
                side |= _beside_product(module, update)
    distances = parallel_map(lambda module: update_distance(first[module], second[module]), comparable, jobs)
    for module, (norm_a, norm_b, distance, cosine) in zip(comparable, distances, strict=True):
        differs = not distance <= atol + rtol * norm_b
        relative = distance / max(norm_a, norm_b) if distance else 0.0
        report.updates.append(UpdateChange(module, norm_a, norm_b, relative, cosine, differs))
        report.same += not differs
    if a.initialisation != b.initialisation and any(
        f.code == "residual-base" for x in (a, b) for f in x.faults
    ):
        report.changed.append(
            TensorChange("init_lora_weights", cause=f"{a.initialisation} → {b.initialisation}")
        )
    return tensors[0], tensors[1]


def _without_component(module: str) -> str:
    return module.removeprefix("transformer.").removeprefix("unet.")


def _has_product(update: Update) -> bool:
    return update.is_additive or isinstance(update, Lora)


def _beside_product(module: str, update: Update) -> dict[str, TensorRef]:
    extras = {}
    if isinstance(update, Lora) and update.magnitude is not None:
        extras[f"{module}.magnitude"] = update.magnitude
    if isinstance(on_bias := update.on_bias(), Difference):
        extras[f"{module}.bias update"] = views.scaled(on_bias.delta, on_bias.scale)
    return {name: views.reshape(tensor, (tensor.numel,)) for name, tensor in extras.items()}


def _compare_tensors(
    first: dict[str, TensorRef],
    second: dict[str, TensorRef],
    atol: float,
    rtol: float,
    jobs: int | None,
    report: DiffReport,
) -> None:
    report.added += [name for name in second if name not in first]
    report.removed += [name for name in first if name not in second]
    shared = [name for name in first if name in second]
    with tracking("comparing", sum(first[name].nbytes for name in shared)) as progress:

        def compare(name: str) -> TensorChange | None:
            change = _tensor_change(name, first[name], second[name], atol, rtol)
            progress.advance(first[name].nbytes)
            return change

        changes = list(filter(None, parallel_map(compare, shared, jobs)))
    report.changed += changes
    report.same += len(shared) - len(changes)
    if recast := sum(first[name].dtype != second[name].dtype for name in shared):
        report.notes.append(f"{recast:,} tensors have another dtype, and are compared by value")


def _tensor_change(name: str, a: TensorRef, b: TensorRef, atol: float, rtol: float) -> TensorChange | None:
    if a.shape != b.shape:
        return TensorChange(name, cause=f"{list(a.shape)} → {list(b.shape)}")
    if same_bytes(a, b):
        return None
    cause = None if a.dtype == b.dtype else f"{a.dtype.name} → {b.dtype.name}"
    if min(a.dtype.bits, b.dtype.bits) < 8:
        return TensorChange(name, cause=cause or "other bytes")
    distance = tensor_distance(a, b, atol, rtol)
    return (
        None if distance.within_tolerance else TensorChange(name, distance.largest, distance.relative, cause)
    )
