"""Placements: which rows of which stored tensor an update changes, and in which orientation."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.kinds.rows import Scattered, mixes_rows, rows_of
from adapterctl.adapters.update import CURRENT_ORIENTATION, Lora, ParameterLora, Update
from adapterctl.architectures.language.conversions import Assembled
from adapterctl.architectures.language.experts import experts_of
from adapterctl.architectures.part import Part
from adapterctl.tensors import views
from adapterctl.tensors.ref import Shape, TensorRef, has_same_bytes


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
        if self._settings() != other._settings():
            return False
        pairs: list[tuple[TensorRef, TensorRef]]
        if (one := first.as_lora()) and (two := second.as_lora()) and first.is_additive:
            pairs = list(zip(one.factors(self.transposed), two.factors(other.transposed), strict=True))
        elif self.transposed == other.transposed and first.tensors().keys() == second.tensors().keys():
            pairs = list(zip(first.tensors().values(), second.tensors().values(), strict=True))
        else:
            return False
        return all(has_same_bytes(*pair) for pair in pairs)

    def _settings(self) -> tuple[object, ...]:
        update = self.update
        return self.weight, self.part, update.label, update.rank, update.alpha, update.scale


# What the Conv1D layers are called in models that transformers does not describe.
CONV1D_LAYERS = ("c_attn", "c_proj", "c_fc", "q_attn")


def is_transposed(adapter: Adapter, base: Part, module: str, update: Update, shape: Shape) -> bool | None:
    """Whether the weight is stored as [in, out], or None if nothing tells.

    peft's `fan_in_fan_out` counts least, because it holds for the last layer only.
    """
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
    others = (_shown_by_base(base, base.memory_name(other)) for other in _matrices(adapter, base))
    return None if (not stated) in others else stated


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


def _matrices(adapter: Adapter, base: Part) -> list[str]:
    """The adapter's modules that are Linear or Conv1D layers of the base."""
    return [
        module
        for module, update in adapter.updates.items()
        if update.transposed is None
        and len(base.stored_shape(base.memory_name(f"{module}.weight")) or ()) == 2
    ]


def can_scatter(update: Update, transposed: bool, assembled: Assembled) -> bool:
    """Whether each stored row's result depends on that row alone, or all rows lie together."""
    by_column = mixes_rows(update) or (transposed and not update.is_additive)
    return assembled.transposed or not (by_column or update.token_indices)


def scatter_update(
    update: Update, transposed: bool, assembled: Assembled, tensors: Mapping[str, TensorRef], expert: int = 0
) -> Iterator[tuple[str, Placement]]:
    """Place an update on each stored tensor that holds rows of the assembled weight."""
    groups: dict[tuple[str, tuple[int, int]], list[tuple[range, int]]] = defaultdict(list)
    top = 0
    for run in assembled.matrices[expert]:
        groups[run.tensor, run.part].append((run.rows, top))
        top += len(run.rows)
    for (name, part), runs in groups.items():
        height = tensors[name].shape[-1 - len(assembled.row_shape)]
        rows, first = runs[0]
        if rows == range(height) and height == top:
            yield name, Placement(update, transposed != assembled.transposed, part=part)
        elif rows == range(height) and not transposed:
            yield name, Placement(rows_of(update, first, first + height), part=part)
        else:
            shape = (height, *assembled.row_shape)
            scattered = Scattered(
                whole=update, turned=transposed, runs=tuple(runs), stored_shape=shape, sources=update.sources
            )
            yield name, Placement(scattered, part=part)


def scatter_tensor(
    tensor: TensorRef, assembled: Assembled, tensors: Mapping[str, TensorRef]
) -> dict[str, TensorRef]:
    """The stored `tensors` that change when `tensor` takes the assembled weight's place."""
    if assembled.transposed:
        return {assembled.matrices[0][0].tensor: views.transpose(tensor)}
    width = tensor.numel // (len(assembled.matrices) * assembled.height)
    # By stored tensor: where a block of rows begins there, where it begins in `tensor`, and its length.
    blocks: dict[str, list[tuple[int, int, int]]] = defaultdict(list)
    top = 0
    for run in (run for matrix in assembled.matrices for run in matrix):
        offset = tensors[run.tensor].numel // width // run.part[1] * run.part[0]
        if run.rows.step == 1:
            blocks[run.tensor].append((offset + run.rows.start, top, len(run.rows)))
        else:
            blocks[run.tensor] += [(offset + row, top + index, 1) for index, row in enumerate(run.rows)]
        top += len(run.rows)
    changed = {}
    for name, own in blocks.items():
        stored, pieces, done = tensors[name], [], 0
        for start, first, count in sorted(own):
            pieces.append(views.window(stored, done * width, ((start - done) * width,)))
            pieces.append(views.window(tensor, first * width, (count * width,)))
            done = start + count
        pieces.append(views.window(stored, done * width, (stored.numel - done * width,)))
        changed[name] = views.reshape(views.join([piece for piece in pieces if piece.numel]), stored.shape)
    return changed


def fitting_orientations(update: ParameterLora, shape: Shape) -> set[bool]:
    """Which of as it is (False) and transposed (True) fit each expert's product into `shape`."""
    if len(shape) not in (2, 3) or update.experts != (shape[0] if len(shape) == 3 else 1):
        return set()
    product = (update.b.rows, update.a.columns)
    products = {False: product, True: product[::-1]} if len(shape) == 3 else {False: product}
    return {transposed for transposed, fitted in products.items() if shape[-2:] == fitted}


def orientation(name: str, updates: Mapping[str, ParameterLora], base: Part) -> bool | None:
    """Whether the product is transposed; None if unknown. `updates` are by name in memory."""
    update, shape = updates[name], base.shape(name) or ()
    fitting = fitting_orientations(update, shape)
    if len(fitting) == 1:
        return fitting.pop()
    # Square. The layer's other parameter cannot be square too, and one peft release wrote both.
    owner = name.rpartition(".")[0]
    for other in (f"{owner}.gate_up_proj", f"{owner}.down_proj"):
        if (
            other in updates
            and len(found := fitting_orientations(updates[other], base.shape(other) or ())) == 1
        ):
            return found.pop()
    if update.peft_version is None or not keeps_file_orientation(base):
        return None
    return written_transposed(update.peft_version, base)


def keeps_file_orientation(base: Part) -> bool:
    """Whether the base's fused experts are known to lie in memory as they do in its files."""
    architecture = base.architecture
    return architecture.outline is not None and not architecture.may_turn_experts


def written_transposed(version: tuple[int, ...], base: Part) -> bool:
    outline = base.outline
    flagged = outline is not None and outline.transposed_experts
    return version < (0, 19) or flagged == (version >= CURRENT_ORIENTATION)


def expert_updates(update: ParameterLora, transposed: bool) -> Iterator[Lora]:
    """Each expert's update, in the orientation of the parameter."""
    for index in range(update.experts):
        expert = update.expert(index)
        left, right = expert.factors(transposed)
        yield replace(expert, a=right, b=left)


def parameter_placements(
    name: str, update: ParameterLora, transposed: bool, base: Part
) -> Iterator[tuple[str, Placement]]:
    """Place each expert's update on the stored tensors that hold the parameter."""
    assembled = base.assemble(name)
    separate = [] if assembled or name in base.stored else experts_of(name, base.stored_shape)
    for index, expert in enumerate(expert_updates(update, transposed)):
        if assembled:
            yield from scatter_update(expert, False, assembled, base.all_tensors, index)
            continue
        if not separate:
            yield base.stored.get(name, name), Placement(expert, part=(index, update.experts))
            continue
        height = expert.b.rows // len(separate[index])
        for position, tensor in enumerate(separate[index]):
            rows = views.take_rows(expert.b, position * height, (position + 1) * height)
            yield base.stored[tensor], Placement(replace(expert, b=rows))
