"""Low-rank factors of a matrix: its best approximation, and those that PiSSA and OLoRA start from."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from adapterctl.adapters.update import Device, Formula, Lora, Update
from adapterctl.compute.cpu import Cpu, NumpyCpu
from adapterctl.compute.statistics import multiply_exactly
from adapterctl.errors import Code, InputError
from adapterctl.tensors import TILE, Array, Shape, TensorRef, floats, np, split_rows
from adapterctl.tensors.floats import read_floats

_HELD_ELEMENTS = 1 << 21  # What a matrix has beyond these is read again for each pass over it.
_BLOCK_ELEMENTS = 1 << 18
_NARROW = 64  # The kernel is faster than BLAS on a product with so few columns.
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
        product, unit = multiply_exactly(left, right), np.eye(side, dtype=np.float32)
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


def approximate(tensor: TensorRef, goal: Goal) -> Factors:
    """Approximate a matrix by two factors. Raises FloatingPointError if a value is not finite."""
    matrix = _Matrix(tensor)
    side = min(matrix.shape)
    rank = goal.rank or _FIRST_GUESS
    factors = None
    # Past a quarter of the side, the passes cost more than the exact way.
    while factors is None and goal.keep != 1 and (width := rank + max(16, rank // 4)) <= side // 4:
        basis, image = _find_leading_space(matrix, rank, width)
        squares, rotation = _compute_spectrum(_compute_gram(image))
        needed = goal.rank_for(squares, matrix.total)
        if needed <= rank or len(squares) < width:
            turn = rotation[:, :needed]
            factors = _balance_factors(basis @ turn, (image @ turn).T, matrix.total)
        else:
            # No later singular value is larger than the last one seen.
            missing = (goal.keep or 1) * matrix.total - float(squares[:rank].sum())
            rank = max(2 * rank, rank + math.ceil(min(side, missing / squares[rank - 1])))
    factors = factors or _factorise_exactly(matrix, goal)
    return factors.pad_to(min(goal.rank or max(1, len(factors.right)), side))


class _Matrix:
    def __init__(self, tensor: TensorRef) -> None:
        self.shape, self._tensor = (tensor.rows, tensor.columns), tensor
        self.total = 0.0
        """The squared norm, once all blocks have been read."""
        self._held: dict[int, Array | None] = {}

    def blocks(self) -> Iterator[Array]:
        """Yield the rows from top to bottom, in blocks that stay in the cache for two products."""
        for start, stop in split_rows(*self.shape, max(_BLOCK_ELEMENTS, _NARROW * self.shape[1])):
            if (block := self._held.get(start)) is None:
                block = read_floats(self._tensor, start, stop).reshape(-1, self.shape[1])
            if start not in self._held:
                self._held[start] = block if stop * self.shape[1] <= _HELD_ELEMENTS else None
                with np.errstate(all="ignore"):
                    self.total += float((block[:, None] @ block[:, :, None]).sum(dtype=np.float64))
                if not math.isfinite(self.total):
                    raise FloatingPointError
            yield block

    def multiply_twice(self, probe: Array) -> tuple[Array, Array]:
        """Give `matrix @ probe`, and `matrixᵀ` times that, in one pass."""
        add_product = (Cpu() if probe.shape[1] <= _NARROW else NumpyCpu()).add_product
        parts, back = [], np.zeros(probe.shape[::-1], np.float32)
        for block in self.blocks():
            parts.append(part := np.zeros((len(block), len(back)), np.float32))
            add_product(part, block, probe)
            add_product(back, part.T.copy(), block)
        return np.concatenate(parts), back.T


def _find_leading_space(matrix: _Matrix, rank: int, width: int) -> tuple[Array, Array]:
    """Subspace iteration from a fixed random start. Gives orthonormal columns Q, and `matrixᵀ @ Q`."""
    probe = np.random.default_rng(0).standard_normal((matrix.shape[1], width), np.float32)
    lost = math.inf
    for _ in range(_MOST_PASSES):
        basis, image = _orthonormalise(*matrix.multiply_twice(probe))
        squares, rotation = _compute_spectrum(_compute_gram(image))
        before, lost = lost, matrix.total - float(squares[:rank].sum())
        if before - lost <= _SETTLED * lost + 1e-8 * matrix.total:
            break
        probe = image @ (rotation / np.sqrt(squares)).astype(np.float32)
    return basis, image


def _factorise_exactly(matrix: _Matrix, goal: Goal) -> Factors:
    """Factorise by the eigenvectors of the Gram matrix on the shorter side."""
    wide = np.concatenate([*matrix.blocks()]) if matrix.shape[0] < matrix.shape[1] else None
    blocks = matrix.blocks() if wide is None else [wide.T]
    squares, vectors = _compute_spectrum(np.asarray(sum(map(_compute_gram, blocks))))
    rank = goal.rank_for(squares, float(squares.sum()))
    basis, lost = vectors[:, :rank], float(squares[rank:].sum())
    if wide is None:
        projection = np.concatenate([block @ basis for block in matrix.blocks()]).T
        return _balance_factors(basis, projection, matrix.total, lost).transposed()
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


def _orthonormalise(columns: Array, image: Array) -> tuple[Array, Array]:
    """Find orthonormal columns of the same span, faster than a QR, and turn their `image` with them."""
    for _ in range(2):  # The second round mends the rounding.
        squares, rotation = _compute_spectrum(_compute_gram(columns))
        turn = (rotation / np.sqrt(squares)).astype(np.float32)
        columns, image = columns @ turn, image @ turn
        if not len(squares) or squares[-1] > 1e-3 * squares[0]:
            break
    return columns, image


_BLOCKS_KEPT = 8
_TOLERANCE = 1e-8
_MOST_LANCZOS_PASSES = 400
# Training leaves most of A where it started. On another weight, next to none of it lies there.
_LEAST_OVERLAP = 0.25


@dataclass(frozen=True, kw_only=True)
class InitialRemoved(Update):
    """What PiSSA or OLoRA took out of a weight before training, computed again from the original weight."""

    kind = "initial"
    method: str
    name: str
    original: TensorRef
    trained: Lora

    @property
    def shape(self) -> Shape:
        return self.trained.shape

    def tensors(self) -> dict[str, TensorRef]:
        return {"original weight": self.original}

    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        rank = self.trained.rank
        if self.method == "pissa":
            right = _find_right_vectors(self.original, rank, self.name).T
            left, scale = _multiply(self.original, right.T), 1.0
        elif transposed:
            right = np.linalg.qr(floats.read_floats(self.original, 0, rank).T.astype(np.float64))[0].T
            left, scale = _multiply(self.original, right.T), self.trained.scale
        else:
            leading = np.concatenate([tile[:, :rank].copy() for _, tile in _read_tiles(self.original)])
            left = np.linalg.qr(leading)[0]
            right = np.add.reduce([left[rows].T @ tile for rows, tile in _read_tiles(self.original)])
            scale = self.trained.scale
        has_overlap = self._has_overlap(left if transposed else right.T)
        if not has_overlap or self._is_residual(left, right, transposed):
            raise InputError(
                f"{self.name} is not the weight that this {self.method} adapter was initialised from",
                code=Code.RESIDUAL_BASE,
                hint="If this base already has the initial values taken out, pass --residual-base.",
            )
        removal = Lora(a=floats.from_floats(right), b=floats.from_floats(left), scale=-scale)
        return removal.formula(device, weight, transposed=False)

    def _has_overlap(self, inputs: Array) -> bool:
        initial, trained = (np.linalg.qr(m)[0] for m in (inputs, floats.read_floats(self.trained.a).T))
        return bool(np.square(initial.T @ trained).sum() >= _LEAST_OVERLAP * initial.shape[1])

    def _is_residual(self, left: Array, right: Array, transposed: bool) -> bool:
        """OLoRA's residual weight gives the same directions as the original, at 1 − scale times the size."""
        if self.method != "olora" or self.trained.scale == 1:
            return False
        b, a = floats.read_floats(self.trained.b), floats.read_floats(self.trained.a)
        b, a = (a.T, b.T) if transposed else (b, a)
        times = np.vdot(left.T @ b, right @ a.T) / np.vdot(left.T @ left, right @ right.T)
        return bool(abs(times - 1 / (1 - self.trained.scale)) < abs(times - 1))


def _read_tiles(matrix: TensorRef) -> Iterator[tuple[slice, Array]]:
    for start, stop in split_rows(matrix.rows, matrix.columns, 8 * TILE):
        yield slice(start, stop), floats.read_floats(matrix, start, stop).astype(np.float64)


def _multiply(matrix: TensorRef, vectors: Array) -> Array:
    return np.concatenate([tile @ vectors for _, tile in _read_tiles(matrix)])


def _find_right_vectors(matrix: TensorRef, rank: int, name: str) -> Array:
    """Find the leading singular vectors by block Lanczos. A randomized SVD would leave its error behind."""

    def multiply_gram(vectors: Array) -> Array:
        product = np.zeros_like(vectors)
        for _, tile in _read_tiles(matrix):
            product += tile.T @ (tile @ vectors)
        return product

    size, width = matrix.columns, rank + 8
    if size <= (_BLOCKS_KEPT + 1) * width:
        return np.linalg.eigh(multiply_gram(np.eye(size)))[1][:, ::-1][:, :rank]
    basis = np.linalg.qr(np.random.default_rng(0).standard_normal((size, width)))[0]
    images = multiply_gram(basis)
    for _ in range(_MOST_LANCZOS_PASSES):
        values, mixes = (part[..., ::-1] for part in np.linalg.eigh(basis.T @ images))
        best = basis @ mixes[:, :width]
        residuals = images @ mixes[:, :width] - best * values[:width]
        if np.linalg.norm(residuals[:, :rank], axis=0).max() <= _TOLERANCE * values[0]:
            return np.asarray(best[:, :rank])
        if basis.shape[1] >= _BLOCKS_KEPT * width:
            basis, images = basis @ mixes[:, : 3 * width], images @ mixes[:, : 3 * width]
        for _ in range(2):  # Once is not orthogonal enough when the residuals are small.
            residuals = np.linalg.qr(residuals - basis @ (basis.T @ residuals))[0]
        basis, images = np.hstack([basis, residuals]), np.hstack([images, multiply_gram(residuals)])
    raise InputError(
        f"the leading singular vectors of {name} are not distinct enough to find again",
        code=Code.RESIDUAL_BASE,
        hint="Merge onto the residual base that training ran on, with --residual-base.",
    )
