"""Quantization in a merge: the base as QLoRA saw it, and an output in the base's format or a new one."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import parents
from adapterctl.architectures.diffusion.rules import find_owner
from adapterctl.architectures.language.experts import FUSED
from adapterctl.architectures.language.linear_layers import Layers, find_expert_lists, sort_layers
from adapterctl.architectures.part import Part
from adapterctl.binding.bind import HEADS
from adapterctl.compute.measure import total
from adapterctl.compute.merging import Merger, measure_error_beside_update
from adapterctl.containers.checkpoint import Slot
from adapterctl.containers.sources import STEP_NAME
from adapterctl.errors import Code, InputError, UnsupportedError, UsageError
from adapterctl.errors.findings import doubt, note
from adapterctl.execution.threads import map_with_progress, parallel_map
from adapterctl.models.model import Network, find_networks, find_own_base
from adapterctl.plan.merged_model import MergedPart
from adapterctl.plan.plan import Merge, Step, copy_step, quantize_step
from adapterctl.quantization import as_computed, keep_floats, list_encoders, list_formats, restore_settings
from adapterctl.quantization.codec import Encoder, QuantizedWeight, quantize_and_restore
from adapterctl.quantization.codecs.bitsandbytes import IN_MODEL_NAME
from adapterctl.quantization.codecs.comfy import MARKER, WEIGHT_SCALES, WholeEncoder
from adapterctl.quantization.codecs.fp8 import FP8, LARGEST_VALUE
from adapterctl.quantization.codecs.gguf import SAME
from adapterctl.quantization.views import Flipped
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.storage.text import read_json_object
from adapterctl.surgery.merge.settings import MergeSettings, is_recomputable
from adapterctl.tensors import F8_E4M3, np, views
from adapterctl.text import counted, first_few, last_name

_MEASURED_WEIGHTS = 64
_IN_BLOCK = re.compile(r"(blocks|_block|layers|refiner)\.")
_TOWER = re.compile(r"(^|\.)(visual|(embed_)?(vision|audio)\w*|\w*projector|connector|mlp1)\.")
_FUSED_BY_VLLM = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("wk", "weights_proj"),
)


def restore_as_trained(base: Part, adapters: Sequence[Adapter], settings: MergeSettings) -> Part:
    """Give `base` the weights that QLoRA training saw, if `--as-quantized` asks for that."""
    formats = ", ".join(list_formats(base))
    for adapter in adapters:
        if (formats or settings.as_quantized) and is_recomputable(adapter) and not settings.residual_base:
            raise UnsupportedError(
                f"{adapter.label} was initialised with {adapter.initialisation}, whose initial values cannot "
                "be computed again from quantized weights",
                code=Code.RESIDUAL_BASE,
                hint="Merge onto the residual base that training ran on, with --residual-base.",
            )
        if not (formats or settings.as_quantized) and IN_MODEL_NAME.search(adapter.base_model or ""):
            note(
                Code.BASE_DIFFERS,
                f"{adapter.label} names a quantized base, {adapter.base_model}; --as-quantized merges onto "
                "the weights that its training saw",
            )
        if formats == "awq" and _names_other_base(adapter, base):
            doubt(
                Code.BASE_DIFFERS,
                f"{adapter.label} was trained on {adapter.base_model}, and AWQ has rescaled the channels of "
                f"{base.label}",
                "Merge onto the model that training ran on.",
            )
    if not settings.as_quantized:
        return base
    if formats:
        raise UsageError(
            f"{base.label} is quantized already ({formats})",
            hint="Leave out --as-quantized, or pass the floating-point model with --base.",
        )
    encoder = list_encoders()[settings.as_quantized]
    restored = {
        name: quantize_and_restore(base.tensors[name], encoder, base.is_conv1d(_module(name)))
        for name in _list_quantized_in_training(base, adapters)
    }
    return replace(base, tensors=base.tensors | restored)


def _names_other_base(adapter: Adapter, base: Part) -> bool:
    """Whether an adapter's config names a model that is not this AWQ model, nor a copy of it."""
    if (own := find_own_base(adapter.checkpoint)) and own.has(MODEL_CONFIG):
        stated = read_json_object(own.file(MODEL_CONFIG)).get("quantization_config")
        return stated != (base.checkpoint.read_side_json(MODEL_CONFIG) or {}).get("quantization_config")
    name = last_name(adapter.base_model)
    return bool(name) and name != last_name(base.label) and "awq" not in name


def _list_quantized_in_training(base: Part, adapters: Sequence[Adapter]) -> list[str]:
    layers = sort_layers(base, {n: t.shape for n, t in base.tensors.items() if t.dtype.is_float and t.numel})
    names = list(layers.linear.values())
    if base.model_type == "falcon":  # Its layers are of a subclass of Linear, which transformers 4 quantized.
        names += layers.unconverted.values()
    # An adapter on single experts was trained where they were linear layers, and so were quantized.
    if any(re.search(r"\bexperts\.\d", module) for adapter in adapters for module in adapter.updates):
        names += [n for group in layers.experts.values() for n in group if len(base.tensors[n].shape) == 2]
    elif layers.experts:
        note(
            Code.KEPT_AS_IS, "experts and routers stay as they are, as transformers 5 does not quantize them"
        )
    if not names:
        raise _explain_no_layer(base.label, "--as-quantized")
    return names


def _explain_no_layer(label: str, flag: str) -> UnsupportedError:
    hint = f"Leave out {flag}, or try another format."
    return UnsupportedError(f"{label} has no linear layer that its loader takes in this format", hint=hint)


def measure_base_error(model: MergedPart, jobs: int | None) -> float | None:
    """Measure a quantized base's own error, as a share of the update's size, on a sample of its weights."""
    weights = [one for one in model.base.tensors.values() if isinstance(one, QuantizedWeight)]
    errors = {one.computed: one.error for one in weights if one.error and len(one.shape) == 2}
    merges = [step.merge for step in model.steps if step.merge and step.merge.placements]
    pairs = [(merge, errors[merge.source]) for merge in merges if merge.source in errors]
    # Multiples of the golden ratio do not fall into step with the kinds of layer, as an even stride would.
    places = sorted(range(len(pairs)), key=lambda place: place * 0.6180339887 % 1)[:_MEASURED_WEIGHTS]
    overall = total(parallel_map(lambda place: measure_error_beside_update(*pairs[place]), places, jobs))
    return overall.relative_error if overall.update else None


def quantize_model(model: MergedPart, settings: MergeSettings) -> list[Step]:
    """Plan the linear layers as quantized ones, if `--quantize` names a format, and say so in the config."""
    base, format = model.base, settings.quantize
    if format is None or format == SAME:
        return model.steps
    if format == "fp8" and (denoiser := _find_lone_denoiser(base)):
        return _quantize_file(model.steps, denoiser, settings)
    if settings.destination.is_file or not base.model_type or base.folder:
        raise UsageError(
            "--quantize writes a transformers model, with the format in its config.json, "
            "or a single-file diffusion model in fp8",
            hint="Name a folder with -o, and a base whose config.json has a model_type.",
        )
    encoder, steps = list_encoders()[format], model.steps
    layers = sort_layers(base, {step.name: step.slots[0].shape for step in filter(_has_floats, steps)})
    if not encoder.takes_experts:
        steps = _take_experts_apart(steps, layers, base)
    merges = {s.name: merge for s in filter(_has_floats, steps) if (merge := _as_linear(s, base, encoder))}
    chosen, encoder, skipped, left = _choose_weights(layers, merges, base, encoder)
    if not chosen:
        raise _explain_no_layer(base.label, "--quantize")
    dtype = next(step.slots[0].dtype for step in steps if step.name == chosen[0])
    model.config["quantization_config"] = encoder.make_config_entry(dtype, skipped)
    note(Code.QUANTIZED, f"{counted(len(chosen), 'weight')} quantized to {format}")
    if left:
        names = ", ".join(first_few(left, 3))
        note(
            Code.QUANTIZED,
            f"left in floating point, as transformers or vLLM would not load them as {format}: {names}",
        )
    quantized = {name: quantize_step(name, merges[name], encoder) for name in chosen}
    return [_protect_scale(quantized.get(step.name, step), base, encoder) for step in steps]


def _has_floats(step: Step) -> bool:
    return step.slots[0].dtype.is_float and step.slots[0].nbytes > 0


class _Choice(NamedTuple):
    weights: list[str]
    encoder: Encoder
    skipped: list[str]
    """The modules that transformers must not convert, by their names in the files and in memory."""
    left: list[str]
    """Those of them that a user would expect to be quantized."""


def _choose_weights(layers: Layers, merges: dict[str, Merge], base: Part, encoder: Encoder) -> _Choice:
    # Each group is quantized whole or not at all.
    groups = {module: [name] for module, name in layers.linear.items()}
    if encoder.takes_experts:
        groups |= layers.experts | {module: [name] for module, name in layers.grouped.items()}
    served = groups.keys() - _list_unserved(list(groups), [])  # What stays in floats must not pick the form.
    encoder = encoder.adapt_to([merges[n].source.shape for one in served for n in groups[one] if n in merges])
    if not encoder.takes_experts:
        groups = {module: [name] for module, name in layers.linear.items()}

    def is_possible(name: str) -> bool:
        if name not in merges or not encoder.fits(merges[name].source.shape):
            return False
        if "weight." in name:  # The loader takes the first `weight` in a key for the tensor's own name.
            return False
        # The scales are lost on loading unless they are renamed along with their weight.
        slots = quantize_step(name, merges[name], encoder).slots if base.architecture.has_own_rules else ()
        old, new = _module(name), _module(base.architecture.rename(name))
        return all(base.architecture.rename(slot.name) == slot.name.replace(old, new, 1) for slot in slots)

    left = [module for module, names in groups.items() if not all(map(is_possible, names))]
    if encoder.is_for_servers:
        left += _list_unserved(list(groups), left)
    left += [module for module in layers.experts if module not in groups]
    left += [*layers.converted, *(find_expert_lists(layers) if encoder.takes_experts else ())]
    skipped = _list_skipped(layers, left, base)
    # transformers also skips what lies inside a skipped module, and what merely ends as its name does.
    endings = tuple(skipped)
    weights = [
        name
        for module, names in groups.items()
        if not module.endswith(endings) and skipped.isdisjoint(parents(module))
        for name in names
    ]
    return _Choice(weights, encoder, sorted(skipped), left)


def _list_unserved(modules: list[str], left: list[str]) -> list[str]:
    """List the towers, which vLLM often builds without scales, and what it fuses with a `left` layer."""
    towers = set(filter(_TOWER.search, modules))
    unserved = towers if len(towers) < len(modules) else set()
    for parent, _, leaf in (module.rpartition(".") for module in left):
        unserved.update(f"{parent}.{one}" for group in _FUSED_BY_VLLM if leaf in group for one in group)
    unserved.difference_update(left)
    return [module for module in modules if module in unserved]


def _protect_scale(step: Step, base: Part, encoder: Encoder) -> Step:
    """Give a tensor its name in memory, if the loader would otherwise take it for a weight's scale."""
    if not step.name.endswith(encoder.claimed_endings):
        return step
    name = base.architecture.add_prefix(base.architecture.memory_name(step.name))
    return replace(step, slots=(step.slots[0]._replace(name=name),))


def _take_experts_apart(whole: list[Step], layers: Layers, base: Part) -> list[Step]:
    """Split Llama 4's experts, [experts, in, out], into the linear layers that bitsandbytes loads."""
    steps = []
    for step in whole:
        if step.name not in layers.taken_apart:
            steps.append(step)
            continue
        if step.merge and step.merge.placements:
            raise UnsupportedError(
                f"{step.name} cannot be updated and taken apart for bitsandbytes in one step",
                hint="Merge in floating point, and let transformers quantize the result as it loads it.",
            )
        source, (owner, _, parameter) = step.source, step.name.rpartition(".")
        module = base.architecture.add_prefix(base.architecture.memory_name(step.name)).rpartition(".")[0]
        layers.experts.pop(module, None)
        for index in range(source.rows):
            expert = views.transpose(views.window(source, index * source.columns, source.shape[1:]))
            height = expert.rows // len(FUSED[parameter])
            for position, role in enumerate(FUSED[parameter]):
                name = layers.linear[f"{module}.{index}.{role}_proj"] = f"{owner}.{index}.{role}_proj.weight"
                rows = views.take_rows(expert, position * height, (position + 1) * height)
                steps.append(copy_step(name, rows, step.slots[0].dtype))
    return steps


def _as_linear(step: Step, base: Part, encoder: Encoder) -> Merge | None:
    """The step's work on the weight as [out, in], which is how quantized layers hold it."""
    merge = step.merge or Merge(step.source, (), step.source.dtype)
    if len(merge.source.shape) != 2 or not step.name.endswith(".weight"):
        return None
    if not base.is_conv1d(_module(step.name)):
        return merge
    return _flip_merge(merge) if encoder.takes_conv1d else None


def _flip_merge(merge: Merge) -> Merge | None:
    """The same work on the transposed weight, if its updates allow that."""
    if any(p.update.transposed is not None or p.part[1] > 1 for p in merge.placements):
        return None
    placements = tuple(replace(p, transposed=not p.transposed) for p in merge.placements)
    original = merge.original and Flipped(merge.original)
    return replace(merge, source=Flipped(merge.source), placements=placements, original=original)


def _module(name: str) -> str:
    return name.removesuffix(".weight")


def _list_skipped(layers: Layers, left: list[str], base: Part) -> set[str]:
    # Other loaders go by the names in the files.
    stored = {base.architecture.add_prefix(name): own for name, own in base.architecture.stored.items()}
    skipped = {*layers.others, *left}
    skipped |= {_module(stored[f"{module}.weight"]) for module in skipped if f"{module}.weight" in stored}
    experts = [layers.experts[module][0] for module in left if module in layers.experts]
    return skipped | {name.rpartition("experts.")[0] + "experts" for name in experts}


def _find_lone_denoiser(base: Part) -> Network | None:
    models = [] if base.config else find_networks(base, "")
    return next((model for model in models if model.is_denoiser and model.component), None)


def _quantize_file(steps: Sequence[Step], denoiser: Network, settings: MergeSettings) -> list[Step]:
    """Plan a denoiser's linear layers in FP8. A file that has no scales gets none, if its values fit."""
    chosen, were_fp8 = _choose_steps(steps, denoiser)
    merges = [step.merge or Merge(as_computed(step.source), (), step.source.dtype) for step in chosen]
    is_plain = were_fp8 and not any(name.endswith(WEIGHT_SCALES) for name in denoiser.checkpoint.tensors)
    largest = [0.0] * len(merges)
    if settings.is_replay or not settings.destination.dry_run:
        sizes = [merge.source.nbytes for merge in merges]
        largest = map_with_progress("measuring", _find_largest, merges, sizes, settings.destination.jobs)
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
    stored, linear = denoiser.checkpoint.tensors, [step for step in steps if _is_linear(step, denoiser)]
    were_fp8 = [step for step in linear if step.name in stored and stored[step.name].dtype in FP8]
    chosen = were_fp8 or [step for step in linear if _IN_BLOCK.search(step.name.removeprefix(denoiser.root))]
    if not chosen:
        raise _explain_no_layer(denoiser.checkpoint.label, "--quantize")
    return chosen, bool(were_fp8)


def _is_linear(step: Step, denoiser: Network) -> bool:
    slot = step.slots[0]
    is_matrix = slot.dtype.is_float and len(slot.shape) == 2 and slot.name.endswith(".weight")
    module = find_owner(slot.name).removeprefix(denoiser.root)
    is_table = any(family.lacks_layer_for(module) for family in denoiser.families)
    return is_matrix and slot.name.startswith(denoiser.root) and module in denoiser.modules and not is_table


def _find_largest(merge: Merge) -> float:
    with np.errstate(all="ignore"):
        return max(float(np.abs(tile.values).max()) for tile in Merger(merge).compute_tiles())


def find_training_format(adapter: Adapter) -> str | None:
    """Find the bitsandbytes format that a run's config or arguments state for its base."""
    folder = adapter.checkpoint.folder if adapter.checkpoint.owns_folder else None
    for place in filter(None, [folder, folder and STEP_NAME.fullmatch(folder.name) and folder.parent]):
        for name in filter(place.has, (MODEL_CONFIG, "args.json")):
            with contextlib.suppress(InputError):  # No loader of the adapter reads these files.
                values = read_json_object(place.file(name))
                stated = values.get("quantization_config", values)
                if isinstance(stated, dict) and stated.get("quant_method", "bnb") in ("bitsandbytes", "bnb"):
                    if stated.get("load_in_8bit") or stated.get("quant_bits") == 8:
                        return "int8"
                    if stated.get("load_in_4bit") or stated.get("quant_bits") == 4:
                        return str(stated.get("bnb_4bit_quant_type") or "fp4")
    return None


def keep_packed(model: MergedPart, stored: Part, settings: MergeSettings) -> list[Step] | None:
    """Plan the merge in the format of `stored`, if that is asked for or no quantized weight changes."""
    base, steps = model.base, {step.name: step for step in model.steps}
    if not (weights := _find_packed_weights(base, settings)):
        return None
    changed = [name for name in weights if name in steps and steps[name].merge]
    added = [n.rpartition(".")[0] for n, s in steps.items() if n in model.added and len(s.source.shape) == 2]
    obstacle = _find_obstacle(model, added, settings)
    if not settings.quantize and (obstacle or changed):
        return None
    if obstacle:
        raise _refuse(obstacle)
    planned = {name: copy_step(name, tensor) for name, tensor in stored.tensors.items()}
    planned |= {name: step for name, step in steps.items() if name not in weights}
    _replace_weights(planned, [(steps[name], weights[name]) for name in changed], stored, settings)
    restore_settings(model.config, stored)
    keep_floats(model.config, added)
    note(
        Code.QUANTIZED,
        f"the update goes onto the base's own levels in {counted(len(changed), 'weight')}; merging into the "
        "floating-point model and quantizing that adds less noise"
        if changed
        else "no quantized weight changes, so all stay as they are; --dtype gives a floating-point model",
    )
    return list(planned.values())


def _find_packed_weights(base: Part, settings: MergeSettings) -> dict[str, QuantizedWeight]:
    """The weights that could stay as they are stored. A GGUF file has its own writer."""
    if settings.as_quantized or base.checkpoint.header or settings.quantize not in (None, SAME):
        return {}
    return {name: one for name, one in base.tensors.items() if isinstance(one, QuantizedWeight)}


def require_packed(parts: list[MergedPart], settings: MergeSettings) -> None:
    base = parts[0].base
    if settings.quantize == SAME and not (base.checkpoint.header or any(part.packed for part in parts)):
        raise UsageError(
            f"--quantize {SAME} keeps the format of a quantized base, and {base.label} is not one",
            hint="Leave out --quantize, or name a format.",
        )


def _find_obstacle(model: MergedPart, added: list[str], settings: MergeSettings) -> str | None:
    base = model.base
    if settings.destination.dtype or settings.needs_floats:
        return "--dtype asks for a floating-point model"
    if settings.destination.is_file and base.config:
        return "a lone file has no config.json to state it"
    if not base.tensors.keys() <= {step.name for step in model.steps}:
        return "the added head needs other names for the base's tensors"
    layers = [one for one in added if one != base.architecture.head and one.partition(".")[0] not in HEADS]
    return f"a loader would take the added {layers[0]} for a quantized layer" if layers else None


def _replace_weights(
    planned: dict[str, Step], pairs: list[tuple[Step, QuantizedWeight]], stored: Part, settings: MergeSettings
) -> None:
    """Put a step that stores each updated weight in the place of the copies of its codes and scales."""
    names = {tensor: name for name, tensor in stored.tensors.items()}
    for step, weight in pairs:
        assert step.merge is not None
        if step.source.shape != weight.shape:
            raise _refuse(f"{step.name} changes its shape")
        packing, original = weight.find_packing(names), step.merge.original and weight.computed
        merge = replace(step.merge, original=original, rounding=settings.rounding)
        turned = _flip_merge(merge) if packing and packing.is_flipped else merge
        if packing is None or turned is None:
            raise _refuse(f"adapterctl cannot store this update in the blocks of {step.name}")
        slots = tuple(Slot(name, tensor.dtype, tensor.shape) for name, tensor in packing.tensors.items())
        planned[slots[0].name] = Step(slots, turned.source, turned, packing=packing)
        for slot in slots[1:]:
            del planned[slot.name]


def _refuse(cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"--quantize {SAME} cannot keep the base's format, because {cause}",
        code=Code.QUANTIZED_BASE,
        hint="Leave out --quantize.",
    )
