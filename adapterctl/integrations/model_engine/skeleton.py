"""A transformers model without its weights, which takes no memory at any size.

Each weight is a blank: the right shape, and one shared NaN. peft sees an ordinary float32 model, and
should it ever read a weight that was not put in first, the result is not finite and is refused.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
import transformers

from adapterctl.adapters.adapter import AUTO_CLASSES, Adapter
from adapterctl.adapters.names import parents
from adapterctl.architectures.part import Part
from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.integrations.loading import Loading, load_config
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.tensors.ref import Shape

_OTHER_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModel")


def make_blank(shape: Shape) -> torch.Tensor:
    return torch.full((), torch.nan, dtype=torch.float32).expand(shape)


class _Weight(torch.nn.Parameter):  # type: ignore[misc]
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """peft copies the modules that it saves whole, and a copy of a blank would have its full size."""
        return _Weight(self.data) if self.dim() and not any(self.stride()) else super().__deepcopy__(memo)


def build_skeleton(base: Part, adapter: Adapter, keys: Collection[str], trust_remote_code: bool) -> Any:
    """The class that the adapter was trained on: the first that has a layer for each of `keys`."""
    config = _read_config(base, trust_remote_code)
    best, most, failure = None, -1, f"{MODEL_CONFIG} names no class that it has"
    for model_class in _list_classes(base, adapter, config, trust_remote_code):
        try:
            model = _build_model(model_class, config, trust_remote_code)
        except Exception as error:
            failure = failure if best or "Unrecognized" in str(error) else str(error).partition("\n")[0]
            continue
        layers = {name.rpartition(".")[0] for name in model.state_dict()}
        fitting = sum(not layers.isdisjoint(parents(key)) for key in keys)
        if fitting > most:
            best, most = model, fitting
        if most == len(keys):
            break
    if best is None:
        raise InputError(
            f"transformers cannot build {base.label}: {failure}",
            code=Code.CANNOT_LOAD,
            hint=f"Check its {MODEL_CONFIG}, or upgrade transformers.",
        )
    return best


def fill_with_blanks(model: Any, shapes: Mapping[str, Shape]) -> None:
    """`shapes` overrule the config, which knows nothing of a vocabulary or a head that training resized."""
    weights: dict[tuple[int, Shape], _Weight] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        path, _, attribute = name.rpartition(".")
        module, shape = model.get_submodule(path), shapes.get(name, tuple(tensor.shape))
        if isinstance(tensor, torch.nn.Parameter):  # Tied ones stay tied.
            setattr(module, attribute, weights.setdefault((id(tensor), shape), _Weight(make_blank(shape))))
        else:
            setattr(module, attribute, make_blank(shape))
        if attribute == "weight" and isinstance(module, torch.nn.Embedding):
            module.num_embeddings = shape[0]
        elif attribute == "weight" and isinstance(module, torch.nn.Linear):
            module.out_features = shape[0]


def _read_config(base: Part, trust_remote_code: bool) -> Any:
    folder = base.checkpoint.folder
    if not base.model_type or folder is None:
        raise UnsupportedError(
            f"--engine model needs a transformers model, and {base.label} states no model_type",
            code=Code.NO_CONFIG,
            hint="Pass the model's folder, with its config.json, as --base.",
        )
    if base.config.get("auto_map") and (
        trust_remote_code or base.model_type not in transformers.CONFIG_MAPPING
    ):
        source = folder.path or folder.label
        return load_config(source, Loading(revision=folder.commit, trust_remote_code=trust_remote_code))
    try:
        return transformers.CONFIG_MAPPING[base.model_type].from_dict(copy.deepcopy(base.config))
    except Exception as error:
        cause = f"it has no model of the type {base.model_type}" if isinstance(error, KeyError) else error
        raise InputError(
            f"transformers cannot build {base.label}: {cause}",
            code=Code.CANNOT_LOAD,
            hint=f"Check its {MODEL_CONFIG}, or upgrade transformers.",
        ) from error


def _list_classes(base: Part, adapter: Adapter, config: Any, trust_remote_code: bool) -> Iterator[Any]:
    mapped = adapter.config.get("auto_mapping")
    names = [
        mapped.get("base_model_class") if isinstance(mapped, dict) else None,
        AUTO_CLASSES.get(adapter.config.get("task_type") or ""),
        *(config.architectures or ()),
        *(base.config.get("auto_map") or () if trust_remote_code else ()),
        *_OTHER_CLASSES,
    ]
    for name in dict.fromkeys(name for name in names if isinstance(name, str)):
        found = getattr(transformers, name, None)
        if found and (name.startswith("AutoModel") or getattr(found, "config_class", None) is type(config)):
            yield found


def _build_model(model_class: Any, config: Any, trust_remote_code: bool) -> Any:
    settings = {"dtype": torch.float32, "attn_implementation": "eager"}
    with torch.device("meta"):
        if model_class.__name__.startswith("AutoModel"):
            return model_class.from_config(
                copy.deepcopy(config), trust_remote_code=trust_remote_code, **settings
            )
        return model_class._from_config(copy.deepcopy(config), **settings)
