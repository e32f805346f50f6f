"""What `load-prefix` reports."""

from __future__ import annotations

from dataclasses import dataclass, field

from adapterctl.commands.report import WriteReport


@dataclass(kw_only=True)
class LoadPrefixReport(WriteReport):
    dialect: str = ""
    """The dialect of the input: `chatglm` or `peft`."""
    method: str = ""
    """The method, as peft's `peft_type` names it."""
    base: str = ""
    """The base's path or Hub id."""
    base_from_config: bool = False
    """True if the checkpoint's config named the base."""
    length: int = 0
    """The number of virtual tokens, which configs call `pre_seq_len` or `num_virtual_tokens`."""
    width: int = 0
    """The number of values that each of those tokens gives the model."""
    projection: bool = False
    """True if the input holds an MLP that makes those values."""
    folded: bool = False
    """True if the output holds the MLP's result in its place."""
    layout: str | None = None
    """What was written: `model`, `adapter`, or `base and adapter`."""
    copied: int = 0
    """The number of tensors that were copied from the base."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Each input tensor that played no part, with the reason."""
    load_with: list[str] = field(default_factory=list)
    """Lines of Python that load the output."""
    generation: str | None = None
    """What the model wrote after the text of `--prompt`."""
