"""A merged weight as quantized bytes, band by band."""

from __future__ import annotations

from collections.abc import Iterator

from adapterctl.compute.cpu import Cpu
from adapterctl.compute.measure import Measure
from adapterctl.compute.merging import Tile, explain_not_finite, join_tiles, merge_tiles
from adapterctl.plan.steps import Merge
from adapterctl.quantization.encoding import Encoder
from adapterctl.tensors import floats
from adapterctl.tensors.arrays import np
from adapterctl.tensors.dtypes import DType
from adapterctl.tensors.ref import TILE, TensorRef, has_same_bytes
from adapterctl.tensors.stochastic import Draws, pick_neighbours

_SAMPLE_ELEMENTS = 1 << 15


def compute_quantized_bytes(
    name: str,
    merge: Merge,
    encoder: Encoder,
    device: Cpu,
    measure: Measure,
    seeded: Draws | None = None,
    through: DType | None = None,
) -> Iterator[tuple[int, int, memoryview]]:
    """The slot, offset and bytes of each piece of the codes and the scales. See `Choice` for the draws."""
    if merge.original is not None:
        measure.changed = not has_same_bytes(merge.source, merge.original)
    columns = merge.source.columns
    unit = encoder.count_block_rows(columns)
    offsets = [0, 0]
    with np.errstate(all="ignore"):
        for band in _merge_bands(merge, device, measure, unit * max(1, TILE // (unit * columns))):
            if not floats.fits(band.values, merge.dtype):
                raise explain_not_finite(name, merge, band.values)
            values, draws = band.values, seeded and seeded.skip(band.start * columns)
            if draws and through and floats.fits(values, through):
                values = pick_neighbours(values, through, draws)
            encoded = encoder.encode(values, None if through else draws)
            if band.before is not None:
                never = encoder.encode(band.before)
                measure.add_quantized(band.turns, band.values, encoded.restore(), never.restore())
                measure.changed = measure.changed or not encoded.same_as(never)
            for slot, part in enumerate((encoded.codes, encoded.scales)):
                if part.size:
                    yield slot, offsets[slot], floats.as_bytes(part)
                offsets[slot] += part.nbytes


def _merge_bands(merge: Merge, device: Cpu, measure: Measure, height: int) -> Iterator[Tile]:
    """Whole blocks of rows. A tile is one band, except where a fused weight's parts end inside a block."""
    waiting: list[Tile] = []
    for tile in merge_tiles(merge, device, measure, height * merge.source.columns):
        band = join_tiles([*waiting, tile._replace(values=device.to_host(tile.values))])
        count = len(band.values)
        whole = count if band.start + count == merge.source.rows else count // height * height
        waiting = [_copy_rows(band, whole, count)] if whole < count else []
        if whole:
            yield _copy_rows(band, 0, whole) if waiting else band


def _copy_rows(tile: Tile, start: int, stop: int) -> Tile:
    turns = {adapter: values[start:stop] for adapter, values in tile.turns.items()}
    return Tile(tile.start + start, tile.values[start:stop].copy(), turns)


def measure_error_beside_update(merge: Merge, error: TensorRef) -> Measure:
    """The squares of a weight's quantization error and of its update, estimated from its first rows."""
    measure = Measure()
    with np.errstate(all="ignore"):
        tile = next(merge_tiles(merge, Cpu(), measure, _SAMPLE_ELEMENTS))
        if tile.before is not None:
            share = merge.source.numel / tile.before.size
            measure.update = share * float(np.square(tile.values - tile.before).sum())
            measure.error = share * float(np.square(floats.read_floats(error, 0, len(tile.before))).sum())
    return measure
