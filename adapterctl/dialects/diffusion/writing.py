"""What the writers of diffusion dialects share."""

from __future__ import annotations

from adapterctl.adapters.adapter import Adapter
from adapterctl.architectures.diffusion.components import get_component
from adapterctl.dialects.diffusion.components import list_modules
from adapterctl.dialects.diffusion.families import list_families, list_titles
from adapterctl.dialects.diffusion.standard_names import standardise_names
from adapterctl.errors import Code, InputError, UnsupportedError


def prepare_for_writing(adapter: Adapter, dialect: str) -> Adapter:
    """An adapter of any dialect, with a component for each of its dotted names."""
    standard = standardise_names(adapter)
    if twice := [f"{fault.name} {fault.cause}" for fault in standard.faults if fault.code == Code.COLLISION]:
        raise make_collision_error(adapter, twice)
    has_task = adapter.config.get("task_type") not in (None, "FEATURE_EXTRACTION")
    if unplaced := [
        name for name in list_modules(standard) if has_task or ("." in name and not get_component(name))
    ]:
        if standard.families and not has_task:
            raise make_unknown_family_error(standard, dialect, unplaced)
        reason = "its names do not say which component of a diffusion pipeline it is for"
        hint = "Pass the pipeline with --base, or name the component, as in `--component transformer`."
        raise make_refusal(adapter, dialect, reason, unplaced, hint)
    return standard


def make_unknown_family_error(adapter: Adapter, dialect: str, modules: list[str]) -> UnsupportedError:
    families = list_families(adapter)
    if len(families) > 1:
        reason = f"it may be for {list_titles(families)}, which name these modules differently"
        hint = f"Pass the model with --base, or --family with one of: {', '.join(adapter.families)}."
    else:
        reason = "the names of these modules in that dialect are not known"
        if families:
            reason += f" for {families[0].title}"
        hint = (
            "Pass the model with --base. If its family is not built in, kohya and ComfyUI need it as a "
            "single file. If it is, pass --family to see which modules are the unknown ones."
        )
    return make_refusal(adapter, dialect, reason, modules, hint)


def make_collision_error(adapter: Adapter, names: list[str]) -> InputError:
    return InputError(
        f"{adapter.label}: different keys mean the same tensor",
        code=Code.COLLISION,
        details=names,
        hint="Leave one of each pair out with --exclude.",
    )


def make_refusal(
    adapter: Adapter, dialect: str, reason: str, names: list[str], hint: str | None = None
) -> UnsupportedError:
    return UnsupportedError(
        f"{adapter.label} cannot be written for {dialect}: {reason}",
        code=Code.LOSSY_CONVERSION,
        details=names,
        hint=hint
        or "Leave these out with --exclude, or fold the adapter into a model with `adapterctl merge`.",
    )
