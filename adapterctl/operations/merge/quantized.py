"""`merge` and quantization: `--as-quantized`, `--quantize`, and what the report says of a quantized base."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from adapterctl.architectures.base import Base
from adapterctl.architectures.language.families import KNOWN_LINEARS, is_among
from adapterctl.architectures.language.linear_layers import layers_of
from adapterctl.architectures.language.ties import head_module
from adapterctl.binding.lookup import Lookup
from adapterctl.compute.measure import total
from adapterctl.compute.quantizing import measure_error_beside_update
from adapterctl.errors import Code, UnsupportedError, UsageError, counted, first_few
from adapterctl.execution.threads import parallel_map
from adapterctl.operations.merge.job import MergeJob
from adapterctl.operations.merge.report import BaseError, MergeReport
from adapterctl.operations.merge.residual import is_recomputable
from adapterctl.plan.merged_model import MergedModel
from adapterctl.plan.steps import Merge, Step, quantize_step
from adapterctl.quantization import find_errors, list_formats
from adapterctl.quantization.encoding import Encoder
from adapterctl.quantization.packing import Flipped
from adapterctl.quantization.registry import list_encoders
from adapterctl.quantization.round_trip import quantize_and_restore
from adapterctl.tensors.ref import Shape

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
    layers = layers_of(base, {n: t.shape for n, t in base.tensors.items() if t.dtype.is_float and t.numel})
    names, report = layers.linear, MergeReport(as_quantized=True)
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
    encoder = list_encoders()[format]
    if job.destination.is_file or not base.model_type or len(job.bases.targets) > 1:
        raise UsageError(
            "--quantize writes a transformers model, with the format in its config.json",
            hint="Name a folder with -o, and a base whose config.json has a model_type.",
        )
    if not is_among(base, KNOWN_LINEARS):
        raise UnsupportedError(
            f"{base.label}: it is not known which layers of {base.model_type} load as {format}",
            code=Code.UNKNOWN_FAMILY,
            hint="Leave out --quantize, and have transformers quantize the result as it loads it.",
        )
    slots = {step.name: step.slots[0] for step in model.steps}
    shapes = {name: slot.shape for name, slot in slots.items() if slot.dtype.is_float and slot.nbytes}
    merges = {
        s.name: merge for s in model.steps if s.name in shapes and (merge := _as_linear(s, base, encoder))
    }
    chosen, encoder, skipped, left = choose_weights(lookup, shapes, merges.keys(), encoder)
    if not chosen:
        raise UnsupportedError(
            f"{base.label} has no layer that transformers loads as {format}",
            hint="Try another format, or leave out --quantize.",
        )
    quantized = {name: quantize_step(name, merges[name], encoder) for name in chosen}
    model.steps = [quantized.get(step.name, step) for step in model.steps]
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


def choose_weights(
    lookup: Lookup, shapes: dict[str, Shape], possible: Collection[str], encoder: Encoder
) -> _Choice:
    layers = layers_of(lookup.base, shapes)
    # Each group is quantized whole or not at all.
    groups = {_module(name): [name] for name in layers.linear}
    if encoder.takes_experts:
        groups |= layers.experts
    encoder = encoder.adapt_to(
        [shapes[name] for names in groups.values() for name in names if name in possible]
    )
    possible = {name for name in possible if encoder.fits(shapes[name])}
    left = [module for module, names in groups.items() if not all(name in possible for name in names)]
    left += [module for module in layers.experts if module not in groups]
    stored = [head_module(lookup.base), *layers.others, *left]
    skipped = tuple(
        sorted({*stored, *(_module(lookup.memory_name(f"{module}.weight")) for module in stored)})
    )
    # transformers also skips a module whose name merely ends as a skipped one's does.
    weights = [name for module, names in groups.items() if not module.endswith(skipped) for name in names]
    return _Choice(weights, encoder, list(skipped), left)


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
    return Merge(Flipped(merge.source), placements, merge.dtype, merge.original and Flipped(merge.original))


def _module(name: str) -> str:
    return name.removesuffix(".weight")
