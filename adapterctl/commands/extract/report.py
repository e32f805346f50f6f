"""What `extract` reports."""

from __future__ import annotations

from dataclasses import dataclass, field

from adapterctl.commands.reworking.report import FitReport


@dataclass
class ExtractedAdapter:
    name: str | None
    """The adapter's name, as the input's keys spell it."""
    folder: str
    """Its subfolder in the output. It is empty for the output itself."""
    modules: int
    """The number of modules that it updates."""
    ranks: list[int]
    """The different ranks that those modules have."""
    alpha_source: str | None
    """Where its alpha was taken from."""
    saved_whole: list[str]
    """The biases, saved modules and other trained tensors that it holds whole."""


@dataclass(kw_only=True)
class ExtractReport(FitReport):
    source: str = ""
    """The input's path or Hub id."""
    format: str = ""
    """The container that holds the input's tensors, such as `safetensors` or `zero`."""
    mode: str = ""
    """What the adapter was taken from: `checkpoint`, `shards` or `difference`."""
    step: str | None = None
    """The folder that the shards were read from."""
    base: str | None = None
    """The model that `--base` named."""
    adapters: list[ExtractedAdapter] = field(default_factory=list)
    """The adapters that were written."""
    base_tensors: int = 0
    """The number of input tensors that are the base's own and unchanged, and so no part of an adapter."""
    training_tensors: int = 0
    """The number of tensors of optimizer state and the like, in the same files as the weights."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Any other tensor that the output lacks, with the reason."""
    base_output: str | None = None
    """The path that `--base-out` wrote to."""
