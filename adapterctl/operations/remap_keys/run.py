"""`remap-keys`: make an adapter load where it must."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from adapterctl.containers.opening import Source
from adapterctl.dialects.peft.versions import parse_version
from adapterctl.dialects.registry import WRITABLE
from adapterctl.dialects.rules import Rules
from adapterctl.errors import Code, InputError, UsageError
from adapterctl.execution.destination import Destination
from adapterctl.operations.command import operation
from adapterctl.operations.inputs import Names, chosen, listed, read_options
from adapterctl.operations.remap_keys.job import RemapJob, Remapped, RemapReport
from adapterctl.operations.remap_keys.members import open_members
from adapterctl.operations.remap_keys.renaming import add_renamed, stays_at_key_level
from adapterctl.operations.remap_keys.rules import renamed_by_hand
from adapterctl.operations.writing import write
from adapterctl.plan.carrying import carry_adapters
from adapterctl.plan.plan import Plan, parse_size
from adapterctl.storage.files import LocalFile
from adapterctl.tensors.dtypes import output_dtype


@operation
def remap_keys(
    source: Source,
    *,
    output: Source,
    base: Source | None = None,
    to: str | None = None,
    strip_prefix: str | None = None,
    add_prefix: str | None = None,
    rename: Names | dict[str, str] = (),
    rules: Source | None = None,
    unwrap: bool = False,
    wrap: bool = False,
    fold_scale: bool = False,
    experts: str | None = None,
    peft_version: str | None = None,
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
) -> RemapReport:
    """Repair `source`'s keys, rename them by rules, or convert it to the dialect `to`."""
    destination = Destination(output, force, dry_run, jobs, distributed=distributed)
    steps = Rules()
    if rules is not None:
        steps.add_file(LocalFile(Path(rules).expanduser()))
    steps.add_step(
        {
            "strip_prefix": strip_prefix,
            "add_prefix": add_prefix,
            "rename": rename if isinstance(rename, dict) else listed(rename),
            "include": listed(include),
            "exclude": listed(exclude),
        }
    )
    job = RemapJob(
        destination=destination,
        options=read_options(adapter_name, alpha, config, ignore_field),
        rules=steps,
        selection=steps.selection(),
        base=base,
        to=_target(to, destination),
        unwrap=unwrap,
        wrap=wrap,
        fold_scale=fold_scale,
        experts=experts and chosen("--experts", experts, ("fused", "per-expert")),
        peft_version=parse_version(peft_version),
        revision=revision,
        dtype=output_dtype(dtype),
        max_shard_size=parse_size(max_shard_size),
    )
    if wrap and unwrap:
        raise UsageError("--wrap and --unwrap undo each other", hint="Use one of them.")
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
        entry = Remapped(renaming.source.label, folder, renaming.dialect)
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
    to = to and chosen("--to", to, WRITABLE)
    is_gguf = destination.label.lower().endswith(".gguf")
    if to and destination.is_file and (to == "mlx" or is_gguf != (to == "gguf")):
        wanted = {"mlx": "a folder", "gguf": "a .gguf file"}.get(to, "a folder or a .safetensors file")
        raise UsageError(f"{destination.label} cannot hold the dialect {to}", hint=f"Name {wanted} with -o.")
    return "gguf" if is_gguf else to
