"""An update: what an adapter does to one weight, as shape rules and a formula for a tile."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from adapterctl.tensors.ref import Shape, TensorRef

if TYPE_CHECKING:
    from adapterctl.adapters.kinds.lora import Lora
    from adapterctl.adapters.kinds.parameter import ParameterLora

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


class Formula(ABC):
    """Applies an update to the rows of one stored tensor, top to bottom."""

    needs_survey = False
    """Whether `survey` must see every tile before `apply` is called."""

    def survey(self, tile: Matrix, start: int) -> None:
        raise NotImplementedError

    @abstractmethod
    def apply(self, tile: Matrix, start: int) -> None:
        """Change `tile`, whose first row is row `start`, in place."""

    def factors(self, start: int, stop: int) -> tuple[Matrix, Matrix] | None:
        """Two matrices, if all that `apply` does to these rows is to add their product."""
        return None


@dataclass(frozen=True, kw_only=True)
class Update(ABC):
    """A kind must give `tensors`, `formula` and `shape`. The rest has defaults that suit most."""

    kind: ClassVar[str]
    peft_method: ClassVar[str | None] = None
    """The `peft_type` under which peft loads it, if it does."""
    sums_exactly: ClassVar[bool] = False
    """Whether a sum of updates of this kind is one of this kind again."""
    is_resizable: ClassVar[bool] = True
    states_whole_shape: ClassVar[bool] = True
    """False where its tensors give only one of the weight's sizes."""

    sources: tuple[str, ...] = ()
    """The input tensors that it accounts for."""

    # A kind has each of these as a field, as a property or not at all. A real property would bar the field.
    if TYPE_CHECKING:

        @property
        def rank(self) -> int | None: ...

        @property
        def alpha(self) -> float | None:
            """As the input stated it. `scale` alone decides the result."""

        @property
        def scale(self) -> float | None: ...

        @property
        def token_indices(self) -> tuple[int, ...] | None:
            """The rows of a table that it replaces."""

    else:
        rank = alpha = scale = token_indices = None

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

    @property
    def is_feedforward(self) -> bool:
        """Whether peft must find its module in `feedforward_modules`."""
        return False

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
        return None

    def with_set_values(self, values: TensorRef) -> Update:
        return self

    def on_table(self, table: TensorRef) -> Update:
        """Itself, told the values that its weight has before any adapter changes them."""
        return self

    def with_scale(self, scale: float) -> Update:
        """The same effect at another scale, with the difference multiplied into one factor."""
        return self

    def reweight(self, weight: float) -> Update | None:
        """`weight` times its effect, multiplied into one factor. None if its kind cannot express that."""
        if not self.is_additive or self.scale is None:
            return None
        if not self.scale:
            return self
        return (
            self.restated(self.scale * weight, None).with_scale(self.scale).restated(self.scale, self.alpha)
        )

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

    def idle_values(self) -> list[tuple[TensorRef, float]]:
        """It changes nothing if one of these tensors is filled with the number beside it."""
        return [(tensor, 0.0) for tensor in self.tensors().values()]

    def peft_settings(self) -> dict[str, Any]:
        """The config values without which peft would not make room for its tensors."""
        return {}

    def kohya_tensors(self) -> dict[str, TensorRef] | None:
        """Its tensors under the endings that kohya and ComfyUI read; None if they lack this kind."""
        return None


@dataclass(frozen=True, kw_only=True)
class Wrapper(Update):
    """An update made of others, which reports describe by the first of them."""

    @property
    @abstractmethod
    def inner(self) -> Update: ...

    @property
    def label(self) -> str:
        return self.inner.label

    @property
    def rank(self) -> int | None:
        return self.inner.rank

    @property
    def alpha(self) -> float | None:
        return self.inner.alpha

    @property
    def scale(self) -> float | None:
        return self.inner.scale

    @property
    def transposed(self) -> bool:
        return False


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
