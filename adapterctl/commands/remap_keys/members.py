"""The inputs of one `remap-keys` call: a training folder has one subfolder per named adapter."""

from __future__ import annotations

import re
from collections.abc import Sequence

from adapterctl.architectures.diffusion.components import is_component
from adapterctl.commands.inputs import locate_step, open_named
from adapterctl.commands.remap_keys.job import RemapJob
from adapterctl.commands.remap_keys.renaming import Renaming
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.sources import has_weights, open_in
from adapterctl.dialects.dialect import ReadOptions
from adapterctl.dialects.registry import detect
from adapterctl.errors import Code, InputError
from adapterctl.storage.names import ADAPTER_CONFIG, MODEL_CONFIG

_TRAINING_STATE = re.compile(r"\..*|checkpoint-\d+|global_step.*|(pytorch_model|optimizer)(_fsdp)?(_\d+)?")


def open_members(job: RemapJob) -> tuple[dict[str, Checkpoint], ReadOptions]:
    """Each input by its place in the output, which is empty or ends in `/`, and the options left for it."""
    source, revision = job.options.source, job.options.revision
    folder, file_name, _ = locate_step(source, job.reading, revision)
    is_one = file_name or job.reading.adapter_name or folder.has("model_index.json")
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
        checkpoint, options = open_named(source, job.reading, revision)
        return {"": checkpoint}, options
    # peft keeps the adapter `default` in the folder itself.
    return ({"": root} if root else {}) | inner, job.reading


def group_members(renamings: list[Renaming], job: RemapJob) -> list[list[Renaming]]:
    """The inputs of each output."""
    for renaming in renamings:
        if renaming.dropped and not renaming.make_checkpoint().tensors:
            raise InputError(
                f"every tensor of {renaming.source.label} is left out",
                code=Code.NO_TENSORS,
                hint="Select more with --include, or leave out less with --exclude.",
            )
    return [renamings] if joins_components(renamings, job) else [[renaming] for renaming in renamings]


def joins_components(renamings: Sequence[Renaming], job: RemapJob) -> bool:
    """The adapters of a pipeline's components become one, in a dialect that can hold them all."""
    are_components = all(is_component(renaming.folder.rstrip("/")) for renaming in renamings)
    return are_components and job.to is not None and job.to.for_diffusion


def _holds_adapter_file(names: list[str]) -> bool:
    return any(name.startswith(("adapter_model.", "adapters.", "pytorch_lora_weights.")) for name in names)


def _holds_one_adapter(names: list[str]) -> bool:
    lone = sum(name.endswith(".safetensors") for name in names) == 1 and MODEL_CONFIG not in names
    return _holds_adapter_file(names) or lone or ADAPTER_CONFIG in names
