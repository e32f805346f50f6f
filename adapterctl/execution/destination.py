"""Where an output goes, and whether it may."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from adapterctl.compute.devices import check_device
from adapterctl.containers.opening import path_text
from adapterctl.errors import Code, OutputError, UsageError, human_size
from adapterctl.execution.replacing import find_strangers, list_entries

_PREFERRED_STEMS = ("model", "adapter_model", "diffusion_pytorch_model", "pytorch_lora_weights")
_TRAINING_STATE = re.compile(r"optimizer\..*|global_step\d+|checkpoint-\d+")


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
                code=Code.OUTPUT_IS_INPUT,
                hint="Inputs are never changed. Write to another folder, or under another name.",
            )
        if not output.exists():
            return
        for place in {inside for path in places for inside in (path, *path.parents)}:
            # Comparing files, not names, also catches bind mounts and file systems that ignore case.
            if place.exists() and place.samefile(output):
                raise OutputError(
                    f"{self.label} is, or contains, an input",
                    code=Code.OUTPUT_IS_INPUT,
                    hint="Inputs are never changed. Write to another path.",
                )

    def require_free(self, written: Collection[str] | None = None) -> list[str]:
        """Refuse an existing output, unless it is empty or `force` may replace it. Returns what that deletes.

        `written` names the new output's files. Until they are known, only training state is protected.
        """
        path = self.path
        if not path.exists():
            return []
        if path.is_dir() == self.is_file or not (path.is_dir() or path.is_file()):
            raise OutputError(
                f"{self.label} exists and is not a {'regular file' if self.is_file else 'folder'}",
                code=Code.OUTPUT_EXISTS,
                hint="Write to another path.",
            )
        if path.is_dir() and not list_entries(path):
            return []
        if not self.force:
            raise OutputError(
                f"{self.label} already exists",
                code=Code.OUTPUT_EXISTS,
                hint="Pass --force to replace it, or write to another path.",
            )
        if self.is_file:
            return [self.label]
        names = [f"{entry.name}/" if entry.is_dir() else entry.name for entry in list_entries(path)]
        state = [name for name in names if _TRAINING_STATE.fullmatch(name.rstrip("/"))]
        strangers = state if written is None else list(find_strangers(path, written))
        if strangers:
            what = "training state" if state else "more than the files of one model or adapter"
            raise OutputError(
                f"--force will not replace {self.label}: it holds {what}",
                code=Code.OUTPUT_PROTECTED,
                details=strangers,
                hint="Nothing was deleted. Move these away, or write to another path.",
            )
        return [os.path.join(self.label, name) for name in names]

    def require_space(self, size: int) -> None:
        place = next(path for path in (self.path, *self.path.parents) if path.exists())
        free = shutil.disk_usage(place).free
        if size > free:
            raise OutputError(
                f"{self.label} needs {human_size(size)}, and its disk has {human_size(free)} free",
                code=Code.DISK_FULL,
                hint="Free some space, or write to another disk.",
            )


def _resolved_parent(path: Path) -> Path:
    """Where a link itself lies: replacing that folder would take the input's name away."""
    return path.absolute().parent.resolve() if path.is_symlink() else path.resolve()
