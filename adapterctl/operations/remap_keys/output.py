"""The files that `remap-keys` writes for one adapter."""

from __future__ import annotations

import json
from typing import Any

from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import Spelled
from adapterctl.dialects.peft.config import PeftConfig
from adapterctl.dialects.peft.versions import for_version
from adapterctl.dialects.peft.writing import HEADER_CONFIG
from adapterctl.operations.remap_keys.job import RemapJob, Remapped
from adapterctl.storage.names import ADAPTER_CONFIG
from adapterctl.storage.text import encode_json
from adapterctl.tensors import views


def add_spelled(
    spelled: Spelled,
    source: Checkpoint,
    old_config: dict[str, Any],
    job: RemapJob,
    entry: Remapped,
    part: str = "",
) -> None:
    """`part` is a further subfolder, for one component of a pipeline."""
    folder = entry.folder + part
    stated = spelled.side_files.get(ADAPTER_CONFIG) or spelled.metadata.get(HEADER_CONFIG)
    if stated and "peft_type" in (config := json.loads(stated)):
        if job.peft_version:
            config = for_version(
                PeftConfig(config, source.label), job.peft_version, job.options.ignore_fields
            )
        if ADAPTER_CONFIG in spelled.side_files:
            spelled.side_files[ADAPTER_CONFIG] = encode_json(config)
        if old_config:
            entry.note_config(old_config, config)
    for tensors in (spelled.tensors, *spelled.companions.values()):
        for key, tensor in tensors.items():
            # A scalar is an alpha, which 16 bits could round.
            if job.dtype and tensor.dtype.is_float and tensor.shape:
                tensors[key] = tensor = views.cast(tensor, job.dtype)
            entry.tensors_written += 1
            entry.recomputed += tensor.spans() is None
    job.report.notes += spelled.notes
    if not spelled.tensors:  # The weights are in the plan already, as shards.
        job.plan.add_files(spelled.side_files, folder)
        return
    job.plan.add_adapter(spelled, folder=folder)
