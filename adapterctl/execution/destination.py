"""Where an output goes, and whether it may."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import PurePath

from adapterctl.compute.devices import check_device
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.opening import spell_path
from adapterctl.containers.registry import find_by_name
from adapterctl.errors import Code, OutputError, UsageError, human_size
from adapterctl.execution.distributed.joining import join_group
from adapterctl.execution.replacing import find_strangers
from adapterctl.storage.output import Output, Place
from adapterctl.storage.registry import open_output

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
            raise UsageError(f"--jobs must be 1 or more, not {self.jobs}")
        check_device(self.device)

    @property
    def label(self) -> str:
        return spell_path(self.output)

    @property
    def is_file(self) -> bool:
        container = find_by_name(self.label)
        return container is not None and container.stands_alone

    @functools.cached_property
    def target(self) -> Output:
        return open_output(self.label, self.is_file)

    @property
    def path(self) -> PurePath:
        """The full address, for comparing and for taking apart. Only `target` can open it."""
        return PurePath(self.target.address)

    def check_early(self, inputs: Iterable[Checkpoint], *, only_access: bool = False) -> None:
        """Refuse a taken or forbidden output before long arithmetic or a download, and not after it."""
        with join_group(self.distributed) as group:
            if group.is_first:
                self.require_apart_from([place for one in inputs for place in one.list_places()])
                if not only_access:
                    self.require_free()
                if not self.dry_run:
                    self.target.try_access()

    def require_apart_from(self, inputs: Collection[Place]) -> None:
        if self.target.find_existing():
            if self.target.contains_any(inputs):
                raise OutputError(
                    f"{self.label} is, or contains, an input",
                    code=Code.OUTPUT_IS_INPUT,
                    hint="Inputs are never changed. Write to another path.",
                )
        elif self.is_file and self.path.stem in _PREFERRED_STEMS and self.target.lies_in_any(inputs):
            raise OutputError(
                f"{self.label} lies in an input's folder, and loaders would read it in place of that input",
                code=Code.OUTPUT_IS_INPUT,
                hint="Inputs are never changed. Write to another folder, or under another name.",
            )

    def require_free(self, written: Collection[str] | None = None) -> list[str]:
        """Refuse an existing output, unless it is empty or `force` may replace it. Returns what that deletes.

        `written` names the new output's files. Until they are known, only training state is protected.
        """
        existing = self.target.find_existing()
        if existing is None:
            return []
        if existing != ("file" if self.is_file else "folder"):
            raise OutputError(
                f"{self.label} exists and is not a {'regular file' if self.is_file else 'folder'}",
                code=Code.OUTPUT_EXISTS,
                hint="Write to another path.",
            )
        folder = self.target.open_folder()
        names = [] if self.is_file else sorted(folder.list_entries(), key=lambda name: name.rstrip("/"))
        if not self.is_file and not names:
            return []
        if not self.force:
            raise OutputError(
                f"{self.label} already exists",
                code=Code.OUTPUT_EXISTS,
                hint="Pass --force to replace it, or write to another path.",
            )
        if self.is_file:
            return [self.label]
        state = [name for name in names if _TRAINING_STATE.fullmatch(name.rstrip("/"))]
        strangers = state if written is None else list(find_strangers(folder, written))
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
        free = self.target.count_free_bytes()
        if free is not None and size > free:
            raise OutputError(
                f"{self.label} needs {human_size(size)}, and its disk has {human_size(free)} free",
                code=Code.DISK_FULL,
                hint="Free some space, or write to another disk.",
            )
