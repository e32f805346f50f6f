"""Between a base's tensors in its files and in memory, where transformers renames, fuses and splits them."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import core_model_loading as conversion
from transformers.conversion_mapping import get_model_conversion_mapping

from adapterctl.errors import Code, UnsupportedError
from adapterctl.integrations.model_engine.memory import Values
from adapterctl.tensors.ref import Shape, TensorRef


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
