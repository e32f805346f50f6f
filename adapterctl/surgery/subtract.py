"""The difference between a tuned model and its base, as an adapter."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from adapterctl.adapters.adapter import HEAD_TASKS, Adapter, SavedTensor
from adapterctl.adapters.kinds.wrappers import Biased
from adapterctl.adapters.names import NATIVE, is_component, is_text_encoder, parents
from adapterctl.adapters.update import Difference, Lora, Update
from adapterctl.architectures.diffusion.rules import find_owner
from adapterctl.architectures.language.experts import expert_module
from adapterctl.architectures.part import Part
from adapterctl.binding.comparison import Comparison, Layer, Pair, compare, is_added_head
from adapterctl.binding.components import name_as_standard
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import Dialect, WriteOptions
from adapterctl.dialects.diffusion.names import list_families
from adapterctl.dialects.diffusion.own_spelling import fuse_weights
from adapterctl.dialects.peft.reader import PEFT
from adapterctl.dialects.registry import detect
from adapterctl.errors import Code, InputError, UnsupportedError, UsageError
from adapterctl.errors.findings import doubt, note
from adapterctl.execution.destination import Destination
from adapterctl.execution.threads import parallel_map
from adapterctl.models.model import Model, Network
from adapterctl.plan.plan import Plan
from adapterctl.plan.side_files import carry_difference
from adapterctl.plan.trained_config import doubt_tuned_config
from adapterctl.quantization import decode_base
from adapterctl.surgery.reader import Reader
from adapterctl.surgery.targets import Fitted, split_for_peft, spread_adapter
from adapterctl.surgery.verdict import heed_mlx
from adapterctl.tensors import F32, TensorRef, views
from adapterctl.tensors.views import has_same_values
from adapterctl.text import counted, first_few

_TASKS = {
    r"ForCausalLM$|LMHeadModel$": "CAUSAL_LM",
    r"ForSequenceClassification$": "SEQ_CLS",
    r"ForTokenClassification$": "TOKEN_CLS",
    r"ForQuestionAnswering$": "QUESTION_ANS",
    r"(T5|Bart|Pegasus|M2M100)ForConditionalGeneration$|MarianMTModel": "SEQ_2_SEQ_LM",
}
_TABLES = ("token_embedding", "position_embedding", "embed_tokens", "relative_attention_bias", "shared")
_LEFT_OUT = "changed, and left out on request"
_NOT_ADAPTED = "changed, in a model that no adapter is for"
_NOT_TUNED = "Check that the first is the tuned model, and --base the one that it was tuned from."


@dataclass
class Subtraction:
    """A tuned model minus its base, as an adapter of differences that are computed when they are read."""

    tuned: Model
    base: Model
    adapter: Adapter
    """It is empty until `subtract` fills it."""
    to: Dialect
    reader: Reader
    embeddings: str = "auto"
    factors_only: bool = False
    layers: dict[str, Layer] = field(default_factory=dict)
    """The modules that are to be factorised, each with its layer."""
    left_out: dict[str, str] = field(default_factory=dict)
    unchanged: int = 0
    comparison: Comparison | None = None
    """It pairs the tensors of two language models."""

    @property
    def inputs(self) -> list[Checkpoint]:
        return [self.adapter.checkpoint, *(part.checkpoint for part in (*self.tuned.parts, *self.base.parts))]


def subtract(found: Subtraction, jobs: int | None) -> None:
    """Fill in `found` with what the tuning changed. A change that LoRA cannot express is kept whole."""
    if not (found.tuned.is_pipeline or found.to.for_diffusion):
        _subtract_language_models(found, jobs)
        return
    if found.tuned.is_pipeline != found.base.is_pipeline:
        raise UsageError(
            f"only one of {found.tuned.label} and {found.base.label} is a pipeline",
            hint="Pass two pipelines, two components or two single files.",
        )
    if not (found.to.for_diffusion or found.to.loaded_by_peft):
        raise UsageError(
            f"--to {found.to.name} is for language models", hint="Use diffusers, kohya, comfy or peft."
        )
    _subtract_networks(found, jobs)
    _keep_wanted(found)
    _choose_layers(found)


def plan_difference(found: Subtraction, destination: Destination) -> Plan:
    """Plan the files of the adapter, once its differences have become factors."""
    adapter, to, base, options = found.adapter, found.to, found.base, WriteOptions(destination.is_file)
    plan = destination.start_plan(found.inputs)
    if found.comparison:
        _even_out_experts(adapter, found.comparison)
        found.reader.reading.reweighting.apply(adapter)
        options = replace(
            options,
            base=base.stored if to.needs_base or to.has_one_tied_layer else None,
            base_modules=found.comparison.modules,
        )
        parts = [Fitted("", adapter, options)]
    elif to.loaded_by_peft:
        parts = split_for_peft(adapter, spread_adapter(adapter, base), options, base.label)
    else:
        network = next((network for network in base.networks if network.is_denoiser), base.networks[0])
        parts = [Fitted("", adapter, replace(options, base=network.part, base_modules=network.modules))]
    found.reader.reading.reweighting.require_all_used()
    for folder, part, own, _ in parts:
        spelled = to.write(part, own)
        heed_mlx([part], base.parts[0], spelled)
        plan.add_adapter(spelled, dtype=plan.dtype, folder=folder)
    if found.tuned.is_pipeline and (around := found.tuned.folder):
        names = [*around.files(), *(f"{name}/" for name in around.folders())]
        plan.left_out_files |= dict.fromkeys(names, "part of the model, not of the adapter")
    else:
        carry_difference(plan, adapter.checkpoint)
    return plan


def _subtract_language_models(found: Subtraction, jobs: int | None) -> None:
    adapter = found.adapter = Adapter(found.adapter.checkpoint, PEFT)
    comparison = found.comparison = compare(_read_model(found.tuned), _read_model(found.base))
    adapter.config = _make_config(comparison, found.base)
    doubt_tuned_config(adapter.checkpoint, found.base.stored)
    # For these tasks peft always expects a saved copy of the head.
    has_head = adapter.config["task_type"] in HEAD_TASKS
    heads = {pair.name for pair in comparison.pairs if has_head and is_added_head(pair.name)}
    changed = _list_changed(found, comparison, heads, jobs)
    factored = [pair for pair in changed if pair.name not in heads and _takes_factors(pair, found.embeddings)]
    if found.factors_only:
        changed = _keep_pairs(found, changed, {pair.name for pair in factored})
    for pair in factored:
        assert pair.base is not None
        module, delta = pair.name.removesuffix(".weight"), views.subtract(pair.tuned, pair.base)
        adapter.updates[module] = Difference(delta=delta, sources=(pair.source,))
        found.layers[module] = pair.layer
    if not factored:
        raise _explain_no_factors(found, [pair.source for pair in changed])
    adapter.config["fan_in_fan_out"] = "conv1d" in found.layers.values()
    _save_whole(adapter, changed, comparison)


def _list_changed(
    found: Subtraction, comparison: Comparison, heads: set[str], jobs: int | None
) -> list[Pair]:
    """List the chosen tensors that changed or are among `heads`, and account for all others."""
    selection, pairs = found.reader.selection, comparison.pairs
    wanted = {
        p.name
        for p in pairs
        if selection.keeps(p.source, p.name.rpartition(".")[0]) and selection.keeps_layer(p.source)
    }
    selection.require_all_used()
    differs = list(zip(pairs, parallel_map(_differs, pairs, jobs), strict=True))
    found.unchanged = sum(
        pair.source in found.adapter.checkpoint.tensors for pair, flag in differs if not flag
    )
    changed = _keep_pairs(found, [pair for pair, flag in differs if flag or pair.name in heads], wanted)
    found.left_out |= dict.fromkeys(comparison.only_tuned, "only in the tuned model")
    found.left_out |= dict.fromkeys(comparison.only_base, "only in the base")
    if names := comparison.only_tuned:
        doubt(
            Code.TENSORS_LEFT_OUT,
            f"the base has no place for {counted(len(names), 'tensor')} of the tuned model, "
            f"which the adapter therefore lacks: {', '.join(first_few(names, 2))}",
            "Check that this is the base of the tuned model, or leave them out with --exclude.",
        )
    return changed


def _keep_pairs(found: Subtraction, pairs: list[Pair], names: set[str]) -> list[Pair]:
    found.left_out |= {pair.source: _LEFT_OUT for pair in pairs if (pair.tied_to or pair.name) not in names}
    return [pair for pair in pairs if (pair.tied_to or pair.name) in names]


def _read_model(model: Model) -> Part:
    if detect(model.stored.checkpoint) is not None:
        raise UsageError(
            f"{model.label} holds an adapter, and --rank and --keep are for two plain models",
            hint="Extract it without them. `adapterctl resize` lowers an adapter's rank.",
        )
    return model.decoded


def _make_config(comparison: Comparison, base: Model) -> dict[str, Any]:
    name = comparison.model_class or ""
    task = next((task for pattern, task in _TASKS.items() if re.search(pattern, name)), None)
    config: dict[str, Any] = {"task_type": task, "base_model_name_or_path": base.label}
    if base.folder and base.folder.revision:
        config["revision"] = base.folder.revision
    if name and task is None:
        config["auto_mapping"] = {"base_model_class": name, "parent_library": "transformers"}
    return config


def _differs(pair: Pair) -> bool:
    untied = pair.was_tied and pair.tied_to is None  # It must not follow its former twin.
    return pair.base is None or untied or not has_same_values(pair.tuned, pair.base)


def _takes_factors(pair: Pair, embeddings: str) -> bool:
    if pair.layer == "other" or pair.base is None or pair.base.shape != pair.tuned.shape:
        return False
    # peft's own merge adds the factors of tied layers twice, so a shared table is safer whole.
    return not pair.is_table or embeddings == "lora" or (embeddings == "auto" and not pair.was_tied)


def _even_out_experts(adapter: Adapter, comparison: Comparison) -> None:
    """Give every expert factors, all of one rank, since peft and vLLM stack them."""
    shapes = {
        module: pair.tuned.shape
        for pair in comparison.pairs
        if pair.layer == "linear" and expert_module(module := pair.name.removesuffix(".weight"))
    }
    found = {name: lora for name in shapes if isinstance(lora := adapter.updates.get(name), Lora)}
    ranks = {lora.rank for lora in found.values()}
    if not found or (len(ranks) == 1 and len(found) == len(shapes)):
        return
    for name, (outputs, inputs) in shapes.items():
        blank = Lora(a=views.zeros(F32, (1, inputs)), b=views.zeros(F32, (outputs, 1)), scale=1.0)
        adapter.updates[name] = replace(found.get(name, blank).padded(max(ranks)), alpha=max(ranks))
    note(Code.PADDED, f"loaders need one rank for all experts, so zeros fill each up to {max(ranks)}")


def _save_whole(adapter: Adapter, changed: list[Pair], comparison: Comparison) -> None:
    """Save what has no factors. A weight's layer joins `modules_to_save`, so the base's own stays intact."""
    whole = [
        pair
        for pair in changed
        if pair.name.removesuffix(".weight") not in adapter.updates and pair.tied_to in (None, pair.name)
    ]
    containers = {outer for module in comparison.modules for outer in parents(module)}
    copied = {p.name.removesuffix(".weight") for p in whole if p.name.endswith(".weight") and not p.tied_to}
    copied -= containers
    taken = {pair.name for pair in changed}
    for pair in comparison.pairs:
        if pair.name.rpartition(".")[0] in copied:
            # peft needs all of the layer's tensors. One that was left out on request stays the base's.
            tensor = pair.tuned if pair.name in taken else pair.base or pair.tuned
            adapter.saved[pair.name] = SavedTensor(tensor, pair.source, "module")
    for pair in whole:
        adapter.saved.setdefault(pair.name, SavedTensor(pair.tuned, pair.source, "base"))
    _note_saved_table(whole)


def _note_saved_table(whole: list[Pair]) -> None:
    table = next((pair for pair in whole if pair.layer == "embedding" and pair.base), None)
    if table and table.base and table.base.rows != table.tuned.rows:
        note(
            Code.VOCABULARY_RESIZED,
            f"the vocabulary changes from {table.base.rows:,} to {table.tuned.rows:,} tokens; "
            f"call resize_token_embeddings({table.tuned.rows}) on the base before peft loads the adapter",
        )
    elif table and table.tied_to:
        note(
            Code.KEPT_AS_IS,
            f"{table.name} is tied, so it is saved whole; --embeddings lora factorises it, as vLLM needs",
        )


def _explain_no_factors(found: Subtraction, changed: list[str]) -> InputError:
    tuned, base = found.tuned.label, found.base.label
    if not changed and found.comparison:
        chosen = " in the chosen tensors" if found.reader.selection else ""
        return InputError(
            f"{tuned} does not differ from {base}{chosen}", code=Code.NO_CHANGE, hint=_NOT_TUNED
        )
    hint = "peft loads no adapter without factors. Use the tuned model itself."
    return InputError(
        f"{tuned} differs from {base} in no layer that LoRA can update",
        code=Code.NO_CHANGE,
        details=changed,
        hint=hint if found.comparison else _NOT_TUNED,
    )


def _subtract_networks(found: Subtraction, jobs: int | None) -> None:
    """Subtract each denoiser and text encoder, and give the updates standard names."""
    tuned, base = found.tuned.networks, found.base.networks
    originals, unusable = {network.component: network for network in base}, {}
    if found.tuned.is_pipeline:
        before = found.base.as_checkpoint(decoded=True).tensors
        unusable = {
            key: _NOT_ADAPTED
            for key, tensor in found.adapter.checkpoint.tensors.items()
            if not is_component(key.partition(".")[0])
            if key not in before or not has_same_values(tensor, before[key])
        }
    for part in found.tuned.parts:
        if networks := [network for network in tuned if network.checkpoint is part.checkpoint]:
            only = base[0] if len(tuned) == len(base) == 1 else None
            unusable |= _subtract_part(found, networks, originals.get(networks[0].component) or only, jobs)
    if unusable:
        found.left_out |= dict(sorted(unusable.items()))
        names = ", ".join(first_few(sorted(unusable), 2))
        doubt(
            Code.TENSORS_LEFT_OUT,
            f"the adapter lacks {counted(len(unusable), 'tensor')} of the tuned model: {names}",
            "No adapter of this dialect can hold them. Leave them out with --exclude.",
        )
    found.adapter = name_as_standard(found.adapter, tuned)
    found.left_out |= found.adapter.skipped


def _subtract_part(
    found: Subtraction, networks: list[Network], original: Network | None, jobs: int | None
) -> dict[str, str]:
    """Subtract the networks that share a checkpoint. Returns the tensors that no update can stand for."""
    first = networks[0]
    after, before = _read_floats(first), _read_floats(original) if original else {}
    start = f"{first.component}." if found.tuned.is_pipeline else ""
    if original and len(networks) == 1 and original.root != first.root:
        before = {first.root + name.removeprefix(original.root): t for name, t in before.items()}
    shared = [name for name in after if name in before and after[name].shape == before[name].shape]
    if original and not shared:
        raise InputError(
            f"{first.part.label} and {original.part.label} have no tensor in common",
            code=Code.UNMATCHED,
            hint="Pass two pipelines, two components or two single files, of one family.",
        )
    unusable = {start + name: "not in the base, or of another shape" for name in after.keys() - set(shared)}
    found.left_out |= {start + name: "only in the base" for name in before if name not in after}
    same = parallel_map(lambda name: has_same_values(after[name], before[name]), shared, jobs)
    for name, is_same in zip(shared, same, strict=True):
        if is_same:
            found.unchanged += 1
        elif network := _find_owning_model(name, networks):
            _add_difference(
                found.adapter, network, name, start + name, views.subtract(after[name], before[name])
            )
        else:
            unusable[start + name] = _NOT_ADAPTED
    return unusable


def _read_floats(network: Network) -> dict[str, TensorRef]:
    tensors = decode_base(network.part).tensors
    return {name: tensor for name, tensor in tensors.items() if tensor.dtype.is_float and tensor.shape}


def _find_owning_model(name: str, models: Sequence[Network]) -> Network | None:
    inside = [model for model in models if name.startswith(model.root)]
    module = find_owner(name)
    # Native text encoders, and those of other kinds, have no names that a loader reads.
    return next(
        (m for m in inside if m.is_denoiser or (m.encoder and m.encoder.knows(module[len(m.root) :]))), None
    )


def _add_difference(adapter: Adapter, model: Network, name: str, source: str, delta: TensorRef) -> None:
    module = find_owner(name).removeprefix(model.root)
    module = (
        f"{NATIVE if model.is_denoiser and model.is_native else model.component or 'transformer'}.{module}"
    )
    known = adapter.updates.get(module)
    sources = (*(known.sources if known else ()), source)
    if name.endswith("bias"):
        adapter.updates[module] = Biased(on_weight=known, bias=delta, sources=sources)
    elif isinstance(known, Biased):
        adapter.updates[module] = replace(known, on_weight=Difference(delta=delta), sources=sources)
    else:
        adapter.updates[module] = Difference(delta=delta, sources=sources)


def _keep_wanted(found: Subtraction) -> None:
    adapter, selection, kept = found.adapter, found.reader.selection, {}
    for module, update in adapter.updates.items():
        keys = [
            key for key in update.sources if selection.keeps(key, module) and selection.keeps_layer(module)
        ]
        if found.factors_only:
            keys = [key for key in keys if not key.endswith("bias") and _is_factored(adapter, module, update)]
        found.left_out |= {key: _LEFT_OUT for key in update.sources if key not in keys}
        if not any(key.endswith("bias") for key in keys):
            if keys and update.core:
                kept[module] = replace(update.core, sources=tuple(keys))
        elif isinstance(update, Biased):
            kept[module] = update if len(keys) == len(update.sources) else replace(update, on_weight=None)
    selection.require_all_used()
    found.adapter = replace(adapter, updates=kept)


def _choose_layers(found: Subtraction) -> None:
    """Choose the updates to factorise, fused as the dialect stores them. It must hold the others whole."""
    adapter, to = found.adapter, found.to
    whole = {
        module for module, update in adapter.updates.items() if not _is_factored(adapter, module, update)
    }
    if lost := [name for name, u in adapter.updates.items() if not _can_store(to, u, name in whole)]:
        raise UnsupportedError(
            f"the tuning also changed norms, biases or tables, which {to.name} has no way to store",
            code=Code.LOSSY_CONVERSION,
            details=lost,
            hint="Use --to comfy to keep them, or --factors-only to leave them out.",
        )
    if len(whole) == len(adapter.updates):
        raise _explain_no_factors(found, [*adapter.updates, *found.left_out])
    found.reader.reading.reweighting.apply(adapter)
    found.reader.reading.reweighting.require_all_used()
    if to.has_native_names:  # A fused weight gets the rank as a whole.
        adapter = found.adapter = fuse_weights(adapter, everywhere=True)
    found.layers = {
        name: "linear" for name, u in adapter.updates.items() if name not in whole and _has_matrix(u)
    }


def _can_store(to: Dialect, update: Update, is_whole: bool) -> bool:
    if to.holds_any_difference or not (is_whole or update.needs_bias):
        return True
    # kohya's files have no bias beside factors, and no name for a tensor that is no layer's.
    return (
        to.has_native_names and is_whole and all(key.endswith(("weight", "bias")) for key in update.sources)
    )


def _has_matrix(update: Update) -> bool:
    """Whether it can be factorised. A convolution with one input is depthwise, which peft does not merge."""
    shape = update.core.shape if update.core else ()
    return len(shape) == 2 or (len(shape) > 2 and shape[1] > 1)


def _is_factored(adapter: Adapter, module: str, update: Update) -> bool:
    is_weight = any(key.endswith("weight") for key in update.sources)
    is_table = is_text_encoder(module) and module.endswith(_TABLES)
    is_table |= any(family.lacks_layer_for(module) for family in list_families(adapter))
    return is_weight and not is_table and _has_matrix(update)
