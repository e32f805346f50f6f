"""What both directions of `split-vit` are given."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from adapterctl.adapters.selection import Selection
from adapterctl.adapters.update import Update
from adapterctl.architectures.language.towers import Towers, find_towers
from adapterctl.commands.options import list_names
from adapterctl.commands.split_vit.options import SplitVitOptions
from adapterctl.commands.split_vit.report import PartSize, SplitReport
from adapterctl.tensors.dtypes import DType
from adapterctl.tensors.ref import TensorRef


@dataclass(frozen=True)
class SplitJob:
    options: SplitVitOptions
    label: str
    model_type: str | None
    selection: Selection
    dtype: DType | None
    max_shard_size: int | None

    def find_towers(self, names: Iterable[str], split_off: Collection[str] = ()) -> Towers:
        return find_towers(
            names,
            self.model_type,
            vision_prefixes=list_names(self.options.vision_prefix),
            aligner_prefixes=list_names(self.options.aligner_prefix),
            label=self.label,
            known=split_off,
        )


def describe_parts(
    towers: Towers, whole: Mapping[str, TensorRef], updates: Mapping[str, Update] | None = None
) -> SplitReport:
    report = SplitReport(
        prefixes_from=towers.source,
        tower=PartSize(list(towers.towers)),
        aligner=PartSize(list(towers.aligners)),
    )
    factors = [
        (name, tensor) for name, update in (updates or {}).items() for tensor in update.tensors().values()
    ]
    for name, tensor in (*whole.items(), *factors):
        size = getattr(report, towers.part_of(name))
        size.tensors += 1
        size.parameters += tensor.numel
    for name, tensor in factors:
        getattr(report, towers.part_of(name)).adapter_parameters += tensor.numel
    return report
