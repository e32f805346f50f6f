"""`extract` from two diffusion models: pipelines, components or single files."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.kinds.extras import Biased
from adapterctl.adapters.update import Update
from adapterctl.architectures.diffusion.components import is_text_encoder
from adapterctl.commands.extract.job import ExtractJob, describe_adapter
from adapterctl.commands.extract.report import ExtractReport
from adapterctl.commands.extract.subtraction import subtract_models
from adapterctl.commands.output import run_plan
from adapterctl.commands.reworking.reduction import as_lora
from adapterctl.commands.reworking.report import ModuleFit, describe_fit, describe_fits
from adapterctl.compute.lowrank import Goal, approximate
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import Dialect, Spelled, WriteOptions
from adapterctl.dialects.diffusion.names import list_families
from adapterctl.dialects.diffusion.own_spelling import fuse_weights
from adapterctl.dialects.registry import DIALECTS
from adapterctl.errors import Code, InputError, UnsupportedError, UsageError
from adapterctl.execution.spill import Spill
from adapterctl.execution.threads import map_with_progress
from adapterctl.models.model import Model
from adapterctl.models.networks import Network
from adapterctl.plan.plan import Plan
from adapterctl.plan.side_files import carry_difference
from adapterctl.surgery.conversion import split_for_peft
from adapterctl.surgery.targets import spread_adapter
from adapterctl.tensors import views
from adapterctl.tensors.floats import read_floats
from adapterctl.tensors.ref import split_rows

_TABLES = ("token_embedding", "position_embedding", "embed_tokens", "relative_attention_bias", "shared")
_LEFT_OUT = "changed, and left out on request"


def extract_from_models(
    job: ExtractJob,
    tuned: Sequence[Network],
    base: Model,
    others: Sequence[str],
    goal: Goal,
) -> ExtractReport:
    """`others` are the changed tensors of a pipeline's components that no adapter can be for."""
    to = DIALECTS[job.options.to or "diffusers"]
    if not (to.for_diffusion or to.loaded_by_peft):
        raise UsageError(
            f"--to {to.name} is for language models", hint="Use diffusers, kohya, comfy or peft."
        )
    inputs = list({id(model.checkpoint): model.checkpoint for model in (*tuned, *base.networks)}.values())
    inputs.append(job.checkpoint)
    job.destination.check_early(inputs)
    adapter, report = subtract_models(job, tuned, base.networks, to, others)
    report.left_out |= adapter.skipped
    adapter = _keep_wanted(adapter, job, to, report)
    factored = [module for module, update in adapter.updates.items() if _is_factored(adapter, module, update)]
    if not factored:
        raise InputError(
            f"{job.checkpoint.label} differs from {base.label} in no layer that LoRA can update",
            code=Code.NO_CHANGE,
            details=[*adapter.updates, *report.left_out],
            hint="Check that the first is the tuned model, and --base the one that it was tuned from.",
        )
    job.reading.reweighting.apply(adapter)
    job.reading.reweighting.require_all_used()
    tables = {module for module in adapter.updates if module not in factored}
    if to.has_native_names:  # A fused weight gets the rank as a whole.
        adapter = fuse_weights(adapter, everywhere=True)
        factored = [name for name, u in adapter.updates.items() if name not in tables and _has_matrix(u)]

    with contextlib.closing(Spill(job.destination)) as spill:
        sizes = [4 * math.prod(adapter.updates[module].shape) for module in factored]
        results = map_with_progress(
            "factorising",
            lambda name: _factorise(name, adapter.updates[name], goal, spill),
            factored,
            sizes,
            job.destination.jobs,
        )
        adapter.updates |= {fitted.module: update for update, fitted in results}
        plan = Plan(inputs, single_file=job.destination.is_file)
        for folder, spelled in _spell(adapter, to, base, job).items():
            plan.add_adapter(spelled, dtype=job.dtype, folder=folder)
        _carry_files(plan, job.checkpoint, is_pipeline=tuned[0].checkpoint is not job.checkpoint)
        written = run_plan(plan, job.destination)
    report.adapters.append(describe_adapter(adapter))
    return report.including(describe_fits([fitted for _, fitted in results]), written)


def _carry_files(plan: Plan, tuned: Checkpoint, is_pipeline: bool) -> None:
    if is_pipeline and tuned.folder:
        names = [*tuned.folder.files(), *(f"{name}/" for name in tuned.folder.folders())]
        plan.left_out_files |= dict.fromkeys(names, "part of the model, not of the adapter")
    else:
        carry_difference(plan, tuned)


def _keep_wanted(adapter: Adapter, job: ExtractJob, to: Dialect, report: ExtractReport) -> Adapter:
    selection, kept, dense = job.selection, {}, []
    for module, update in adapter.updates.items():
        keys = [
            key for key in update.sources if selection.keeps(key, module) and selection.keeps_layer(module)
        ]
        if job.options.factors_only:
            keys = [key for key in keys if not key.endswith("bias") and _is_factored(adapter, module, update)]
        report.left_out |= {key: _LEFT_OUT for key in update.sources if key not in keys}
        if not any(key.endswith("bias") for key in keys):
            if keys and update.core:
                kept[module] = replace(update.core, sources=tuple(keys))
        elif isinstance(update, Biased):
            kept[module] = update if len(keys) == len(update.sources) else replace(update, on_weight=None)
        if module in kept and (kept[module].needs_bias or not _is_factored(adapter, module, kept[module])):
            dense.append(module)
    selection.require_all_used()
    adapter = replace(adapter, updates=kept)
    if lost := [module for module in dense if not _holds_dense(to, adapter, module)]:
        raise UnsupportedError(
            f"the tuning also changed norms, biases or tables, which {to.name} has no way to store",
            code=Code.LOSSY_CONVERSION,
            details=lost,
            hint="Use --to comfy to keep them, or --factors-only to leave them out.",
        )
    return adapter


def _holds_dense(to: Dialect, adapter: Adapter, module: str) -> bool:
    """kohya's files have no bias beside factors, and no name for a tensor that is no layer's."""
    update = adapter.updates[module]
    is_layers = all(key.endswith(("weight", "bias")) for key in update.sources)
    return to.holds_any_difference or (
        to.has_native_names and is_layers and not _is_factored(adapter, module, update)
    )


def _has_matrix(update: Update) -> bool:
    """A convolution with one input is depthwise, which peft does not merge."""
    shape = update.core.shape if update.core else ()
    return len(shape) == 2 or (len(shape) > 2 and shape[1] > 1)


def _is_factored(adapter: Adapter, module: str, update: Update) -> bool:
    is_weight = any(key.endswith("weight") for key in update.sources)
    is_table = is_text_encoder(module) and module.endswith(_TABLES)
    is_table |= any(family.lacks_layer_for(module) for family in list_families(adapter))
    return is_weight and not is_table and _has_matrix(update)


def _factorise(module: str, update: Update, goal: Goal, spill: Spill) -> tuple[Update, ModuleFit]:
    dense = update.core.as_dense() if update.core else None
    assert dense is not None
    matrix = views.as_matrix(dense)
    try:
        factors = approximate(
            lambda: (read_floats(matrix, *rows) for rows in split_rows(matrix.rows, matrix.columns)),
            (matrix.rows, matrix.columns),
            goal,
        )
    except FloatingPointError:
        raise InputError(
            f"{update.sources[0]} holds NaN or infinite values in one of the models",
            code=Code.NOT_FINITE,
            hint="Training diverged before this save. Use an earlier checkpoint.",
        ) from None
    lora = as_lora(factors, dense.shape, spill)
    result = replace(update, on_weight=lora) if isinstance(update, Biased) else lora
    return result, describe_fit(module, lora.rank, factors.total, factors.lost)


def _spell(adapter: Adapter, to: Dialect, base: Model, job: ExtractJob) -> dict[str, Spelled]:
    """By folder."""
    label, models, options = base.label, base.networks, WriteOptions(job.destination.is_file)
    if to.loaded_by_peft:
        parts = split_for_peft(adapter, spread_adapter(adapter, base), options, label)
        return {part.folder: to.write(part.adapter, part.options) for part in parts}
    model = next((model for model in models if model.is_denoiser), models[0])
    return {"": to.write(adapter, replace(options, base=model.part, base_modules=model.modules))}
