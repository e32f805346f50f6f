"""A tuned model's tensors in pairs with its base's, and which of them LoRA can update."""

import re
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from adapterctl.adapters.names import is_under, layer_of
from adapterctl.architectures.language.moves import side_of
from adapterctl.architectures.part import Part
from adapterctl.binding.bind import is_conv1d, is_head
from adapterctl.binding.loaded_names import LoadedNames
from adapterctl.errors import Code, InputError
from adapterctl.tensors import Shape, TensorRef, has_same_bytes
from adapterctl.text import counted

Layer = Literal["linear", "conv1d", "embedding", "other"]

# Names alone must tell a layer's class. These may be no Linear, and saving them whole is right for any class.
_DOUBTFUL = re.compile(
    r"(^|\.)(\w*(emb|pos|bias|token|quer(y_|ies))\w*|wpe|wte|shared|gate|router)$|patch_embed"
)


@dataclass
class Pair:
    name: str
    """The tensor's name in memory, where peft looks for it."""
    source: str
    """Its name in the tuned model's files."""
    tuned: TensorRef
    base: TensorRef | None
    layer: Layer
    is_table: bool
    """Whether it is the token embedding or the head over the vocabulary."""
    was_tied: bool = False
    """Whether the base shares it among several names."""
    tied_to: str | None = None
    """The first of those names, if the tuned model still shares it with that one."""


@dataclass
class Comparison:
    pairs: list[Pair] = field(default_factory=list)
    only_tuned: list[str] = field(default_factory=list)
    only_base: list[str] = field(default_factory=list)
    modules: frozenset[str] = frozenset()
    """All of the tuned model's."""
    model_class: str | None = None


def compare(tuned: Part, base: Part) -> Comparison:
    loaded = LoadedNames(tuned)
    head = f"{tuned.architecture.head}.weight"
    # A tied head that the files lack counts only if the class predicts tokens.
    has_head = re.search(r"LM|Generation|PreTraining|^$", loaded.model_class or "")
    names = {n: s for n, s in tuned.stored.items() if s in tuned.tensors or n != head or has_head}
    found = base.find({n: partial(_resembles, tuned.all_tensors[s].shape) for n, s in names.items()}).names
    matched = {name: base.stored[other] for name, other in found.items() if other in base.stored}

    result = Comparison(modules=loaded.modules, model_class=loaded.model_class)
    by_base_name = {}
    for name, stored in names.items():
        tensor = tuned.all_tensors[stored]
        if name not in matched and not is_added_head(name):
            result.only_tuned.append(stored)
            continue
        original = base.all_tensors[matched[name]] if name in matched else None
        is_tied = stored.endswith(".weight") and len(tuned.list_tied(stored)) > 1
        is_table = is_tied or stored == tuned.embedding or name == head
        layer: Layer = "embedding" if is_table and name != head else _layer(tuned, name, tensor, is_table)
        result.pairs.append(Pair(loaded.tensor(name), stored, tensor, original, layer, is_table))
        by_base_name[matched.get(name)] = result.pairs[-1]
    result.only_base = [name for name in base.tensors if name not in by_base_name]
    _require_same_architecture(result, tuned, base)
    _mark_ties(by_base_name, base)
    return result


def is_added_head(name: str) -> bool:
    return is_head(name) or ".pooler." in name


def _resembles(own: Shape, other: Shape) -> bool:
    return own[1:] == other[1:]


def _layer(base: Part, name: str, tensor: TensorRef, is_table: bool) -> Layer:
    module, _, last = name.rpartition(".")
    known = base.architecture.find_layer(name)
    is_doubtful = _DOUBTFUL.search(module) and known not in ("linear", "wide", "conv1d")
    is_doubtful = is_doubtful or (len(tensor.shape) == 2 and known in ("embedding", "other", "grouped"))
    if last != "weight" or not tensor.dtype.is_float or (is_doubtful and not is_table):
        return "other"
    is_idle = base.is_torch_attention(module.rpartition(".")[0])
    if is_idle or len(tensor.shape) not in (2, 4) or min(tensor.shape[:2]) < 2:
        return "other"
    return "conv1d" if len(tensor.shape) == 2 and is_conv1d(base, module) else "linear"


def _require_same_architecture(result: Comparison, tuned: Part, base: Part) -> None:
    tables = {pair.name.rpartition(".")[0] for pair in result.pairs if pair.is_table}
    problems = [
        f"{pair.source} is {list(pair.tuned.shape)}, and {list(pair.base.shape)} in the base"
        for pair in result.pairs
        if pair.base is not None and not _may_become(pair.base.shape, pair, tables)
    ]
    # A model with more or fewer layers differs by more than any adapter can express.
    problems += [
        f"{name} is only in {model.label}"
        for model, names in ((tuned, result.only_tuned), (base, result.only_base))
        for name in names
        if layer_of(name) is not None and name.endswith(".weight") and side_of(name) != "tower"
    ]
    if problems or not any(pair.base for pair in result.pairs):
        raise InputError(
            f"{tuned.label} and {base.label} are not the same architecture: "
            f"{counted(len(problems or result.only_tuned), 'tensor')} without a counterpart",
            code=Code.SHAPE_MISMATCH,
            details=problems or result.only_tuned,
            hint="Pass the model that it was tuned from with --base.",
        )


def _may_become(shape: Shape, pair: Pair, tables: set[str]) -> bool:
    """Whether tuning can give the pair's shape to a tensor of `shape`. Heads and tables may change rows."""
    if shape == pair.tuned.shape or pair.name == "final_logits_bias":
        return True
    is_resizable = is_added_head(pair.name) or any(is_under(m, pair.name.rpartition(".")[0]) for m in tables)
    return is_resizable and shape[1:] == pair.tuned.shape[1:]


def _mark_ties(by_base_name: dict[str | None, Pair], base: Part) -> None:
    for tie in base.ties:
        members = [name for name in tie.members if name in by_base_name]
        for name in members[1:]:
            if has_same_bytes(base.all_tensors[name], base.all_tensors[members[0]]):
                first, pair = by_base_name[members[0]], by_base_name[name]
                first.was_tied = pair.was_tied = True
                if has_same_bytes(pair.tuned, first.tuned):
                    first.tied_to = pair.tied_to = first.name
