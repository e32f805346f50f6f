"""`remap-keys` for the adapters of diffusion models, which may have a part for each of several components."""

from __future__ import annotations

from dataclasses import replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.binding.bind import bind
from adapterctl.binding.lookup import Lookup
from adapterctl.checks.faults import require_sound
from adapterctl.commands.remap_keys.job import RemapJob
from adapterctl.containers.sources import Source
from adapterctl.dialects.dialect import Dialect
from adapterctl.dialects.diffusion.components import (
    list_modules,
    rename_modules,
)
from adapterctl.dialects.diffusion.names import names_a_denoiser
from adapterctl.dialects.diffusion.writer import make_refusal, make_unknown_family_error
from adapterctl.dialects.registry import DIALECTS
from adapterctl.errors import Code, UsageError
from adapterctl.models.model import open_base
from adapterctl.quantization import decode_base
from adapterctl.surgery.conversion import Fitted, split_for_peft
from adapterctl.surgery.targets import Spread, spread_adapter


def is_diffusion(adapter: Adapter, to: Dialect) -> bool:
    return to.for_diffusion or adapter.dialect.for_diffusion or names_a_denoiser(adapter)


def fit_to_pipeline(adapter: Adapter, to: Dialect, job: RemapJob) -> list[Fitted]:
    choices = [name for name, d in DIALECTS.items() if d.loaded_by_peft or d.for_diffusion]
    if to.name not in choices:
        reason = "it is for a diffusion model, and that dialect is for language models"
        raise make_refusal(adapter, to.name, reason, [], f"Use --to with one of: {', '.join(choices)}.")
    base = job.options.base
    if base is None:
        must_split = to.loaded_by_peft and adapter.dialect.for_diffusion
        return (
            split_for_peft(adapter, None, job.writing) if must_split else [Fitted("", adapter, job.writing)]
        )
    spread = _bind_soundly(adapter, base, job.options.revision)
    if to.loaded_by_peft:
        return split_for_peft(adapter, spread, job.writing, str(base))
    model = next((model for model in spread.parts if model.is_denoiser), next(iter(spread.parts)))
    if (
        to.has_native_names
        and model.is_denoiser
        and model.component != "unet"
        and not (model.families or model.is_native)
    ):
        raise make_unknown_family_error(
            replace(adapter, families=()), to.name, list_modules(spread.parts[model])
        )
    options = replace(job.writing, base=model.part, base_modules=model.modules)
    return [Fitted("", spread.whole, options, str(base))]


def _bind_soundly(adapter: Adapter, base: Source, revision: str | None) -> Spread:
    opened = open_base(base, [adapter], revision)
    label, result = opened.label, spread_adapter(adapter, opened)
    faults = []
    for model, part in result.parts.items():
        lookup = Lookup(decode_base(model.part))
        binding = bind(rename_modules(part, model.root.__add__), lookup)
        faults += binding.faults
        if binding.moves and not binding.faults:
            raise UsageError(
                f"{adapter.label} fits {label} only after a change of prefix",
                code=Code.UNMATCHED,
                details=map(str, binding.moves),
                hint="Make the change with --rename, or with --strip-prefix and --add-prefix.",
            )
    require_sound(adapter, faults, label)
    return result
