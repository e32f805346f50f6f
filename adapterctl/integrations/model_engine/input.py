"""What the model engine gives to peft: an adapter's config, and the tensors of its own layers."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Collection
from typing import Any, NamedTuple

import peft

from adapterctl.adapters.adapter import Adapter, Fault, SavedTensor
from adapterctl.adapters.names import PEFT_PREFIX, unwrapped
from adapterctl.checks.faults import require_sound
from adapterctl.dialects.dialect import WriteOptions
from adapterctl.dialects.peft import fields as peft_fields
from adapterctl.dialects.peft import writer as peft_writer
from adapterctl.dialects.peft.config import LAST_TO_DOUBLE, PeftConfig
from adapterctl.dialects.peft.keys import parse_key
from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.storage.names import ADAPTER_CONFIG
from adapterctl.tensors.ref import TensorRef


class PeftInput(NamedTuple):
    config: Any
    tensors: dict[str, TensorRef]
    """By key, as peft saves them."""


def make_peft_input(adapter: Adapter, ignore_fields: Collection[str]) -> PeftInput:
    """A file that peft saved goes in as it is. Any other is first spelled as peft would have saved it."""
    codes = {fault.code for fault in adapter.faults}
    if Code.NO_FORMULA in codes or (
        adapter.dialect.loaded_by_peft and adapter.configured_modules and Code.WRAPPED_KEYS not in codes
    ):
        values, saved = adapter.config, {saved.source for saved in adapter.saved.values()}
        tensors = {
            _standardise_key(k): tensor for k, tensor in adapter.checkpoint.tensors.items() if k not in saved
        }
        if len(tensors) < len(adapter.checkpoint.tensors.keys() - saved):
            raise InputError(
                f"{adapter.label}: different keys mean the same tensor",
                code=Code.COLLISION,
                hint="Leave one of each pair out with --exclude.",
            )
    else:
        spelled = peft_writer.write(adapter, WriteOptions())
        values = json.loads(spelled.side_files[ADAPTER_CONFIG])
        tensors = {key: tensor for key, tensor in spelled.tensors.items() if parse_key(key).part == "update"}
    return PeftInput(_build_config(adapter, values, ignore_fields), tensors)


def set_aside_whole(adapter: Adapter, given: PeftInput, model_names: Collection[str]) -> Adapter:
    """Move the model's own tensors out of `given`: they replace the base's with no help from peft.

    The reader has done so for the methods that it knows. Returns the adapter with nothing but these.
    """
    whole = dataclasses.replace(adapter, updates={}, saved=dict(adapter.saved), faults=[])
    config = PeftConfig(adapter.config, adapter.label)
    for source in list(given.tensors):
        key = parse_key(source)
        if key.part == "plain" and key.name in model_names:
            is_copy = not key.depth and config.saved_module(key.name) is not None
            whole.add_saved(
                key.name, SavedTensor(given.tensors.pop(source), source, "module" if is_copy else "base")
            )
    require_sound(whole)
    return whole


def _standardise_key(key: str) -> str:
    """Tensors that all layers share lie directly under `base_model.`."""
    name = unwrapped(key)
    return name if name.startswith("base_model.") else PEFT_PREFIX + name


def _build_config(adapter: Adapter, values: dict[str, Any], ignore_fields: Collection[str]) -> Any:
    method = values.get("peft_type") or adapter.method
    config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING.get(method)
    if config_class is None:
        raise UnsupportedError(
            f"{adapter.label}: peft {peft.__version__} has no method {method}",
            code=Code.UNKNOWN_METHOD,
            hint="Upgrade it: pip install --upgrade peft",
        )
    known = {field.name for field in dataclasses.fields(config_class) if field.init}
    unknown = {name for name in values.keys() - known - {*ignore_fields} if not peft_fields.is_known(name)}
    require_sound(
        adapter,
        [
            Fault(Code.UNKNOWN_FIELD, f, f"is {values[f]!r:.60}")
            for f in sorted(unknown)
            if peft_fields.is_set(values[f])
        ],
    )
    settings = {field: value for field, value in values.items() if field in known}
    # Trainable parameters are the ones that the file must hold.
    settings |= {"task_type": None, "inference_mode": False}
    if method == "LORA" and not settings.get("peft_version"):
        settings["peft_version"] = LAST_TO_DOUBLE  # As peft assumes of a saved config that names no release.
    if peft_fields.changes_base(adapter.initialisation):
        settings["init_lora_weights"] = True  # The base is already the residual one.
    try:
        return config_class(**settings)
    except Exception as error:
        raise InputError(
            f"{adapter.label}: peft refuses its config: {error}",
            code=Code.BAD_CONFIG,
            hint="Correct the file, or pass another with --config.",
        ) from error
