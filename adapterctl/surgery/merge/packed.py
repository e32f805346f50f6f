"""A merge that stays in the quantized format of its base."""

from __future__ import annotations

from dataclasses import replace

from adapterctl.architectures.part import Part
from adapterctl.binding.bind import HEADS
from adapterctl.containers.checkpoint import Slot
from adapterctl.errors import Code, UnsupportedError, UsageError
from adapterctl.errors.findings import note
from adapterctl.plan.merged_model import MergedPart
from adapterctl.plan.plan import Step, copy_step
from adapterctl.quantization import keep_floats, restore_settings
from adapterctl.quantization.codec import QuantizedWeight
from adapterctl.quantization.codecs.gguf import SAME
from adapterctl.surgery.merge.quantized import flip_merge
from adapterctl.surgery.merge.settings import MergeSettings
from adapterctl.tensors.ref import TensorRef
from adapterctl.text import counted


def keep_packed(model: MergedPart, stored: Part, settings: MergeSettings) -> list[Step] | None:
    """Plan the merge in the format of `stored`, if that is asked for or no quantized weight changes."""
    base, steps = model.lookup.base, {step.name: step for step in model.steps}
    if not (weights := _find_packed_weights(base, settings)):
        return None
    changed = [name for name in weights if name in steps and steps[name].merge]
    added = _list_added_layers(model)
    obstacle = _find_obstacle(model, added, settings)
    if not settings.quantize and (obstacle or changed):
        return None
    if obstacle:
        raise _refuse(obstacle)
    planned = _plan_steps(steps, weights, stored, settings)
    restore_settings(model.config, stored)
    keep_floats(model.config, added)
    note(
        Code.QUANTIZED,
        f"the update goes onto the base's own levels in {counted(len(changed), 'weight')}; merging into the "
        "floating-point model and quantizing that adds less noise"
        if changed
        else "no quantized weight changes, so all stay as they are; --dtype gives a floating-point model",
    )
    return planned


def _plan_steps(
    steps: dict[str, Step], weights: dict[str, QuantizedWeight], stored: Part, settings: MergeSettings
) -> list[Step]:
    names = {tensor: name for name, tensor in stored.tensors.items()}
    planned = {name: copy_step(name, tensor) for name, tensor in stored.tensors.items()}
    planned |= {name: step for name, step in steps.items() if name not in weights}
    for name in (name for name in weights if name in steps and steps[name].merge):
        step = _plan_weight(steps[name], weights[name], names, settings)
        planned[step.name] = step
        for slot in step.slots[1:]:
            del planned[slot.name]
    return list(planned.values())


def _list_added_layers(model: MergedPart) -> list[str]:
    matrices = (step.name for step in model.steps if len(step.source.shape) == 2)
    return [name.rpartition(".")[0] for name in matrices if name in model.added]


def _find_packed_weights(base: Part, settings: MergeSettings) -> dict[str, QuantizedWeight]:
    """The weights that could stay as they are stored. A GGUF file has its own writer."""
    if settings.as_quantized or base.checkpoint.header or settings.quantize not in (None, SAME):
        return {}
    return {name: one for name, one in base.tensors.items() if isinstance(one, QuantizedWeight)}


def require_packed(parts: list[MergedPart], settings: MergeSettings) -> None:
    base = parts[0].lookup.base
    if settings.quantize == SAME and not (base.checkpoint.header or any(part.packed for part in parts)):
        raise UsageError(
            f"--quantize {SAME} keeps the format of a quantized base, and {base.label} is not one",
            hint="Leave out --quantize, or name a format.",
        )


def _find_obstacle(model: MergedPart, added: list[str], settings: MergeSettings) -> str | None:
    base = model.lookup.base
    if settings.dtype or settings.needs_floats:
        return "--dtype asks for a floating-point model"
    if settings.destination.is_file and base.config:
        return "a lone file has no config.json to state it"
    if not base.tensors.keys() <= {step.name for step in model.steps}:
        return "the added head needs other names for the base's tensors"
    layers = [one for one in added if one != base.architecture.head and one.partition(".")[0] not in HEADS]
    return f"a loader would take the added {layers[0]} for a quantized layer" if layers else None


def _plan_weight(
    step: Step, weight: QuantizedWeight, names: dict[TensorRef, str], settings: MergeSettings
) -> Step:
    assert step.merge is not None
    if step.source.shape != weight.shape:
        raise _refuse(f"{step.name} changes its shape")
    packing = weight.find_packing(names)
    merge = replace(step.merge, original=step.merge.original and weight.computed, rounding=settings.rounding)
    turned = flip_merge(merge) if packing and packing.is_flipped else merge
    if packing is None or turned is None:
        raise _refuse(f"adapterctl cannot store this update in the blocks of {step.name}")
    slots = tuple(Slot(name, tensor.dtype, tensor.shape) for name, tensor in packing.tensors.items())
    return Step(slots, turned.source, turned, packing=packing)


def _refuse(cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"--quantize {SAME} cannot keep the base's format, because {cause}",
        code=Code.QUANTIZED_BASE,
        hint="Leave out --quantize.",
    )
