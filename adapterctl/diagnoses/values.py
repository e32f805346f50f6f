"""Faults that only an adapter's values show."""

from __future__ import annotations

from adapterctl.adapters.adapter import Adapter, Fault
from adapterctl.adapters.kinds.ia3 import Ia3
from adapterctl.adapters.update import Update
from adapterctl.compute.statistics import flat_tiles, is_finite, is_zero
from adapterctl.errors import Code

# These add to the product of the other tensors, or rescale it.
_NOT_FACTORS = ("lora_B.bias", "lora_magnitude_vector", "token_adapter.trainable_tokens_delta")


def value_faults(adapter: Adapter) -> list[Fault]:
    saved = {} if adapter.holds_base else {saved.source: saved.tensor for saved in adapter.saved.values()}
    tensors = saved | {
        f"{module}.{role}": tensor
        for module, update in adapter.updates.items()
        for role, tensor in update.tensors().items()
    }
    faults = [
        Fault(Code.NOT_FINITE, name) for name, t in tensors.items() if t.dtype.is_float and not is_finite(t)
    ]
    if any(fault.code == Code.ZERO_ALPHA for fault in adapter.faults):
        return faults
    idle = [module for module, update in adapter.updates.items() if does_nothing(update)]
    # A trained head or tower beside an untrained LoRA still changes the outputs.
    trained_copies = any(saved.role == "module" for saved in adapter.saved.values())
    dead = len(idle) == len(adapter.updates) and not trained_copies
    for module in idle:
        cause = "has alpha 0" if adapter.updates[module].describe()[3] == 0 else ""
        faults.append(Fault(Code.ZERO_UPDATE if dead else Code.ZERO_MODULES, module, cause))
    return faults


def does_nothing(update: Update) -> bool:
    if isinstance(update, Ia3):
        return all((values == 1).all() for values in flat_tiles(update.vector))
    factors = [tensor for role, tensor in update.tensors().items() if role not in _NOT_FACTORS]
    return update.describe()[3] == 0 or any(map(is_zero, factors))
