"""An adapter and its base, taken apart from a training checkpoint that holds both."""

import contextlib
import copy
import re
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter, Fault, base_tensors, is_whole_model, without_base
from adapterctl.adapters.names import parents
from adapterctl.architectures.configs import text_configs
from adapterctl.architectures.part import Part
from adapterctl.checks.faults import require_sound
from adapterctl.containers.checkpoint import Checkpoint, find_main_dtype
from adapterctl.containers.sources import locate
from adapterctl.dialects.dialect import WriteOptions
from adapterctl.dialects.peft.companions import LLAVA_NAME
from adapterctl.dialects.peft.keys import adapter_names, parse_key
from adapterctl.dialects.peft.reader import PEFT
from adapterctl.dialects.registry import read_adapter
from adapterctl.errors import Code, InputError
from adapterctl.errors.findings import doubt, note, warn
from adapterctl.execution.destination import Destination
from adapterctl.models.model import Model, open_inner_base, open_local_base
from adapterctl.plan.layouts import write_model
from adapterctl.plan.plan import Plan, copy_step
from adapterctl.quantization.codecs.bitsandbytes import ROW_SCALES
from adapterctl.storage.files import Folder, InputFile
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.storage.text import as_flag, as_number
from adapterctl.surgery.reader import Reader
from adapterctl.tensors import has_same_bytes
from adapterctl.tensors.views import has_same_values
from adapterctl.text import counted, first_few

_FOLDER_NAME = re.compile(r"[\w+@=, -]{1,200}")
_TABLE = re.compile(r"embed(dings?|_tokens|_in|_positions)?$|(^|\.)(wte|wpe|shared)$")


def read_adapters(checkpoint: Checkpoint, reader: Reader) -> list[Adapter]:
    """Read every adapter in a checkpoint, or the one that is named, and refuse one that is not sound."""
    names, reading = adapter_names(checkpoint.tensors), reader.reading
    options = [reading]
    if len(names) > 1 and reading.adapter_name is None:
        if odd := [name for name in names if not _FOLDER_NAME.fullmatch(name)]:
            raise InputError(
                f"{checkpoint.label} holds an adapter whose name cannot be a folder's",
                code=Code.ADAPTER_NAME,
                details=odd,
                hint="Extract them one at a time, with --adapter-name.",
            )
        options = [replace(reading, adapter_name=name, one_of_several=True) for name in names]
    adapters = [read_adapter(checkpoint, each, reader.selection) for each in options]
    reader.selection.require_all_used()
    for adapter in adapters:
        # These faults stop a merge, but the config that causes them is written out again.
        kept_as_is = bool(adapter.updates) and not adapter.config.get("enable_lora")
        _check_against_own_base(adapter)
        require_sound(adapter, allow=[Code.RESIDUAL_BASE, *([Code.NOT_MERGEABLE] if kept_as_is else [])])
        if not adapter.updates:
            require_sound(adapter, [Fault(Code.NO_TENSORS, adapter.label)])
    return adapters


def _check_against_own_base(adapter: Adapter) -> None:
    """Mark embeddings, which loralib leaves unmarked, and find pieces of shards among the factors."""
    for module, update in adapter.loras().items():
        saved = adapter.saved.get(f"{module}.weight")
        if not adapter.dialect.marks_layers and _TABLE.search(module):
            adapter.updates[module] = replace(update, embedding=True)
        if saved is None or not saved.tensor.dtype.is_float or 1 in saved.tensor.shape[:2]:
            continue  # Packed 4-bit weights are one column, in any storage type.
        shape = saved.tensor.shape
        if not update.fits(shape) and not update.fits(shape[::-1]):
            cause = f"updates a weight of {list(update.shape)}, and the one beside it is {list(shape)}"
            adapter.add_fault(Code.MISMATCHED_FACTORS, module, cause)


def remove_base(whole: Adapter, bias: str | None, base: Model | None) -> Adapter:
    """Take the base out of an adapter, but for the tensors that differ from those of `base`."""
    adapter = without_base(whole, bias, find_changed_tensors(whole, base))
    if bias:
        adapter.config = {**adapter.config, "bias": bias}
    if base is not None:
        adapter.config = {**adapter.config, "base_model_name_or_path": adapter.base_model or base.label}
    trained = [name for name, saved in adapter.saved.items() if saved.role == "base" and not saved.companion]
    # LLaVA's text-only base has no projector, and its loader reads all such tensors from a file of their own.
    if any("mm_projector" in name.split(".") for name in trained):
        adapter.saved |= {name: replace(adapter.saved[name], companion=LLAVA_NAME) for name in trained}
    return adapter


def add_separated(plan: Plan, adapter: Adapter, whole: Adapter, folder: str) -> None:
    modules = None
    if whole.holds_base:
        modules = frozenset(module for name in base_tensors(whole) for module in parents(name))
    spelled = PEFT.write(adapter, WriteOptions(plan.single_file, base_modules=modules))
    prefix = f"{folder}/" if folder else ""
    plan.add_adapter(spelled, dtype=plan.dtype, folder=prefix)
    if LLAVA_NAME in spelled.companions and (config := _find_model_config(whole.checkpoint.folder)):
        plan.add_files({MODEL_CONFIG: config}, prefix)


def _find_model_config(folder: Folder | None) -> InputFile | None:
    """Find config.json, which LLaVA writes at the end of the run, above the folders of the steps."""
    places = [folder, folder.parent if folder and folder.name.startswith("checkpoint-") else None]
    return next((place.file(MODEL_CONFIG) for place in places if place and place.has(MODEL_CONFIG)), None)


def explain_left_out(
    read: list[Adapter], used: set[str], bias: str | None, base: Model | None
) -> dict[str, str]:
    """Give the reason for each tensor that is neither used nor the frozen base's."""
    skipped = {key: why for adapter in read for key, why in adapter.skipped.items()}
    # The others skip a tensor only because it is not theirs, so its own adapter's reason stands.
    skipped |= {key: why for a in read for key, why in a.skipped.items() if parse_key(key).adapter == a.name}
    trainable = read[0].checkpoint.trainable
    alone = trainable is None and not is_whole_model(read[0])
    unused = [saved.source for saved in read[0].saved.values() if saved.source not in used]
    if biases := [source for source in unused if alone or source in (trainable or ())]:
        count, names = counted(len(biases), "trained tensor"), ", ".join(first_few(biases, 2))
        warn(Code.TENSORS_LEFT_OUT, f"--bias {bias} leaves out {count}: {names}")
    if not alone:
        note_if_assumed_frozen(read[0], base)
    return {k: why for k, why in skipped.items() if k not in used} | dict.fromkeys(biases, f"--bias {bias}")


def note_if_assumed_frozen(whole: Adapter, base: Model | None) -> None:
    if whole.checkpoint.trainable is None and base is None:
        note(
            Code.BASE_ASSUMED_FROZEN,
            "the input does not record what was trained, so the base's own tensors count as frozen; "
            "with --base, those that changed are found and kept",
        )


def find_changed_tensors(adapter: Adapter, original: Model | None) -> set[str]:
    """The base's tensors in `adapter` that differ from `original`'s; without that, the resized embeddings."""
    if not is_whole_model(adapter):
        return set()
    if original is None:
        return _find_resized_tables(adapter)
    base = original.decoded
    # A quantized weight cannot have been trained, and its scales are named after it.
    own = {
        name: saved.tensor
        for name, saved in adapter.saved.items()
        if saved.role == "base"
        and saved.tensor.dtype.is_float
        and ".weight." not in name
        and not name.endswith(ROW_SCALES)
    }
    found = base.find({name: tensor.shape.__eq__ for name, tensor in own.items()}).names
    if 2 * len(found) < len(own):
        raise InputError(
            f"{original.label} has only {len(found):,} of the {len(own):,} base tensors in {adapter.label}",
            code=Code.UNMATCHED,
            details=[name for name in own if name not in found],
            hint="It is another model, or has other names in its files. `adapterctl inspect --keys` lists "
            "them; without --base, nothing is compared.",
        )
    changed = {
        name
        for name, tensor in own.items()
        if found.get(name) not in base.stored
        or not has_same_values(tensor, base.all_tensors[base.stored[found[name]]])
    }
    under = changed & {f"{module}.weight" for module in adapter.updates}
    is_merged = adapter.dialect.may_be_merged
    if under:
        outcome = (
            "They are not kept, since loralib adds the update to them in eval mode."
            if is_merged
            else "They are kept whole. Check that this is the base it was trained on."
        )
        warn(
            Code.BASE_DIFFERS,
            f"{counted(len(under), 'weight')} under the factors differ from those of {original.label}: "
            f"{', '.join(first_few(sorted(under), 2))}. {outcome}",
        )
    return changed - under if is_merged else changed


def _find_resized_tables(adapter: Adapter) -> set[str]:
    """Find the tables whose size differs from that of the named base, if that is on this machine."""
    named = open_local_base(adapter, needs_weights=False)
    if named is None or named.is_pipeline:
        return set()
    config = named.stored.config
    base = open_inner_base(adapter, config).stored
    sizes = {as_number(part.get("vocab_size")) for part in text_configs(config)} - {None}
    tables = base.architecture.embeddings[:1]
    if not tables or not sizes or base.tensors[tables[0]].rows in sizes:
        return set()
    return {*tables, f"{base.architecture.head}.weight", f"{base.architecture.head}.bias"}


def plan_base(adapter: Adapter, original: Model | None, destination: Destination) -> Plan:
    """Plan the base inside a whole wrapped model as a model of its own."""
    tensors = base_tensors(adapter)
    lacking = [module for module in adapter.updates if not {module, f"{module}.weight"} & tensors.keys()]
    if not is_whole_model(adapter) or len(lacking) == len(adapter.updates):
        raise InputError(
            f"{adapter.label} holds no base to write: its frozen weights were not saved",
            code=Code.NO_BASE,
            hint="Drop --base-out. The base is the model that training began from.",
        )
    inputs = [adapter.checkpoint, *([original.stored.checkpoint] if original else [])]
    around = _find_config(adapter, inputs)
    base = open_inner_base(adapter, copy.deepcopy(around.config)).stored
    _fit_to_config(base)
    dtype, usual = destination.dtype, find_main_dtype(base.tensors.values())
    # ZeRO gives trained tensors in float32, whatever the type of the rest.
    trainable = adapter.checkpoint.trainable or ()
    trained = {name for name, saved in adapter.saved.items() if saved.source in trainable}
    steps = [copy_step(n, t, dtype or (usual if n in trained else None)) for n, t in base.tensors.items()]
    plan = replace(destination, dtype=dtype or usual).start_plan(inputs)
    write_model(plan, around.checkpoint, steps, base.config, trained=inputs[:1])
    _doubt_base(adapter, base, destination)
    return plan


def _doubt_base(adapter: Adapter, base: Part, destination: Destination) -> None:
    if not base.config and not destination.is_file:
        doubt(
            Code.NO_CONFIG,
            f"no config.json lies beside {adapter.label}, so {destination.label} has none",
            "Name a model to take it from, with --base.",
        )
    if adapter.dialect.may_be_merged:
        doubt(
            Code.MAYBE_MERGED,
            f"loralib adds the update to the weights in eval mode, so {destination.label} may contain it",
            "Use the original base. `adapterctl check --base` tells whether they differ.",
        )
    packed = any(name.endswith(".weight") and not t.dtype.is_float for name, t in base.tensors.items())
    if packed and "quantization_config" not in base.config:
        doubt(
            Code.BAD_QUANTIZATION,
            f"{destination.label} would be quantized, and its config does not say how",
            "Add the run's quantization_config to the config.json beside the input.",
        )


def _find_config(adapter: Adapter, inputs: list[Checkpoint]) -> Part:
    """Open the first that has a config beside it: one of `inputs`, or the base that the adapter names."""
    for checkpoint in inputs:
        if (part := Model.of(replace(checkpoint, shards={}, metadata={}, header=None)).stored).config:
            return part
    folder = None
    with contextlib.suppress(InputError):
        folder = locate(adapter.base_model)[0] if adapter.base_model else None
    return Model.of(Checkpoint("", "", {}, folder)).stored


def _fit_to_config(base: Part) -> None:
    """Keep a tied weight once, as a model's files do, and make the config state the embedding's size."""
    configs = list(text_configs(base.config)) if base.config else []
    is_tied = any(as_flag(config.get("tie_word_embeddings")) for config in configs)
    for first, *others in (tie.members for tie in base.ties) if is_tied else ():
        for name in others:  # A state dict holds it under each of its names.
            if name in base.tensors and has_same_bytes(base.tensors[name], base.tensors[first]):
                del base.tensors[name]
    for config in (config for config in configs if "vocab_size" in config):
        for table in base.architecture.embeddings[:1]:
            config["vocab_size"] = base.tensors[table].rows
