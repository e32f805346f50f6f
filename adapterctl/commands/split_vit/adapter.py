"""`split-vit` on an adapter or a wrapped model: whole tower tensors move to the companion file, and back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter, without_base
from adapterctl.adapters.names import is_number, parents
from adapterctl.architectures.language.towers import Towers
from adapterctl.commands.extract.base import find_changed_tensors
from adapterctl.commands.split_vit.job import SplitJob, describe_parts
from adapterctl.commands.split_vit.report import SplitReport
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import WriteOptions
from adapterctl.dialects.peft.companions import VIT_NAME
from adapterctl.dialects.peft.config import PeftConfig
from adapterctl.dialects.peft.reader import PEFT
from adapterctl.errors import Code, InputError
from adapterctl.errors.findings import note, warn
from adapterctl.plan.plan import Plan
from adapterctl.plan.side_files import carry_adapters
from adapterctl.storage.names import ADAPTER_CONFIG
from adapterctl.storage.text import parse_json
from adapterctl.text import counted


def split_adapter(
    adapter: Adapter, original: Checkpoint | None, job: SplitJob
) -> tuple[Adapter, SplitReport]:
    """`original` is the model that training began from. Tensors that differ from it are kept."""
    towers = job.find_towers(_list_names(adapter))
    # Packed weights cannot be trained, and mean nothing without the loader that packed them.
    packed = {
        name.removesuffix(".absmax").rpartition(".")[0]
        for name, saved in adapter.saved.items()
        if name.endswith(".weight.absmax") or (name.endswith("weight") and not saved.tensor.dtype.is_float)
    }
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
    adapter, report = _remove_frozen(replace(adapter, saved=adapter.saved | tower), original)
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
    return adapter, report.including(_describe_adapter(adapter, towers))


def join_adapter(adapter: Adapter, base_names: Collection[str], job: SplitJob) -> tuple[Adapter, SplitReport]:
    """`base_names` are the base's tensors in memory, or empty if they are not known."""
    moved = {name: saved for name, saved in adapter.saved.items() if saved.companion}
    copies = [name for name, saved in moved.items() if saved.role == "module"]
    towers = job.find_towers(_list_names(adapter), split_off=copies or list(moved))
    modules = _choose_modules_to_save(copies, adapter, base_names)
    joined = {
        name: replace(saved, role="module" if name in modules else "base", companion=None)
        for name, saved in moved.items()
    }
    report = _describe_adapter(adapter, towers)
    if loose := len(moved) - len(modules):
        warn(
            Code.LOOSE_TENSORS,
            f"modules_to_save cannot hold {counted(loose, 'tensor')}, whose modules have updates too or were "
            "trained in part. peft loads them into the base itself, and leaves them out if it saves again.",
        )
    listed = [*_list_stated_copies(adapter), *dict.fromkeys(modules.values())]
    config = adapter.config | {"modules_to_save": listed}
    return replace(adapter, saved=adapter.saved | joined, config=config), report


def _list_stated_copies(adapter: Adapter) -> list[str]:
    return PeftConfig(adapter.config, adapter.label).names("modules_to_save")


def _describe_adapter(adapter: Adapter, towers: Towers) -> SplitReport:
    return describe_parts(
        towers, {name: saved.tensor for name, saved in adapter.saved.items()}, adapter.updates
    )


def _remove_frozen(whole: Adapter, original: Checkpoint | None) -> tuple[Adapter, SplitReport]:
    """Without the frozen language model that a training checkpoint holds."""
    changed = find_changed_tensors(whole, original)
    adapter = without_base(whole, changed=changed)
    used = {saved.source for saved in adapter.saved.values()}
    used.update(source for update in adapter.updates.values() for source in update.sources)
    frozen = [key for key in whole.checkpoint.tensors if key not in used and key not in whole.skipped]
    report = SplitReport(left_out=dict.fromkeys(frozen, "the base's own"))
    if frozen and whole.checkpoint.trainable is None and original is None:
        note(
            Code.BASE_ASSUMED_FROZEN,
            "the input does not record what was trained, so the language model's own weights count as "
            "frozen; with --base, those that changed are found and kept",
        )
    return adapter, report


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


def plan_adapter(adapter: Adapter, job: SplitJob) -> tuple[Plan, SplitReport]:
    spelled = PEFT.write(adapter, WriteOptions())
    plan = Plan([adapter.checkpoint])
    plan.add_adapter(spelled, dtype=job.dtype)
    carry_adapters(plan, [adapter.checkpoint])
    config = parse_json(spelled.side_files[ADAPTER_CONFIG].decode(), ADAPTER_CONFIG)
    saved = config["modules_to_save"] or []
    return plan, SplitReport(modules_to_save=saved, left_out=adapter.skipped)
