"""`diff`: how two checkpoints differ."""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace

from adapterctl.adapters.selection import Selection
from adapterctl.architectures.base import stored_base
from adapterctl.binding.lookup import Lookup
from adapterctl.compute.distance import tensor_distance
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.opening import Source
from adapterctl.diagnoses.faults import require_sound
from adapterctl.diagnoses.finding import as_argument, command_line
from adapterctl.dialects.registry import detect, read_adapter
from adapterctl.errors import Code, UnsupportedError, UsageError
from adapterctl.execution.progress import tracking
from adapterctl.execution.workers import parallel_map
from adapterctl.operations.command import operation
from adapterctl.operations.diff.report import DiffReport, TensorChange, aligned
from adapterctl.operations.diff.updates import changed_settings, compare_updates
from adapterctl.operations.inputs import Names, open_named, read_options
from adapterctl.quantization import decoded
from adapterctl.tensors.ref import TensorRef, same_bytes

# Folding a scale into float32 factors moves an update by less than this.
_UPDATE_RTOL = 1e-6
# The most embedding tables that peft saves with an adapter alone.
_SAVED_TABLES = 4
_OPAQUE = (Code.PROMPT_METHOD, Code.NO_FORMULA, Code.NOT_MERGEABLE)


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
            require_sound(adapter, allow=[Code.RESIDUAL_BASE, Code.MISSING_HEAD, Code.ZERO_ALPHA])
            report.notes += adapter.notes
            adapter.checkpoint.download()
        selection.require_all_used()
        tensors = compare_updates(
            adapters[0], adapters[1], atol, _UPDATE_RTOL if rtol is None else rtol, jobs, report
        )
    else:
        report.warnings += _adapter_beside_model([checkpoint for checkpoint, _ in opened])
        tensors = _weights(opened[0][0], opened[1][0], selection, report)
        report.changed += changed_settings(*adapters) if adapters else []
        selection.require_all_used()
    _compare_tensors(
        *tensors, atol, rtol or (_UPDATE_RTOL if rtol is None and report.updates else 0.0), jobs, report
    )
    return report


def _adapter_beside_model(checkpoints: list[Checkpoint]) -> list[str]:
    """A model that peft has wrapped may well be compared with a plain one."""
    adapters, models = ([c for c in checkpoints if bool(detect(c)) == kind] for kind in (True, False))
    if len(adapters) != 1 or sum(".base_layer." in key for key in adapters[0].tensors) > _SAVED_TABLES:
        return []
    adapter, model = (as_argument(side[0].label) for side in (adapters, models))
    return [
        f"{adapter} is an adapter and {model} is a model. To see whether the model holds its update, run: "
        + command_line("check", adapter, "--base", "BASE", "--merged", model)
    ]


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
        second = aligned(first, second, lookups[0].memory_name, lookups[1].memory_name, report)
    for checkpoint in (a, b):
        checkpoint.download()
    return first, second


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
