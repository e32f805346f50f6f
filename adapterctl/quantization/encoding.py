"""What a quantized format provides in order to be written."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from adapterctl.containers.container import Slot
from adapterctl.tensors.arrays import Array, np
from adapterctl.tensors.dtypes import F32, DType
from adapterctl.tensors.ref import MemoryTensor, Shape
from adapterctl.tensors.stochastic import Draws


class Encoded(NamedTuple):
    codes: Array
    scales: Array
    restore: Callable[[], Array]
    """The float32 rows that they stand for."""

    def same_as(self, other: Encoded) -> bool:
        return np.array_equal(self.codes, other.codes) and np.array_equal(self.scales, other.scales)


@dataclass(frozen=True)
class Encoder(ABC):
    """Turns [out, in] weights into codes and scales, by the same operations as the format's own library."""

    name: str
    block: int = 1
    is_for_output: bool = True
    """Whether `--quantize` offers it."""
    is_for_training: bool = True
    """Whether `--as-quantized` offers it."""
    weight_type: DType = F32
    """The type of the model's weights, to which some decoders round their levels."""
    takes_experts: ClassVar[bool] = False
    takes_conv1d: ClassVar[bool] = True
    rounds_first_to: ClassVar[DType | None] = None
    """The type to which the library rounds a weight before it quantizes it."""
    restores_to: ClassVar[DType | None] = None
    """The type in which the library computes with the weight, if that is not the weight's own."""

    @property
    def takes_draws(self) -> bool:
        """False where another program chooses the codes."""
        return True

    def adapt_to(self, shapes: Sequence[Shape]) -> Encoder:
        """The encoder whose block suits a model with these weights."""
        return self

    def fits(self, shape: Shape) -> bool:
        return True

    def count_block_rows(self, columns: int) -> int:
        """A band of rows can be encoded alone if it starts at a multiple of this."""
        return self.block

    @abstractmethod
    def encode(self, values: Array, draws: Draws | None = None) -> Encoded:
        """With `draws`, the scaled values first go through `pick_levels`, with the decoder's levels."""

    @abstractmethod
    def list_slots(self, name: str, shape: Shape, dtype: DType) -> list[Slot]:
        """The tensors that stand for one weight: its codes, its scales, and then any constants."""

    @abstractmethod
    def make_config_entry(self, dtype: DType, skipped: list[str]) -> dict[str, Any]:
        """The model's `quantization_config`. `skipped` names the modules that stay in floating point."""


def make_constant(name: str, dtype: DType, shape: Shape, data: bytes) -> Slot:
    return Slot(name, dtype, shape, MemoryTensor(dtype, shape, data))


def invert_safely(largest: Array) -> Array:
    return np.asarray(1 / np.maximum(largest, np.float32(1e-30)))
