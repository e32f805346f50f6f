"""What both merge engines are given, and what they report."""

from __future__ import annotations

from dataclasses import dataclass, field

from adapterctl.adapters.adapter import Adapter
from adapterctl.execution.destination import Destination
from adapterctl.operations.pipelines import Bases
from adapterctl.operations.report import WriteReport
from adapterctl.tensors.dtypes import DType


@dataclass
class MergeJob:
    adapters: list[Adapter]
    weights: list[float]
    bases: Bases
    destination: Destination
    dtype: DType | None
    max_shard_size: int | None
    quantize: str | None
    as_quantized: str | None
    residual_base: bool
    trust_remote_code: bool
    ignore_fields: tuple[str, ...]


@dataclass
class MergedAdapter:
    path: str
    weight: float
    dialect: str
    tensors: int
    """In the input."""
    applied: int
    """Tensors that went into updates."""
    saved: int
    """Tensors that were saved whole."""
    left_out: dict[str, str]
    """Each tensor that played no part, with the reason."""


@dataclass
class Rounding:
    dtype: str
    error: float
    """The size of the rounding error over the size of the update, from a sample of each weight's rows."""
    worst_tensor: str
    worst_error: float
    survived: float = 1.0
    """The share of the update that the stored weights hold, measured along the update's own direction."""


@dataclass
class BaseError:
    error: float
    """The distance between the quantized and the original base over the size of the update, from a sample."""
    estimated: bool
    """True where it comes from the format's step sizes, because the original is not at hand."""


@dataclass(kw_only=True)
class MergeReport(WriteReport):
    base: str = ""
    base_from_config: bool = False
    base_commit: str | None = None
    """Of a base from the Hub."""
    engine: str = "stream"
    adapters: list[MergedAdapter] = field(default_factory=list)
    updated: int = 0
    """Base tensors that received an update."""
    replaced: int = 0
    """Base tensors that a saved one took the place of."""
    added: list[str] = field(default_factory=list)
    """Tensors that the base's files lack."""
    copied: int = 0
    changed: int | None = None
    """Tensors whose values differ from the base's; null after a dry run."""
    rounding: Rounding | None = None
    base_quantization: str | None = None
    """The format that the base was decoded from, or sent through by `as_quantized`."""
    as_quantized: bool = False
    """Whether the update went onto the original base after a quantization round trip."""
    base_error: BaseError | None = None
    quantization: str | None = None
    """The output's format."""
