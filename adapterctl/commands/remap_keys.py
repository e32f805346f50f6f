"""`remap-keys`: make an adapter load where it must."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Annotated, Any

from adapterctl.checks.faults import LOST_BY_SHARDING, explain
from adapterctl.commands import options as shared
from adapterctl.commands.command import command
from adapterctl.commands.inputs import make_reader, require_diffusion
from adapterctl.commands.options import ADAPTER_FLAGS, Flag, Names, list_names
from adapterctl.commands.output import LibraryReport, make_destination, write_each, write_output
from adapterctl.containers.checkpoint import Checkpoint, Source
from adapterctl.containers.gguf_header import ORIGINAL_SHAPE, Header
from adapterctl.containers.sources import has_weights, list_library, open_in, spell_path
from adapterctl.dialects.dialect import Dialect, ReadOptions, Spelled, WriteOptions
from adapterctl.dialects.peft.config import PeftConfig, for_version, parse_version
from adapterctl.dialects.peft.reader import PEFT
from adapterctl.dialects.peft.writer import attach_config
from adapterctl.dialects.registry import DIALECTS, WRITABLE, detect, read_adapter
from adapterctl.dialects.rules import Rules
from adapterctl.errors import AdapterctlError, Code, UsageError
from adapterctl.errors.findings import keep_log, note
from adapterctl.execution.destination import Destination
from adapterctl.models.model import Model
from adapterctl.plan.layouts import copy_model, write_gguf
from adapterctl.plan.plan import Plan, copy_step
from adapterctl.plan.side_files import carry_adapters, edit_header
from adapterctl.quantization import decode_base, list_formats
from adapterctl.storage.names import ADAPTER_CONFIG, MODEL_CONFIG
from adapterctl.storage.registry import open_file
from adapterctl.surgery.reader import Reader
from adapterctl.surgery.remap import Output, remap
from adapterctl.surgery.renaming import RemapSettings, Renaming, drop_frozen, rename_input
from adapterctl.surgery.verdict import NAMING, heed, heed_adapter
from adapterctl.tensors import TensorRef, views

_BY_HAND = "Renaming by hand"


@dataclass(frozen=True)
class RemapKeysOptions(shared.WriterOptions, shared.ReaderOptions):
    source: Annotated[Source, Flag("An adapter, a folder of adapters, or any checkpoint.", "SOURCE")]
    _: KW_ONLY
    base: shared.BaseModel = None
    to: Annotated[str | None, Flag("Convert to this dialect.", choices=WRITABLE)] = None
    fold_scale: Annotated[
        bool, Flag("Multiply each module's scale into B, so that alpha equals the rank.")
    ] = False
    drop_frozen: Annotated[
        bool, Flag("Leave out the tensors that were saved whole and are equal to the base's.")
    ] = False
    experts: Annotated[
        str | None,
        Flag("Store the updates of a mixture of experts in this layout.", choices=("fused", "per-expert")),
    ] = None
    peft_version: Annotated[
        str | None, Flag("Write a config that this release of peft loads.", "VERSION")
    ] = None
    strip_prefix: Annotated[
        str | None, Flag("Remove these leading segments of each key.", "PREFIX", _BY_HAND)
    ] = None
    add_prefix: Annotated[
        str | None,
        Flag("Put these segments before every key, or in the place of --strip-prefix.", "PREFIX", _BY_HAND),
    ] = None
    rename: Annotated[
        Names | dict[str, str], Flag("Replace every match in each key.", "REGEX=TEXT", _BY_HAND, repeats=True)
    ] = ()
    rules: Annotated[Source | None, Flag("Apply the steps in this JSON or YAML file.", "FILE", _BY_HAND)] = (
        None
    )
    unwrap: Annotated[bool, Flag("Rename X.base_layer.weight to X.weight.", panel=_BY_HAND)] = False
    wrap: Annotated[
        bool, Flag("Rename X.weight to X.base_layer.weight, where X is a target.", panel=_BY_HAND)
    ] = False
    set_header: Annotated[
        Names | dict[str, str], Flag("Set this entry of the header.", "KEY=VALUE", _BY_HAND, repeats=True)
    ] = ()
    drop_header: Annotated[
        Names, Flag("Remove the header's entries that match.", "GLOB", _BY_HAND, repeats=True)
    ] = ()
    dtype: shared.Dtype = None
    max_shard_size: shared.MaxShardSize = None

    def validate(self) -> None:
        if self.wrap and self.unwrap:
            raise UsageError("--wrap and --unwrap undo each other", hint="Use one of them.")
        for key, text in _parse_entries(self.set_header).items():
            if re.search(r"[\ud800-\udfff]", key + text):  # No loader would open such a header.
                raise UsageError(f"--set-header {key!a} is not UTF-8", hint="Pass the text in that encoding.")


def _parse_entries(given: Names | dict[str, str]) -> dict[str, str]:
    if isinstance(given, dict):
        return {str(key): str(text) for key, text in given.items()}
    pairs = [entry.partition("=") for entry in list_names(given)]
    if odd := ["".join(pair) for pair in pairs if not (pair[0] and pair[1])]:
        raise UsageError(f"--set-header {odd[0]} is not an entry", hint="Write it as modelspec.title=Ink.")
    return {key: text for key, _, text in pairs}


_NUMBER = re.compile(r"(?<![^._])\d+(?![^._])")
_ADAPTER_FILE = re.compile(r"(adapter_model|adapters|pytorch_lora_weights)\.")
_TRAINING_STATE = re.compile(r"\..*|checkpoint-\d+|global_step.*|(pytorch_model|optimizer)(_fsdp)?(_\d+)?")


@dataclass
class KeyChange:
    old: str
    """A key of the input. Where it stands for several, each layer number is `*`."""
    new: str
    """The key of the output that it goes into."""
    count: int
    """The number of keys that changed in this way."""


@dataclass
class ConfigChange:
    field: str
    """The name of the field in adapter_config.json."""
    old: Any
    """Its value in the input, or null if it had none."""
    new: Any
    """Its value in the output, or null if it has none."""


@dataclass
class Remapped:
    """One adapter or model."""

    path: str
    """Where it was read from."""
    folder: str = ""
    """Its subfolder in the output."""
    dialect: str | None = None
    """The input's dialect, or null for a plain model."""
    to: str | None = None
    """The output's dialect, or null for a plain model."""
    base: str | None = None
    """The base that its names were matched to, if any."""
    tensors_read: int = 0
    """The number of tensors in the input and its companion files."""
    tensors_written: int = 0
    """The number of tensors in the output."""
    renamed: int = 0
    """The number of input tensors whose key changed."""
    recomputed: int = 0
    """The number of output tensors that are not plain copies: scaled, transposed, joined, cast or new."""
    changes: list[KeyChange] = field(default_factory=list)
    """The keys that changed, grouped over layers."""
    config_changes: list[ConfigChange] = field(default_factory=list)
    """The fields of the config that changed."""
    left_out: dict[str, str] = field(default_factory=dict)
    """The input tensors that the output lacks, each with the reason."""


@dataclass(kw_only=True)
class RemapReport(LibraryReport):
    inputs: list[Remapped] = field(default_factory=list)
    """One entry for each input. A folder with a subfolder for each named adapter gives several."""


@command(RemapKeysOptions)
def remap_keys(options: RemapKeysOptions) -> RemapReport:
    """Repair `source`'s keys, rename them by rules, or convert it to the dialect `to`."""
    if members := list_library(options.source, options.revision):
        return write_each(RemapReport(), members, options, _remap_one, "source")
    return _remap_one(options)


def _remap_one(options: RemapKeysOptions) -> RemapReport:
    destination, rules = make_destination(options), _parse_rules(options)
    settings = _make_settings(options, destination, rules)
    members = _open_members(options.source, settings)
    reading = settings.options_for(next(iter(members.values())))
    settings = replace(settings, reading=replace(reading, one_of_several=len(members) > 1))

    wrap = options.wrap if options.wrap or options.unwrap else None
    renamings = [rename_input(source, folder, settings, rules, wrap) for folder, source in members.items()]
    rules.require_all_used(next((key for one in members.values() for key in one.tensors), "a.b.weight"))
    settings.selection.require_all_used()
    if options.drop_frozen:
        renamings = [drop_frozen(renaming, settings) for renaming in renamings]
    settings = _heed_inputs(renamings, settings)
    outputs = remap(renamings, settings)
    reading.reweighting.require_all_used()
    _refuse_idle_flags(options, reading, outputs)
    if destination.is_file and len(outputs) > 1:
        raise UsageError(
            f"{options.source} holds {len(members)} adapters, and {destination.label} names one file",
            code=Code.ADAPTER_NAME,
            details=[name.rstrip("/") or "default" for name in members],
            hint="Pick one with --adapter-name, or name a folder with -o.",
        )

    bases = [base.checkpoint for output in outputs for base in output.bases]
    plan = destination.start_plan([*members.values(), *bases])
    inputs = [one for output in outputs for one in _add_output(plan, output, settings)]
    edit_header(plan, _parse_entries(options.set_header), list_names(options.drop_header))
    return write_output(RemapReport(inputs=inputs), plan, destination)


def _heed_inputs(renamings: list[Renaming], settings: RemapSettings) -> RemapSettings:
    """Log what `check` would say. Names that the adapter's own base shows to be wrong are repaired by it."""
    is_free = not (settings.by_hand or settings.base)
    repairs = NAMING if is_free else (*NAMING, Code.UNMATCHED, Code.SHAPE_MISMATCH, Code.AMBIGUOUS_BINDING)
    for renaming in (one for one in renamings if one.dialect):
        adapter = None
        with contextlib.suppress(AdapterctlError), keep_log():  # Rules may be what makes it readable.
            adapter = settings.read(renaming.source)
        if adapter and len(renamings) == 1:
            settings.require_alpha_used([adapter])
        heed(one for one in (explain(adapter) if adapter else ()) if one.code in LOST_BY_SHARDING)
        misnamed = {finding.code for finding in heed_adapter(adapter, repairs)} if adapter else set()
        if adapter and misnamed and is_free and (settings.to or PEFT).loaded_by_peft:
            note(Code.INPUT_CHOSEN, f"the base is {adapter.base_model}, which the adapter's config names")
            experts = settings.experts or ("fused" if Code.OLD_ORIENTATION in misnamed else None)
            settings = replace(settings, base=adapter.base_model, experts=experts)
    return settings


def _refuse_idle_flags(options: RemapKeysOptions, reading: ReadOptions, outputs: list[Output]) -> None:
    models = [output.model for output in outputs if output.model]
    if not models:
        options.refuse_flags(["max_shard_size"], "an adapter is written as one file")
    elif not any(output.to for output in outputs):
        options.refuse_flags(ADAPTER_FLAGS, f"{models[0].label} is a whole model")
        options.refuse_flags([] if options.wrap else ["adapter_name"], f"{models[0].label} holds no adapter")
    if not any(output.to and output.to.for_diffusion for output in outputs):
        sources = [one.source for output in outputs for one, _ in output.inputs if one.dialect]
        require_diffusion(options, (read_adapter(source, reading) for source in sources))
    quantized = (one for one in models if not one.header and list_formats(decode_base(Model.of(one).stored)))
    if options.dtype and (packed := next(quantized, None)):  # A GGUF model has its own refusal.
        raise UsageError(
            f"{packed.label} is quantized, and --dtype would cast its scales and not its weights",
            code=Code.QUANTIZED_BASE,
            hint="Leave out --dtype.",
        )


def _parse_rules(options: RemapKeysOptions) -> Rules:
    rules = Rules()
    if options.rules is not None:
        rules.add_file(open_file(spell_path(options.rules)))
    lists = {name: getattr(options, name) for name in ("rename", "include", "exclude")}
    step = {name: given if isinstance(given, dict) else list_names(given) for name, given in lists.items()}
    rules.add_step(step | {"strip_prefix": options.strip_prefix, "add_prefix": options.add_prefix})
    return rules


def _make_settings(options: RemapKeysOptions, destination: Destination, rules: Rules) -> RemapSettings:
    to, version = _choose_dialect(options.to, destination), parse_version(options.peft_version)
    if version and (destination.is_file or (to and not to.loaded_by_peft)):
        raise UsageError(
            "--peft-version rewrites adapter_config.json, which only a PEFT folder has",
            hint="Drop it, or write a folder with --to peft.",
        )
    only_header = (options.set_header or options.drop_header) and not (to or options.base or version)
    return RemapSettings(
        **vars(make_reader(replace(options, include=rules.include, exclude=rules.exclude))),
        writing=WriteOptions(destination.is_file, options.fold_scale),
        to=to,
        experts=options.experts,
        peft_version=version,
        by_hand=bool(rules.rules or options.wrap or options.unwrap or only_header),
    )


def _choose_dialect(name: str | None, destination: Destination) -> Dialect | None:
    path = destination.label.lower()
    by_suffix = next((d for d in DIALECTS.values() if d.own_suffix and path.endswith(d.own_suffix)), None)
    to = DIALECTS[name] if name else None
    if to and destination.is_file and (to.needs_folder or by_suffix is not (to if to.own_suffix else None)):
        wanted = "a folder" if to.needs_folder else f"a folder or a {to.own_suffix or '.safetensors'} file"
        raise UsageError(
            f"{destination.label} cannot hold the dialect {name}", hint=f"Name {wanted} with -o."
        )
    return by_suffix or to


def _open_members(source: Source, reader: Reader) -> dict[str, Checkpoint]:
    """Open each named adapter of a folder, by its place in the output."""
    folder, file_name, _ = reader.locate_step(source)
    is_one = file_name or reader.reading.adapter_name or folder.has("model_index.json")
    inner = {
        f"{name}/": checkpoint
        for name in ([] if is_one else folder.folders())
        if not _TRAINING_STATE.fullmatch(name)
        and _holds_one_adapter(folder.sub(name).files())
        and detect(checkpoint := open_in(folder.sub(name)))
    }
    if inner and any(map(_ADAPTER_FILE.match, folder.files())):  # peft keeps `default` in the folder itself.
        return {"": open_in(folder)} | inner
    if inner and not (folder.has(MODEL_CONFIG) and has_weights(folder)):
        return inner
    return {"": reader.open_checkpoint(source)}


def _holds_one_adapter(names: list[str]) -> bool:
    lone = sum(name.endswith(".safetensors") for name in names) == 1 and MODEL_CONFIG not in names
    return lone or ADAPTER_CONFIG in names or any(map(_ADAPTER_FILE.match, names))


def _add_output(plan: Plan, output: Output, settings: RemapSettings) -> list[Remapped]:
    """Add an output's files to `plan`, and describe each of its inputs. The first gets the totals."""
    entries = [_describe_input(renaming, pairs, output) for renaming, pairs in output.inputs]
    entry, renaming, model = entries[0], output.inputs[0][0], output.model
    entry.base, entry.tensors_written = output.base_label, len(model.tensors) if model else 0
    if model and model.header and settings.to and settings.to.own_suffix:
        if plan.dtype or plan.max_shard_size:
            raise UsageError(
                "--dtype and --max-shard-size do not apply to a GGUF model",
                hint="llama-quantize changes its types, and llama-gguf-split splits it.",
            )
        _add_gguf(plan, model.header, renaming.keys)
    elif model:
        config = (model.read_side_json(MODEL_CONFIG) if model.owns_folder else None) or {}
        copy_model(plan, model, model.tensors, config, output.folder)
        dtypes = (tensor.dtype for tensor in model.tensors.values() if tensor.dtype.is_float)
        entry.recomputed = sum(plan.dtype not in (None, dtype) for dtype in dtypes)
    for part, spelled in output.files.items():
        entry.config_changes += _finish_config(spelled, renaming, settings)
        tensors = _add_spelled(plan, spelled, output.folder + part)
        entry.tensors_written += len(tensors)
        entry.recomputed += sum(tensor.spans() is None for tensor in tensors)
    if not model:
        carry_adapters(plan, [one.source for one, _ in output.inputs], output.folder)
    return entries


def _add_spelled(plan: Plan, spelled: Spelled, folder: str) -> list[TensorRef]:
    """Add an adapter's files to `plan`, and return their tensors."""

    def cast(tensors: dict[str, TensorRef]) -> dict[str, TensorRef]:
        # A scalar is an alpha, which 16 bits could round.
        floats = {key: tensor for key, tensor in tensors.items() if tensor.dtype.is_float and tensor.shape}
        return tensors | {key: views.cast(tensor, plan.dtype) for key, tensor in floats.items() if plan.dtype}

    own, companions = cast(spelled.tensors), {name: cast(file) for name, file in spelled.companions.items()}
    if own:
        plan.add_adapter(replace(spelled, tensors=own, companions=companions), folder=folder)
    else:
        plan.add_files(spelled.side_files, folder)
    return [tensor for file in (own, *companions.values()) for tensor in file.values()]


def _add_gguf(plan: Plan, header: Header, keys: dict[str, str]) -> None:
    renamed = {ORIGINAL_SHAPE + old: ORIGINAL_SHAPE + new for old, new in keys.items()}
    entries = {renamed.get(key, key): entry for key, entry in header.entries.items()}
    write_gguf(plan, [copy_step(new, header.stored[old]) for old, new in keys.items()], entries)


def _finish_config(spelled: Spelled, renaming: Renaming, settings: RemapSettings) -> list[ConfigChange]:
    """Rewrite a PEFT config for `--peft-version`, and compare it with the input's."""
    if "peft_type" not in spelled.config:
        return []
    if settings.peft_version:
        config = PeftConfig(spelled.config, renaming.source.label)
        attach_config(spelled, for_version(config, settings.peft_version, settings.reading.ignore_fields))
    old, new = renaming.stated.values if renaming.stated else {}, spelled.config
    return [
        ConfigChange(name, old.get(name), new.get(name))
        for name in (old and old | new)
        if name not in new or (old.get(name) or None) != (new.get(name) or None)
    ]


def _describe_input(renaming: Renaming, pairs: list[tuple[str, str]], output: Output) -> Remapped:
    changed = [(old, new) for old, new in pairs if old != new]
    return Remapped(
        path=renaming.source.label,
        folder=output.folder,
        dialect=renaming.dialect.name if renaming.dialect else None,
        to=output.to.name if output.to else None,
        tensors_read=sum(len(file.tensors) for file in renaming.files),
        renamed=len({old for old, _ in changed}),
        changes=_group_changes(changed),
        left_out=dict.fromkeys(renaming.dropped, "left out on request") | renaming.others,
    )


def _group_changes(pairs: Iterable[tuple[str, str]]) -> list[KeyChange]:
    """Group pairs of an old and a new key over the layers."""
    groups: dict[tuple[str, str], list[tuple[str, str]]] = defaultdict(list)
    for old, new in pairs:
        groups[_NUMBER.sub("*", old), _NUMBER.sub("*", new)].append((old, new))
    changes = []
    for patterns, members in groups.items():
        # A pattern would hide a change of the numbers themselves.
        if len(members) == 1 or patterns[0] == patterns[1]:
            changes += [KeyChange(*pair, 1) for pair in members]
        else:
            changes.append(KeyChange(*patterns, len(members)))
    return changes
