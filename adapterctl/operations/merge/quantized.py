"""`merge` and quantization: `--as-quantized`, `--quantize`, and what the report says of a quantized base."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import NamedTuple

from adapterctl.adapters.names import parents
from adapterctl.architectures.base import Base
from adapterctl.architectures.language.experts import FUSED
from adapterctl.architectures.language.linear_layers import Layers, find_expert_lists, sort_layers
from adapterctl.binding.lookup import Lookup
from adapterctl.compute.measure import total
from adapterctl.compute.quantizing import measure_error_beside_update
from adapterctl.errors import Code, UnsupportedError, UsageError, counted, first_few
from adapterctl.execution.threads import parallel_map
from adapterctl.operations.merge.fp8_files import find_lone_denoiser, quantize_file
from adapterctl.operations.merge.job import MergeJob
from adapterctl.operations.merge.report import BaseError, MergeReport
from adapterctl.operations.merge.residual import is_recomputable
from adapterctl.plan.merged_model import MergedModel
from adapterctl.plan.steps import Merge, Step, copy_step, quantize_step
from adapterctl.quantization import find_errors, list_formats
from adapterctl.quantization.encoding import Encoder
from adapterctl.quantization.packing import Flipped
from adapterctl.quantization.registry import list_encoders
from adapterctl.quantization.round_trip import quantize_and_restore
from adapterctl.tensors import views

_BITSANDBYTES_NAME = re.compile(r"bnb-[48]bit|[-_]nf4\b", re.IGNORECASE)
_MEASURED_WEIGHTS = 64


def restore_as_trained(base: Base, job: MergeJob) -> tuple[Base, MergeReport]:
    """`base` as QLoRA training saw it, if `--as-quantized` asks for that."""
    formats = ", ".join(list_formats(base))
    for adapter in job.adapters:
        if (
            (formats or job.options.as_quantized)
            and is_recomputable(adapter)
            and not job.options.residual_base
        ):
            raise UnsupportedError(
                f"{adapter.label} was initialised with {adapter.initialisation}, whose initial values cannot "
                "be computed again from quantized weights",
                code=Code.RESIDUAL_BASE,
                hint="Merge onto the residual base that training ran on, with --residual-base.",
            )
    if not job.options.as_quantized:
        return base, MergeReport()
    if formats:
        raise UsageError(
            f"{base.label} is quantized already ({formats})",
            hint="Leave out --as-quantized, or pass the floating-point model with --base.",
        )
    layers = sort_layers(base, {n: t.shape for n, t in base.tensors.items() if t.dtype.is_float and t.numel})
    names, report = list(layers.linear.values()), MergeReport(as_quantized=True)
    if base.model_type == "falcon":  # Its layers are of a subclass of Linear, which transformers 4 quantized.
        names += layers.unconverted.values()
    # An adapter on single experts was trained where they were linear layers, and so were quantized.
    if any(re.search(r"\bexperts\.\d", module) for adapter in job.adapters for module in adapter.updates):
        names += [n for group in layers.experts.values() for n in group if len(base.tensors[n].shape) == 2]
    elif layers.experts:
        report.notes.append("experts and routers stay as they are, as transformers 5 does not quantize them")
    if not names:
        raise UnsupportedError(
            f"{base.label} has no linear layer to quantize", hint="Leave out --as-quantized."
        )
    encoder = list_encoders()[job.options.as_quantized]
    restored = {
        name: quantize_and_restore(base.tensors[name], encoder, base.is_conv1d(_module(name)))
        for name in names
    }
    return replace(base, tensors=base.tensors | restored), report


def describe_base(model: MergedModel, base: Base, job: MergeJob) -> MergeReport:
    """Say which base the update goes onto, and how its quantization error compares with the update."""
    if not (formats := ", ".join(list_formats(base))):
        notes = [
            f"{adapter.label} names a quantized base, {adapter.base_model}; --as-quantized merges onto the "
            "weights that its training saw"
            for adapter in job.adapters
            if _BITSANDBYTES_NAME.search(adapter.base_model or "")
        ]
        return MergeReport(notes=notes)
    report = MergeReport(base_quantization=formats)
    errors = find_errors(base)
    merges = [step.merge for step in model.steps if step.merge and step.merge.placements]
    pairs = [
        (merge, error) for merge in merges if (error := errors.get(merge.source)) and len(error.shape) == 2
    ]
    # The model engine's results exist only while they are being written.
    if job.destination.dry_run or job.engine == "model" or not pairs:
        return report
    # Multiples of the golden ratio do not fall into step with the kinds of layer, as an even stride would.
    places = sorted(range(len(pairs)), key=lambda place: place * 0.6180339887 % 1)[:_MEASURED_WEIGHTS]
    measures = parallel_map(
        lambda place: measure_error_beside_update(*pairs[place]), places, job.destination.jobs
    )
    if (overall := total(measures)).update:
        report.base_error = BaseError(overall.relative_error, estimated=not job.options.as_quantized)
    return report


def quantize_model(model: MergedModel, lookup: Lookup, job: MergeJob) -> MergeReport:
    """Turn the steps of the linear layers into quantized ones, and say so in the config."""
    base, format = lookup.base, job.options.quantize
    assert format is not None
    if format == "fp8" and (denoiser := find_lone_denoiser(base)):
        return quantize_file(model, denoiser, job)
    encoder = list_encoders()[format]
    if job.destination.is_file or not base.model_type or len(job.targets) > 1:
        raise UsageError(
            "--quantize writes a transformers model, with the format in its config.json, "
            "or a single-file diffusion model in fp8",
            hint="Name a folder with -o, and a base whose config.json has a model_type.",
        )
    slots = {step.name: step.slots[0] for step in model.steps}
    layers = sort_layers(
        base, {n: slot.shape for n, slot in slots.items() if slot.dtype.is_float and slot.nbytes}
    )
    if layers.taken_apart and not encoder.takes_experts:
        _take_experts_apart(model, layers, base)
        slots = {step.name: step.slots[0] for step in model.steps}
    merges = {
        step.name: merge
        for step in model.steps
        if step.slots[0].dtype.is_float
        and step.slots[0].nbytes
        and (merge := _as_linear(step, base, encoder))
    }
    chosen, encoder, skipped, left = _choose_weights(layers, merges, base, encoder)
    if not chosen:
        raise UnsupportedError(
            f"{base.label} has no layer that transformers loads as {format}",
            hint="Try another format, or leave out --quantize.",
        )
    quantized = {name: quantize_step(name, merges[name], encoder) for name in chosen}
    model.steps = [quantized.get(step.name, step) for step in model.steps]
    if encoder.takes_experts:
        model.steps = [_protect_scale(step, base) for step in model.steps]
    model.config["quantization_config"] = encoder.make_config_entry(slots[chosen[0]].dtype, skipped)
    report = MergeReport(quantization=format)
    report.notes.append(f"{counted(len(chosen), 'weight')} quantized to {format}")
    if left:
        report.notes.append(
            f"left in floating point, as transformers would not load them as {format}: "
            + ", ".join(first_few(left, 3))
        )
    return report


class _Choice(NamedTuple):
    weights: list[str]
    encoder: Encoder
    skipped: list[str]
    """The modules that transformers must not convert, by their names in the files and in memory."""
    left: list[str]
    """Those of them that a user would expect to be quantized."""


def _choose_weights(layers: Layers, merges: dict[str, Merge], base: Base, encoder: Encoder) -> _Choice:
    # Each group is quantized whole or not at all.
    groups = {module: [name] for module, name in layers.linear.items()}
    if encoder.takes_experts:
        groups |= layers.experts | {module: [name] for module, name in layers.grouped.items()}
    shapes = {
        name: merges[name].source.shape for names in groups.values() for name in names if name in merges
    }
    encoder = encoder.adapt_to(list(shapes.values()))

    def is_possible(name: str) -> bool:
        if name not in shapes or not encoder.fits(shapes[name]):
            return False
        if "weight." in name:  # The loader takes the first `weight` in a key for the tensor's own name.
            return False
        # The scales are lost on loading unless they are renamed along with their weight.
        slots = quantize_step(name, merges[name], encoder).slots if base.architecture.has_own_rules else ()
        old, new = _module(name), _module(base.architecture.rename(name))
        return all(base.architecture.rename(slot.name) == slot.name.replace(old, new, 1) for slot in slots)

    left = [module for module, names in groups.items() if not all(map(is_possible, names))]
    left += [module for module in layers.experts if module not in groups]
    left += [*layers.converted, *(find_expert_lists(layers) if encoder.takes_experts else ())]
    # Other loaders go by the names in the files.
    stored = {base.architecture.add_prefix(name): own for name, own in base.architecture.stored.items()}
    skipped = {*layers.others, *left}
    skipped |= {_module(stored[f"{module}.weight"]) for module in skipped if f"{module}.weight" in stored}
    skipped |= {
        layers.experts[m][0].rpartition("experts.")[0] + "experts" for m in left if m in layers.experts
    }
    # transformers also skips what lies inside a skipped module, and what merely ends as its name does.
    endings = tuple(skipped)
    weights = [
        name
        for module, names in groups.items()
        if not module.endswith(endings) and skipped.isdisjoint(parents(module))
        for name in names
    ]
    return _Choice(weights, encoder, sorted(skipped), left)


def _protect_scale(step: Step, base: Base) -> Step:
    """The FP8 loader takes a tensor called `scale` for a weight's own, unless it has its name in memory."""
    if not step.name.endswith(".scale"):
        return step
    name = base.architecture.add_prefix(base.architecture.memory_name(step.name))
    return replace(step, slots=(step.slots[0]._replace(name=name),))


def _take_experts_apart(model: MergedModel, layers: Layers, base: Base) -> None:
    """Llama 4 stores its experts as [experts, in, out], and loads them from bitsandbytes as linear layers."""
    steps = []
    for step in model.steps:
        if step.name not in layers.taken_apart:
            steps.append(step)
            continue
        if step.merge and step.merge.placements:
            raise UnsupportedError(
                f"{step.name} cannot be updated and taken apart for bitsandbytes in one step",
                hint="Merge in floating point, and let transformers quantize the result as it loads it.",
            )
        owner, _, parameter = step.name.rpartition(".")
        module = base.architecture.add_prefix(base.architecture.memory_name(step.name)).rpartition(".")[0]
        layers.experts.pop(module, None)
        for index in range(step.source.rows):
            expert = views.transpose(
                views.window(step.source, index * step.source.columns, step.source.shape[1:])
            )
            height = expert.rows // len(FUSED[parameter])
            for position, role in enumerate(FUSED[parameter]):
                name = layers.linear[f"{module}.{index}.{role}_proj"] = f"{owner}.{index}.{role}_proj.weight"
                rows = views.take_rows(expert, position * height, (position + 1) * height)
                steps.append(copy_step(name, rows, step.slots[0].dtype))
    model.steps = steps


def _as_linear(step: Step, base: Base, encoder: Encoder) -> Merge | None:
    """The step's work on the weight as [out, in], which is how quantized layers hold it."""
    merge = step.merge or Merge(step.source, (), step.source.dtype)
    if len(merge.source.shape) != 2 or not step.name.endswith(".weight"):
        return None
    if not base.is_conv1d(_module(step.name)):
        return merge
    if not encoder.takes_conv1d or any(
        p.update.transposed is not None or p.part[1] > 1 for p in merge.placements
    ):
        return None
    placements = tuple(replace(p, transposed=not p.transposed) for p in merge.placements)
    original = merge.original and Flipped(merge.original)
    return replace(merge, source=Flipped(merge.source), placements=placements, original=original)


def _module(name: str) -> str:
    return name.removesuffix(".weight")
