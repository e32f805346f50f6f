"""What both directions of `split-vit` are given, and what they report."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from adapterctl.adapters.selection import Selection
from adapterctl.architectures.language.towers import Part, Towers, find_towers
from adapterctl.operations.report import WriteReport
from adapterctl.tensors.dtypes import DType
from adapterctl.tensors.ref import TensorRef


@dataclass
class PartSize:
    prefixes: list[str] = field(default_factory=list)
    tensors: int = 0
    parameters: int = 0
    adapter_parameters: int = 0
    """Those of `parameters` that are in updates, such as LoRA's factors."""


@dataclass(kw_only=True)
class SplitReport(WriteReport):
    source: str
    joined: bool
    content: str = "adapter"
    """What is written beside the tower, or with it: `adapter` or `model`."""
    prefixes_from: str = ""
    """`flags`, `model_type` or `names`."""
    language: PartSize = field(default_factory=PartSize)
    tower: PartSize = field(default_factory=PartSize)
    aligner: PartSize = field(default_factory=PartSize)
    modules_to_save: list[str] = field(default_factory=list)
    """Those of the adapter that is written."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Each input tensor that is not written, with the reason."""

    def count(self, part: Part, tensors: Iterable[TensorRef], in_update: bool = False) -> None:
        size: PartSize = getattr(self, part)
        for tensor in tensors:
            size.tensors += 1
            size.parameters += tensor.numel
            size.adapter_parameters += tensor.numel * in_update


@dataclass
class SplitJob:
    report: SplitReport
    model_type: str | None
    vision_prefixes: tuple[str, ...]
    aligner_prefixes: tuple[str, ...]
    selection: Selection
    dtype: DType | None
    max_shard_size: int | None

    def find_towers(self, names: Iterable[str], split_off: Collection[str] = ()) -> Towers:
        towers = find_towers(
            names,
            self.model_type,
            vision_prefixes=self.vision_prefixes,
            aligner_prefixes=self.aligner_prefixes,
            label=self.report.source,
            known=split_off,
        )
        self.report.tower.prefixes, self.report.aligner.prefixes = list(towers.towers), list(towers.aligners)
        self.report.prefixes_from = towers.source
        return towers
