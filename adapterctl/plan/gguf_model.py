"""A merged model's steps, from transformers' layout back to the names, layout and types of its GGUF base."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from adapterctl.adapters.kinds.rows import Scattered, Stacked
from adapterctl.adapters.update import Lora, Update
from adapterctl.architectures.language.conversions import Assembled
from adapterctl.architectures.language.gguf import (
    EMBEDDING,
    HEAD,
    USE_CONVERTER,
    Origin,
    can_have_head,
    reorder,
)
from adapterctl.architectures.part import Part
from adapterctl.binding.placement import Placement, can_scatter
from adapterctl.containers.checkpoint import Slot
from adapterctl.containers.gguf import count_values
from adapterctl.containers.gguf_header import ORIGINAL_SHAPE, Header
from adapterctl.errors import Code, UnsupportedError
from adapterctl.errors.findings import note
from adapterctl.plan.merged_model import MergedPart
from adapterctl.plan.plan import Merge, Step, copy_step
from adapterctl.quantization.codecs.gguf import BlockEncoder
from adapterctl.tensors import floats, ggml, views
from adapterctl.tensors.arrays import np
from adapterctl.tensors.dtypes import F16, F32, DType
from adapterctl.tensors.ref import Shape, TensorRef

_HEAD_NAME = "lm_head.weight"
_COMPARED_ROWS = 512
# Two 2-bit copies of one table lie closer than this, and an embedding and a separate head far beyond.
_TWIN_DISTANCE = 0.4


class Tensor(NamedTuple):
    """One tensor of the output."""

    name: str
    stored: TensorRef
    """The base's, in blocks if it is quantized."""
    values: TensorRef
    merge: Merge | None

    @property
    def is_quantized(self) -> bool:
        return ggml.count_block_values(self.stored.dtype) > 1

    @property
    def shape(self) -> Shape:
        """As the file will list it."""
        listed = count_values(self.stored.dtype, self.stored.shape)
        return (
            self.merge.source.shape if self.merge and self.merge.source.numel != math.prod(listed) else listed
        )

    def fits(self, dtype: DType) -> bool:
        """Whether it is a matrix whose rows are whole blocks of `dtype`."""
        block, source = ggml.count_block_values(dtype), self.merge.source if self.merge else self.values
        return len(self.shape) > 1 and not self.shape[-1] % block and not source.columns % block


def hide_copied_head(base: Part) -> Part:
    """Some files hold a tied head as a second copy, in another type. An update must reach both, as one."""
    header, tensors = base.checkpoint.header, base.checkpoint.tensors
    if header is None or _HEAD_NAME not in base.origins or tensors[HEAD].shape != tensors[EMBEDDING].shape:
        return base
    if header.stored[HEAD].dtype == header.stored[EMBEDDING].dtype:
        return base  # Their bytes tell.
    rows = min(_COMPARED_ROWS, tensors[HEAD].rows)
    head, table = (floats.read_floats(tensors[name], 0, rows) for name in (HEAD, EMBEDDING))
    if not np.linalg.norm(head - table) < _TWIN_DISTANCE * np.linalg.norm(head):
        return base
    kept = {name: tensor for name, tensor in base.tensors.items() if name != _HEAD_NAME}
    note(Code.DECODED, f"{HEAD} is a copy of {EMBEDDING} in another type, so the two are taken to be tied")
    return replace(base, tensors=kept, config=base.config | {"tie_word_embeddings": True})


def list_tensors(model: MergedPart, base: Part, header: Header) -> list[Tensor]:
    """In the order of the base, with a new head at the end."""
    values = base.checkpoint.tensors
    origins = base.origins or {name: Origin(name, tensor) for name, tensor in values.items()}
    groups: dict[str, list[tuple[Origin, Merge | None]]] = defaultdict(list)
    for name, step in zip([*base.tensors, *model.added], model.steps, strict=True):
        if name in origins:
            merge, origin = step.merge, origins[name]
            for piece in origin.pieces:
                groups[piece.name].append((piece, merge))
        elif name == _HEAD_NAME and base.origins and can_have_head(base.model_type):
            groups[HEAD].append((Origin(HEAD, values[EMBEDDING]), step.merge))
        else:
            raise UnsupportedError(
                f"the merged model needs its own {name}, and {base.label} has no place for that",
                code=Code.LOSSY_CONVERSION,
                hint="Merge into the safetensors model, or leave that module out with --exclude.",
            )
    like = {name: name if name in values else EMBEDDING for name in (*values, *groups)}
    merges = {name: _join_merges(group, values[like[name]]) for name, group in groups.items()}
    if HEAD in values and _HEAD_NAME not in base.tensors and base.origins:
        merge = merges.get(HEAD, merges[EMBEDDING])
        is_on_table = merge is not None and merge.source is values[EMBEDDING]
        merges[HEAD] = replace(merge, source=values[HEAD]) if merge and is_on_table else merge
    return [Tensor(name, header.stored[own], values[own], merges[name]) for name, own in like.items()]


def _join_merges(group: Sequence[tuple[Origin, Merge | None]], stored: TensorRef) -> Merge | None:
    merges = [merge for _, merge in group if merge]
    if not merges:
        return None
    sources = [
        origin.restore(merge.source)
        if merge and (merge.original or origin.name in (EMBEDDING, HEAD))
        else origin.stored
        for origin, merge in group
    ]
    placements = tuple(_move(one, origin) for origin, merge in group if merge for one in merge.placements)
    is_replaced = any(merge.original is not None for merge in merges)
    if len(group) > 1 or len(stored.shape) > len(sources[0].shape):  # Experts, heads, or q, k and v.
        stored = _as_rows(stored)
        source = views.join(sources) if is_replaced else stored
    else:
        source, stored = sources[0], group[0][0].stored
    first = next((merge for merge in merges if merge.placements), merges[0])
    return replace(first, source=source, placements=placements, original=stored if is_replaced else None)


def _move(placement: Placement, origin: Origin) -> Placement:
    update, rows = placement.update, origin.rows
    is_plain = isinstance(update, Lora) and not placement.transposed and placement.part == (0, 1)
    is_moved = rows is not None or origin.columns is not None
    if (origin.offset or origin.is_turned) and not update.is_additive:
        raise _explain_obstacle(update, origin)
    if is_moved and is_plain and isinstance(update, Lora):
        magnitude = update.magnitude and reorder(views.reshape(update.magnitude, (update.b.rows,)), rows)
        a, b = reorder(update.a, None, origin.columns), reorder(update.b, rows)
        placement = replace(
            placement,
            update=replace(update, a=a, b=b, magnitude=magnitude, bias=None),
            transposed=origin.is_turned,
        )
    elif is_moved:
        whole = Assembled([[]], origin.stored.shape[1:])
        if rows is None or origin.is_turned or not can_scatter(update, placement.transposed, whole):
            raise _explain_obstacle(update, origin)
        runs = tuple((range(stored, stored + 1), int(row)) for stored, row in enumerate(rows))
        scattered = Scattered(
            whole=update,
            turned=placement.transposed,
            runs=runs,
            stored_shape=origin.stored.shape,
            sources=update.sources,
        )
        placement = replace(placement, update=scattered, transposed=False)
    if any(origin.band):
        if placement.transposed:
            raise _explain_obstacle(update, origin)
        heights = (origin.band[0], origin.stored.rows, origin.band[1])
        placement = replace(placement, update=Stacked(parts=(None, placement.update, None), heights=heights))
    return replace(placement, part=origin.part) if origin.part[1] > 1 else placement


def _explain_obstacle(update: Update, origin: Origin) -> UnsupportedError:
    message = f"{update.label} cannot be merged into {origin.name} as GGUF stores it"
    return UnsupportedError(message, code=Code.NOT_MERGEABLE, hint=USE_CONVERTER)


def require_alone(tensors: Sequence[Tensor], base: Part, header: Header) -> None:
    """Refuse to change a weight that another tensor or an entry bears on, as a scale or a rotation does."""
    changed = {tensor.name for tensor in tensors if tensor.merge}
    known = {origin.name for name, origin in base.origins.items() if name != origin.name}
    found = [
        name
        for name in header.stored
        if name not in known
        if f"{name.rpartition('.')[0]}.weight" in changed and not name.endswith((".weight", ".bias"))
    ]
    for key, entry in header.entries.items():
        if not key.startswith(("tokenizer.", ORIGINAL_SHAPE)):
            named = value if isinstance(value := entry.value, list) else [value]
            is_in_key = any(name in key for name in changed)
            found += [key] if is_in_key or changed.intersection(named) else []
    if found:
        raise UnsupportedError(
            "the GGUF base qualifies the weights to be changed in a way that adapterctl does not apply",
            code=Code.UNSUPPORTED_LAYOUT,
            details=list(dict.fromkeys(found)),
            hint=USE_CONVERTER,
        )


def _as_rows(tensor: TensorRef) -> TensorRef:
    shape = tensor.shape
    return views.reshape(tensor, (shape[0] * shape[1], shape[2])) if len(shape) == 3 else tensor


def plan_step(tensor: Tensor, dtype: DType | None) -> Step:
    """`dtype` None keeps an untouched tensor's bytes and a float tensor's type, and is otherwise float16."""
    name, merge, stored = tensor.name, tensor.merge, tensor.stored
    if merge is None and dtype in (None, stored.dtype):
        return copy_step(name, stored)
    dtype = dtype or (F16 if tensor.is_quantized else stored.dtype)
    merge = merge or Merge(_as_rows(tensor.values), (), F32)
    block = ggml.count_block_values(dtype)
    if block == 1:
        return Step((Slot(name, dtype, tensor.shape),), merge.source, replace(merge, dtype=dtype))
    # Blocks hold their scales in float16.
    merge, encoder = replace(merge, dtype=F16), BlockEncoder(dtype.name, dtype=dtype)
    return Step(tuple(encoder.list_slots(name, tensor.shape, dtype)), merge.source, merge, encoder)
