"""Opening the inputs of `merge`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.selection import Selection
from adapterctl.diagnoses.faults import require_sound
from adapterctl.errors import Code, UsageError
from adapterctl.execution.destination import Destination
from adapterctl.models.model import Model
from adapterctl.operations.inputs import make_selection, open_weighted
from adapterctl.operations.merge.forgotten import open_tokenizer, parse_labels
from adapterctl.operations.merge.formats import require_matching_formats
from adapterctl.operations.merge.options import MergeOptions
from adapterctl.operations.merge.residual import is_recomputable
from adapterctl.operations.pipelines import Target, open_targets
from adapterctl.operations.writing import make_destination
from adapterctl.plan.plan import parse_size
from adapterctl.storage.files import Folder
from adapterctl.tensors.dtypes import DType, parse_output_dtype


@dataclass(frozen=True)
class MergeJob:
    options: MergeOptions
    adapters: list[Adapter]
    weights: list[float]
    base: Model
    targets: list[Target]
    engine: str
    """`stream` or `model`."""
    destination: Destination
    dtype: DType | None
    max_shard_size: int | None
    selection: Selection
    labels: list[str]
    tokenizer: Folder | None


def open_job(options: MergeOptions) -> MergeJob:
    destination = make_destination(options, options.device)
    dtype, shard_size = parse_output_dtype(options.dtype), parse_size(options.max_shard_size)
    selection, labels = make_selection(options), parse_labels(options.labels)
    adapters, weights = open_weighted(options.adapters, options, selection)
    engine = options.engine
    if engine == "auto":
        engine = "model" if list_missing_formulas(adapters) else "stream"
    for adapter in adapters:
        allowed = [Code.NO_FORMULA] if engine == "model" else []
        if options.residual_base or (engine == "stream" and is_recomputable(adapter)):
            allowed.append(Code.RESIDUAL_BASE)
        require_sound(adapter, allow=allowed)
    base, targets = open_targets(options.base, adapters, options.revision, options.trust_remote_code)
    is_gguf = require_matching_formats(options, adapters, base, destination, engine)
    if destination.is_file and base.is_pipeline:
        raise UsageError(
            f"{destination.label} names one file, and {base.label} is a pipeline",
            hint="Name a folder with -o.",
        )
    if (
        (labels or options.tokenizer is not None)
        and not is_gguf
        and (destination.is_file or base.is_pipeline)
    ):
        raise UsageError(
            "--tokenizer and --labels need an output that is the folder of one model",
            hint="Leave them out, or name a folder with -o.",
        )
    tokenizer = None if options.tokenizer is None else open_tokenizer(options.tokenizer)
    return MergeJob(
        options,
        adapters,
        weights,
        base,
        targets,
        engine,
        destination,
        dtype,
        shard_size,
        selection,
        labels,
        tokenizer,
    )


def list_missing_formulas(adapters: Sequence[Adapter]) -> list[str]:
    return [
        f"{f.name} {f.cause}" for adapter in adapters for f in adapter.faults if f.code == Code.NO_FORMULA
    ]
