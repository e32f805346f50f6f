"""The mean of whole models, and of those parts of adapters that replace the base's values."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.update import Update
from adapterctl.architectures.part import Part
from adapterctl.compute.mixing import average_tensors
from adapterctl.containers.checkpoint import Checkpoint, find_main_dtype
from adapterctl.containers.sources import Source
from adapterctl.dialects.registry import detect
from adapterctl.errors import Code, InputError, UnsupportedError, UsageError
from adapterctl.errors.findings import doubt, note
from adapterctl.plan.layouts import choose_dtype, write_model
from adapterctl.plan.model_card import state_licences
from adapterctl.plan.plan import Plan, copy_step
from adapterctl.plan.receipt import drop_receipt
from adapterctl.plan.side_files import leave_out_model
from adapterctl.plan.tokenizer import Tokenizer
from adapterctl.tensors.dtypes import F32, DType
from adapterctl.tensors.ref import TensorRef, has_same_bytes
from adapterctl.text import counted

_NOT_BEHAVIOUR = ("_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache")


def divide_weights(sources: Sequence[tuple[Source, float]]) -> list[tuple[Source, float]]:
    weights = [weight for _, weight in sources]
    total = math.fsum(weights)
    if abs(total) <= 1e-9 * max(map(abs, weights)):
        raise UsageError(
            "the weights add up to 0, so they give no mean", hint="To subtract adapters, use --method sum."
        )
    return [(source, weight / total) for source, weight in sources]


def average_set_values(
    adapters: Sequence[Adapter], shares: Sequence[float], dtype: DType | None
) -> list[Adapter]:
    """The adapters again, each with the mean of all that they set: saved tensors, rows and magnitudes."""
    _require_same_tokens([adapter.checkpoint for adapter in adapters])
    labels = [adapter.label for adapter in adapters]
    setting = [
        {name: (update, values) for name, update in adapter.updates.items() if (values := update.set_values)}
        for adapter in adapters
    ]
    forms = [
        {name: _describe_update(*pair) for name, pair in own.items()}
        | {name: f"a saved {s.role} tensor of {list(s.tensor.shape)}" for name, s in adapter.saved.items()}
        for adapter, own in zip(adapters, setting, strict=True)
    ]
    _require_same_forms(
        labels,
        forms,
        "What only some adapters replace has no mean without the base. Merge each into the base with "
        "`adapterctl merge`, then average those models.",
    )
    means = {
        name: _average_unless_equal(name, [own[name][1] for own in setting], shares, F32)
        for name in setting[0]
    }
    saved = {
        name: replace(
            first, tensor=_average_unless_equal(name, [a.saved[name].tensor for a in adapters], shares, dtype)
        )
        for name, first in adapters[0].saved.items()
    }
    averaged = [
        replace(
            a, saved=saved, updates=a.updates | {n: a.updates[n].with_set_values(v) for n, v in means.items()}
        )
        for a in adapters
    ]
    if count := sum(saved[name].tensor is not first.tensor for name, first in adapters[0].saved.items()):
        note(Code.AVERAGED_WHOLE, f"the mean covers {counted(count, 'tensor')} that the adapters save whole")
    if len(adapters) > 1 and any(update.is_resizable for update, _ in setting[0].values()):
        doubt(
            Code.INEXACT_MEAN,
            "DoRA's directions and magnitudes are averaged apart, which is not exactly the mean of the "
            "adapters' effects",
            "For that, merge each into the base, then average those models.",
        )
    return averaged


def _average_unless_equal(
    name: str, tensors: Sequence[TensorRef], shares: Sequence[float], dtype: DType | None
) -> TensorRef:
    """Average tensors, but leave exactly as it is what training left alone."""
    if all(has_same_bytes(tensors[0], other) for other in tensors[1:]):
        return tensors[0]
    if not all(tensor.dtype.is_float for tensor in tensors):
        raise InputError(
            f"the inputs differ in {name}, whose {tensors[0].dtype.name} values have no mean",
            code=Code.CONFLICTING_TENSORS,
            hint="Average the inputs before they are quantized.",
        )
    return average_tensors(name, tensors, shares, dtype)


def _require_same_forms(labels: Sequence[str], forms: Sequence[Mapping[str, str]], hint: str) -> None:
    """Refuse inputs whose `forms`, which describe their parts by name, differ."""
    absent = "absent"
    problems = [
        f"{name} is {forms[0].get(name, absent)} in {labels[0]}, and {own.get(name, absent)} in {label}"
        for label, own in zip(labels, forms, strict=True)
        for name in {**forms[0], **own}
        if forms[0].get(name) != own.get(name)
    ]
    if problems:
        raise InputError(
            "the inputs do not hold the same tensors",
            code=Code.CONFLICTING_TENSORS,
            details=problems,
            hint=hint,
        )


def _require_same_tokens(inputs: Sequence[Checkpoint]) -> None:
    seen: dict[int, tuple[str, str]] = {}
    for checkpoint in inputs:
        for text, number in Tokenizer.of_adapter(checkpoint).added_tokens.items():
            first, label = seen.setdefault(number, (text, checkpoint.label))
            if first != text:
                raise InputError(
                    f"token {number} is {first} in {label}, and {text} in {checkpoint.label}",
                    code=Code.WRONG_TOKENIZER,
                    hint="Average only inputs that were trained with one tokenizer.",
                )


def _describe_update(update: Update, values: TensorRef) -> str:
    tokens = f" for the tokens {list(update.token_indices)}" if update.token_indices else ""
    return f"{update.label} of {list(values.shape)}{tokens}"


def plan_mean(
    models: Sequence[Part], shares: Sequence[float], dtype: DType | None, single_file: bool
) -> Plan:
    """Plan the mean of whole models. The first gives the shards, the config and the other files."""
    _require_plain_models(models)
    inputs, config = [model.checkpoint for model in models], models[0].config
    first, usual = inputs[0], find_main_dtype(inputs[0].tensors.values()) or F32
    steps = []
    for name, tensor in first.tensors.items():
        own = choose_dtype(tensor, usual, dtype)
        mean = _average_unless_equal(name, [one.tensors[name] for one in inputs], shares, own)
        steps.append(copy_step(name, mean, own))
    plan = Plan(inputs, single_file=single_file)
    write_model(plan, first, steps, copy.deepcopy(config) if first.owns_folder else {}, dtype=dtype)
    drop_receipt(plan, "describes one of the inputs, not their mean")
    for other in inputs[1:]:
        leave_out_model(plan, other, "the output has the first model's files")
    state_licences(plan, inputs)
    fields = {key for m in models for key in config | m.config if config.get(key) != m.config.get(key)}
    if differing := sorted(fields.difference(_NOT_BEHAVIOUR)):
        doubt(
            Code.INPUTS_DIFFER,
            f"the models' configs differ in {', '.join(differing)}, and the mean can have only the first",
            "Average models that have the same config.",
        )
    return plan


def _require_plain_models(models: Sequence[Part]) -> None:
    for model in models:
        if detect(model.checkpoint):
            raise InputError(
                f"{models[0].label} is a whole model, and {model.label} is an adapter",
                code=Code.NOT_AN_ADAPTER,
                hint="Merge the adapter into its base first, with `adapterctl merge`.",
            )
        if model.config.get("quantization_config") or model.config.get("quantization"):
            raise UnsupportedError(
                f"{model.label} is quantized, so its stored values have no mean",
                code=Code.QUANTIZED_BASE,
                hint="Average the models before they are quantized.",
            )
    _require_same_forms(
        [model.label for model in models],
        [{name: str(list(tensor.shape)) for name, tensor in m.checkpoint.tensors.items()} for m in models],
        "Average only models of one architecture and vocabulary. If only the names differ, "
        "`adapterctl remap-keys MODEL --base OTHER` gives one the other's.",
    )
    _require_same_tokens([model.checkpoint for model in models])
