"""The differences between two diffusion models, as dense updates that are computed when they are read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.kinds.extras import Biased
from adapterctl.adapters.update import Difference
from adapterctl.architectures.diffusion.components import NATIVE
from adapterctl.architectures.diffusion.rules import find_owner
from adapterctl.binding.components import name_as_standard
from adapterctl.commands.extract.job import ExtractJob
from adapterctl.commands.extract.report import ExtractReport
from adapterctl.compute.mixing import has_same_values, subtract_lazily
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import Dialect
from adapterctl.errors import Code, InputError
from adapterctl.errors.findings import warn
from adapterctl.execution.threads import parallel_map
from adapterctl.models.model import Model
from adapterctl.models.networks import Network
from adapterctl.tensors.ref import TensorRef
from adapterctl.text import counted, first_few


def subtract_models(
    job: ExtractJob, tuned: Sequence[Network], base: Sequence[Network], to: Dialect, others: Sequence[str]
) -> tuple[Adapter, ExtractReport]:
    """The updates have standard names."""
    adapter = Adapter(job.checkpoint, to, family=job.reading.family, component=job.reading.component)
    report = ExtractReport()
    originals = {model.component: model for model in base}
    unusable = dict.fromkeys(others, "changed, in a model that no adapter is for")
    for checkpoint in {id(model.checkpoint): model.checkpoint for model in tuned}.values():
        models = [model for model in tuned if model.checkpoint is checkpoint]
        original = originals.get(models[0].component) or (base[0] if len(tuned) == len(base) == 1 else None)
        after, before = _read_tensors(checkpoint), _read_tensors(original.checkpoint) if original else {}
        start = "" if checkpoint is job.checkpoint else f"{models[0].component}."
        if original and len(models) == 1 and original.root != models[0].root:
            before = {models[0].root + name.removeprefix(original.root): t for name, t in before.items()}
        shared = [name for name in after if name in before and after[name].shape == before[name].shape]
        _require_same_layout(checkpoint, original, len(shared))
        unusable |= {
            start + name: "not in the base, or of another shape" for name in after.keys() - set(shared)
        }
        report.left_out |= {start + name: "only in the base" for name in before if name not in after}
        same = parallel_map(
            lambda pair: has_same_values(*pair), [(after[n], before[n]) for n in shared], job.destination.jobs
        )
        report.base_tensors += sum(same)
        for name in (name for name, is_same in zip(shared, same, strict=True) if not is_same):
            if model := _find_owning_model(name, models):
                _add_difference(
                    adapter, model, name, start + name, subtract_lazily(after[name], before[name])
                )
            else:
                unusable[start + name] = "changed, in a model that no adapter is for"
    if unusable:
        report.left_out |= dict(sorted(unusable.items()))
        names = ", ".join(first_few(sorted(unusable), 2))
        warn(
            Code.TENSORS_LEFT_OUT,
            f"the adapter lacks {counted(len(unusable), 'tensor')} of the tuned model: {names}",
        )
    return name_as_standard(adapter, tuned), report


def _read_tensors(checkpoint: Checkpoint) -> dict[str, TensorRef]:
    tensors = Model.of(checkpoint).decoded.tensors
    return {name: tensor for name, tensor in tensors.items() if tensor.dtype.is_float and tensor.shape}


def _require_same_layout(tuned: Checkpoint, base: Network | None, shared: int) -> None:
    if base and not shared:
        raise InputError(
            f"{tuned.label} and {base.checkpoint.label} have no tensor in common",
            code=Code.UNMATCHED,
            hint="Pass two pipelines, two components or two single files, of one family.",
        )


def _find_owning_model(name: str, models: Sequence[Network]) -> Network | None:
    inside = [model for model in models if name.startswith(model.root)]
    module = find_owner(name)
    # Native text encoders, and those of other kinds, have no names that a loader reads.
    return next(
        (m for m in inside if m.is_denoiser or (m.encoder and m.encoder.knows(module[len(m.root) :]))), None
    )


def _add_difference(adapter: Adapter, model: Network, name: str, source: str, delta: TensorRef) -> None:
    module = find_owner(name).removeprefix(model.root)
    module = (
        f"{NATIVE if model.is_denoiser and model.is_native else model.component or 'transformer'}.{module}"
    )
    known = adapter.updates.get(module)
    sources = (*(known.sources if known else ()), source)
    if name.endswith("bias"):
        adapter.updates[module] = Biased(on_weight=known, bias=delta, sources=sources)
    elif isinstance(known, Biased):
        adapter.updates[module] = replace(known, on_weight=Difference(delta=delta), sources=sources)
    else:
        adapter.updates[module] = Difference(delta=delta, sources=sources)
