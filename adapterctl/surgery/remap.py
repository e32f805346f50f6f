"""The chain of a remapping: an input gets its new keys, is read, is fitted to its base, and is written.

A plain model leaves the chain after the first step, and so do keys that the user's rules dictate.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any, NamedTuple

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.kinds import KINDS
from adapterctl.adapters.names import is_component, unwrapped
from adapterctl.adapters.update import CURRENT_ORIENTATION, Lora, Update, stack_experts
from adapterctl.architectures.language.experts import PROJECTIONS, expert_module, list_roles
from adapterctl.architectures.part import Part
from adapterctl.binding.bind import Binding, bind, expert_updates, written_transposed
from adapterctl.binding.loaded_names import LoadedNames, find_loaded_names
from adapterctl.checks.faults import require_sound
from adapterctl.checks.runtimes import check_template
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import Dialect, Spelled, WriteOptions, make_refusal
from adapterctl.dialects.diffusion.names import is_for_diffusion, join_components, refuse_unknown_names
from adapterctl.dialects.diffusion.native import list_unknown_names
from adapterctl.dialects.diffusion.own_spelling import fuse_weights, write_as_read
from adapterctl.dialects.peft.config import NO_FORMULA, is_set, written_for
from adapterctl.dialects.peft.keys import ATTENTION_OUTPUT, parse_key
from adapterctl.dialects.peft.reader import PEFT
from adapterctl.dialects.peft.writer import HEADER_CONFIG, WEIGHTS_NAME, attach_config
from adapterctl.dialects.registry import DIALECTS, detect, read_adapter
from adapterctl.errors import Code, InputError, UnsupportedError, UsageError
from adapterctl.errors.findings import keep_log, log, note, warn
from adapterctl.models.model import Model
from adapterctl.quantization import outline_base
from adapterctl.surgery.renaming import (
    RemapSettings,
    Renaming,
    follow_opaque,
    follow_stored_names,
    list_harms,
    make_whole_model_error,
    read_opaque,
    settle_scale,
    trace_origins,
)
from adapterctl.surgery.targets import Fitted, Spread, split_for_peft, spread_adapter
from adapterctl.surgery.verdict import heed_mlx
from adapterctl.tensors import Shape, views

# With these, a LoRA has tensors that an `Adapter` does not keep.
_VARIANTS = (*NO_FORMULA, "velora_config", "monteclora_config", "enable_lora")
_MODEL_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model")


class Output(NamedTuple):
    """One adapter or model, spelled as files."""

    inputs: list[tuple[Renaming, list[tuple[str, str]]]]
    """Each input, and each of its keys with each key of the output that it goes into."""
    to: Dialect | None
    folder: str
    files: dict[str, Spelled]
    """By further subfolder, which is empty or ends in `/`."""
    bases: list[Part]
    base_label: str | None
    model: Checkpoint | None = None
    """Set where the weights are a model's, which are written in shards and keep its side files."""


def remap(renamings: Sequence[Renaming], settings: RemapSettings) -> list[Output]:
    """Take each input from its new keys to its files. The components of a pipeline's adapter share theirs."""
    if empty := [one for one in renamings if one.dropped and not one.make_checkpoint().tensors]:
        raise InputError(
            f"every tensor of {empty[0].source.label} is left out",
            code=Code.NO_TENSORS,
            hint="Select more with --include, or leave out less with --exclude.",
        )
    to = settings.to
    if to and to.for_diffusion and all(is_component(one.folder.rstrip("/")) for one in renamings):
        return [_run_chain(renamings, settings, joins=True)]
    return [_run_chain([one], settings) for one in renamings]


def _run_chain(group: Sequence[Renaming], settings: RemapSettings, joins: bool = False) -> Output:
    if _are_keys_final(group[0], settings):
        return _write_keys(_finish_keys(group[0], settings), settings)
    read = [_read_adapter(renaming, settings) for renaming in group]
    renaming, adapter = read[0]
    to = _choose_dialect(adapter, settings)
    if joins:
        adapter = join_components({one.folder.rstrip("/"): part for one, part in read})
    if settings.peft_version and not adapter.is_opaque:
        adapter = written_for(adapter, settings.peft_version)
    parts = _fit_to_dialect(adapter, to, settings)
    if adapter.is_opaque:
        return _write_keys(follow_opaque(renaming, adapter, parts[0]), settings, is_adapter=True)
    files = {part.folder: _write_part(part, to, settings) for part in parts}
    heed_mlx([adapter], parts[0].options.base, files[parts[0].folder])
    if runtime := {"mlx": "mlx", "gguf": "llama.cpp"}.get(to.name):
        log(check_template(runtime, adapter, parts[0].options.base))
    skipped = adapter.skipped | {key: why for part in parts for key, why in part.adapter.skipped.items()}
    inputs = [_trace_input(one, own, files.values(), skipped) for one, own in read]
    bases = [part.options.base for part in parts if part.options.base]
    return Output(inputs, to, "" if joins else renaming.folder, files, bases, parts[0].base_label)


def _are_keys_final(renaming: Renaming, settings: RemapSettings) -> bool:
    """Whether an input is written under the keys that it has now, whatever they mean."""
    to, folds = settings.to, settings.writing.fold_scale
    if _edits_updates(renaming, settings):
        return False
    if renaming.dialect is None:  # It is a plain model, unless it is meant as an adapter.
        if to:
            return not folds and bool(renaming.source.header and to.own_suffix)
        becomes_adapter = settings.by_hand and settings.has_target and detect(renaming.make_checkpoint())
        return not folds and not becomes_adapter and bool(renaming.source.tensors)
    if not settings.by_hand or settings.has_target:
        return False
    if not renaming.is_peft:
        return not folds and not renaming.dialect.lists_modules
    if _has_own_tensors(renaming):
        return _stays_opaque(renaming, settings)
    # Another release may need other values for these, which no renaming gives.
    return not (settings.peft_version and any(ATTENTION_OUTPUT in key for key in renaming.keys))


def _edits_updates(renaming: Renaming, settings: RemapSettings) -> bool:
    return bool(settings.reading.reweighting or renaming.dropped_modules or settings.experts)


def _has_own_tensors(renaming: Renaming) -> bool:
    """Whether a PEFT adapter has tensors that no update with a formula would give back as they are."""
    is_variant = renaming.stated and any(is_set(renaming.stated.values.get(name)) for name in _VARIANTS)
    return renaming.is_peft and (bool(is_variant) or renaming.method not in KINDS.keys() - {"ADALORA"})


def _stays_opaque(renaming: Renaming, settings: RemapSettings) -> bool:
    """Whether it has such tensors, and nothing is asked for that takes a formula."""
    folds = settings.writing.fold_scale or (renaming.method == "ADALORA" and settings.writing.single_file)
    needs_formula = folds or _edits_updates(renaming, settings) or not (settings.to or PEFT).loaded_by_peft
    return _has_own_tensors(renaming) and not needs_formula


def _finish_keys(renaming: Renaming, settings: RemapSettings) -> Renaming:
    if settings.peft_version and not (renaming.is_peft and (renaming.stated or settings.reading.alpha)):
        raise UsageError(f"{renaming.source.label} has no PEFT config for --peft-version to rewrite")
    if renaming.dialect:
        return settle_scale(renaming, settings) if renaming.is_peft else renaming
    renaming = renaming if settings.by_hand else renaming.rename_keys(unwrapped)
    return renaming if settings.base is None else follow_stored_names(renaming, settings)


def _write_keys(renaming: Renaming, settings: RemapSettings, is_adapter: bool = False) -> Output:
    """Write the tensors as they are. Unless it is known to be an adapter, a model's file stays one."""
    checkpoint, base = renaming.make_checkpoint(), renaming.fitted.base
    inputs, bases = [(renaming, list(renaming.keys.items()))], [base] if base else []
    output = Output(inputs, None, renaming.folder, {}, bases, base.label if base else None, checkpoint)
    if renaming.dialect is None:
        return output._replace(to=detect(checkpoint))
    config, single_file = renaming.make_config(), settings.writing.single_file
    checkpoint.metadata.pop(HEADER_CONFIG, None)
    stem = PurePath(next(iter(checkpoint.shards))).stem if len(checkpoint.shards) == 1 else "model"
    name = WEIGHTS_NAME if renaming.is_peft and config else f"{stem}.safetensors"
    spelled = Spelled(name, metadata={"format": "pt", **checkpoint.metadata})
    for name, file in renaming.companions.items():
        if tensors := renaming.make_checkpoint(file).tensors:
            spelled.companions[name] = tensors
    if config:
        attach_config(spelled, config.values, single_file)
    with keep_log():  # What the trial readings assume is of no interest.
        harms = list_harms(renaming, checkpoint, settings.reading) if settings.by_hand else []
    for harm in harms:
        warn(Code.RULES_CHANGE_MEANING, harm)  # The user has asked for these very keys.
    if is_adapter or stem not in _MODEL_STEMS or spelled.companions or single_file:
        spelled.tensors, output = checkpoint.tensors, output._replace(model=None)
    return output._replace(to=detect(checkpoint), files={"": spelled})


def _write_part(part: Fitted, to: Dialect, settings: RemapSettings) -> Spelled:
    # Where only the updates are to change, the keys stay those that the user's loader reads.
    only_edits = settings.reading.reweighting and to.for_diffusion and not (settings.to or settings.by_hand)
    is_own = to is part.adapter.dialect and to.has_native_names  # Only its keys may vouch for its names.
    stays = only_edits or (is_own and list_unknown_names(part.adapter, part.options))
    if part.options.base is None and not part.options.fold_scale and stays:
        whole = fuse_weights(part.adapter)
        return write_as_read(whole, [whole])
    return to.write(part.adapter, part.options)


def _read_adapter(renaming: Renaming, settings: RemapSettings) -> tuple[Renaming, Adapter]:
    if _stays_opaque(renaming, settings):
        return read_opaque(renaming, settings)
    checkpoint, options = renaming.make_checkpoint(), settings.reading
    if checkpoint.tensors.keys() != renaming.source.tensors.keys():
        options = renaming.follow_config(options)
    with keep_log() as logged:
        adapter = read_adapter(checkpoint, options)
    adapter.updates = {n: u for n, u in adapter.updates.items() if n not in renaming.dropped_modules}
    if renaming.stated and adapter.dialect.for_diffusion:
        adapter = _restore_scales(adapter, read_adapter(renaming.source, settings.reading), renaming)
    else:
        log(logged)
    for name, saved in [item for item in adapter.saved.items() if item[1].companion]:
        del adapter.saved[name]
        if saved.source in renaming.keys:
            adapter.add_saved(parse_key(renaming.keys[saved.source]).name, saved)
    for_peft = _choose_dialect(adapter, settings).loaded_by_peft
    keeps_meaning = for_peft and not settings.experts
    require_sound(adapter, allow=(Code.RESIDUAL_BASE, Code.NOT_MERGEABLE) if keeps_meaning else ())
    if adapter.holds_base:
        raise make_whole_model_error(adapter)
    if not adapter.updates and for_peft:
        raise InputError(
            f"{adapter.label} holds only whole tensors, from which peft cannot make an adapter",
            code=Code.NOT_AN_ADAPTER,
            hint="If it is of a method other than LoRA, pass its adapter_config.json with --config. "
            "`adapterctl merge` puts whole tensors into a model.",
        )
    return renaming, adapter


def _choose_dialect(adapter: Adapter, settings: RemapSettings) -> Dialect:
    own = DIALECTS[adapter.dialect.name]
    stays = own.for_diffusion or (own.lists_modules and settings.by_hand)
    return settings.to or (own if stays and settings.base is None and not settings.peft_version else PEFT)


def _restore_scales(adapter: Adapter, before: Adapter, renaming: Renaming) -> Adapter:
    """Give each update its old scale, where rules made a PEFT adapter read as a dialect with no config."""
    require_sound(before)
    scales, updates = renaming.list_scales(before), dict(adapter.updates)
    for module, update in updates.items():
        scale = scales.get(update.sources[0])
        if update.peft_method and update.scale is not None and scale is not None:
            updates[module] = update.restated(scale, None)
    faults = [fault for fault in adapter.faults if fault.code != Code.NO_ALPHA]
    return replace(adapter, updates=updates, faults=faults)


def _trace_input(
    renaming: Renaming, adapter: Adapter, written: Iterable[Spelled], skipped: dict[str, str]
) -> tuple[Renaming, list[tuple[str, str]]]:
    inputs = renaming.source.tensors | {s.source: s.tensor for s in adapter.saved.values() if s.companion}
    files = [tensors for spelled in written for tensors in (spelled.tensors, *spelled.companions.values())]
    pairs = [pair for tensors in files for pair in trace_origins(tensors, inputs)]
    old_key = {new: old for old, new in renaming.keys.items()}
    left_out = {old_key.get(key, key): why for key, why in skipped.items()}
    used = {old for old, _ in pairs}
    for old, new in renaming.keys.items():
        if old not in used and parse_key(new).part == "original":
            left_out[old] = "the frozen original of a saved module"
    return replace(renaming, dialect=DIALECTS[adapter.dialect.name], others=renaming.others | left_out), pairs


def _fit_to_dialect(adapter: Adapter, to: Dialect, settings: RemapSettings) -> list[Fitted]:
    """Give `adapter` its base's names, and the parts and the layout of experts that `to` needs."""
    if to.for_diffusion or (is_for_diffusion(adapter) and not adapter.is_opaque):
        return _fit_to_pipeline(adapter, to, settings)
    layout = settings.experts or ("per-expert" if adapter.parameters() and not to.loaded_by_peft else None)
    table = None if to.has_one_tied_layer else adapter.table_for_head
    is_prompt = adapter.is_opaque and not adapter.updates  # It has no modules that a base could name.
    if is_prompt or (settings.base is None and not to.needs_base and not layout and not table):
        return [Fitted("", adapter, settings.writing)]
    base = outline_base(settings.open_base(adapter).stored)
    if settings.base is None:
        note(Code.INPUT_CHOSEN, f"the base is {base.label}, which the adapter's config names")
    if table:
        adapter = _update_tied_head(adapter, table, base)
    return [_fit_to_model(adapter, to, base, layout, settings.writing)]


def _fit_to_model(
    adapter: Adapter, to: Dialect, base: Part, layout: str | None, options: WriteOptions
) -> Fitted:
    # A lora_bias needs a bias in the base only to be merged.
    updates = adapter.updates | {module: replace(lora, bias=None) for module, lora in adapter.loras().items()}
    binding = bind(replace(adapter, updates=updates), base)
    require_sound(adapter, binding.faults, base.label)
    for move in binding.moves:
        note(Code.NAMES_MOVED, f"the names fit after a change of prefix: {move}")
    adapter = _restore_kernels(adapter, binding, base)
    experts = filter(None, map(expert_module, binding.names.values()))
    if not to.loaded_by_peft:
        same = binding.copies_of_base()  # Leaving these out loses nothing.
        adapter.saved = {name: saved for name, saved in adapter.saved.items() if saved.source not in same}
        adapter.skipped = adapter.skipped | dict.fromkeys(sorted(same), "equal to the base's own")
    elif not (layout or adapter.is_opaque) and any(one.find_parameter(base.shape) for one in experts):
        layout = "fused"
        note(Code.OTHER_SPELLING, "transformers 5 fuses these experts; --experts per-expert keeps them apart")
    names = find_loaded_names(base, adapter, binding.names, whole=to.loaded_by_peft)
    options = replace(options, base=base, base_modules=None if layout else names.modules)
    moved = with_expert_layout(adapter, layout, binding) if layout else _take_names(names, adapter, binding)
    is_same = [*moved.updates, *moved.saved] == [*adapter.updates, *adapter.saved]
    config = moved.config | _name_base(adapter, names.model_class, base.label, not is_same)
    return Fitted("", replace(moved, config=config), options, base.label)


def _update_tied_head(adapter: Adapter, table: str, base: Part) -> Adapter:
    """Give the head its own copy of the update that mlx-lm applies through the embedding."""
    updates, head = dict(adapter.updates), base.architecture.head
    lora = updates[table].as_lora()
    if lora and any(base.stored.get(f"{head}.weight") in tie.members for tie in base.ties):
        b, a = lora.factors(transposed=True)
        updates[head] = replace(lora, a=a, b=b, embedding=False)
    return replace(adapter, dialect=PEFT, updates=updates)


def _restore_kernels(adapter: Adapter, binding: Binding, base: Part) -> Adapter:
    """Give a convolution's LoRA the kernel's axes, which peft needs and other methods flatten."""
    updates = dict(adapter.updates)
    for module, update in adapter.loras().items():
        shape = base.shape(f"{binding.names[module]}.weight") or ()
        if len(shape) > len(update.a.shape) and adapter.method == "LORA":
            a = views.reshape(update.a, (update.rank, *shape[1:]))
            b = views.reshape(update.b, (shape[0], update.rank, *(1 for _ in shape[2:])))
            updates[module] = replace(update, a=a, b=b)
    return replace(adapter, updates=updates)


def _take_names(names: LoadedNames, adapter: Adapter, binding: Binding) -> Adapter:
    renamed = replace(adapter, updates={}, saved={}, faults=[])
    for module, update in adapter.updates.items():
        renamed.place_update(names.module(binding.names[module]), update)
    for name, saved in adapter.saved.items():
        renamed.add_saved(names.tensor(binding.names[name]), saved)
    require_sound(renamed)
    return renamed


def _name_base(adapter: Adapter, model_class: str | None, base: str, moved: bool) -> dict[str, Any]:
    """The fields by which peft finds the base. Once names have moved, the old base no longer fits."""
    config, values = adapter.config, dict[str, Any]()
    if moved or not config.get("base_model_name_or_path"):
        values |= {"base_model_name_or_path": base} | ({"revision": None} if "revision" in config else {})
    if moved and adapter.auto_mapping and model_class not in (None, adapter.base_class):
        values["auto_mapping"] = {"base_model_class": model_class, "parent_library": "transformers"}
    return values


def _fit_to_pipeline(adapter: Adapter, to: Dialect, settings: RemapSettings) -> list[Fitted]:
    choices = [name for name, d in DIALECTS.items() if d.loaded_by_peft or d.for_diffusion]
    if to.name not in choices:
        reason = "it is for a diffusion model, and that dialect is for language models"
        raise make_refusal(adapter, to.name, reason, [], f"Use --to with one of: {', '.join(choices)}.")
    options = settings.writing
    if settings.base is None:
        must_split = to.loaded_by_peft and adapter.dialect.for_diffusion
        return split_for_peft(adapter, None, options) if must_split else [Fitted("", adapter, options)]
    spread, base = _spread_soundly(adapter, settings.open_base(adapter)), str(settings.base)
    if to.loaded_by_peft:
        return split_for_peft(adapter, spread, options, base)
    model = next((model for model in spread.parts if model.is_denoiser), next(iter(spread.parts)))
    is_known = model.component == "unet" or model.families or model.is_native
    if to.has_native_names and model.is_denoiser and not is_known:
        refuse_unknown_names(replace(adapter, families=()), to.name, spread.parts[model].list_modules())
    return [Fitted("", spread.whole, replace(options, base=model.part, base_modules=model.modules), base)]


def _spread_soundly(adapter: Adapter, base: Model) -> Spread:
    spread, faults = spread_adapter(adapter, base), []
    for model, part in spread.parts.items():
        binding = bind(part.renamed(model.root.__add__), outline_base(model.part))
        faults += binding.faults
        if binding.moves and not binding.faults:
            raise UsageError(
                f"{adapter.label} fits {base.label} only after a change of prefix",
                code=Code.UNMATCHED,
                details=map(str, binding.moves),
                hint="Make the change with --rename, or with --strip-prefix and --add-prefix.",
            )
    require_sound(adapter, faults, base.label)
    return spread


_MIXTRAL_NAMES = ("mixtral", "minimax")
_Updates = dict[str, Update]


def with_expert_layout(adapter: Adapter, layout: str, binding: Binding) -> Adapter:
    """Convert the experts: peft saves them `fused`, and older servers load them `per-expert`."""
    updates = {binding.names[module]: update for module, update in adapter.updates.items()}
    if not any(u.as_parameter() or expert_module(name) for name, u in updates.items()):
        raise InputError(
            f"{adapter.label} has no update for experts", code=Code.NO_EXPERTS, hint="Drop --experts."
        )
    config = {field: value for field, value in adapter.config.items() if field != "target_parameters"}
    if layout == "fused":
        # peft has no dropout on parameters, and the version tells readers the orientation.
        config |= {"lora_dropout": 0.0, "peft_version": ".".join(map(str, CURRENT_ORIENTATION))}
    split = {
        name: list(expert_updates(fused, binding.turned[name]))
        for name, update in updates.items()
        if (fused := update.as_parameter())
    }
    others = {name: update for name, update in updates.items() if name not in split}
    converted = (_fused if layout == "fused" else _per_expert)(split, others, binding.base, adapter.label)
    saved = {binding.names[name]: tensor for name, tensor in adapter.saved.items()}
    return replace(adapter, updates=converted, saved=saved, config=config, configured_modules=frozenset())


def _per_expert(split: dict[str, list[Lora]], others: _Updates, base: Part, label: str) -> _Updates:
    """`split` has each targeted parameter's experts, in the orientation that the base has."""
    mixtral, result = base.model_type in _MIXTRAL_NAMES, dict(others)
    for name, experts in split.items():
        owner, _, parameter = name.rpartition(".")
        if parameter == "weight" and len(experts) == 1:  # A router.
            result[owner] = experts[0]
            continue
        if not (roles := list_roles(name)) or not base.shape(f"{owner}.0.down_proj.weight"):
            raise _impossible(label, f"{base.label} has no form with one module per expert for {name}")
        for index, expert in enumerate(experts):
            height = expert.b.rows // len(roles)
            for position, role in enumerate(roles):
                rows = views.take_rows(expert.b, position * height, (position + 1) * height)
                result[f"{owner}.{index}.{PROJECTIONS[role][mixtral]}"] = replace(expert, b=rows)
    return {name.replace(".mlp.", ".block_sparse_moe.") if mixtral else name: u for name, u in result.items()}


def _fused(split: dict[str, list[Lora]], others: _Updates, base: Part, label: str) -> _Updates:
    roles: dict[str, dict[tuple[int, str], Lora]] = defaultdict(dict)
    result: dict[str, Update] = {}
    for name, update in others.items():
        module = expert_module(name)
        is_router = name.endswith(".gate") and base.shape(f"{name.removesuffix('gate')}experts.down_proj")
        if not module and not is_router:
            result[name] = update
        elif not (lora := update.as_lora()) or not update.is_additive or update.needs_bias:
            raise _impossible(label, f"peft takes only plain LoRA on parameters, and {name} is not")
        elif module:
            if not (parameter := module.find_parameter(base.shape)):
                raise _impossible(label, f"{base.label} has no fused parameter for {name}")
            roles[parameter][module.expert, module.role] = lora
        else:
            split[f"{name}.weight"] = [lora]
    for name, by_role in roles.items():
        split[name] = _joined(by_role, list_roles(name), base.shape(name) or ())
    for name, experts in split.items():
        if len(experts) > 1 and not base.architecture.keeps_orientation:
            raise _impossible(label, "the base's config does not settle how its experts lie in memory")
        transposed = len(experts) > 1 and written_transposed(CURRENT_ORIENTATION, base)
        result[name] = stack_experts(experts, transposed)
    return result


def _joined(by_role: dict[tuple[int, str], Lora], roles: tuple[str, ...], shape: Shape) -> list[Lora]:
    """One update per expert, all of one rank and scale: the As stacked, and the Bs on a diagonal."""
    first, height, experts = next(iter(by_role.values())), shape[1] // len(roles), []
    ranks = [max((u.rank for (_, own), u in by_role.items() if own == role), default=0) for role in roles]
    for index in range(shape[0]):
        downs, ups = [], []
        for position, role in enumerate(roles):
            own = [found.with_scale(first.scale or 1.0)] if (found := by_role.get((index, role))) else []
            used = sum(update.rank for update in own)
            widths = (sum(ranks[:position]), sum(ranks[position:]) - used)
            before, after = (views.zeros(first.b.dtype, (height, width)) for width in widths)
            downs += [*(u.a for u in own), views.zeros(first.a.dtype, (ranks[position] - used, shape[2]))]
            ups.append(views.join([b for b in (before, *(u.b for u in own), after) if b.numel], axis=1))
        a = views.join([block for block in downs if block.numel])
        sources = tuple(s for role in roles if (u := by_role.get((index, role))) for s in u.sources)
        experts.append(Lora(a=a, b=views.join(ups), scale=first.scale or 1.0, sources=sources))
    return experts


def _impossible(label: str, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"{label} cannot be converted: {reason}",
        code=Code.LOSSY_CONVERSION,
        hint="`adapterctl merge` takes either layout.",
    )
