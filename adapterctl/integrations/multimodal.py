"""LoRA on a language model, beside towers and aligners that are trained whole."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import check_target_module_exists
from transformers.pytorch_utils import Conv1D

from adapterctl.adapters.names import tails, unwrapped
from adapterctl.architectures.language.towers import find_towers
from adapterctl.dialects.peft.writer import select_exactly
from adapterctl.errors import Code, InputError, UnsupportedError, UsageError
from adapterctl.integrations.adapters import collect_adapter_tensors, configs
from adapterctl.integrations.wrappers import find_engine, is_bound_to_training, make_plain_view, state, unwrap

# On the base: what has been trainable, so that a tower frozen halfway through a run is still saved.
_TRAINED = "_adapterctl_trained_whole"


def unwrap_base(model: torch.nn.Module) -> torch.nn.Module:
    """`model` without its wrappers, ready to be given an adapter."""
    base = unwrap(model)
    if configs(model):
        raise UsageError(
            "the model already has an adapter", details=configs(model), hint="Pass a plain base."
        )
    if find_engine(model) or is_bound_to_training(base):
        raise UsageError(
            "DeepSpeed's engine would not train layers that are added after it was made",
            hint="Add the adapter before deepspeed.initialize.",
        )
    return base


def add_language_lora(
    base: torch.nn.Module, config: Any, vision_prefixes: Sequence[str], aligner_prefixes: Sequence[str]
) -> torch.nn.Module:
    config = copy.deepcopy(config) if config else peft.LoraConfig(task_type="CAUSAL_LM")
    if not isinstance(config, peft.LoraConfig):
        raise UsageError(f"config is a {type(config).__name__}, where a peft.LoraConfig is expected")
    view = make_plain_view(base, keep_peft=False)
    names = [name for name, _ in view.named_parameters(remove_duplicate=False)]
    try:
        towers = find_towers(
            names,
            getattr(getattr(base, "config", None), "model_type", None),
            vision_prefixes=vision_prefixes,
            aligner_prefixes=aligner_prefixes,
        )
    except InputError as error:
        error.hint = "Name the tower with vision_prefixes, and the aligner with aligner_prefixes."
        raise
    whole = list(filter(towers.holds, names))
    require_trainable(base, whole)
    modules = dict(view.named_modules())
    linear = [
        n for n, m in modules.items() if isinstance(m, (torch.nn.Linear, Conv1D)) and not towers.holds(n)
    ]
    head = view.get_output_embeddings() if hasattr(view, "get_output_embeddings") else None
    targets = _choose_targets(config, linear, [name for name in linear if modules[name] is head])
    config.target_modules = select_exactly(targets, modules)
    config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
    model = peft.get_peft_model(base, config)
    train_whole(model, whole)
    return model


def require_trainable(model: torch.nn.Module, names: Collection[str]) -> None:
    """Raise unless setting `requires_grad` on these tensors of the base would get them trained."""
    frozen = {name: p for name, p in _find_parameters(model, names).items() if not p.requires_grad}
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


def train_whole(model: torch.nn.Module, names: Collection[str]) -> None:
    parameters = _find_parameters(model, names)
    for parameter in parameters.values():
        parameter.requires_grad_(True)
    setattr(unwrap(model, keep_peft=False), _TRAINED, frozenset(parameters))


def list_trained_whole(model: torch.nn.Module, adapter_name: str) -> list[str]:
    """The plain names of the base's parameters that are or were trainable, and are not the adapter's."""
    earlier = getattr(unwrap(model, keep_peft=False), _TRAINED, ())
    in_adapter = {id(tensor) for tensor in collect_adapter_tensors(model, adapter_name).values()}
    return [
        name
        for name, tensor in state(model, keep_peft=False).items()
        if (tensor.requires_grad or name in earlier) and id(tensor) not in in_adapter
    ]


def add_buffers(model: torch.nn.Module, names: Collection[str]) -> dict[str, torch.Tensor]:
    """These parameters of the base, and the buffers of their modules, such as BatchNorm's running means."""
    wanted, owners = set(names), {name.rpartition(".")[0] for name in names}
    return {
        name: tensor
        for name, tensor in state(model, keep_peft=False).items()
        if name in wanted
        or (name.rpartition(".")[0] in owners and not isinstance(tensor, torch.nn.Parameter))
    }


def collect_tower_state(
    model: torch.nn.Module, adapter_name: str, gathered: Mapping[str, torch.Tensor] | None
) -> dict[str, torch.Tensor]:
    """What is trained whole, by its plain names, for a save by one process alone.

    A trainer passes the `gathered` state dict of a sharded model. Empty if that has no tower.
    """
    names = getattr(unwrap(model, keep_peft=False), _TRAINED, ())
    if gathered is None:
        return add_buffers(model, list_trained_whole(model, adapter_name))
    with contextlib.suppress(UnsupportedError):  # FSDP hides the parameters.
        names = list_trained_whole(model, adapter_name)
    owners = {unwrapped(name).rpartition(".")[0] for name in names}
    plain = {unwrapped(key).replace(".base_layer.", "."): tensor for key, tensor in gathered.items()}
    return {name: tensor for name, tensor in plain.items() if name.rpartition(".")[0] in owners}


def _find_parameters(model: torch.nn.Module, names: Collection[str]) -> dict[str, torch.nn.Parameter]:
    parameters = dict(make_plain_view(model, keep_peft=False).named_parameters(remove_duplicate=False))
    return {name: parameters[name] for name in names if name in parameters}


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
