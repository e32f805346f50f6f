"""`extract` from a checkpoint or shards that hold an adapter's tensors: they are picked out and renamed."""

from __future__ import annotations

import re
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter, Fault, base_tensors, is_whole_model, without_base
from adapterctl.adapters.names import parents
from adapterctl.checks.faults import explain, require_sound
from adapterctl.checks.screening import looks_trained
from adapterctl.checks.values import find_value_faults
from adapterctl.commands.extract.base import find_changed_tensors, make_base_destination, plan_base
from adapterctl.commands.extract.job import ExtractJob, describe_adapter
from adapterctl.commands.extract.report import ExtractReport
from adapterctl.commands.output import run_plan
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import WriteOptions
from adapterctl.dialects.peft.companions import LLAVA_NAME
from adapterctl.dialects.peft.keys import adapter_names
from adapterctl.dialects.peft.reader import PEFT
from adapterctl.dialects.registry import read_adapter
from adapterctl.errors import Code, InputError
from adapterctl.errors.findings import log, note, warn
from adapterctl.plan.plan import Plan
from adapterctl.plan.side_files import carry_adapters
from adapterctl.storage.files import InputFile
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.text import counted, first_few

_FOLDER_NAME = re.compile(r"[\w+@=, -]{1,200}")
_TABLE = re.compile(r"embed(dings?|_tokens|_in|_positions)?$|(^|\.)(wte|wpe|shared)$")


def extract_trained(job: ExtractJob, base: Checkpoint | None) -> ExtractReport:
    """`base` is the model that training began from. Tensors that differ from it are kept."""
    read = _read_adapters(job)
    plan = Plan([job.checkpoint, *filter(None, [base])], single_file=job.destination.is_file)
    report, adapters = ExtractReport(), []
    for whole in read:
        changed = find_changed_tensors(whole, base)
        adapter = _remove_base(whole, changed, job.options.bias, base)
        # peft keeps `default` in the folder itself, and each other adapter in a subfolder.
        folder = "" if len(read) == 1 or adapter.name == "default" else str(adapter.name)
        report = report.including(_add_adapter(plan, adapter, whole, folder, job))
        adapters.append(adapter)
    report = report.including(_account_for_tensors(read, adapters, job))
    carry_adapters(plan, [job.checkpoint])

    if job.options.base_out is not None:
        destination = make_base_destination(job.options.base_out, job.destination)
        base_plan = plan_base(read[0], base, destination, job.dtype, job.max_shard_size)
        # The adapter's output is checked first, so that neither is written if the other cannot be.
        run_plan(plan, replace(job.destination, dry_run=True))
        replaced = run_plan(base_plan, destination).replaced_paths
        report = report.including(ExtractReport(base_output=destination.label, replaced_paths=replaced))
    report = report.including(run_plan(plan, job.destination))
    for adapter in adapters:
        if not job.destination.dry_run and not looks_trained(adapter):
            log(finding.with_severity("warning") for finding in explain(adapter, find_value_faults(adapter)))
    return report


def _read_adapters(job: ExtractJob) -> list[Adapter]:
    names = adapter_names(job.checkpoint.tensors)
    options = [job.reading]
    if len(names) > 1 and job.options.adapter_name is None:
        if odd := [name for name in names if not _FOLDER_NAME.fullmatch(name)]:
            raise InputError(
                f"{job.checkpoint.label} holds an adapter whose name cannot be a folder's",
                code=Code.ADAPTER_NAME,
                details=odd,
                hint="Extract them one at a time, with --adapter-name.",
            )
        options = [replace(job.reading, adapter_name=name, one_of_several=True) for name in names]
    adapters = [read_adapter(job.checkpoint, each, job.selection) for each in options]
    job.selection.require_all_used()
    for adapter in adapters:
        # These faults stop a merge, but the config that causes them is written out again.
        kept_as_is = bool(adapter.updates) and not adapter.config.get("enable_lora")
        _check_against_own_base(adapter)
        require_sound(
            adapter, allow=[Code.RESIDUAL_BASE, Code.NOT_MERGEABLE] if kept_as_is else [Code.RESIDUAL_BASE]
        )
        if not adapter.updates:
            require_sound(adapter, [Fault(Code.NO_TENSORS, adapter.label)])
    return adapters


def _check_against_own_base(adapter: Adapter) -> None:
    """loralib spells an embedding's factors like any others, and a shard's pieces can look like factors."""
    for module, update in adapter.loras().items():
        saved = adapter.saved.get(f"{module}.weight")
        if not adapter.dialect.marks_layers and _TABLE.search(module):
            adapter.updates[module] = replace(update, embedding=True)
        if saved is None or not saved.tensor.dtype.is_float or 1 in saved.tensor.shape[:2]:
            continue  # Packed 4-bit weights are one column, in any storage type.
        shape = saved.tensor.shape
        if not update.fits(shape) and not update.fits(shape[::-1]):
            cause = f"updates a weight of {list(update.shape)}, and the one beside it is {list(shape)}"
            adapter.faults.append(Fault(Code.MISMATCHED_FACTORS, module, cause))


def _remove_base(whole: Adapter, changed: set[str], bias: str | None, base: Checkpoint | None) -> Adapter:
    adapter = without_base(whole, bias, changed)
    if bias:
        adapter.config = {**adapter.config, "bias": bias}
    if base is not None:
        adapter.config = {**adapter.config, "base_model_name_or_path": adapter.base_model or base.label}
    trained = [name for name, saved in adapter.saved.items() if saved.role == "base" and not saved.companion]
    # LLaVA's text-only base has no projector, and its loader reads all such tensors from a file of their own.
    if any("mm_projector" in name.split(".") for name in trained):
        adapter.saved |= {name: replace(adapter.saved[name], companion=LLAVA_NAME) for name in trained}
    return adapter


def _add_adapter(plan: Plan, adapter: Adapter, whole: Adapter, folder: str, job: ExtractJob) -> ExtractReport:
    modules = None
    if whole.holds_base:
        modules = frozenset(module for name in base_tensors(whole) for module in parents(name))
    spelled = PEFT.write(adapter, WriteOptions(job.destination.is_file, base_modules=modules))
    prefix = f"{folder}/" if folder else ""
    plan.add_adapter(spelled, dtype=job.dtype, folder=prefix)
    if LLAVA_NAME in spelled.companions and (config := _find_model_config(job.checkpoint)):
        plan.add_files({MODEL_CONFIG: config}, prefix)
    return ExtractReport(adapters=[describe_adapter(adapter, folder)])


def _find_model_config(checkpoint: Checkpoint) -> InputFile | None:
    """LLaVA writes it at the end of the run, above the folders of the steps."""
    folder = checkpoint.folder
    if folder is not None and folder.has(MODEL_CONFIG):
        return folder.file(MODEL_CONFIG)
    above = folder.parent if folder is not None and folder.name.startswith("checkpoint-") else None
    return above.file(MODEL_CONFIG) if above is not None and above.has(MODEL_CONFIG) else None


def _account_for_tensors(read: list[Adapter], adapters: list[Adapter], job: ExtractJob) -> ExtractReport:
    used = {saved.source for adapter in adapters for saved in adapter.saved.values()}
    used |= {source for a in adapters for update in a.updates.values() for source in update.sources}
    # The last reason stands, and "belongs to another adapter" is the weakest.
    skipped = sorted(
        (entry for a in read for entry in a.skipped.items()), key=lambda e: "belongs" not in e[1]
    )
    report = ExtractReport(left_out={source: reason for source, reason in skipped if source not in used})
    trainable = job.checkpoint.trainable
    alone = trainable is None and not is_whole_model(read[0])
    if biases := [
        saved.source
        for name, saved in read[0].saved.items()
        if saved.source not in used and (alone or saved.source in (trainable or ()))
    ]:
        report.left_out |= dict.fromkeys(biases, f"--bias {job.options.bias}")
        warn(
            Code.TENSORS_LEFT_OUT,
            f"--bias {job.options.bias} leaves out {counted(len(biases), 'trained tensor')}: "
            f"{', '.join(first_few(biases, 2))}",
        )
    report.base_tensors = len(job.checkpoint.tensors.keys() - used - report.left_out.keys())
    if trainable is None and not alone and job.options.base is None:
        note(
            Code.BASE_ASSUMED_FROZEN,
            "the input does not record what was trained, so the base's own tensors count as frozen; "
            "with --base, those that changed are found and kept",
        )
    if job.checkpoint.has_master_weights and job.dtype is None:
        note(
            Code.MASTER_WEIGHTS,
            "the values are the optimizer's master weights; --dtype rounds them as training did",
        )
    return report
