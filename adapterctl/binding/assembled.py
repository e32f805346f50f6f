"""Updates and saved tensors of a weight that the files hold in another arrangement than memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

from adapterctl.adapters.kinds.rows import Scattered, normalises_inputs, rows_of
from adapterctl.adapters.update import Update
from adapterctl.architectures.language.conversions import Assembled
from adapterctl.binding.placement import Placement
from adapterctl.tensors import views
from adapterctl.tensors.ref import TensorRef


def can_scatter(update: Update, transposed: bool, assembled: Assembled) -> bool:
    """Whether each stored row's result depends on that row alone, or all rows lie together."""
    by_column = normalises_inputs(update) or (transposed and not update.is_additive)
    return assembled.transposed or not (by_column or update.token_indices)


def scatter_update(
    update: Update, transposed: bool, assembled: Assembled, tensors: Mapping[str, TensorRef], expert: int = 0
) -> Iterator[tuple[str, Placement]]:
    """With each tensor's stored name."""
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
