"""`merge`: fold adapters into their base."""

from __future__ import annotations

from collections.abc import Sequence

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.selection import Selection
from adapterctl.containers.opening import Source
from adapterctl.diagnoses.faults import require_sound
from adapterctl.errors import Code, UsageError
from adapterctl.execution.destination import Destination
from adapterctl.operations.bases import open_bases
from adapterctl.operations.command import operation
from adapterctl.operations.inputs import Names, Weighted, chosen, open_adapters, read_options, weighted
from adapterctl.operations.merge.job import MergedAdapter, MergeJob, MergeReport
from adapterctl.operations.merge.residual import is_recomputable
from adapterctl.plan.plan import parse_size
from adapterctl.tensors.dtypes import output_dtype


@operation
def merge(
    adapters: Weighted | Sequence[Weighted],
    *,
    output: Source,
    base: Source | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    as_quantized: str | None = None,
    residual_base: bool = False,
    engine: str = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    adapter_name: str | None = None,
    alpha: float | None = None,
    config: Source | None = None,
    ignore_field: Names = (),
    include: Names = (),
    exclude: Names = (),
    max_shard_size: str | int | None = None,
    device: str = "cpu",
    jobs: int | None = None,
    force: bool = False,
    dry_run: bool = False,
    distributed: bool = False,
) -> MergeReport:
    """Fold `adapters` into `base`, in order, and write a complete model to `output`."""
    destination = Destination(output, force, dry_run, jobs, device, distributed)
    if destination.label.lower().endswith(".gguf"):
        raise UsageError(
            "merge writes safetensors, not GGUF", hint="Name a folder with -o, then convert that."
        )
    engine = chosen("--engine", engine, ("auto", "stream", "model"))
    quantize = quantize and chosen("--quantize", quantize, ("nf4", "int8", "fp8"))
    as_quantized = as_quantized and chosen("--as-quantized", as_quantized, ("nf4", "fp4", "int8"))
    stored_as, shard_size = output_dtype(dtype), parse_size(max_shard_size)

    sources = weighted(adapters)
    options = read_options(adapter_name, alpha, config, ignore_field)
    read = open_adapters([source for source, _ in sources], options, revision, Selection(include, exclude))

    report = MergeReport(engine=engine)
    if engine == "auto":
        lacking = [
            f"{f.name} {f.cause}" for adapter in read for f in adapter.faults if f.code == Code.NO_FORMULA
        ]
        report.engine = "model" if lacking else "stream"
        report.notes += [
            f"{cause}, which the streaming engine has no formula for, so peft merges it" for cause in lacking
        ]
    for adapter in read:
        allowed = {
            Code.NO_FORMULA: report.engine == "model",
            Code.RESIDUAL_BASE: residual_base or (report.engine == "stream" and is_recomputable(adapter)),
        }
        require_sound(adapter, allow=[code for code, is_allowed in allowed.items() if is_allowed])

    bases = open_bases(base, read, revision)
    weights = [weight for _, weight in sources]
    job = MergeJob(
        read,
        weights,
        bases,
        destination,
        stored_as,
        shard_size,
        quantize,
        as_quantized,
        residual_base,
        trust_remote_code,
        options.ignore_fields,
    )
    report.base, report.base_from_config = bases.label, bases.from_config
    folder = bases.targets[0].checkpoint.folder if bases.targets else None
    report.base_commit = folder.commit if folder else None
    report.adapters = [_entry(adapter, weight) for adapter, weight in zip(read, weights, strict=True)]
    report.notes += [*(note for adapter in read for note in adapter.notes), *bases.notes]
    if report.engine == "model":
        from adapterctl.operations.merge.model import merge_with_model

        merge_with_model(job, report)
    else:
        from adapterctl.operations.merge.stream import merge_streaming

        merge_streaming(job, report)
    return report


def _entry(adapter: Adapter, weight: float) -> MergedAdapter:
    saved = len(adapter.saved)
    frozen = (name for name, tensor in adapter.originals.items() if adapter.saved[name].tensor is not tensor)
    left_out = adapter.skipped | dict.fromkeys(frozen, "the frozen original of a saved module")
    total = adapter.tensor_count + len(left_out)
    return MergedAdapter(
        adapter.label, weight, adapter.dialect.name, total, adapter.tensor_count - saved, saved, left_out
    )
