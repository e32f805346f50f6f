"""What PiSSA and OLoRA took out of a weight before training, computed again from the original weight."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from adapterctl.adapters.formulas import Device, Formula
from adapterctl.adapters.update import Lora, Update
from adapterctl.errors import Code, InputError
from adapterctl.tensors import floats
from adapterctl.tensors.arrays import Array, np
from adapterctl.tensors.ref import TILE, Shape, TensorRef, split_rows

_BLOCKS_KEPT = 8
_TOLERANCE = 1e-8
_MOST_PASSES = 400
# Training leaves most of A where it started. On another weight, next to none of it lies there.
_LEAST_OVERLAP = 0.25


@dataclass(frozen=True, kw_only=True)
class InitialRemoved(Update):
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
    for _ in range(_MOST_PASSES):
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
