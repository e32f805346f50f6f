"""`extract`: a loadable adapter out of a training checkpoint, its shards, or two full models."""

from __future__ import annotations

from dataclasses import replace

from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.opening import Source, open_checkpoint, open_in
from adapterctl.dialects.dialect import ReadOptions
from adapterctl.dialects.registry import detect
from adapterctl.execution.distributed.folder import with_pooled_files
from adapterctl.operations.command import command
from adapterctl.operations.extract.difference import extract_difference
from adapterctl.operations.extract.job import ExtractJob
from adapterctl.operations.extract.options import ExtractOptions
from adapterctl.operations.extract.report import ExtractReport
from adapterctl.operations.extract.trained import extract_trained
from adapterctl.operations.inputs import locate_step, make_read_options, make_selection
from adapterctl.operations.reworking.reduction import make_goal
from adapterctl.operations.writing import make_destination, refuse_gguf
from adapterctl.plan.plan import parse_size
from adapterctl.tensors.dtypes import parse_output_dtype


@command(ExtractOptions)
def extract(options: ExtractOptions) -> ExtractReport:
    """Write the adapter in `source` for peft. With `rank` or `keep`, factorise its change from `base`."""
    destination = make_destination(options)
    refuse_gguf(destination, "Convert the result with `remap-keys --to gguf`.")
    dtype, shard_size = parse_output_dtype(options.dtype), parse_size(options.max_shard_size)
    reading, selection, goal = make_read_options(options), make_selection(options), make_goal(options)

    def extract_from(source: Source, distributed: bool) -> ExtractReport:
        checkpoint = _open_source(source, reading, options.revision, options.tag, as_model=goal is not None)
        base = None
        if options.base is not None:
            # The revision is the source's if that is on the Hub, and otherwise the base's.
            revision = None if checkpoint.revision_applies else options.revision
            base = open_checkpoint(options.base, revision=revision, prefer="model")
        target = replace(destination, distributed=distributed)
        job = ExtractJob(options, checkpoint, reading, selection, target, dtype, shard_size)
        if goal is not None and base is not None:
            extracted = extract_difference(job, base, goal)
        else:
            extracted = extract_trained(job, base)
        return _describe_source(checkpoint, base, goal is not None).including(extracted)

    return with_pooled_files(options.source, options.distributed, extract_from)


def _describe_source(checkpoint: Checkpoint, original: Checkpoint | None, difference: bool) -> ExtractReport:
    sharded = checkpoint.is_sharded
    step = next(iter(checkpoint.shards), "").rpartition("/")[0] if sharded else ""
    return ExtractReport(
        source=checkpoint.label,
        format=checkpoint.format,
        mode="difference" if difference else "shards" if sharded else "checkpoint",
        step=step or None,
        base=original.label if original else None,
        training_tensors=len(checkpoint.beside),
    )


def _open_source(
    source: Source, reading: ReadOptions, revision: str | None, tag: str | None, as_model: bool
) -> Checkpoint:
    """Shards come first, then a whole model: the adapter file beside them is often the broken one."""
    folder, name, _ = locate_step(source, reading, revision)
    if as_model:
        return open_in(folder, name, prefer="model", tag=tag)
    checkpoint = open_in(folder, name, prefer="shards", tag=tag)
    if name is None and not checkpoint.is_sharded and detect(checkpoint) is None:
        return open_in(folder, prefer="adapter")
    return checkpoint
