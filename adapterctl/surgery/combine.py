"""The sum or the mean of adapters, the mean of whole models, and the refusal of inputs that have neither."""

import copy
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import get_component, layer_of
from adapterctl.adapters.update import ParameterLora, Update
from adapterctl.architectures.language.moves import possible_moves, stem_of
from adapterctl.architectures.part import Part
from adapterctl.compute.mixing import average_tensors
from adapterctl.containers.checkpoint import Checkpoint, Source, find_main_dtype
from adapterctl.dialects.diffusion.names import standardise_names
from adapterctl.dialects.peft.config import PeftConfig
from adapterctl.dialects.registry import detect
from adapterctl.errors import Code, InputError, UnsupportedError, UsageError
from adapterctl.errors.findings import doubt, note
from adapterctl.execution.destination import Destination
from adapterctl.plan.layouts import choose_dtype, write_model
from adapterctl.plan.plan import Plan, copy_step
from adapterctl.plan.provenance import drop_receipt, state_licences
from adapterctl.plan.side_files import leave_out_model
from adapterctl.plan.tokenizer import Tokenizer
from adapterctl.surgery.factorise import Term, list_cores
from adapterctl.tensors import F32, DType, TensorRef, has_same_bytes
from adapterctl.text import counted, last_name

_MERGE = "`adapterctl merge` applies them to a base one after the other."
_SHARED = (
    "base_model_name_or_path",
    "revision",
    "task_type",
    "auto_mapping",
    "modules_to_save",
    "fan_in_fan_out",
    "ensure_weight_tying",
)


def gather_terms(
    adapters: Sequence[Adapter], may_reduce: bool, is_mean: bool
) -> tuple[Adapter, dict[str, list[Term]]]:
    """Make a result with all that passes through, and list the terms of each module that is left.

    For a mean, the adapters already agree in all that they set and do not add.
    """
    diffusion = [adapter for adapter in adapters if adapter.dialect.for_diffusion]
    if diffusion:
        adapters = [a if a.dialect.for_diffusion else standardise_names(a) for a in adapters]
    _require_same_naming(adapters, bool(diffusion))
    first = (diffusion or adapters)[0]
    result = Adapter(first.checkpoint, first.dialect, config=_join_configs(adapters))
    result.family, result.families, result.component = first.family, first.families, first.component
    terms: dict[str, list[Term]] = defaultdict(list)
    for adapter in adapters:
        for name, update in adapter.updates.items() if adapter.weight else ():
            terms[name].append((update, adapter.weight))
        _add_saved(result, adapter)
    result.updates = {name: terms.pop(name)[0][0] for name in list(terms) if _passes(terms[name], is_mean)}
    _require_additive(terms, is_mean)
    parts = {name: [update for update, _ in list_cores(entries)] for name, entries in terms.items()}
    _require_alike(parts)
    if not may_reduce:
        _require_low_rank(parts)
    _require_apart(result, terms)
    _keep_targets(result, adapters, terms)
    _doubt_inputs(adapters, is_mean)
    if not terms and not (is_mean and result.updates):
        raise InputError(
            "there is nothing to combine: no adapter with factors has a weight other than 0",
            code=Code.NO_CHANGE,
            hint="Check the weights.",
        )
    return result, dict(terms)


def _passes(terms: Sequence[Term], is_mean: bool) -> bool:
    """Whether a module's first update is its result as it is."""
    update, weight = terms[0]
    is_alone = len(terms) == 1 and update.token_indices and weight == 1
    return bool(is_alone or (is_mean and update.set_values and not update.is_resizable))


def _keep_targets(result: Adapter, adapters: Sequence[Adapter], terms: dict[str, list[Term]]) -> None:
    """Keep a config that was written for all of these modules, as its targets still select exactly them."""
    for adapter in adapters:
        keeps_method = adapter.method == "LORA" or not terms
        if keeps_method and adapter.configured_modules == terms.keys() | result.updates.keys():
            result.method = adapter.method
            result.config = adapter.config | {k: v for k, v in result.config.items() if k in _SHARED}
            result.configured_modules = adapter.configured_modules
            break


def _doubt_inputs(adapters: Sequence[Adapter], is_mean: bool) -> None:
    shares: dict[str, list[float]] = defaultdict(list)
    for adapter in adapters:
        for name in adapter.list_trained():
            shares[name].append(adapter.weight)
    # The adapters save equal values, so these two cases give that value whatever the base holds.
    unweighted = [name for name, own in shares.items() if set(own) != {1} and not math.isclose(sum(own), 1)]
    if unweighted and not is_mean:
        doubt(
            Code.NOT_WEIGHTED,
            f"without the base, the weights cannot reach {counted(len(unweighted), 'tensor')} saved whole",
            "`adapterctl merge` blends them with the base's, and --exclude leaves them out.",
            unweighted,
        )
    bases = {last_name(one.base_model): one.base_model for one in adapters if one.base_model}
    tasks = {task: task for adapter in adapters if (task := str(adapter.config.get("task_type") or ""))}
    for field, values in (("base_model_name_or_path", bases), ("task_type", tasks)):
        if len(values) > 1:
            doubt(
                Code.INPUTS_DIFFER,
                f"the adapters differ in {field} ({', '.join(values.values())})",
                "Combine adapters that were trained on one base and for one task.",
            )


def _join_configs(adapters: Sequence[Adapter]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for field in (*_SHARED, "peft_version", "lora_dropout"):
        if stated := [adapter.config[field] for adapter in adapters if adapter.config.get(field)]:
            config[field] = stated[0]
    listed = [entry for a in adapters for entry in PeftConfig(a.config, a.label).names("modules_to_save")]
    config["modules_to_save"] = list(dict.fromkeys(listed))
    # With this set, peft would copy to the head what only one adapter did to the embedding.
    if "ensure_weight_tying" in config:
        config["ensure_weight_tying"] = all(a.config.get("ensure_weight_tying") for a in adapters)
    for adapter in adapters:
        if experts := list(adapter.parameters().values()):
            config["peft_version"] = adapter.config.get("peft_version") if experts[0].peft_version else None
    return config


def _add_saved(result: Adapter, adapter: Adapter) -> None:
    if conflicts := [
        saved.source
        for name, saved in adapter.saved.items()
        if name in result.saved and not has_same_bytes(saved.tensor, result.saved[name].tensor)
    ]:
        raise InputError(
            f"{adapter.label} and an earlier adapter save different values for "
            f"{counted(len(conflicts), 'tensor')}",
            code=Code.CONFLICTING_TENSORS,
            details=conflicts,
            hint="Whole tensors cannot be summed without the base. --method mean averages them.",
        )
    result.saved |= adapter.saved


def _require_additive(terms: dict[str, list[Term]], is_mean: bool) -> None:
    updates = [(name, update) for name, entries in terms.items() for update, _ in entries]
    if odd := [
        f"{name} ({u.label})" for name, u in updates if not (u.is_additive or (is_mean and u.set_values))
    ]:
        raise UnsupportedError(
            "these updates depend on the base's values, so they have no sum without it",
            code=Code.NOT_ADDITIVE,
            details=dict.fromkeys(odd),
            hint=_MERGE if is_mean else f"{_MERGE} --method mean averages them.",
        )


def _require_low_rank(parts: dict[str, list[Update]]) -> None:
    kinds = {name: {update.kind for update in updates} for name, updates in parts.items()}
    if dense := [
        f"{name} ({' and '.join(sorted(found))})"
        for name, found in kinds.items()
        if len(found) > 1 or not all(update.sums_exactly for update in parts[name])
    ]:
        raise UnsupportedError(
            "these updates are not of low rank, so their sum has no small exact form",
            code=Code.NOT_LOW_RANK,
            details=dense,
            hint="Choose the result's size with --rank or --keep.",
        )


def _require_alike(parts: dict[str, list[Update]]) -> None:
    forms = {name: list(dict.fromkeys(map(_describe_shape, updates))) for name, updates in parts.items()}
    problems = [
        f"{name} is {' in one, and '.join(found)} in another" for name, found in forms.items() if found[1:]
    ]
    orientations = {
        _find_orientation(fused) for updates in parts.values() for u in updates if (fused := u.as_parameter())
    }
    if len(orientations) > 1:
        problems.append("their expert factors come from peft releases that orient them differently")
    if problems:
        raise InputError(
            "the adapters do not update the same model",
            code=Code.SHAPE_MISMATCH,
            details=problems,
            hint="Combine only adapters that were trained on one base.",
        )


def _describe_shape(update: Update) -> str:
    if fused := update.as_parameter():
        return f"{fused.experts} experts of {[fused.b.rows, fused.a.columns]}"
    shape = list(update.shape)
    return (
        f"an embedding of {shape}"
        if update.transposed
        else str(shape if set(shape[2:]) != {1} else shape[:2])
    )


def _find_orientation(update: ParameterLora) -> int | None:
    version = update.peft_version
    return None if version is None else (version >= (0, 19, 0)) + (version >= (0, 19, 1))


def _require_apart(result: Adapter, terms: dict[str, list[Term]]) -> None:
    copies = {
        name.rpartition(".")[0] for name, s in result.saved.items() if s.role == "module" and not s.companion
    }
    if both := [name for name in terms if name in copies]:
        raise UnsupportedError(
            "one adapter saves a module whole that another updates, and peft cannot load both",
            code=Code.CONFLICTING_TENSORS,
            details=both,
            hint=_MERGE,
        )


def _require_same_naming(adapters: Sequence[Adapter], diffusion: bool) -> None:
    """Refuse two names for one layer, as a loader would apply the factors of only one."""
    distinct = {frozenset(adapter.updates): adapter for adapter in adapters}
    for first, second in itertools.combinations(distinct.values(), 2):
        if clash := (_find_denoiser_clash if diffusion else _find_stack_clash)(first, second):
            raise InputError(
                f"{first.label} and {second.label} name their layers differently",
                code=Code.DIFFERENT_NAMING,
                details=[f"{clash[0]} in {first.label}", f"{clash[1]} in {second.label}"],
                hint="If they share a base, first rename each with `adapterctl remap-keys --base MODEL`.",
            )


def _find_stack_clash(first: Adapter, second: Adapter) -> tuple[str, str] | None:
    ours, theirs = (
        {stem_of(name): name for name in adapter.updates if layer_of(name) is not None}
        for adapter in (first, second)
    )
    for stem in ours.keys() - theirs.keys():
        for other in theirs.keys() - ours.keys():
            if possible_moves(ours[stem], [other]):
                return ours[stem], theirs[other]
    return None


def _find_denoiser_clash(first: Adapter, second: Adapter) -> tuple[str, str] | None:
    ours, theirs = (
        {
            get_component(name): name
            for name in adapter.updates
            if not name.startswith(("text_encoder", "lora_te"))
        }
        for adapter in (first, second)
    )
    return (
        (min(ours.values()), min(theirs.values()))
        if ours and theirs and ours.keys().isdisjoint(theirs)
        else None
    )


_NOT_BEHAVIOUR = ("_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache")


def divide_weights(sources: Sequence[tuple[Source, float]]) -> list[tuple[Source, float]]:
    weights = [weight for _, weight in sources]
    total = math.fsum(weights)
    if abs(total) <= 1e-9 * max(map(abs, weights)):
        raise UsageError(
            "the weights add up to 0, so they give no mean", hint="To subtract adapters, use --method sum."
        )
    return [(source, weight / total) for source, weight in sources]


def average_set_values(adapters: Sequence[Adapter], dtype: DType | None) -> list[Adapter]:
    """The adapters again, each with the mean of all that they set: saved tensors, rows and magnitudes."""
    _require_same_tokens([adapter.checkpoint for adapter in adapters])
    shares = [adapter.weight for adapter in adapters]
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
        adapters,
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


def _require_same_forms(
    inputs: Sequence[Adapter | Part], forms: Sequence[Mapping[str, str]], hint: str
) -> None:
    """Refuse inputs whose `forms`, which describe their parts by name, differ."""
    absent, labels = "absent", [one.label for one in inputs]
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


def plan_mean(models: Sequence[Part], shares: Sequence[float], destination: Destination) -> Plan:
    """Plan the mean of whole models. The first gives the shards, the config and the other files."""
    _require_plain_models(models)
    inputs, config = [model.checkpoint for model in models], models[0].config
    first, usual = inputs[0], find_main_dtype(inputs[0].tensors.values()) or F32
    steps = []
    for name, tensor in first.tensors.items():
        own = choose_dtype(tensor, usual, destination.dtype)
        mean = _average_unless_equal(name, [one.tensors[name] for one in inputs], shares, own)
        steps.append(copy_step(name, mean, own))
    plan = destination.start_plan(inputs)
    write_model(plan, first, steps, copy.deepcopy(config) if first.owns_folder else {})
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
        models,
        [{name: str(list(tensor.shape)) for name, tensor in m.checkpoint.tensors.items()} for m in models],
        "Average only models of one architecture and vocabulary. If only the names differ, "
        "`adapterctl remap-keys MODEL --base OTHER` gives one the other's.",
    )
    _require_same_tokens([model.checkpoint for model in models])
