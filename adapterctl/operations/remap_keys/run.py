"""`remap-keys`: make an adapter load where it must."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from adapterctl.dialects.peft.versions import parse_version
from adapterctl.dialects.rules import Rules
from adapterctl.errors import Code, InputError, UsageError
from adapterctl.execution.destination import Destination
from adapterctl.operations.command import command
from adapterctl.operations.inputs import make_read_options
from adapterctl.operations.options import list_names
from adapterctl.operations.remap_keys.job import RemapJob, Remapped, RemapReport
from adapterctl.operations.remap_keys.members import open_members
from adapterctl.operations.remap_keys.options import RemapKeysOptions
from adapterctl.operations.remap_keys.renaming import add_renamed, stays_at_key_level
from adapterctl.operations.remap_keys.rules import renamed_by_hand
from adapterctl.operations.writing import make_destination, write
from adapterctl.plan.carrying import carry_adapters
from adapterctl.plan.plan import Plan, parse_size
from adapterctl.storage.files import LocalFile
from adapterctl.tensors.dtypes import parse_output_dtype


@command(RemapKeysOptions)
def remap_keys(options: RemapKeysOptions) -> RemapReport:
    """Repair `source`'s keys, rename them by rules, or convert it to the dialect `to`."""
    source, destination = options.source, make_destination(options)
    steps = Rules()
    if options.rules is not None:
        steps.add_file(LocalFile(Path(options.rules).expanduser()))
    steps.add_step(
        {
            "strip_prefix": options.strip_prefix,
            "add_prefix": options.add_prefix,
            "rename": options.rename if isinstance(options.rename, dict) else list_names(options.rename),
            "include": list_names(options.include),
            "exclude": list_names(options.exclude),
        }
    )
    job = RemapJob(
        destination=destination,
        options=make_read_options(options),
        rules=steps,
        selection=steps.selection(),
        base=options.base,
        to=_target(options.to, destination),
        unwrap=options.unwrap,
        wrap=options.wrap,
        fold_scale=options.fold_scale,
        experts=options.experts,
        peft_version=parse_version(options.peft_version),
        revision=options.revision,
        dtype=parse_output_dtype(options.dtype),
        max_shard_size=parse_size(options.max_shard_size),
    )
    if job.peft_version and (job.to not in (None, "peft") or destination.is_file):
        raise UsageError(
            "--peft-version rewrites adapter_config.json, which only a PEFT folder has",
            hint="Drop it, or write a folder with --to peft.",
        )

    members, job.options = open_members(source, job)
    job.options = replace(job.options, one_of_several=len(members) > 1)
    renamings = {folder: renamed_by_hand(checkpoint, job) for folder, checkpoint in members.items()}
    steps.require_all_used(next((key for member in members.values() for key in member.tensors), "a.b.weight"))
    job.selection.require_all_used()
    job.plan = Plan(list(members.values()), single_file=destination.is_file)
    converting = []
    for folder, renaming in renamings.items():
        entry = Remapped(renaming.source.label, folder, renaming.dialect.name if renaming.dialect else None)
        entry.tensors_read = sum(
            len(file.tensors) for file in (renaming.source, *renaming.companions.values())
        )
        entry.left_out = dict.fromkeys(renaming.dropped, "left out on request") | renaming.others
        job.report.inputs.append(entry)
        if renaming.dropped and not renaming.renamed(renaming.source).tensors:
            raise InputError(
                f"every tensor of {entry.path} is left out", code=Code.NO_TENSORS, hint="Widen the selection."
            )
        if stays_at_key_level(renaming, job):
            add_renamed(renaming, job, entry)
        else:
            converting.append((renaming, entry))
    if converting:
        from adapterctl.operations.remap_keys.converting import add_converted

        add_converted(converting, job)
        # The adapters of a pipeline's components may have become one.
        for folder in dict.fromkeys(entry.folder for _, entry in converting):
            sources = [renaming.source for renaming, entry in converting if entry.folder == folder]
            job.report.notes += carry_adapters(job.plan, sources, folder)
    if destination.is_file and len({entry.folder for entry in job.report.inputs}) > 1:
        raise UsageError(
            f"{source} holds {len(members)} adapters, and {destination.label} names one file",
            code=Code.ADAPTER_NAME,
            details=[name.rstrip("/") or "default" for name in members],
            hint="Pick one with --adapter-name, or name a folder with -o.",
        )
    job.report.notes = list(dict.fromkeys(job.report.notes))
    write(job.plan, destination, job.report)
    return job.report


def _target(to: str | None, destination: Destination) -> str | None:
    is_gguf = destination.label.lower().endswith(".gguf")
    if to and destination.is_file and (to == "mlx" or is_gguf != (to == "gguf")):
        wanted = {"mlx": "a folder", "gguf": "a .gguf file"}.get(to, "a folder or a .safetensors file")
        raise UsageError(f"{destination.label} cannot hold the dialect {to}", hint=f"Name {wanted} with -o.")
    return "gguf" if is_gguf else to
