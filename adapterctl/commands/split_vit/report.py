"""What `split-vit` reports."""

from __future__ import annotations

from dataclasses import dataclass, field

from adapterctl.commands.report import WriteReport


@dataclass
class PartSize:
    prefixes: list[str] = field(default_factory=list)
    """The modules that make up this part. It is empty for the language model, which is all the rest."""
    tensors: int = 0
    """The number of its tensors in the output."""
    parameters: int = 0
    """The number of values in those tensors."""
    adapter_parameters: int = 0
    """How many of those values are in updates, such as LoRA's factors."""


@dataclass(kw_only=True)
class SplitReport(WriteReport):
    source: str = ""
    """The input's path or Hub id."""
    joined: bool = False
    """True after `--join`."""
    content: str = "adapter"
    """What is written beside the tower, or with it: `adapter` or `model`."""
    prefixes_from: str = ""
    """How the tower was found: by `flags`, by `model_type` or by `names`."""
    language: PartSize = field(default_factory=PartSize)
    """The size of the language model's part."""
    tower: PartSize = field(default_factory=PartSize)
    """The size of the towers."""
    aligner: PartSize = field(default_factory=PartSize)
    """The size of the aligners."""
    modules_to_save: list[str] = field(default_factory=list)
    """The `modules_to_save` of the adapter that is written."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Each input tensor that is not written, with the reason."""
