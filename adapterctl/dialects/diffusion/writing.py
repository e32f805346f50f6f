"""What the writers of diffusion dialects share."""

from __future__ import annotations

from adapterctl.adapters.adapter import Adapter
from adapterctl.dialects.diffusion.components import (
    component_of,
    modules_of,
    modules_without_component,
    standardised,
)
from adapterctl.dialects.diffusion.updates import inexpressible
from adapterctl.errors import Code, InputError


def for_writing(adapter: Adapter, dialect: str) -> Adapter:
    """An adapter of any dialect, with a component for each of its dotted names."""
    standard = standardised(adapter)
    if twice := [f"{fault.name} {fault.cause}" for fault in standard.faults if fault.code == Code.COLLISION]:
        raise collision(adapter, twice)
    modules = modules_of(standard)
    has_task = adapter.config.get("task_type") not in (None, "FEATURE_EXTRACTION")
    if unplaced := [name for name in modules if has_task or ("." in name and not component_of(name))]:
        raise inexpressible(
            adapter,
            dialect,
            "its names do not say which part of a diffusion pipeline it is for",
            unplaced,
            "Pass the pipeline with --base, or name the part, as in --add-prefix transformer.",
        )
    return standard


def collision(adapter: Adapter, names: list[str]) -> InputError:
    return InputError(
        f"{adapter.label}: different keys mean the same tensor",
        code=Code.COLLISION,
        details=names,
        hint="Leave one of each pair out with --exclude.",
    )


def require_known_names(adapter: Adapter, dialect: str) -> None:
    if unknown := modules_without_component(adapter):
        raise inexpressible(
            adapter,
            dialect,
            "its names are not Stable Diffusion's or Flux.1's, so their form in diffusers is not known",
            unknown,
            "Pass the model with --base, so that its names can be matched.",
        )
