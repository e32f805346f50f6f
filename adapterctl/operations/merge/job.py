"""Opening the inputs of `merge`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from adapterctl.adapters.adapter import Adapter
from adapterctl.diagnoses.faults import require_sound
from adapterctl.errors import Code, UsageError
from adapterctl.execution.destination import Destination
from adapterctl.operations.bases import open_bases
from adapterctl.operations.inputs import make_selection, open_weighted
from adapterctl.operations.merge.options import MergeOptions
from adapterctl.operations.merge.residual import is_recomputable
from adapterctl.operations.pipelines import Bases
from adapterctl.operations.writing import make_destination, refuse_gguf
from adapterctl.plan.plan import parse_size
from adapterctl.tensors.dtypes import DType, parse_output_dtype


@dataclass(frozen=True)
class MergeJob:
    options: MergeOptions
    adapters: list[Adapter]
    weights: list[float]
    bases: Bases
    engine: str
    """`stream` or `model`."""
    destination: Destination
    dtype: DType | None
    max_shard_size: int | None


def open_job(options: MergeOptions) -> MergeJob:
    destination = make_destination(options, options.device)
    refuse_gguf(destination, "Name a folder with -o, then convert that.")
    dtype, shard_size = parse_output_dtype(options.dtype), parse_size(options.max_shard_size)
    adapters, weights = open_weighted(options.adapters, options, make_selection(options))
    engine = options.engine
    if engine == "auto":
        engine = "model" if list_missing_formulas(adapters) else "stream"
    for adapter in adapters:
        allowed = [Code.NO_FORMULA] if engine == "model" else []
        if options.residual_base or (engine == "stream" and is_recomputable(adapter)):
            allowed.append(Code.RESIDUAL_BASE)
        require_sound(adapter, allow=allowed)
    bases = open_bases(options.base, adapters, options.revision)
    if destination.is_file and bases.passed.files:
        raise UsageError(
            f"{destination.label} names one file, and {bases.label} is a pipeline",
            hint="Name a folder with -o.",
        )
    return MergeJob(options, adapters, weights, bases, engine, destination, dtype, shard_size)


def list_missing_formulas(adapters: Sequence[Adapter]) -> list[str]:
    return [
        f"{f.name} {f.cause}" for adapter in adapters for f in adapter.faults if f.code == Code.NO_FORMULA
    ]
