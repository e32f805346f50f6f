"""Where each of an adapter's updates and saved tensors lands in a base."""

from __future__ import annotations

import functools
import hashlib
import math
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from adapterctl.adapters.adapter import Adapter, Fault, SavedTensor
from adapterctl.adapters.names import is_number, parents, pattern_of
from adapterctl.adapters.update import ParameterLora, Update
from adapterctl.architectures.language.conversions import Assembled
from adapterctl.architectures.language.experts import experts_of, part_for
from adapterctl.architectures.language.moves import Move
from adapterctl.architectures.language.towers import is_grafted
from adapterctl.architectures.part import Part
from adapterctl.binding.loaded_names import name_trained_class
from adapterctl.binding.placement import (
    Placement,
    can_scatter,
    fitting_orientations,
    is_transposed,
    orientation,
    parameter_placements,
    scatter_tensor,
    scatter_update,
)
from adapterctl.dialects.peft.companions import LLAVA_NAME
from adapterctl.errors import Code
from adapterctl.tensors import views
from adapterctl.tensors.dtypes import BF16, F32
from adapterctl.tensors.ref import Shape, TensorRef, split_rows

# The top-level modules that a task class adds to a backbone, for classes that transformers does not describe.
HEADS = frozenset(
    (
        *("score", "classifier", "pre_classifier", "classification_head"),
        *("qa_outputs", "lm_head", "v_head", "pooler"),
    )
)


class _Problem(NamedTuple):
    """A fault without its name."""

    code: Code
    cause: str
    blames_base: bool = False


_NO_BIAS = _Problem(Code.MISSING_BIAS, "has a lora_bias, and the base's layer has no bias to add it to")


@dataclass
class Binding:
    adapter: Adapter
    base: Part
    weight: float = 1.0
    placements: list[tuple[str, Placement]] = field(default_factory=list)
    """With each tensor's stored name."""
    saved: dict[str, SavedTensor] = field(default_factory=dict)
    """By stored name; a name that the base lacks is a new tensor."""
    names: dict[str, str] = field(default_factory=dict)
    """From each of the adapter's modules and saved tensors that bound, to its name in the base in memory."""
    moves: list[Move] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)

    def copies_of_base(self) -> set[str]:
        """The keys of the saved tensors that equal the base's own, such as an embedding that was frozen."""
        return {saved.source for name, saved in self.saved.items() if self.base.holds(name, saved.tensor)}


def bind(adapter: Adapter, base: Part, weight: float = 1.0) -> Binding:
    targets = {module: _weight_name(module, update, base) for module, update in adapter.updates.items()}
    wanted = {
        name: functools.partial(_resembles, saved.tensor.shape)
        for name, saved in adapter.saved.items()
        if not is_added_head(name, adapter, base) or base.shape(base.memory_name(name)) is not None
    } | {targets[module]: functools.partial(_may_fit, update) for module, update in adapter.updates.items()}
    found = base.find(wanted)
    binding = Binding(adapter, base, weight, moves=found.moves, faults=found.faults)

    for name, saved in adapter.saved.items():
        _bind_saved(binding, base, name, saved, found.names.get(name))
    bound: dict[str, str] = {}
    parameters = {found.names[name]: u for name, u in adapter.parameters().items() if name in found.names}
    for module, update in adapter.updates.items():
        target = found.names.get(targets[module]) or binding.names.get(targets[module])
        if target is None:
            binding.faults.append(_unmatched(module, targets[module], update.shape, base))
            continue
        if fused := update.as_parameter():
            problem = _bind_parameter(binding, base, target, ChainMap({target: fused}, parameters), weight)
        else:
            problem = _bind_update(binding, base, target, update, weight)
            target = target.removesuffix(".weight")
        if problem:
            binding.faults.append(Fault(problem.code, module, problem.cause, problem.blames_base))
        elif (other := bound.setdefault(target, module)) != module:
            binding.faults.append(Fault(Code.COLLISION, module, f"and {other}"))
        else:
            binding.names[module] = target
    return binding


def _weight_name(module: str, update: Update, base: Part) -> str:
    may_be_bare = update.as_dense() or module.endswith("text_projection")  # As OpenCLIP stores it.
    is_bare = update.as_parameter() or (may_be_bare and module in base.stored)
    return module if is_bare else f"{module}.weight"


def _unmatched(name: str, tensor: str, shape: Shape, base: Part) -> Fault:
    """The fault for a name that the base lacks. Only a missing layer or size blames the base."""
    tensor = base.memory_name(tensor)
    layers = [module for module in parents(tensor) if is_number(module.rpartition(".")[2])]
    lacks_layer = pattern_of(tensor) in base.patterns and not base.modules.issuperset(layers)
    lacks_sizes = len(shape) > 1 and base.sizes.isdisjoint(shape[:2])
    cause = "is not in the base"
    if base.model_type and base.outline is None:
        cause += f", and transformers does not say how a {base.model_type} model renames its tensors"
    return Fault(Code.UNMATCHED, name, cause, lacks_layer or lacks_sizes)


def _has_other_sizes(own: Shape, stored: Shape) -> bool:
    """Whether two shapes differ by more than their order, which is only another layout."""
    return math.prod(own) != math.prod(stored)


def _is_head(name: str) -> bool:
    return name.partition(".")[0] in HEADS


def is_added_head(name: str, adapter: Adapter, base: Part) -> bool:
    """Whether the class that was trained reads this tensor, even from a base that has none like it."""
    if _is_head(name):
        return True
    trained = name_trained_class(base, adapter)
    outline = trained and base.architecture.family.describe(trained)
    if not outline or not outline.find_layer(name.rpartition(".")[0]):
        return False
    return not any(
        pattern_of(own) in base.patterns for own in (name, name.removeprefix(f"{outline.prefix}."))
    )


def _resembles(saved: Shape, stored: Shape) -> bool:
    """Whether two shapes are equal but for the vocabulary."""
    return saved == stored or (len(saved) == 2 and saved[1:] == stored[1:])


def _may_fit(update: Update, shape: Shape) -> bool:
    return update.fits(shape) or update.fits(shape[::-1]) or update.as_parameter() is not None


def _bind_saved(binding: Binding, base: Part, name: str, saved: SavedTensor, target: str | None) -> None:
    if target and (pieces := _cut_saved(binding, base, target, saved.tensor)):
        binding.saved |= {stored: replace(saved, tensor=piece) for stored, piece in pieces.items()}
        binding.names[name] = target
        return
    if target not in base.stored:
        grafted = saved.companion == LLAVA_NAME and is_grafted(name, base.stored)
        is_head = is_added_head(name, binding.adapter, base)
        if not (grafted or is_head or (".pooler." in name and not saved.companion)):
            binding.faults.append(_unmatched(name, name, saved.tensor.shape, base))
            return
        target = stored = name
    else:
        stored = base.stored[target]
        if saved.role == "base":
            saved = replace(saved, tensor=_update_table(base, stored, saved.tensor))
        before, after = base.all_tensors[stored].shape, saved.tensor.shape
        if before != after and not (_may_change_rows(base, stored) and before[1:] == after[1:]):
            cause = f"is {list(after)}, and {list(before)} in the base"
            binding.faults.append(Fault(Code.SHAPE_MISMATCH, name, cause, _has_other_sizes(after, before)))
            return
    if stored in binding.saved:
        binding.faults.append(Fault(Code.COLLISION, saved.source, f"and {binding.saved[stored].source}"))
    binding.saved[stored] = saved
    binding.names[name] = target


def _update_table(base: Part, stored: str, saved: TensorRef) -> TensorRef:
    """Bring a frozen copy of a table up to date, so that it undoes no merge since it was saved."""
    own = base.all_tensors[stored]
    if not base.earlier_tables or not base.is_table(stored) or saved.shape[1:] != own.shape[1:]:
        return saved
    if base.earlier_tables.get(hash_table(saved, saved.rows)) == saved.rows <= own.rows:
        return own
    if saved.rows > own.rows and hash_table(saved, own.rows) in base.earlier_tables:
        added = views.take_rows(saved, own.rows, saved.rows)
        return views.join([views.cast(own, F32), views.cast(added, F32)])
    return saved


def hash_table(table: TensorRef, rows: int) -> str:
    """Hash a table's first rows as bfloat16, so that the type in which training loaded it does not count."""
    narrow, digest = views.cast(table, BF16), hashlib.sha256()
    for start, stop in split_rows(rows, table.columns):
        digest.update(narrow.read(2 * start * table.columns, 2 * (stop - start) * table.columns))
    return f"sha256:{digest.hexdigest()}"


def _cut_saved(binding: Binding, base: Part, target: str, tensor: TensorRef) -> dict[str, TensorRef]:
    """The stored tensors that take the values of `tensor`, if the files hold `target` in pieces."""
    if base.shape(target) != tensor.shape:
        return {}
    if assembled := base.assemble(target):
        current = ChainMap({stored: own.tensor for stored, own in binding.saved.items()}, base.all_tensors)
        return scatter_tensor(tensor, assembled, current)
    experts = [] if target in base.stored else experts_of(target, base.stored_shape)
    separate = {base.stored[name]: base.all_tensors[base.stored[name]] for names in experts for name in names}
    return {
        name: views.window(tensor, n * own.numel, own.shape) for n, (name, own) in enumerate(separate.items())
    }


def _may_change_rows(base: Part, stored: str) -> bool:
    name = base.memory_name(stored)
    return (
        _is_head(name)
        or name.rpartition(".")[0] == base.architecture.head
        or any(stored in tie.members for tie in base.ties)
        or stored in base.architecture.embeddings
    )


def _bind_parameter(
    binding: Binding, base: Part, target: str, updates: Mapping[str, ParameterLora], weight: float
) -> _Problem | None:
    update = updates[target]
    shape = base.shape(target) or binding.saved[target].tensor.shape
    if not fitting_orientations(update, shape):
        product = (update.experts, update.b.rows, update.a.columns)
        cause = f"updates a parameter of {list(product)}, and the base's is {list(shape)}"
        return _Problem(Code.SHAPE_MISMATCH, cause, _has_other_sizes(product, shape))
    transposed = orientation(target, updates, base) if len(shape) == 3 else False
    if transposed is None:
        return _Problem(Code.AMBIGUOUS_ORIENTATION, "is square")
    for stored, placement in parameter_placements(target, update, transposed, base):
        if stored in base.all_tensors and (problem := _packed(base.all_tensors[stored])):
            return problem
        binding.placements.append((stored, replace(placement, weight=weight)))
    return None


def _packed(tensor: TensorRef) -> _Problem | None:
    cause = f"is {tensor.dtype.name} in the base, in a storage format that is not known"
    return None if tensor.dtype.is_float else _Problem(Code.QUANTIZED_BASE, cause)


def _bind_update(binding: Binding, base: Part, target: str, update: Update, weight: float) -> _Problem | None:
    module = target.removesuffix(".weight")
    if assembled := base.assemble(target):
        return _bind_assembled(binding, base, module, assembled, update, weight)
    if target not in base.stored and (part := part_for(target, base.stored_shape)):
        stored = base.stored[part.tensor]
        if update.needs_bias or not update.fits(part.shape):
            return _misfit(update, part.shape)
        binding.placements.append((stored, Placement(update, part.transposed, weight, part.part)))
        return _packed(base.all_tensors[stored])
    fused = f"{module}.in_proj_weight" in base.stored
    names = (f"{module}.in_proj_weight", f"{module}.in_proj_bias") if fused else (target, f"{module}.bias")
    stored, bias = (base.stored.get(name, name) for name in names)
    return _bind_stored(binding, base, module, stored, bias, update, weight)


def _bind_stored(
    binding: Binding, base: Part, module: str, stored: str, bias: str, update: Update, weight: float
) -> _Problem | None:
    saved = _find_replacement(binding, base, stored)
    tensor = saved.tensor if saved else base.all_tensors[stored]
    if problem := _packed(tensor):
        return problem
    if saved is None and weight == 1 and (grown := _grow_table(tensor, update)):
        binding.saved[stored], tensor = SavedTensor(grown, update.sources[0], "base"), grown
    transposed = is_transposed(binding.adapter, base, module, update, tensor.shape)
    if transposed is None:
        return _Problem(Code.MIXED_LAYERS, "is square")
    if not update.fits(tensor.shape[::-1] if transposed else tensor.shape):
        return _misfit(update, tensor.shape)
    has_bias = bias in base.all_tensors or bias in binding.saved
    if update.needs_bias and not has_bias:
        return _NO_BIAS
    # peft passes trainable tokens on from the input embedding, and from no other of the tied layers.
    shared = base.architecture.is_input_embedding(stored) and (
        update.token_indices is not None or binding.adapter.table_for_head is not None
    )
    binding.placements.append((stored, Placement(update, transposed, weight, shared=shared)))
    if has_bias and (on_bias := update.on_bias()):
        binding.placements.append((bias, Placement(on_bias, False, weight)))
    return None


def _find_replacement(binding: Binding, base: Part, stored: str) -> SavedTensor | None:
    """The saved tensor in a weight's place: its own, or the base's own for a weight that is tied to it."""
    tied = (binding.saved.get(m) for tie in base.ties if stored in tie.members for m in tie.members)
    return binding.saved.get(stored) or next(
        (saved for saved in tied if saved and saved.role == "base"), None
    )


def _grow_table(table: TensorRef, update: Update) -> TensorRef | None:
    """`table` with rows for added tokens, if `update` gives every one of them its values."""
    added = sorted(index for index in update.token_indices or () if index >= table.rows)
    if not added or added != list(range(table.rows, table.rows + len(added))):
        return None
    return views.join([table, views.zeros(table.dtype, (len(added), *table.shape[1:]))])


def _bind_assembled(
    binding: Binding, base: Part, module: str, assembled: Assembled, update: Update, weight: float
) -> _Problem | None:
    transposed = bool(update.transposed)
    if not update.fits(assembled.shape[::-1] if transposed else assembled.shape):
        return _misfit(update, assembled.shape)
    if not can_scatter(update, transposed, assembled):
        return _Problem(Code.NOT_MERGEABLE, f"is {update.label} on a weight that the base stores in pieces")
    placements = list(scatter_update(update, transposed, assembled, base.all_tensors))
    bias, on_bias = f"{module}.bias", update.on_bias()
    if on_bias and (pieces := base.assemble(bias)):
        placements += scatter_update(on_bias, False, pieces, base.all_tensors)
    elif on_bias and bias in base.stored:
        placements.append((base.stored[bias], Placement(on_bias)))
    elif update.needs_bias:
        return _NO_BIAS
    binding.placements += [(stored, replace(placement, weight=weight)) for stored, placement in placements]
    return next(filter(None, (_packed(base.all_tensors[stored]) for stored, _ in placements)), None)


def _misfit(update: Update, shape: Shape) -> _Problem:
    expected = update.shape[::-1] if update.transposed else update.shape
    cause = f"updates a weight of {list(expected)}, and the base's is {list(shape)}"
    # IA3 scales each input of a grouped convolution, whose weight lists those of one group.
    is_grouped = not update.states_whole_shape and len(shape) > 2
    return _Problem(Code.SHAPE_MISMATCH, cause, _has_other_sizes(expected, shape) and not is_grouped)
