"""Reads pickles without running them.

No name in a pickle is ever imported. It resolves to one of our tensor builders, a plain container,
or an inert stand-in that only records what it was given.
"""

from __future__ import annotations

import io
import pickle
import pickletools
from collections.abc import Callable
from typing import IO, Any, ClassVar

from adapterctl.storage import limits
from adapterctl.tensors import BY_NAME, DType, TensorRef, views

STORAGE_TYPES = {
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexFloatStorage": "complex64",
    "UntypedStorage": "uint8",
}
# A broadcast view may be larger than its storage, but not so large that writing it never ends.
_BROADCAST_ELEMENTS = 1 << 28

# Gives the bytes of the storage with this key, as a flat tensor of this type and element count.
StorageReader = Callable[[str, DType, int], TensorRef]


class StandIn:
    """An object of a class that we do not run: its name, arguments, state and items."""

    qualified_name: ClassVar[str] = ""
    args: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]

    def __new__(cls, *args: Any, **keywords: Any) -> StandIn:
        self = super().__new__(cls)
        self.args, self.state, self.items = args, None, {}
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.items[len(self.items)] = value


class Pickled:
    """A tensor inside a pickle. The wrapper keeps the pickle from setting attributes on the tensor."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: TensorRef) -> None:
        self.tensor = tensor

    def __setstate__(self, state: Any) -> None:
        """Ignore the attributes that a tensor subclass carried. They are not weights."""


class _Dict(dict[Any, Any]):
    """OrderedDict and defaultdict. A state dict's pickle sets `_metadata` on it."""


def measure_pickle(stream: IO[bytes], most_opcodes: int | None = None) -> int:
    """The length of the pickle that starts at the stream's position, once it is known to be bounded."""
    start = stream.tell()
    for count, (opcode, argument, position) in enumerate(pickletools.genops(_Bounded(stream))):  # type: ignore[arg-type]
        # The unpickler allocates its memo up to the largest index that it meets.
        if opcode.name in ("PUT", "LONG_BINPUT") and int(argument or 0) > count + 256:
            raise ValueError("a memo index is out of range")
        if opcode.name == "FRAME":
            limits.check_pickle_size(int(argument or 0))
        if opcode.name.startswith("EXT"):
            raise ValueError("it uses the extension registry")
        if count == most_opcodes:
            raise limits.Exceeded(f"a pickle of more than {most_opcodes:,} opcodes, outside a zip archive")
        limits.check_pickle_size((position or 0) - start)
    return stream.tell() - start


def unpickle(data: bytes, storage: StorageReader | None = None) -> Any:
    """The pickled value, with each tensor as a `Pickled`. Raises ValueError if it is malformed."""
    try:
        measure_pickle(io.BytesIO(data))
        return _Unpickler(data, storage).load()
    except (pickle.PickleError, EOFError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        raise ValueError(str(error) or type(error).__name__) from error
    except RecursionError as error:
        raise limits.Exceeded("a pickle that is nested too deeply") from error


class _Bounded:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.tell = stream, stream.tell

    def read(self, size: int) -> bytes:
        limits.check_pickle_size(size)
        return self._stream.read(size)

    def readline(self) -> bytes:
        return self._stream.readline(1 << 16)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, storage: StorageReader | None) -> None:
        super().__init__(io.BytesIO(data), encoding="latin1")
        self._storage = storage
        self._stand_ins: dict[str, type[StandIn]] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.cuda", "torch.storage") and STORAGE_TYPES.get(name, name) in BY_NAME:
            return BY_NAME[STORAGE_TYPES.get(name, name)]
        qualified = f"{module}.{name}"
        if builder := _BUILDERS.get(qualified):
            # A fresh function each time, since a pickle can set attributes on what it is given.
            return lambda *args: builder(*args)
        if qualified not in self._stand_ins:
            self._stand_ins[qualified] = type("StandIn", (StandIn,), {"qualified_name": qualified})
        return self._stand_ins[qualified]

    def persistent_load(self, identifier: Any) -> Any:
        if identifier[0] == "module":  # Legacy files record the source of pickled classes.
            return identifier[1]
        kind, dtype, key, _device, count, *view = identifier
        if kind != "storage" or self._storage is None or not isinstance(dtype, DType) or any(view):
            raise ValueError("it holds a kind of storage that is not known")
        return Pickled(self._storage(str(key), dtype, as_count(count)))


def as_count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError("a size is not a count")
    return value


def as_shape(value: Any) -> tuple[int, ...]:
    if len(value) > limits.TENSOR_AXES:
        raise limits.Exceeded(f"a tensor of more than {limits.TENSOR_AXES} axes")
    return tuple(map(as_count, value))


def as_dtype(value: Any) -> DType:
    if not isinstance(value, DType):
        raise ValueError("a tensor has a dtype that is not known")
    return value


def as_tensor(value: Any) -> TensorRef:
    if not isinstance(value, Pickled):
        raise ValueError("a tensor is missing")
    return value.tensor


def _build_tensor(storage: Pickled, offset: int, shape: Any, strides: Any, *_: Any) -> Pickled:
    if len(shape) != len(strides):
        raise ValueError("a tensor's shape and strides disagree")
    tensor = views.strided(storage.tensor, as_count(offset), as_shape(shape), as_shape(strides))
    if tensor.numel > max(storage.tensor.numel, _BROADCAST_ELEMENTS):
        raise ValueError("a tensor is far larger than its storage")
    return Pickled(tensor)


def _build_typed_tensor(storage: Pickled, offset: int, shape: Any, strides: Any, *rest: Any) -> Pickled:
    typed = Pickled(views.reinterpret(storage.tensor, as_dtype(rest[2])))
    return _build_tensor(typed, offset, shape, strides)


def _build_subclass(build: Callable[..., Any], _type: Any, args: Any, state: Any) -> Any:
    """Build a subclass of tensor with its state, in which a DTensor has its values."""
    built = build(*args)
    built.__setstate__(state)
    return built


_BUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _build_tensor,
    "torch._utils._rebuild_tensor_v2": _build_tensor,
    "torch._utils._rebuild_tensor_v3": _build_typed_tensor,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": _build_subclass,
    "torch.Size": tuple,
    "collections.OrderedDict": _Dict,
    "collections.defaultdict": lambda *_: _Dict(),
    "builtins.set": list,
    "__builtin__.set": list,
}
