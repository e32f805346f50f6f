"""Updates of a fused weight, such as Flux's qkv, to those of diffusers' separate modules, and back."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace

from adapterctl.adapters.kinds.lora import Lora
from adapterctl.adapters.kinds.rows import normalises_inputs, rows_of, stacked, swap_halves
from adapterctl.adapters.update import Update
from adapterctl.architectures.diffusion.names import Layer
from adapterctl.tensors import views
from adapterctl.tensors.ref import row_tiles


def split(layer: Layer, update: Update) -> dict[str, Update] | None:
    """By module. None if `update` does not have this layer's shape, or cannot be cut."""
    if layer.swapped:
        return None if update.shape[0] % 2 else {layer.modules[0]: swap_halves(update)}
    if len(layer.modules) == 1:
        return {layer.modules[0]: update}
    width, rest = divmod(update.shape[0], sum(layer.shares))
    if rest or update.shape[1:] not in ((), (width,)) or normalises_inputs(update):
        return None
    edges = itertools.pairwise([0, *itertools.accumulate(share * width for share in layer.shares)])
    parts = {module: rows_of(update, *edge) for module, edge in zip(layer.modules, edges, strict=True)}
    loras = {module: lora for module, part in parts.items() if (lora := part.as_lora())}
    if any(map(_has_zeros, loras.values())):
        narrow = {module: _narrowed(lora) for module, lora in loras.items()}
        return {module: part for module, part in narrow.items() if part} or parts
    return parts


def fuse(layer: Layer, updates: Mapping[str, Update]) -> Update:
    """Those of `updates` that belong to `layer`, as one."""
    parts = [updates.get(module) for module in layer.modules]
    first, share = next((part, share) for part, share in zip(parts, layer.shares, strict=True) if part)
    if len(parts) == 1:
        return swap_halves(first) if layer.swapped else first
    heights = [
        part.shape[0] if part else first.shape[0] // share * own
        for part, own in zip(parts, layer.shares, strict=True)
    ]
    return stacked(parts, heights)


def _has_zeros(lora: Lora) -> bool:
    """Whether B may be block-diagonal. One row of each part settles it for the usual, dense file."""
    from adapterctl.tensors.floats import read_floats

    return not read_floats(lora.b, 0, 1).all()


def _narrowed(lora: Lora) -> Lora | None:
    """Without the ranks at either end that B does not use, so that fusing and splitting adds none."""
    import numpy as np

    from adapterctl.tensors.floats import read_floats

    b = views.as_matrix(lora.b)
    used = np.zeros(lora.rank, bool)
    for start, stop in row_tiles(b.rows, b.columns):
        used |= read_floats(b, start, stop).any(0)
    if not used.any():
        return lora if lora.magnitude or lora.bias else None
    first, last = (int(rank) for rank in np.flatnonzero(used)[[0, -1]])
    rank = last + 1 - first
    return replace(
        lora,
        a=views.take_rows(lora.a, first, last + 1),
        b=views.strided(b, first, (b.rows, rank), (b.columns, 1)),
        alpha=lora.scale * rank,
    )
