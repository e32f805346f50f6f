"""Faults that only an adapter's values show."""

from __future__ import annotations

from adapterctl.adapters.adapter import Adapter, Fault
from adapterctl.adapters.update import Update
from adapterctl.compute.statistics import is_filled_with, is_finite
from adapterctl.errors import Code


def find_value_faults(adapter: Adapter) -> list[Fault]:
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
        cause = "has alpha 0" if adapter.updates[module].scale == 0 else ""
        faults.append(Fault(Code.ZERO_UPDATE if dead else Code.ZERO_MODULES, module, cause))
    return faults


def does_nothing(update: Update) -> bool:
    return update.scale == 0 or any(is_filled_with(*idle) for idle in update.idle_values())
