"""One named adapter of one or more models, as a folder in PEFT's layout or in diffusers'."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from adapterctl.adapters.adapter import Adapter
from adapterctl.checks.faults import require_sound
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.opening import open_checkpoint
from adapterctl.dialects.dialect import ReadOptions, Spelled, WriteOptions
from adapterctl.dialects.diffusion import components, diffusers
from adapterctl.dialects.diffusion import names as standard_names
from adapterctl.dialects.peft.reader import PEFT
from adapterctl.dialects.registry import read_adapter
from adapterctl.errors import Code, InputError, UsageError
from adapterctl.integrations.adapters import make_peft_files
from adapterctl.integrations.wrappers import unwrap
from adapterctl.storage.names import ADAPTER_CONFIG
from adapterctl.tensors.ref import TensorRef


class Piece(NamedTuple):
    """What one model holds of an adapter."""

    tensors: dict[str, TensorRef]
    config: dict[str, Any]


def name_models(
    models: torch.nn.Module | Mapping[str, torch.nn.Module], layout: str
) -> dict[str, torch.nn.Module]:
    """A lone model is the component "" in PEFT's layout, and the pipeline's denoiser in diffusers'."""
    if layout not in ("peft", "diffusers"):
        raise UsageError(f"layout={layout!r} is not known", hint="Use 'peft' or 'diffusers'.")
    if isinstance(models, Mapping):
        if unusable := [name for name in models if not name.isidentifier()]:
            raise UsageError(f"{unusable[0]!r} is not a component's name", hint="Use one such as 'unet'.")
        return dict(models)
    if layout == "peft":
        return {"": models}
    kind = type(unwrap(models, keep_peft=False)).__name__
    component = "unet" if "UNet" in kind else "transformer" if "Transformer" in kind else None
    if component is None:
        raise UsageError(
            f"it is not known which component of a pipeline a {kind} is",
            hint="Pass it by name, as in {'text_encoder': model}.",
        )
    return {component: models}


def spell(name: str, parts: Mapping[str, Piece], layout: str) -> dict[str, Spelled]:
    """The files of the adapter `name`, by their places in its folder."""
    if layout == "peft":
        return {f"{c}/" if c else "": make_peft_files(*part) for c, part in parts.items()}
    adapters = {
        component: PEFT.read(
            Checkpoint(f"the adapter {name}", "memory", part.tensors), ReadOptions(config=part.config)
        )
        for component, part in parts.items()
    }
    whole = standard_names.join_components(adapters)
    require_sound(whole)
    return {"": diffusers.DIALECT.write(whole, WriteOptions())}


def read(folder: Path, names: Sequence[str], layout: str) -> dict[str, Adapter]:
    """The adapter's part for each of the components in `names`."""
    if layout == "peft":
        parts = {name: read_adapter(open_checkpoint(folder / name), ReadOptions()) for name in names}
        found = {
            inner.name for inner in folder.iterdir() if (inner / ADAPTER_CONFIG).is_file()
        } | parts.keys()
    else:
        whole = read_adapter(open_checkpoint(folder), ReadOptions())
        require_sound(whole)
        parts = components.split_components(whole)
        found = set(parts)
    if found != set(names):
        raise InputError(
            f"{folder} holds an adapter for {sorted(found)}, and the hooks have it on {sorted(names)}",
            code=Code.UNMATCHED,
            hint="Register the models and the layout of the run that saved it.",
        )
    return parts
