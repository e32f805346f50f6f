"""What every command returns, and `--json` prints."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

from adapterctl.errors import Code
from adapterctl.errors.findings import Finding


@dataclass(kw_only=True)
class Report:
    findings: list[Finding] = field(default_factory=list)
    """Everything that the command found, assumed or decided, each with its code."""
    notes: list[str] = field(default_factory=list)
    """The text of each finding that is a note."""
    warnings: list[str] = field(default_factory=list)
    """The text of each finding that is a warning."""
    allowed: list[str] = field(default_factory=list)
    """The codes of the findings that only `--allow` let pass. Those findings are listed as warnings."""

    @property
    def ok(self) -> bool:
        """False when `check` or `diff` found something, or a file of a folder of LoRAs is bad."""
        return True

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON values. NaN and infinity, which JSON lacks, become null."""
        values: dict[str, Any] = _convert_to_json(self)
        return values


@dataclass(kw_only=True)
class WriteReport(Report):
    output: str = ""
    """The path of the output, as it was given."""
    dry_run: bool = False
    """True if nothing was written, because of `--dry-run`."""
    files: list[str] = field(default_factory=list)
    """The names of the output's files."""
    bytes_written: int = 0
    """The size of the output. After a dry run, it is the size that the output would have."""
    replaced_paths: list[str] = field(default_factory=list)
    """The paths that `--force` deleted or overwrote. After a dry run, they are those that it would."""
    copied_files: list[str] = field(default_factory=list)
    """The files that were copied from beside an input's weights, such as a tokenizer's."""
    left_out_files: dict[str, str] = field(default_factory=dict)
    """Each file or folder that was not copied, with the reason. Those of a later input have its path."""
    left_out_header: dict[str, str] = field(default_factory=dict)
    """Each entry of an input's safetensors header that the output lacks, with the reason."""


def _convert_to_json(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Code):
        return value.value
    if isinstance(value, dict):
        return {str(key): _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_convert_to_json(item) for item in value]
    if dataclasses.is_dataclass(value):
        return {
            field.name: _convert_to_json(getattr(value, field.name)) for field in dataclasses.fields(value)
        }
    return value
