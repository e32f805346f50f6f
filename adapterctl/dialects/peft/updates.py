"""From the tensors that peft stores for a module to its update."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter, Fault
from adapterctl.adapters.kind import ModuleFault
from adapterctl.adapters.kinds.registry import KINDS, ROLES
from adapterctl.adapters.names import tails
from adapterctl.adapters.update import ParameterLora, Update
from adapterctl.dialects.peft.config import PeftConfig
from adapterctl.dialects.peft.keys import Key
from adapterctl.errors import Code
from adapterctl.tensors.ref import TensorRef

Parts = dict[str, tuple[str, TensorRef]]
"""By role: the key and the tensor."""

PARAMETER_ORDER = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")
"""The order in which expert classes declare their parameters. peft nests the first one deepest."""

ATTENTION_OUTPUT = ".base_layer.out_proj.lora_"
"""In the keys of the out_proj that a MultiheadAttention's LoRA brings along."""


def method_of(keys: Iterable[Key]) -> str:
    kinds = (ROLES[key.role] for key in keys if key.role in ROLES)
    return next((kind.method for kind in kinds if not kind.occurs_in_lora), "LORA")


def add_updates(
    adapter: Adapter, modules: dict[tuple[str, int], Parts], config: PeftConfig, ranks_stated: bool
) -> None:
    for (module, depth), parts in modules.items():
        if "ranknum" in parts:
            adapter.skipped[parts.pop("ranknum")[0]] = "used in training only"
        sources = tuple(source for source, _ in parts.values())
        tensors = {role: tensor for role, (_, tensor) in parts.items()}
        if "lora_E" in tensors and all(len(t.shape) == 2 and not t.numel for t in tensors.values()):
            adapter.skipped.update(dict.fromkeys(sources, "pruned to rank 0"))
            continue
        if empty := [(source, t) for source, t in parts.values() if not t.numel]:
            adapter.faults += [
                Fault(Code.EMPTY_TENSOR, source, f"has shape {list(t.shape)}") for source, t in empty
            ]
            continue
        parent = module.rpartition(".")[0]
        in_attention = any(ATTENTION_OUTPUT in key for key in sources) and not _parameters_of(parent, config)
        configured = parent if in_attention else module
        try:
            name, update = _parameter(module, depth, tensors, config) or (
                module,
                next(filter(None, (kind.read(configured, tensors, config) for kind in KINDS.values())), None),
            )
        except ModuleFault as fault:
            adapter.faults.append(Fault(fault.code, configured, fault.cause))
            continue
        if update is None:
            adapter.faults += [Fault(Code.UNPAIRED_TENSOR, source) for source in sources]
            continue
        if in_attention and ranks_stated and (lora := update.as_lora()):
            update = replace(lora, scale=lora.scale * config.attention_output_factor)
        adapter.add_update(name, replace(update, sources=sources))
        if ranks_stated and name in adapter.updates:
            adapter.faults += _disagreements(configured, update, config)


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
    rank = config.rank(name)
    return name, ParameterLora(
        a=tensors["lora_A"],
        b=tensors["lora_B"],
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
