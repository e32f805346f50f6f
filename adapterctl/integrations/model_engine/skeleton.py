"""A transformers model without its weights, and the way of each weight from the base's files into it.

Each weight is a blank: the right shape, and one shared NaN. peft sees an ordinary float32 model, and
should it ever read a weight that was not put in first, the result is not finite and is refused.
"""

from __future__ import annotations

import copy
import ctypes
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from transformers import core_model_loading as conversion
from transformers.conversion_mapping import get_model_conversion_mapping

from adapterctl.adapters.adapter import AUTO_CLASSES, Adapter
from adapterctl.adapters.names import parents
from adapterctl.architectures.part import Part
from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.execution.processes import Group
from adapterctl.integrations.pretrained import Loading, load_config
from adapterctl.integrations.tensors import gathered, start_deepspeed, to_torch
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.tensors import Shape, TensorRef

_OTHER_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModel")


def make_blank(shape: Shape) -> torch.Tensor:
    return torch.full((), torch.nan, dtype=torch.float32).expand(shape)


class _Weight(torch.nn.Parameter):  # type: ignore[misc]
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Share a blank. peft copies the modules that it saves whole, and a copy would have its full size."""
        return _Weight(self.data) if self.dim() and not any(self.stride()) else super().__deepcopy__(memo)


def build_skeleton(base: Part, adapter: Adapter, keys: Collection[str], trust_remote_code: bool) -> Any:
    """Build the class that the adapter was trained on: the first that has a layer for each of `keys`."""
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
        raise _explain_unbuilt(base, failure)
    return best


def _explain_unbuilt(base: Part, cause: object) -> InputError:
    hint = f"Check its {MODEL_CONFIG}, or upgrade transformers."
    return InputError(f"transformers cannot build {base.label}: {cause}", code=Code.CANNOT_LOAD, hint=hint)


def fill_with_blanks(model: Any, shapes: Mapping[str, Shape]) -> None:
    """Make each weight a blank. `shapes` overrule the config, which knows nothing of resized tables."""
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
        raise _explain_unbuilt(base, cause) from error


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


@dataclass(eq=False)
class _Group:
    """Stored tensors that become parameters together."""

    name: str
    """The first of those parameters."""
    converter: Any = None
    stored: dict[str, str | None] = field(default_factory=dict)
    """Each name, with the converter's pattern that it matches."""


class MemoryLayout:
    def __init__(self, model: Any, tensors: Mapping[str, TensorRef]) -> None:
        self._model = model
        built = model.state_dict()
        transforms = get_model_conversion_mapping(model)
        renamings = [t for t in transforms if isinstance(t, conversion.WeightRenaming)]
        converters = [t for t in transforms if isinstance(t, conversion.WeightConverter)]
        groups: dict[str, _Group] = {}
        for stored in sorted(tensors, key=conversion.dot_natural_key):
            name, pattern = conversion.rename_source_key(
                stored, renamings, converters, model.base_model_prefix, built
            )
            if name not in built and stored in built:
                name, pattern = stored, None
            if name in built and (pattern or name not in groups or stored == name):
                converter = next((c for c in converters if pattern in c.source_patterns), None)
                if not pattern or name not in groups:
                    groups[name] = _Group(name, converter)
                groups[name].stored[stored] = pattern

        self.shapes: dict[str, Shape] = {}
        """Of each parameter that the files hold."""
        self._groups: dict[str, _Group] = {}
        for group in groups.values():
            outlines = {name: torch.empty(tensors[name].shape, device="meta") for name in group.stored}
            for name, outline in self._convert(group, outlines).items():
                self.shapes[name], self._groups[name] = tuple(outline.shape), group

    def stored_names(self, parameters: Iterable[str]) -> list[str]:
        return [name for group in self._find_groups(parameters) for name in group.stored]

    def to_memory(self, parameters: Iterable[str], stored: Values) -> Values:
        """`parameters`, and those that are stored in one tensor with them."""
        groups = self._find_groups(parameters)
        return {name: value for group in groups for name, value in self._convert(group, stored).items()}

    def to_files(self, values: Values) -> Values:
        """The reverse of `to_memory`."""
        stored: Values = {}
        for group in self._find_groups(values):
            stored |= self._revert(group, {n: v for n, v in values.items() if self._groups[n] is group})
        return stored

    def _find_groups(self, parameters: Iterable[str]) -> list[_Group]:
        return list(dict.fromkeys(self._groups[name] for name in parameters))

    def _convert(self, group: _Group, stored: Values) -> Values:
        if group.converter is None:
            return {group.name: stored[next(iter(group.stored))]}
        converter = copy.deepcopy(group.converter)
        for name, pattern in group.stored.items():
            converter.add_tensor(group.name, name, pattern, stored[name])
        return self._run(converter, group.name)

    def _revert(self, group: _Group, values: Values) -> Values:
        if group.converter is None:
            return dict.fromkeys(group.stored, values[group.name])
        reverse = group.converter.reverse_transform()
        for name, value in values.items():
            first, pattern = reverse.rename_source_key(name)
            reverse.add_tensor(first, name, pattern, value)
        parts = self._run(reverse, reverse.rename_source_key(group.name)[0])
        # Renames cannot always be undone, so parts meet their names by pattern and order.
        waiting = {
            pattern: iter([n for n, p in group.stored.items() if p == pattern])
            for pattern in group.stored.values()
        }
        stored = {
            next(waiting.get(group.converter.rename_source_key(name)[1], iter(())), ""): parts[name]
            for name in sorted(parts, key=conversion.dot_natural_key)
        }
        if stored.keys() != group.stored.keys() or not _are_alike(self._convert(group, stored), values):
            raise UnsupportedError(
                f"transformers cannot turn {group.name} back into the tensors that the base stores",
                code=Code.UNSUPPORTED_LAYOUT,
                details=group.stored,
                hint="Use a copy of the base that transformers saved with save_original_format=False.",
            )
        return stored

    def _run(self, converter: Any, name: str) -> Values:
        results = converter.convert(name, model=self._model, config=self._model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


def _are_alike(first: Values, second: Values) -> bool:
    return first.keys() == second.keys() and all(
        value.shape == second[name].shape and torch.allclose(value, second[name], 0, 0, equal_nan=True)
        for name, value in first.items()
    )


Values = dict[str, torch.Tensor]


class LayerMemory:
    """Where the base's weights wait until a layer needs them. This one leaves them in their files."""

    def read(self, tensors: Mapping[str, TensorRef], keep: bool = True) -> Values:
        """Float32 copies, for a caller that wants to `keep` them."""
        _return_free_memory()
        return {name: to_torch(tensor).float() for name, tensor in tensors.items() if keep}


class PartitionedMemory(LayerMemory):
    """Weights under ZeRO-3: process 0 reads each when it is first needed, and every process holds a slice.

    All processes must read the same tensors in the same order.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._parameters: dict[TensorRef, torch.nn.Parameter] = {}
        group.barrier()
        start_deepspeed()

    def read(self, tensors: Mapping[str, TensorRef], keep: bool = True) -> Values:
        _return_free_memory()
        self._partition([t for t in dict.fromkeys(tensors.values()) if t not in self._parameters])
        # A wait inside DeepSpeed cannot be interrupted, so no process goes in until all are about to.
        self._group.barrier()
        parameters = {name: self._parameters[tensor] for name, tensor in tensors.items()}
        with gathered(parameters.values()):
            return {
                name: parameter.detach().to("cpu", torch.float32, copy=True)
                for name, parameter in parameters.items()
                if keep
            }

    def _partition(self, tensors: list[TensorRef]) -> None:
        if not tensors:
            return
        from deepspeed import zero

        layer = torch.nn.ParameterList(
            torch.nn.Parameter(self._on_first_rank(tensor), requires_grad=False) for tensor in tensors
        )
        self._group.barrier()
        zero.Init(module=layer, mem_efficient_linear=False)
        self._parameters.update(zip(tensors, layer, strict=True))

    def _on_first_rank(self, tensor: TensorRef) -> torch.Tensor:
        """The values in process 0, from which DeepSpeed broadcasts them, and room for them elsewhere."""
        if not self._group.is_first:
            return torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype.name))
        return to_torch(tensor)


def _return_free_memory() -> None:
    """Have glibc give back the hole that each freed layer leaves between the adapter's small tensors."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
