"""Findings about what an adapter holds: broken or idle values, and weights that it lacks or overwrites."""

from __future__ import annotations

import contextlib
import glob
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter, Fault
from adapterctl.adapters.update import Update
from adapterctl.architectures.part import Part
from adapterctl.binding.bind import Binding
from adapterctl.checks.faults import explain
from adapterctl.compute.audit import is_rounding_of
from adapterctl.compute.measure import total
from adapterctl.compute.rounding import sample_rounding
from adapterctl.compute.statistics import is_filled_with, is_finite, measure_tensor_distance
from adapterctl.containers.shards import find_shards, open_shards
from adapterctl.containers.sources import has_weights, list_homes, open_in
from adapterctl.dialects.peft.companions import COMPANIONS, find_unread_weights, open_companions
from adapterctl.errors import AdapterctlError, Code
from adapterctl.errors.findings import Finding
from adapterctl.plan.plan import Step
from adapterctl.storage.files import Folder
from adapterctl.storage.names import ADAPTER_CONFIG
from adapterctl.tensors import views
from adapterctl.tensors.dtypes import F32, F64, DType
from adapterctl.tensors.ref import Shape, TensorRef, split_rows
from adapterctl.text import counted, first_few

_SAMPLED_WEIGHTS = 48
_OPTIMIZER_NAME = "optimizer.pt"
_FIRST_MOMENTS = (".exp_avg", ".state1", ".momentum_buffer")
_UNDER_LAYER = ".base_layer.weight"
# Below this, a top byte less its sign is that of a finite value in every floating-point type.
_LARGE = 0x7C
_ORDINARY = bytes(byte for byte in range(256) if byte & 0x7F < _LARGE)
_ZERO = b"\x00\x80"


def judge_alone(adapter: Adapter, reads_values: bool) -> Iterator[Finding]:
    """Find what the adapter's folder and its values show."""
    yield from _check_unread_weights(adapter)
    if reads_values and not _looks_trained(adapter):
        yield from explain(adapter, find_value_faults(adapter))


def find_value_faults(adapter: Adapter) -> list[Fault]:
    tensors = {} if adapter.holds_base else {saved.source: saved.tensor for saved in adapter.saved.values()}
    for module, update in adapter.updates.items():
        tensors |= {f"{module}.{role}": tensor for role, tensor in update.tensors().items()}
    broken = (name for name, tensor in tensors.items() if tensor.dtype.is_float and not is_finite(tensor))
    return [Fault(Code.NOT_FINITE, name) for name in broken] + find_idle_modules(adapter)


def find_idle_modules(adapter: Adapter) -> list[Fault]:
    if any(fault.code == Code.ZERO_ALPHA for fault in adapter.faults):
        return []
    idle = {module: update for module, update in adapter.updates.items() if does_nothing(update)}
    # A trained head or tower beside an untrained LoRA still changes the outputs.
    has_copies = any(saved.role == "module" for saved in adapter.saved.values())
    code = Code.ZERO_MODULES if has_copies or len(idle) < len(adapter.updates) else Code.ZERO_UPDATE
    return [Fault(code, module, "has alpha 0" if one.scale == 0 else "") for module, one in idle.items()]


def does_nothing(update: Update) -> bool:
    return update.scale == 0 or any(is_filled_with(*idle) for idle in update.idle_values())


def check_rounding(label: str, steps: Sequence[Step]) -> Iterator[Finding]:
    merges = [step.merge for step in steps if step.merge and step.merge.placements]
    count = min(len(merges), _SAMPLED_WEIGHTS)
    overall = total(sample_rounding(merges[index * len(merges) // count]) for index in range(count))
    if overall.is_lost:
        merge = f"a merge that rounds to the nearest {merges[0].dtype.name}, as peft's does,"
        message = f"{merge} {describe_loss(overall.survived)} the update"
        hint = "Merge with `adapterctl merge`, which keeps it, or serve it as an adapter."
        yield Finding(Code.UPDATE_LOST, label, message, hint=hint).with_severity("note")


def find_working_dtype(base: Part) -> DType | None:
    """The `--dtype` with which a merge is judged. Only a float64 base needs one."""
    return F32 if any(tensor.dtype == F64 for tensor in base.tensors.values()) else None


def describe_loss(survived: float) -> str:
    """What a coarse rounding does, as the words before "the update"."""
    return "loses most of" if survived < 0.5 else f"loses {1 - survived:.0%} of"


def _looks_trained(adapter: Adapter) -> bool:
    """Whether `find_value_faults` is sure to find nothing."""
    updates = adapter.updates.values()
    tensors = [tensor for update in updates for tensor in update.tensors().values()]
    tensors += [saved.tensor for saved in adapter.saved.values()]
    plain = all(update.as_lora() and update.scale for update in updates)
    return plain and all(map(_is_finite_and_not_zero, tensors))


def _is_finite_and_not_zero(tensor: TensorRef) -> bool:
    if not tensor.dtype.is_float:
        return False
    size, has_values = tensor.dtype.size, False
    for start, stop in split_rows(tensor.numel, 1):
        tops = tensor.read(start * size, (stop - start) * size)[size - 1 :: size]
        if tops.translate(None, _ORDINARY):
            return False
        has_values = has_values or bool(tops.strip(_ZERO))
    return has_values


def _check_unread_weights(adapter: Adapter) -> Iterator[Finding]:
    """Find weights that were trained with the adapter, and that loading it would not bring back."""
    if names := list(find_unread_weights(adapter)):
        message = f"tensors beside it are not part of the adapter: {', '.join(first_few(names))}"
        hint = (
            "A file is applied if all its names and shapes are those of --base. If these were not trained "
            "with the adapter, move them away."
        )
        yield Finding(Code.UNREAD_WEIGHTS, adapter.label, message, hint=hint)
    elif files := ", ".join(_find_last_weights(adapter)):
        message = f"its run saved {files} only at the end, so this step lacks what was trained there"
        hint = (
            "Name the run's own folder, without --checkpoint. For this step, `adapterctl extract` "
            "recovers the tensors from its ZeRO shards."
        )
        yield Finding(Code.TRAINED_TENSORS_LOST, adapter.label, message, hint=hint)
    elif lost := _find_unsaved_shapes(adapter):
        yield Finding(
            Code.TRAINED_TENSORS_LOST,
            adapter.label,
            f"its optimizer state shows that the run trained {counted(lost.total(), 'tensor')} that it lacks",
            [f"{count} of shape {list(shape)}" for shape, count in lost.items()],
            "peft saves only the adapter, and no tower or layer that was unfrozen beside it. `adapterctl "
            "extract` recovers them from DeepSpeed's shards. Without those, train again with "
            "live.prepare_lora_llm, or with the layers in modules_to_save.",
        )


def _find_last_weights(adapter: Adapter) -> list[str]:
    """The files of tensors that lie with a run's final adapter, and not with this step, as LLaVA's do."""
    homes = list_homes(adapter.checkpoint)
    if len(homes) < 2 or adapter.checkpoint.is_sharded or any("mm_projector" in n for n in adapter.saved):
        return []
    names = list(filter(homes[-1].has, COMPANIONS))
    if homes[-1].has(ADAPTER_CONFIG) or adapter.checkpoint.chosen_as:
        final = replace(adapter, checkpoint=replace(adapter.checkpoint, folder=homes[-1]))
        names += [name for name in find_unread_weights(final) if "/" not in name]
    return [name for name in names if not homes[0].has(name)]


def _find_unsaved_shapes(adapter: Adapter) -> Counter[Shape]:
    """Count the shapes that only the optimizer has, whose file has no names. Empty if that cannot tell."""
    checkpoint, trained = adapter.checkpoint, Counter[Shape]()
    is_peft_lora = adapter.method == "LORA" and any(n.startswith("adapter_model.") for n in checkpoint.shards)
    if is_peft_lora and not adapter.faults and checkpoint.folder and checkpoint.owns_folder:
        with contextlib.suppress(AdapterctlError):  # The adapter does not depend on these files.
            trained.update(_read_trained_shapes(checkpoint.folder))
    if not trained:
        return trained
    files = (checkpoint, *open_companions(checkpoint).values())
    saved = Counter(tensor.shape for file in files for tensor in file.tensors.values())
    # No shape is shared if the optimizer flattens or projects its state.
    return trained - saved if trained & saved else Counter()


def _read_trained_shapes(folder: Folder) -> list[Shape]:
    step = find_shards(folder)
    others = [name for name in folder.folders() if name != step and has_weights(folder.sub(name))]
    if others or any(map(folder.has, ("model.safetensors", "pytorch_model.bin"))):
        return []  # Further adapters or layers, which may hold the rest.
    if step is not None:
        shards = open_shards(folder, step, folder.label)
        return [shards.tensors[name].shape for name in shards.trainable or () if name in shards.tensors]
    moments = open_in(folder, _OPTIMIZER_NAME).tensors if folder.has(_OPTIMIZER_NAME) else {}
    return [tensor.shape for name, tensor in moments.items() if name.endswith(_FIRST_MOMENTS)]


def check_overwritten_tables(binding: Binding) -> Iterator[Finding]:
    """Find a frozen embedding or head that peft saved along, and that would undo a later change to it."""
    base, tables = binding.base, set(binding.base.architecture.embeddings)
    frozen = {
        saved.source: (saved.tensor, own, max(map(base.estimate_block_noise, base.list_tied(name))))
        for name, saved in binding.saved.items()
        if saved.role == "base" and not saved.companion and (own := base.all_tensors.get(name)) is not None
        if name in tables or base.architecture.is_token_head(name) or saved.source.endswith(_UNDER_LAYER)
        if len(own.shape) > 1 and own.shape[1:] == saved.tensor.shape[1:]
    }
    if not frozen or binding.adapter.holds_base:
        return
    distances = {key: far for key, tables in sorted(frozen.items()) if (far := _compare_old_rows(*tables))}
    if not distances:
        return
    if all(frozen[key][0].shape == frozen[key][1].shape for key in distances):
        flags = " ".join(f"--exclude {shlex.quote(glob.escape(key))}" for key in distances)
        hint = f"If the base was changed after training, as by another merge, keep its own with {flags}"
    else:
        hint = "Unless training changed it, this is not the base that the adapter was trained on."
    share = f"{100 * max(distances.values()):.3g}%"
    message = f"it saves an embedding that differs from the base's by {share}, and takes its place"
    finding = Finding(Code.EMBEDDING_REPLACED, binding.adapter.label, message, hint=hint)
    # A table outside peft's layers may have been unfrozen and trained.
    yield finding if any(key.endswith(_UNDER_LAYER) for key in frozen) else finding.with_severity("note")


def _compare_old_rows(saved: TensorRef, own: TensorRef, noise: float) -> float:
    """Measure the distance over the rows that both tables have. Rounding does not count."""
    shape = (min(saved.rows, own.rows), *own.shape[1:])
    saved, own = views.window(saved, 0, shape), views.window(own, 0, shape)
    if is_rounding_of(saved, own) or is_rounding_of(own, saved):
        return 0.0
    distance = measure_tensor_distance(saved, own, 0, 0).relative
    return 0.0 if distance <= noise else distance
