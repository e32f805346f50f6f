"""The adapters in a live model: their names, settings and tensors."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Collection, Mapping
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from adapterctl.adapters.names import PEFT_PREFIX
from adapterctl.dialects.dialect import Spelled
from adapterctl.dialects.peft.prompts import TABLE
from adapterctl.dialects.peft.writer import WEIGHTS_NAME
from adapterctl.errors import Code, InputError, OutputError, UnsupportedError, UsageError
from adapterctl.execution.destination import Destination
from adapterctl.execution.runner import execute
from adapterctl.integrations.tensors import gathered
from adapterctl.integrations.wrappers import make_plain_view, state, unwrap
from adapterctl.plan.plan import Plan
from adapterctl.storage.names import ADAPTER_CONFIG
from adapterctl.storage.text import encode_json
from adapterctl.tensors.ref import TensorRef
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
    return Spelled(WEIGHTS_NAME, tensors, side_files={ADAPTER_CONFIG: encode_json(values)})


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
