"""`extract`: a loadable adapter out of a training checkpoint, its shards, or two full models."""

from __future__ import annotations

from dataclasses import replace

from adapterctl.adapters.selection import Selection
from adapterctl.adapters.separation import BIAS_MODES
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.opening import Source, locate, open_checkpoint, open_in
from adapterctl.dialects.registry import detect
from adapterctl.errors import UsageError
from adapterctl.execution.destination import Destination
from adapterctl.execution.distributed.folder import with_pooled_files
from adapterctl.operations.command import operation
from adapterctl.operations.extract.report import ExtractReport
from adapterctl.operations.extract.trained import TrainedJob, extract_trained
from adapterctl.operations.inputs import Names, chosen, read_options
from adapterctl.operations.reworking.reduction import goal_of
from adapterctl.plan.plan import parse_size
from adapterctl.tensors.dtypes import output_dtype

_SHARDED = ("zero", "dcp")


@operation
def extract(
    source: Source,
    *,
    output: Source,
    tag: str | None = None,
    bias: str | None = None,
    base_out: Source | None = None,
    base: Source | None = None,
    rank: int | None = None,
    keep: float | None = None,
    embeddings: str = "auto",
    revision: str | None = None,
    adapter_name: str | None = None,
    alpha: float | None = None,
    config: Source | None = None,
    ignore_field: Names = (),
    include: Names = (),
    exclude: Names = (),
    dtype: str | None = None,
    max_shard_size: str | int | None = None,
    jobs: int | None = None,
    force: bool = False,
    dry_run: bool = False,
    distributed: bool = False,
) -> ExtractReport:
    """Write the adapter in `source` for peft. With `rank` or `keep`, factorise its change from `base`."""
    destination = Destination(output, force, dry_run, jobs, distributed=distributed)
    if destination.label.lower().endswith(".gguf"):
        raise UsageError(
            "extract writes PEFT adapters", hint="Convert the result with `remap-keys --to gguf`."
        )
    goal, stored_as, shard_size = goal_of(rank, keep), output_dtype(dtype), parse_size(max_shard_size)
    bias = bias and chosen("--bias", bias, BIAS_MODES)
    embeddings = chosen("--embeddings", embeddings, ("auto", "lora", "whole"))
    if goal is None and embeddings != "auto":
        raise UsageError("--embeddings applies to two full models", hint="Add --base, and --rank or --keep.")
    if goal is not None:
        if base is None:
            raise UsageError(
                "--rank and --keep factorise the difference between two models",
                hint="Pass the untuned model with --base. `adapterctl resize` lowers an adapter's rank.",
            )
        _refuse_with_rank(bias=bias, base_out=base_out, adapter_name=adapter_name, alpha=alpha, config=config)

    options, selection = read_options(adapter_name, alpha, config, ignore_field), Selection(include, exclude)

    def work(source: Source, distributed: bool) -> ExtractReport:
        checkpoint = _open_source(source, revision, tag, as_model=goal is not None)
        original = None
        if base is not None:
            # The revision is the source's if that is on the Hub, and otherwise the base's.
            original = open_checkpoint(
                base, revision=revision if checkpoint.local_paths() else None, prefer="model"
            )
        report = _start_report(checkpoint, original, goal is not None)
        target = replace(destination, distributed=distributed)
        if goal is not None and original is not None:
            from adapterctl.operations.extract.difference import DifferenceJob, extract_difference

            extract_difference(
                DifferenceJob(checkpoint, original, goal, embeddings, selection, target, stored_as), report
            )
        else:
            job = TrainedJob(checkpoint, options, selection, bias, original, target, stored_as)
            extract_trained(job, report, base_out, shard_size)
        return report

    return with_pooled_files(source, distributed, work)


def _start_report(checkpoint: Checkpoint, original: Checkpoint | None, difference: bool) -> ExtractReport:
    sharded = checkpoint.format in _SHARDED
    step = next(iter(checkpoint.shards), "").rpartition("/")[0] if sharded else ""
    return ExtractReport(
        source=checkpoint.label,
        format=checkpoint.format,
        mode="difference" if difference else "shards" if sharded else "checkpoint",
        step=step or None,
        base=original.label if original else None,
        training_tensors=len(checkpoint.beside),
    )


def _open_source(source: Source, revision: str | None, tag: str | None, as_model: bool) -> Checkpoint:
    """Shards come first, then a whole model: the adapter file beside them is often the broken one."""
    folder, name = locate(source, revision)
    if as_model:
        return open_in(folder, name, prefer="model", tag=tag)
    checkpoint = open_in(folder, name, prefer="shards", tag=tag)
    if name is None and checkpoint.format not in _SHARDED and detect(checkpoint) is None:
        return open_in(folder, prefer="adapter")
    return checkpoint


def _refuse_with_rank(**flags: object) -> None:
    if given := [f"--{name.replace('_', '-')}" for name, value in flags.items() if value is not None]:
        raise UsageError(
            f"{given[0]} is for a checkpoint that holds an adapter, and --rank and --keep for two models",
            hint="Drop one or the other.",
        )
