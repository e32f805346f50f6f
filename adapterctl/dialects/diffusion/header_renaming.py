"""The settings in a diffusers file's header, which name modules and so must follow a rename."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from adapterctl.architectures.diffusion.components import get_component
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.diffusion.reading import HEADER_CONFIG
from adapterctl.dialects.peft.config import PeftConfig
from adapterctl.dialects.peft.renaming import renamed_config
from adapterctl.errors import Code, InputError
from adapterctl.storage.text import parse_json


def rename_in_header(
    checkpoint: Checkpoint, keys: Mapping[str, str], dropped: Collection[str]
) -> dict[str, str]:
    """`checkpoint`'s header for its new `keys`."""
    metadata = dict(checkpoint.metadata)
    if HEADER_CONFIG not in metadata or not (dropped or any(old != new for old, new in keys.items())):
        return metadata
    label = f"the header of {checkpoint.label}"
    flat = parse_json(metadata[HEADER_CONFIG], label)
    stated: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, value in flat.items() if isinstance(flat, dict) else ():
        component, field = _split(name)
        stated[component][field] = value
    moves: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for old, new in keys.items():
        (before, old_name), (after, new_name) = _split(old), _split(new)
        if before in stated:
            moves[before, after][old_name] = new_name
    if len({after for _, after in moves}) < len(moves):
        raise InputError(
            f"{label} has settings for each component, and the rules join two components",
            code=Code.COLLISION,
            hint="Keep one of the components with --include.",
        )
    values: dict[str, Any] = {}
    for (before, after), names in moves.items():
        gone = [name for component, name in map(_split, dropped) if component == before]
        config = renamed_config(PeftConfig(stated[before], label), names, gone)
        values |= {f"{after}.{field}" if after else field: value for field, value in config.items()}
    return metadata | {HEADER_CONFIG: json.dumps(values)}


def _split(name: str) -> tuple[str, str]:
    component = get_component(name)
    return component, name[len(component) + 1 :] if component else name
