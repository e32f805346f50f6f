"""The best low-rank approximation of a matrix that comes in row tiles, or as two factors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from adapterctl.tensors.arrays import Array, np

Tiles = Callable[[], Iterable[Array]]
"""Gives a float32 matrix's rows, top to bottom, each time it is called."""

_HELD_ELEMENTS = 1 << 21  # A larger matrix is read again for each pass over it, in blocks of this size.
_FIRST_GUESS = 48
_SETTLED = 0.004  # A pass that lowers the squared error by less than this share is the last.
_MOST_PASSES = 12
_NOISE = 1e-13  # Of the largest squared singular value; float32 products resolve nothing smaller.


@dataclass(frozen=True)
class Goal:
    """A rank, or the share of the squared Frobenius norm to keep."""

    rank: int | None = None
    keep: float | None = None

    def rank_for(self, squares: Array, total: float) -> int:
        """Choose a rank from the leading squared singular values. It may exceed their count."""
        if self.keep is None:
            assert self.rank is not None
            return self.rank
        return int(np.searchsorted(np.cumsum(squares), self.keep * total * (1 - 1e-12))) + 1


@dataclass
class Factors:
    """`left @ right` approximates the matrix. Each carries the square root of the singular values."""

    left: Array
    right: Array
    total: float
    """The matrix's squared norm."""
    lost: float
    """The squared norm of what the product misses."""

    def transposed(self) -> Factors:
        return Factors(self.right.T, self.left.T, self.total, self.lost)

    def pad_to(self, rank: int) -> Factors:
        extra = rank - len(self.right)
        left, right = np.pad(self.left, ((0, 0), (0, extra))), np.pad(self.right, ((0, extra), (0, 0)))
        return Factors(left, right, self.total, self.lost)


@dataclass
class ModuleFit:
    module: str
    """The module's name."""
    rank: int | None
    """Its rank in the output. It is null for an update that is not a product of two factors."""
    norm: float
    """The Frobenius norm of the exact update."""
    kept: float
    """The share of the squared norm that the factors hold."""
    error: float
    """The norm of what the factors miss, divided by `norm`."""


def describe_fit(module: str, rank: int | None, total: float, lost: float = 0.0) -> ModuleFit:
    """Describe a fit by the squared norms of an update and of its error."""
    share = min(1.0, lost / total) if total else 0.0
    return ModuleFit(module, rank, math.sqrt(total), 1 - share, math.sqrt(share))


def join_fits(modules: Sequence[ModuleFit]) -> ModuleFit:
    total = sum(module.norm**2 for module in modules)
    return describe_fit("", None, total, sum((module.norm * module.error) ** 2 for module in modules))


def truncate(left: Array, right: Array, goal: Goal) -> Factors:
    """Lower the rank of an exact product, from the small Gram matrices of its factors."""
    if len(right) > (side := min(len(left), right.shape[1])):  # The product is then the smaller matrix.
        product, unit = left.astype(np.float64) @ right, np.eye(side, dtype=np.float32)
        left, right = (unit, product) if side == len(left) else (product, unit)
    root, gram = _find_root(_compute_gram(left)), _compute_gram(right.T)
    mixed = gram @ root.T
    squares, vectors = _compute_spectrum(root @ mixed, np.float64)
    rank = min(goal.rank_for(squares, float(squares.sum())), len(gram))
    vectors, roots = vectors[:, :rank], squares[:rank] ** 0.25
    return Factors(
        (left @ (mixed @ vectors / roots**3).astype(np.float32)).astype(np.float32, copy=False),
        (((vectors / roots).T @ root).astype(np.float32) @ right).astype(np.float32, copy=False),
        float(squares.sum()),
        float(squares[rank:].sum()),
    ).pad_to(rank)


def _find_root(gram: Array) -> Array:
    """A matrix R with `Rᵀ @ R == gram`. Cholesky's is far quicker, but dependent columns have none."""
    try:
        return np.linalg.cholesky(gram).T
    except np.linalg.LinAlgError:
        values, vectors = np.linalg.eigh(gram)
        return np.asarray((vectors * np.sqrt(values.clip(0))).T)


def approximate(tiles: Tiles, shape: tuple[int, int], goal: Goal) -> Factors:
    """Approximate a matrix by two factors. Raises FloatingPointError if a value is not finite."""
    matrix = _Matrix(tiles, shape)
    if not math.isfinite(matrix.total):
        raise FloatingPointError
    side = min(shape)
    rank = goal.rank or _FIRST_GUESS
    factors = None
    # Past a quarter of the side, the passes cost more than the exact way.
    while factors is None and goal.keep != 1 and (width := rank + max(12, rank // 4)) <= side // 4:
        basis, image = _find_leading_space(matrix, rank, width)
        squares, rotation = _compute_spectrum(_compute_gram(image))
        needed = goal.rank_for(squares, matrix.total)
        if needed <= rank or len(squares) < width:
            factors = _balance_factors(
                basis @ rotation[:, :needed], (image @ rotation[:, :needed]).T, matrix.total
            )
        else:
            # No later singular value is larger than the last one seen.
            missing = (goal.keep or 1) * matrix.total - float(squares[:rank].sum())
            rank = max(2 * rank, rank + math.ceil(min(side, missing / squares[rank - 1])))
    factors = factors or _factorise_exactly(matrix, goal)
    return factors.pad_to(min(goal.rank or max(1, len(factors.right)), side))


class _Matrix:
    def __init__(self, tiles: Tiles, shape: tuple[int, int]) -> None:
        self.shape, self._tiles = shape, tiles
        height = max(1, _HELD_ELEMENTS // max(1, shape[1]))
        self._block = np.empty((min(shape[0], height), shape[1]), np.float32)
        with np.errstate(all="ignore"):
            squares = (np.einsum("ij,ij->i", block, block) for _, block in self._read())
            self.total = sum(float(rows.sum(dtype=np.float64)) for rows in squares)

    def _read(self) -> Iterator[tuple[slice, Array]]:
        """Tiles gathered into blocks, because products of a few rows are slow. Each overwrites the last."""
        start = filled = 0
        for tile in self._tiles():
            while len(tile):
                count = min(len(tile), len(self._block) - filled)
                self._block[filled : filled + count] = tile[:count]
                tile, filled = tile[count:], filled + count
                if filled == len(self._block) or start + filled == self.shape[0]:
                    yield slice(start, start + filled), self._block[:filled]
                    start, filled = start + filled, 0

    def blocks(self) -> Iterable[tuple[slice, Array]]:
        return [(slice(None), self._block)] if len(self._block) == self.shape[0] else self._read()

    def whole(self) -> Array:
        matrix = np.empty(self.shape, np.float32)
        for rows, block in self.blocks():
            matrix[rows] = block
        return matrix

    def multiply(self, other: Array) -> Array:
        product = np.empty((self.shape[0], other.shape[1]), np.float32)
        for rows, block in self.blocks():
            np.matmul(block, other, out=product[rows])
        return product

    def multiply_transposed(self, other: Array) -> Array:
        product = np.zeros((other.shape[1], self.shape[1]), np.float32)
        for rows, block in self.blocks():
            product += other[rows].T @ block
        return product.T


def _find_leading_space(matrix: _Matrix, rank: int, width: int) -> tuple[Array, Array]:
    """Subspace iteration from a fixed random start. Gives orthonormal columns Q, and `matrixᵀ @ Q`."""
    probe = np.random.default_rng(0).standard_normal((matrix.shape[1], width), np.float32)
    lost = math.inf
    for _ in range(_MOST_PASSES):
        basis = _orthonormalise(matrix.multiply(probe))
        image = matrix.multiply_transposed(basis)
        squares, rotation = _compute_spectrum(_compute_gram(image))
        before, lost = lost, matrix.total - float(squares[:rank].sum())
        if before - lost <= _SETTLED * lost + 1e-8 * matrix.total:
            break
        probe = image @ (rotation / np.sqrt(squares)).astype(np.float32)
    return basis, image


def _factorise_exactly(matrix: _Matrix, goal: Goal) -> Factors:
    """Factorise by the eigenvectors of the Gram matrix on the shorter side."""
    wide = matrix.whole() if matrix.shape[0] < matrix.shape[1] else None
    blocks = (block for _, block in matrix.blocks()) if wide is None else [wide.T]
    squares, vectors = _compute_spectrum(np.asarray(sum(map(_compute_gram, blocks))))
    rank = goal.rank_for(squares, float(squares.sum()))
    basis, lost = vectors[:, :rank], float(squares[rank:].sum())
    if wide is None:
        return _balance_factors(basis, matrix.multiply(basis).T, matrix.total, lost).transposed()
    return _balance_factors(basis, basis.T @ wide, matrix.total, lost)


def _balance_factors(basis: Array, projection: Array, total: float, lost: float | None = None) -> Factors:
    """Make factors of equal size from orthonormal columns and from the matrix in their terms."""
    squares = np.einsum("ij,ij->i", projection, projection, dtype=np.float64)
    roots = np.maximum(squares**0.25, 1e-30).astype(np.float32)
    lost = max(0.0, total - float(squares.sum())) if lost is None else lost
    return Factors(basis * roots, projection / roots[:, None], total, lost)


def _compute_gram(columns: Array) -> Array:
    """`columnsᵀ @ columns`, in float64, as squaring halves the digits."""
    gram = np.zeros((columns.shape[1],) * 2)
    for start in range(0, len(columns), 2048):
        block = columns[start : start + 2048].astype(np.float64)
        gram += block.T @ block
    return gram


def _compute_spectrum(gram: Array, kind: type | str = "f4") -> tuple[Array, Array]:
    """The eigenvalues that rise above rounding noise, largest first, and their vectors as `kind`."""
    values, vectors = np.linalg.eigh(gram)
    kept = np.flatnonzero(values > _NOISE * values.max(initial=0.0))[::-1]
    return values[kept], vectors[:, kept].astype(kind)


def _orthonormalise(columns: Array) -> Array:
    """Find orthonormal columns of the same span, faster than a QR. A second round mends the rounding."""
    for _ in range(2):
        squares, rotation = _compute_spectrum(_compute_gram(columns))
        columns = columns @ (rotation / np.sqrt(squares)).astype(np.float32)
        if not len(squares) or squares[-1] > 1e-3 * squares[0]:
            break
    return columns
