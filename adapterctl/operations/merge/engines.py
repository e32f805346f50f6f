"""The two engines of `merge`. They differ only in how adapters are bound; the rest is shared."""

from __future__ import annotations

import contextlib
import importlib.util
import os
from collections.abc import Callable, Iterator

from adapterctl.binding.bind import Binding, bind
from adapterctl.binding.lookup import Lookup
from adapterctl.errors import UnsupportedError
from adapterctl.execution.distributed.joining import join_group
from adapterctl.operations.merge.job import MergeJob
from adapterctl.operations.options import list_names
from adapterctl.operations.pipelines import Target

BindAdapters = Callable[[Target, Lookup], list[Binding]]


def start_engine(job: MergeJob) -> contextlib.AbstractContextManager[BindAdapters]:
    """The model engine computes while the plan runs, so the block must last until then."""
    if job.engine == "model":
        return _start_model_engine(job)

    def bind_formulas(target: Target, lookup: Lookup) -> list[Binding]:
        return [
            bind(adapter, lookup, weight)
            for adapter, weight in zip(target.adapters, job.weights, strict=True)
        ]

    return contextlib.nullcontext(bind_formulas)


@contextlib.contextmanager
def _start_model_engine(job: MergeJob) -> Iterator[BindAdapters]:
    _require_supported(job)
    with join_group(job.destination.distributed) as group:
        if group.size > 1:
            os.environ.setdefault("DS_ACCELERATOR", "cpu")  # Read when DeepSpeed is imported, as peft may do.
        from adapterctl.integrations.engine.merging import bind_with_peft, make_repeatable
        from adapterctl.integrations.engine.store import PartitionedStore, Store

        def bind_layers(target: Target, lookup: Lookup) -> list[Binding]:
            partitions = not job.destination.dry_run and importlib.util.find_spec("deepspeed")
            store = PartitionedStore(group) if group.size > 1 and partitions else Store()
            trust, ignored = job.options.trust_remote_code, list_names(job.options.ignore_field)
            return bind_with_peft(target.adapters, job.weights, lookup, store, trust, ignored)

        with make_repeatable():
            yield bind_layers


def _require_supported(job: MergeJob) -> None:
    if job.destination.device != "cpu":
        raise UnsupportedError("--engine model works on the CPU only", hint="Leave out --device.")
    if sum(any(u.token_indices for u in adapter.updates.values()) for adapter in job.adapters) > 1:
        raise UnsupportedError(
            "--engine model cannot add up the trainable tokens of several adapters",
            hint="Use --engine stream.",
        )
    if any(target.part.folder for target in job.targets):
        raise UnsupportedError(
            f"--engine model needs a transformers model, and {job.base.label} is a pipeline",
            hint="Use --engine stream, which merges LoRA, DoRA, LoHa and LoKr into pipelines.",
        )
