"""Where each of an adapter's updates and saved tensors lands in a base."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

from adapterctl.adapter.kinds.parameter import ParameterLora
from adapterctl.adapter.model import Adapter, Fault, SavedTensor
from adapterctl.adapter.update import Update
from adapterctl.binding.lookup import Lookup
from adapterctl.binding.moves import Move
from adapterctl.binding.placement import Placement
from adapterctl.binding.ties import embeddings, head_module
from adapterctl.checkpoint.tensor import Shape

# The top-level modules that a task class adds to a backbone.
HEADS = frozenset(
    (
        "score",
        "classifier",
        "pre_classifier",
        "classification_head",
        "qa_outputs",
        "lm_head",
        "v_head",
        "pooler",
    )
)
_CONV1D_FAMILIES = frozenset(("gpt2", "openai-gpt", "imagegpt", "decision_transformer"))
_CONV1D_LAYERS = frozenset(("c_attn", "c_proj", "c_fc", "q_attn"))


@dataclass
class Binding:
    adapter: Adapter
    placements: list[tuple[str, Placement]] = field(default_factory=list)
    """With each tensor's stored name."""
    saved: dict[str, SavedTensor] = field(default_factory=dict)
    """By stored name; a name that the base lacks is a new tensor."""
    names: dict[str, str] = field(default_factory=dict)
    """From each of the adapter's modules and saved tensors that bound, to its name in the base in memory."""
    moves: list[Move] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)


def bind(adapter: Adapter, lookup: Lookup, weight: float = 1.0) -> Binding:
    targets = {module: _weight_name(module, update) for module, update in adapter.updates.items()}
    wanted = {
        name: functools.partial(_resembles, saved.tensor.shape)
        for name, saved in adapter.saved.items()
        if not _is_head(name) or lookup.shape(lookup.memory_name(name)) is not None
    } | {targets[module]: functools.partial(_may_fit, update) for module, update in adapter.updates.items()}
    found = lookup.find(wanted)
    binding = Binding(adapter, moves=found.moves, faults=found.faults)

    for name, saved in adapter.saved.items():
        _bind_saved(binding, lookup, name, saved, found.names.get(name))
    for module, update in adapter.updates.items():
        target = found.names.get(targets[module]) or binding.names.get(targets[module])
        if target is None:
            binding.faults.append(Fault("unmatched", module, "is not in the base"))
        elif fault := _bind_update(binding, lookup, target, Placement(update, weight=weight)):
            binding.faults.append(Fault(fault[0], module, fault[1]))
        else:
            binding.names[module] = (
                target if isinstance(update, ParameterLora) else target.removesuffix(".weight")
            )
    return binding


def _weight_name(module: str, update: Update) -> str:
    return module if isinstance(update, ParameterLora) else f"{module}.weight"


def _is_head(name: str) -> bool:
    return name.partition(".")[0] in HEADS


def _resembles(saved: Shape, stored: Shape) -> bool:
    return saved == stored or (
        len(saved) == 2 and saved[1:] == stored[1:]
    )  # The vocabulary may have changed.


def _may_fit(update: Update, shape: Shape) -> bool:
    return update.fits(shape) or update.fits(shape[::-1]) or isinstance(update, ParameterLora)


def _bind_saved(binding: Binding, lookup: Lookup, name: str, saved: SavedTensor, target: str | None) -> None:
    if target not in lookup.stored:
        # LLaVA's projector is trained onto a text-only base.
        is_new = _is_head(name) or ".pooler." in name or saved.companion == "non_lora_trainables.bin"
        if not is_new:
            binding.faults.append(Fault("unmatched", name, "is not in the base"))
            return
        target = stored = name
    else:
        stored = lookup.stored[target]
        before, after = lookup.tensors[stored].shape, saved.tensor.shape
        if before != after and not (_may_change_rows(lookup, stored) and before[1:] == after[1:]):
            binding.faults.append(
                Fault("shape-mismatch", name, f"is {list(after)}, and {list(before)} in the base")
            )
            return
    if stored in binding.saved:
        binding.faults.append(Fault("collision", saved.source, f"and {binding.saved[stored].source}"))
    binding.saved[stored] = saved
    binding.names[name] = target


def _may_change_rows(lookup: Lookup, stored: str) -> bool:
    name = lookup.memory_name(stored)
    return (
        _is_head(name)
        or name.rpartition(".")[0] == head_module(lookup.base)
        or any(stored in tie.members for tie in lookup.ties)
        or stored in embeddings(lookup.base)
    )


def _bind_update(
    binding: Binding, lookup: Lookup, target: str, placement: Placement
) -> tuple[str, str] | None:
    """Record the placements, or return the fault's code and cause."""
    update, module = placement.update, target.removesuffix(".weight")
    fused = f"{module}.in_proj_weight" in lookup.stored
    names = (f"{module}.in_proj_weight", f"{module}.in_proj_bias") if fused else (target, f"{module}.bias")
    stored, bias = (lookup.stored.get(name, name) for name in names)
    # A saved tensor takes the place of its own weight and, if it is the base's own, of those tied to it.
    sharing = [m for tie in lookup.ties if stored in tie.members for m in tie.members if m in binding.saved]
    saved = binding.saved.get(stored) or next(
        (binding.saved[m] for m in sharing if binding.saved[m].role == "base"), None
    )
    tensor = saved.tensor if saved else lookup.tensors[stored]
    if not tensor.dtype.is_float:
        return "quantized-base", f"is {tensor.dtype.name} in the base, in a storage format that is not known"
    transposed = _is_transposed(binding.adapter, lookup, module, update, tensor.shape)
    if transposed is None or isinstance(update, ParameterLora):
        return (
            "shape-mismatch",
            f"updates a weight of {list(update.shape)}, and the base's is {list(tensor.shape)}",
        )
    has_bias = bias in lookup.tensors or bias in binding.saved
    if update.needs_bias and not has_bias:
        return "missing-bias", "has a lora_bias, and the base's layer has no bias to add it to"
    binding.placements.append((stored, Placement(update, transposed, placement.weight)))
    if has_bias and (on_bias := update.on_bias()):
        binding.placements.append((bias, Placement(on_bias, False, placement.weight)))
    return None


def _is_transposed(
    adapter: Adapter, lookup: Lookup, module: str, update: Update, shape: Shape
) -> bool | None:
    """Shapes decide; for square weights the architecture does, as peft's `fan_in_fan_out` is unreliable."""
    fitting = [
        transposed
        for transposed in ((False, True) if update.transposed is None else (update.transposed,))
        if (len(shape) == 2 and update.fits(shape[::-1]) if transposed else update.fits(shape))
    ]
    base = lookup.base
    if update.transposed is not None or not fitting:
        return fitting[0] if fitting else None
    if base.model_type:
        conv1d = module.rpartition(".")[2] in _CONV1D_LAYERS and not _CONV1D_FAMILIES.isdisjoint(
            base.model_types
        )
    else:
        conv1d = _has_conv1d_shapes(lookup, module)
    if conv1d or (len(fitting) == 1 and fitting[0]):
        # Factors that fit only the other way round are otherwise a broken adapter, not a Conv1D.
        stated = adapter.config.get("fan_in_fan_out") or adapter.dialect == "loralib"
        return True if True in fitting and (conv1d or stated) else None if fitting[0] else False
    return False


def _has_conv1d_shapes(lookup: Lookup, module: str) -> bool:
    """With no config, GPT-2's layout shows in its fused attention weight, which is wider than it is long."""
    block = module.rpartition(".")[0].rpartition(".")[0]
    shape = lookup.shape(f"{block}.attn.c_attn.weight".lstrip("."))
    return module.rpartition(".")[2] in _CONV1D_LAYERS and shape is not None and shape[0] < shape[-1]
