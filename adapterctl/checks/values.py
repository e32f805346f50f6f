"""Findings that only an adapter's values show: broken ones, idle ones, and ones that rounding loses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from adapterctl.adapters.adapter import Adapter, Fault
from adapterctl.adapters.update import Update
from adapterctl.binding.lookup import Lookup
from adapterctl.compute.measure import total
from adapterctl.compute.rounding import sample_rounding
from adapterctl.compute.statistics import is_filled_with, is_finite
from adapterctl.errors import Code
from adapterctl.errors.findings import Finding
from adapterctl.plan.plan import Step
from adapterctl.tensors.dtypes import F32, F64, DType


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
    return faults + find_idle_modules(adapter)


def find_idle_modules(adapter: Adapter) -> list[Fault]:
    faults: list[Fault] = []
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


_SAMPLED_WEIGHTS = 48


def check_rounding(label: str, steps: Sequence[Step]) -> Iterator[Finding]:
    merges = [step.merge for step in steps if step.merge and step.merge.placements]
    sample = (
        [merges[index * len(merges) // _SAMPLED_WEIGHTS] for index in range(_SAMPLED_WEIGHTS)]
        if len(merges) > _SAMPLED_WEIGHTS
        else merges
    )
    overall = total(map(sample_rounding, sample))
    if any(share.is_lost for share in overall.shares.values()):
        yield Finding(
            Code.UPDATE_LOST,
            label,
            f"a merge that rounds to the nearest {sample[0].dtype.name}, as peft's does, "
            f"{describe_loss(overall.survived)} the update",
            hint="Merge with `adapterctl merge`, which keeps it, or serve it as an adapter.",
        ).with_severity("note")


def find_working_dtype(lookup: Lookup) -> DType | None:
    """The `--dtype` with which a merge is judged. Only a float64 base needs one."""
    return F32 if any(tensor.dtype == F64 for tensor in lookup.tensors.values()) else None


def describe_loss(survived: float) -> str:
    """What a coarse rounding does, as the words before "the update"."""
    return "loses most of" if survived < 0.5 else f"loses {1 - survived:.0%} of"
