"""`split-vit` on a plain model: the tower's file and a directory of the rest, and back."""

from __future__ import annotations

from collections import Counter

from adapterctl.adapters.names import PEFT_PREFIX, unwrapped
from adapterctl.commands.split_vit.job import SplitJob, describe_parts
from adapterctl.commands.split_vit.report import SplitReport
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.peft.companions import VIT_NAME
from adapterctl.errors import Code, InputError
from adapterctl.errors.findings import note
from adapterctl.models.model import Model
from adapterctl.plan.layouts import copy_weights, write_model
from adapterctl.plan.plan import Plan, TensorFile, copy_step
from adapterctl.storage.text import encode_json
from adapterctl.tensors.ref import TensorRef
from adapterctl.text import counted

STORED_NAMES = "vit_names.json"
"""The tower's file has the names in memory. This one has the model's own, where they differ."""


def split_model(checkpoint: Checkpoint, job: SplitJob) -> tuple[Plan, SplitReport]:
    tensors = dict(_select_tensors(checkpoint, job, {}))
    towers = job.find_towers(tensors)
    rename = Model.of(checkpoint).stored.architecture.rename
    keys = {name: PEFT_PREFIX + rename(name) for name in tensors if towers.holds(name)}
    _require_distinct(checkpoint, list(keys.values()))
    report = describe_parts(towers, tensors).including(_describe_model([checkpoint], job))
    if not report.language.tensors:
        raise InputError(
            f"{checkpoint.label} holds nothing but a tower",
            code=Code.NO_LANGUAGE_MODEL,
            hint="Name the folder of the whole model, or of the adapter.",
        )
    plan = _plan_model(checkpoint, {name: t for name, t in tensors.items() if name not in keys}, job)
    steps = [copy_step(key, tensors[name], job.dtype) for name, key in keys.items()]
    plan.files[VIT_NAME] = TensorFile(steps, {"format": "pt"})
    if renamed := {key: name for name, key in keys.items() if key != PEFT_PREFIX + name}:
        plan.files[STORED_NAMES] = encode_json(renamed)
    note(
        Code.COMPANION_IGNORED,
        f"config.json still describes the whole model, so a loader that skips {VIT_NAME} gets a random "
        "tower; --join restores it",
    )
    return plan, report


def join_model(checkpoint: Checkpoint, vit: Checkpoint, job: SplitJob) -> tuple[Plan, SplitReport]:
    stored = checkpoint.read_side_json(STORED_NAMES) or {}
    if not all(isinstance(name, str) for name in stored.values()):
        raise InputError(
            f"{checkpoint.label}: {STORED_NAMES} is not a map of tensor names",
            code=Code.BAD_JSON,
            hint="Split the model again, or remove the file.",
        )
    tower = _select_tensors(vit, job, stored)
    pairs = [*_select_tensors(checkpoint, job, {}), *tower]
    _require_distinct(checkpoint, [name for name, _ in pairs])
    tensors = dict(pairs)
    towers = job.find_towers(tensors, split_off=dict(tower))
    report = describe_parts(towers, tensors).including(_describe_model([vit, checkpoint], job))
    return _plan_model(checkpoint, tensors, job), report


def _describe_model(inputs: list[Checkpoint], job: SplitJob) -> SplitReport:
    keys = [key for checkpoint in inputs for key in checkpoint.tensors if not job.selection.keeps(key)]
    return SplitReport(content="model", left_out=dict.fromkeys(keys, "left out on request"))


def _select_tensors(
    checkpoint: Checkpoint, job: SplitJob, names: dict[str, str]
) -> list[tuple[str, TensorRef]]:
    """The tensors that the user keeps, each under its name in `names` or else its own without wrappers."""
    kept = {key: tensor for key, tensor in checkpoint.tensors.items() if job.selection.keeps(key)}
    if empty := [key for key, tensor in kept.items() if tensor.shape == (0,)]:
        raise InputError(
            f"{checkpoint.label}: {len(empty):,} of {len(kept):,} tensors are empty",
            code=Code.EMPTY_TENSOR,
            details=empty,
            hint="It was saved under ZeRO-3 without gathering. Name the step's global_step folder instead.",
        )
    pairs = [(names.get(key) or unwrapped(key), tensor) for key, tensor in kept.items()]
    _require_distinct(checkpoint, [name for name, _ in pairs])
    return pairs


def _require_distinct(checkpoint: Checkpoint, names: list[str]) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            f"{checkpoint.label} holds {counted(len(twice), 'tensor')} twice",
            code=Code.COLLISION,
            details=twice,
            hint="Leave one of each pair out with --exclude.",
        )


def _plan_model(checkpoint: Checkpoint, tensors: dict[str, TensorRef], job: SplitJob) -> Plan:
    plan = Plan([checkpoint])
    steps, config = copy_weights(tensors, job.dtype), Model.of(checkpoint).stored.config
    write_model(plan, checkpoint, steps, config, dtype=job.dtype, max_shard_size=job.max_shard_size)
    for name in (VIT_NAME, STORED_NAMES):
        plan.leave_out(name, "")
        plan.left_out_files.pop(name, None)  # A join has read them, and a split writes its own.
    return plan
