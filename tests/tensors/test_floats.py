import numpy as np
import pytest
import torch

from adapterctl.tensors import BF16, BY_NAME, F16, floats

pytestmark = pytest.mark.usefixtures("kernel_path")

NARROW = [
    "bfloat16",
    "float16",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
]


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize("finite_only", [False, True])
def test_every_stored_value_widens_as_in_torch(name, finite_only):
    dtype = BY_NAME[name]
    bits = np.arange(2**dtype.bits).astype(f"u{dtype.size}")
    expected = torch.from_numpy(bits).view(getattr(torch, name)).float().numpy()
    chosen = np.isfinite(expected) | (not finite_only)
    np.testing.assert_array_equal(
        floats.widen(bits[chosen].view(floats.raw_type(dtype)), dtype), expected[chosen]
    )


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_rounding_matches_torch_at_and_beside_every_tie(dtype):
    kind = getattr(torch, dtype.name)
    grid = torch.arange(2**15, dtype=torch.int16).view(kind).double()
    grid = grid[grid.isfinite()]
    points = torch.cat([grid, (grid[:-1] + grid[1:]) / 2]).float().numpy()
    near = np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])
    values = np.concatenate([near, -near])
    expected = torch.from_numpy(values).to(kind).view(torch.uint16).numpy()
    np.testing.assert_array_equal(floats.narrow(values, dtype).view(np.uint16), expected)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_fits_is_exact_at_the_limit(dtype):
    kind = getattr(torch, dtype.name)
    largest = np.float32(torch.finfo(kind).max).view(np.uint32)
    for value in (largest + np.array([0, 4095, 4096, 32767, 32768], np.uint32)).view(np.float32):
        assert floats.fits(np.array([-value]), dtype) == bool(torch.tensor(value).to(kind).isfinite())
    assert not floats.fits(np.array([1, np.nan], np.float32), dtype)
