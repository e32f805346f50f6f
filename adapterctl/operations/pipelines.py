"""A base may be several models: a diffusers pipeline has one folder per component."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from adapterctl.adapter.model import Adapter
from adapterctl.checkpoint.files import Folder, InputFile
from adapterctl.checkpoint.table import Checkpoint


@dataclass
class Target:
    checkpoint: Checkpoint
    adapters: list[Adapter]
    """Each adapter's part for this model, in the order given, and empty where it has none."""
    folder: str = ""
    """Its place in the output: empty, or ending in `/`."""


@dataclass
class Bases:
    label: str
    targets: list[Target]
    passed: dict[str, InputFile] = field(default_factory=dict)
    """The files outside the targets, which an output copies."""
    notes: list[str] = field(default_factory=list)
    from_config: bool = False


def split_by_component(folder: Folder, file_name: str | None, adapters: Sequence[Adapter]) -> Bases | None:
    """None where the base is one ordinary model."""
    return None
