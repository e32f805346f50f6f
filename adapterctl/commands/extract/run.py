"""`extract`: a loadable adapter out of a training checkpoint, its shards, or two full models."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.architectures.diffusion.components import is_component
from adapterctl.commands.command import command
from adapterctl.commands.extract.difference import extract_difference
from adapterctl.commands.extract.diffusion import extract_from_models
from adapterctl.commands.extract.job import ExtractJob
from adapterctl.commands.extract.options import ExtractOptions
from adapterctl.commands.extract.report import ExtractReport
from adapterctl.commands.extract.trained import extract_trained
from adapterctl.commands.inputs import locate_step, make_read_options, make_selection
from adapterctl.commands.output import make_destination, refuse_gguf
from adapterctl.commands.reworking.reduction import make_goal
from adapterctl.compute.lowrank import Goal
from adapterctl.compute.mixing import has_same_values
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.sources import Located, Source, locate, open_in
from adapterctl.dialects.dialect import ReadOptions
from adapterctl.dialects.peft.reader import PEFT
from adapterctl.dialects.registry import DIALECTS, detect
from adapterctl.errors import UsageError
from adapterctl.execution.pooled_folder import with_pooled_files
from adapterctl.models.model import is_pipeline_folder, open_base, open_model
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
            base = open_base(options.base, [Adapter(checkpoint, PEFT)], options.revision).stored.checkpoint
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
    tuned = open_model(Located(source, folder, name))
    checkpoint = tuned.as_checkpoint(decoded=True)
    base = open_base(options.base, [Adapter(checkpoint, PEFT)], options.revision)
    if is_pipeline != base.is_pipeline:
        raise UsageError(
            f"only one of {source} and {options.base} is a pipeline",
            hint="Pass two pipelines, two components or two single files.",
        )
    originals = base.as_checkpoint(decoded=True).tensors
    others = [
        key
        for key, tensor in checkpoint.tensors.items()
        if is_pipeline and not is_component(key.partition(".")[0])
        if key not in originals or not has_same_values(tensor, originals[key])
    ]
    report = ExtractReport(
        source=checkpoint.label, format=checkpoint.format, mode="difference", base=base.label
    )
    return report.including(extract_from_models(make_job(checkpoint), tuned.networks, base, others, goal))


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
