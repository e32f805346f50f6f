"""The last step of every input: its files go into the plan, and its tensors are accounted for."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from adapterctl.commands.remap_keys.job import RemapJob
from adapterctl.commands.remap_keys.renaming import Renaming
from adapterctl.commands.remap_keys.report import (
    ConfigChange,
    Remapped,
    RemapReport,
    compare_configs,
    group_changes,
)
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.gguf_header import ORIGINAL_SHAPE, Header
from adapterctl.dialects.dialect import Spelled
from adapterctl.dialects.peft.config import PeftConfig
from adapterctl.dialects.peft.versions import for_version
from adapterctl.dialects.peft.writer import HEADER_CONFIG
from adapterctl.errors import UsageError
from adapterctl.plan.layouts import copy_weights, write_gguf, write_model
from adapterctl.plan.plan import Plan, copy_step
from adapterctl.plan.side_files import carry_adapters
from adapterctl.storage.names import ADAPTER_CONFIG, MODEL_CONFIG
from adapterctl.storage.text import encode_json
from adapterctl.tensors import views
from adapterctl.tensors.dtypes import DType
from adapterctl.tensors.ref import TensorRef


class Member(NamedTuple):
    """What became of one input."""

    renaming: Renaming
    dialect: str | None
    pairs: list[tuple[str, str]]
    """Each of its keys, with each key of the output that it goes into."""
    skipped: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Result:
    members: Sequence[Member]
    to: str | None
    folder: str
    files: dict[str, Spelled]
    """By further subfolder, which is empty or ends in `/`."""
    model: Checkpoint | None = None
    """Set where the weights are a model's, which are written in shards and keep its side files."""
    bases: Sequence[Checkpoint] = ()
    base_label: str | None = None


def add_result(plan: Plan, result: Result, job: RemapJob) -> RemapReport:
    entries = [_describe_member(member, result) for member in result.members]
    entry, renaming = entries[0], result.members[0].renaming
    entry.base = result.base_label
    if result.model:
        entry.tensors_written = len(result.model.tensors)
        entry.recomputed = _add_shards(plan, result.model, renaming, job)
    for part, spelled in result.files.items():
        spelled, changes = _finish_config(spelled, renaming, job)
        spelled = _cast_tensors(spelled, job.dtype)
        tensors = [t for file in (spelled.tensors, *spelled.companions.values()) for t in file.values()]
        entry.config_changes += changes
        entry.tensors_written += len(tensors)
        entry.recomputed += sum(tensor.spans() is None for tensor in tensors)
        if spelled.tensors:
            plan.add_adapter(spelled, folder=result.folder + part)
        else:
            plan.add_files(spelled.side_files, result.folder + part)
    if not result.model:
        carry_adapters(plan, [member.renaming.source for member in result.members], result.folder)
    return RemapReport(inputs=entries)


def _describe_member(member: Member, result: Result) -> Remapped:
    renaming = member.renaming
    changed = [(old, new) for old, new in member.pairs if old != new]
    return Remapped(
        path=renaming.source.label,
        folder=result.folder,
        dialect=member.dialect,
        to=result.to,
        tensors_read=sum(len(file.tensors) for file in (renaming.source, *renaming.companions.values())),
        renamed=len({old for old, _ in changed}),
        changes=group_changes(changed),
        left_out=dict.fromkeys(renaming.dropped, "left out on request") | renaming.others | member.skipped,
    )


def _finish_config(spelled: Spelled, renaming: Renaming, job: RemapJob) -> tuple[Spelled, list[ConfigChange]]:
    """Rewrite a PEFT config for `--peft-version`, and compare it with the input's."""
    stated = spelled.side_files.get(ADAPTER_CONFIG) or spelled.metadata.get(HEADER_CONFIG)
    if not stated or "peft_type" not in (config := json.loads(stated)):
        return spelled, []
    if job.peft_version:
        config = for_version(
            PeftConfig(config, renaming.source.label), job.peft_version, job.reading.ignore_fields
        )
    if ADAPTER_CONFIG in spelled.side_files:
        spelled = replace(spelled, side_files=spelled.side_files | {ADAPTER_CONFIG: encode_json(config)})
    old = renaming.stated.values if renaming.stated else {}
    return spelled, compare_configs(old, config) if old else []


def _cast_tensors(spelled: Spelled, dtype: DType | None) -> Spelled:
    def cast(tensors: dict[str, TensorRef]) -> dict[str, TensorRef]:
        # A scalar is an alpha, which 16 bits could round.
        return {
            k: views.cast(t, dtype) if dtype and t.dtype.is_float and t.shape else t
            for k, t in tensors.items()
        }

    companions = {name: cast(tensors) for name, tensors in spelled.companions.items()}
    return replace(spelled, tensors=cast(spelled.tensors), companions=companions)


def _add_shards(plan: Plan, model: Checkpoint, renaming: Renaming, job: RemapJob) -> int:
    """Returns the number of tensors that are cast."""
    if model.header and job.to and job.to.own_suffix:
        _add_renamed_gguf(plan, model.header, renaming, job)
        return 0
    steps, config = (
        copy_weights(model.tensors, job.dtype),
        model.owns_folder and model.read_side_json(MODEL_CONFIG),
    )
    write_model(
        plan,
        model,
        steps,
        config or {},
        dtype=job.dtype,
        max_shard_size=job.max_shard_size,
        folder=renaming.folder,
    )
    return sum(step.slots[0].dtype != model.tensors[step.name].dtype for step in steps)


def _add_renamed_gguf(plan: Plan, header: Header, renaming: Renaming, job: RemapJob) -> None:
    if job.dtype or job.max_shard_size:
        raise UsageError(
            "--dtype and --max-shard-size do not apply to a GGUF model",
            hint="llama-quantize changes its types, and llama-gguf-split splits it.",
        )
    renamed = {ORIGINAL_SHAPE + old: ORIGINAL_SHAPE + new for old, new in renaming.keys.items()}
    entries = {renamed.get(key, key): entry for key, entry in header.entries.items()}
    write_gguf(plan, [copy_step(new, header.stored[old]) for old, new in renaming.keys.items()], entries)
