"""`merge --quantize` and `--as-quantized`."""

from __future__ import annotations

from adapterctl.binding.base import Base
from adapterctl.binding.lookup import Lookup
from adapterctl.errors import UnsupportedError
from adapterctl.operations.merge_job import MergeJob, MergeReport
from adapterctl.plan.merged_model import MergedModel


def as_trained(base: Base, job: MergeJob, report: MergeReport) -> Base:
    """`base` as QLoRA training saw it, if `--as-quantized` asks for that."""
    if job.as_quantized:
        raise UnsupportedError("--as-quantized is not available")
    return base


def quantize_model(model: MergedModel, lookup: Lookup, job: MergeJob, report: MergeReport) -> None:
    raise UnsupportedError("--quantize is not available")
