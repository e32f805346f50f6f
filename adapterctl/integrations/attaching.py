"""Several saved adapters on one base, of which a stated set is active."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from adapterctl.adapters.adapter import Adapter
from adapterctl.errors import Code, InputError, UsageError
from adapterctl.integrations.adapters import add_layers
from adapterctl.integrations.training.multimodal import train_whole
from adapterctl.integrations.training.restoring import Restoration, prepare_restoration, read_stored
from adapterctl.integrations.training.saving import gather_whole


def attach(
    model: torch.nn.Module, adapters: Mapping[str, Adapter], active: Sequence[str], trainable: bool
) -> torch.nn.Module:
    stored = {name: read_stored(model, adapter) for name, adapter in adapters.items()}
    for name, saved in stored.items():
        model = add_layers(model, name, saved.config.values, saved.label, trainable and name in active)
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


def _require_one_base(loads: Mapping[str, Restoration], active: Sequence[str]) -> None:
    """Biases, embeddings and towers are saved whole and change the base for every adapter, active or not."""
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
