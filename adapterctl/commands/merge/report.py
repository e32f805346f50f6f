"""What `merge` reports."""

from __future__ import annotations

from dataclasses import dataclass, field

from adapterctl.commands.report import WriteReport
from adapterctl.plan.receipt import ReceiptMerge


@dataclass
class MergedAdapter:
    path: str
    """The adapter's path or Hub id."""
    weight: float
    """The factor that its update was multiplied by."""
    dialect: str
    """The dialect that it was read in."""
    tensors: int
    """The number of tensors in the input."""
    applied: int
    """How many of them went into updates."""
    saved: int
    """How many of them were saved whole, and replace or join the base's."""
    left_out: dict[str, str]
    """Each tensor that played no part, with the reason."""
    chosen_as: str | None = None
    """Why `--checkpoint` took it from its run folder."""


@dataclass
class Rounding:
    dtype: str
    """The type or quantized format that the weights were rounded to."""
    error: float
    """The size of the rounding error over the size of the update, from a sample of each weight's rows."""
    worst_tensor: str
    """The weight in which that ratio is largest."""
    worst_error: float
    """The ratio in that weight."""
    survived: float = 1.0
    """The least share of any adapter's update that the stored weights hold, along its own direction."""
    method: str = "nearest"
    """`stochastic` if any weight was rounded so, and otherwise `nearest`."""
    seed: int | None = None
    """The seed of stochastic rounding."""
    stochastic: int = 0
    """The number of weights that were rounded stochastically."""


@dataclass
class BaseError:
    error: float
    """The distance between the quantized and the original base over the size of the update, from a sample."""
    estimated: bool
    """True where it comes from the format's step sizes, because the original is not at hand."""


@dataclass(kw_only=True)
class MergeReport(WriteReport):
    base: str = ""
    """The base's path or Hub id."""
    base_from_config: bool = False
    """True if the adapter's config named the base."""
    base_commit: str | None = None
    """The commit that was read, if the base is on the Hub."""
    engine: str = "stream"
    """The engine that ran: `stream` or `model`."""
    kernel: str = "numpy"
    """What computes on the CPU: `numpy`, or the compiled kernel as `avx512`, `avx2`, `neon` or `portable`."""
    adapters: list[MergedAdapter] = field(default_factory=list)
    """The adapters, in the order in which they were applied."""
    updated: int = 0
    """The number of base tensors that received an update."""
    replaced: int = 0
    """The number of base tensors that a saved tensor took the place of."""
    added: list[str] = field(default_factory=list)
    """The output's tensors that the base's files lack."""
    copied: int = 0
    """The number of tensors that were copied from the base."""
    changed: int | None = None
    """The number of tensors whose values differ from the base's. It is null after a dry run."""
    rounding: Rounding | None = None
    """What rounding did to the update. It is null after a dry run."""
    base_quantization: str | None = None
    """The format that the base was decoded from, or sent through by `--as-quantized`."""
    as_quantized: bool = False
    """True if the base was quantized and restored before the update was added."""
    base_error: BaseError | None = None
    """How far quantization has moved the base, where that was measured."""
    quantization: str | None = None
    """The output's quantized format, if it has one."""
    receipt: list[ReceiptMerge] = field(default_factory=list)
    """The merges in the output's receipt, ending with this one. A dry run may leave the hashes as zeros."""
    card: bool = False
    """True if the output has a model card, which a lone file does not."""
