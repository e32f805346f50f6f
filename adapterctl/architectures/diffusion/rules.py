"""Rules between a model's original names and diffusers' names. Each runs both ways.

In a rule or a table of names, `*` stands for a block's number.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, Literal, Self, TypeVar

from adapterctl.adapters.kinds.wrappers import mixes_rows, stacked, swap_halves, unstacked
from adapterctl.adapters.update import Lora, Update
from adapterctl.tensors import np, split_rows, views
from adapterctl.tensors.floats import read_floats

Value = TypeVar("Value")

_SLOT = re.compile(r"[0-9]+|\*")
_NUMBER = re.compile(r"0|[1-9][0-9]{0,3}")
_LEAF = re.compile(r"\.(in_proj_)?(weight|bias)$")


class Names(Generic[Value]):
    """A table of names. It undoes kohya's flattening, which turns dots into underscores."""

    def __init__(self, entries: Iterable[tuple[str, Value]]) -> None:
        self._by_outline: dict[str, list[tuple[str, list[str], Value]]] = defaultdict(list)
        for pattern, value in entries:
            outline, slots = _take_numbers(pattern)
            self._by_outline[outline].append((pattern, slots, value))

    def match(self, name: str) -> Iterator[tuple[str, list[str], Value]]:
        """For each entry that `name` spells, flattened or not: its dotted form, its numbers and its value."""
        outline, given = _take_numbers(name)
        for pattern, slots, value in self._by_outline.get(outline, ()):
            numbers = [number for slot, number in zip(slots, given, strict=True) if slot == "*"]
            dotted = fill_in(pattern, numbers)
            if name in (dotted, flatten(dotted)) and all(map(_NUMBER.fullmatch, numbers)):
                yield dotted, numbers, value

    def find(self, name: str) -> str | None:
        return next((dotted for dotted, _, _ in self.match(name)), None)

    def __contains__(self, name: str) -> bool:
        return self.find(name) == name


def flatten(name: str) -> str:
    return name.replace(".", "_")


def fill_in(pattern: str, numbers: Sequence[str]) -> str:
    return pattern.replace("*", "{}").format(*numbers)


def find_owner(tensor: str) -> str:
    """The module that holds a weight or a bias. Any other tensor counts as a module of its own."""
    return _LEAF.sub("", tensor)


@functools.lru_cache(maxsize=1 << 13)  # Every family is asked about the same names.
def _take_numbers(name: str) -> tuple[str, list[str]]:
    return _SLOT.sub("*", flatten(name)), _SLOT.findall(name)


InComfy = Literal["always", "dotted", "none"]


@dataclass(frozen=True)
class Rule:
    """A change of name, and perhaps of the order of rows."""

    native: str
    modules: tuple[str, ...]
    in_comfy: InComfy = "always"
    """Whether ComfyUI matches `native` both dotted and flattened, only dotted, or not at all."""
    test: Callable[[Update], bool] | None = field(default=None, compare=False)
    """Set where only an update's shape or keys tell the native weight from a relative's."""
    turn: Callable[[Update], Update] | None = None
    """Reorders the rows, and is its own inverse."""

    @property
    def motion(self) -> object:
        """What it does to rows, to compare rules by. None for a mere change of name."""
        return self.turn if type(self) is Rule else type(self)

    def accepts(self, update: Update) -> bool:
        """Whether `update` can be for the native weight."""
        return self.test is None or self.test(update)

    def to_diffusers(self, update: Update) -> dict[str, Update]:
        return {self.modules[0]: self.turn(update) if self.turn else update}

    def to_native(self, updates: Mapping[str, Update]) -> Update:
        """One update from those in `updates` that are for this rule's modules."""
        return self.to_diffusers(updates[self.modules[0]])[self.modules[0]]

    def is_spelled_in(self, update: Update) -> bool:
        """Whether `update` was read from keys with this native name."""
        is_named = any(f"{flatten(self.native)}_" in flatten(key) for key in update.sources)
        return is_named and Rule.accepts(self, update)

    def fill_in(self, numbers: Sequence[str]) -> Self:
        modules = tuple(fill_in(module, numbers) for module in self.modules)
        return replace(self, native=fill_in(self.native, numbers), modules=modules)


@dataclass(frozen=True, kw_only=True)
class Fusion(Rule):
    shares: tuple[int, ...]
    inputs: int | None

    def accepts(self, update: Update) -> bool:
        unit, rest = divmod(update.shape[0], sum(self.shares))
        has_inputs = self.inputs is None or update.shape[1:] in ((), (self.inputs * unit,))
        is_whole = has_inputs and len(update.shape) <= 2 and not rest
        return is_whole and not mixes_rows(update) and super().accepts(update)

    def to_diffusers(self, update: Update) -> dict[str, Update]:
        unit = update.shape[0] // sum(self.shares)
        parts = dict(zip(self.modules, unstacked(update, [s * unit for s in self.shares]), strict=True))
        loras = {module: lora for module, part in parts.items() if (lora := part.as_lora())}
        if all(read_floats(lora.b, 0, 1).all() for lora in loras.values()):  # One row shows a dense B.
            return parts
        # Fusing puts the parts' factors on a diagonal. Without this, each round trip would add ranks.
        narrow = {module: _drop_unused_ranks(lora) for module, lora in loras.items()}
        return {module: part for module, part in narrow.items() if part} or parts

    def to_native(self, updates: Mapping[str, Update]) -> Update:
        parts = [updates.get(module) for module in self.modules]
        bands = list(zip(parts, self.shares, strict=True))
        unit = next(part.shape[0] // share for part, share in bands if part)
        return stacked(parts, [part.shape[0] if part else share * unit for part, share in bands])


def rename(native: str, module: str, *, fits: Callable[[int, int], bool] | None = None) -> Rule:
    """Make a rule for a change of name. `fits` tests a matrix's rows and columns."""

    def test(update: Update) -> bool:
        return not (fits and update.states_whole_shape and len(update.shape) == 2) or fits(*update.shape)

    return Rule(native, (module,), test=test)


def rename_each(modules: Mapping[str, str]) -> list[Rule]:
    return [rename(native, module) for native, module in modules.items()]


def keep(*names: str) -> list[Rule]:
    """Make rules for modules that have one name everywhere."""
    return [rename(name, name) for name in names]


def parameter(native: str, module: str | None = None) -> Rule:
    """Make a rule for a tensor that is no layer's weight, by its whole name."""
    return Rule(native, (module or native,), "dotted")


def fuse(native: str, *modules: str, shares: tuple[int, ...] | None = None, inputs: int | None = 1) -> Rule:
    """Make a rule for a native weight that holds the rows of `modules` in turn.

    `shares` are their heights, and `inputs` is the number of columns in the same unit, if that is fixed.
    """
    return Fusion(native, modules, shares=shares or (1,) * len(modules), inputs=inputs)


def swap(native: str, module: str) -> Rule:
    """Make a rule for two weights that have the halves of their rows in opposite order."""
    return Rule(
        native, (module,), test=lambda u: u.states_whole_shape and not u.shape[0] % 2, turn=swap_halves
    )


def alias(rules: Iterable[Rule], in_comfy: InComfy = "none") -> list[Rule]:
    """Mark `rules` as being for native names that are not ComfyUI's own."""
    return [replace(rule, in_comfy=in_comfy) for rule in rules]


def nest(native_block: str, block: str, rules: Iterable[Rule]) -> list[Rule]:
    """Put `rules` inside a block. Either side may lack that level."""
    start, own = (f"{name}." if name else "" for name in (native_block, block))
    return [replace(r, native=start + r.native, modules=tuple(own + m for m in r.modules)) for r in rules]


def within(blocks: str, rules: Sequence[Rule]) -> list[Rule]:
    """Put `rules` inside each of the space-separated `blocks`, which have one name everywhere."""
    return [rule for block in blocks.split() for rule in nest(block, block, rules)]


def attention(
    qkv: str, out: str, norm: str = "", *, is_text: bool = False, inputs: int | None = 1
) -> list[Rule]:
    """Make the rules of an attention from its native names, in which `{}` stands for q, k or v.

    A `qkv` without `{}` is fused. `is_text`: it is the text's side of a joint attention.
    """
    projection, own_norm = ("add_{}_proj", "norm_added_{}") if is_text else ("to_{}", "norm_{}")
    apart = {qkv.format(part): projection.format(part) for part in "qkv"}
    fused = fuse(qkv, *map(projection.format, "qkv"), inputs=inputs)
    return [
        *(rename_each(apart) if "{}" in qkv else [fused]),
        rename(out, "to_add_out" if is_text else "to_out.0"),
        *(rename(norm.format(part), own_norm.format(part)) for part in "qk" if norm),
    ]


def feed_forward(first: str, second: str) -> list[Rule]:
    """Make the rules for diffusers' `FeedForward`."""
    return rename_each({first: "net.0.proj", second: "net.2"})


def linears(*natives: str) -> list[Rule]:
    """Make the rules for layers that diffusers calls `linear_1`, `linear_2` and so on."""
    return [rename(native, f"linear_{number}") for number, native in enumerate(natives, 1)]


QKV = ("attn.to_q", "attn.to_k", "attn.to_v")
FC_MLP = feed_forward("fc1", "fc2")
TWO_LINEARS = linears("0", "2")
TIMESTEP_MLP = linears("mlp.0", "mlp.2")
SAME_LINEARS = linears("linear_1", "linear_2")
SAME_ATTENTION = attention("to_{}", "to_out.0", "norm_{}")


def _drop_unused_ranks(lora: Lora) -> Lora | None:
    """Drop the ranks at either end that B does not use."""
    b = views.as_matrix(lora.b)
    used = np.zeros(lora.rank, bool)
    for start, stop in split_rows(b.rows, b.columns):
        used |= read_floats(b, start, stop).any(0)
    if not used.any():
        return lora if lora.magnitude or lora.bias else None
    first, last = (int(rank) for rank in np.flatnonzero(used)[[0, -1]])
    rank = last + 1 - first
    return replace(
        lora,
        a=views.take_rows(lora.a, first, last + 1),
        b=views.strided(b, first, (b.rows, rank), (b.columns, 1)),
        alpha=lora.scale * rank,
    )
