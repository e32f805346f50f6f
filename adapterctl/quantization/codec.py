"""What a quantized format provides: how it is recognised, decoded and encoded."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from adapterctl.adapters.names import parents
from adapterctl.architectures.configs import text_configs
from adapterctl.architectures.part import Part
from adapterctl.containers.checkpoint import Slot, find_main_dtype
from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.errors.findings import doubt, note
from adapterctl.quantization.views import Flipped, Grid
from adapterctl.storage.files import explain_input
from adapterctl.storage.text import as_number
from adapterctl.tensors import BF16, BY_NAME, F8_E8M0, F16, F32, U8, Array, DType, Shape, TensorRef, np, views
from adapterctl.tensors.floats import Draws, narrow, read_floats, round_to
from adapterctl.tensors.views import RowsOf
from adapterctl.text import counted, first_few

Settings = dict[str, Any]


@dataclass(frozen=True)
class Codec:
    method: str
    """The `quant_method` in a config. If several codecs share one, each decodes the tensors that it knows."""
    decode: Callable[[Decoding], None]
    encoders: tuple[Encoder, ...] = ()
    own_tensors: str | None = None
    """A pattern for the ends of the names that only its scales and packed weights have."""
    marker_keys: tuple[str, ...] = ()
    """The settings that give the format away where the config names no method."""
    find_settings: Callable[[Part], Settings | None] = lambda base: None
    """For a model whose config has no `quantization_config`."""
    settings_file: str | None = None
    """Where older releases kept the settings. Servers still look there, so a decoded model must lack it."""
    describes_itself: bool = False
    """Whether its tensors can be decoded with no config at all."""
    plain_values: Mapping[str, Any] = field(default_factory=dict)
    """Config fields of its own, with the values that they have in a floating-point model."""
    fields: str | None = None
    """The settings that are applied, or that are known not to change what the tensors mean."""
    config_keys: tuple[str, ...] = ()
    """Config fields of its own that a floating-point model lacks."""


SKIP_LISTS = (
    "ignore",
    "modules_to_not_convert",
    "llm_int8_skip_modules",
    "ignored_layers",
    "exclude_modules",
)
"""The settings that name the modules which are not quantized."""
FLOATS = (BF16, F16, F32)
_LARGEST_BLOCK_ROW = 1 << 22
"""A scale can be chosen again only with all of its values in memory."""

_USE_ORIGINAL = "Pass the floating-point model that it was made from with --base."
_ACTIVATION_SCALE = re.compile(
    r"[._]activation_scale$|\.(qscale_act|scale_input|input_scale_ub|(input|output)_(global_scale|scale|zero_point)"
    r"|([qkv]|kv)_(scale|zero_point))$"
)


class Packing(NamedTuple):
    """How one weight is stored."""

    format: str
    grids: Sequence[Grid]
    """Its matrices, whose values follow each other."""
    tensors: Mapping[str, TensorRef]
    """The stored tensors that hold the grids' codes, and then their scales and biases if those can change."""
    is_flipped: bool
    """Whether the weight is the transpose of its grid."""


@dataclass(eq=False, repr=False, slots=True)
class QuantizedWeight(TensorRef):
    """A decoded weight, in the type of the model's other weights."""

    format: str
    computed: TensorRef
    """The same values in the precision that the format's library computes with. Updates go onto these."""
    error: TensorRef | None = None
    """How far each value is from the original's, or is expected to be, where that can be told."""
    levels: TensorRef | None = None
    """A view that is built of the weight's grids, if `computed` is not."""
    dtype: DType = BF16

    def __post_init__(self) -> None:
        TensorRef.__init__(self, self.dtype, self.computed.shape, self.computed)

    def find_packing(self, names: Mapping[TensorRef, str]) -> Packing | None:
        """Find the grids and their tensors, given the name of each stored tensor."""
        if not (grids := _list_grids(self.levels or self.computed)):
            return None
        first, tensors = grids[0], {}
        is_tall = first.block[0] * first.columns > _LARGEST_BLOCK_ROW
        for view in [first.codes] if first.has_fixed_scales or is_tall else first.stored_views:
            while view not in names:
                view = view.parents[0]
            tensors[names[view]] = view
        return Packing(self.format, grids, tensors, isinstance(self.computed, Flipped))

    def read_into(self, buffer: memoryview, offset: int) -> None:
        views.cast(self.computed, self.dtype).read_into(buffer, offset)


def _list_grids(view: TensorRef) -> list[Grid]:
    return [view] if isinstance(view, Grid) else [grid for one in view.parents for grid in _list_grids(one)]


class Decoding:
    def __init__(self, base: Part, method: str, settings: dict[str, Any]) -> None:
        self.base, self.method, self.settings = base, method, settings
        self.unclaimed = dict(base.tensors)
        self.weights: dict[str, tuple[str, QuantizedWeight]] = {}
        """Each decoded weight with its name, by the name of its packed tensor."""
        self.dtype: DType | None = None
        """The type of the decoded weights, where the format decides it and not the config."""

    def setting(self, *keys: str, default: str) -> str:
        """The first of `keys` that is set, in lower case."""
        return str(next(filter(None, map(self.settings.get, keys)), default)).strip().lower()

    def doubt_fields(self, settings: Mapping[str, Any], known: str, place: str = "") -> None:
        """Stop a writer at any setting that is in use and is not among the `known` words."""
        words = {*known.split(), *SKIP_LISTS, "quant_method"}
        if unknown := [place + key for key, value in settings.items() if value and key not in words]:
            doubt(
                Code.QUANTIZED_BASE,
                f"the {self.method} settings of {self.base.label} have {', '.join(first_few(unknown))}, "
                "which adapterctl does not know and which may change what the weights mean",
                _USE_ORIGINAL,
            )

    def doubt_companions(self) -> None:
        """Stop a writer at any tensor that lies beside a quantized weight and was not applied to it."""
        modules = {name.removesuffix(".weight") for name, _ in self.weights.values()}
        others = (name for name in self.unclaimed if not name.endswith((".weight", "bias")))
        if unknown := [name for name in others if not modules.isdisjoint(parents(name))]:
            what = f"{counted(len(unknown), 'tensor')} beside its {self.method} weights"
            message = f"{self.base.label} has {what} that adapterctl does not apply"
            doubt(Code.QUANTIZED_BASE, message, _USE_ORIGINAL, unknown)

    def stems(self, ending: str) -> list[str]:
        return [name.removesuffix(ending) for name in self.unclaimed if name.endswith(ending)]

    def take(
        self, name: str, dtypes: Collection[DType], shape: Shape | None = None, axes: Collection[int] = ()
    ) -> TensorRef:
        """Claim a tensor that must be there. One with `shape`'s number of elements may be flat."""
        tensor = self.unclaimed.pop(name, None)
        if tensor is None:
            raise self.damaged(name, "is missing")
        if tensor.dtype not in dtypes:
            raise self.damaged(name, f"is {tensor.dtype.name}, not {' or '.join(d.name for d in dtypes)}")
        if not tensor.numel or (axes and len(tensor.shape) not in axes):
            raise self.damaged(name, f"has the shape {list(tensor.shape)}")
        if shape is None:
            return tensor
        if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
            raise self.damaged(name, f"has the shape {list(tensor.shape)}, not {list(shape)}")
        return views.reshape(tensor, shape)

    def take_any(self, name: str, dtypes: Collection[DType], shape: Shape | None = None) -> TensorRef | None:
        return self.take(name, dtypes, shape) if name in self.unclaimed else None

    def take_scales(
        self, name: str, dtypes: Collection[DType], shape: Shape | None = None, meant: DType = F8_E8M0
    ) -> TensorRef:
        """Claim scales. Plain bytes are seen as the floats that they mean, by default 2^(byte − 127)."""
        scales = self.take(name, dtypes, shape)
        return views.reshape(views.reinterpret(scales, meant), scales.shape) if scales.dtype == U8 else scales

    def find_block(self, name: str, shape: Shape, grid: Shape, stated: Iterable[Shape] = ()) -> Shape:
        """The block that the scales `name` stand for: a stated one that fits, or one that divides evenly."""
        for block in stated:
            if all(-(-size // side) == count for size, side, count in zip(shape, block, grid, strict=True)):
                return min(block[0], shape[0]), min(block[1], shape[1])
        if shape[0] % grid[0] or shape[1] % grid[1]:
            raise self.misfit(name, shape)
        return shape[0] // grid[0], shape[1] // grid[1]

    def put(self, name: str, format: str, values: TensorRef, packed: str = "", **others: Any) -> None:
        """Have a `QuantizedWeight` stand as `name` where that tensor stood, or else the tensor `packed`."""
        if name in self.unclaimed:
            raise self.damaged(name, f"is stored beside its packed form {packed}")
        self.weights[packed or name] = name, QuantizedWeight(format, values, **others)

    def as_stored(self, module: str, weight: TensorRef) -> TensorRef:
        """[out, in] as the float model stores it: quantizers turn a Conv1D into a Linear."""
        return Flipped(weight) if len(weight.shape) == 2 and self.base.is_conv1d(module) else weight

    def drop(self, names: list[str], noun: str, why: str) -> None:
        for name in names:
            del self.unclaimed[name]
        if names:
            note(Code.DECODED, f"decoding leaves out {counted(len(names), noun)} {why}")

    def drop_activation_scales(self) -> None:
        names = list(filter(_ACTIVATION_SCALE.search, self.unclaimed))
        self.drop(names, "scale", "for activations, which a floating-point model does not use")

    def result(self) -> dict[str, TensorRef]:
        """All tensors, in the order of the files."""
        if not self.weights:
            return self.unclaimed
        stated = (c.get(key) for c in text_configs(self.base.config) for key in ("dtype", "torch_dtype"))
        known = [dtype for name in stated if (dtype := parse_float_type(name))]
        dtype = self.dtype or (known[0] if known else find_main_dtype(self.unclaimed.values()) or BF16)
        tensors: dict[str, TensorRef] = {}
        for name in self.base.tensors:
            if name in self.weights:
                new_name, weight = self.weights[name]
                tensors[new_name], weight.dtype = weight, dtype
            elif name in self.unclaimed:
                tensors[name] = self.unclaimed[name]
        return tensors

    def damaged(self, name: str, cause: str) -> InputError:
        message = f"{self.base.label}: {name} {cause}, so its {self.method} weight cannot be decoded"
        return explain_input(Code.BAD_QUANTIZATION, message)

    def misfit(self, name: str, shape: Shape) -> InputError:
        stored = list(self.base.tensors[name].shape)
        return self.damaged(name, f"has the shape {stored} for a weight of {list(shape)}")

    def unsupported(self, cause: str, details: Iterable[str] = ()) -> UnsupportedError:
        message = f"{self.base.label} {cause}"
        return UnsupportedError(message, code=Code.QUANTIZED_BASE, details=details, hint=_USE_ORIGINAL)

    def undecoded(self, what: str) -> UnsupportedError:
        return self.unsupported(f"is {what}, which adapterctl does not decode")


def parse_float_type(name: Any) -> DType | None:
    dtype = BY_NAME.get(str(name).strip().lower().removeprefix("torch."))
    return dtype if dtype in FLOATS else None


class Encoded(NamedTuple):
    codes: Array
    scales: Array
    restore: Callable[[], Array]
    """The float32 rows that they stand for."""

    def same_as(self, other: Encoded) -> bool:
        return np.array_equal(self.codes, other.codes) and np.array_equal(self.scales, other.scales)


@dataclass(frozen=True)
class Encoder(ABC):
    """A format's encoder, which turns [out, in] weights into codes and scales as its own library does."""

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
    claimed_endings: ClassVar[tuple[str, ...]] = ()
    """The loader takes a tensor whose stored name ends so for a weight's scale."""
    is_for_servers: ClassVar[bool] = False
    """Whether it must leave out the layers that vLLM would not load in it."""
    rounds_first_to: ClassVar[DType | None] = None
    """The type to which the library rounds a weight before it quantizes it."""
    restores_to: ClassVar[DType | None] = None
    """The type in which the library computes with the weight, if that is not the weight's own."""

    @property
    def takes_draws(self) -> bool:
        """Whether it can round stochastically. It cannot where another program chooses the codes."""
        return True

    def adapt_to(self, shapes: Sequence[Shape]) -> Encoder:
        """The encoder whose block suits a model with these weights."""
        return self

    def fits(self, shape: Shape) -> bool:
        return True

    def count_block_rows(self, columns: int) -> int:
        """The number of rows at whose multiples a band can be encoded alone."""
        return self.block

    @abstractmethod
    def encode(self, values: Array, draws: Draws | None = None) -> Encoded:
        """Encode rows. With `draws`, the scaled values first go through `pick_levels`."""

    @abstractmethod
    def list_slots(self, name: str, shape: Shape, dtype: DType) -> list[Slot]:
        """The tensors that stand for one weight: its codes, its scales, and then any constants."""

    def make_config_entry(self, dtype: DType, skipped: list[str]) -> dict[str, Any]:
        """The model's `quantization_config`. `skipped` names the modules that stay in floating point."""
        return {}


def quantize_and_restore(weight: TensorRef, encoder: Encoder, is_conv1d: bool) -> TensorRef:
    linear, dtype = Flipped(weight) if is_conv1d else weight, encoder.restores_to or weight.dtype

    def restore_rows(start: int, stop: int) -> Array:
        unit = encoder.count_block_rows(linear.columns)
        first = start - start % unit
        values = read_floats(linear, first, min(stop + -stop % unit, linear.rows))
        if encoder.rounds_first_to:
            values = round_to(values, encoder.rounds_first_to)
        with np.errstate(all="ignore"):
            return narrow(encoder.encode(values).restore()[start - first : stop - first], dtype)

    restored: TensorRef = RowsOf(restore_rows, dtype, linear.shape, linear)
    restored = Flipped(restored) if is_conv1d else restored
    return QuantizedWeight(encoder.name, restored, views.subtract(restored, weight), dtype=weight.dtype)


def parse_block(value: Any) -> list[Shape]:
    """A config's `[rows, columns]` or `"RxC"`, if it is one."""
    sides = value.split("x") if isinstance(value, str) else value if isinstance(value, list) else []
    numbers = [int(side) for side in (as_number(side) or 0 for side in sides) if side > 0 and side % 1 == 0]
    return [(numbers[0], numbers[1])] if len(numbers) == len(sides) == 2 else []
