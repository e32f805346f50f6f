"""A multimodal fine-tune: LoRA on the language model, with the tower and the aligner trained whole."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from adapterctl.adapters.names import PEFT_PREFIX
from adapterctl.commands.command import operation
from adapterctl.commands.inputs import open_adapter
from adapterctl.commands.options import list_names
from adapterctl.dialects.dialect import ReadOptions
from adapterctl.dialects.peft.companions import VIT_NAME
from adapterctl.errors import Code, InputError, UsageError
from adapterctl.execution.destination import Destination

if TYPE_CHECKING:
    from peft import LoraConfig, PeftModel
    from torch.nn import Module

    from adapterctl.integrations.restoration import Stored

_NAME = "default"


def prepare_lora_llm(
    model: Module,
    config: LoraConfig | None = None,
    *,
    vision_prefixes: Sequence[str] = (),
    aligner_prefixes: Sequence[str] = (),
) -> PeftModel:
    """Put LoRA on the language model's linear layers, and make the towers and aligners trainable.

    `config.target_modules` chooses among those layers; by default it is all but the output head. The prefixes
    are needed only where the family is not recognised. As with peft, `model` is changed in place. The result
    is not in DDP or compiled, even if `model` was: wrap it afterwards.

    Its `save_pretrained` and `load_adapter` include `vit.safetensors`, so Trainer keeps the tower.
    """
    from adapterctl.integrations.multimodal import add_language_lora, unwrap_base

    prepared = add_language_lora(
        unwrap_base(model), config, list_names(vision_prefixes), list_names(aligner_prefixes)
    )
    _keep_tower_in_checkpoints(prepared)
    return prepared


@operation
def save_lora_llm(model: Module, output: str | os.PathLike[str], *, force: bool = False) -> None:
    """Write a PEFT folder, with the parameters that are trained whole in `vit.safetensors`.

    Process 0 writes it, whole or not at all. `force` replaces an earlier save, but never a folder that holds
    optimizer state.
    """
    from adapterctl.integrations import adapters, multimodal, tensors

    destination = Destination(output, force)
    name = adapters.choose_adapter(model, None)
    whole = multimodal.add_buffers(model, multimodal.list_trained_whole(model, name))
    if not whole:
        raise UsageError(
            f"the model trains nothing but its adapter, so there is no {VIT_NAME} to write",
            code=Code.NO_TOWER,
            hint="Make the model with prepare_lora_llm, or save it with peft.",
        )
    writes = tensors.is_first_process()
    files = adapters.make_peft_files(
        tensors.gather_for_writing(adapters.collect_resumable_tensors(model, name), writes),
        adapters.export_config(model, name),
    )
    files.companions[VIT_NAME] = tensors.gather_for_writing(
        {PEFT_PREFIX + n: t for n, t in whole.items()}, writes
    )
    with tensors.keep_in_step([model]):
        if writes:
            adapters.write_folder(destination, {"": files})


@operation
def load_lora_llm(model: Module, source: str | os.PathLike[str], *, revision: str | None = None) -> Module:
    """Load an adapter and its `vit.safetensors`, ready to train on.

    A prepared model, wrapped or not, is loaded in place and returned; DeepSpeed's float32 master weights are
    set too. A plain base gets the adapter of the saved config, and the result is as from `prepare_lora_llm`.
    """
    from adapterctl.integrations import adapters, multimodal, restoration, tensors

    with tensors.keep_in_step([model]):
        name = adapters.choose_adapter(model, None) if adapters.configs(model) else None
        stored = _open_with_tower(model, source, revision, name)
    if name is None:
        name = _NAME
        model = adapters.add_layers(
            multimodal.unwrap_base(model), name, stored.config.values, stored.label, True
        )
        _keep_tower_in_checkpoints(model)
    with tensors.keep_in_step([model]):
        load = restoration.prepare_restoration(
            model, name, stored, also=multimodal.list_trained_whole(model, name)
        )
        whole = stored.beside.intersection(load.in_base)
        multimodal.require_trainable(model, whole)
    load.apply()
    multimodal.train_whole(model, whole)
    return model


def _open_with_tower(
    model: Module, source: str | os.PathLike[str], revision: str | None, name: str | None
) -> Stored:
    from adapterctl.integrations.restoration import read_stored

    stored = read_stored(model, open_adapter(source, ReadOptions(), revision), name)
    if not stored.beside:
        raise InputError(
            f"{stored.label} has no {VIT_NAME}, so the tower would keep the values it has",
            code=Code.NO_TOWER,
            hint="`adapterctl split-vit` makes one from a full checkpoint of the run.",
        )
    return stored


def _keep_tower_in_checkpoints(model: PeftModel) -> None:
    """Wrap the methods by which trainers save and resume. Unlike closures, partials follow a deep copy."""
    model.save_pretrained = functools.partial(_save_pretrained, model)
    model.load_adapter = functools.partial(_load_adapter, model)


def _save_pretrained(model: PeftModel, save_directory: str, *args: Any, **kwargs: Any) -> None:
    from adapterctl.integrations import adapters, multimodal

    type(model).save_pretrained(model, save_directory, *args, **kwargs)
    if _NAME not in (kwargs.get("selected_adapters") or model.peft_config):
        return
    tower = multimodal.collect_tower_state(model, _NAME, kwargs.get("state_dict"))
    if tower and kwargs.get("is_main_process", True):
        named = {PEFT_PREFIX + name: tensor for name, tensor in tower.items()}
        adapters.replace_file(os.path.join(save_directory, VIT_NAME), named)


@operation
def _load_adapter(model: PeftModel, model_id: str, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    """Load as peft does, with the tower. What the script has frozen stays so, as its optimizer expects."""
    from adapterctl.integrations import multimodal, restoration

    load = functools.partial(type(model).load_adapter, model, model_id, adapter_name, *args, **kwargs)
    if adapter_name != _NAME or _NAME not in model.peft_config:
        return load()
    source = os.path.join(model_id, kwargs["subfolder"]) if kwargs.get("subfolder") else model_id
    stored = _open_with_tower(model, source, kwargs.get("revision"), _NAME)
    tower = restoration.prepare_restoration(
        model, _NAME, stored, also=multimodal.list_trained_whole(model, _NAME)
    )
    result = load()
    tower.apply()
    return result
