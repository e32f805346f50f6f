"""Where each of an adapter's updates and saved tensors lands in a base."""

from __future__ import annotations

import functools
import hashlib
import math
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from operator import attrgetter

from adapterctl.adapters.adapter import Adapter, Fault, SavedTensor
from adapterctl.adapters.kinds.wrappers import Scattered, mixes_rows, rows_of
from adapterctl.adapters.names import is_number, parents, pattern_of
from adapterctl.adapters.update import CURRENT_ORIENTATION, Lora, ParameterLora, Update
from adapterctl.architectures.language.conversions import Assembled
from adapterctl.architectures.language.experts import FUSED
from adapterctl.architectures.language.family import Outline
from adapterctl.architectures.language.moves import Move
from adapterctl.architectures.language.towers import is_grafted
from adapterctl.architectures.part import Part
from adapterctl.binding.loaded_names import name_trained_class
from adapterctl.dialects.peft.companions import LLAVA_NAME
from adapterctl.errors import Code
from adapterctl.tensors import BF16, F32, Shape, TensorRef, has_same_bytes, split_rows, views

_SETTINGS = attrgetter("weight", "part", "update.label", "update.rank", "update.alpha", "update.scale")


@dataclass(frozen=True)
class Placement:
    update: Update
    transposed: bool = False
    """Whether the tensor is stored as [in, out]."""
    weight: float = 1.0
    part: tuple[int, int] = (0, 1)
    """The tensor's rows are cut into `part[1]` equal parts, and the update applies to number `part[0]`."""
    shared: bool = False
    """Whether the weights that are tied to the tensor get the update too."""
    adapter: int = 0
    """Which of a merge's adapters it comes from."""

    def same_effect(self, other: Placement) -> bool:
        first, second = self.update, other.update
        if _SETTINGS(self) != _SETTINGS(other):
            return False
        pairs: list[tuple[TensorRef, TensorRef]]
        if (one := first.as_lora()) and (two := second.as_lora()) and first.is_additive:
            pairs = list(zip(one.factors(self.transposed), two.factors(other.transposed), strict=True))
        elif self.transposed == other.transposed and first.tensors().keys() == second.tensors().keys():
            pairs = list(zip(first.tensors().values(), second.tensors().values(), strict=True))
        else:
            return False
        return all(has_same_bytes(*pair) for pair in pairs)

    def on_runs(self, runs: Iterable[tuple[range, int]], shape: Shape) -> Placement:
        """The same on a tensor of `shape`, whose runs of rows each begin at some row of the whole weight."""
        whole, turned = self.update, self.transposed
        update = Scattered(
            inner=whole, turned=turned, runs=tuple(runs), stored_shape=shape, sources=whole.sources
        )
        return replace(self, update=update, transposed=False)


# What the Conv1D layers are called in models that transformers does not describe.
CONV1D_LAYERS = ("c_attn", "c_proj", "c_fc", "q_attn")


def _is_transposed(adapter: Adapter, base: Part, module: str, update: Update, shape: Shape) -> bool:
    """Whether the weight is [in, out]. `fan_in_fan_out` counts least, as it holds for the last layer only."""
    if update.transposed is not None:
        return update.transposed
    if len(shape) != 2:
        return False
    stated = bool(adapter.config.get("fan_in_fan_out"))
    shown = _shown_by_base(base, module)
    as_stored, turned = update.fits(shape), update.fits(shape[::-1])
    if not (as_stored and turned):
        # Factors that fit only the other way round are a broken adapter, unless something says they should.
        return turned and (bool(shown) or stated or not adapter.dialect.marks_layers)
    if shown is not None:
        return shown
    if not stated and not base.has_conv1d:
        return False
    weights = (base.memory_name(f"{m}.weight") for m, u in adapter.updates.items() if u.transposed is None)
    matrices = (name for name in weights if len(base.stored_shape(name) or ()) == 2)
    if (not stated) in (_shown_by_base(base, name.removesuffix(".weight")) for name in matrices):
        raise _MisfitError(Code.MIXED_LAYERS, "is square")
    return stated


def is_conv1d(base: Part, module: str) -> bool:
    """Whether a layer is a Conv1D, by the family or by the shape of its block's fused attention."""
    if (layer := base.architecture.find_layer(f"{module}.weight")) not in (None, "mixed"):
        return layer == "conv1d"
    if module.rpartition(".")[2] not in CONV1D_LAYERS:
        return False
    block = module.rpartition(".")[0].rpartition(".")[0]
    attention = base.shape(f"{block}.attn.c_attn.weight".lstrip("."))
    return attention is not None and attention[-1] == 3 * attention[0]


def _shown_by_base(base: Part, module: str) -> bool | None:
    """Whether the base shows a Conv1D. Its bias tells outputs from inputs, unless it is square."""
    if is_conv1d(base, module):
        return True
    weight, bias = (base.stored_shape(f"{module}.{part}") for part in ("weight", "bias"))
    if weight is None or bias is None or base.outline:
        return False
    return None if weight[0] == weight[-1] else bias == weight[1:]


def can_scatter(placement: Placement) -> bool:
    """Whether each stored row's result depends on that row alone."""
    update, turned = placement.update, placement.transposed
    return not (mixes_rows(update) or update.token_indices or (turned and not update.is_additive))


def _scatter_update(
    whole: Placement, assembled: Assembled, tensors: Mapping[str, TensorRef]
) -> Iterator[tuple[str, Placement]]:
    """Place an update on each stored tensor that holds rows of the assembled weight, or of its expert."""
    groups: dict[tuple[str, tuple[int, int]], list[tuple[range, int]]] = defaultdict(list)
    top = 0
    for run in assembled.matrices[whole.part[0]]:
        groups[run.tensor, run.part].append((run.rows, top))
        top += len(run.rows)
    for (name, part), runs in groups.items():
        height = tensors[name].numel // part[1] // (math.prod(assembled.row_shape) or 1)
        (rows, first), placement = runs[0], replace(whole, part=part)
        if rows == range(height) and height == top:
            yield name, replace(placement, transposed=whole.transposed != assembled.transposed)
        elif rows == range(height) and not whole.transposed:
            yield name, replace(placement, update=rows_of(whole.update, first, first + height))
        else:
            yield name, placement.on_runs(runs, (height, *assembled.row_shape))


def _fitting_orientations(update: ParameterLora, shape: Shape) -> set[bool]:
    """Which of as it is (False) and transposed (True) fit each expert's product into `shape`."""
    if len(shape) not in (2, 3) or update.experts != (shape[0] if len(shape) == 3 else 1):
        return set()
    product = (update.b.rows, update.a.columns)
    products = {False: product, True: product[::-1]} if len(shape) == 3 else {False: product}
    return {transposed for transposed, fitted in products.items() if shape[-2:] == fitted}


def _is_turned(name: str, updates: Mapping[str, ParameterLora], base: Part) -> bool:
    """Whether the product of a stack's factors is transposed. `updates` are by name in memory."""
    # If it is square, the layer's other parameter cannot be square too, and one peft release wrote both.
    owner, version = name.rpartition(".")[0], updates[name].peft_version
    for other in filter(updates.__contains__, (name, *(f"{owner}.{last}" for last in FUSED))):
        if len(fitting := _fitting_orientations(updates[other], base.shape(other) or ())) == 1:
            return fitting.pop()
    if version is None or not base.architecture.keeps_orientation:
        raise _MisfitError(Code.AMBIGUOUS_ORIENTATION, "is square")
    return written_transposed(version, base)


def written_transposed(version: tuple[int, ...], base: Part) -> bool:
    flagged = base.outline is not None and base.outline.transposed_experts
    return version < (0, 19) or flagged == (version >= CURRENT_ORIENTATION)


def expert_updates(update: ParameterLora, transposed: bool) -> Iterator[Lora]:
    """Each expert's update, in the orientation of the parameter."""
    for index in range(update.experts):
        expert = update.expert(index)
        left, right = expert.factors(transposed)
        yield replace(expert, a=right, b=left)


# The top-level modules that a task class adds to a backbone, for classes that transformers does not describe.
HEADS = (
    *("score", "classifier", "pre_classifier", "classification_head"),
    *("qa_outputs", "lm_head", "v_head", "pooler"),
)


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
    turned: dict[str, bool] = field(default_factory=dict)
    """For each stack of experts, by its name in memory: whether the product of its factors is transposed."""
    moves: list[Move] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)

    @property
    def trained_class(self) -> Outline | None:
        return self.base.describe(name_trained_class(self.base, self.adapter))

    def copies_of_base(self) -> set[str]:
        """The keys of the saved tensors that equal the base's own, such as an embedding that was frozen."""
        return {saved.source for name, saved in self.saved.items() if self.base.holds(name, saved.tensor)}


class _MisfitError(Exception):
    """Why one update or saved tensor does not bind: its fault's code, cause and perhaps `blames_base`."""


def bind(adapter: Adapter, base: Part, weight: float = 1.0) -> Binding:
    binding = Binding(adapter, base, weight)
    targets = {module: _name_weight(module, update, base) for module, update in adapter.updates.items()}
    wanted = {
        name: functools.partial(_resembles, saved.tensor.shape)
        for name, saved in adapter.saved.items()
        if not _is_added_head(binding, name) or base.shape(base.memory_name(name)) is not None
    } | {targets[module]: functools.partial(_may_fit, update) for module, update in adapter.updates.items()}
    found = base.find(wanted)
    binding.moves, binding.faults = found.moves, found.faults
    for name, saved in adapter.saved.items():
        try:
            binding.names[name] = _bind_saved(binding, name, saved, found.names.get(name, ""))
        except _MisfitError as error:
            binding.faults.append(Fault(error.args[0], name, *error.args[1:]))

    bound: dict[str, str] = {}
    parameters = {found.names[name]: u for name, u in adapter.parameters().items() if name in found.names}
    for module, update in adapter.updates.items():
        try:
            if (target := found.names.get(targets[module]) or binding.names.get(targets[module])) is None:
                raise _explain_absence(base, targets[module], update.shape)
            if fused := update.as_parameter():
                _bind_parameter(binding, target, ChainMap({target: fused}, parameters))
            else:
                _bind_update(binding, target, update)
                target = target.removesuffix(".weight")
            if (other := bound.setdefault(target, module)) != module:
                raise _MisfitError(Code.COLLISION, f"and {other}")
            binding.names[module] = target
        except _MisfitError as error:
            binding.faults.append(Fault(error.args[0], module, *error.args[1:]))
    return binding


def _name_weight(module: str, update: Update, base: Part) -> str:
    may_be_bare = update.as_dense() or module.endswith("text_projection")  # As OpenCLIP stores it.
    is_bare = update.as_parameter() or (may_be_bare and module in base.stored)
    return module if is_bare else f"{module}.weight"


def _explain_absence(base: Part, name: str, shape: Shape) -> _MisfitError:
    """Only a missing layer or size blames the base."""
    name, cause = base.memory_name(name), "is not in the base"
    layers = [module for module in parents(name) if is_number(module.rpartition(".")[2])]
    lacks_layer = pattern_of(name) in base.patterns and not base.modules.issuperset(layers)
    lacks_sizes = len(shape) > 1 and base.sizes.isdisjoint(shape[:2])
    if base.model_type and base.outline is None:
        cause += f", and transformers does not say how a {base.model_type} model renames its tensors"
    return _MisfitError(Code.UNMATCHED, cause, lacks_layer or lacks_sizes)


def _explain_shape(verb: str, own: Shape, stored: Shape, may_blame_base: bool = True) -> _MisfitError:
    """Shapes that differ only in their order are another layout, and not another base."""
    cause = f"{verb} {list(own)}, and the base's is {list(stored)}"
    return _MisfitError(Code.SHAPE_MISMATCH, cause, may_blame_base and math.prod(own) != math.prod(stored))


def is_head(name: str) -> bool:
    return name.partition(".")[0] in HEADS


def _is_added_head(binding: Binding, name: str) -> bool:
    """Whether the class that was trained reads this tensor, even from a base that has none like it."""
    if is_head(name):
        return True
    if not (outline := binding.trained_class) or not outline.find_layer(name.rpartition(".")[0]):
        return False
    return binding.base.patterns.isdisjoint(map(pattern_of, (name, name.removeprefix(f"{outline.prefix}."))))


def _resembles(saved: Shape, stored: Shape) -> bool:
    """Whether two shapes are equal but for the vocabulary."""
    return saved == stored or (len(saved) == 2 and saved[1:] == stored[1:])


def _may_fit(update: Update, shape: Shape) -> bool:
    return update.fits(shape) or update.fits(shape[::-1]) or update.as_parameter() is not None


def _bind_saved(binding: Binding, name: str, saved: SavedTensor, target: str) -> str:
    """Bind a saved tensor, and give its name in the base. `target` is empty if it was not found there."""
    base, shape = binding.base, saved.tensor.shape
    pieces = base.assemble(target)
    if pieces and pieces.shape == shape and (pieces.is_stack or base.architecture.assemble(target)):
        current = ChainMap({stored: own.tensor for stored, own in binding.saved.items()}, base.all_tensors)
        for stored, piece in pieces.scatter(saved.tensor, current).items():
            binding.saved[stored] = replace(saved, tensor=piece)
        return target
    if target in base.stored:
        stored = base.stored[target]
        if saved.role == "base":
            saved = replace(saved, tensor=_update_table(base, stored, saved.tensor))
        before, after = base.all_tensors[stored].shape, saved.tensor.shape
        if before != after and not (
            before[1:] == after[1:] and (is_head(target) or base.has_token_rows(stored))
        ):
            raise _explain_shape("is", after, before)
    elif _may_be_new(binding, name, saved):
        target = stored = name
    else:
        raise _explain_absence(base, name, shape)
    if stored in binding.saved:
        binding.faults.append(Fault(Code.COLLISION, saved.source, f"and {binding.saved[stored].source}"))
    binding.saved[stored] = saved
    return target


def _may_be_new(binding: Binding, name: str, saved: SavedTensor) -> bool:
    grafted = saved.companion == LLAVA_NAME and is_grafted(name, binding.base.stored)
    return grafted or _is_added_head(binding, name) or (".pooler." in name and not saved.companion)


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


def _bind_parameter(binding: Binding, target: str, updates: Mapping[str, ParameterLora]) -> None:
    base, update = binding.base, updates[target]
    shape = base.shape(target) or binding.saved[target].tensor.shape
    if not _fitting_orientations(update, shape):
        product = (update.experts, update.b.rows, update.a.columns)
        raise _explain_shape("updates a parameter of", product, shape)
    transposed = len(shape) == 3 and _is_turned(target, updates, base)
    _require_floats(base.all_tensors[name] for name in base.list_stored(target))
    binding.turned[target] = transposed
    for index, expert in enumerate(expert_updates(update, transposed)):
        _place(binding, target, Placement(expert, False, binding.weight, (index, update.experts)))


def _bind_update(binding: Binding, target: str, update: Update) -> None:
    base, module = binding.base, target.removesuffix(".weight")
    bias = f"{module}.bias"
    if f"{module}.in_proj_weight" in base.stored:
        target, bias = f"{module}.in_proj_weight", f"{module}.in_proj_bias"
    stored = base.stored.get(target, target)
    if pieces := base.assemble(target):
        _require_floats(base.all_tensors[run.tensor] for run in pieces.runs)
        shape, transposed = pieces.shape, bool(update.transposed)
    else:
        shape = _settle_weight(binding, stored, update).shape
        transposed = _is_transposed(binding.adapter, base, module, update, shape)
    if not update.fits(shape[::-1] if transposed else shape):
        # IA3 scales each input of a grouped convolution, whose weight lists those of one group.
        is_grouped = not update.states_whole_shape and len(shape) > 2
        expected = update.shape[::-1] if update.transposed else update.shape
        raise _explain_shape("updates a weight of", expected, shape, not is_grouped)
    has_bias = bool(base.list_stored(bias)) or bias in binding.saved
    if update.needs_bias and not has_bias:
        raise _MisfitError(Code.MISSING_BIAS, "has a lora_bias, and the base's layer has no bias for it")
    # peft passes trainable tokens on from the input embedding, and from no other of the tied layers.
    shared = base.architecture.is_input_embedding(stored) and (
        update.token_indices is not None or binding.adapter.table_for_head is not None
    )
    _place(binding, target, Placement(update, transposed, binding.weight, shared=shared))
    if has_bias and (on_bias := update.on_bias()):
        _place(binding, bias, Placement(on_bias, False, binding.weight))


def _settle_weight(binding: Binding, stored: str, update: Update) -> TensorRef:
    """Give the values that an update goes onto: saved ones, or the base's with rows for added tokens."""
    tied = map(binding.saved.get, binding.base.list_tied(stored))
    saved = binding.saved.get(stored) or next((one for one in tied if one and one.role == "base"), None)
    tensor = saved.tensor if saved else binding.base.all_tensors[stored]
    _require_floats([tensor])
    added = sorted(index - tensor.rows for index in update.token_indices or () if index >= tensor.rows)
    if added and added == list(range(len(added))) and saved is None and binding.weight == 1:
        tensor = views.join([tensor, views.zeros(tensor.dtype, (len(added), *tensor.shape[1:]))])
        binding.saved[stored] = SavedTensor(tensor, update.sources[0], "base")
    return tensor


def _require_floats(tensors: Iterable[TensorRef]) -> None:
    for tensor in tensors:
        if not tensor.dtype.is_float:
            cause = f"is {tensor.dtype.name} in the base, in a storage format that is not known"
            raise _MisfitError(Code.QUANTIZED_BASE, cause)


def _place(binding: Binding, name: str, placement: Placement) -> None:
    """Put a placement on a tensor in memory, which the files may hold in pieces."""
    base, update = binding.base, placement.update
    if not (pieces := base.assemble(name)):
        binding.placements.append((base.stored.get(name, name), placement))
        return
    scattered = list(_scatter_update(placement, pieces, base.all_tensors))
    if not can_scatter(placement) and any(own.update is not update for _, own in scattered):
        cause = f"is {update.label} on a weight that the base stores in pieces"
        raise _MisfitError(Code.NOT_MERGEABLE, cause)
    binding.placements += scattered
