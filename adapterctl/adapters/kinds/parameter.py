"""LoRA on a bare parameter (peft's `target_parameters`), usually the fused weights of many experts."""

from __future__ import annotations

from dataclasses import dataclass, replace

from adapterctl.adapters.kinds.lora import Lora
from adapterctl.adapters.update import Device, Formula, Update
from adapterctl.tensors import views
from adapterctl.tensors.ref import Shape, TensorRef


@dataclass(frozen=True, kw_only=True)
class ParameterLora(Update):
    """Its name in an adapter is the parameter's, not the module's."""

    kind = "parameter"
    peft_method = "LORA"
    sums_exactly = True
    a: TensorRef
    """[experts·rank, ·], one block of rows per expert."""
    b: TensorRef
    """[·, rank·experts], with the experts' columns interleaved."""
    rank: int
    scale: float
    alpha: float | None = None
    peft_version: tuple[int, ...] | None = None
    """The release that wrote it, which decides the orientation where shapes cannot."""

    @property
    def experts(self) -> int:
        return self.a.rows // self.rank

    @property
    def shape(self) -> Shape:
        return (self.experts * self.b.rows, self.a.columns)

    def tensors(self) -> dict[str, TensorRef]:
        return {"lora_A.weight": self.a, "lora_B.weight": self.b}

    def flaw(self) -> str | None:
        a, b = self.a.shape, self.b.shape
        if len(a) != 2 or len(b) != 2 or a[0] != b[1] or a[0] % self.rank:
            return (
                f"A is {list(a)} and B is {list(b)}, which is no whole number of experts at rank {self.rank}"
            )
        return None

    def as_parameter(self) -> ParameterLora:
        return self

    def with_scale(self, scale: float) -> ParameterLora:
        return replace(self, b=views.scaled(self.b, self.scale / scale), scale=scale, alpha=scale * self.rank)

    def expert(self, index: int) -> Lora:
        a = views.take_rows(self.a, index * self.rank, (index + 1) * self.rank)
        b = views.strided(self.b, index, (self.b.rows, self.rank), (self.b.columns, self.experts))
        return Lora(a=a, b=b, scale=self.scale, alpha=self.alpha, sources=self.sources)

    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        raise TypeError("bind each expert by itself")
