"""Where an output goes, and whether it may."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from adapterctl.checkpoint.source import path_text
from adapterctl.compute.devices import check_device
from adapterctl.errors import OutputError, UsageError, human_size

STAGE_SUFFIX = ".adapterctl-stage"
ENTRY_POINTS = ("config.json", "adapter_config.json", "model_index.json")
"""The files that loaders start from."""

_WEIGHTS = re.compile(r".*\.(safetensors|gguf|bin)")
_PREFERRED_STEMS = ("model", "adapter_model", "diffusion_pytorch_model", "pytorch_lora_weights")
_STANDARD_WEIGHTS = re.compile(r"(model|adapter_model|pytorch_lora_weights|diffusion_pytorch_model|vit)\b.*")
_IRREPLACEABLE = re.compile(r"optimizer.*|global_step.*|checkpoint-.*|.*optim_states\.pt|.*\.distcp|\.git")


@dataclass(frozen=True)
class Destination:
    output: str | os.PathLike[str]
    force: bool = False
    dry_run: bool = False
    jobs: int | None = None
    device: str = "cpu"
    distributed: bool = False

    def __post_init__(self) -> None:
        if not self.label:
            raise UsageError("the output path is empty", hint="Name a new folder with -o.")
        if self.jobs is not None and self.jobs < 1:
            raise UsageError(f"--jobs {self.jobs} is not possible", hint="Use 1 or more.")
        check_device(self.device)

    @property
    def label(self) -> str:
        return path_text(self.output)

    @property
    def path(self) -> Path:
        """With links resolved."""
        return Path(os.path.realpath(os.path.expanduser(self.label)))

    @property
    def is_file(self) -> bool:
        return self.label.lower().endswith((".safetensors", ".gguf"))

    def require_apart_from(self, inputs: Iterable[Path]) -> None:
        output = self.path
        places = {place for path in inputs for place in (_resolved_parent(path), path.resolve())}
        is_preferred = self.is_file and output.stem in _PREFERRED_STEMS and not output.exists()
        if is_preferred and output.parent in places:
            raise OutputError(
                f"{self.label} lies in an input's folder, and loaders would read it in place of that input",
                code="output-is-input",
                hint="Inputs are never changed. Write to another folder, or under another name.",
            )
        if not output.exists():
            return
        for place in {inside for path in places for inside in (path, *path.parents)}:
            # Comparing files, not names, also catches bind mounts and file systems that ignore case.
            if place.exists() and place.samefile(output):
                raise OutputError(
                    f"{self.label} is, or contains, an input",
                    code="output-is-input",
                    hint="Inputs are never changed. Write to another path.",
                )

    def require_free(self) -> None:
        """Refuse an existing output, unless it is empty or `force` may replace it."""
        path = self.path
        if not path.exists():
            return
        if path.is_dir() == self.is_file or not (path.is_dir() or path.is_file()):
            raise OutputError(
                f"{self.label} exists and is not a {'regular file' if self.is_file else 'folder'}",
                code="output-exists",
                hint="Write to another path.",
            )
        if path.is_dir() and not _entries(path):
            return
        if not self.force:
            raise OutputError(
                f"{self.label} already exists",
                code="output-exists",
                hint="Pass --force to replace it, or write to another path.",
            )
        if path.is_dir() and (reason := _why_irreplaceable(path)):
            raise OutputError(
                f"--force will not replace {self.label}: {reason}",
                code="output-protected",
                hint="Write to another path, or remove it yourself.",
            )

    def require_space(self, size: int) -> None:
        place = next(path for path in (self.path, *self.path.parents) if path.exists())
        free = shutil.disk_usage(place).free
        if size > free:
            raise OutputError(
                f"{self.label} needs {human_size(size)}, and its disk has {human_size(free)} free",
                code="disk-full",
                hint="Free some space, or write to another disk.",
            )


def _resolved_parent(path: Path) -> Path:
    """Where a link itself lies: replacing that folder would take the input's name away."""
    return path.absolute().parent.resolve() if path.is_symlink() else path.resolve()


def _entries(folder: Path) -> list[Path]:
    return [entry for entry in folder.iterdir() if entry.name not in (STAGE_SUFFIX, "lost+found")]


def _why_irreplaceable(folder: Path) -> str | None:
    for place, folders, files in os.walk(folder):
        if precious := next(filter(_IRREPLACEABLE.fullmatch, (*folders, *files)), None):
            what = "a Git repository" if precious == ".git" else "training state"
            return f"it holds {what} ({Path(place, precious).relative_to(folder)})"
    entries = _entries(folder)
    names = {entry.name for entry in entries}
    inner = [entry for entry in entries if entry.is_dir() and _is_finished(entry)]
    # A pipeline, sentence-transformers' layers, and a base with its prefix lie in one subfolder each.
    is_one_model = names & {"model_index.json", "modules.json"} or names == {"base", "adapter"}
    if not is_one_model and (other := next((entry for entry in inner if not _is_adapter(entry)), None)):
        return f"it holds another model ({other.name})"
    if _is_finished(folder) or all(entry in inner or _holds_adapters(entry) for entry in entries):
        return None
    return "it does not look like a model or an adapter"


def _is_adapter(folder: Path) -> bool:
    return any(entry.name.startswith(("adapter", "pytorch_lora_weights")) for entry in _entries(folder))


def _holds_adapters(folder: Path) -> bool:
    """A named adapter may have a subfolder for each component."""
    return folder.is_dir() and all(entry.is_dir() and _is_adapter(entry) for entry in _entries(folder))


def _is_finished(folder: Path) -> bool:
    names = [entry.name for entry in _entries(folder)]
    weights = [name for name in names if _WEIGHTS.fullmatch(name)]
    if "model_index.json" in names or (len(weights) == 1 == len(names)):
        return True
    return any(
        _STANDARD_WEIGHTS.fullmatch(name) or not set(ENTRY_POINTS).isdisjoint(names) for name in weights
    )
