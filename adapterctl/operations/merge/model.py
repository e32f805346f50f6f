"""The model engine of `merge`: peft does the arithmetic, and the streaming engine all the rest."""

from __future__ import annotations

import importlib.util
import os

from adapterctl.adapters.adapter import Adapter
from adapterctl.binding.bind import Binding
from adapterctl.binding.lookup import Lookup
from adapterctl.errors import UnsupportedError
from adapterctl.execution.distributed.joining import joined
from adapterctl.operations.merge.job import MergedAdapter, MergeJob, MergeReport
from adapterctl.operations.merge.stream import merge_streaming
from adapterctl.operations.pipelines import Target


def merge_with_model(job: MergeJob, report: MergeReport) -> None:
    _require_supported(job)
    with joined(job.destination.distributed) as ranks:
        if ranks:
            os.environ.setdefault("DS_ACCELERATOR", "cpu")  # Read when DeepSpeed is imported, as peft may do.
        from adapterctl.integrations.engine.merging import bind_with_peft, repeatable
        from adapterctl.integrations.engine.store import PartitionedStore, Store

        def bind_all(target: Target, lookup: Lookup) -> list[Binding]:
            target.checkpoint.download()
            partitions = not job.destination.dry_run and importlib.util.find_spec("deepspeed")
            store = PartitionedStore(ranks) if ranks and partitions else Store()
            bindings = bind_with_peft(
                target.adapters, job.weights, lookup, store, job.trust_remote_code, job.ignore_fields
            )
            for entry, binding in zip(report.adapters, bindings, strict=True):
                _count_tensors(entry, binding.adapter)
            return bindings

        with repeatable():
            merge_streaming(job, report, bind_all)


def _count_tensors(entry: MergedAdapter, adapter: Adapter) -> None:
    """The reader has counted only the tensors that it knows. peft has found a place for all the others."""
    beside = sum(bool(saved.companion) for saved in adapter.saved.values())
    used = len(adapter.checkpoint.tensors.keys() - adapter.skipped.keys()) + beside
    entry.tensors, entry.saved = used + len(adapter.skipped), len(adapter.saved)
    entry.applied = used - entry.saved


def _require_supported(job: MergeJob) -> None:
    if job.destination.device != "cpu":
        raise UnsupportedError("--engine model works on the CPU only", hint="Leave out --device.")
    if sum(any(u.token_indices for u in adapter.updates.values()) for adapter in job.adapters) > 1:
        raise UnsupportedError(
            "--engine model cannot add up the trainable tokens of several adapters",
            hint="Use --engine stream.",
        )
    if any(target.folder for target in job.bases.targets):
        raise UnsupportedError(
            f"--engine model needs a transformers model, and {job.bases.label} is a pipeline",
            hint="Use --engine stream, which merges LoRA, DoRA, LoHa and LoKr into pipelines.",
        )
