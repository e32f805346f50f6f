"""What every mode of `extract` is given."""

from __future__ import annotations

from dataclasses import dataclass

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.selection import Selection
from adapterctl.commands.extract.options import ExtractOptions
from adapterctl.commands.extract.report import ExtractedAdapter
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import ReadOptions
from adapterctl.execution.destination import Destination
from adapterctl.tensors.dtypes import DType


@dataclass(frozen=True)
class ExtractJob:
    options: ExtractOptions
    checkpoint: Checkpoint
    reading: ReadOptions
    selection: Selection
    destination: Destination
    dtype: DType | None
    max_shard_size: int | None


def describe_adapter(adapter: Adapter, folder: str = "") -> ExtractedAdapter:
    ranks = sorted({update.rank for update in adapter.updates.values() if update.rank})
    return ExtractedAdapter(
        adapter.name, folder, len(adapter.updates), ranks, adapter.alpha_source, list(adapter.saved)
    )
