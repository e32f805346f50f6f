"""Which of a float model's weights transformers quantizes."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from adapterctl.architectures.language.architecture import Architecture
from adapterctl.architectures.part import Part
from adapterctl.errors import Code, UnsupportedError
from adapterctl.tensors import Shape

_UNDER_EXPERTS = re.compile(r"(.*\.experts)\.")


@dataclass
class Layers:
    """A model's layers by kind, under their names in memory, as a quantized model's config lists them."""

    linear: dict[str, str] = field(default_factory=dict)
    """The stored weight of each plain linear layer."""
    grouped: dict[str, str] = field(default_factory=dict)
    """That of each grouped linear layer, which only the formats that take experts have a layer for."""
    experts: dict[str, list[str]] = field(default_factory=dict)
    """The stored weights of each module of fused experts."""
    unconverted: dict[str, str] = field(default_factory=dict)
    """The stored weight of each linear layer that transformers 5 never quantizes."""
    taken_apart: list[str] = field(default_factory=list)
    """The stored weights of those that become a linear layer for each expert when bitsandbytes loads them."""
    converted: list[str] = field(default_factory=list)
    """Linear layers that the loader cuts out of another tensor, which it cannot do to packed values."""
    others: list[str] = field(default_factory=list)
    """The modules with a matrix that stays as it is: heads, embeddings and routers."""


def sort_layers(base: Part, shapes: Mapping[str, Shape]) -> Layers:
    """Sort the layers by kind. `shapes` has the model's floating-point tensors, by stored name."""
    architecture = _describe_every_matrix(base)
    layers = Layers()
    tied = (architecture.memory_name(name) for tie in architecture.ties for name in tie.members)
    kept = {f"{architecture.head}.weight", *tied}
    labels = architecture.outline and architecture.outline.labels
    _sort_converted(architecture, layers)
    for stored, shape in shapes.items():
        if len(shape) < 2 or stored in architecture.converted:
            continue
        name = architecture.memory_name(stored)
        layer, module = architecture.find_layer(name), _name_module(architecture, name)
        if layer in ("experts", "separable experts"):
            layers.experts.setdefault(module, []).append(stored)
            layers.taken_apart += [stored] if layer == "separable experts" else []
        elif len(shape) == 2 and name.endswith(".weight"):
            if layer in ("linear", "conv1d") and name not in kept and module not in (labels, "qa_outputs"):
                layers.linear[module] = stored
            elif layer == "grouped":
                layers.grouped[module] = stored
            else:
                layers.others.append(module)
                layers.unconverted |= {module: stored} if layer == "wide" and name not in kept else {}
    layers.others += [_name_module(architecture, name) for name in sorted(kept) if name.endswith(".weight")]
    return layers


def _sort_converted(architecture: Architecture, layers: Layers) -> None:
    """Add the layers that the loader makes from other tensors."""
    for name, conversion in architecture.conversions.items():
        layer, module = architecture.find_layer(name), _name_module(architecture, name)
        if layer == "experts":
            layers.experts.setdefault(module, []).extend(itertools.chain(*conversion.sources))
        elif name.endswith(".weight"):
            (layers.converted if layer == "linear" else layers.others).append(module)


def find_expert_lists(layers: Layers) -> set[str]:
    """Modules that are called `experts` and hold ordinary layers. transformers' FP8 loader mistakes them."""
    return {found[1] for module in layers.linear if (found := _UNDER_EXPERTS.match(module))}


def _name_module(architecture: Architecture, name: str) -> str:
    return architecture.add_prefix(name).rpartition(".")[0]


def _describe_every_matrix(base: Part) -> Architecture:
    """Describe the model itself, if the type's default config lacks some of its layers."""
    architecture = base.architecture
    if architecture.outline is None or not base.model_type:
        raise UnsupportedError(
            f"{base.label}: transformers does not describe {base.model_type or 'a model without a config'}, "
            "so it is not known which of its layers are quantized",
            code=Code.UNKNOWN_FAMILY,
            hint="For a model with its own code, pass --trust-remote-code. Otherwise merge in floating "
            "point, and let transformers quantize the result as it loads it.",
        )
    matrices = {name for name, one in base.tensors.items() if len(one.shape) > 1} - architecture.converted
    names = [name for name, stored in architecture.stored.items() if stored in matrices]
    if {None, "mixed"}.isdisjoint(map(architecture.find_layer, (*names, *architecture.conversions))):
        return architecture
    return architecture.as_class(architecture.outline.name, is_exact=True) or architecture
