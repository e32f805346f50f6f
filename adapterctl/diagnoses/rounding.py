"""Whether an update would survive a merge in the base's dtype."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from adapterctl.compute.audit import sample_rounding
from adapterctl.compute.measure import MOSTLY_LOST, total
from adapterctl.diagnoses.finding import Finding
from adapterctl.errors import Code
from adapterctl.plan.steps import Step

_SAMPLED_WEIGHTS = 48


def check_rounding(label: str, steps: Sequence[Step]) -> Iterator[Finding]:
    merges = [step.merge for step in steps if step.merge and step.merge.placements]
    sample = (
        [merges[index * len(merges) // _SAMPLED_WEIGHTS] for index in range(_SAMPLED_WEIGHTS)]
        if len(merges) > _SAMPLED_WEIGHTS
        else merges
    )
    error = total(map(sample_rounding, sample)).relative_error
    if error >= MOSTLY_LOST:
        yield Finding(
            Code.UPDATE_LOST,
            label,
            f"a merge in {sample[0].dtype.name} would lose most of the update: "
            f"its rounding error is {error:.0%} of the update's size",
            hint="Merge with --dtype float32, or serve it as an adapter.",
        )
