"""A checkpoint under new keys, and the steps that change keys alone.

They need no formula, so they serve plain models and every method of peft.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from adapterctl.adapters.adapter import HEAD_TASKS, Adapter, Fault, SavedTensor
from adapterctl.adapters.kinds import KINDS
from adapterctl.adapters.names import PEFT_PREFIX, parents, unwrapped
from adapterctl.adapters.update import Opaque, Update
from adapterctl.architectures.part import Part
from adapterctl.binding.bind import Binding, is_head
from adapterctl.checks.faults import explain, require_sound
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import Dialect, ReadOptions, WriteOptions
from adapterctl.dialects.diffusion.reader import rename_in_header
from adapterctl.dialects.peft.companions import open_companions
from adapterctl.dialects.peft.config import PeftConfig
from adapterctl.dialects.peft.keys import adapter_names, parse_key, split_key
from adapterctl.dialects.peft.reader import PEFT, choose_name, find_config
from adapterctl.dialects.peft.writer import renamed_config
from adapterctl.dialects.registry import detect, find_unwanted, read_adapter
from adapterctl.dialects.rules import Rules
from adapterctl.errors import AdapterctlError, Code, InputError, UsageError
from adapterctl.errors.findings import note
from adapterctl.quantization import outline_base
from adapterctl.surgery.reader import Reader
from adapterctl.surgery.targets import Fitted, bind_everywhere
from adapterctl.tensors import TensorRef, has_same_bytes, views
from adapterctl.text import counted, human_size

_NOT_ABOUT_NAMES = (Code.RESIDUAL_BASE, Code.NOT_MERGEABLE, Code.NO_FORMULA, Code.PROMPT_METHOD)
"""The faults that stop a merge or a conversion, and are none for an adapter that stays with peft."""


@dataclass(frozen=True, kw_only=True)
class RemapSettings(Reader):
    """What a conversion or a renaming must achieve."""

    writing: WriteOptions
    to: Dialect | None
    experts: str | None
    peft_version: tuple[int, ...] | None
    by_hand: bool
    """Whether the user's own rules change keys."""

    @property
    def has_target(self) -> bool:
        """Whether the user named a dialect or a base that the output must suit."""
        return self.to is not None or self.base is not None


@dataclass(frozen=True)
class Renaming:
    """A checkpoint under new keys. Each step takes one and returns another, with the same tensors."""

    source: Checkpoint
    folder: str
    """Its place in the output: empty, or ending in `/`."""
    dialect: Dialect | None
    stated: PeftConfig | None
    """A PEFT adapter's config, written for the old keys."""
    companions: dict[str, Checkpoint]
    keys: dict[str, str]
    """From each key that is kept, in the companions too, to its new one."""
    dropped: list[str]
    """Left out on request."""
    dropped_modules: Sequence[str] = ()
    """Left out on request, although their keys stay for the other parts of a fused weight."""
    others: dict[str, str] = field(default_factory=dict)
    """Left out as no part of this adapter, each with the reason."""
    restated: PeftConfig | None = None
    """Takes the place of `stated` once a step has settled the scales."""
    fitted: WriteOptions = field(default_factory=WriteOptions)
    """Has the base, once the keys follow one."""

    @property
    def method(self) -> str:
        return self.stated.method if self.stated else "LORA"

    @property
    def is_peft(self) -> bool:
        return self.dialect is not None and self.dialect.loaded_by_peft

    @property
    def files(self) -> list[Checkpoint]:
        return [self.source, *self.companions.values()]

    def make_checkpoint(self, companion: Checkpoint | None = None) -> Checkpoint:
        """`source`, or one of its companions, under the new keys."""
        checkpoint, keys = companion or self.source, self.keys
        return replace(
            checkpoint,
            tensors={keys[key]: tensor for key, tensor in checkpoint.tensors.items() if key in keys},
            metadata=rename_in_header(checkpoint, keys, self.dropped),
            shards={name: [keys[k] for k in held if k in keys] for name, held in checkpoint.shards.items()},
        )

    def make_config(self) -> PeftConfig | None:
        """The config for the new keys."""
        stated, own = self.restated or self.stated, self.source.tensors
        if stated is None:
            return None
        keys = {old: new for old, new in self.keys.items() if old in own}
        dropped = [key for key in self.dropped if key in own]
        return PeftConfig(renamed_config(stated, keys, dropped, self.fitted.base_modules), stated.label)

    def follow_config(self, reading: ReadOptions) -> ReadOptions:
        """The options under which the new keys are read."""
        config = self.make_config()
        return replace(reading, config=config.values, config_label=config.label) if config else reading

    def rename_keys(self, rename: Callable[[str], str]) -> Renaming:
        keys = {old: rename(new) for old, new in self.keys.items()}
        for file in self.files:
            sources = defaultdict(list)
            for old in filter(keys.__contains__, file.tensors):
                sources[keys[old]].append(old)
            if clashes := [f"{' and '.join(old)} → {new}" for new, old in sources.items() if len(old) > 1]:
                raise InputError(
                    f"{file.label}: {counted(len(clashes), 'new key')} would stand for several tensors",
                    code=Code.COLLISION,
                    details=clashes,
                    hint="Narrow the rule, or leave one of each pair out with --exclude.",
                )
        return replace(self, keys=keys)

    def leave_out(self, reasons: dict[str, str]) -> Renaming:
        keys = {old: new for old, new in self.keys.items() if old not in reasons}
        return replace(self, keys=keys, others=self.others | reasons)

    def list_scales(self, adapter: Adapter) -> dict[str | None, float | None]:
        """The scales of `adapter`, which was read from the old keys, by new key."""
        return {self.keys.get(key): u.scale for u in adapter.updates.values() for key in u.sources}


def rename_input(
    source: Checkpoint, folder: str, settings: RemapSettings, rules: Rules, wrap: bool | None
) -> Renaming:
    """Select an input's keys, and change them by the user's rules. `wrap` is False for `--unwrap`."""
    renaming = _select_keys(source, folder, settings, bool(wrap))
    if settings.by_hand and renaming.is_peft and settings.reading.adapter_name:
        renaming = _drop_other_adapters(renaming, settings.reading.adapter_name)
    renaming = renaming.rename_keys(rules.apply)
    return renaming if wrap is None else _change_wrapping(renaming, wrap)


def _select_keys(source: Checkpoint, folder: str, reader: Reader, wraps: bool) -> Renaming:
    """Start a renaming with the keys that are selected. With `wraps`, a model has a config too."""
    dialect, stated, reading, selection = detect(source), None, reader.reading, reader.selection
    if dialect.loaded_by_peft if dialect else wraps:
        names = adapter_names(source.tensors)
        stated = find_config(source, reading, reading.adapter_name or (names[0] if len(names) == 1 else None))
    companions = open_companions(source) if dialect else {}
    every = dict.fromkeys(key for file in (source, *companions.values()) for key in file.tensors)
    unwanted = find_unwanted(source, reading, selection)
    outside = {*unwanted.keys, *(k for k in every if k not in source.tensors and not selection.keeps(k))}
    keys = {key: key for key in every if key not in outside}
    dropped = [key for key in every if key in outside]
    kept = replace(source, tensors={key: tensor for key, tensor in source.tensors.items() if key in keys})
    if dropped and detect(kept) is None:  # A wrapped model without its adapter.
        dialect = None
    return Renaming(source, folder, dialect, stated, companions, keys, dropped, unwanted.modules)


def _drop_other_adapters(renaming: Renaming, wanted: str | None) -> Renaming:
    owners = {key: split_key(key, renaming.method).adapter for key in renaming.keys}
    choose_name(renaming.source, owners.values(), wanted)
    others = {key: owner for key, owner in owners.items() if wanted and owner not in (None, wanted)}
    return renaming.leave_out({key: f"belongs to the adapter {owner}" for key, owner in others.items()})


def trace_origins(outputs: Mapping[str, TensorRef], inputs: Mapping[str, TensorRef]) -> list[tuple[str, str]]:
    """Each pair of an input key and an output key that is a view of it."""
    keys = {id(tensor): key for key, tensor in inputs.items()}

    def find_sources(tensor: TensorRef) -> Iterator[str]:
        if id(tensor) in keys:
            yield keys[id(tensor)]
        else:
            for parent in tensor.parents:
                yield from find_sources(parent)

    return list(dict.fromkeys((old, new) for new, tensor in outputs.items() for old in find_sources(tensor)))


def _change_wrapping(renaming: Renaming, wrap: bool) -> Renaming:
    parsed = {key: split_key(key, renaming.method) for key in renaming.keys.values()}
    adapted = {key.owner for key in parsed.values() if key.adapts}
    stated = renaming.stated
    if wrap and not adapted and not (stated and stated.values.get("target_modules")):
        raise UsageError(
            f"{renaming.source.label} has no adapter tensors to show which modules --wrap is for",
            hint="Pass an adapter_config.json with --config; its target_modules are wrapped.",
        )

    def is_target(module: str) -> bool:
        if adapted or stated is None:
            return module in adapted
        if stated.values["target_modules"] == "all-linear":
            raise UsageError(
                f"{stated.label}: all-linear does not say which modules --wrap is for",
                hint="List them in target_modules, as peft does when it saves.",
            )
        return stated.targets(module)

    def change_key(key: str) -> str:
        segments = key.split(".")
        if parsed[key].adapts:  # peft tells its targeted parameters apart by these levels.
            return key
        if not wrap:
            return ".".join(segment for segment in segments if segment != "base_layer")
        if "base_layer" in segments:
            return key
        module = next((name for name in parents(key) if is_target(unwrapped(name))), None)
        return key if module is None else f"{module}.base_layer{key[len(module) :]}"

    changed = renaming.rename_keys(change_key)
    if changed.keys == renaming.keys:
        raise InputError(
            f"{renaming.source.label}: {'--wrap' if wrap else '--unwrap'} matches no tensor",
            code=Code.UNUSED_PATTERN,
            hint="`inspect --keys` lists the keys.",
        )
    return changed


def read_opaque(renaming: Renaming, settings: RemapSettings) -> tuple[Renaming, Adapter]:
    """Give an adapter of any method the keys that peft saves, and read from those only what they are for."""
    method, updates, saved = renaming.method, dict[str, Update](), {}
    renaming = _drop_other_adapters(renaming, settings.reading.adapter_name)
    originals = [old for old, new in renaming.keys.items() if parse_key(new).part == "original"]
    renaming = renaming.leave_out(dict.fromkeys(originals, "the frozen original of a saved module"))
    renaming = renaming.rename_keys(lambda key: split_key(key, method).standard)
    reading = renaming.follow_config(replace(settings.reading, adapter_name=None))
    adapter = PEFT.read(renaming.make_checkpoint(), reading)
    packed = (Code.MISMATCHED_FACTORS, Code.CONFIG_MISMATCH) if adapter.config.get("use_bdlora") else ()
    require_sound(adapter, allow=(*_NOT_ABOUT_NAMES, *packed))
    tensors = {old: tensor for file in renaming.files for old, tensor in file.tensors.items()}
    for old, key in renaming.keys.items():
        if (parsed := split_key(key, method)).adapts:
            updates[parsed.owner] = Opaque(sources=(key,))
        elif parsed.owner:
            saved[parsed.owner] = SavedTensor(tensors[old], key)
    if sum(f"{PEFT_PREFIX}{name}.base_layer.weight" in adapter.checkpoint.tensors for name in updates) > 4:
        raise make_whole_model_error(adapter)
    config = renaming.stated.values if renaming.stated else {}
    return renaming, replace(adapter, updates=updates, saved=saved, config=config, is_opaque=True)


def follow_opaque(renaming: Renaming, before: Adapter, after: Fitted) -> Renaming:
    """Move each key with its module, from where `before` has that to where it has been fitted."""
    names = ([*(f"{name}.weight" for name in one.updates), *one.saved] for one in (before, after.adapter))
    moves = {old: new for old, new in zip(*names, strict=True) if old != new}

    def rename(key: str) -> str:
        parsed = split_key(key, renaming.method)
        if (old := f"{parsed.owner}.weight" if parsed.adapts else parsed.owner) not in moves:
            return key
        ending = key.removeprefix(PEFT_PREFIX).split(".")[old.count(".") :]
        return PEFT_PREFIX + ".".join(moves[old].split(".")[:-1] + ending)

    config = renaming.stated and PeftConfig(after.adapter.config, renaming.stated.label)
    return replace(renaming.rename_keys(rename), restated=config, fitted=after.options)


def follow_stored_names(renaming: Renaming, settings: RemapSettings) -> Renaming:
    """Give a plain model the keys of the base's files. A head that the base lacks keeps its name."""
    model = Adapter(renaming.make_checkpoint(), PEFT)
    base = outline_base(settings.open_base(model).stored)
    shapes = {unwrapped(key): tensor.shape for key, tensor in model.checkpoint.tensors.items()}
    wanted = [name for name in shapes if not is_head(name) or base.shape(base.memory_name(name)) is not None]
    found = base.find({name: shapes[name].__eq__ for name in wanted})
    for name in wanted:
        if name not in found.names:
            found.faults.append(Fault(Code.UNMATCHED, name, "is not in the base"))
        elif (shape := base.shape(found.names[name]) or ()) != shapes[name]:
            cause = f"is {list(shape)} in the base"
            found.faults.append(Fault(Code.SHAPE_MISMATCH, name, cause, blames_base=True))
    require_sound(model, found.faults, base.label)
    names = {name: found.names.get(name, name) for name in shapes}
    result = renaming.rename_keys(lambda key: base.stored.get(name := names[unwrapped(key)], name))
    return replace(result, fitted=WriteOptions(base=base))


def settle_scale(renaming: Renaming, settings: RemapSettings) -> Renaming:
    """Fold the scale or make a config under the old keys, where the output needs that."""
    source, writing = renaming.source, settings.writing
    folds = writing.fold_scale or (writing.single_file and renaming.stated)
    if not folds and settings.reading.alpha is None:
        return renaming
    adapter = PEFT.read(source, settings.reading)
    if adapter.method not in ("LORA", "LOHA", "LOKR") and not writing.fold_scale:
        return renaming
    require_sound(adapter, allow=_NOT_ABOUT_NAMES)
    spelled = PEFT.write(adapter, writing)
    folded = {old: spelled.tensors[new] for old, new in trace_origins(spelled.tensors, source.tensors)}
    source = replace(source, tensors=source.tensors | folded, metadata=source.metadata | {**spelled.metadata})
    return replace(renaming, source=source, restated=PeftConfig(spelled.config, source.label))


def make_whole_model_error(adapter: Adapter) -> InputError:
    return InputError(
        f"{adapter.label} is a whole model with an adapter inside it",
        code=Code.WRAPPED_MODEL,
        hint="`adapterctl extract` writes the adapter, and with --base-out the base. To keep it whole and "
        "change only its keys, give a rule such as --unwrap or --strip-prefix.",
    )


def list_harms(renaming: Renaming, result: Checkpoint, options: ReadOptions) -> list[str]:
    """Say what the user's rules, which are followed to the letter, do to an adapter's meaning."""
    if renaming.dialect is None or renaming.method not in KINDS:
        return []
    dialect, stated = detect(result), renaming.restated or renaming.stated
    before = replace(options, alpha=None, config=stated.values) if stated else options
    after = renaming.follow_config(before) if stated and dialect and dialect.loaded_by_peft else ReadOptions()
    try:
        old = renaming.dialect.read(renaming.source, before)
        if dialect is None:
            return ["no known adapter dialect has the new keys, so no loader will read them"]
        new = dialect.read(replace(result, folder=None, label="the output"), after)
    except AdapterctlError:  # Rules also serve files that cannot be read as one adapter.
        return []
    return _compare_readings(old, new, renaming.list_scales(old))


def _compare_readings(old: Adapter, new: Adapter, scales: Mapping[str | None, float | None]) -> list[str]:
    known = {fault.code for fault in old.faults} & {*_NOT_ABOUT_NAMES, Code.NO_ALPHA, Code.UNKNOWN_FIELD}
    faults = [fault for fault in new.faults if fault.code not in known]
    warnings = [
        f"in the output, {finding.message}" + "".join(f" ({text})" for text in finding.details[:1])
        for finding in explain(new, faults)
        if not (new.holds_base and finding.code == Code.WRAPPED_KEYS)
    ]
    changed = [
        module
        for module, update in new.updates.items()
        if any(f"{scales.get(key) or 0:.6g}" != f"{update.scale or 0:.6g}" for key in update.sources)
    ]
    if changed and Code.NO_ALPHA not in known:
        warnings.append(
            f"read as {new.dialect.name}, the new keys give {counted(len(changed), 'module')} another scale; "
            "pass --fold-scale or --to to keep the old one"
        )
    return warnings


def drop_frozen(renaming: Renaming, settings: RemapSettings) -> Renaming:
    """Leave out the tensors that an adapter saved whole although training never changed them."""
    adapter = read_adapter(renaming.make_checkpoint(), renaming.follow_config(settings.reading))
    if adapter.holds_base:
        raise make_whole_model_error(adapter)
    frozen: set[str] = set()
    for binding in bind_everywhere(adapter, settings.open_base(adapter)):
        base = binding.base
        require_sound(adapter, binding.faults, base.label, allow=(Code.MISSING_BIAS,))
        grown = _list_grown_tables(binding, base)
        dropped = _keep_whole_groups(binding.copies_of_base() | grown.keys(), binding)
        frozen |= dropped
        if rows := [grown[key] for key in dropped & grown.keys()]:
            note(
                Code.VOCABULARY_RESIZED,
                f"the added tokens' rows remain as trainable tokens; resize the base to {rows[0]:,} tokens "
                "before peft loads the result, which `adapterctl merge` does by itself",
            )
    keys = [old for old, new in renaming.keys.items() if new in frozen]
    size = sum(file.tensors[key].nbytes for file in renaming.files for key in keys if key in file.tensors)
    note(Code.FROZEN_DROPPED, f"--drop-frozen removes {counted(len(keys), 'tensor')} ({human_size(size)})")
    result = renaming.leave_out(dict.fromkeys(keys, "equal to the base's own"))
    return replace(result, dropped=[*renaming.dropped, *keys])


def _list_grown_tables(binding: Binding, base: Part) -> dict[str, int]:
    """The saved tables whose old rows are the base's, and whose new rows trainable tokens all replace."""
    grown = {}
    for name, saved in binding.saved.items():
        own, table = base.all_tensors.get(name), saved.tensor
        if saved.role != "base" or own is None or table.rows <= own.rows or not own.dtype.is_float:
            continue
        group = base.list_tied(name)
        replaced = {i for n, p in binding.placements if n in group for i in p.update.token_indices or ()}
        if replaced.issuperset(range(own.rows, table.rows)) and has_same_bytes(
            views.take_rows(table, 0, own.rows), views.cast(own, table.dtype)
        ):
            grown[saved.source] = table.rows
    resized = sum(s.tensor.rows != base.all_tensors.get(n, s.tensor).rows for n, s in binding.saved.items())
    return grown if len(grown) == resized else {}


def _keep_whole_groups(equal: set[str], binding: Binding) -> set[str]:
    """Of the `equal` keys, those that a loader does not miss."""
    adapter, base, needed = binding.adapter, binding.base, set()
    config, modules = PeftConfig(adapter.config, adapter.label), defaultdict(set)
    for name, saved in adapter.saved.items():
        if saved.role == "module" and not saved.companion:  # peft loads all of a saved module, or fails.
            modules[config.saved_module(name)].add(saved.source)
        if adapter.config.get("task_type") in HEAD_TASKS and is_head(name):  # It always loads their heads.
            needed.add(saved.source)
    groups = list(modules.values())
    updated = {name for name, _ in binding.placements}
    for name, saved in binding.saved.items():
        tied = base.list_tied(name)
        groups.append({binding.saved[member].source for member in tied if member in binding.saved})
        if saved.role == "module" and len(tied) > 1 and not updated.isdisjoint(tied):
            needed.add(saved.source)  # The copy is what keeps its twin's update away from it.
    dropped = equal - needed
    while partial := [group for group in groups if group & dropped and not group <= dropped]:
        dropped = dropped.difference(*partial)
    return dropped
