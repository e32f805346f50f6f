"""The size of an update beside that of the weight that it goes into."""

from __future__ import annotations

import math

from adapterctl.adapters.update import Update
from adapterctl.compute.cpu import Cpu, limit_blas_threads
from adapterctl.compute.measure import Measure
from adapterctl.compute.merging import merge_tiles
from adapterctl.plan.steps import Merge
from adapterctl.tensors import floats, views
from adapterctl.tensors.arrays import np
from adapterctl.tensors.ref import TILE

_GLIMPSE = 1024


def estimate_size(update: Update) -> float:
    """Orders the updates of one adapter, from the first values of each of their tensors."""
    size = abs(update.scale or 1.0)
    for tensor in update.tensors().values():
        values = floats.read_floats(views.reshape(tensor, (tensor.numel,)), 0, min(tensor.numel, _GLIMPSE))
        size *= float(np.abs(values).max())
    return size


def measure_against_weight(merge: Merge) -> float:
    """‖Δ‖ / ‖W‖ over the first rows that are updated; 0 for rows of zeros, which any update exceeds."""
    with np.errstate(all="ignore"), limit_blas_threads():
        tiles = merge_tiles(merge, Cpu(), Measure(), TILE // 4)
        before, after = next((t.before.astype(np.float64), t.values) for t in tiles if t.before is not None)
        weight, update = (float(np.linalg.norm(values)) for values in (before, after - before))
    return update / weight if weight and math.isfinite(update) else 0.0
