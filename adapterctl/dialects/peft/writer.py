"""The writer of peft's dialect: the keys as peft saves them, and a config that names exactly those."""

import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.kinds import KINDS
from adapterctl.adapters.names import PEFT_PREFIX, parents, tails
from adapterctl.adapters.update import Lora, Update
from adapterctl.dialects.dialect import Spelled, WriteOptions, make_refusal
from adapterctl.dialects.patterns import PatternMap
from adapterctl.dialects.peft.config import TARGETING, PeftConfig, changes_base
from adapterctl.dialects.peft.keys import PARAMETER_ORDER, VERBATIM_METHODS, split_key
from adapterctl.errors import Code, UnsupportedError
from adapterctl.errors.findings import note
from adapterctl.storage.names import ADAPTER_CONFIG
from adapterctl.storage.text import encode_json
from adapterctl.tensors import TensorRef

WEIGHTS_NAME = "adapter_model.safetensors"
HEADER_CONFIG = "adapter_config"
"""The header entry that holds the config of a lone file."""


def write(adapter: Adapter, options: WriteOptions) -> Spelled:
    updates = dict(adapter.updates)
    spelled = Spelled(WEIGHTS_NAME)
    fold = options.fold_scale or options.single_file
    if fold and not may_fold(adapter):
        raise _inexpressible(adapter, f"folding would change the residual base of {adapter.initialisation}")
    if fold:
        updates = {name: update.with_scale(1.0) for name, update in updates.items()}
    method = _method(adapter)
    if table := adapter.table_for_head:
        raise UnsupportedError(
            f"{adapter.label}: mlx-lm applies the update of {table} to the head too, if the base ties them",
            code=Code.NO_BASE,
            hint="Convert it first with `adapterctl remap-keys --to peft --base BASE`.",
        )
    if method == "LORA":
        updates |= _attention_pairs(adapter, updates)
    config = _config(adapter, updates, method, options, fold)
    spelled.tensors = _tensors(adapter, updates, method)
    for name, saved in adapter.saved.items():
        if saved.companion:
            key = PEFT_PREFIX + _wrapped(name, updates)
            spelled.companions.setdefault(saved.companion, {})[key] = saved.tensor
    attach_config(spelled, config, options.single_file)
    if options.single_file and method == "LORA":
        spelled.metadata = {**spelled.metadata, "scale": "folded into lora_B; alpha equals the rank"}
        note(Code.SCALE_FOLDED, "a lone file has no config, so the scale is folded into B (alpha = rank)")
    return spelled


def attach_config(spelled: Spelled, config: dict[str, Any], single_file: bool = False) -> None:
    """Put `config` beside the weights, or into the header of a lone file."""
    spelled.config = config
    if single_file:
        spelled.metadata = {**spelled.metadata, HEADER_CONFIG: json.dumps(config)}
    else:
        spelled.side_files[ADAPTER_CONFIG] = encode_json(config)


def may_fold(adapter: Adapter) -> bool:
    """Whether the scale may be folded. What an initialisation takes from the base may depend on it."""
    return not changes_base(adapter.initialisation) or adapter.initialisation.startswith("pissa")


def _attention_pairs(adapter: Adapter, updates: dict[str, Update]) -> dict[str, Lora]:
    """Each MultiheadAttention and its out_proj at one rank and scale, since peft gives both the former's."""
    pairs: dict[str, Lora] = {}
    loras = {name: lora for name, update in updates.items() if (lora := update.as_lora())}
    for name, inner in loras.items():
        parent, _, last = name.rpartition(".")
        if last == "out_proj" and (outer := loras.get(parent)):
            outer = outer if outer.scale else outer.with_scale(1.0)
            factor = PeftConfig(adapter.config, adapter.label).attention_output_factor
            inner = replace(inner.with_scale(outer.scale * factor), scale=outer.scale)
            rank = max(outer.rank, inner.rank)
            pairs |= {parent: outer.padded(rank), name: inner.padded(rank)}
    return pairs


def _method(adapter: Adapter) -> str:
    updates = [update for update in adapter.updates.values() if not update.token_indices]
    if not updates:
        return "TRAINABLE_TOKENS" if adapter.method == "TRAINABLE_TOKENS" else "LORA"
    method, *others = {update.peft_method for update in updates}
    if method is None or others:
        kinds = ", ".join(sorted({update.kind for update in updates}))
        raise _inexpressible(adapter, f"it holds updates of the kinds {kinds}")
    if missing := [field for field in KINDS[method].shape_fields if field not in adapter.config]:
        reason = f"peft derives the shapes of {method} from {missing[0]}, which this input does not state"
        raise _inexpressible(adapter, reason)
    return method


def _tensors(adapter: Adapter, updates: dict[str, Update], method: str) -> dict[str, TensorRef]:
    tensors = {}
    for name, update in updates.items():
        stem = _wrapped(name, updates)
        if update.as_parameter():
            owner, _, parameter = name.rpartition(".")
            later = list(itertools.dropwhile(parameter.__ne__, PARAMETER_ORDER))[1:]
            stem = owner + ".base_layer" * sum(f"{owner}.{other}" in updates for other in later)
        for ending, tensor in update.tensors().items():
            ending = ending.removeprefix("token_adapter.") if method == "TRAINABLE_TOKENS" else ending
            tensors[f"{PEFT_PREFIX}{stem}.{ending}"] = tensor
    for name, saved in adapter.saved.items():
        if not saved.companion:
            key = _wrapped(name, updates) if saved.role == "base" else name
            key = key.replace(".token_adapter.", ".") if method == "TRAINABLE_TOKENS" else key
            tensors[PEFT_PREFIX + key] = saved.tensor
    return tensors


def _wrapped(name: str, updates: Mapping[str, Update]) -> str:
    """`name` with peft's layer after each module above it that has an update."""
    for module in list(parents(name)):
        if module in updates:
            layer = "token_adapter.base_layer" if updates[module].token_indices else "base_layer"
            name = f"{module}.{layer}{name[len(module) :]}"
    return name


def _config(
    adapter: Adapter, updates: dict[str, Update], method: str, options: WriteOptions, folded: bool
) -> dict[str, Any]:
    config: dict[str, Any] = {"peft_type": method, "task_type": None, "base_model_name_or_path": None}
    if adapter.method in (method, "ADALORA"):
        dropped = [*KINDS["ADALORA"].config_fields, "merge_weights", "enable_lora"]
        if adapter.method == "ADALORA":
            dropped += ["rank_pattern", "alpha_pattern", "use_rslora"]
        config |= {field: value for field, value in adapter.config.items() if field not in dropped}
    config |= {"peft_type": method, "inference_mode": True}
    configured = adapter.configured_modules if adapter.method == method else frozenset()
    stated = PeftConfig({f: v for f, v in config.items() if configured or f not in TARGETING}, adapter.label)
    config = _target(stated, updates, configured, options.base_modules)
    if KINDS[method].alpha_field:
        rslora = method == "LORA" and bool(config.get("use_rslora")) and not folded
        config |= _scales(updates, stated, rslora, keep_stated=configured == updates.keys())
    if method == "LORA":
        config |= _lora_switches(adapter, updates, stated)
    copies = [name for name, saved in adapter.saved.items() if saved.role == "module" and not saved.companion]
    config["modules_to_save"] = modules_to_save(stated, copies, options.base_modules) or None
    return config


def _target(
    stated: PeftConfig, updates: dict[str, Update], configured: frozenset[str], base: frozenset[str] | None
) -> dict[str, Any]:
    """`stated`'s values, with the fields that select modules, parameters and tokens set for `updates`."""
    tokens = {name: list(u.token_indices) for name, u in updates.items() if u.token_indices}
    parameters = [name for name, update in updates.items() if update.as_parameter()]
    apart = {*parameters, *(() if stated.method == "TRAINABLE_TOKENS" else tokens)}
    modules = [name for name in updates if name not in apart]
    config, is_new = dict(stated.values), configured != updates.keys()
    if modules or not parameters:
        config = retargeted(stated, modules, configured.difference(tokens, parameters), base)
    elif is_new:
        config["target_modules"] = []
    if is_new and stated.method == "LORA":
        config |= _set_or_clear(config, target_parameters=parameters, trainable_token_indices=tokens)
    if stated.method == "IA3" and (is_new or config != stated.values):
        config["target_modules"] = modules
        config["feedforward_modules"] = [name for name, update in updates.items() if update.on_inputs]
    return config


def _set_or_clear(config: dict[str, Any], **values: object) -> dict[str, object]:
    """The fields that get a value, and null for those that lose theirs."""
    return {field: value or None for field, value in values.items() if value or config.get(field)}


def _scales(
    updates: dict[str, Update], stated: PeftConfig, rslora: bool, keep_stated: bool
) -> dict[str, Any]:
    ranks: dict[str, int] = {}
    alphas: dict[str, float] = {}
    for name, update in updates.items():
        if (scale := update.scale) is not None:
            ranks[name] = update.rank or stated.rank(name)
            alpha = float(f"{scale * (math.sqrt(ranks[name]) if rslora else ranks[name]):.12g}")
            alphas[name] = int(alpha) if alpha.is_integer() else alpha
    values: dict[str, Any] = {"use_rslora": rslora} if "use_rslora" in stated.values else {}
    for field, pattern_field, found, rule in (
        ("r", "rank_pattern", ranks, stated.rank),
        (stated.alpha_field, "alpha_pattern", alphas, stated.alpha),
    ):
        if not (keep_stated and field in stated.values and all(rule(n) == v for n, v in found.items())):
            usual = Counter(found.values()).most_common(1)[0][0] if found else 8
            exceptions = {name: value for name, value in found.items() if value != usual}
            values |= {field: usual, pattern_field: exact_patterns(exceptions, found)}
    return values


def _lora_switches(adapter: Adapter, updates: dict[str, Update], stated: PeftConfig) -> dict[str, Any]:
    loras = adapter.loras().values()
    switches: dict[str, Any] = {}
    for field, present in (
        ("use_dora", {lora.magnitude is not None for lora in loras}),
        ("lora_bias", {lora.bias is not None for lora in loras}),
    ):
        if len(present) > 1:
            raise _inexpressible(adapter, f"only some of its modules need {field}, which peft sets for all")
        if True in present or field in stated.values:
            switches[field] = True in present
    biases = [name for name, saved in adapter.saved.items() if saved.role == "base" and name.endswith("bias")]
    own = all(name.rpartition(".")[0] in updates for name in biases)
    mode = "lora_only" if own and stated.values.get("bias") != "all" else "all"
    return switches | {"bias": mode if biases else "none"}


def _inexpressible(adapter: Adapter, reason: str) -> UnsupportedError:
    return make_refusal(adapter, "peft", reason, hint="`adapterctl merge` can still fold it into a model.")


Value = TypeVar("Value")


def retargeted(
    stated: PeftConfig, modules: Collection[str], configured: Collection[str], base: Collection[str] | None
) -> dict[str, Any]:
    """`stated`'s values, with targets that select `modules`. Targets that do so already are kept.

    `configured` are the modules that the targets were written for, and `base` all of the base's, if known.
    """
    wanted, listed = set(modules), stated.values.get("target_modules")
    # MultiheadAttention brings its own out_proj.
    outermost = [name for name in modules if wanted.isdisjoint(parents(name))]
    unwanted = [n for n in (configured if base is None else base) if wanted.isdisjoint((n, *parents(n)))]
    # SGLang takes no regular expression, and a base allows a list.
    is_checkable = wanted <= set(configured) if base is None else not isinstance(listed, str)
    used = {tail for name in modules for tail in tails(name)}
    narrowed = [entry for entry in listed if entry in used] if isinstance(listed, list) else None
    for targets in filter(None, (listed, narrowed) if is_checkable and listed != "all-linear" else ()):
        config = PeftConfig(stated.values | {"target_modules": targets}, stated.label)
        if all(map(config.reaches, outermost)) and not any(map(config.targets, unwanted)):
            return config.values
    values = {field: value for field, value in stated.values.items() if field not in TARGETING}
    return values | {"target_modules": select_exactly(outermost, base)}


def select_exactly(modules: Collection[str], universe: Collection[str] | None) -> list[str] | str:
    """A `target_modules` value for `modules`: last names if those select nothing else, or whole ones."""
    wanted = set(modules)
    if universe is None:
        return list(modules)
    others = {tail for name in universe if name not in wanted for tail in tails(name)}
    short = sorted({name.rpartition(".")[2] for name in modules})
    if others.isdisjoint(short) and not any(name.isdigit() for name in short):
        return short
    return list(modules) if others.isdisjoint(wanted) else "|".join(map(re.escape, modules))


def exact_patterns(values: Mapping[str, Value], modules: Collection[str]) -> dict[str, Value]:
    """A `rank_pattern` or `alpha_pattern` whose keys each match one of `modules`."""
    # A key also matches every name that ends in it. vLLM and older peft read plain names only, so
    # anchors and escapes are used only where they are needed.
    inner = {tail for name in modules for tail in list(tails(name))[1:]}
    return {
        ("^" if name in inner else "") + (name if re.fullmatch(r"[\w.]+", name) else re.escape(name)): value
        for name, value in values.items()
    }


def modules_to_save(stated: PeftConfig, copies: Collection[str], base: Collection[str] | None) -> list[str]:
    """The stated entries that hold one of the tensors `copies`, and whole names for what they miss.

    peft fails on an entry that also matches a module with no saved tensors, so those become whole names too.
    """
    held = {name: stated.saved_module(name) for name in copies}
    modules = {module for module in held.values() if module}
    others = [name for name in base or () if name not in modules and modules.isdisjoint(parents(name))]
    listed = [
        entry
        for entry in stated.names("modules_to_save")
        if any(name.endswith(entry) for name in modules) and not any(name.endswith(entry) for name in others)
    ]
    missed = [
        module or name.rpartition(".")[0] or name
        for name, module in held.items()
        if not (module and module.endswith(tuple(listed)))
    ]
    outermost = set(missed)
    return list(dict.fromkeys([*listed, *(name for name in missed if outermost.isdisjoint(parents(name)))]))


def renamed_config(
    stated: PeftConfig, keys: Mapping[str, str], dropped: Iterable[str], base: Collection[str] | None = None
) -> dict[str, Any]:
    """`stated`'s values for a file whose keys changed. `keys` leads from each old key to its new one."""
    if stated.method in VERBATIM_METHODS:
        return dict(stated.values)
    pairs = [(split_key(old, stated.method), split_key(new, stated.method)) for old, new in keys.items()]
    gone = [split_key(key, stated.method) for key in dropped]
    origin = {new.owner: old.owner if old.adapts else new.owner for old, new in pairs if new.adapts}
    configured = {*origin.values(), *(key.owner for key in gone if key.adapts)}
    tokens = {new.owner for _, new in pairs if ".token_adapter." in new.standard}
    values = _follow_updates(stated, origin, configured, tokens, base)
    whole = {new.owner: old.owner for old, new in pairs if new.owner and not new.adapts}
    return values | _follow_saved(stated, whole, not all(key.adapts for key in gone), base)


def _follow_updates(
    stated: PeftConfig,
    origin: Mapping[str, str],
    configured: set[str],
    tokens: set[str],
    base: Collection[str] | None,
) -> dict[str, Any]:
    """`stated`'s values for the adapted modules. `origin` leads from each new name to the old one."""
    parameters = {
        f"{new}.{name}": f"{old}.{name}"
        for new, old in origin.items()
        for name in stated.list_parameters(old)
    }
    apart = tokens | {name.rpartition(".")[0] for name in parameters}
    modules = {new: old for new, old in origin.items() if new not in apart}
    values = dict(stated.values)
    if modules and "target_modules" in values:
        targets, written_for = stated, configured - apart
        if endings := _new_endings(stated, modules):
            targets = PeftConfig(values | {"target_modules": endings}, stated.label)
            written_for = written_for.difference(origin.values()).union(modules)
        values = retargeted(targets, modules, written_for, base)
    if origin.keys() != configured or any(new != old for new, old in origin.items()):
        values |= _by_module(stated, modules | parameters)
        if parameters:
            values["target_parameters"] = list(parameters)
        if stated.values.get("trainable_token_indices"):
            indices = {name: list(stated.token_indices(origin[name]) or ()) for name in sorted(tokens)}
            values["trainable_token_indices"] = indices or None
    return values


def _follow_saved(
    stated: PeftConfig, whole: dict[str, str], lacks_some: bool, base: Collection[str] | None
) -> dict[str, Any]:
    """`modules_to_save` for the whole tensors. `whole` leads from each new name to the old one."""
    if "modules_to_save" not in stated.values or not (
        lacks_some or any(new != old for new, old in whole.items())
    ):
        return {}
    copies = [new for new, old in whole.items() if stated.saved_module(old)]
    return {"modules_to_save": modules_to_save(stated, copies, base) or None}


def _new_endings(stated: PeftConfig, origin: Mapping[str, str]) -> list[str]:
    """The list `target_modules` with its entries renamed, if nothing before those endings has changed."""
    listed = stated.values.get("target_modules")
    if not isinstance(listed, list) or all(new == old for new, old in origin.items()):
        return []
    entries, endings = set(listed), []
    for new, old in origin.items():
        entry = next((tail for tail in tails(old) if tail in entries), None)
        if entry is None or not new.startswith(stem := old.removesuffix(entry)):
            return []
        endings.append(new.removeprefix(stem))
    return list(dict.fromkeys(endings))


def _by_module(stated: PeftConfig, origin: Mapping[str, str]) -> dict[str, Any]:
    """The fields that give single modules a setting of their own."""
    values: dict[str, Any] = {}
    for field, entries in stated.values.items():
        if field == "feedforward_modules" and entries:
            values[field] = [new for new, old in origin.items() if stated.matches(field, old)]
        elif field == "rank_pattern" and stated.method == "ADALORA" and isinstance(entries, dict):
            new_name = {old: new for new, old in origin.items()}
            masks = ((split_key(key, stated.method).owner, mask) for key, mask in entries.items())
            values[field] = {f"{new_name[old]}.lora_E": mask for old, mask in masks if old in new_name}
        elif field.endswith("_pattern") and isinstance(entries, dict):
            patterns = PatternMap(entries, f"{stated.label}: {field}")
            found = {new: patterns.get(old, None) for new, old in origin.items()}
            values[field] = exact_patterns({k: v for k, v in found.items() if v is not None}, origin)
    return values
