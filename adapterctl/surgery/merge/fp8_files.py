"""`merge --quantize fp8` into a single-file diffusion model, which has no config to describe the format."""

from __future__ import annotations

from collections.abc import Sequence

from adapterctl.architectures.diffusion.rules import find_owner
from adapterctl.architectures.part import Part
from adapterctl.compute.cpu import Cpu
from adapterctl.compute.measure import Measure
from adapterctl.compute.merging import merge_tiles
from adapterctl.errors import Code, UnsupportedError
from adapterctl.errors.findings import note
from adapterctl.execution.destination import Destination
from adapterctl.execution.working import map_with_progress
from adapterctl.models.networks import Network, find_networks
from adapterctl.plan.plan import Merge, Step, copy_step, quantize_step
from adapterctl.quantization import as_computed
from adapterctl.quantization.codecs.fp8 import FP8, LARGEST_VALUE
from adapterctl.quantization.codecs.fp8_files import MARKER, WEIGHT_SCALES, WholeEncoder
from adapterctl.tensors import views
from adapterctl.tensors.arrays import np
from adapterctl.tensors.dtypes import F8_E4M3
from adapterctl.text import counted


def find_lone_denoiser(base: Part) -> Network | None:
    models = [] if base.config else find_networks(base, "")
    return next((model for model in models if model.is_denoiser and model.component), None)


def quantize_file(steps: Sequence[Step], denoiser: Network, destination: Destination) -> list[Step]:
    """Plan a denoiser's linear layers in FP8. A file that has no scales gets none, if its values fit."""
    stored = denoiser.checkpoint.tensors
    chosen, were_fp8 = _choose_steps(steps, denoiser)
    merges = [step.merge or Merge(as_computed(step.source), (), step.source.dtype) for step in chosen]
    is_plain = were_fp8 and not any(name.endswith(WEIGHT_SCALES) for name in stored)
    largest = [0.0] * len(merges)
    if not destination.dry_run:
        sizes = [merge.source.nbytes for merge in merges]
        largest = map_with_progress("measuring", _find_largest, merges, sizes, destination.jobs)
    is_plain = is_plain and max(largest) <= LARGEST_VALUE
    quantized = {
        step.name: quantize_step(step.name, merge, WholeEncoder("fp8", largest=None if is_plain else own))
        for step, merge, own in zip(chosen, merges, largest, strict=True)
    }
    written = [quantized.get(step.name, step) for step in steps]
    if not is_plain:
        # With two elements, it tells ComfyUI to multiply in full precision, as there are no input scales.
        written.append(copy_step(denoiser.root + MARKER, views.zeros(F8_E4M3, (2,))))
    form = "with no scales, as in the base" if is_plain else "each with a scale_weight, as ComfyUI reads them"
    note(Code.QUANTIZED, f"{counted(len(chosen), 'weight')} quantized to E4M3, {form}")
    return written


def _choose_steps(steps: Sequence[Step], denoiser: Network) -> tuple[list[Step], bool]:
    """Choose the linear layers that the base has in FP8, or else those in its blocks, and say which."""
    stored = denoiser.checkpoint.tensors
    linear = [step for step in steps if _is_linear(step, denoiser)]
    were_fp8 = [step for step in linear if step.name in stored and stored[step.name].dtype in FP8]
    chosen = were_fp8 or [step for step in linear if _is_in_block(step.name.removeprefix(denoiser.root))]
    if not chosen:
        raise UnsupportedError(
            f"{denoiser.checkpoint.label} has no linear layer to quantize", hint="Leave out --quantize."
        )
    return chosen, bool(were_fp8)


def _is_linear(step: Step, denoiser: Network) -> bool:
    slot = step.slots[0]
    is_matrix = slot.dtype.is_float and len(slot.shape) == 2 and slot.name.endswith(".weight")
    module = find_owner(slot.name).removeprefix(denoiser.root)
    is_table = any(family.lacks_layer_for(module) for family in denoiser.families)
    return is_matrix and slot.name.startswith(denoiser.root) and module in denoiser.modules and not is_table


def _is_in_block(name: str) -> bool:
    return any(word in name for word in ("blocks.", "_block.", "layers.", "refiner."))


def _find_largest(merge: Merge) -> float:
    with np.errstate(all="ignore"):
        return max(float(np.abs(tile.values).max()) for tile in merge_tiles(merge, Cpu(), Measure()))
