"""A merged model's steps, from transformers' layout back to the names, layout and types of its GGUF base."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from adapterctl.architectures.language.conversions import Assembled, Run
from adapterctl.architectures.language.gguf import EMBEDDING, HEAD, Origin, can_have_head
from adapterctl.architectures.part import Part
from adapterctl.binding.placement import Placement, can_scatter, scatter_update
from adapterctl.containers.checkpoint import Slot
from adapterctl.containers.gguf import count_values
from adapterctl.containers.gguf_header import Header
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
            groups[origins[name].name].append((origins[name], step.merge))
        elif name == _HEAD_NAME and base.origins and can_have_head(header.architecture):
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
    sources = [origin.restore(merge.source) if merge else origin.stored for origin, merge in group]
    placements = tuple(
        moved for origin, merge in group if merge for one in merge.placements for moved in _move(one, origin)
    )
    is_replaced = any(merge.original is not None for merge in merges)
    if len(stored.shape) == 3 and len(sources[0].shape) == 2:  # Experts.
        stored = _as_rows(stored)
        source = views.join(sources) if is_replaced else stored
    else:
        source, stored = sources[0], group[0][0].stored
    first = next((merge for merge in merges if merge.placements), merges[0])
    return replace(first, source=source, placements=placements, original=stored if is_replaced else None)


def _move(placement: Placement, origin: Origin) -> Iterator[Placement]:
    update, tensor = placement.update, origin.stored
    rows = Assembled([[Run(origin.name, range(tensor.rows))]], tensor.shape[1:])
    rows = origin.pairs.locate(rows) if origin.pairs else rows
    if (origin.offset and not update.is_additive) or (
        origin.pairs and not can_scatter(update, placement.transposed, rows)
    ):
        raise UnsupportedError(
            f"{update.label} cannot be merged into {origin.name} as GGUF stores it",
            code=Code.NOT_MERGEABLE,
            hint="Merge into the safetensors model, and convert the result.",
        )
    if origin.part[1] > 1:
        yield replace(placement, part=origin.part)
    elif not origin.pairs:
        yield placement
    elif (lora := update.as_lora()) and lora is update and lora.is_additive and not placement.transposed:
        yield replace(placement, update=replace(lora, b=origin.pairs.interleave(lora.b)))
    else:
        for _, scattered in scatter_update(update, placement.transposed, rows, {origin.name: tensor}):
            yield replace(scattered, weight=placement.weight, adapter=placement.adapter)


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
