"""`extract`: a loadable adapter out of a training checkpoint, its shards, or two full models."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

from adapterctl.architectures.diffusion.components import is_component
from adapterctl.compute.differences import has_same_values
from adapterctl.compute.lowrank import Goal
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.opening import Source, locate, open_checkpoint, open_in
from adapterctl.dialects.dialect import ReadOptions
from adapterctl.dialects.registry import DIALECTS, detect
from adapterctl.errors import UsageError
from adapterctl.execution.distributed.folder import with_pooled_files
from adapterctl.operations.command import command
from adapterctl.operations.extract.difference import extract_difference
from adapterctl.operations.extract.diffusion import extract_from_models
from adapterctl.operations.extract.job import ExtractJob
from adapterctl.operations.extract.options import ExtractOptions
from adapterctl.operations.extract.report import ExtractReport
from adapterctl.operations.extract.trained import extract_trained
from adapterctl.operations.inputs import locate_step, make_read_options, make_selection
from adapterctl.operations.pipelines import (
    is_pipeline_folder,
    join_pipeline,
    open_models,
    open_whole_pipeline,
)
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
        target = replace(destination, distributed=distributed)
        make_job = functools.partial(
            ExtractJob,
            options,
            reading=reading,
            selection=selection,
            destination=target,
            dtype=dtype,
            max_shard_size=shard_size,
        )
        if goal is not None and (found := _extract_diffusion(source, options, make_job, goal)):
            return found
        checkpoint = _open_source(source, reading, options.revision, options.tag, as_model=goal is not None)
        base = None
        if options.base is not None:
            # The revision is the source's if that is on the Hub, and otherwise the base's.
            revision = None if checkpoint.revision_applies else options.revision
            base = open_checkpoint(options.base, revision=revision, prefer="model")
        job = make_job(checkpoint)
        if goal is not None and base is not None:
            extracted = extract_difference(job, base, goal)
        else:
            extracted = extract_trained(job, base)
        return _describe_source(checkpoint, base, goal is not None).including(extracted)

    return with_pooled_files(options.source, options.distributed, extract_from)


def _extract_diffusion(
    source: Source, options: ExtractOptions, make_job: Callable[[Checkpoint], ExtractJob], goal: Goal
) -> ExtractReport | None:
    """None unless the models are pipelines, or `--to` names a dialect for diffusion models."""
    folder, name = locate(source, options.revision)
    is_pipeline = is_pipeline_folder(folder, name)
    if options.base is None or not (is_pipeline or (options.to and DIALECTS[options.to].for_diffusion)):
        return None
    base_folder, base_name = locate(options.base, None if folder.commit else options.revision)
    if is_pipeline != is_pipeline_folder(base_folder, base_name):
        raise UsageError(
            f"only one of {source} and {options.base} is a pipeline",
            hint="Pass two pipelines, two components or two single files.",
        )
    tuned, base = open_models(folder, name)[1], open_models(base_folder, base_name)
    if not is_pipeline:
        checkpoint, others = tuned[0].checkpoint, []
    else:
        after, before = (open_whole_pipeline(one, decoded=True) for one in (folder, base_folder))
        checkpoint, originals = join_pipeline(folder, after), join_pipeline(base_folder, before).tensors
        others = [
            key
            for component, part in after.items()
            if not is_component(component)
            for key, tensor in part.tensors.items()
            if key not in originals or not has_same_values(tensor, originals[key])
        ]
    report = ExtractReport(source=checkpoint.label, format=checkpoint.format, mode="difference", base=base[0])
    return report.including(extract_from_models(make_job(checkpoint), tuned, base, others, goal))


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
