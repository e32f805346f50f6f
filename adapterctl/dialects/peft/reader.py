"""The reader of peft's dialect: adapter files, live state dicts, and loralib's spelling of them."""

from __future__ import annotations

import difflib
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter, Fault, SavedTensor
from adapterctl.adapters.kind import ModuleFault
from adapterctl.adapters.kinds import KINDS, ROLES
from adapterctl.adapters.names import PEFT_PREFIX, tails, unwrapped
from adapterctl.adapters.update import ParameterLora, Update
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects import chatglm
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
    split_key,
)
from adapterctl.dialects.peft.writer import HEADER_CONFIG, write
from adapterctl.errors import Code, InputError
from adapterctl.errors.findings import note
from adapterctl.storage.names import ADAPTER_CONFIG
from adapterctl.storage.text import parse_json
from adapterctl.tensors import views
from adapterctl.tensors.ref import TensorRef

_ADAPTER_TENSOR = re.compile(r"(^|\.)(lora|hada|lokr)[_.]")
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
    )


def find_config(checkpoint: Checkpoint, options: ReadOptions, name: str | None = None) -> PeftConfig | None:
    if options.config is not None:
        return PeftConfig(options.config, options.config_label)
    if HEADER_CONFIG in checkpoint.metadata:
        label = f"the header of {checkpoint.label}"
        values = parse_json(checkpoint.metadata[HEADER_CONFIG], label)
        return PeftConfig(values if isinstance(values, dict) else {}, label)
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
        return _find_verl_config(checkpoint) if checkpoint.is_sharded else None
    if "peft_type" not in values and "lora_alpha" not in values:
        raise InputError(
            f"{folder.file(path).label} is not a PEFT config: it has no peft_type",
            code=Code.BAD_CONFIG,
            hint="If it belongs to another library, pass a PEFT config with --config.",
        )
    return PeftConfig(values, folder.file(path).label)


def _find_verl_config(checkpoint: Checkpoint) -> PeftConfig | None:
    """Find the config beside verl's shards. Later releases save only the rank, alpha and task."""
    folder = checkpoint.folder
    for path in (f"lora_adapter/{ADAPTER_CONFIG}", "lora_train_meta.json"):
        if folder and (values := checkpoint.read_side_json(path)):
            modules = sorted({key.name for key in map(parse_key, checkpoint.tensors) if key.part == "update"})
            return PeftConfig(
                {"peft_type": "LORA", "target_modules": modules} | values, folder.file(path).label
            )
    return None


def read(checkpoint: Checkpoint, options: ReadOptions) -> Adapter:
    keys = {source: parse_key(source) for source in checkpoint.tensors}
    name = choose_name(checkpoint, (key.adapter for key in keys.values()), options.adapter_name)
    adapter, stated = Adapter(checkpoint, PEFT, name=name), find_config(checkpoint, options, name)
    config = _with_alpha(adapter, stated, options, _find_method(keys.values()))
    adapter.method, adapter.config = config.method, config.values
    is_beside = options.config is None and HEADER_CONFIG not in checkpoint.metadata
    if stated and is_beside and renamed_weights(checkpoint):
        note(Code.INPUT_CHOSEN, f"the config of {checkpoint.label} is {stated.label}")
    if not checkpoint.tensors:
        adapter.faults.append(Fault(Code.NO_TENSORS, checkpoint.label))
    if not _is_other_method(adapter):
        adapter.faults += config.faults(options.ignore_fields)
        for source in _repeats(keys):
            adapter.skipped[source] = "a repeat of a saved module, which peft does not load"
            del keys[source]
        _read_tensors(adapter, keys, config, is_stated=stated is not None)
    elif stated is not None and adapter.dialect is PEFT:
        wrapped = (key for key in keys if split_key(key, adapter.method).standard != key)
        adapter.faults += [Fault(Code.WRAPPED_KEYS, key) for key in wrapped]
    return adapter


def _read_tensors(adapter: Adapter, keys: dict[str, Key], config: PeftConfig, is_stated: bool) -> None:
    for (module, depth), parts in _sort_tensors(adapter, keys, config).items():
        _add_module(adapter, module, depth, parts, config, is_stated)
    if any(fault.code == Code.NO_FORMULA for fault in adapter.faults):  # A variant has shapes of its own.
        of_shapes = (Code.MISMATCHED_FACTORS, Code.UNKNOWN_LAYOUT)
        adapter.faults = [fault for fault in adapter.faults if fault.code not in of_shapes]
    if adapter.method == "LORA" and any(key.bare and key.role == "lora_A" for key in keys.values()):
        adapter.dialect = LORALIB
    if any(fault.code == Code.GROUPED_EXPERTS for fault in adapter.faults):
        adapter.config = config.without_packing()
    if is_stated:
        adapter.configured_modules = frozenset(adapter.updates)
        adapter.faults += _missing_head(adapter, config) + _untargeted(adapter, config)
    adapter.faults += [
        Fault(Code.WRAPPED_KEYS, source)
        for source, key in keys.items()
        if source != PEFT_PREFIX + unwrapped(source) or key.adapter or key.part == "original"
    ]


def _sort_tensors(adapter: Adapter, keys: dict[str, Key], config: PeftConfig) -> dict[tuple[str, int], Parts]:
    """Add the whole tensors to `adapter`, and return the others by module and depth."""
    modules: dict[tuple[str, int], Parts] = defaultdict(dict)
    for source, key in keys.items():
        if key.adapter not in (None, adapter.name):
            adapter.skipped[source] = f"belongs to the adapter {key.adapter}"
        elif key.part == "update":
            parts = modules[key.name, key.depth]
            if key.role in parts:
                adapter.faults.append(Fault(Code.COLLISION, source, f"and {parts[key.role][0]}"))
            parts[key.role] = (source, adapter.checkpoint.tensors[source])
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


def _repeats(keys: dict[str, Key]) -> list[str]:
    """List the two copies that peft adds when it saves a resized embedding in `modules_to_save`."""
    plain = {key.name for key in keys.values() if key.part == "plain"}
    return [
        source
        for source, key in keys.items()
        if key.part in ("saved", "original") and key.adapter is None and key.name in plain
    ]


def _with_alpha(adapter: Adapter, stated: PeftConfig | None, options: ReadOptions, method: str) -> PeftConfig:
    config = stated or PeftConfig({"peft_type": method}, adapter.label)
    if config.kind is None or config.kind.alpha_field is None:
        return config
    # No run trains at alpha 0, so --alpha may stand in for it.
    if config.stated_alpha or (config.stated_alpha == 0 and options.alpha is None):
        options.refuse_other_alpha(config.label, config.stated_alpha)
        adapter.alpha_source = config.label
    elif options.alpha is not None:
        config.values[config.alpha_field] = options.alpha
        adapter.alpha_source = "--alpha"
    elif stated is not None:
        adapter.alpha_source = "peft's default"
        note(Code.ALPHA_ASSUMED, f"{config.label} states no alpha, so peft's default of 8 applies")
    elif any(map(has_role, adapter.checkpoint.tensors)):
        adapter.faults.append(Fault(Code.NO_ALPHA, adapter.label))
    return config


def _is_prompt(key: str) -> bool:
    return key == "prompt_embeddings" or "prefix_encoder" in key.split(".")


def _is_other_method(adapter: Adapter) -> bool:
    tensors = adapter.checkpoint.tensors
    if adapter.method in KINDS and any(map(_is_prompt, tensors)) and not any(map(has_role, tensors)):
        adapter.method = "PROMPT_TUNING" if "prompt_embeddings" in tensors else "PREFIX_TUNING"
        adapter.dialect = PEFT if "prompt_embeddings" in tensors else chatglm.DIALECT
    if adapter.method in KINDS:
        return False
    if adapter.method in PROMPT_METHODS:
        adapter.faults.append(Fault(Code.PROMPT_METHOD, adapter.method))
    elif adapter.method not in FIRST_RELEASE_OF and not _is_named_in(adapter.method, tensors):
        guesses = difflib.get_close_matches(adapter.method, FIRST_RELEASE_OF, n=1)
        cause = ", perhaps for ".join([f"is {adapter.method:.60}", *guesses])
        adapter.faults.append(Fault(Code.UNKNOWN_METHOD, "peft_type", cause))
    else:
        code = Code.NOT_MERGEABLE if adapter.method in UNMERGEABLE_METHODS else Code.NO_FORMULA
        adapter.faults.append(Fault(code, "peft_type", f"is {adapter.method}"))
    adapter.faults += list_empty((key, tensor) for key, tensor in tensors.items() if tensor.shape == (0,))
    return True


def _is_named_in(method: str, keys: Iterable[str]) -> bool:
    """Whether tensors begin with the method's name, as those of a later peft's methods do."""
    return any(f".{method.lower()}_" in key for key in keys)


def _add_whole(adapter: Adapter, source: str, key: Key, config: PeftConfig) -> None:
    tensor = adapter.checkpoint.tensors[source]
    if key.part == "original":
        adapter.originals[key.name] = tensor
    elif _TRAINING_AID.search(key.name):
        adapter.skipped[source] = "used in training only"
    elif _ADAPTER_TENSOR.search(key.name):
        if not any(fault.code == Code.NO_FORMULA for fault in adapter.faults):
            adapter.faults.append(Fault(Code.UNKNOWN_TENSOR, source))
    else:
        is_copy = key.part == "saved" or (not key.depth and config.saved_module(key.name) is not None)
        adapter.add_saved(key.name, SavedTensor(tensor, source, "module" if is_copy else "base"))
        listed = config.names("modules_to_save")
        if key.part == "saved" and not key.role.endswith(tuple(listed)):
            config.values["modules_to_save"] = [*listed, key.role]


def _untargeted(adapter: Adapter, config: PeftConfig) -> list[Fault]:
    # These get their layer from another setting, or from the MultiheadAttention above them.
    tied = ("lm_head", "embed_tokens") if config.values.get("ensure_weight_tying") else ()
    return [
        Fault(Code.UNTARGETED_MODULES, module)
        for module, update in adapter.updates.items()
        if not (update.token_indices or update.as_parameter())
        and not config.targets(module)
        and not module.endswith(tied)
        and module.rpartition(".")[0] not in adapter.updates
    ]


def _missing_head(adapter: Adapter, config: PeftConfig) -> list[Fault]:
    # peft lists every usual name for a task's head, and a model has one of them.
    promised = [
        name
        for name in config.names("modules_to_save")
        if name in _HEADS.get(config.values.get("task_type", ""), ())
    ]
    present = {segment for key in adapter.checkpoint.tensors for segment in key.split(".")} - {"lm_head"}
    if (
        not promised
        or not present
        or any(segment.endswith((*promised, "_head", *_OTHER_HEADS)) for segment in present)
    ):
        return []
    return [Fault(Code.MISSING_HEAD, " or ".join(dict.fromkeys(promised)), "is in modules_to_save")]


Parts = dict[str, tuple[str, TensorRef]]
"""By role: the key and the tensor."""


def _find_method(keys: Iterable[Key]) -> str:
    kinds = (ROLES[key.role] for key in keys if key.role in ROLES)
    return next((kind.method for kind in kinds if not kind.occurs_in_lora), "LORA")


def list_empty(tensors: Iterable[tuple[str, TensorRef]]) -> list[Fault]:
    return [Fault(Code.EMPTY_TENSOR, key, f"has shape {list(t.shape)}") for key, t in tensors if not t.numel]


def _add_module(
    adapter: Adapter, module: str, depth: int, parts: Parts, config: PeftConfig, is_stated: bool
) -> None:
    if "ranknum" in parts:
        adapter.skipped[parts.pop("ranknum")[0]] = "used in training only"
    sources = tuple(source for source, _ in parts.values())
    tensors = {role: tensor for role, (_, tensor) in parts.items()}
    if _is_pruned(tensors):
        adapter.skipped.update(dict.fromkeys(sources, "pruned to rank 0"))
        return
    if empty := list_empty(parts.values()):
        adapter.faults += empty
        return
    parent = module.rpartition(".")[0]
    in_attention = any(ATTENTION_OUTPUT in key for key in sources) and not _parameters_of(parent, config)
    configured = parent if in_attention else module
    try:
        name, update = _parameter(module, depth, tensors, config) or (
            module,
            _read_kind(configured, tensors, config),
        )
    except ModuleFault as fault:
        adapter.faults.append(Fault(fault.code, configured, fault.cause))
        return
    if update is None:
        adapter.faults += (Fault(Code.UNPAIRED_TENSOR, source) for source in sources)
        return
    if in_attention and is_stated and (lora := update.as_lora()):
        update = replace(lora, scale=lora.scale * config.attention_output_factor)
    if (experts := update.as_parameter()) and experts.b is not tensors["lora_B"]:
        adapter.faults.append(Fault(Code.GROUPED_EXPERTS, name))
    adapter.add_update(name, replace(update, sources=sources))
    if is_stated and name in adapter.updates:
        adapter.faults += _disagreements(configured, update, config)


def _read_kind(module: str, tensors: dict[str, TensorRef], config: PeftConfig) -> Update | None:
    return next(filter(None, (kind.read(module, tensors, config) for kind in KINDS.values())), None)


def _is_pruned(tensors: dict[str, TensorRef]) -> bool:
    return "lora_E" in tensors and all(len(t.shape) == 2 and not t.numel for t in tensors.values())


def _parameter(
    module: str, depth: int, tensors: dict[str, TensorRef], config: PeftConfig
) -> tuple[str, Update] | None:
    """The update of a targeted parameter, which keys do not name. None for an ordinary module."""
    if set(tensors) != {"lora_A", "lora_B"}:
        return None
    names = _parameters_of(module, config)
    if not names and not _holds_experts(module):
        return None
    if depth >= len(names) or (len(names) > 1 and not set(names) <= set(PARAMETER_ORDER)):
        raise ModuleFault(Code.NEEDS_CONFIG, "updates a parameter that target_parameters must identify")
    if len(names) > 1:
        names.sort(key=PARAMETER_ORDER.index, reverse=True)
    name = f"{module}.{names[depth]}"
    rank, b = config.rank(name), tensors["lora_B"]
    if (len(b.shape) == 3 or config.is_grouped_by_expert(names[depth])) and not b.columns % rank:
        grouped = views.reshape(b, (b.rows, b.columns // rank, rank))
        b = views.reshape(views.permute(grouped, (0, 2, 1)), (b.rows, b.columns))
    return name, ParameterLora(
        a=tensors["lora_A"],
        b=b,
        rank=rank,
        scale=config.scale(name, rank),
        alpha=config.alpha(name),
        peft_version=config.peft_version,
    )


def _parameters_of(module: str, config: PeftConfig) -> list[str]:
    owners = {*tails(module), *([""] if _holds_experts(module) else [])}
    targets = (target.rpartition(".") for target in config.names("target_parameters"))
    return list(dict.fromkeys(name for owner, _, name in targets if owner in owners))


def _holds_experts(module: str) -> bool:
    return module.rpartition(".")[2] == "experts"


def _disagreements(module: str, update: Update, config: PeftConfig) -> list[Fault]:
    if update.scale is None or update.as_parameter() or config.method == "ADALORA":
        return []
    causes = []
    if update.peft_method != config.method:
        causes.append(f"has an update of the kind {update.kind}, but peft_type is {config.method}")
    elif update.rank not in (None, config.rank(module)):
        causes.append(f"has rank {update.rank}, but the config says {config.rank(module)}")
    if lora := update.as_lora():
        for field, tensor in (("use_dora", lora.magnitude), ("lora_bias", lora.bias)):
            stated = bool(config.values.get(field))
            if stated != (tensor is not None):
                causes.append(
                    f"{'lacks' if stated else 'has'} the tensor for {field}, which is {str(stated).lower()}"
                )
    return [Fault(Code.CONFIG_MISMATCH, module, cause) for cause in causes]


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
    rivals = [
        file
        for file in folder.files()
        if _CONFIG.fullmatch(file) and checkpoint.read_side_json(file) != usual
    ]
    if rivals:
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
