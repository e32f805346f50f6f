"""A vision tower's weights, moved out of an adapter or a model to `vit.safetensors`, and back."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter, without_base
from adapterctl.adapters.names import PEFT_PREFIX, is_number, parents, unwrapped
from adapterctl.adapters.selection import Selection
from adapterctl.architectures.language.towers import Towers
from adapterctl.architectures.part import Part
from adapterctl.checks.model import check_empty_tensors
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.peft.companions import VIT_NAME
from adapterctl.dialects.peft.config import PeftConfig
from adapterctl.errors import Code, InputError
from adapterctl.errors.findings import as_error, note, warn
from adapterctl.models.model import Model
from adapterctl.plan.layouts import copy_model
from adapterctl.plan.plan import Plan, TensorFile, copy_step
from adapterctl.quantization.codecs.bitsandbytes import BLOCK_SCALES
from adapterctl.storage.text import encode_json
from adapterctl.surgery.separate import find_changed_tensors, note_if_assumed_frozen
from adapterctl.tensors import TensorRef
from adapterctl.text import counted

STORED_NAMES = "vit_names.json"
"""The tower's file has the names in memory. This one has the model's own, where they differ."""
_Tensors = dict[str, TensorRef]
TowerFinder = Callable[..., Towers]
"""`find_towers`, with all but the names and `known` given."""


def split_adapter(adapter: Adapter, original: Model | None, find: TowerFinder) -> tuple[Adapter, Towers]:
    """Move the tower's weights to the companion file. Others stay if they differ from `original`'s."""
    towers = find(_list_names(adapter))
    packed = _list_packed_modules(adapter)
    tower = {
        name: replace(saved, role="module", companion=VIT_NAME)
        for name, saved in adapter.saved.items()
        if towers.holds(name) and packed.isdisjoint(parents(name))
    }
    if not tower:
        raise InputError(
            f"{adapter.label} holds no weights of the tower to split off, only updates to them",
            code=Code.NO_TOWER,
            hint="Use it as it is: peft loads it. If the tower was trained whole, name the full checkpoint.",
        )
    whole = replace(adapter, saved=adapter.saved | tower)
    adapter = without_base(whole, changed=find_changed_tensors(whole, original))
    used = set(adapter.list_sources())
    if frozen := [key for key in whole.checkpoint.tensors if key not in used and key not in whole.skipped]:
        adapter.skipped = adapter.skipped | dict.fromkeys(frozen, "the base's own")
        note_if_assumed_frozen(whole, original)
    adapter.saved = {name: tower.get(name) or replace(s, companion=None) for name, s in adapter.saved.items()}
    # The config must stop selecting the tower's layers, by `q_proj` as a target or by `norm` as a saved
    # module: peft would wrap them, and ms-swift would find no place for their weights.
    modules = {module for name in tower for module in parents(name)}
    kept = [
        entry for entry in _list_stated_copies(adapter) if not any(name.endswith(entry) for name in modules)
    ]
    adapter.config = adapter.config | {"modules_to_save": kept}
    if adapter.configured_modules:
        adapter.configured_modules |= {name.rpartition(".")[0] for name in tower}
    if count := sum(map(towers.holds, adapter.updates)):
        note(Code.KEPT_AS_IS, f"the adapter keeps its updates to {counted(count, 'module')} of the tower")
    note(Code.COMPANION_IGNORED, f"peft alone ignores {VIT_NAME}; use --join for peft, or merge")
    return adapter, towers


def _list_packed_modules(adapter: Adapter) -> set[str]:
    """Packed weights cannot be trained, and mean nothing without the loader that packed them."""
    return {
        name.removesuffix(BLOCK_SCALES).rpartition(".")[0]
        for name, saved in adapter.saved.items()
        if name.endswith(f".weight{BLOCK_SCALES}")
        or (name.endswith("weight") and not saved.tensor.dtype.is_float)
    }


def join_adapter(adapter: Adapter, base_names: Collection[str], find: TowerFinder) -> tuple[Adapter, Towers]:
    """Move the companions' tensors into the adapter. `base_names` are the base's in memory, if known."""
    moved = {name: saved for name, saved in adapter.saved.items() if saved.companion}
    copies = [name for name, saved in moved.items() if saved.role == "module"]
    towers = find(_list_names(adapter), known=copies or list(moved))
    modules = _choose_modules_to_save(copies, adapter, base_names)
    joined = {
        name: replace(saved, role="module" if name in modules else "base", companion=None)
        for name, saved in moved.items()
    }
    if loose := len(moved) - len(modules):
        warn(
            Code.LOOSE_TENSORS,
            f"modules_to_save cannot hold {counted(loose, 'tensor')}, whose modules have updates too or were "
            "trained in part. peft loads them into the base itself, and leaves them out if it saves again.",
        )
    listed = [*_list_stated_copies(adapter), *dict.fromkeys(modules.values())]
    config = adapter.config | {"modules_to_save": listed}
    return replace(adapter, saved=adapter.saved | joined, config=config), towers


def _list_stated_copies(adapter: Adapter) -> list[str]:
    return PeftConfig(adapter.config, adapter.label).names("modules_to_save")


def _list_names(adapter: Adapter) -> list[str]:
    return [*adapter.saved, *(f"{module}.weight" for module in adapter.updates)]


def _choose_modules_to_save(
    names: list[str], adapter: Adapter, base_names: Collection[str]
) -> dict[str, str]:
    """For each tensor, the `modules_to_save` entry that can hold it, if there is one.

    peft needs every tensor of such a module. Only the base shows that a large module is complete;
    without it, each tensor's own layer is the safe choice.
    """
    known = set(base_names)
    unfit = {"", "model", *adapter.updates}
    unfit.update(
        parent for name in (*adapter.updates, *known - adapter.saved.keys()) for parent in parents(name)
    )
    children = defaultdict(set)
    for name in names:
        for child in (name, *parents(name)):
            parent, _, last = child.rpartition(".")
            children[parent].add(last)
    # peft cannot wrap a ModuleList, which names alone do not tell from a Sequential.
    unfit.update(module for module, lasts in children.items() if all(map(is_number, lasts)))
    modules = {}
    for name in names:
        candidates = [*parents(name)][::-1] if name in known else [name.rpartition(".")[0]]
        if module := next((candidate for candidate in candidates if candidate not in unfit), None):
            modules[name] = module
    return modules


def split_model(plan: Plan, model: Part, selection: Selection, find: TowerFinder) -> tuple[_Tensors, Towers]:
    """Add the tower's file to `plan`, and a model of the other tensors."""
    towers = find(tensors := _select_tensors(model.checkpoint, selection, {}))
    keys = {name: PEFT_PREFIX + model.architecture.rename(name) for name in tensors if towers.holds(name)}
    _require_distinct(model.checkpoint, list(keys.values()))
    if all(towers.part_of(name) != "language" for name in tensors):
        raise InputError(
            f"{model.label} holds nothing but a tower",
            code=Code.NO_LANGUAGE_MODEL,
            hint="Name the folder of the whole model, or of the adapter.",
        )
    _add_model(plan, model, {name: tensor for name, tensor in tensors.items() if name not in keys})
    steps = [copy_step(key, tensors[name], plan.dtype) for name, key in keys.items()]
    plan.files[VIT_NAME] = TensorFile(steps, {"format": "pt"})
    if renamed := {key: name for name, key in keys.items() if key != PEFT_PREFIX + name}:
        plan.files[STORED_NAMES] = encode_json(renamed)
    note(
        Code.COMPANION_IGNORED,
        f"config.json still describes the whole model, so a loader that skips {VIT_NAME} gets a random "
        "tower; --join restores it",
    )
    return tensors, towers


def join_model(
    plan: Plan, model: Part, vit: Checkpoint, selection: Selection, find: TowerFinder
) -> tuple[_Tensors, Towers]:
    """Add a model to `plan` with the tensors of its tower's file, under the names that it once stored."""
    checkpoint = model.checkpoint
    stored = checkpoint.read_side_json(STORED_NAMES) or {}
    if not all(isinstance(name, str) for name in stored.values()):
        raise InputError(
            f"{checkpoint.label}: {STORED_NAMES} is not a map of tensor names",
            code=Code.BAD_JSON,
            hint="Split the model again, or remove the file.",
        )
    tower, rest = _select_tensors(vit, selection, stored), _select_tensors(checkpoint, selection, {})
    _require_distinct(checkpoint, [*rest, *tower])
    towers = find(rest | tower, known=tower)
    _add_model(plan, model, rest | tower)
    return rest | tower, towers


def _select_tensors(checkpoint: Checkpoint, selection: Selection, names: dict[str, str]) -> _Tensors:
    """The tensors that the user keeps, each under its name in `names` or else its own without wrappers."""
    kept = {key: tensor for key, tensor in checkpoint.tensors.items() if selection.keeps(key)}
    if empty := list(check_empty_tensors(replace(checkpoint, tensors=kept))):
        raise as_error(empty)
    pairs = [(names.get(key) or unwrapped(key), tensor) for key, tensor in kept.items()]
    _require_distinct(checkpoint, [name for name, _ in pairs])
    return dict(pairs)


def _require_distinct(checkpoint: Checkpoint, names: list[str]) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            f"{checkpoint.label} holds {counted(len(twice), 'tensor')} twice",
            code=Code.COLLISION,
            details=twice,
            hint="Leave one of each pair out with --exclude.",
        )


def _add_model(plan: Plan, model: Part, tensors: _Tensors) -> None:
    """Add `model` with these tensors, and with no tower's file beside it."""
    copy_model(plan, model.checkpoint, tensors, model.config)
    for name in (VIT_NAME, STORED_NAMES):
        plan.leave_out(name, "")
        plan.left_out_files.pop(name, None)  # A join has read them, and a split writes its own.
