"""Descriptions of model classes, which transformers builds without weights for the purpose.

The answers are JSON values, which `make describe` stores for every type that transformers ships.
"""

import contextlib
import copy
import inspect
import logging
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, get_model_conversion_mapping
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import base as quantizers
from transformers.quantizers.quantizers_utils import should_convert_module

from adapterctl.adapters.names import parents, pattern_of

_FLAG = "tie_word_embeddings"
_LABELS = 37  # No other size of a model is likely to be this one.


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


@_quietly()
def make_config(values: dict[str, Any], code_source: str | None = None, revision: str | None = None) -> Any:
    """Make transformers' config object. With `code_source`, the model's own code is run."""
    if code_source:
        return transformers.AutoConfig.from_pretrained(code_source, revision=revision, trust_remote_code=True)
    return transformers.CONFIG_MAPPING[values["model_type"]].from_dict(copy.deepcopy(values))


def list_tasks(config: Any) -> dict[str, str]:
    """The class that each of the Auto classes picks, by the Auto class's name."""
    if not type(config).__module__.startswith("transformers."):
        own = getattr(config, "auto_map", None) or {}
        return {name: path.rpartition(".")[2] for name, path in own.items() if name.startswith("AutoModel")}
    tasks = {}
    for name, auto in vars(modeling_auto).items():
        table = getattr(getattr(auto, "_model_mapping", None), "_model_mapping", {})
        if name.startswith("AutoModel") and (found := table.get(config.model_type)):
            tasks[name] = found if isinstance(found, str) else found[0]
    return tasks


@_quietly()
def describe_class(config: Any, class_name: str, is_exact: bool = True) -> dict[str, Any]:
    """Describe a class for this very config if `is_exact`, and otherwise for any of its type."""
    try:
        tied = build_class(config, class_name, is_tied=True)
    except AttributeError:  # A part of another type may lack the weight that the class would tie.
        tied = build_class(config, class_name, is_tied=False)
    model = build_class(config, class_name, is_tied=False) if _list_ties(tied) else tied
    ties, lasting = _list_ties(tied), _list_ties(model)
    transforms = get_model_conversion_mapping(model, add_legacy=is_exact)
    may_be_tied = not is_exact or any(getattr(part, _FLAG, False) for part in list_configs(config))

    description = {
        "prefix": model.base_model_prefix,
        "layers": _list_layers(model, tied if may_be_tied else model, is_exact),
        "namesakes": _list_namesakes(model),
        "rules": [_describe_rule(transform, model, is_exact) for transform in transforms],
        "peft_renames": get_checkpoint_conversion_mapping(model.config.model_type) is not None,
        "ties": ties,
        "lasting_ties": lasting,
        "saved_as": _list_saved_names(model, [name for tie in ties for name in tie]),
        "keeps_tie_flag": ties != [] and _must_keep_flag(tied, model),
        "embedding": _name_of(model, "get_input_embeddings"),
        "head": _name_of(model, "get_output_embeddings"),
        "labels": _find_label_layer(model),
        "transposed_experts": any(getattr(module, "is_transposed", False) for module in model.modules()),
    }
    has_own_ties = any("_tied_weights_keys" in vars(module) for module in tied.modules())
    description["follows_config"] = not is_exact and (
        has_own_ties
        or any(pattern_of(name) != name for tie in ties for name in tie)
        or not all(map(_is_storable, transforms))
    )
    return {field: value for field, value in description.items() if value or field == "layers"}


def describe_common_rules() -> list[dict[str, Any]]:
    """Describe the rules that transformers applies to every class, after its own."""
    return [_describe_rule(one, None, is_exact=False) for one in get_checkpoint_conversion_mapping("legacy")]


def list_configs(config: Any) -> Iterator[Any]:
    yield config
    for value in vars(config).values():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from list_configs(value)


@_quietly()
def build_class(config: Any, class_name: str, is_tied: bool) -> Any:
    """Build a class for this very config, without weights."""
    config = copy.deepcopy(config)
    is_own_code = not type(config).__module__.startswith("transformers.")
    autos = [auto for auto, name in list_tasks(config).items() if name == class_name]
    for part in list_configs(config):
        if hasattr(part, _FLAG):
            setattr(part, _FLAG, is_tied)
        if any(auto.endswith("Classification") for auto in autos):
            part.num_labels = _LABELS
    with torch.device("meta"):
        if is_own_code:
            return getattr(transformers, autos[0]).from_config(config, trust_remote_code=True)
        model_class = getattr(transformers, class_name)
        # Some classes, such as an omni model's thinker, are built from a part of the config.
        own = next((part for part in list_configs(config) if type(part) is model_class.config_class), config)
        return model_class._from_config(own)


def _list_ties(model: Any) -> list[list[str]]:
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(name)
    return [group for group in names.values() if len(group) > 1]


def _must_keep_flag(tied: Any, untied: Any) -> bool:
    """Whether the flag means more than the tie, or cannot be turned off."""
    if _FLAG in inspect.getsource(type(tied).forward):
        return True
    try:
        configs = [list(list_configs(type(m.config).from_dict(m.config.to_dict()))) for m in (tied, untied)]
    except Exception:
        return True
    return any(
        getattr(off, _FLAG, False) or any(_flags(on)[name] != value for name, value in _flags(off).items())
        for on, off in zip(*configs, strict=True)
    )


def _flags(config: Any) -> dict[str, bool]:
    return {name: value for name, value in vars(config).items() if isinstance(value, bool) and name != _FLAG}


def _list_layers(model: Any, tied: Any, is_exact: bool) -> dict[str, list[str]]:
    """The modules that hold tensors, by what a loader makes of them."""
    unquantized = [*quantizers.get_keys_to_not_convert(model), *(model._keep_in_fp32_modules or ())]
    unquantized += quantizers.get_keys_to_not_convert(tied)  # It skips the last weight, which a tie changes.
    patches = quantizers.MODULES_TO_PATCH_FOR_QUANTIZATION
    classes = defaultdict(set)
    owners = {name.rpartition(".")[0] for name in model.state_dict()}
    for name, module in model.named_modules(remove_duplicate=False):
        if name not in owners:
            continue
        if type(module) is torch.nn.Linear:
            found = "linear" if should_convert_module(name, unquantized) else "wide"
        elif isinstance(module, Conv1D):
            found = "conv1d"
        elif isinstance(module, torch.nn.Linear):
            found = "grouped" if "GroupedLinear" in type(module).__name__ else "wide"
        elif isinstance(module, torch.nn.Embedding):
            found = "embedding"
        elif "bitsandbytes" in patches.get(type(module).__name__, {}).get("quantization_methods", ()):
            found = "separable experts"
        else:
            found = "experts" if name.endswith(".experts") else "other"
        classes[name if is_exact else pattern_of(name)].add(found)
    layers = defaultdict(list)
    for name, kinds in classes.items():
        layers[kinds.pop() if len(kinds) == 1 else "mixed"].append(name)
    return dict(layers)


def _list_namesakes(model: Any) -> list[str]:
    tensors = model.state_dict()
    owners = {module for name in tensors for module in parents(name)}
    endings = {name.split(".")[-2] for name, one in tensors.items() if ".weight" in name and one.ndim > 1}
    empty = (name for name, _ in model.named_modules(remove_duplicate=False) if name not in owners)
    return sorted({one for one in map(pattern_of, empty) if one.rpartition(".")[2] in endings})


def _is_storable(transform: Any) -> bool:
    """Whether a regular expression and its operations' settings say all that it does."""
    is_plain = type(transform).rename_source_key is loading.WeightTransform.rename_source_key
    return is_plain and all(type(op).__name__ != "Split" for op in getattr(transform, "operations", ()))


def _describe_rule(transform: Any, model: Any, is_exact: bool) -> dict[str, Any]:
    rule: dict[str, Any] = {"targets": transform.target_patterns}
    if is_exact:

        def rename(name: str) -> tuple[str, int | None]:
            renamed, source = transform.rename_source_key(name)
            return renamed, None if source is None else transform.source_patterns.index(source)

        rule |= {"rename": rename, "count_rows": lambda name: len(model.get_parameter(name))}
    else:
        rule["pattern"] = transform.compiled_sources.pattern
        if (scope := transform.scope_prefix) is not None:
            outer, inner = (f"{part}." if part else "" for part in (transform.base_model_prefix, scope))
            rule["scopes"] = [outer + inner, inner]
    if operations := getattr(transform, "operations", None):
        rule["operations"] = [{"name": type(one).__name__, **vars(one)} for one in operations]
    return rule


def _list_saved_names(model: Any, names: list[str]) -> dict[str, str]:
    """Where `save_pretrained` gives one of these tensors another name than it has in memory."""
    saved = {}
    for name in names:
        with contextlib.suppress(Exception):  # A tensor that is converted along with others.
            (saved[name],) = loading.revert_weight_conversion(model, {name: model.get_parameter(name)})
    return {name: other for name, other in saved.items() if other != name}


def _name_of(model: Any, getter: str) -> str | None:
    try:
        wanted = getattr(model, getter)()
    except (NotImplementedError, AttributeError):
        return None
    return next((name for name, module in model.named_modules() if module is wanted), None)


def _find_label_layer(model: Any) -> str | None:
    linear = ((name, one) for name, one in model.named_modules() if isinstance(one, torch.nn.Linear))
    return next((name for name, layer in linear if layer.out_features == _LABELS), None)
