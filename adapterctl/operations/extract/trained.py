"""`extract` from a checkpoint or shards that hold an adapter's tensors: they are picked out and renamed."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from adapterctl.adapters.adapter import Adapter, Fault
from adapterctl.adapters.names import parents
from adapterctl.adapters.selection import Selection
from adapterctl.adapters.separation import base_tensors, is_whole_model, without_base
from adapterctl.architectures.base import CONFIG_NAME
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.opening import Source
from adapterctl.diagnoses.faults import explain, require_sound
from adapterctl.diagnoses.screening import looks_trained
from adapterctl.dialects.dialect import ReadOptions, WriteOptions
from adapterctl.dialects.peft.companions import LLAVA_NAME
from adapterctl.dialects.peft.keys import adapter_names
from adapterctl.dialects.peft.reading import PEFT
from adapterctl.dialects.registry import read_adapter
from adapterctl.errors import Code, InputError, counted, first_few
from adapterctl.execution.destination import Destination
from adapterctl.operations.extract.base import base_destination, changed_tensors, plan_base
from adapterctl.operations.extract.report import ExtractReport
from adapterctl.operations.report import WriteReport
from adapterctl.operations.writing import write
from adapterctl.plan.carrying import carry_adapters
from adapterctl.plan.plan import Plan
from adapterctl.storage.files import InputFile, LocalFile
from adapterctl.tensors.dtypes import DType

_FOLDER_NAME = re.compile(r"[\w+@=, -]{1,200}")
_TABLE = re.compile(r"embed(dings?|_tokens|_in|_positions)?$|(^|\.)(wte|wpe|shared)$")


@dataclass
class TrainedJob:
    checkpoint: Checkpoint
    options: ReadOptions
    selection: Selection
    bias: str | None
    base: Checkpoint | None
    """The model that training began from. Tensors that differ from it are kept."""
    destination: Destination
    dtype: DType | None


def extract_trained(
    job: TrainedJob, report: ExtractReport, base_out: Source | None, max_shard_size: int | None
) -> None:
    read = _read_all(job)
    plan = Plan([job.checkpoint, *filter(None, [job.base])], single_file=job.destination.is_file)
    adapters = []
    for whole in read:
        adapter = _own_part(whole, job, report)
        # peft keeps `default` in the folder itself, and each other adapter in a subfolder.
        folder = "" if len(read) == 1 or adapter.name == "default" else str(adapter.name)
        _add_adapter(plan, adapter, whole, folder, job, report)
        adapters.append(adapter)
    _account(read, adapters, job, report)
    carry_adapters(plan, [job.checkpoint])

    if base_out is not None:
        destination = base_destination(base_out, job.destination)
        base_plan = plan_base(read[0], job.base, destination, job.dtype, max_shard_size, report)
        # The adapter's output is checked first, so that neither is written if the other cannot be.
        write(plan, replace(job.destination, dry_run=True), WriteReport())
        base_report = WriteReport()
        write(base_plan, destination, base_report)
        report.replaced_paths += base_report.replaced_paths
        report.base_output = destination.label
    write(plan, job.destination, report)
    if not job.destination.dry_run:
        report.warnings += [warning for adapter in adapters for warning in _value_warnings(adapter)]


def _read_all(job: TrainedJob) -> list[Adapter]:
    names = adapter_names(job.checkpoint.tensors)
    options = [job.options]
    if len(names) > 1 and job.options.adapter_name is None:
        if odd := [name for name in names if not _FOLDER_NAME.fullmatch(name)]:
            raise InputError(
                f"{job.checkpoint.label} holds an adapter whose name cannot be a folder's",
                code=Code.ADAPTER_NAME,
                details=odd,
                hint="Extract them one at a time, with --adapter-name.",
            )
        options = [replace(job.options, adapter_name=name, one_of_several=True) for name in names]
    adapters = [read_adapter(job.checkpoint, each, job.selection) for each in options]
    job.selection.require_all_used()
    for adapter in adapters:
        # These faults stop a merge, but the config that causes them is written out again.
        kept_as_is = bool(adapter.updates) and not adapter.config.get("enable_lora")
        _check_against_own_base(adapter)
        require_sound(adapter, allow=[Code.RESIDUAL_BASE, *[Code.NOT_MERGEABLE] * kept_as_is])
        if not adapter.updates:
            require_sound(adapter, [Fault(Code.NO_TENSORS, adapter.label)])
    return adapters


def _check_against_own_base(adapter: Adapter) -> None:
    """loralib spells an embedding's factors like any others, and one rank's pieces can look like factors."""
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


def _own_part(whole: Adapter, job: TrainedJob, report: ExtractReport) -> Adapter:
    changed = changed_tensors(whole, job.base, report) if is_whole_model(whole) else set()
    adapter = without_base(whole, job.bias, changed)
    if job.bias:
        adapter.config = {**adapter.config, "bias": job.bias}
    if job.base is not None:
        adapter.config = {**adapter.config, "base_model_name_or_path": adapter.base_model or job.base.label}
    trained = [name for name, saved in adapter.saved.items() if saved.role == "base" and not saved.companion]
    # LLaVA's text-only base has no projector, and its loader reads all such tensors from a file of their own.
    if any("mm_projector" in name.split(".") for name in trained):
        adapter.saved |= {name: replace(adapter.saved[name], companion=LLAVA_NAME) for name in trained}
    report.notes += [note for note in adapter.notes if note not in report.notes]
    return adapter


def _add_adapter(
    plan: Plan, adapter: Adapter, whole: Adapter, folder: str, job: TrainedJob, report: ExtractReport
) -> None:
    modules = None
    if whole.holds_base:
        modules = frozenset(module for name in base_tensors(whole) for module in parents(name))
    spelled = PEFT.write(adapter, WriteOptions(job.destination.is_file, base_modules=modules))
    prefix = f"{folder}/" if folder else ""
    plan.add_adapter(spelled, dtype=job.dtype, folder=prefix)
    if LLAVA_NAME in spelled.companions and (config := _model_config(job.checkpoint)):
        plan.add_files({CONFIG_NAME: config}, prefix)
    report.notes += spelled.notes
    report.add_adapter(adapter, folder)


def _model_config(checkpoint: Checkpoint) -> InputFile | None:
    """LLaVA writes it at the end of the run, above the folders of the steps."""
    folder = checkpoint.folder
    if folder is not None and folder.has(CONFIG_NAME):
        return folder.file(CONFIG_NAME)
    if folder is None or folder.path is None or not folder.path.absolute().name.startswith("checkpoint-"):
        return None
    above = Path(os.path.abspath(folder.path)).parent / CONFIG_NAME
    return LocalFile(above) if above.is_file() else None


def _account(read: list[Adapter], adapters: list[Adapter], job: TrainedJob, report: ExtractReport) -> None:
    used = {saved.source for adapter in adapters for saved in adapter.saved.values()}
    used |= {source for a in adapters for update in a.updates.values() for source in update.sources}
    # The last reason stands, and "belongs to another adapter" is the weakest.
    skipped = sorted(
        (entry for a in read for entry in a.skipped.items()), key=lambda e: "belongs" not in e[1]
    )
    report.left_out = {source: reason for source, reason in skipped if source not in used}
    trainable = job.checkpoint.trainable
    alone = trainable is None and not is_whole_model(read[0])
    if biases := [
        saved.source
        for name, saved in read[0].saved.items()
        if saved.source not in used and (alone or saved.source in (trainable or ()))
    ]:
        report.left_out |= dict.fromkeys(biases, f"--bias {job.bias}")
        report.warnings.append(
            f"--bias {job.bias} leaves out {counted(len(biases), 'trained tensor')}: "
            f"{', '.join(first_few(biases, 2))}"
        )
    report.base_tensors = len(job.checkpoint.tensors.keys() - used - report.left_out.keys())
    if trainable is None and not alone and job.base is None:
        report.notes.append(
            "the input does not record what was trained, so the base's own tensors count as frozen; "
            "with --base, those that changed are found and kept"
        )
    if job.checkpoint.format == "zero" and trainable and job.dtype is None:
        report.notes.append(
            "the values are the optimizer's master weights; --dtype rounds them as training did"
        )


def _value_warnings(adapter: Adapter) -> list[str]:
    if looks_trained(adapter):
        return []
    from adapterctl.diagnoses.values import value_faults

    findings = explain(adapter, value_faults(adapter))
    return [f"{finding.path}: {finding.message}. {finding.hint}" for finding in findings]
