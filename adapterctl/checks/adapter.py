"""Findings about an adapter: what it holds or lacks, and whether a loader would apply it to its base."""

import contextlib
import glob
import json
import math
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from adapterctl.adapters.adapter import HEAD_TASKS, Adapter, Fault
from adapterctl.adapters.names import layer_of, parents, pattern_of
from adapterctl.adapters.update import CURRENT_ORIENTATION, Update
from adapterctl.architectures.configs import nested_configs, text_configs
from adapterctl.architectures.language.experts import expert_module
from adapterctl.architectures.language.moves import side_of
from adapterctl.architectures.part import Part
from adapterctl.binding.bind import Binding, written_transposed
from adapterctl.binding.loaded_names import LoadedNames, find_loaded_names
from adapterctl.checks.faults import explain, offer
from adapterctl.compute.audit import audit, is_rounding_of
from adapterctl.compute.measure import total
from adapterctl.compute.merging import estimate_size, measure_against_weight
from adapterctl.compute.rounding import sample_rounding
from adapterctl.compute.statistics import is_filled_with, is_finite, measure_tensor_distance
from adapterctl.containers.shards import find_shards, open_shards
from adapterctl.containers.sources import has_weights, list_homes, open_in
from adapterctl.dialects.peft.companions import COMPANIONS, find_unread_weights, open_companions
from adapterctl.dialects.peft.config import PeftConfig
from adapterctl.dialects.peft.keys import has_role, parse_key
from adapterctl.errors import AdapterctlError, Code
from adapterctl.errors.findings import Finding
from adapterctl.plan.merged_model import Effects
from adapterctl.plan.plan import Merge, Step
from adapterctl.plan.tokenizer import END_ID, Tokenizer
from adapterctl.storage.files import Folder
from adapterctl.storage.names import ADAPTER_CONFIG
from adapterctl.storage.text import as_flag, as_number
from adapterctl.tensors import F32, F64, DType, Shape, TensorRef, floats, np, split_rows, views
from adapterctl.text import as_argument, counted, first_few

_SAMPLED_WEIGHTS = 48
_OPTIMIZER_NAME = "optimizer.pt"
_FIRST_MOMENTS = (".exp_avg", ".state1", ".momentum_buffer")
_UNDER_LAYER = ".base_layer.weight"
# Below this, a top byte less its sign is that of a finite value in every floating-point type.
_LARGE = 0x7C
_ORDINARY = bytes(byte for byte in range(256) if byte & 0x7F < _LARGE)
_ZERO = b"\x00\x80"
_END = re.compile(r"end|eot|eos|/s", re.IGNORECASE)
_SERVERS = ("vllm", "sglang", "llama.cpp")
# These stop a merge, not a loader.
_ONLY_FOR_MERGES = (Code.MISSING_BIAS, Code.AMBIGUOUS_ORIENTATION, Code.MIXED_LAYERS)
# Training seldom moves a weight by its own size. The margin is for layers that start near zero.
_DWARFING = 50.0
_SUSPECTS = 8
# Their embedding layer scaled its own output when peft did not yet know. The second group does so on request.
_SCALED = {"gemma3_text", "gemma3n_text"}
_MAY_BE_SCALED = (
    *("bart", "bigbird_pegasus", "biogpt", "blenderbot", "m2m_100", "mbart", "nllb-moe", "pegasus_x"),
    *("plbart", "seamless_m4t", "seamless_m4t_v2", "trocr", "xglm"),
)
_FOLLOWS_SCALE = (0, 18, 0)


def judge_alone(adapter: Adapter, reads_values: bool) -> Iterator[Finding]:
    """Find what the adapter's folder and its values show."""
    yield from _check_unread_weights(adapter)
    if reads_values and not _looks_trained(adapter):
        yield from explain(adapter, find_value_faults(adapter))


def judge_bound(binding: Binding, reads_values: bool, runtime: str | None = None) -> Iterator[Finding]:
    """Find what only the base shows."""
    for finding in explain(binding.adapter, binding.faults, binding.base.label):
        yield finding.with_severity("note") if finding.code in _ONLY_FOR_MERGES else finding
    if binding.faults:
        return
    yield from _check_names(binding, runtime)
    reads_values = reads_values and binding.base.has_values
    for check in (_check_orientation, _check_head, _check_embedding_scale):
        yield from check(binding)
    yield from (*_check_bypassed_modules(binding), *_check_update_size(binding)) if reads_values else ()
    yield from _check_vocabulary(binding)
    yield from (*_check_already_merged(binding), *_check_end_token(binding)) if reads_values else ()


def find_value_faults(adapter: Adapter) -> list[Fault]:
    tensors = {} if adapter.holds_base else {saved.source: saved.tensor for saved in adapter.saved.values()}
    for module, update in adapter.updates.items():
        tensors |= {f"{module}.{role}": tensor for role, tensor in update.tensors().items()}
    broken = (name for name, tensor in tensors.items() if tensor.dtype.is_float and not is_finite(tensor))
    return [Fault(Code.NOT_FINITE, name) for name in broken] + find_idle_modules(adapter)


def find_idle_modules(adapter: Adapter) -> list[Fault]:
    if any(fault.code == Code.ZERO_ALPHA for fault in adapter.faults):
        return []
    idle = {module: update for module, update in adapter.updates.items() if _is_idle(update)}
    # A trained head or tower beside an untrained LoRA still changes the outputs.
    has_copies = any(saved.role == "module" for saved in adapter.saved.values())
    code = Code.ZERO_MODULES if has_copies or len(idle) < len(adapter.updates) else Code.ZERO_UPDATE
    return [Fault(code, module, "has alpha 0" if one.scale == 0 else "") for module, one in idle.items()]


def _is_idle(update: Update) -> bool:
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


def find_misplaced(binding: Binding, runtime: str | None) -> dict[str, str]:
    """Find the names that the loader would skip, each with the one that it would look for."""
    adapter, base, wrong = binding.adapter, binding.base, {}
    if not adapter.dialect.loaded_by_peft or not base.model_type:
        return {}
    loaded = find_loaded_names(base, adapter, binding.names, whole=runtime == "peft")
    config = PeftConfig(adapter.config, adapter.label)
    for name, target in binding.names.items():
        right = loaded.module(target) if name in adapter.updates else loaded.tensor(target)
        peft_renames = name in adapter.updates and base.outline and base.outline.peft_renames
        # The servers read every generation of names.
        follows_renames = runtime in _SERVERS or (peft_renames and config.targets(right))
        renamed = base.memory_name(name) if follows_renames or expert_module(name) else name
        if right not in (name, renamed) and not _differ_by_backbone(renamed, right, adapter):
            wrong[name] = right
    return wrong


def _differ_by_backbone(name: str, right: str, adapter: Adapter) -> bool:
    """With no task, the class may be the bare backbone or have a head, whatever the base's config names."""
    task, trained_as = adapter.config.get("task_type"), adapter.base_class
    if task or (trained_as.endswith("Model") and "Head" not in trained_as):
        return task in (None, "FEATURE_EXTRACTION") and name == right.partition(".")[2]
    return task is None and bool(trained_as) and right == name.partition(".")[2]


def _check_names(binding: Binding, runtime: str | None) -> Iterator[Finding]:
    adapter, base = binding.adapter, binding.base
    if wrong := [f"{name} should be {right}" for name, right in find_misplaced(binding, runtime).items()]:
        share = f"{len(wrong):,} of its {counted(len(binding.names), 'name')}"
        message = f"{share} are not those of {base.label} in memory, so the loader would skip them"
        hint = "Write a copy under the base's names:"
        finding = Finding(Code.WRONG_NAMES, adapter.label, message, wrong, hint)
        yield offer(finding, adapter, "remap-keys", "--base", as_argument(base.label))
    elif adapter.configured_modules and not adapter.faults:
        yield from _check_missing_modules(binding)


def _check_orientation(binding: Binding) -> Iterator[Finding]:
    adapter, base = binding.adapter, binding.base
    stacks = [binding.names[name] for name, update in adapter.parameters().items() if update.experts > 1]
    old = [name for name in stacks if binding.turned[name] != written_transposed(CURRENT_ORIENTATION, base)]
    if old and base.architecture.keeps_orientation:
        message = "its expert factors have an older peft's orientation, which peft 0.19.1 and later misread"
        finding = Finding(Code.OLD_ORIENTATION, adapter.label, message, old, "Turn them round:")
        yield offer(finding, adapter, "remap-keys", "--base", as_argument(base.label), "--experts", "fused")


def _check_vocabulary(binding: Binding) -> Iterator[Finding]:
    adapter, base, table = binding.adapter, binding.base, binding.base.embedding
    if not table or not (tokens := Tokenizer.of_adapter(adapter.checkpoint).size):
        return
    saved = (binding.saved[name].tensor for name in base.list_tied(table) if name in binding.saved)
    rows = next(saved, base.all_tensors[table]).rows
    # Some published tokenizers have more entries than their own model has rows.
    if tokens > rows and tokens > Tokenizer.of_adapter(base.checkpoint).size:
        message = (
            f"its tokenizer has {tokens:,} tokens, and the embedding it would run with has {rows:,} rows"
        )
        hint = (
            "The rows for the added tokens were not saved. Run `adapterctl extract` on a full checkpoint, "
            "or pass the resized base that training used."
        )
        yield Finding(Code.VOCABULARY_MISMATCH, adapter.label, message, hint=hint)


def _check_missing_modules(binding: Binding) -> Iterator[Finding]:
    """Find the modules that the config promises, the base has, and the file lacks."""
    adapter, base = binding.adapter, binding.base
    config = PeftConfig(adapter.config, adapter.label)
    loaded = find_loaded_names(base, adapter, binding.names)
    present = {loaded.module(binding.names[module]) for module in adapter.updates}
    patterns, saved = set(map(pattern_of, present)), config.names("modules_to_save")
    # Layers past the stated count, such as DeepSeek's for multi-token prediction, are not built.
    counts = [as_number(part.get("num_hidden_layers")) for part in text_configs(base.config)]
    depth = max(filter(None, counts), default=float("inf"))
    listed = loaded.list_modules(any("experts" in name for name in (*patterns, *saved)))
    modules = sorted(one for one in listed if side_of(one) == "tower" or (layer_of(one) or 0) < depth)
    if config.values.get("target_modules") not in (None, "all-linear") and adapter.method != "ADALORA":
        absent = [module for module in modules if module not in present and pattern_of(module) in patterns]
        yield from _check_targets(binding, config, absent)
    yield from _check_saved_modules(binding, saved, modules, loaded) if saved else ()


def _check_targets(binding: Binding, config: PeftConfig, absent: list[str]) -> Iterator[Finding]:
    base = binding.base
    lacking = [one for one in absent if config.targets(one) and not config.saved_module(f"{one}.weight")]
    # A file may keep weights that its class does not build, as for layers that share keys and values.
    if lacking and base.outline and (built := base.architecture.family.list_modules(base.outline.name)):
        lacking = [name for name in lacking if name in built or name.partition(".")[2] in built]
    if lacking:
        message = f"target_modules selects {counted(len(lacking), 'module')} of the base that the file lacks"
        hint = "The save may be incomplete, as when one stage of a pipeline wrote it. They stay untrained."
        yield Finding(Code.MISSING_MODULES, binding.adapter.label, message, lacking, hint)


def _check_saved_modules(
    binding: Binding, promised: Sequence[str], modules: list[str], loaded: LoadedNames
) -> Iterator[Finding]:
    adapter, base, endings = binding.adapter, binding.base, tuple(f".{name}" for name in promised)
    held = {module for name in adapter.saved for module in parents(loaded.tensor(binding.names[name]))}
    others = {loaded.tensor(base.memory_name(name)).rpartition(".")[0] for name in base.tensors} - held
    if absent := [m for m in modules if f".{m}".endswith(endings) and m in others and loaded.has_layer(m)]:
        message = f"modules_to_save promises {counted(len(absent), 'trained module')} that the file lacks"
        hint = "Run `adapterctl extract` on a full checkpoint of the run."
        yield Finding(Code.MISSING_HEAD, adapter.label, message, absent, hint)


def _check_already_merged(binding: Binding) -> Iterator[Finding]:
    """loralib adds the update to the weights in `eval()`, and keeps the factors beside them."""
    adapter, base = binding.adapter, binding.base
    if not adapter.dialect.may_be_merged:
        return
    if base.checkpoint.folder is adapter.checkpoint.folder:
        yield warn_maybe_merged(adapter.label)
    elif held := [
        name
        for name, placement in binding.placements
        if name in binding.saved and (own := base.all_tensors.get(name))
        if own.shape == (found := binding.saved[name].tensor).shape
        if audit(Merge(own, (placement,), F32), found).verdict not in ("absent", "undecided")
    ]:
        message = f"{counted(len(held), 'weight')} in it already hold the update, and would get it twice"
        hint = "`adapterctl extract` writes the factors alone, which then apply to the original base."
        yield Finding(Code.ALREADY_MERGED, adapter.label, message, held, hint)


def warn_maybe_merged(label: str) -> Finding:
    message = "loralib's weights already hold the update if the model was saved after eval()"
    return Finding(Code.MAYBE_MERGED, label, message, hint="Pass the original model with --base to find out.")


def _check_head(binding: Binding) -> Iterator[Finding]:
    """Find a classifier's head that neither the adapter nor the base holds."""
    adapter, base = binding.adapter, binding.base
    is_reported = any(fault.code == Code.MISSING_HEAD for fault in adapter.faults)
    if is_reported or adapter.config.get("task_type") not in HEAD_TASKS or not (own := binding.trained_class):
        return
    if own.labels and f"{own.labels}.weight" not in (*binding.saved, *base.stored):
        message = f"it was trained as a {own.name}, and neither it nor {base.label} holds {own.labels}"
        hint = "Without it the model predicts at random. Run `adapterctl extract` on a full checkpoint."
        yield Finding(Code.MISSING_HEAD, adapter.label, message, hint=hint)


def _check_end_token(binding: Binding) -> Iterator[Finding]:
    """Find an end token whose row of the head was never trained, so that the model cannot write it."""
    base = binding.base
    head = base.stored.get(f"{base.architecture.head}.weight")
    if not head or not (trained := Tokenizer.of_adapter(binding.adapter.checkpoint)).files:
        return
    own, weight = Tokenizer.of_model(base.checkpoint), base.all_tensors[head]
    for text in _list_end_tokens(trained):
        number = trained.ids.get(text)
        if number is None or _trains_row(binding, base.list_tied(head), number, weight):
            continue
        if (own.ids and own.ids.get(text) != number) or _is_blank_row(weight, number, own):
            message = (
                f"its chat template relies on {text}, whose row was never trained, so answers may not end"
            )
            hint = (
                f"Train with trainable_token_indices=[{number}] on the head too, or with the head in "
                "modules_to_save. `check --run` shows whether its answers end."
            )
            yield Finding(Code.UNTRAINED_END, binding.adapter.label, message, hint=hint)


def _list_end_tokens(tokenizer: Tokenizer) -> list[str]:
    """List the tokens that end a turn of its chat template."""
    template, end = tokenizer.template or "", tokenizer.special_tokens.get(END_ID)
    spelled = sorted(text for text in tokenizer.control_tokens if text in template and _END.search(text))
    return [end] if end and (end in template or "eos_token" in template) else spelled


def _trains_row(binding: Binding, names: list[str], number: int, own: TensorRef) -> bool:
    updates = [placement.update for name, placement in binding.placements if name in names]
    if any(not update.token_indices or number in update.token_indices for update in updates):
        return True
    # peft saves a resized table although it is frozen. Its old rows show whether it was.
    shape = (min(own.rows, 64), own.columns)
    return any(
        saved.role == "module"
        or not is_rounding_of(views.window(own, 0, shape), views.window(saved.tensor, 0, shape))
        for name, saved in binding.saved.items()
        if name in names
    )


def _is_blank_row(head: TensorRef, number: int, tokenizer: Tokenizer) -> bool:
    """Rows that pretraining never met are next to zero, or all but equal to each other."""
    others = [n for n in {*tokenizer.added_tokens.values(), *range(8)} - {number} if n < head.rows][:64]
    if number >= head.rows or not others:
        return False
    row, *rows = (floats.read_floats(head, n, n + 1).reshape(-1) for n in (number, *others))
    size, distances = np.linalg.norm(row), np.linalg.norm(np.stack(rows) - row, axis=1)
    return bool(distances.min() <= 0.03 * size or size <= 0.01 * distances.max())


def find_merge_obstacles(bindings: Sequence[Binding]) -> Iterator[Finding]:
    """Find what stops a merge and not a loader. These findings are notes."""
    label, base = bindings[0].adapter.label, bindings[0].base
    adapted = {key.name for key in map(parse_key, filter(has_role, base.tensors)) if key.part == "update"}
    updated = {parse_key(name).name.removesuffix(".weight") for one in bindings for name, _ in one.placements}
    if twice := sorted(adapted & updated):
        message = f"{base.label} holds adapters of its own on {counted(len(twice), 'module')} that it updates"
        hint = (
            "A merge would keep those, so an update that is among them would count twice. Merge onto the "
            "plain model, which `adapterctl extract BASE -o ADAPTERS --base-out PLAIN` writes."
        )
        yield Finding(Code.WRAPPED_BASE, label, message, twice, hint)
    if base.outline and base.model_type:
        return
    effects = Effects(bindings)
    if (added := list(filter(base.architecture.is_token_head, effects.list_added()))) or effects.untied:
        unknown = f"where a {base.model_type} model reads it"
        hint = "Serve it as an adapter, or leave out the embedding and the head with --exclude."
        if not base.model_type:
            unknown = "with no model_type, where it is read"
            hint = "Pass the model's folder, with its config.json, as --base."
        message = f"the merged model needs a head of its own, and {unknown} is not known"
        yield Finding(Code.UNKNOWN_FAMILY, label, message, added, hint)


def _check_embedding_scale(binding: Binding) -> Iterator[Finding]:
    adapter, base = binding.adapter, binding.base
    asking = (one for one in nested_configs(base.config) if as_flag(one.get("scale_embedding")))
    is_scaled = base.model_types & _SCALED or any(one.get("model_type") in _MAY_BE_SCALED for one in asking)
    if not is_scaled or not adapter.dialect.loaded_by_peft:
        return
    config = PeftConfig(adapter.config, adapter.label)
    tables = {m: u for m, u in adapter.updates.items() if re.search(r"embed_tokens(_per_layer)?$", m)}
    if not tables or (config.peft_version or ()) >= _FOLLOWS_SCALE:
        return
    repair = "no merge gives what training saw, so serve it with that peft"
    if all(update.is_additive and module.endswith("embed_tokens") for module, update in tables.items()):
        alphas = {module: config.alpha(module) / math.sqrt(u.shape[0]) for module, u in tables.items()}
        stated = alphas | (config.values.get("alpha_pattern") or {}) | alphas  # The first pattern wins.
        fields = {"alpha_pattern": stated, "peft_version": ".".join(map(str, _FOLLOWS_SCALE))}
        repair = f"set {json.dumps(fields)} in its {ADAPTER_CONFIG}"
    message = "this model scales its embedding, and peft 0.17 or older did not scale the embedding's update"
    hint = f"If such a peft trained it, {repair}. If a later one did, state only that peft_version."
    yield Finding(Code.EMBEDDING_SCALE, adapter.label, message, list(tables), hint)


def _check_bypassed_modules(binding: Binding) -> Iterator[Finding]:
    """Find layers whose parent reads their weight and never calls them, so that peft's update is idle."""
    adapter, base, bound = binding.adapter, binding.base, set(binding.names.values())

    def is_bypassed(module: str) -> bool:
        parent, _, last = module.rpartition(".")
        if last in ("dt_proj", "conv1d"):
            return f"{parent}.A_log" in base.stored
        return last == "out_proj" and base.is_torch_attention(parent) and parent not in bound

    modules = [m for m, u in adapter.updates.items() if is_bypassed(binding.names[m]) and not _is_idle(u)]
    if modules and adapter.dialect.loaded_by_peft:
        endings = sorted({".".join(module.split(".")[-2:]) for module in modules})
        flags = " ".join(f"--exclude {shlex.quote(f'*{glob.escape(ending)}.*')}" for ending in endings)
        message = (
            f"the model reads the weights of {counted(len(modules), 'module')} without calling them, so "
            "their updates have no effect under peft, and would have one in a merge"
        )
        hint = f"Unless training ran on code that calls them, leave them out with {flags}"
        yield Finding(Code.BYPASSED_MODULES, adapter.label, message, modules, hint)


def _check_update_size(binding: Binding) -> Iterator[Finding]:
    """Hold only the largest updates against the base, which spares reading the rest of it."""
    placements = [(n, p) for n, p in binding.placements if p.update.sources and not p.update.token_indices]
    ratios: dict[str, float] = {}
    for name, placement in sorted(placements, key=lambda pair: -estimate_size(pair[1].update))[:_SUSPECTS]:
        weight = binding.saved[name].tensor if name in binding.saved else binding.base.all_tensors[name]
        merges = [Merge(weight, (placement,), F32)]
        if (dora := placement.update.as_lora()) and dora.magnitude is not None:
            # Its rescaling would hide a product that has drowned the weight's direction.
            merges.append(Merge(weight, (replace(placement, update=replace(dora, magnitude=None)),), F32))
        if len(weight.shape) > 1 and (ratio := max(map(measure_against_weight, merges))) >= _DWARFING:
            ratios[name] = max(ratio, ratios.get(name, 0.0))
    if details := [f"{name} ({ratio:,.0f} times)" for name, ratio in ratios.items()]:
        most = max(ratios.values())
        message = f"its update is up to {most:,.0f} times as large as the weight that it goes into"
        hint = "Training may have diverged, or its alpha is wrong. Check that, or use an earlier checkpoint."
        yield Finding(Code.UPDATE_TOO_LARGE, binding.adapter.label, message, details, hint)
