"""`diff` of two adapters, by each module's effective update."""

from __future__ import annotations

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.update import Update
from adapterctl.commands.diff.report import DiffReport, TensorChange, UpdateChange
from adapterctl.commands.diff.tensors import TensorPair, align_names
from adapterctl.compute.statistics import measure_update_distance
from adapterctl.dialects.diffusion.names import standardise_names
from adapterctl.dialects.peft.fields import IRRELEVANT
from adapterctl.errors import Code
from adapterctl.execution.threads import parallel_map
from adapterctl.tensors import views
from adapterctl.tensors.ref import TensorRef


def compare_updates(
    a: Adapter, b: Adapter, atol: float, rtol: float, jobs: int | None
) -> tuple[TensorPair, DiffReport]:
    """Also returns what is left to compare as tensors."""
    report = DiffReport(mode="updates")
    if a.dialect.for_diffusion != b.dialect.for_diffusion:
        a, b = standardise_names(a), standardise_names(b)
    first, second = a.updates, b.updates
    if first.keys().isdisjoint(second) and a.dialect != b.dialect:  # Only one names its component.
        second = align_names(first, second, _strip_component, _strip_component)
    report.added += [name for name in second if name not in first]
    report.removed += [name for name in first if name not in second]
    tensors = [{name: saved.tensor for name, saved in adapter.saved.items()} for adapter in (a, b)]
    comparable = []
    for module in (name for name in first if name in second):
        pair = first[module], second[module]
        if len({update.token_indices for update in pair if update.token_indices}) > 1:
            report.changed.append(TensorChange(module, cause="other token indices"))
        elif not all(map(_has_product, pair)):
            for side, update in zip(tensors, pair, strict=True):
                side |= {f"{module}.{role}": tensor for role, tensor in update.tensors().items()}
        elif not pair[0].fits(pair[1].shape):
            report.changed.append(
                TensorChange(module, cause=f"{list(pair[0].shape)} → {list(pair[1].shape)}")
            )
        else:
            comparable.append(module)
            for side, update in zip(tensors, pair, strict=True):
                side |= _list_extra_tensors(module, update)
    distances = parallel_map(
        lambda module: measure_update_distance(first[module], second[module]), comparable, jobs
    )
    for module, (norm_a, norm_b, distance, cosine) in zip(comparable, distances, strict=True):
        differs = not distance <= atol + rtol * norm_b
        relative = distance / max(norm_a, norm_b) if distance else 0.0
        report.updates.append(UpdateChange(module, norm_a, norm_b, relative, cosine, differs))
        report.same += not differs
    if a.initialisation != b.initialisation and any(
        f.code == Code.RESIDUAL_BASE for x in (a, b) for f in x.faults
    ):
        report.changed.append(
            TensorChange("init_lora_weights", cause=f"{a.initialisation} → {b.initialisation}")
        )
    return (tensors[0], tensors[1]), report


def compare_settings(a: Adapter, b: Adapter) -> list[TensorChange]:
    """For methods whose effect we cannot compute, equal tensors prove nothing unless the configs agree."""

    def value(adapter: Adapter, field: str) -> object:
        stated = adapter.config.get(field) or None
        is_names = isinstance(stated, list) and all(isinstance(item, str) for item in stated)
        return sorted(stated) if stated and is_names else stated

    ignored = (*IRRELEVANT, "base_model_name_or_path", "revision", "peft_version", "auto_mapping")
    return [
        TensorChange(field, cause=f"{value(a, field)!r:.60} → {value(b, field)!r:.60}")
        for field in a.config | b.config
        if field not in ignored and value(a, field) != value(b, field)
    ]


def _strip_component(module: str) -> str:
    return module.removeprefix("transformer.").removeprefix("unet.")


def _has_product(update: Update) -> bool:
    return update.is_additive or update.as_lora() is not None


def _list_extra_tensors(module: str, update: Update) -> dict[str, TensorRef]:
    extras = {}
    if (lora := update.as_lora()) and lora.magnitude is not None:
        extras[f"{module}.magnitude"] = lora.magnitude
    if (on_bias := update.on_bias()) and (dense := on_bias.as_dense()):
        extras[f"{module}.bias update"] = dense
    return {name: views.reshape(tensor, (tensor.numel,)) for name, tensor in extras.items()}
