"""`--method mean` on whole models."""

from __future__ import annotations

import copy
from collections.abc import Sequence

from adapterctl.commands.combine.mean import (
    average_unless_equal,
    require_same_forms,
    require_same_tokens,
)
from adapterctl.commands.combine.options import CombineOptions
from adapterctl.commands.combine.report import CombinedAdapter, CombineReport
from adapterctl.commands.inputs import make_selection
from adapterctl.commands.output import make_destination, refuse_gguf, run_plan
from adapterctl.containers.checkpoint import Checkpoint, find_main_dtype
from adapterctl.dialects.registry import detect
from adapterctl.errors import Code, InputError, UnsupportedError, UsageError
from adapterctl.errors.findings import warn
from adapterctl.plan.layouts import choose_dtype, write_model
from adapterctl.plan.licences import state_licences
from adapterctl.plan.plan import Plan, copy_step
from adapterctl.plan.receipt import drop_receipt
from adapterctl.plan.side_files import leave_out_model
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.tensors.dtypes import F32, parse_output_dtype

_NOT_BEHAVIOUR = ("_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache")


def average_models(
    models: Sequence[Checkpoint], shares: Sequence[float], options: CombineOptions
) -> CombineReport:
    """The first model gives the shards, the config and the other files."""
    destination, dtype = make_destination(options), parse_output_dtype(options.dtype)
    refuse_gguf(destination, "Name a folder with -o, then convert that.")
    configs = [model.read_side_json(MODEL_CONFIG) or {} for model in models]
    _require_plain_models(models, options)
    destination.check_early(models)
    first, usual = models[0], find_main_dtype(models[0].tensors.values()) or F32
    steps = []
    for name, tensor in first.tensors.items():
        own = choose_dtype(tensor, usual, dtype)
        mean = average_unless_equal(name, [model.tensors[name] for model in models], shares, own)
        steps.append(copy_step(name, mean, own))
    plan = Plan(list(models), single_file=destination.is_file)
    write_model(plan, first, steps, copy.deepcopy(configs[0]) if first.owns_folder else {}, dtype=dtype)
    drop_receipt(plan, "describes one of the inputs, not their mean")
    for model in models[1:]:
        leave_out_model(plan, model, "the output has the first model's files")
    state_licences(plan, models)
    fields = {key for other in configs for key in configs[0] | other if configs[0].get(key) != other.get(key)}
    report = CombineReport(
        method="mean",
        content="model",
        adapters=[CombinedAdapter(m.label, share, "", 0) for m, share in zip(models, shares, strict=True)],
        saved_whole=list(first.tensors),
    )
    if differing := sorted(fields.difference(_NOT_BEHAVIOUR)):
        warn(Code.INPUTS_DIFFER, f"the models' configs differ in {', '.join(differing)}; the first is kept")
    return report.including(run_plan(plan, destination))


def _require_plain_models(models: Sequence[Checkpoint], options: CombineOptions) -> None:
    if options.limits_rank or options.to or make_selection(options):
        raise UsageError(
            f"{models[0].label} is a whole model, and the flags that choose a rank, a dialect or some of the "
            "tensors are for adapters",
            hint="Leave them out.",
        )
    for model in models:
        if detect(model):
            raise InputError(
                f"{models[0].label} is a whole model, and {model.label} is an adapter",
                code=Code.NOT_AN_ADAPTER,
                hint="Merge the adapter into its base first, with `adapterctl merge`.",
            )
        config = model.read_side_json(MODEL_CONFIG) or {}
        if config.get("quantization_config") or config.get("quantization"):
            raise UnsupportedError(
                f"{model.label} is quantized, so its stored values have no mean",
                code=Code.QUANTIZED_BASE,
                hint="Average the models before they are quantized.",
            )
    require_same_forms(
        [model.label for model in models],
        [{name: str(list(tensor.shape)) for name, tensor in model.tensors.items()} for model in models],
        "Average only models of one architecture and vocabulary. If only the names differ, "
        "`adapterctl remap-keys MODEL --base OTHER` gives one the other's.",
    )
    require_same_tokens(models)
