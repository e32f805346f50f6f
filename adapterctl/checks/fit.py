"""Findings about an adapter that binds to its base: will the loader find it, and will it have an effect?"""

from __future__ import annotations

import glob
import json
import math
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from adapterctl.adapters.adapter import HEAD_TASKS, Adapter
from adapterctl.adapters.names import layer_of, parents, pattern_of
from adapterctl.adapters.update import CURRENT_ORIENTATION
from adapterctl.architectures.configs import nested_configs, text_configs
from adapterctl.architectures.language.architecture import Architecture
from adapterctl.architectures.language.experts import expert_module
from adapterctl.architectures.language.moves import side_of
from adapterctl.architectures.part import Part
from adapterctl.binding.bind import Binding, keeps_file_orientation, orientation, written_transposed
from adapterctl.binding.loaded_names import LoadedNames, find_loaded_names, name_trained_class
from adapterctl.checks.contents import does_nothing
from adapterctl.checks.faults import offer
from adapterctl.compute.audit import audit, is_rounding_of
from adapterctl.compute.merging import estimate_size, measure_against_weight
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.sidecars import list_adapter_sidecars, list_model_sidecars
from adapterctl.dialects.peft.config import PeftConfig
from adapterctl.dialects.peft.keys import has_role, parse_key
from adapterctl.errors import Code
from adapterctl.errors.findings import Finding
from adapterctl.plan.merged_model import Effects
from adapterctl.plan.plan import Merge
from adapterctl.plan.tokenizer import END_ID, Tokenizer
from adapterctl.storage.names import ADAPTER_CONFIG
from adapterctl.storage.text import as_flag, as_number
from adapterctl.tensors import floats, views
from adapterctl.tensors.arrays import np
from adapterctl.tensors.dtypes import F32
from adapterctl.tensors.ref import TensorRef
from adapterctl.text import as_argument, counted

_END = re.compile(r"end|eot|eos|/s", re.IGNORECASE)


def find_misplaced(binding: Binding, base: Part, runtime: str | None) -> dict[str, str]:
    """The names that the loader would not find, with those that it would."""
    adapter = binding.adapter
    if not adapter.dialect.loaded_by_peft or not base.model_type:
        return {}
    task = adapter.config.get("task_type")
    loaded = find_loaded_names(base, adapter, binding.names, whole=runtime == "peft")
    config = PeftConfig(adapter.config, adapter.label)
    outline = base.outline
    peft_renames = outline is not None and outline.peft_renames
    wrong = {}
    for name, target in binding.names.items():
        right = loaded.module(target) if name in adapter.updates else loaded.tensor(target)
        # The servers read every generation of names.
        follows_renames = runtime in ("vllm", "sglang", "llama.cpp") or (
            name in adapter.updates and peft_renames and config.targets(right)
        )
        renamed = base.memory_name(name) if follows_renames or expert_module(name) else name
        # With no task, the class may be the bare backbone or have a head, whatever the base's config names.
        either_class = task in (None, "FEATURE_EXTRACTION") and _differ_by_backbone(renamed, right, adapter)
        if right not in (name, renamed) and not either_class:
            wrong[name] = right
    return wrong


def check_names(binding: Binding, base: Part, runtime: str | None) -> Iterator[Finding]:
    adapter = binding.adapter
    if wrong := find_misplaced(binding, base, runtime):
        finding = Finding(
            Code.WRONG_NAMES,
            adapter.label,
            f"{len(wrong):,} of its {counted(len(binding.names), 'name')} are not those of "
            f"{base.label} in memory, so the loader would skip them",
            [f"{name} should be {right}" for name, right in wrong.items()],
            "Write a copy under the base's names:",
        )
        yield offer(finding, adapter, "remap-keys", "--base", as_argument(base.label))
    elif adapter.configured_modules and not adapter.faults and not binding.faults:
        yield from _check_missing_modules(binding, base)


def check_orientation(binding: Binding, base: Part) -> Iterator[Finding]:
    adapter = binding.adapter
    fused = {binding.names[name]: u for name, u in adapter.parameters().items()}
    current = written_transposed(CURRENT_ORIENTATION, base)
    turned = [
        name
        for name, update in fused.items()
        if update.experts > 1 and orientation(name, fused, base) != current
    ]
    if turned and keeps_file_orientation(base):
        message = (
            "its expert factors have the orientation of an older peft, which peft 0.19.1 and later misread"
        )
        finding = Finding(Code.OLD_ORIENTATION, adapter.label, message, turned, "Turn them round:")
        yield offer(finding, adapter, "remap-keys", "--base", as_argument(base.label), "--experts", "fused")


def check_vocabulary(binding: Binding, base: Part) -> Iterator[Finding]:
    tables = base.architecture.embeddings
    tokens = _count_tokens(binding.adapter.checkpoint) if tables else 0
    if not tokens:
        return
    tied = [name for tie in base.ties if tables[0] in tie.members for name in tie.members]
    saved = [binding.saved[name].tensor for name in (tables[0], *tied) if name in binding.saved]
    rows = (saved[0] if saved else base.all_tensors[tables[0]]).rows
    # Some published tokenizers have more entries than their own model has rows.
    if tokens > rows and tokens > _count_tokens(base.checkpoint):
        yield Finding(
            Code.VOCABULARY_MISMATCH,
            binding.adapter.label,
            f"its tokenizer has {tokens:,} tokens, and the embedding it would run with has {rows:,} rows",
            hint="The rows for the added tokens were not saved. Run `adapterctl extract` on a full "
            "checkpoint, or pass the resized base that training used.",
        )


def _differ_by_backbone(name: str, right: str, adapter: Adapter) -> bool:
    mapped = adapter.config.get("auto_mapping")
    trained_as = str(mapped.get("base_model_class")) if isinstance(mapped, dict) else ""
    is_bare = adapter.config.get("task_type") or (trained_as.endswith("Model") and "Head" not in trained_as)
    return (
        name == right.partition(".")[2] if is_bare else bool(trained_as) and right == name.partition(".")[2]
    )


def _check_missing_modules(binding: Binding, base: Part) -> Iterator[Finding]:
    """Modules that the config promises, the base has, and the file lacks."""
    adapter = binding.adapter
    config = PeftConfig(adapter.config, adapter.label)
    loaded = find_loaded_names(base, adapter, binding.names)
    present = {loaded.module(binding.names[module]) for module in adapter.updates}
    patterns = {pattern_of(module) for module in present}
    # Layers past the stated count, such as DeepSeek's for multi-token prediction, are not built.
    counts = [as_number(part.get("num_hidden_layers")) for part in text_configs(base.config)]
    depth = max(filter(None, counts), default=float("inf"))
    saved = config.names("modules_to_save")
    reaches_experts = any("experts" in name for name in (*patterns, *saved))
    modules = sorted(
        m for m in loaded.list_modules(reaches_experts) if side_of(m) == "tower" or (layer_of(m) or 0) < depth
    )
    explicit = config.values.get("target_modules") not in (None, "all-linear")
    lacking = [
        module
        for module in modules
        if explicit
        and adapter.method != "ADALORA"
        and module not in present
        and pattern_of(module) in patterns
        if config.targets(module) and not config.saved_module(f"{module}.weight")
    ]
    if lacking := _keep_built(lacking, base.architecture):
        yield Finding(
            Code.MISSING_MODULES,
            adapter.label,
            f"target_modules selects {counted(len(lacking), 'module')} of the base that the file lacks",
            lacking,
            "The save may be incomplete, as when one stage of a pipeline wrote it. They stay untrained.",
        )
    yield from _check_saved_modules(binding, base, modules, loaded) if saved else ()


def _keep_built(modules: list[str], architecture: Architecture) -> list[str]:
    """A file may keep weights that its class does not build, as for layers that share keys and values."""
    outline = architecture.outline
    built = architecture.family.list_modules(outline.name) if modules and outline else None
    return [name for name in modules if not built or name in built or name.partition(".")[2] in built]


def _check_saved_modules(
    binding: Binding, base: Part, modules: list[str], loaded: LoadedNames
) -> Iterator[Finding]:
    adapter = binding.adapter
    config = PeftConfig(adapter.config, adapter.label)
    held = {module for name in adapter.saved for module in parents(loaded.tensor(binding.names[name]))}
    own = {loaded.tensor(base.memory_name(name)).rpartition(".")[0] for name in base.tensors}
    endings = tuple(f".{name}" for name in config.names("modules_to_save"))
    if absent := [
        module
        for module in modules
        if f".{module}".endswith(endings)
        and module in own
        and module not in held
        and loaded.has_layer(module)
    ]:
        yield Finding(
            Code.MISSING_HEAD,
            adapter.label,
            f"modules_to_save promises {counted(len(absent), 'trained module')} that the file lacks",
            absent,
            "Run `adapterctl extract` on a full checkpoint of the run.",
        )


def _count_tokens(checkpoint: Checkpoint) -> int:
    """One more than the highest token id beside a checkpoint, or 0 with no tokenizer there."""
    return Tokenizer(list_adapter_sidecars(checkpoint).files).size


def check_already_merged(binding: Binding, base: Part) -> list[Finding]:
    """loralib adds the update to the weights in `eval()`, and keeps the factors beside them."""
    adapter = binding.adapter
    if not adapter.dialect.may_be_merged:
        return []
    if base.checkpoint.folder is adapter.checkpoint.folder:
        return [warn_maybe_merged(adapter.label)]
    held = [
        name
        for name, placement in binding.placements
        if name in binding.saved
        and name in base.all_tensors
        and base.all_tensors[name].shape == (found := binding.saved[name].tensor).shape
        if audit(Merge(base.all_tensors[name], (placement,), F32), found).verdict
        not in ("absent", "undecided")
    ]
    if not held:
        return []
    message = f"{counted(len(held), 'weight')} in it already hold the update, and would get it twice"
    hint = "`adapterctl extract` writes the factors alone, which then apply to the original base."
    return [Finding(Code.ALREADY_MERGED, adapter.label, message, held, hint)]


def warn_maybe_merged(label: str) -> Finding:
    return Finding(
        Code.MAYBE_MERGED,
        label,
        "loralib's weights already hold the update if the model was saved after eval()",
        hint="Pass the original model with --base to find out.",
    )


def check_head(binding: Binding, base: Part) -> Iterator[Finding]:
    """Find a classifier's head that neither the adapter nor the base holds."""
    adapter = binding.adapter
    if any(fault.code == Code.MISSING_HEAD for fault in adapter.faults):
        return
    trained = name_trained_class(base, adapter) if adapter.config.get("task_type") in HEAD_TASKS else None
    outline = base.architecture.family.describe(trained) if trained else None
    if (
        outline
        and outline.labels
        and not any(f"{outline.labels}.weight" in names for names in (binding.saved, base.stored))
    ):
        message = f"it was trained as a {trained}, and neither it nor {base.label} holds {outline.labels}"
        hint = (
            "Without that head the model predicts at random. Run `adapterctl extract` on a full checkpoint."
        )
        yield Finding(Code.MISSING_HEAD, adapter.label, message, hint=hint)


def check_end_token(binding: Binding, base: Part) -> Iterator[Finding]:
    """Find an end token whose row of the head was never trained, so that the model cannot write it."""
    architecture = base.architecture
    head = base.stored.get(f"{architecture.head}.weight")
    files = list_adapter_sidecars(binding.adapter.checkpoint).files if head else {}
    if not head or not files:
        return
    own, trained = (Tokenizer(one) for one in (list_model_sidecars(base.checkpoint).files, files))
    tied = {head, *(name for tie in base.ties if head in tie.members for name in tie.members)}
    for text in _list_end_tokens(trained):
        number = trained.ids.get(text)
        if number is None or _trains_row(binding, tied, number, base.all_tensors[head]):
            continue
        if (own.ids and own.ids.get(text) != number) or _is_blank_row(base.all_tensors[head], number, own):
            yield Finding(
                Code.UNTRAINED_END,
                binding.adapter.label,
                f"its chat template relies on {text}, whose row was never trained, so answers may not end",
                hint=f"Train with trainable_token_indices=[{number}] on the head too, or with the head in "
                "modules_to_save. `check --run` shows whether its answers end.",
            )


def _list_end_tokens(tokenizer: Tokenizer) -> list[str]:
    """List the tokens that end a turn of its chat template."""
    template, end = tokenizer.template or "", tokenizer.special_tokens.get(END_ID)
    spelled = sorted(text for text in tokenizer.control_tokens if text in template and _END.search(text))
    return [end] if end and (end in template or "eos_token" in template) else spelled


def _trains_row(binding: Binding, names: set[str], number: int, own: TensorRef) -> bool:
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


# Training seldom moves a weight by its own size. The margin is for layers that start near zero.
_DWARFING = 50.0
_SUSPECTS = 8
# Their embedding layer scaled its own output when peft did not yet know. The second group does so on request.
_SCALED = ("gemma3_text", "gemma3n_text")
_MAY_BE_SCALED = (
    *("bart", "bigbird_pegasus", "biogpt", "blenderbot", "m2m_100", "mbart", "nllb-moe", "pegasus_x"),
    *("plbart", "seamless_m4t", "seamless_m4t_v2", "trocr", "xglm"),
)
_FOLLOWS_SCALE = (0, 18, 0)


def find_merge_obstacles(bindings: Sequence[Binding], base: Part) -> Iterator[Finding]:
    """Notes, because they stop a merge and not a loader."""
    label = bindings[0].adapter.label
    adapted = {key.name for key in map(parse_key, filter(has_role, base.tensors)) if key.part == "update"}
    if twice := sorted(
        adapted & {parse_key(n).name.removesuffix(".weight") for b in bindings for n, _ in b.placements}
    ):
        message = f"{base.label} holds adapters of its own on {counted(len(twice), 'module')} that it updates"
        hint = (
            "A merge would keep those, so an update that is among them would count twice. Merge onto the "
            "plain model, which `adapterctl extract BASE -o ADAPTERS --base-out PLAIN` writes."
        )
        yield Finding(Code.WRAPPED_BASE, label, message, twice, hint)
    if base.outline and base.model_type:
        return
    effects = Effects(bindings)
    added = [
        name
        for name in effects.by_tensor
        if name not in base.tensors and base.architecture.is_token_head(name)
    ]
    if added or effects.untied:
        unknown = (
            f"where a {base.model_type} model reads it"
            if base.model_type
            else "with no model_type, where it is read"
        )
        message = f"the merged model needs a head of its own, and {unknown} is not known"
        hint = (
            "Serve it as an adapter, or leave out the embedding and the head with --exclude."
            if base.model_type
            else "Pass the model's folder, with its config.json, as --base."
        )
        yield Finding(Code.UNKNOWN_FAMILY, label, message, added, hint)


def check_effect(binding: Binding, base: Part, reads_values: bool) -> Iterator[Finding]:
    yield from _check_embedding_scale(binding, base)
    if reads_values:
        yield from _check_bypassed_modules(binding, base)
        yield from _check_update_size(binding, base)


def _check_embedding_scale(binding: Binding, base: Part) -> Iterator[Finding]:
    adapter = binding.adapter
    is_scaled = any(
        part.get("model_type") in _SCALED
        or (part.get("model_type") in _MAY_BE_SCALED and as_flag(part.get("scale_embedding")))
        for part in nested_configs(base.config)
    )
    if not is_scaled or not adapter.dialect.loaded_by_peft:
        return
    config = PeftConfig(adapter.config, adapter.label)
    tables = {
        module: update
        for module, update in adapter.updates.items()
        if module.endswith(("embed_tokens", "embed_tokens_per_layer"))
    }
    if not tables or (config.peft_version or ()) >= _FOLLOWS_SCALE:
        return
    version = {"peft_version": ".".join(map(str, _FOLLOWS_SCALE))}
    if all(update.is_additive and module.endswith("embed_tokens") for module, update in tables.items()):
        alphas = {module: config.alpha(module) / math.sqrt(u.shape[0]) for module, u in tables.items()}
        alphas |= {
            key: v for key, v in (config.values.get("alpha_pattern") or {}).items() if key not in alphas
        }
        repair = f"set {json.dumps({'alpha_pattern': alphas} | version)} in its {ADAPTER_CONFIG}"
    else:
        repair = "no merge gives what training saw, so serve it with that peft"
    yield Finding(
        Code.EMBEDDING_SCALE,
        adapter.label,
        "this model scales its embedding, and peft 0.17 or older did not scale the embedding's update",
        list(tables),
        f"If such a peft trained it, {repair}. If a later one did, state only that peft_version.",
    )


def _check_bypassed_modules(binding: Binding, base: Part) -> Iterator[Finding]:
    """Layers whose parent reads their weight and never calls them, so that peft's update takes no part."""
    adapter, bound = binding.adapter, set(binding.names.values())

    def is_bypassed(module: str) -> bool:
        parent, _, last = module.rpartition(".")
        if last in ("dt_proj", "conv1d"):
            return f"{parent}.A_log" in base.stored
        return last == "out_proj" and f"{parent}.in_proj_weight" in base.stored and parent not in bound

    modules = [m for m, u in adapter.updates.items() if is_bypassed(binding.names[m]) and not does_nothing(u)]
    if modules and adapter.dialect.loaded_by_peft:
        endings = sorted({".".join(module.split(".")[-2:]) for module in modules})
        flags = " ".join(f"--exclude {shlex.quote(f'*{glob.escape(ending)}.*')}" for ending in endings)
        yield Finding(
            Code.BYPASSED_MODULES,
            adapter.label,
            f"the model reads the weights of {counted(len(modules), 'module')} without calling them, so "
            "their updates have no effect under peft, and would have one in a merge",
            modules,
            f"Unless training ran on code that calls them, leave them out with {flags}",
        )


def _check_update_size(binding: Binding, base: Part) -> Iterator[Finding]:
    """Only the largest updates are held against the base, which spares reading the rest of it."""
    placements = [
        (name, placement)
        for name, placement in binding.placements
        if placement.update.sources and not placement.update.token_indices
    ]
    ratios: dict[str, float] = {}
    for name, placement in sorted(placements, key=lambda pair: -estimate_size(pair[1].update))[:_SUSPECTS]:
        weight = binding.saved[name].tensor if name in binding.saved else base.all_tensors[name]
        merges = [Merge(weight, (placement,), F32)]
        if (dora := placement.update.as_lora()) and dora.magnitude is not None:
            # Its rescaling would hide a product that has drowned the weight's direction.
            merges.append(Merge(weight, (replace(placement, update=replace(dora, magnitude=None)),), F32))
        if len(weight.shape) > 1 and (ratio := max(map(measure_against_weight, merges))) >= _DWARFING:
            ratios[name] = max(ratio, ratios.get(name, 0.0))
    if ratios:
        yield Finding(
            Code.UPDATE_TOO_LARGE,
            binding.adapter.label,
            f"its update is up to {max(ratios.values()):,.0f} times as large as the weight that it goes into",
            [f"{name} ({ratio:,.0f} times)" for name, ratio in ratios.items()],
            "Training may have diverged, or its alpha is wrong. Check that, or use an earlier checkpoint.",
        )
