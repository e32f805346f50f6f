"""The inputs of one `remap-keys` call: a training folder has one subfolder per named adapter."""

from __future__ import annotations

import re

from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.opening import Source, has_weights, locate, open_in
from adapterctl.dialects.dialect import ReadOptions
from adapterctl.dialects.registry import detect
from adapterctl.operations.inputs import open_named
from adapterctl.operations.remap_keys.job import RemapJob
from adapterctl.storage.names import ADAPTER_CONFIG, MODEL_CONFIG

_TRAINING_STATE = re.compile(r"\..*|checkpoint-\d+|global_step.*|(pytorch_model|optimizer)(_fsdp)?(_\d+)?")


def open_members(source: Source, job: RemapJob) -> tuple[dict[str, Checkpoint], ReadOptions]:
    """Each input by its place in the output, which is empty or ends in `/`, and the options left for it."""
    folder, file_name = locate(source, job.revision)
    is_one = file_name or job.options.adapter_name or folder.has("model_index.json")
    names = [] if is_one else folder.folders()
    inner = {
        f"{name}/": checkpoint
        for name in names
        if not _TRAINING_STATE.fullmatch(name)
        and _holds_one_adapter(folder.sub(name).files())
        and detect(checkpoint := open_in(folder.sub(name)))
    }
    root = open_in(folder) if inner and _holds_adapter_file(folder.files()) else None
    if not inner or (root is None and folder.has(MODEL_CONFIG) and has_weights(folder)):
        checkpoint, options = open_named(source, job.options, job.revision)
        return {"": checkpoint}, options
    # peft keeps the adapter `default` in the folder itself.
    return ({"": root} if root else {}) | inner, job.options


def _holds_adapter_file(names: list[str]) -> bool:
    return any(name.startswith(("adapter_model.", "adapters.", "pytorch_lora_weights.")) for name in names)


def _holds_one_adapter(names: list[str]) -> bool:
    lone = sum(name.endswith(".safetensors") for name in names) == 1 and MODEL_CONFIG not in names
    return _holds_adapter_file(names) or lone or ADAPTER_CONFIG in names
