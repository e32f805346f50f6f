"""Which of the configs in a folder belongs to a weight file, where downloads or copies left several."""

from __future__ import annotations

import re

from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.errors import Code, InputError
from adapterctl.storage.names import ADAPTER_CONFIG

_WEIGHTS = re.compile(r"(.*?)(?:adapter_model|adapters)(.*)\.(?:safetensors|bin|pt)", re.IGNORECASE)
_CONFIG = re.compile(r"[^.].*adapter_config.*\.json|adapter_config.+\.json")
_SECOND_DOWNLOAD = re.compile(r" ?\(\d+\)")


def renamed_weights(checkpoint: Checkpoint) -> str | None:
    """The name of its one file, unless that is a trainer's own name for an adapter."""
    if len(checkpoint.shards) != 1:
        return None
    (name,) = checkpoint.shards
    found = _WEIGHTS.fullmatch(name)
    return None if found and not any(found.groups()) else name


def own_config_name(checkpoint: Checkpoint) -> str:
    """`adapter_config (1).json` for `adapter_model (1).safetensors`. Raises where it would be a guess."""
    folder, name = checkpoint.folder, renamed_weights(checkpoint)
    if folder is None or name is None:
        return ADAPTER_CONFIG
    found = _WEIGHTS.fullmatch(name)
    if found and folder.has(twin := f"{found[1]}adapter_config{found[2]}.json"):
        return twin
    if not folder.has(ADAPTER_CONFIG):
        return ADAPTER_CONFIG
    usual = checkpoint.read_side_json(ADAPTER_CONFIG)
    rivals = [
        file
        for file in folder.files()
        if _CONFIG.fullmatch(file) and checkpoint.read_side_json(file) != usual
    ]
    if rivals:
        problem = f"{', '.join([ADAPTER_CONFIG, *sorted(rivals)])} differ, and any of them may be its config"
    elif (first := _SECOND_DOWNLOAD.sub("", name)) != name and folder.has(first):
        problem = f"the {ADAPTER_CONFIG} beside it may belong to {first} alone"
    else:
        return ADAPTER_CONFIG
    raise InputError(
        f"{checkpoint.label}: {problem}", code=Code.AMBIGUOUS, hint="Name its config with --config."
    )
