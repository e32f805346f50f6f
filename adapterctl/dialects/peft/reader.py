"""The reader of peft's dialect: adapter files, live state dicts, and loralib's spelling of them."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter, SavedTensor
from adapterctl.adapters.kind import ModuleFault, Tensors
from adapterctl.adapters.kinds import KINDS, ROLES
from adapterctl.adapters.names import PEFT_PREFIX, unwrapped
from adapterctl.adapters.update import ParameterLora, Update
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import Dialect, ReadOptions
from adapterctl.dialects.peft.config import FIRST_RELEASE_OF, UNMERGEABLE_METHODS, PeftConfig
from adapterctl.dialects.peft.keys import (
    ATTENTION_OUTPUT,
    PARAMETER_ORDER,
    PROMPT_METHODS,
    Key,
    adapter_names,
    has_role,
    parse_key,
    spell_tensor_prefix,
    split_key,
)
from adapterctl.dialects.peft.writer import HEADER_CONFIG, write
from adapterctl.errors import Code, InputError
from adapterctl.errors.findings import note
from adapterctl.storage.files import Folder
from adapterctl.storage.names import ADAPTER_CONFIG
from adapterctl.storage.text import as_section, parse_json, read_leniently
from adapterctl.tensors import views

Parts = dict[str, str]
"""One module's keys, by role."""

_ADAPTER_TENSOR = re.compile(r"(^|\.)(lora|hada|lokr)[_.]")
_IN_PEFT_MODEL = re.compile(r"base_model\.(model\.|\w+$)")  # UniLoRA saves only what its layers share.
_TRAINING_AID = re.compile(r"velora|monteclora")
_OTHER_HEADS = ("sequence_summary", "logits_proj", "final_layer")
_HEADS = {
    "SEQ_CLS": ("score", "classifier"),
    "TOKEN_CLS": ("score", "classifier"),
    "QUESTION_ANS": ("qa_outputs",),
}


def recognises(checkpoint: Checkpoint) -> bool:
    return (
        any(has_role(key) or _is_prompt(key) for key in checkpoint.tensors)
        or HEADER_CONFIG in checkpoint.metadata
        or any(name.startswith("adapter_model.") for name in checkpoint.shards)
        or _holds_other_method(checkpoint)
    )


def _holds_other_method(checkpoint: Checkpoint) -> bool:
    """Whether it has tensors of a method without a formula, by the config beside it or by peft's prefix."""
    stated = read_leniently(checkpoint.folder, ADAPTER_CONFIG) if checkpoint.folder else None
    own = str(as_section(stated).get("peft_type", "LORA")).strip().upper()
    wrapped = [key for key in checkpoint.tensors if _IN_PEFT_MODEL.search(key)]
    suspects = dict.fromkeys(FIRST_RELEASE_OF, wrapped) | {own: list(checkpoint.tensors)}
    return any(_has_tensors_of(method, keys) for method, keys in suspects.items() if method not in KINDS)


def _has_tensors_of(method: str, keys: Iterable[str]) -> bool:
    prefix, text = spell_tensor_prefix(method), " ".join(keys)
    return f".{prefix}" in text or f".internal_{prefix}" in text  # The latter is X-LoRA's.


def find_config(checkpoint: Checkpoint, options: ReadOptions, name: str | None = None) -> PeftConfig | None:
    if options.config is not None:
        return PeftConfig(options.config, options.config_label)
    if HEADER_CONFIG in checkpoint.metadata:
        label = f"the header of {checkpoint.label}"
        return PeftConfig(as_section(parse_json(checkpoint.metadata[HEADER_CONFIG], label)), label)
    folder = checkpoint.folder
    if folder is None:
        return None
    # peft keeps every adapter but `default` in a subfolder of its name.
    own_folder = name is not None and name in folder.folders()
    if name not in (None, "default") and not own_folder and "default" in adapter_names(checkpoint.tensors):
        return None
    path = f"{name}/{ADAPTER_CONFIG}" if own_folder else own_config_name(checkpoint)
    values = checkpoint.read_side_json(path)
    if values is None:
        return _find_verl_config(checkpoint, folder) if checkpoint.is_sharded else None
    if "peft_type" not in values and "lora_alpha" not in values:
        raise InputError(
            f"{folder.file(path).label} is not a PEFT config: it has no peft_type",
            code=Code.BAD_CONFIG,
            hint="If it belongs to another library, pass a PEFT config with --config.",
        )
    return PeftConfig(values, folder.file(path).label)


def _find_verl_config(checkpoint: Checkpoint, folder: Folder) -> PeftConfig | None:
    """Find the config beside verl's shards. Later releases save only the rank, alpha and task."""
    for path in (f"lora_adapter/{ADAPTER_CONFIG}", "lora_train_meta.json"):
        if values := checkpoint.read_side_json(path):
            modules = sorted({key.name for key in map(parse_key, checkpoint.tensors) if key.part == "update"})
            values = {"peft_type": "LORA", "target_modules": modules} | values
            return PeftConfig(values, folder.file(path).label)
    return None


def read(adapter: Adapter, options: ReadOptions) -> Adapter:
    checkpoint = adapter.checkpoint
    keys = {source: parse_key(source) for source in checkpoint.tensors}
    adapter.name = choose_name(checkpoint, (key.adapter for key in keys.values()), options.adapter_name)
    stated = find_config(checkpoint, options, adapter.name)
    config = stated or PeftConfig({"peft_type": _guess_method(keys.values())}, adapter.label, is_stated=False)
    adapter.method, adapter.config = config.method, config.values
    _settle_alpha(adapter, config, options)
    is_beside = options.config is None and HEADER_CONFIG not in checkpoint.metadata
    if stated and is_beside and renamed_weights(checkpoint):
        note(Code.INPUT_CHOSEN, f"the config of {checkpoint.label} is {stated.label}")
    if not _is_other_method(adapter):
        adapter.faults += config.faults(options.ignore_fields)
        _read_tensors(adapter, keys, config)
    elif stated and adapter.dialect is PEFT:
        adapter.add_faults(Code.WRAPPED_KEYS, (k for k in keys if split_key(k, adapter.method).standard != k))
    return adapter


def _guess_method(keys: Iterable[Key]) -> str:
    kinds = (ROLES[key.role] for key in keys if key.role in ROLES)
    return next((kind.method for kind in kinds if not kind.occurs_in_lora), "LORA")


def _settle_alpha(adapter: Adapter, config: PeftConfig, options: ReadOptions) -> None:
    if config.kind is None or config.kind.alpha_field is None:
        return
    if (alpha := options.choose_alpha(adapter, config.stated_alpha, config.label)) is not None:
        config.values[config.alpha_field] = alpha
    elif config.is_stated:
        adapter.alpha_source = "peft's default"
        note(Code.ALPHA_ASSUMED, f"{config.label} states no alpha, so peft's default of 8 applies")
    elif any(map(has_role, adapter.checkpoint.tensors)):
        adapter.add_fault(Code.NO_ALPHA, adapter.label)


def _read_tensors(adapter: Adapter, keys: dict[str, Key], config: PeftConfig) -> None:
    for (module, depth), parts in _sort_tensors(adapter, keys, config).items():
        _add_module(adapter, module, depth, parts, config)
    codes = {fault.code for fault in adapter.faults}
    if Code.NO_FORMULA in codes:  # A variant has shapes of its own.
        of_shapes = (Code.MISMATCHED_FACTORS, Code.UNKNOWN_LAYOUT)
        adapter.faults = [fault for fault in adapter.faults if fault.code not in of_shapes]
    if Code.GROUPED_EXPERTS in codes:
        adapter.config = config.without_packing()
    if adapter.method == "LORA" and any(key.bare and key.role == "lora_A" for key in keys.values()):
        adapter.dialect = LORALIB
    if config.is_stated:
        adapter.configured_modules = frozenset(adapter.updates)
        _check_head(adapter, config)
        adapter.add_faults(Code.UNTARGETED_MODULES, _list_untargeted(adapter, config))


def _sort_tensors(adapter: Adapter, keys: dict[str, Key], config: PeftConfig) -> dict[tuple[str, int], Parts]:
    """Add the whole tensors to `adapter`, and return the others by module and depth."""
    modules: dict[tuple[str, int], Parts] = defaultdict(dict)
    plain = {key.name for key in keys.values() if key.part == "plain"}
    for source, key in keys.items():
        # peft adds two copies when it saves a resized embedding in `modules_to_save`.
        if key.part in ("saved", "original") and key.adapter is None and key.name in plain:
            adapter.skipped[source] = "a repeat of a saved module, which peft does not load"
            continue
        if source != PEFT_PREFIX + unwrapped(source) or key.adapter or key.part == "original":
            adapter.add_fault(Code.WRAPPED_KEYS, source)
        if key.adapter not in (None, adapter.name):
            adapter.skipped[source] = f"belongs to the adapter {key.adapter}"
        elif key.part == "update":
            adapter.add_part(modules[key.name, key.depth], key.role, source)
        else:
            _add_whole(adapter, source, key, config)
    # Where only another adapter saves a module, this one sees the original.
    for name, tensor in adapter.originals.items():
        adapter.saved.setdefault(name, SavedTensor(tensor, name, "base"))
    return modules


def choose_name(checkpoint: Checkpoint, owners: Iterable[str | None], wanted: str | None) -> str | None:
    """Choose among the names of adapters that the keys carry."""
    names = list(dict.fromkeys(filter(None, owners)))
    if wanted in names or (wanted is None and len(names) < 2):
        return wanted or next(iter(names), None)
    if not names and wanted == "default":
        return None
    problem = f"holds no adapter named {wanted}" if wanted else f"holds {len(names)} adapters"
    raise InputError(
        f"{checkpoint.label} {problem}",
        code=Code.ADAPTER_NAME,
        details=names,
        hint="Pick one with --adapter-name." if names else "Its keys carry no name; drop --adapter-name.",
    )


def _is_prompt(key: str) -> bool:
    return key == "prompt_embeddings" or "prefix_encoder" in key.split(".")


def _is_other_method(adapter: Adapter) -> bool:
    tensors = adapter.checkpoint.tensors
    if adapter.method in KINDS and any(map(_is_prompt, tensors)) and not any(map(has_role, tensors)):
        adapter.method = "PROMPT_TUNING" if "prompt_embeddings" in tensors else "PREFIX_TUNING"
        adapter.dialect = PEFT if "prompt_embeddings" in tensors else CHATGLM
    if adapter.method in KINDS:
        return False
    if adapter.method in PROMPT_METHODS:
        adapter.add_fault(Code.PROMPT_METHOD, adapter.method)
    elif adapter.method not in FIRST_RELEASE_OF and not _has_tensors_of(adapter.method, tensors):
        guesses = difflib.get_close_matches(adapter.method, FIRST_RELEASE_OF, n=1)
        cause = ", perhaps for ".join([f"is {adapter.method:.60}", *guesses])
        adapter.add_fault(Code.UNKNOWN_METHOD, "peft_type", cause)
    else:
        code = Code.NOT_MERGEABLE if adapter.method in UNMERGEABLE_METHODS else Code.NO_FORMULA
        adapter.add_fault(code, "peft_type", f"is {adapter.method}")
    adapter.add_faults(Code.EMPTY_TENSOR, (k for k, t in tensors.items() if t.shape == (0,)), "has shape [0]")
    return True


def _add_whole(adapter: Adapter, source: str, key: Key, config: PeftConfig) -> None:
    tensor = adapter.checkpoint.tensors[source]
    if key.part == "original":
        adapter.originals[key.name] = tensor
    elif _TRAINING_AID.search(key.name):
        adapter.skipped[source] = "used in training only"
    elif _ADAPTER_TENSOR.search(key.name):
        if not any(fault.code == Code.NO_FORMULA for fault in adapter.faults):
            adapter.add_fault(Code.UNKNOWN_TENSOR, source)
    else:
        is_copy = key.part == "saved" or (not key.depth and config.saved_module(key.name) is not None)
        adapter.add_saved(key.name, SavedTensor(tensor, source, "module" if is_copy else "base"))
        listed = config.names("modules_to_save")
        if key.part == "saved" and not key.role.endswith(tuple(listed)):
            config.values["modules_to_save"] = [*listed, key.role]


def _list_untargeted(adapter: Adapter, config: PeftConfig) -> list[str]:
    # Tokens, parameters and a MultiheadAttention's out_proj get their layer in other ways.
    return [
        module
        for module, update in adapter.updates.items()
        if not (update.token_indices or update.as_parameter() or config.reaches(module))
        and module.rpartition(".")[0] not in adapter.updates
    ]


def _check_head(adapter: Adapter, config: PeftConfig) -> None:
    # peft lists every usual name for a task's head, and a model has one of them.
    usual = _HEADS.get(config.values.get("task_type", ""), ())
    promised = dict.fromkeys(name for name in config.names("modules_to_save") if name in usual)
    present = {segment for key in adapter.checkpoint.tensors for segment in key.split(".")} - {"lm_head"}
    if promised and present and not any(s.endswith((*promised, "_head", *_OTHER_HEADS)) for s in present):
        adapter.add_fault(Code.MISSING_HEAD, " or ".join(promised), "is in modules_to_save")


def _add_module(adapter: Adapter, module: str, depth: int, parts: Parts, config: PeftConfig) -> None:
    if "ranknum" in parts:
        adapter.skipped[parts.pop("ranknum")] = "used in training only"
    sources, own = tuple(parts.values()), adapter.checkpoint.tensors
    if "lora_E" in parts and all(len(own[key].shape) == 2 and not own[key].numel for key in sources):
        adapter.skipped.update(dict.fromkeys(sources, "pruned to rank 0"))
        return
    if (tensors := adapter.take_tensors(parts)) is None:
        return
    parent = module.rpartition(".")[0]
    in_attention = any(ATTENTION_OUTPUT in key for key in sources) and not config.list_parameters(parent)
    configured = parent if in_attention else module
    readings = (kind.read(configured, tensors, config) for kind in KINDS.values())
    with adapter.recording_fault(configured):
        if parameter := _name_parameter(module, depth, parts, config):
            _add_parameter(adapter, f"{module}.{parameter}", tensors, sources, config)
        elif update := next(filter(None, readings), None):
            if in_attention and config.is_stated and (lora := update.as_lora()):
                update = replace(lora, scale=lora.scale * config.attention_output_factor)
            adapter.add_update(module, replace(update, sources=sources))
            for cause in _list_disagreements(configured, update, config) if module in adapter.updates else ():
                adapter.add_fault(Code.CONFIG_MISMATCH, configured, cause)
        else:
            adapter.add_faults(Code.UNPAIRED_TENSOR, sources)


def _name_parameter(module: str, depth: int, parts: Parts, config: PeftConfig) -> str | None:
    """Name the targeted parameter, which keys do not. None for an ordinary module."""
    names = config.list_parameters(module)
    if parts.keys() != {"lora_A", "lora_B"} or not (names or f".{module}".endswith(".experts")):
        return None
    if depth >= len(names) or (len(names) > 1 and not set(names) <= set(PARAMETER_ORDER)):
        raise ModuleFault(Code.NEEDS_CONFIG, "updates a parameter that target_parameters must identify")
    return names[0] if len(names) == 1 else sorted(names, key=PARAMETER_ORDER.index, reverse=True)[depth]


def _add_parameter(
    adapter: Adapter, name: str, tensors: Tensors, sources: tuple[str, ...], config: PeftConfig
) -> None:
    rank, a, b = config.rank(name), tensors["lora_A"], tensors["lora_B"]
    if (len(b.shape) == 3 or config.is_grouped_by_expert(name.rpartition(".")[2])) and not b.columns % rank:
        grouped = views.reshape(b, (b.rows, b.columns // rank, rank))
        b = views.reshape(views.permute(grouped, (0, 2, 1)), (b.rows, b.columns))
    if b is not tensors["lora_B"]:
        adapter.add_fault(Code.GROUPED_EXPERTS, name)
    update = ParameterLora(a=a, b=b, rank=rank, scale=config.scale(name, rank), alpha=config.alpha(name))
    adapter.add_update(name, replace(update, peft_version=config.peft_version, sources=sources))


def _list_disagreements(module: str, update: Update, config: PeftConfig) -> Iterator[str]:
    if not config.is_stated or update.scale is None or config.method == "ADALORA":
        return
    if update.peft_method != config.method:
        yield f"has an update of the kind {update.kind}, but peft_type is {config.method}"
    elif update.rank not in (None, config.rank(module)):
        yield f"has rank {update.rank}, but the config says {config.rank(module)}"
    if lora := update.as_lora():
        for field, tensor in (("use_dora", lora.magnitude), ("lora_bias", lora.bias)):
            if (stated := bool(config.values.get(field))) != (tensor is not None):
                yield f"{'lacks' if stated else 'has'} the tensor for {field}, which is {str(stated).lower()}"


_WEIGHTS = re.compile(r"(.*?)(?:adapter_model|adapters)(.*)\.(?:safetensors|bin|pt)", re.IGNORECASE)
_CONFIG = re.compile(r"[^.].*adapter_config.*\.json|adapter_config.+\.json")
_SECOND_DOWNLOAD = re.compile(r" ?\(\d+\)")


def renamed_weights(checkpoint: Checkpoint) -> str | None:
    """The name of its one file, unless that is a trainer's own name for an adapter."""
    if len(checkpoint.shards) != 1:
        return None
    (name,) = checkpoint.shards
    found = _WEIGHTS.fullmatch(name)
    return None if found and not any(found.groups()) else name


def own_config_name(checkpoint: Checkpoint) -> str:
    """Name a weight file's config, such as `adapter_config (1).json`. Raise if that would be a guess."""
    folder, name = checkpoint.folder, renamed_weights(checkpoint)
    if folder is None or name is None:
        return ADAPTER_CONFIG
    found = _WEIGHTS.fullmatch(name)
    if found and folder.has(twin := f"{found[1]}adapter_config{found[2]}.json"):
        return twin
    if not folder.has(ADAPTER_CONFIG):
        return ADAPTER_CONFIG
    usual = checkpoint.read_side_json(ADAPTER_CONFIG)
    configs = filter(_CONFIG.fullmatch, folder.files())
    if rivals := [file for file in configs if checkpoint.read_side_json(file) != usual]:
        problem = f"{', '.join([ADAPTER_CONFIG, *sorted(rivals)])} differ, and any of them may be its config"
    elif (first := _SECOND_DOWNLOAD.sub("", name)) != name and folder.has(first):
        problem = f"the {ADAPTER_CONFIG} beside it may belong to {first} alone"
    else:
        return ADAPTER_CONFIG
    raise InputError(
        f"{checkpoint.label}: {problem}", code=Code.AMBIGUOUS, hint="Name its config with --config."
    )


PEFT = Dialect("peft", recognises=recognises, reader=read, writer=write, loaded_by_peft=True)
LORALIB = Dialect("loralib", may_be_merged=True, marks_layers=False)
"""peft's reader tells its files, whose keys differ only by a missing `.weight`."""


CHATGLM = Dialect("chatglm")
"""peft's reader tells its prefixes too, and `load-prefix` writes them."""
