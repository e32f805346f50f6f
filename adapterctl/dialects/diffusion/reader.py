"""The reader of diffusers, kohya and ComfyUI files, and the tests that tell them apart.

Each key is parsed by itself, as files mix spellings.
"""

from __future__ import annotations

import functools
import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from adapterctl.adapters.adapter import Adapter, SavedTensor
from adapterctl.adapters.kinds import KINDS, ROLES
from adapterctl.adapters.kinds.lycoris import read_oft
from adapterctl.adapters.kinds.wrappers import EXTRAS, Overshot, read_core, with_extras
from adapterctl.adapters.names import NATIVE, get_component, is_component, unwrapped
from adapterctl.adapters.update import Update, read_number
from adapterctl.architectures.diffusion.registry import is_denoiser_module
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import ReadOptions
from adapterctl.dialects.diffusion.names import list_families, split_prefix, standardise_names
from adapterctl.dialects.peft.config import TARGETING, PeftConfig
from adapterctl.dialects.peft.keys import has_role
from adapterctl.dialects.peft.reader import choose_name, find_config
from adapterctl.dialects.peft.writer import renamed_config
from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.errors.findings import note
from adapterctl.storage.names import ADAPTER_CONFIG
from adapterctl.storage.text import as_number, as_section, parse_json
from adapterctl.text import counted

_OTHER_SPELLINGS = {
    **{f"lora{joint}down": "lora_A" for joint in ("_", ".", "_linear_layer.")},
    **{f"lora{joint}up": "lora_B" for joint in ("_", ".", "_linear_layer.")},
    "w_norm": "diff",
    "b_norm": "diff_b",
    "diff_m": "diff",
    "magnitude": "lora_magnitude_vector",
}
_PLAIN_WORDS = ("alpha", "dora_scale", "diff", "diff_b", "set_weight", "scalar", "oft_blocks", "rescale")
_PROCESSOR = re.compile(r"(?:\.processor)?\.(to_[qkv]|to_out|add_[kv]_proj)_lora\.(down|up)\.weight$")
_XLABS = re.compile(r"(?P<stem>.+\.processor\.(?:qkv|proj)_lora[12]?)\.(?P<spelling>down|up)\.weight")
_LONGEST = 1000
_FLAT_STEM = r"(?:lora_(?:unet|transformer|te\d?)|oft_unet|lycoris)_[^.]+\."
_UNREAD = {
    "T-LoRA": re.compile(rf"(?:{_FLAT_STEM}|.*lora\.)lambda_layer"),
    "GLoRA": re.compile(rf"{_FLAT_STEM}a1\.weight"),
    "LyCORIS's IA3": re.compile(rf"{_FLAT_STEM}on_input"),
    "OneTrainer's OFT": re.compile(rf"{_FLAT_STEM}oft_R\.weight"),
    "sd-scripts' OFT of fused weights": re.compile(rf"{_FLAT_STEM}oft_blocks\.\d"),
}
BUNDLED = "bundle_emb."


class DiffusionKey(NamedTuple):
    stem: str
    """The module as the file names it, without wrappers."""
    role: str
    """In peft's spelling where peft has one."""
    spelling: str
    adapter: str | None = None


@functools.lru_cache(maxsize=1 << 14)  # Each dialect looks at every key.
def _parse_key(key: str, role_count: int) -> DiffusionKey | None:
    if ".processor." in key and (found := _XLABS.fullmatch(unwrapped(key[:_LONGEST]))):
        return DiffusionKey(found["stem"], _OTHER_SPELLINGS[f"lora_{found['spelling']}"], found["spelling"])
    name = _PROCESSOR.sub(_drop_processor, unwrapped(key)) if len(key) < _LONGEST else ""
    if not (found := _compile_key_pattern(role_count).fullmatch(name)):
        return None
    stem, spelling, adapter, leaf = found.groups()
    role = _OTHER_SPELLINGS.get(spelling, spelling)
    # A module may be called `alpha` or `diff`, so only peft's own roles are followed by an adapter's name.
    if (role in _PLAIN_WORDS or spelling == "magnitude") and (adapter or leaf):
        return None
    # Wan's distillation LoRAs have this ending for a block's table, which is no layer's weight.
    stem += ".modulation" if spelling == "diff_m" else ""
    return DiffusionKey(stem, f"{role}.bias" if leaf == "bias" else role, spelling, adapter)


def parse_keys(sources: Iterable[str]) -> dict[str, DiffusionKey]:
    """Parse each key that is part of an update."""
    return {source: key for source in sources if (key := _parse_key(source, len(ROLES)))}


def has_toolkit_magnitude(keys: Iterable[str]) -> bool:
    """Whether these are the keys of ai-toolkit's DoRA, which is peft's only at scale 1."""
    return any(key.endswith(".magnitude") for key in keys)


def find_telling_keys(checkpoint: Checkpoint) -> Iterator[DiffusionKey]:
    """Find the keys that only an adapter has. A whole wrapped model has none: it is peft's."""
    if not any(".base_layer." in key for key in checkpoint.tensors):
        keys = (_parse_key(key, len(ROLES)) for key in checkpoint.tensors if _may_be_update(key))
        yield from (key for key in keys if key and key.role not in ("alpha", "scalar", "rescale"))


def name_unread_kind(checkpoint: Checkpoint) -> str | None:
    """Name the kind of a file that holds updates for which there is no formula here."""
    for key, tensor in checkpoint.tensors.items():
        if key.endswith(".oft_blocks") and len(tensor.shape) == 4:
            return "BOFT"
        if "lora" in key or key.startswith(("oft_", "lycoris_")):
            for kind, pattern in _UNREAD.items():
                if pattern.fullmatch(key[:_LONGEST]):
                    return kind
    return None


def is_saved_by_peft(checkpoint: Checkpoint) -> bool:
    folder = checkpoint.folder
    is_named_so = any(name.startswith("adapter_model") for name in checkpoint.shards)
    # diffusion-pipe saves a folder like peft's, with keys that are meant for ComfyUI.
    is_for_comfy = all(
        key.startswith((f"{NATIVE}.", "transformer.double_blocks.", "transformer.single_blocks."))
        for key in checkpoint.tensors
    )
    return is_named_so and not is_for_comfy and folder is not None and folder.has(ADAPTER_CONFIG)


def _may_be_update(key: str) -> bool:
    """A quick test, which spares a model's many keys the pattern."""
    endings = (".diff", ".diff_b", ".diff_m", "_norm", ".set_weight", ".oft_blocks")
    return "lora" in key or has_role(key) or key.endswith(endings)


@functools.cache
def _compile_key_pattern(role_count: int) -> re.Pattern[str]:
    """Compile the pattern of all keys. `role_count` renews the cache when a kind is registered."""
    roles = [role for role, kind in ROLES.items() if kind.read_kohya and "embedding" not in role]
    spellings = "|".join(map(re.escape, (*_PLAIN_WORDS, *roles, "lora_mid", *_OTHER_SPELLINGS)))
    return re.compile(
        rf"(?P<stem>.+?)\.(?P<spelling>{spellings})"
        r"(?:\.(?!weight$|bias$)(?P<adapter>[^.]+))?(?:\.(?P<leaf>weight|bias))?"
    )


def _drop_processor(found: re.Match[str]) -> str:
    name = found[1]
    if found.string.endswith("self_attn", 0, found.start()):
        name = f"{name.removeprefix('to_')}_proj"
    return f".{'to_out.0' if name == 'to_out' else name}.lora.{found[2]}.weight"


HEADER_CONFIG = "lora_adapter_metadata"
HEADER_PLACEHOLDERS = "placeholder_modules"
"""Lists the modules of zeros that were added only so that diffusers reads the others."""

_TENSORS, _ASSUMED = "the .alpha tensors", "assumed"
# A part of an adapter is configured from its tensors, whatever was stated for the whole.
_PER_COMPONENT = (*TARGETING, "modules_to_save", "rank_pattern", "alpha_pattern")


def read(adapter: Adapter, options: ReadOptions, zero_alpha_means_rank: bool = False) -> Adapter:
    checkpoint, empty = adapter.checkpoint, adapter.emptied()
    if kind := name_unread_kind(checkpoint):
        raise UnsupportedError(
            f"{checkpoint.label} is an adapter of the kind {kind}, which adapterctl does not read",
            code=Code.UNKNOWN_METHOD,
            hint="Merge it with its trainer. `adapterctl extract` can then make a LoRA from that model.",
        )
    keys = parse_keys(checkpoint.tensors)
    adapter.name = choose_name(checkpoint, (key.adapter for key in keys.values()), options.adapter_name)
    scales = _Scales(adapter, options, zero_alpha_means_rank)
    placeholders = checkpoint.metadata.get(HEADER_PLACEHOLDERS, "").split()
    for stem, parts in _group_by_module(adapter, keys).items():
        if stem in placeholders and "lora_B" in parts and not any(checkpoint.tensors[parts["lora_B"]].read()):
            adapter.skipped |= dict.fromkeys(parts.values(), "a placeholder of zeros")
        else:
            _add_module(adapter, stem, parts, scales)
    scales.finish()
    if not adapter.dialect.has_native_names:  # diffusers skips keys with a wrapper's or an adapter's name.
        adapter.add_faults(Code.WRAPPED_KEYS, (k for k in keys if keys[k].adapter or k != unwrapped(k)))
    methods = {update.core.peft_method for update in adapter.updates.values() if update.core} - {"LORA"}
    adapter.method = next((method for method in KINDS if method in methods), "LORA")
    for update in adapter.updates.values():
        adapter.config |= update.peft_settings()
    adapter = standardise_names(adapter)
    if adapter.alpha_source == _ASSUMED and (alpha := _read_header_alpha(adapter)):
        adapter = read(empty, replace(options, alpha=alpha))
        adapter.alpha_source = f"the header of {checkpoint.label}"
    return adapter


def _read_header_alpha(adapter: Adapter) -> float:
    """The alpha in the entry in which the makers of the adapter's family state it, or 0."""
    entry, *others = {family.header_alpha for family in list_families(adapter)} or {None}
    return float(as_number(adapter.checkpoint.metadata.get(entry)) or 0) if entry and not others else 0.0


def _group_by_module(adapter: Adapter, keys: dict[str, DiffusionKey]) -> dict[str, dict[str, str]]:
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for source, tensor in adapter.checkpoint.tensors.items():
        key = keys.get(source)
        if source.startswith(BUNDLED):
            adapter.bundled[source] = tensor
        elif key is None or key.role == "set_weight":
            name = f"{key.stem}.weight" if key else unwrapped(source)
            module, _, leaf = name.rpartition(".")
            is_whole = module and leaf in ("weight", "bias", "scale") and "lora" not in module.split(".")[-1]
            if key or is_whole:
                adapter.add_saved(name, SavedTensor(tensor, source, "base" if leaf == "bias" else "module"))
            else:
                adapter.add_fault(Code.UNKNOWN_TENSOR, source)
        elif key.adapter not in (None, adapter.name):
            adapter.skipped[source] = f"belongs to the adapter {key.adapter}"
        else:
            adapter.add_part(modules[key.stem], key.role, source)
    return modules


def _add_module(adapter: Adapter, stem: str, parts: dict[str, str], scales: _Scales) -> None:
    sources = tuple(parts.values())
    if (tensors := adapter.take_tensors(parts)) is None:
        return
    if oft := read_oft(tensors):
        adapter.add_update(stem, replace(oft, sources=sources))
        return
    extras = {role: tensors.pop(role) for role in EXTRAS if role in tensors}
    core = read_core(tensors)
    if core is not None and core.scale is not None:
        core = scales.apply_scale(core, stem, parts)
    if core is not None and "scalar" in parts:
        core = core.reweight(_read_number(adapter, parts["scalar"]))
    update = with_extras(core, extras) if core or not tensors else None
    if update and (dora := update.as_lora()) and dora.scale != 1 and has_toolkit_magnitude(sources):
        update = Overshot(inner=dora)
    if update is None:
        adapter.add_faults(Code.UNPAIRED_TENSOR, sources)
    else:
        adapter.add_update(stem, replace(update, sources=sources))


class _Scales:
    """A module's alpha: `--config`, its tensor, the header or a config, `--alpha`, or else its rank."""

    def __init__(self, adapter: Adapter, options: ReadOptions, zero_means_rank: bool) -> None:
        self._adapter, self._options, self._zero_means_rank = adapter, options, zero_means_rank
        self._sources: dict[str, list[float]] = defaultdict(list)
        checkpoint = adapter.checkpoint
        self._configs = _read_header_configs(checkpoint) if options.config is None else {}
        may_have_file = options.config is not None or (checkpoint.owns_folder and not self._configs)
        if may_have_file and (config := find_config(checkpoint, options, adapter.name)):
            self._configs[""] = config
        for config in self._configs.values():
            adapter.faults += config.faults(options.ignore_fields)
        if self._configs:
            values = next(iter(self._configs.values())).values
            adapter.config = {name: value for name, value in values.items() if name not in _PER_COMPONENT}

    def apply_scale(self, core: Update, stem: str, parts: dict[str, str]) -> Update:
        component, options = get_component(stem), self._options
        config = self._configs.get(component) or self._configs.get("")
        module = stem.removeprefix(f"{component}.")
        is_preferred = options.config is not None or "alpha" not in parts
        if config and is_preferred and (config.stated_alpha or options.alpha is None):
            return self._apply_config(core, config, module)
        if core.rank is None:  # LyCORIS ignores this alpha, which is often infinite.
            return core
        if "alpha" in parts:
            source, alpha = _TENSORS, _read_number(self._adapter, parts["alpha"])
            if not math.isfinite(alpha):
                self._adapter.add_fault(Code.NOT_FINITE, parts["alpha"])
            elif config and config.stated_alpha is not None and not math.isclose(alpha, config.alpha(module)):
                cause = f"has alpha {alpha:g}, but {config.label} says {config.alpha(module):g}"
                self._adapter.add_fault(Code.CONFIG_MISMATCH, stem, cause)
            if not alpha and self._zero_means_rank:
                alpha = core.rank
            elif not alpha and options.alpha is not None:
                source, alpha = "--alpha", options.alpha
        else:
            source, alpha = (_ASSUMED, core.rank) if options.alpha is None else ("--alpha", options.alpha)
        self._sources[source].append(alpha)
        return core.restated(alpha / core.rank, alpha)

    def _apply_config(self, core: Update, config: PeftConfig, module: str) -> Update:
        rank = core.rank or config.rank(module)
        if "r" in config.values and rank != config.rank(module) and self._options.config is None:
            cause = f"has rank {rank}, but {config.label} says {config.rank(module)}"
            self._adapter.add_fault(Code.CONFIG_MISMATCH, module, cause)
        source = config.label
        if config.stated_alpha is None:
            source = f"peft's default, as {config.label} has none"
            note(Code.ALPHA_ASSUMED, f"alpha 8 is {source}")
        self._sources[source].append(config.alpha(module))
        return core.restated(config.scale(module, rank), config.alpha(module))

    def finish(self) -> None:
        adapter, sources = self._adapter, self._sources
        adapter.alpha_source = " and ".join(sources) or None
        if "--alpha" not in sources:
            for alpha in {alpha for alphas in sources.values() for alpha in alphas}:
                self._options.refuse_other_alpha(adapter.label, alpha)
        if assumed := sources.get(_ASSUMED):
            note(
                Code.ALPHA_ASSUMED,
                f"{adapter.label} states no alpha for {counted(len(assumed), 'module')}, so it is assumed "
                "to equal the rank, this format's default; if training used another value, pass --alpha",
            )


def _read_header_configs(checkpoint: Checkpoint) -> dict[str, PeftConfig]:
    """Read the header's config for each component. A model's own `save_lora_adapter` names none."""
    label = f"the header of {checkpoint.label}"
    if not isinstance(values := parse_json(checkpoint.metadata.get(HEADER_CONFIG, "{}"), label), dict):
        hint = "Pass the run's LoRA config with --config."
        raise InputError(f"{label}: {HEADER_CONFIG} is not a JSON object", code=Code.BAD_CONFIG, hint=hint)
    grouped: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, value in values.items():
        component, _, field = name.rpartition(".")
        grouped[component][field] = value
    return {component: PeftConfig(fields, label) for component, fields in grouped.items()}


def _read_number(adapter: Adapter, key: str) -> float:
    if (tensor := adapter.checkpoint.tensors[key]).numel != 1:
        raise InputError(
            f"{adapter.label}: {key} has shape {list(tensor.shape)}, where one number is expected",
            code=Code.BAD_FORMAT,
            hint="Save the adapter again, or leave the tensor out with --exclude and pass --alpha.",
        )
    return read_number(tensor)


def rename_in_header(
    checkpoint: Checkpoint, keys: Mapping[str, str], dropped: Collection[str]
) -> dict[str, str]:
    """Make the header for the new `keys`. Its settings name modules, so they must follow."""
    metadata = dict(checkpoint.metadata)
    if HEADER_CONFIG not in metadata or not (dropped or any(old != new for old, new in keys.items())):
        return metadata
    label = f"the header of {checkpoint.label}"
    stated: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, value in as_section(parse_json(metadata[HEADER_CONFIG], label)).items():
        component, field = _split(name)
        stated[component][field] = value
    moves: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for old, new in keys.items():
        (before, old_name), (after, new_name) = _split(old), _split(new)
        if before in stated:
            moves[before, after][old_name] = new_name
    if len({after for _, after in moves}) < len(moves):
        raise InputError(
            f"{label} has settings for each component, and the rules join two components",
            code=Code.COLLISION,
            hint="Keep one of the components with --include.",
        )
    values: dict[str, Any] = {}
    for (before, after), names in moves.items():
        gone = [name for component, name in map(_split, dropped) if component == before]
        config = renamed_config(PeftConfig(stated[before], label), names, gone)
        values |= {f"{after}.{field}" if after else field: value for field, value in config.items()}
    return metadata | {HEADER_CONFIG: json.dumps(values)}


def _split(name: str) -> tuple[str, str]:
    component = get_component(name)
    return component, name[len(component) + 1 :] if component else name


# Language models such as GPT-2 begin with `transformer.` too, and have none of these.
_DENOISER_SEGMENT = re.compile(
    r"\.(\w*transformer_blocks|to_[qkv]\w*|to_out|add_[qkv]_proj|\w+_embedder)(\.|$)"
)


def is_diffusers(checkpoint: Checkpoint) -> bool:
    is_named_so = any(name.startswith("pytorch_lora_weights") for name in checkpoint.shards)
    by_peft = is_saved_by_peft(checkpoint)
    for key in find_telling_keys(checkpoint):
        component = get_component(key.stem)
        if HEADER_CONFIG in checkpoint.metadata or key.spelling.endswith((".down", ".up")):
            return True
        if is_component(component) and not by_peft:
            is_telling = key.spelling != key.role or f"{key.stem}.alpha" in checkpoint.tensors
            is_telling |= is_denoiser_module(key.stem.removeprefix(f"{component}."))
            if component != "transformer" or is_named_so or is_telling or _DENOISER_SEGMENT.search(key.stem):
                return True
    return False


def is_kohya(checkpoint: Checkpoint) -> bool:
    return bool(name_unread_kind(checkpoint)) or any(
        key.stem.startswith(("lora_", "lycoris_", "oft_unet_"))
        or key.spelling in ("lora_down", "lora_up")
        or f"{key.stem}.alpha" in checkpoint.tensors
        for key in find_telling_keys(checkpoint)
        if "." not in key.stem and "_" in key.stem
    )


_ROOTS = (f"{NATIVE}.", f"model.{NATIVE}.", "text_encoders.", "pipe.dit.", "conditional_transformer.")


def is_comfy(checkpoint: Checkpoint) -> bool:
    """Whether a file is ComfyUI's: by its prefix, its native names, or DiffSynth's adapter name."""
    by_peft = is_saved_by_peft(checkpoint)
    return any(
        (key.spelling in ("lora_down", "lora_up") and not is_component(get_component(key.stem)))
        or (not by_peft and (key.stem.startswith(_ROOTS) or _is_native_block(key.stem)))
        or (not by_peft and key.adapter and is_denoiser_module(key.stem) and not _is_wrapped(checkpoint))
        for key in find_telling_keys(checkpoint)
    )


def _is_native_block(stem: str) -> bool:
    prefix, path = split_prefix(stem)
    return prefix in ("", "net.") and is_denoiser_module(path, only_native=True)


def _is_wrapped(checkpoint: Checkpoint) -> bool:
    return any(key != unwrapped(key) for key in checkpoint.tensors)
