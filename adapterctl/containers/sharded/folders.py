"""Finding the ZeRO or DCP shards in what a trainer left behind."""

from __future__ import annotations

import re
from dataclasses import replace

from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.container import ShardedContainer
from adapterctl.containers.registry import SHARDED_CONTAINERS
from adapterctl.errors import Code, InputError
from adapterctl.storage.files import Folder
from adapterctl.storage.text import read_text

LATEST = "latest"
STEP_FOLDER = re.compile(r"global_step.*|pytorch_model.*")
"""What DeepSpeed and accelerate call the folder of one save."""

_OPTIMIZER_FOLDER = re.compile(r"optim(izer)?(_0)?")


def is_partial(name: str) -> bool:
    """Whether a file means nothing without the other files of its folder."""
    return any(container.is_partial(name) for container in SHARDED_CONTAINERS)


def holds_shards(folder: Folder) -> bool:
    return _find_container(folder) is not None


def _find_container(folder: Folder) -> ShardedContainer | None:
    names = folder.files()
    return next((container for container in SHARDED_CONTAINERS if any(map(container.owns, names))), None)


def find_shards(folder: Folder, tag: str | None = None) -> str | None:
    """The subfolder with the shards, "" if they lie in `folder` itself, or None if there are none."""
    if tag is None and holds_shards(folder):
        return ""
    steps = [name for name in folder.folders() if not _OPTIMIZER_FOLDER.match(name)]
    if tag is None and not folder.has(LATEST):
        steps = [name for name in steps if STEP_FOLDER.fullmatch(name) or name == "model"]
    steps = [name for name in steps if holds_shards(folder.sub(name))]
    wanted = tag and tag.rstrip("/")
    if tag is None and steps and folder.has(LATEST):
        wanted = read_text(folder.file(LATEST)).strip()
    if wanted is None and len(steps) < 2:
        return next(iter(steps), None)
    if wanted is None:
        raise InputError(
            f"{folder.label} holds the shards of several steps, and no `{LATEST}` file",
            code=Code.AMBIGUOUS,
            details=steps,
            hint="Pick one with --tag, or name its folder.",
        )
    if wanted not in steps:
        namer = "--tag" if tag else f"`{LATEST}`"
        raise InputError(
            f"{folder.label} holds no shards in {wanted[:80]}, which {namer} names",
            code=Code.MISSING_SHARD,
            details=steps,
            hint="Pick one of these with --tag." if steps else "Name the folder that DeepSpeed saved into.",
        )
    return wanted


def point_to_adapter(folder: Folder) -> None:
    """The shards hold the whole base too, which is rarely what a reader of adapters is meant to get."""
    container = _find_container(folder)
    if container and container.adapter_folder in folder.folders():
        raise InputError(
            f"{folder.label} holds {container.name}'s shards, with the adapter in a subfolder",
            code=Code.AMBIGUOUS,
            hint=f"Name {folder.label}/{container.adapter_folder}, or take the adapter out of the shards "
            "with `adapterctl extract`.",
        )


def open_shards(folder: Folder, step: str, label: str) -> Checkpoint:
    """`step` is what `find_shards` gave. Side files are looked for in `folder`."""
    inner = folder.sub(step) if step else folder
    optimizers = [folder.sub(name) for name in folder.folders() if _OPTIMIZER_FOLDER.fullmatch(name)]
    container = _find_container(inner)
    if container is None:
        raise InputError(f"{inner.label} holds no shards", code=Code.MISSING_SHARD, hint="Check the path.")
    checkpoint = container.read(inner, next(iter(optimizers), None))
    shards: dict[str, list[str]] = {f"{step}/{name}" if step else name: [] for name in checkpoint.shards}
    return replace(checkpoint, label=label, folder=folder, shards=shards, is_sharded=True)
