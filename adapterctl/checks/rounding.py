"""Whether an update would survive a merge in the base's dtype."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from adapterctl.binding.lookup import Lookup
from adapterctl.compute.measure import total
from adapterctl.compute.rounding import sample_rounding
from adapterctl.errors import Code
from adapterctl.errors.findings import Finding
from adapterctl.plan.steps import Step
from adapterctl.tensors.dtypes import F32, F64, DType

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
