"""An update, which is what an adapter does to one weight, and the plain forms that it can be asked for."""

from __future__ import annotations

import math
import operator
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

from adapterctl.tensors import F32, MemoryTensor, Shape, TensorRef, views
from adapterctl.tensors.floats import read_floats

Matrix = Any
"""A float32 numpy array or torch tensor. Formulas use only the operators that both share."""

_BLOCK_ELEMENTS = 1 << 20


class Device(Protocol):
    def load(self, tensor: TensorRef, start: int = 0, stop: int | None = None) -> Matrix:
        """Rows `start` to `stop`, with all later axes flattened."""

    def add_product(self, tile: Matrix, left: Matrix, right: Matrix) -> None:
        """`tile += left @ right`."""

    def rescale_rows(self, tile: Matrix, lengths: Matrix) -> None:
        """Scale each row so that its norm is the value in that row of `lengths`, which has one column."""


@dataclass(frozen=True)
class Formula:
    """Applies an update to the rows of one stored tensor, top to bottom."""

    apply: Callable[[Matrix, int], None]
    """Changes a tile in place, given the number of its first row."""
    survey: Callable[[Matrix, int], None] | None = None
    """Must see every tile before `apply` is called."""
    factors: Callable[[int, int], tuple[Matrix, Matrix] | None] = lambda start, stop: None
    """Gives two matrices, if all that `apply` does to these rows is to add their product."""


class RowBlocks:
    """The rows of a factor, loaded a block at a time: an embedding's factor is as long as the vocabulary."""

    def __init__(self, device: Device, tensor: TensorRef) -> None:
        self._device, self._tensor = device, tensor
        self._start = self._stop = 0
        self._block: Matrix = None

    def rows(self, start: int, stop: int) -> Matrix:
        if self._block is None or start < self._start or stop > self._stop:
            ahead = max(stop, start + _BLOCK_ELEMENTS // max(1, self._tensor.columns))
            self._start, self._stop = start, min(ahead, self._tensor.rows)
            self._block = self._device.load(self._tensor, self._start, self._stop)
        return self._block[start - self._start : stop - self._start]


def load_column(device: Device, vector: TensorRef) -> Matrix:
    return device.load(views.reshape(vector, (vector.numel, 1)))


def add_product(device: Device, left: TensorRef, right: TensorRef, factor: float) -> Formula:
    blocks, scaled = RowBlocks(device, left), device.load(right) * float(factor)

    def apply(tile: Matrix, start: int) -> None:
        device.add_product(tile, blocks.rows(start, start + len(tile)), scaled)

    return Formula(apply, factors=lambda start, stop: (blocks.rows(start, stop), scaled))


def rescale(device: Device, inner: Formula, magnitude: TensorRef, weight: float, by_column: bool) -> Formula:
    """Apply `inner`, and then give each row a stored length, as DoRA does.

    With `by_column`, each column gets one. A convolution has a column for each position of its kernel.
    """
    lengths = load_column(device, magnitude) * weight
    squares: Matrix = 0.0

    def survey(tile: Matrix, start: int) -> None:
        nonlocal squares
        inner.apply(tile, start)
        squares = squares + (tile * tile).sum(0).reshape(len(lengths), -1).sum(1)

    def apply(tile: Matrix, start: int) -> None:
        kept = None if weight == 1 else tile * (1 - weight)
        inner.apply(tile, start)
        if by_column:
            channels = tile.reshape(len(tile), len(lengths), -1)
            channels *= divide_by_root(lengths, squares[:, None])
        else:
            device.rescale_rows(tile, lengths[start : start + len(tile)])
        if kept is not None:
            tile += kept

    return Formula(apply, survey if by_column else None)


def divide_by_root(lengths: Matrix, squares: Matrix) -> Matrix:
    """Give the factors that bring vectors to `lengths`. Where `squares` overflowed, give NaN, not 0."""
    return lengths / squares**0.5 + 0 * squares


_LARGEST_ALPHA = 3e38


@dataclass(frozen=True, kw_only=True)
class Update(ABC):
    """What an adapter does to one weight. A kind must give `tensors`, `formula` and `shape`."""

    kind: ClassVar[str]
    peft_method: ClassVar[str | None] = None
    """The `peft_type` under which peft loads it, if it does."""
    sums_exactly: ClassVar[bool] = False
    """Whether a sum of updates of this kind is one of this kind again."""
    is_resizable: ClassVar[bool] = True
    states_whole_shape: ClassVar[bool] = True
    """False where its tensors give only one of the weight's sizes."""
    set_field: ClassVar[str] = ""
    """The field that holds its `set_values`."""
    sources: tuple[str, ...] = ()
    """The input tensors that it accounts for."""

    # A kind has each of these as a field, as a property or not at all. A real property would bar the field.
    if TYPE_CHECKING:

        @property
        def rank(self) -> int | None: ...

        @property
        def alpha(self) -> float | None:
            """The alpha that the input stated. `scale` alone decides the result."""

        @property
        def scale(self) -> float | None: ...

        @property
        def token_indices(self) -> tuple[int, ...] | None:
            """The rows of a table that it replaces."""

        @property
        def on_inputs(self) -> bool | None:
            """Whether the numbers by which it multiplies its weight belong to the inputs."""

    else:
        rank = alpha = scale = token_indices = on_inputs = None

    @abstractmethod
    def tensors(self) -> dict[str, TensorRef]:
        """Its tensors, each under the ending that peft gives its key."""

    @abstractmethod
    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        """`W + weight·(merged − W)`. `transposed` is for tensors stored as [in, out]."""

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """[out, in, *kernel] of the weight that it expects."""

    def flaw(self) -> str | None:
        """Why its tensors cannot belong together, if so."""
        return None

    def fits(self, shape: Shape) -> bool:
        """Whether it can apply to a weight of [out, in, *kernel]. A flattened or 1×1 kernel fits too."""
        own = self.shape
        if len(own) > 2 and len(shape) > 2:
            return own in (shape, (*shape, 1))  # peft gives a Conv1d's Tucker core a fourth axis.
        return own[:1] == shape[:1] and math.prod(own[1:]) == math.prod(shape[1:])

    @property
    def transposed(self) -> bool | None:
        """Whether its weight is stored as [in, out]; None where the base decides."""
        return None

    @property
    def is_additive(self) -> bool:
        """Whether its effect is the same on any weight, so that it has a meaning without a base."""
        return True

    @property
    def needs_bias(self) -> bool:
        return False

    def on_bias(self) -> Update | None:
        """Its effect on the layer's bias."""
        return None

    @property
    def label(self) -> str:
        """Its kind, as reports name it."""
        return self.kind

    @property
    def core(self) -> Update | None:
        """What it adds to the weight, without a change of bias or LyCORIS's magnitudes around it."""
        return self

    def as_lora(self) -> Lora | None:
        """Itself as two factors on one weight, where it can be had so."""
        return None

    def as_parameter(self) -> ParameterLora | None:
        """Itself as factors for each expert of a bare parameter, where it can be had so."""
        return None

    def as_dense(self, weight: float = 1.0) -> TensorRef | None:
        """What it adds, where it stores that whole."""
        return None

    @property
    def set_values(self) -> TensorRef | None:
        """What it sets and does not add: magnitudes, rows or multipliers. They have a mean, and no sum."""
        return getattr(self, self.set_field, None)

    def with_set_values(self, values: Any) -> Update:
        return replace(self, **{self.set_field: values})

    def on_table(self, table: TensorRef) -> Update:
        """Itself, told the values that its weight has before any adapter changes them."""
        return self

    def with_scale(self, scale: float) -> Self:
        """The same effect at another scale, with the difference multiplied into one factor."""
        return self

    def reweight(self, weight: float) -> Update | None:
        """`weight` times its effect, multiplied into one factor. None if its kind cannot express that."""
        if not self.is_additive or self.scale is None:
            return None
        if not self.scale:
            return self
        weighted = self.restated(self.scale * weight, None)
        return weighted.with_scale(self.scale).restated(self.scale, self.alpha)

    def with_alpha(self, alpha: float | None) -> Update:
        """The same effect at another alpha; None stands for the rank."""
        return self.with_scale(alpha / self.rank if alpha and self.rank else 1.0)

    def restated(self, scale: float, alpha: float | None) -> Update:
        """The same tensors, read at another scale. For the kinds that have a scale of their own."""
        return replace(self, scale=scale, alpha=alpha)  # type: ignore[call-arg]

    @property
    def plain_alpha(self) -> float | None:
        """The alpha that gives its scale under the rule alpha / rank."""
        return None if self.rank is None or self.scale is None else float(f"{self.scale * self.rank:.12g}")

    def state_alpha(self) -> tuple[Self, TensorRef]:
        """Itself at a scale that kohya's alpha tensor can state, and that tensor."""
        # kohya takes an alpha of 0 for the rank, and ignores the alpha of a LoKr that is not factored.
        can_state = 0 < abs(self.plain_alpha or 0) < _LARGEST_ALPHA or self.scale == 1
        update = self if can_state else self.with_scale(1.0)
        return update, MemoryTensor(F32, (), struct.pack("<f", update.plain_alpha or 1))

    def idle_values(self) -> list[tuple[TensorRef, float]]:
        """Tensors and numbers, such that it changes nothing if a tensor is filled with its number."""
        return [(tensor, 0.0) for tensor in self.tensors().values()]

    def peft_settings(self) -> dict[str, Any]:
        """The config values without which peft would not make room for its tensors."""
        return {}

    def kohya_tensors(self) -> dict[str, TensorRef] | None:
        """Its tensors under the endings that kohya and ComfyUI read; None if they lack this kind."""
        return None


@dataclass(frozen=True, kw_only=True)
class Wrapper(Update):
    """An update made of others, which answers as the first of them does unless it knows better."""

    transposed = False
    if TYPE_CHECKING:

        @property
        def inner(self) -> Update: ...  # A field or a property.

        @property
        def shape(self) -> Shape: ...

    else:
        shape, is_additive, label, rank, alpha, scale = (
            property(operator.attrgetter(f"inner.{name}"))
            for name in ("shape", "is_additive", "label", "rank", "alpha", "scale")
        )

    def tensors(self) -> dict[str, TensorRef]:
        return self.inner.tensors()


@dataclass(frozen=True, kw_only=True)
class Opaque(Update):
    """The update of a method whose tensors mean nothing here. It fits any weight."""

    kind = "opaque"
    transposed = False
    shape = ()

    def tensors(self) -> dict[str, TensorRef]:
        return {}

    def fits(self, shape: Shape) -> bool:
        return True

    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        raise TypeError("only peft can apply it")


@dataclass(frozen=True, kw_only=True)
class Lora(Update):
    """Δ = scale·B·A. With a magnitude it is DoRA, which rescales each output unit to that length."""

    kind = "lora"
    set_field = "magnitude"
    peft_method = "LORA"
    sums_exactly = True
    a: TensorRef
    """[rank, in, *kernel]"""
    b: TensorRef
    """[out, rank, 1…]"""
    scale: float
    alpha: float | None = None
    magnitude: TensorRef | None = None
    bias: TensorRef | None = None
    embedding: bool = False

    @property
    def rank(self) -> int:
        return self.a.rows

    @property
    def shape(self) -> Shape:
        return (self.b.rows, *self.a.shape[1:])

    @property
    def transposed(self) -> bool | None:
        return True if self.embedding else None

    @property
    def is_additive(self) -> bool:
        return self.magnitude is None

    @property
    def needs_bias(self) -> bool:
        return self.bias is not None

    def tensors(self) -> dict[str, TensorRef]:
        name = "lora_embedding_{}" if self.embedding else "lora_{}.weight"
        optional = {"lora_B.bias": self.bias, "lora_magnitude_vector": self.magnitude}
        return {name.format("A"): self.a, name.format("B"): self.b} | {k: v for k, v in optional.items() if v}

    def flaw(self) -> str | None:
        a, b = self.a.shape, self.b.shape
        if len(b) < 2 or len(a) < 2 or a[0] != b[1] or math.prod(b[2:]) != 1:
            grouped = len(a) > 2 and len(b) > 2 and b[1] and a[0] > b[1] and a[0] % b[1] == 0
            cause = "peft does not merge a grouped convolution" if grouped else "their ranks differ"
            return f"A is {list(a)} and B is {list(b)}: {cause}"
        for name, tensor in (("magnitude", self.magnitude), ("bias", self.bias)):
            if tensor is not None and tensor.numel != b[0]:
                return f"the {name} has {tensor.numel} values for {b[0]} outputs"
        return None

    def on_bias(self) -> Update | None:
        return None if self.bias is None else Difference(delta=self.bias, factor=self.scale)

    @property
    def label(self) -> str:
        return "lora" if self.magnitude is None else "dora"

    def as_lora(self) -> Lora:
        return self

    def idle_values(self) -> list[tuple[TensorRef, float]]:
        return [(self.a, 0.0), (self.b, 0.0)]

    def kohya_tensors(self) -> dict[str, TensorRef] | None:
        if self.embedding:
            return None
        lora, alpha = self.state_alpha()
        tensors = {"lora_down.weight": lora.a, "lora_up.weight": lora.b, "alpha": alpha}
        if lora.magnitude:
            tensors["dora_scale"] = views.reshape(lora.magnitude, (lora.b.rows, *(1 for _ in lora.shape[1:])))
        if lora.bias:
            tensors["diff_b"] = views.scaled(lora.bias, lora.scale)
        return tensors

    def factors(self, transposed: bool = False) -> tuple[TensorRef, TensorRef]:
        """Two matrices whose product, times `scale`, has the stored weight's orientation."""
        a, b = views.as_matrix(self.a), views.as_matrix(self.b)
        return (views.transpose(a), views.transpose(b)) if transposed else (b, a)

    def with_scale(self, scale: float) -> Lora:
        factor = self.scale / scale
        bias = self.bias and views.scaled(self.bias, factor)
        return replace(self, b=views.scaled(self.b, factor), bias=bias, scale=scale, alpha=scale * self.rank)

    def padded(self, rank: int) -> Lora:
        """The same update of a matrix at a higher rank, filled up with zeros."""
        if not (extra := rank - self.rank):
            return self
        a = views.join([self.a, views.zeros(self.a.dtype, (extra, self.a.columns))])
        b = views.join([self.b, views.zeros(self.b.dtype, (self.b.rows, extra))], axis=1)
        return replace(self, a=a, b=b)

    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        if self.magnitude is None:
            return add_product(device, *self.factors(transposed), self.scale * weight)
        product = add_product(device, *self.factors(transposed), self.scale)
        return rescale(device, product, self.magnitude, weight, transposed)


def read_number(tensor: TensorRef) -> float:
    """Read a tensor of one element, such as kohya's alpha."""
    return float(read_floats(views.reshape(tensor, (1,)))[0])


@dataclass(frozen=True, kw_only=True)
class ParameterLora(Update):
    """LoRA on a bare parameter, such as fused experts. An adapter lists it under the parameter's name."""

    kind = "parameter"
    peft_method = "LORA"
    sums_exactly = True
    a: TensorRef
    """[experts·rank, ·], one block of rows per expert."""
    b: TensorRef
    """[·, rank·experts], with the experts' columns interleaved."""
    rank: int
    scale: float
    alpha: float | None = None
    peft_version: tuple[int, ...] | None = None
    """The release that wrote it, which decides the orientation where shapes cannot."""

    @property
    def experts(self) -> int:
        return self.a.rows // self.rank

    @property
    def shape(self) -> Shape:
        return (self.experts * self.b.rows, self.a.columns)

    def tensors(self) -> dict[str, TensorRef]:
        return {"lora_A.weight": self.a, "lora_B.weight": self.b}

    def flaw(self) -> str | None:
        a, b = self.a.shape, self.b.shape
        if len(a) != 2 or len(b) != 2 or a[0] != b[1] or a[0] % self.rank:
            return f"A is {list(a)} and B is {list(b)}: no whole number of experts at rank {self.rank}"
        return None

    def as_parameter(self) -> ParameterLora:
        return self

    def with_scale(self, scale: float) -> ParameterLora:
        return replace(self, b=views.scaled(self.b, self.scale / scale), scale=scale, alpha=scale * self.rank)

    def expert(self, index: int) -> Lora:
        a = views.take_rows(self.a, index * self.rank, (index + 1) * self.rank)
        b = views.strided(self.b, index, (self.b.rows, self.rank), (self.b.columns, self.experts))
        return Lora(a=a, b=b, scale=self.scale, alpha=self.alpha, sources=self.sources)

    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        raise TypeError("bind each expert by itself")


@dataclass(frozen=True, kw_only=True)
class Difference(Update):
    """A dense difference, added as it is: ComfyUI's `.diff`, or LoRA's effect on a bias."""

    kind = "difference"
    transposed = False
    sums_exactly = True
    is_resizable = False
    delta: TensorRef
    factor: float = 1.0

    @property
    def shape(self) -> Shape:
        return self.delta.shape

    def tensors(self) -> dict[str, TensorRef]:
        return {"diff": self.delta}

    def as_dense(self, weight: float = 1.0) -> TensorRef:
        return views.scaled(self.delta, self.factor * weight)

    def reweight(self, weight: float) -> Difference:
        return replace(self, factor=self.factor * weight)

    def kohya_tensors(self) -> dict[str, TensorRef]:
        return {"diff": self.as_dense()}

    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        delta = views.transpose(self.delta) if transposed else self.delta

        def apply(tile: Matrix, start: int) -> None:
            tile += device.load(delta, start, start + len(tile)) * (weight * self.factor)

        return Formula(apply)


CURRENT_ORIENTATION = (0, 19, 1)
"""The peft release since which B·A has the orientation of a Linear's weight."""


def stack_experts(experts: list[Lora], transposed: bool) -> ParameterLora:
    """One update for a fused parameter, from updates of one rank and scale for each of its experts."""
    rank, scale = experts[0].rank, experts[0].scale
    lefts, rights = zip(*(expert.factors(transposed) for expert in experts), strict=True)
    interleaved = views.join([views.reshape(left, (left.rows, rank, 1)) for left in lefts], axis=2)
    return ParameterLora(
        a=views.join(rights),
        b=views.as_matrix(interleaved),
        rank=rank,
        scale=scale,
        alpha=scale * rank,
        peft_version=CURRENT_ORIENTATION,
        sources=tuple(dict.fromkeys(source for expert in experts for source in expert.sources)),
    )
