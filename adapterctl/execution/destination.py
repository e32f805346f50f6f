"""Where an output goes, and whether it may."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from adapterctl.compute.worker import check_device
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.registry import find_by_name
from adapterctl.containers.sources import open_checkpoint, spell_path
from adapterctl.dialects.peft.writer import HEADER_CONFIG
from adapterctl.dialects.registry import is_plain_model
from adapterctl.errors import AdapterctlError, Code, InputError, OutputError, UsageError
from adapterctl.execution.inventory import is_adapter_weights, is_model_weights, open_files, take_inventory
from adapterctl.execution.processes import hold_signals, join_group
from adapterctl.plan.plan import Plan, TensorFile
from adapterctl.storage.names import ADAPTER_CONFIG
from adapterctl.storage.registry import find_in_store_of, open_file, open_output
from adapterctl.storage.store import Output, Place
from adapterctl.storage.text import parse_json, read_json_object, read_leniently
from adapterctl.text import human_size

_PREFERRED_STEMS = ("model", "adapter_model", "diffusion_pytorch_model", "pytorch_lora_weights")
_TRAINING_STATE = re.compile(r"optimizer\..*|global_step\d+|checkpoint-\d+")

_MAKE_ROOM = "Free some space, or write to another disk."


@dataclass(frozen=True)
class Destination:
    output: str | os.PathLike[str]
    force: bool = False
    dry_run: bool = False
    jobs: int | None = None
    device: str = "cpu"
    distributed: bool = False
    named: tuple[str, ...] = ()
    """The paths that the command's other flags name. Each is an input, whether or not it is read."""
    config: str | None = None
    """The adapter's config, if a flag names it. The base that it names is an input too."""
    recipe: str | None = None
    """All that decides the output, besides the plan's files. With it, an interrupted run can be resumed."""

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

    def check_early(self, inputs: Sequence[Checkpoint]) -> None:
        """Refuse a taken or forbidden output before long arithmetic or a download, and not after it."""
        with join_group(self.distributed) as group, self.explain_failures():
            if group.is_first:
                self.require_apart_from(inputs)
                with contextlib.nullcontext() if self.dry_run else self.claim_stage():
                    self.require_free()

    @contextlib.contextmanager
    def claim_stage(self) -> Iterator[Output]:
        """Hold the stage. That recovers an interrupted commit, and only then is it clear what is free."""
        output = self.target
        try:
            with hold_signals():
                output.claim()
            yield output
        finally:
            with hold_signals():
                output.close()

    def require_apart_from(self, inputs: Sequence[Checkpoint], files: Collection[Place] = ()) -> None:
        """Refuse an output that would replace, or stand in for, anything that the run reads or names."""
        exists = self.target.find_existing()
        may_shadow = self.is_file and self.path.stem in _PREFERRED_STEMS
        if not (exists or may_shadow):
            return
        named = find_places([*self.named, *list_stated_bases(inputs, self.config)], self.label)
        places = [*files, *named, *(place for one in inputs for place in one.list_places())]
        if exists and self.target.contains_any(places):
            raise OutputError(
                f"{self.label} is, or contains, an input",
                code=Code.OUTPUT_IS_INPUT,
                hint="What a flag or the adapter's config names is never changed. Write to another path.",
            )
        if may_shadow and self.target.lies_in_any(places):
            raise OutputError(
                f"{self.label} lies in an input's folder, and loaders would read it in place of that input",
                code=Code.OUTPUT_IS_INPUT,
                hint="Inputs are never changed. Write to another folder, or under another name.",
            )

    def require_free(self, plan: Plan | None = None) -> list[str]:
        """Refuse an existing output, unless it is empty or `force` may replace it.

        Returns the files that this deletes, by their paths in the output. An output that is one file has
        the empty path. Until the `plan` is known, only training state is protected.
        """
        existing = self.target.find_existing()
        if existing is None:
            return []
        if existing == "link":
            raise OutputError(
                f"{self.label} is a link, and what it leads to is never replaced",
                code=Code.OUTPUT_PROTECTED if self.force else Code.OUTPUT_EXISTS,
                hint="Remove the link, or name the path that it leads to.",
            )
        if existing != ("file" if self.is_file else "folder"):
            message = f"{self.label} exists and is not a {'regular file' if self.is_file else 'folder'}"
            raise OutputError(message, code=Code.OUTPUT_EXISTS, hint="Write to another path.")
        entries = [""] if self.is_file else self.target.open_folder().list_entries()
        if not entries:
            return []
        if not self.force:
            raise OutputError(
                f"{self.label} already exists",
                code=Code.OUTPUT_EXISTS,
                hint="Pass --force to replace it, or write to another path.",
            )
        if state := [name for name in entries if _TRAINING_STATE.fullmatch(name.rstrip("/"))]:
            raise self._protect("it holds training state", state)
        if plan is None:
            return []
        if self.is_file:
            is_model = _writes_adapter(plan) and self._is_other_model(plan)
        else:
            old = take_inventory(self.target.open_folder(), [*plan.files, *self.target.list_left_over()])
            if old.strangers:
                raise self._protect("it holds more than the files of one model or adapter", old.strangers)
            entries, is_model = sorted(old.own), old.is_model
        if is_model and _writes_adapter(plan):
            raise self._protect("it is a model, and the output is an adapter")
        return entries

    def spell(self, names: Collection[str]) -> list[str]:
        """The paths that `require_free` returns, as the user would type them."""
        return [os.path.join(self.label, name) if name else self.label for name in names]

    def _is_other_model(self, plan: Plan) -> bool:
        """Whether the old file is a model. An unknown adapter looks like one, unless its keys are written."""
        try:
            old = open_checkpoint(self.label)
        except AdapterctlError as error:
            if error.code.startswith("bucket-"):
                raise
            return False
        written = {slot.name for step in plan.steps() for slot in step.slots}
        return is_plain_model(old) and not written.issuperset(old.tensors)

    def _protect(self, reason: str, names: Collection[str] = ()) -> OutputError:
        return OutputError(
            f"--force will not replace {self.label}: {reason}",
            code=Code.OUTPUT_PROTECTED,
            details=names,
            hint=f"Nothing was deleted. Move {'these' if names else 'it'} away, or write to another path.",
        )

    @contextlib.contextmanager
    def explain_failures(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"{self.label} cannot be written: {error.strerror or error}"
            if error.errno in (errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", None)):
                raise OutputError(message, code=Code.DISK_FULL, hint=_MAKE_ROOM) from error
            raise OutputError(message, hint="Choose a folder that you may write to.") from error

    def require_space(self, size: int) -> None:
        if (folder := self.target.scratch_folder) and size > (free := shutil.disk_usage(folder).free):
            message = f"{self.label} needs {human_size(size)}, and its disk has {human_size(free)} free"
            raise OutputError(message, code=Code.DISK_FULL, hint=_MAKE_ROOM)


def _writes_adapter(plan: Plan) -> bool:
    """Whether the output is an adapter. Weights that keep their input's file name are what that input was."""
    names = [name for name, content in plan.files.items() if isinstance(content, TensorFile)]
    if any(map(is_model_weights, names)):
        return False
    return any(map(is_adapter_weights, names)) or not all(map(is_plain_model, plan.inputs[:1]))


_BASE_FIELDS = ("base_model_name_or_path", "model")  # peft's and mlx-lm's.


def list_stated_bases(checkpoints: Iterable[Checkpoint], config: str | None) -> Iterator[str]:
    """The bases that adapters' configs name, whether or not the run opens them. `config` is `--config`."""
    configs: list[Any] = []
    for checkpoint in checkpoints:
        if checkpoint.folder:
            configs.append(read_leniently(checkpoint.folder, ADAPTER_CONFIG))
        with contextlib.suppress(InputError):
            configs.append(parse_json(checkpoint.metadata.get(HEADER_CONFIG, "{}"), checkpoint.label))
    if config is not None:
        configs.append(read_json_object(open_file(config, ADAPTER_CONFIG)))
    for values in configs:
        if isinstance(values, dict):
            yield from (name for name in map(values.get, _BASE_FIELDS) if isinstance(name, str))


def find_places(addresses: Iterable[str], output: str) -> Iterator[Place]:
    """What lies at these addresses in the store of `output`. A folder comes with the files of its model."""
    for found in filter(None, (find_in_store_of(output, address) for address in set(addresses))):
        if found.file:
            yield from open_files(found.folder, [found.file])
        else:
            yield found.folder
            with contextlib.suppress(OSError):  # A base that is only named need not be readable.
                yield from open_files(found.folder, take_inventory(found.folder).own)
