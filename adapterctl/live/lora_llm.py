"""A multimodal fine-tune: LoRA on the language model, with the tower and the aligner trained whole."""

import contextlib
import copy
import functools
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import peft
import torch
from peft import LoraConfig, PeftModel
from peft.tuners.tuners_utils import check_target_module_exists
from torch.nn import Module
from transformers.pytorch_utils import Conv1D

from adapterctl.adapters.names import PEFT_PREFIX, tails, unwrapped
from adapterctl.architectures.language.towers import find_towers
from adapterctl.commands.command import operation
from adapterctl.commands.options import list_names
from adapterctl.dialects.dialect import Spelled
from adapterctl.dialects.peft.companions import VIT_NAME
from adapterctl.dialects.peft.writer import select_exactly
from adapterctl.errors import Code, InputError, UnsupportedError, UsageError
from adapterctl.execution.destination import Destination
from adapterctl.integrations import adapters
from adapterctl.integrations.tensors import gather_for_writing, is_first_process, is_partitioned, keep_in_step
from adapterctl.integrations.wrappers import find_engine, is_bound_to_training, make_plain_view, state, unwrap
from adapterctl.surgery.reader import Reader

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

    base = _unwrap_base(model)
    config = copy.deepcopy(config) if config else LoraConfig(task_type="CAUSAL_LM")
    if not isinstance(config, LoraConfig):
        raise UsageError(f"config is a {type(config).__name__}, where a peft.LoraConfig is expected")
    view = make_plain_view(base, keep_peft=False)
    names = [name for name, _ in view.named_parameters(remove_duplicate=False)]
    try:
        towers = find_towers(
            names,
            getattr(getattr(base, "config", None), "model_type", None),
            vision_prefixes=list_names(vision_prefixes),
            aligner_prefixes=list_names(aligner_prefixes),
        )
    except InputError as error:
        error.hint = "Name the tower with vision_prefixes, and the aligner with aligner_prefixes."
        raise
    whole = list(filter(towers.holds, names))
    _require_trainable(base, whole)
    modules = dict(view.named_modules())
    linear = [
        n for n, m in modules.items() if isinstance(m, (torch.nn.Linear, Conv1D)) and not towers.holds(n)
    ]
    head = view.get_output_embeddings() if hasattr(view, "get_output_embeddings") else None
    targets = _choose_targets(config, linear, [name for name in linear if modules[name] is head])
    config.target_modules = select_exactly(targets, modules)
    config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
    model = peft.get_peft_model(base, config)
    adapters.train_whole(model, whole)
    _keep_tower_in_checkpoints(model)
    return model


@operation
def save_lora_llm(model: Module, output: str | os.PathLike[str], *, force: bool = False) -> None:
    """Write a PEFT folder, with the parameters that are trained whole in `vit.safetensors`.

    Process 0 writes it, whole or not at all. `force` replaces an earlier save, but never a folder that holds
    optimizer state.
    """

    destination = Destination(output, force)
    name = adapters.choose_adapter(model, None)
    whole = _add_buffers(model, _list_trained_whole(model, name))
    if not whole:
        raise UsageError(
            f"the model trains nothing but its adapter, so there is no {VIT_NAME} to write",
            code=Code.NO_TOWER,
            hint="Make the model with prepare_lora_llm, or save it with peft.",
        )
    writes = is_first_process()
    files = adapters.make_peft_files(
        gather_for_writing(adapters.collect_resumable_tensors(model, name), writes),
        adapters.export_config(model, name),
    )
    files.companions[VIT_NAME] = gather_for_writing({PEFT_PREFIX + n: t for n, t in whole.items()}, writes)
    with keep_in_step([model]):
        if writes:
            adapters.write_adapters(destination, {"": files})


@operation
def load_lora_llm(model: Module, source: str | os.PathLike[str], *, revision: str | None = None) -> Module:
    """Load an adapter and its `vit.safetensors`, ready to train on.

    A prepared model, wrapped or not, is loaded in place and returned; DeepSpeed's float32 master weights are
    set too. A plain base gets the adapter of the saved config, and the result is as from `prepare_lora_llm`.
    """

    with keep_in_step([model]):
        name = adapters.choose_adapter(model, None) if adapters.configs(model) else None
        stored = _open_with_tower(model, source, revision, name)
    if name is None:
        name = _NAME
        model = adapters.add_layers(_unwrap_base(model), name, stored.config.values, stored.label, True)
        _keep_tower_in_checkpoints(model)
    with keep_in_step([model]):
        load = adapters.prepare_restoration(model, name, stored, also=_list_trained_whole(model, name))
        whole = stored.beside.intersection(load.in_base)
        _require_trainable(model, whole)
    load.apply()
    adapters.train_whole(model, whole)
    return model


def _open_with_tower(
    model: Module, source: str | os.PathLike[str], revision: str | None, name: str | None
) -> adapters.Stored:

    stored = adapters.read_stored(model, Reader(revision=revision).open_adapter(source), name)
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

    type(model).save_pretrained(model, save_directory, *args, **kwargs)
    if _NAME not in (kwargs.get("selected_adapters") or model.peft_config):
        return
    tower = _collect_tower_state(model, _NAME, kwargs.get("state_dict"))
    if not (tower and kwargs.get("is_main_process", True)):
        return
    path, named = os.path.join(save_directory, VIT_NAME), {PEFT_PREFIX + n: t for n, t in tower.items()}
    if partitioned := [name for name, tensor in named.items() if is_partitioned(tensor)]:
        raise UsageError(
            f"{path} cannot be written by one process, because ZeRO-3 has partitioned its tensors",
            details=partitioned,
            hint="Pass the gathered state_dict, or call live.save_lora_llm in every process.",
        )
    adapters.write_adapters(
        Destination(path, force=True), {"": Spelled(VIT_NAME, gather_for_writing(named, True))}
    )


@operation
def _load_adapter(model: PeftModel, model_id: str, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    """Load as peft does, with the tower. What the script has frozen stays so, as its optimizer expects."""

    load = functools.partial(type(model).load_adapter, model, model_id, adapter_name, *args, **kwargs)
    if adapter_name != _NAME or _NAME not in model.peft_config:
        return load()
    source = os.path.join(model_id, kwargs["subfolder"]) if kwargs.get("subfolder") else model_id
    stored = _open_with_tower(model, source, kwargs.get("revision"), _NAME)
    tower = adapters.prepare_restoration(model, _NAME, stored, also=_list_trained_whole(model, _NAME))
    result = load()
    tower.apply()
    return result


def _unwrap_base(model: Module) -> Module:
    """`model` without its wrappers, ready to be given an adapter."""
    base = unwrap(model)
    if adapters.configs(model):
        raise UsageError(
            "the model already has an adapter", details=adapters.configs(model), hint="Pass a plain base."
        )
    if find_engine(model) or is_bound_to_training(base):
        raise UsageError(
            "DeepSpeed's engine would not train layers that are added after it was made",
            hint="Add the adapter before deepspeed.initialize.",
        )
    return base


def _require_trainable(model: Module, names: Collection[str]) -> None:
    """Raise unless setting `requires_grad` on these tensors of the base would get them trained."""
    frozen = {name: p for name, p in adapters.find_parameters(model, names).items() if not p.requires_grad}
    if packed := [name for name, parameter in frozen.items() if not parameter.is_floating_point()]:
        raise UnsupportedError(
            "the tower is quantized, so it cannot be trained whole",
            code=Code.QUANTIZED_BASE,
            details=packed,
            hint="List the tower and the aligner in llm_int8_skip_modules when loading the model.",
        )
    if frozen and is_bound_to_training(model):
        raise UsageError(
            "the tower was frozen when DDP or DeepSpeed took the model, so it would not be trained",
            details=frozen,
            hint="Call prepare_lora_llm or load_lora_llm before wrapping the model.",
        )


def _list_trained_whole(model: Module, adapter_name: str) -> list[str]:
    """The plain names of the base's parameters that are or were trainable, and are not the adapter's."""
    earlier = getattr(unwrap(model, keep_peft=False), adapters.TRAINED_WHOLE, ())
    in_adapter = {id(tensor) for tensor in adapters.collect_adapter_tensors(model, adapter_name).values()}
    return [
        name
        for name, tensor in state(model, keep_peft=False).items()
        if (tensor.requires_grad or name in earlier) and id(tensor) not in in_adapter
    ]


def _add_buffers(model: Module, names: Collection[str]) -> dict[str, torch.Tensor]:
    """These parameters of the base, and the buffers of their modules, such as BatchNorm's running means."""
    wanted, owners = set(names), {name.rpartition(".")[0] for name in names}
    return {
        name: tensor
        for name, tensor in state(model, keep_peft=False).items()
        if name in wanted
        or (name.rpartition(".")[0] in owners and not isinstance(tensor, torch.nn.Parameter))
    }


def _collect_tower_state(
    model: Module, adapter_name: str, gathered: Mapping[str, torch.Tensor] | None
) -> dict[str, torch.Tensor]:
    """What is trained whole, by its plain names, for a save by one process alone.

    A trainer passes the `gathered` state dict of a sharded model. Empty if that has no tower.
    """
    names = getattr(unwrap(model, keep_peft=False), adapters.TRAINED_WHOLE, ())
    if gathered is None:
        return _add_buffers(model, _list_trained_whole(model, adapter_name))
    with contextlib.suppress(UnsupportedError):  # FSDP hides the parameters.
        names = _list_trained_whole(model, adapter_name)
    owners = {unwrapped(name).rpartition(".")[0] for name in names}
    plain = {unwrapped(key).replace(".base_layer.", "."): tensor for key, tensor in gathered.items()}
    return {name: tensor for name, tensor in plain.items() if name.rpartition(".")[0] in owners}


def _choose_targets(config: Any, linear: list[str], heads: list[str]) -> list[str]:
    """The language model's `linear` layers that `config` selects."""
    asked = config.target_modules
    if not asked or asked == "all-linear":
        linear = [name for name in linear if name not in heads]
        config.target_modules = asked = {name.rpartition(".")[2] for name in linear}
    targets = [name for name in linear if check_target_module_exists(config, name)]
    endings = {tail for name in linear for tail in tails(name)}
    unused = sorted(set(asked) - endings) if not isinstance(asked, str) else []
    if unused or not targets:
        raise InputError(
            "target_modules has an entry that matches no linear layer of the language model",
            code=Code.UNUSED_PATTERN,
            details=unused or [str(asked)],
            hint=f"Its linear layers are: {', '.join(sorted({name.rpartition('.')[2] for name in linear}))}.",
        )
    return targets
