"""The adapters in a live model: their names, settings and tensors, and the loading of saved ones."""

import dataclasses
import json
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import PEFT_PREFIX, parents
from adapterctl.architectures.part import Part
from adapterctl.checks.faults import require_sound
from adapterctl.dialects.dialect import Spelled, WriteOptions
from adapterctl.dialects.peft import writer as peft_writer
from adapterctl.dialects.peft.config import PeftConfig
from adapterctl.dialects.peft.keys import ATTENTION_OUTPUT, split_key
from adapterctl.dialects.peft.writer import WEIGHTS_NAME, renamed_config
from adapterctl.dialects.prompts import TABLE
from adapterctl.errors import Code, InputError, OutputError, UnsupportedError, UsageError
from adapterctl.execution.destination import Destination
from adapterctl.execution.runner import execute
from adapterctl.integrations.tensors import (
    ReadOnDemand,
    gather_whole,
    gathered,
    require_fit,
    require_tied_alike,
    require_writable,
    set_values,
)
from adapterctl.integrations.wrappers import make_plain_view, require_unmerged, state, unwrap
from adapterctl.plan.plan import Plan
from adapterctl.storage.names import ADAPTER_CONFIG
from adapterctl.storage.text import encode_json
from adapterctl.tensors import TensorRef, has_same_bytes, views
from adapterctl.text import counted

_COPIES = frozenset(("original_module", "modules_to_save"))

# On the base: what has been trainable, so that a tower frozen halfway through a run is still saved.
TRAINED_WHOLE = "_adapterctl_trained_whole"


def configs(model: torch.nn.Module) -> dict[str, Any]:
    """Each adapter's peft config, by name."""
    return dict(getattr(unwrap(model), "peft_config", None) or {})


def choose_adapter(model: torch.nn.Module, name: str | None) -> str:
    """`name` if the model has that adapter; without one, the model's only adapter."""
    names = list(configs(model))
    if name in names or (name is None and len(names) == 1):
        return name or names[0]
    problem = f"no adapter named {name}" if name else counted(len(names), "adapter")
    raise UsageError(
        f"the model has {problem}" if name else f"the model has {problem} where one is expected",
        code=Code.ADAPTER_NAME,
        details=names,
        hint=None if names else "Add one with peft first.",
    )


def add_layers(
    model: torch.nn.Module, name: str, values: dict[str, Any], label: str, trainable: bool
) -> torch.nn.Module:
    """Have peft build an adapter from the `values` of a saved config. Returns the peft model."""
    values = values | {"inference_mode": not trainable}
    try:
        kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(values.get("peft_type") or "LORA")]
        known = {field.name for field in dataclasses.fields(kind) if field.init}
        config = kind(**{field: value for field, value in values.items() if field in known})
        if not isinstance(model, peft.PeftModel):
            return peft.get_peft_model(model, config, adapter_name=name)
        model.add_adapter(name, config)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"peft cannot add {label} to the model: {error}",
            code=Code.UNMATCHED,
            hint="The model must have the modules that its config targets, under the same names.",
        ) from error
    return model


def export_config(model: torch.nn.Module, name: str) -> dict[str, Any]:
    """What peft would write to the adapter's adapter_config.json."""
    base = unwrap(model, keep_peft=False)
    values: dict[str, Any] = json.loads(json.dumps(configs(model)[name].to_dict(), default=sorted))
    values["inference_mode"] = True
    if values.get("task_type") is None:
        values["auto_mapping"] = {
            "base_model_class": type(base).__name__,
            "parent_library": type(base).__module__,
        }
    return values


def collect_adapter_tensors(
    model: torch.nn.Module, name: str, bias: str | None = None
) -> dict[str, torch.Tensor]:
    """The adapter's tensors under the keys that peft saves. `bias` overrules the config's mode."""
    view, config = make_plain_view(model, keep_peft=True), configs(model)[name]
    live = view.state_dict(keep_vars=True)
    if config.is_prompt_learning:  # Its encoder is run to make the saved table.
        with gathered(view.prompt_encoder[name].parameters()):
            found = peft.get_peft_model_state_dict(view, live, name, save_embedding_layers=False)
            return {**found, TABLE: found[TABLE].detach().clone()}
    found = peft.get_peft_model_state_dict(view, live, name, save_embedding_layers=False)
    # peft's own choice of biases takes in the frozen originals of saved modules.
    base = {id(tensor) for tensor in state(model, keep_peft=False).values()}
    biases = {
        key: tensor
        for key, tensor in live.items()
        if key.rpartition(".")[2] == "bias" and id(tensor) in base and _COPIES.isdisjoint(key.split("."))
    }
    own = {k: t for k, t in found.items() if k not in biases and _COPIES.isdisjoint(k.split("."))}
    mode = bias or getattr(config, "bias", "none")
    if mode.endswith("_only"):
        layers = {path for path, module in view.named_modules() if isinstance(module, BaseTunerLayer)}
        return own | {k: t for k, t in biases.items() if k.removesuffix(".base_layer.bias") in layers}
    return own | (biases if mode == "all" else {})


def collect_resumable_tensors(model: torch.nn.Module, name: str) -> dict[str, torch.Tensor]:
    """`collect_adapter_tensors` under a file's keys, if they are the model's own and so can be set."""
    tensors = collect_adapter_tensors(model, name)
    own = {id(tensor) for tensor in state(model, keep_peft=True).values()}
    config = configs(model)[name]
    if config.is_prompt_learning or any(id(tensor) not in own for tensor in tensors.values()):
        raise UnsupportedError(
            f"peft saves the {config.peft_type.value} adapter {name} in a derived form, not as parameters",
            code=Code.UNSUPPORTED_METHOD,
            hint="Save and load it with peft itself.",
        )
    prefix = "" if isinstance(unwrap(model), (peft.PeftModel, peft.PeftMixedModel)) else PEFT_PREFIX
    return {prefix + key: tensor for key, tensor in tensors.items()}


def make_peft_files(tensors: dict[str, TensorRef], values: dict[str, Any]) -> Spelled:
    return Spelled(WEIGHTS_NAME, tensors, side_files={ADAPTER_CONFIG: encode_json(values)}, config=values)


def write_adapters(destination: Destination, adapters: Mapping[str, Spelled]) -> None:
    """Write `adapters`, each at its place in the folder, which is empty or ends in `/`."""
    plan = Plan([])
    for folder, files in adapters.items():
        plan.add_adapter(files, folder=folder)
    try:
        execute(plan, destination)
    except OutputError as error:
        error.hint = error.hint and error.hint.replace("--force", "force=True")
        raise


def train_whole(model: torch.nn.Module, names: Collection[str]) -> None:
    parameters = find_parameters(model, names)
    for parameter in parameters.values():
        parameter.requires_grad_(True)
    setattr(unwrap(model, keep_peft=False), TRAINED_WHOLE, frozenset(parameters))


def find_parameters(model: torch.nn.Module, names: Collection[str]) -> dict[str, torch.nn.Parameter]:
    parameters = dict(make_plain_view(model, keep_peft=False).named_parameters(remove_duplicate=False))
    return {name: parameters[name] for name in names if name in parameters}


_LOW_RANK = ("LORA", "ADALORA", "LOHA", "LOKR")
# In other methods, the settings that change what the same tensors do.
_SCALE_FIELD = re.compile(r"alpha|scal|seed|prng")
# These stop a merge. peft serves them all.
_SERVED_BY_PEFT = (Code.NO_FORMULA, Code.NOT_MERGEABLE)


@dataclass(frozen=True)
class Stored:
    """A saved adapter as peft would spell it for one live model."""

    label: str
    config: PeftConfig
    tensors: dict[str, TensorRef]
    """By `_parse_name` their keys."""
    beside: frozenset[str]
    """The names among them that come from a companion file."""


@dataclass(frozen=True)
class Restoration:
    """A load that has passed its checks."""

    model: torch.nn.Module
    targets: dict[str, torch.Tensor]
    values: ReadOnDemand
    in_base: list[str]
    """The targets that are the base's own tensors, which all adapters share."""

    def apply(self) -> None:
        set_values(self.model, self.targets, self.values)


def read_stored(model: torch.nn.Module, adapter: Adapter, name: str | None = None) -> Stored:
    """Spell an adapter for `model`. `name` is the live adapter that it goes into, if that exists already."""
    live = export_config(model, name) if name else {}
    # A setting that the live adapter shares needs no understanding.
    shared = [field for field, value in live.items() if adapter.config.get(field) == value]
    require_sound(adapter, [f for f in adapter.faults if f.name not in shared], allow=_SERVED_BY_PEFT)
    if adapter.dialect.loaded_by_peft:
        tensors = {k: t for k, t in adapter.checkpoint.tensors.items() if k not in adapter.skipped}
        config = PeftConfig(adapter.config, adapter.label)
        if adapter.configured_modules and (factor := config.attention_output_factor) != 1:
            # The installed peft applies these once, and states its own release when it saves.
            tensors |= {k: views.scaled(t, factor) for k, t in tensors.items() if f"{ATTENTION_OUTPUT}B" in k}
            config.values.pop("peft_version", None)
    else:
        spelled = peft_writer.write(adapter, WriteOptions())
        tensors = spelled.tensors
        config = PeftConfig(spelled.config, adapter.label)
    modules = [
        path for path, _ in make_plain_view(model, keep_peft=False).named_modules(remove_duplicate=False)
    ]
    respell = _make_respeller(model, adapter, modules)
    keys = {key: respell(split_key(key, config.method).standard) for key in tensors}
    beside = {respell(PEFT_PREFIX + n): saved.tensor for n, saved in adapter.saved.items() if saved.companion}
    beside = {key.removeprefix(PEFT_PREFIX): tensor for key, tensor in beside.items()}
    named = {_parse_name(keys[key], config.method): tensor for key, tensor in tensors.items()}
    if len(named) < len(tensors):
        raise InputError(
            f"{adapter.label} holds the same tensor under an older and a newer name",
            code=Code.COLLISION,
            hint="Leave one of each pair out with `adapterctl remap-keys --exclude`.",
        )
    config = PeftConfig(renamed_config(config, keys, (), modules), adapter.label)
    return Stored(adapter.label, config, named | beside, frozenset(beside))


def prepare_restoration(
    model: torch.nn.Module, name: str, stored: Stored, also: Collection[str] = ()
) -> Restoration:
    """Check that `stored` fills the adapter `name`, and the base's tensors in `also`."""
    require_unmerged(model)
    live = PeftConfig(export_config(model, name), "the model's config")
    own = {
        _parse_name(key, live.method): tensor
        for key, tensor in collect_resumable_tensors(model, name).items()
    }
    base = state(model, keep_peft=False)
    # A trained copy of a module may not land on the base's own.
    shared = {n: t for n, t in base.items() if n in stored.beside or not stored.config.saved_module(n)}
    targets = {n: base[n] for n in also} | shared | own
    stored = _drop_twin_rows(stored, targets)
    require_fit(stored.label, {n: t.shape for n, t in stored.tensors.items()}, targets, [*own, *also])
    _require_same_strength(stored, live)
    targets, values = {n: targets[n] for n in stored.tensors}, ReadOnDemand(stored.tensors)
    if packed := [n for n, t in targets.items() if stored.tensors[n].dtype.is_float > t.is_floating_point()]:
        raise UnsupportedError(
            f"{stored.label} holds whole tensors that are quantized in the model",
            code=Code.QUANTIZED_BASE,
            details=packed,
            hint="Load the base unquantized, or use load_merged, which quantizes afterwards.",
        )
    require_tied_alike(stored.label, values, targets)
    require_writable(model, targets)
    return Restoration(model, targets, values, [n for n, tensor in targets.items() if tensor is base.get(n)])


def _drop_twin_rows(stored: Stored, targets: Collection[str]) -> Stored:
    """Drop the trainable tokens of a tied head, which peft saves twice and the model has once."""
    rows = {name: t for name, t in stored.tensors.items() if name.endswith(".trainable_tokens_delta")}
    loaded = [tensor for name, tensor in rows.items() if name in targets]
    twins = {n for n in rows if n not in targets and any(has_same_bytes(rows[n], t) for t in loaded)}
    return replace(stored, tensors={name: t for name, t in stored.tensors.items() if name not in twins})


def _parse_name(key: str, method: str) -> str:
    """A whole tensor's plain name, or the key of a method's tensor without peft's prefix."""
    split = split_key(key, method)
    return split.owner if split.owner and not split.adapts else split.standard.removeprefix(PEFT_PREFIX)


def _make_respeller(model: torch.nn.Module, adapter: Adapter, modules: list[str]) -> Callable[[str], str]:
    """From a key saved under any transformers release to the same key for this model."""
    model_type = getattr(getattr(unwrap(model, keep_peft=False), "config", None), "model_type", None)
    rename = Part(adapter.checkpoint, {"model_type": model_type}, {}).architecture.rename
    live = {rename(module): module for module in modules}

    def respell(key: str) -> str:
        name = rename(key.removeprefix(PEFT_PREFIX))
        module = next((parent for parent in parents(name) if parent in live), None)
        if not key.startswith(PEFT_PREFIX) or module is None:
            return key
        return PEFT_PREFIX + live[module] + name[len(module) :]

    return respell


def _require_same_strength(stored: Stored, live: PeftConfig) -> None:
    saved = stored.config
    if live.method in _LOW_RANK:
        keys = (split_key(name, live.method) for name in stored.tensors)
        modules = list(dict.fromkeys(key.owner for key in keys if key.adapts))
        endings = {target.rpartition(".")[2] for target in live.names("target_parameters")}
        modules += [f"{module}.{ending}" for module in modules for ending in endings]
        scales = {m: [config.scale(m, config.rank(m)) for config in (saved, live)] for m in modules}
        differing = [
            f"{module} has the scale {before:g}, and {now:g} in the model"
            for module, (before, now) in scales.items()
            if not math.isclose(before, now, rel_tol=1e-9)
        ]
    else:
        differing = [
            f"{field} is {saved.values[field]}, and {value} in the model"
            for field, value in live.values.items()
            if _SCALE_FIELD.search(field) and saved.values.get(field, value) != value
        ]
    if differing:
        raise InputError(
            f"{stored.label} was trained at another strength than the model's adapter has",
            code=Code.CONFIG_MISMATCH,
            details=differing,
            hint="Build the adapter with the alpha of the saved run.",
        )


def attach(
    model: torch.nn.Module, adapters: Mapping[str, Adapter], active: Sequence[str], trainable: bool
) -> torch.nn.Module:
    stored = {name: read_stored(model, adapter) for name, adapter in adapters.items()}
    for name, saved in stored.items():
        model = add_layers(model, name, saved.config.values, saved.label, trainable and name in active)
    _bring_adapters_to_memory(model)
    loads = {name: prepare_restoration(model, name, saved) for name, saved in stored.items()}
    _require_one_base(loads, active)
    for name in sorted(loads, key=lambda name: name in active):
        loads[name].apply()
    try:
        model.base_model.set_adapter(list(active), inference_mode=not trainable)
    except ValueError as error:
        raise UsageError(
            f"peft cannot run {' and '.join(active)} together",
            details=str(error).splitlines()[-1:],
            hint="Two adapters that each save a whole module cannot be active at once.",
        ) from error
    model.active_adapter = active[0]
    if trainable:
        train_whole(model, [name for adapter in active for name in stored[adapter].beside])
    else:
        model.requires_grad_(False)  # peft leaves biases trainable.
    return model


def _bring_adapters_to_memory(model: torch.nn.Module) -> None:
    """peft leaves an adapter without values where accelerate has offloaded the layer under it."""
    for layer in model.modules():
        hook: Any = getattr(getattr(layer, "base_layer", None), "_hf_hook", None)
        for name in getattr(layer, "adapter_layer_names", ()) if getattr(hook, "offload", False) else ():
            getattr(layer, name).to_empty(device=hook.execution_device)


def _require_one_base(loads: Mapping[str, Restoration], active: Sequence[str]) -> None:
    """Raise if the adapters disagree on tensors that are saved whole, which change the base for all."""
    conflicts = []
    for name, target in {n: load.targets[n] for load in loads.values() for n in load.in_base}.items():
        values = {a: load.values[name].to(target.dtype) for a, load in loads.items() if name in load.in_base}
        chosen = [value for adapter, value in values.items() if adapter in active]
        if len(values) > 1 or not chosen:
            final = chosen[0] if chosen else gather_whole({name: target}, keep=True)[name].cpu()
            conflicts += [f"{a}: {name}" for a, value in values.items() if not torch.equal(value, final)]
    if conflicts:
        raise InputError(
            "the adapters need different values in the base's own tensors, which they all share",
            code=Code.CONFLICTING_TENSORS,
            details=conflicts,
            hint="Give an adapter that changes the base a model of its own, or make it the active one.",
        )
