"""The model engine of `merge`."""

from __future__ import annotations

from adapterctl.errors import UnsupportedError
from adapterctl.operations.merge_job import MergeJob, MergeReport


def merge_with_model(job: MergeJob, report: MergeReport) -> None:
    raise UnsupportedError("--engine model is not available")
