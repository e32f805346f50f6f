"""numpy and each instruction set of the kernel, against torch."""

import itertools

import numpy as np
import pytest
import torch
from peft.utils.merge_utils import ties
from safetensors.torch import save_file

import adapterctl
from adapterctl.compute.cpu import Cpu
from adapterctl.tensors import BF16, F16, F32, floats
from tests.support.files import P, Q, random, read_tensors, write_adapter, write_base

pytestmark = pytest.mark.usefixtures("kernel_path")

WEIGHT = f"{Q}.weight"
TYPES = (torch.bfloat16, torch.float16, torch.float32)


@pytest.fixture
def merge(tmp_path, monkeypatch):
    """Merges B·A into a weight. Tiles are small, so that some are measured and most are done in one pass."""

    def call(weight, b, a, dtype=None, magnitude=None):
        monkeypatch.setattr(Cpu, "tile_elements", 7 * weight.shape[1])
        tensors = {f"{P}{Q}.lora_A.weight": a, f"{P}{Q}.lora_B.weight": b}
        if magnitude is not None:
            tensors[f"{P}{Q}.lora_magnitude_vector"] = magnitude
        config = {"r": len(a), "lora_alpha": len(a), "use_dora": magnitude is not None}
        adapter = write_adapter(tmp_path / "adapter", tensors, **config)
        base = write_base(tmp_path / "base", {WEIGHT: weight}, weight.dtype)
        adapterctl.merge(
            adapter,
            base=base,
            output=tmp_path / "out",
            force=True,
            dtype=dtype and str(dtype),
            rounding="nearest",
        )
        return read_tensors(tmp_path / "out")[WEIGHT]

    return call


def draw_exact(*shape):
    """Small multiples of a power of two: float32 sums their products exactly, in any order."""
    return (random(*shape) * 8).round() / 64


@pytest.mark.parametrize(("rows", "rank", "columns"), [(23, 1, 1), (30, 3, 15), (29, 16, 64), (40, 33, 131)])
def test_ragged_shapes_give_torchs_bytes(rows, rank, columns, merge):
    b, a = draw_exact(rows, rank), draw_exact(rank, columns)
    for stored, wanted in itertools.product(TYPES, repeat=2):
        weight = random(rows, columns, dtype=stored)
        assert merge(weight, b, a, wanted).equal((weight.float() + b @ a).to(wanted))


@pytest.mark.parametrize("dtype", TYPES[:2])
def test_a_merge_rounds_every_tie_as_torch_does(dtype, merge):
    grid = torch.arange(2**15, dtype=torch.int16).view(dtype).double()
    grid = grid[grid.isfinite()]
    ties = ((grid[:-1] + grid[1:]) / 2).float()
    near = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])
    values = torch.cat([near, -near])
    values = torch.nn.functional.pad(values, (0, -len(values) % 1000)).reshape(-1, 1000)
    # The first tiles give the merge a change to see. The rest add zero, and so only round.
    weight = torch.cat([torch.ones(14, 1000), values, torch.ones(7, 1000), values])
    b = torch.zeros(len(weight), 1).index_fill(0, torch.tensor([0]), 1)
    a = torch.ones(1, 1000)
    assert merge(weight, b, a, dtype).view(torch.int16).equal((weight + b @ a).to(dtype).view(torch.int16))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("column", [0, 66])
def test_one_value_that_is_not_finite_stops_a_merge(dtype, value, column, merge):
    weight = random(30, 67, dtype=dtype)
    weight[-1, column] = value
    with pytest.raises(adapterctl.InputError, match="holds NaN or infinite values"):
        merge(weight, draw_exact(30, 2), draw_exact(2, 67))


def test_overflow_begins_where_it_does_in_torch(merge):
    weight, b, a = torch.full((30, 67), 65504, dtype=torch.float16), torch.zeros(30, 1), torch.ones(1, 67)
    b[0], b[-1] = -64, 15.99
    assert merge(weight, b, a).equal((weight + b @ a).half())
    b[-1] = 16
    assert (weight + b @ a).half().isinf().any()
    with pytest.raises(adapterctl.InputError, match="too large for float16"):
        merge(weight, b, a)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_conversions_keep_nan_and_infinity(dtype):
    values = np.array([np.nan, -np.nan, np.inf, -np.inf, 3.4e38, 1] * 300, np.float32)
    expected = torch.from_numpy(values).to(getattr(torch, dtype.name)).float().numpy()
    np.testing.assert_array_equal(floats.round_to(values, dtype), expected)
    assert floats.round_to(values, F32) is values


@pytest.mark.parametrize("columns", [5, 4099])
def test_dora_gives_each_row_its_magnitude(columns, merge):
    weight, b, a = random(30, columns), random(30, 4) / 4, random(4, columns) / 4
    magnitude, direction = random(30).abs() + 1, (weight + b @ a).double()
    expected = direction * (magnitude / direction.norm(dim=1))[:, None]
    torch.testing.assert_close(merge(weight, b, a, magnitude=magnitude), expected.float())


@pytest.mark.parametrize(("one", "other"), list(itertools.combinations_with_replacement(TYPES, 2)))
def test_diff_measures_what_torch_does(one, other, tmp_path):
    first = random(4099, dtype=one)
    second = (first + random(4099, seed=1) / 50).to(other)
    second[-1] += 1
    paths = [tmp_path / f"{name}.safetensors" for name in "ab"]
    for path, values in zip(paths, (first, second), strict=True):
        save_file({"plain": values, "masked": torch.cat([values, values[:1] * torch.nan])}, path)
    gap = (first.double() - second.double()).abs()
    relative = gap.norm() / max(first.double().norm(), second.double().norm())
    changes = adapterctl.diff(*paths).changed
    assert len(changes) == 2
    for change in changes:
        assert (change.largest, change.relative) == pytest.approx(
            (gap.max().item(), relative.item()), rel=1e-5
        )
    for atol, rtol in ((1.1, 0), (0.9, 0), (0.1, 100), (0.1, 0.01)):
        is_close = first.float().allclose(second.float(), rtol, atol)
        assert len(adapterctl.diff(*paths, atol=atol, rtol=rtol).changed) == (0 if is_close else 2)


def test_ties_gives_what_peft_does(tmp_path):
    """The rank is the whole side, so nothing is lost to the factors."""
    pairs = [(random(37, 3, seed=n), random(3, 21, seed=n + 9)) for n in range(3)]
    adapters = [
        write_adapter(
            tmp_path / f"{n}", {f"{P}{Q}.lora_A.weight": a, f"{P}{Q}.lora_B.weight": b}, r=3, lora_alpha=3
        )
        for n, (b, a) in enumerate(pairs)
    ]
    named = [f"{path}:{weight}" for path, weight in zip(adapters, (0.5, -2, 1), strict=True)]
    adapterctl.combine(named, method="ties", density=0.4, rank=21, output=tmp_path / "out")
    a, b = read_tensors(tmp_path / "out").values()
    updates = [sign * left @ right for sign, (left, right) in zip((1, -1, 1), pairs, strict=True)]
    torch.testing.assert_close(b @ a, ties(updates, torch.tensor([0.5, 2, 1]), 0.4), atol=1e-4, rtol=1e-4)
