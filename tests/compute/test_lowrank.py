import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from adapterctl.compute import lowrank
from adapterctl.compute.lowrank import Goal, approximate, truncate
from adapterctl.tensors.floats import from_floats

SPECTRA = {
    "flat": lambda n: np.ones(n),
    "slow": lambda n: np.arange(1, n + 1) ** -0.3,
    "power": lambda n: np.arange(1, n + 1) ** -1.0,
    "steep": lambda n: 0.75 ** np.arange(n),
    "cliff": lambda n: np.where(np.arange(n) < 16, 1, 0.01),
    "shelf": lambda n: np.where(np.arange(n) < 16, 1, np.where(np.arange(n) < 100, 0.7, 0.0)),
}


def with_spectrum(shape, values, seed=0):
    draws = np.random.default_rng(seed)
    left, right = (np.linalg.qr(draws.standard_normal((side, len(values))))[0] for side in shape)
    return ((left * values) @ right.T).astype(np.float32)


def factors_of(matrix, goal):
    return approximate(from_floats(matrix), goal)


def error_of(factors, matrix):
    return np.linalg.norm(factors.left.astype(np.float64) @ factors.right - matrix)


@pytest.mark.parametrize("held", [True, False])
@pytest.mark.parametrize("shape", [(400, 256), (256, 400)])
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_the_error_is_within_a_hundredth_of_the_exact_svds(spectrum, shape, held, monkeypatch):
    if not held:
        monkeypatch.setattr(lowrank, "_HELD_ELEMENTS", 30_000)
        monkeypatch.setattr(lowrank, "_BLOCK_ELEMENTS", 0)
    values = SPECTRA[spectrum](256)
    matrix = with_spectrum(shape, values)
    for rank in (1, 16, 64):
        factors = factors_of(matrix, Goal(rank))
        error, scale = error_of(factors, matrix), np.linalg.norm(values)
        assert factors.right.shape == (rank, shape[1])
        assert error <= 1.01 * np.linalg.norm(values[rank:]) + 2e-6 * scale
        assert factors.lost == pytest.approx(error**2, abs=1e-6 * scale**2)


@pytest.mark.parametrize("keep", [0.3, 0.9, 0.999])
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_a_share_is_kept_by_about_the_least_rank(spectrum, keep):
    values = SPECTRA[spectrum](300)
    matrix = with_spectrum((320, 300), values)
    factors = factors_of(matrix, Goal(keep=keep))
    least = np.searchsorted(np.cumsum(values**2), keep * np.sum(values**2) - 1e-6) + 1
    assert error_of(factors, matrix) ** 2 <= (1 - keep + 1e-5) * np.sum(values**2)
    assert least <= len(factors.right) <= least * 1.05 + 1


@given(
    st.integers(1, 90), st.integers(1, 90), st.integers(0, 5), st.sampled_from([1e-12, 1, 1e9]), st.booleans()
)
def test_a_matrix_of_low_rank_comes_back(rows, columns, rank, size, by_share):
    draws = np.random.default_rng(rank)
    left, right = (draws.standard_normal(shape, np.float32) for shape in ((rows, rank), (rank, columns)))
    left *= size
    goal = Goal(keep=1) if by_share else Goal(5)
    for factors in (factors_of(left @ right, goal), *([truncate(left, right, goal)] if rank else [])):
        assert 1 <= len(factors.right) <= min(rows, columns, 5)
        assert error_of(factors, left @ right) <= 1e-5 * np.linalg.norm(left.astype(np.float64) @ right)


@pytest.mark.parametrize("inner", [48, 300])
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_a_product_is_cut_as_the_exact_svd_cuts_it(spectrum, inner):
    """Its factors are of very unequal sizes, and half of the left one's columns repeat the others."""
    sizes = np.logspace(-2, 2, inner, dtype=np.float32)
    half = with_spectrum((200, inner // 2), SPECTRA[spectrum](inner // 2))
    right = np.random.default_rng(1).standard_normal((inner, 170), np.float32)
    for left in (np.hstack([half, half]), np.hstack([half, half[::-1]])):
        factors = truncate(left * sizes, right / sizes[:, None], Goal(8))
        values = np.linalg.svd(exact := left.astype(np.float64) @ right, compute_uv=False)
        assert error_of(factors, exact) == pytest.approx(np.linalg.norm(values[8:]), rel=1e-5)
        assert factors.lost == pytest.approx(np.sum(values[8:] ** 2), rel=1e-5)
