"""Updates that are made of others.

kohya and LyCORIS put magnitudes and a bias around a core of any kind. And updates are cut and joined by
output rows, for layers that one model fuses and another keeps apart.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from adapterctl.adapters.kind import ModuleFault, Tensors
from adapterctl.adapters.kinds import KINDS
from adapterctl.adapters.kinds.lycoris import Oft
from adapterctl.adapters.update import Device, Difference, Formula, Lora, Matrix, Update, Wrapper, rescale
from adapterctl.errors import Code
from adapterctl.tensors import F32, Shape, TensorRef, has_same_bytes, views


@dataclass(frozen=True, kw_only=True)
class Biased(Wrapper):
    """A difference added to a layer's bias, beside any update of its weight: ComfyUI's `.diff_b`."""

    kind = "biased"
    needs_bias = True
    on_weight: Update | None
    bias: TensorRef

    @property
    def inner(self) -> Update:
        return self.on_weight or self.on_bias()

    @property
    def core(self) -> Update | None:
        return self.on_weight and self.on_weight.core

    @property
    def set_values(self) -> TensorRef | None:
        return self.on_weight.set_values if self.on_weight else None

    def with_set_values(self, values: TensorRef) -> Biased:
        return replace(self, on_weight=self.on_weight and self.on_weight.with_set_values(values))

    def fits(self, shape: Shape) -> bool:
        return self.on_weight.fits(shape) if self.on_weight else shape[:1] == self.bias.shape

    def on_bias(self) -> Update:
        return Difference(delta=self.bias)

    def tensors(self) -> dict[str, TensorRef]:
        return (self.on_weight.tensors() if self.on_weight else {}) | {"lora_B.bias": self.bias}

    def flaw(self) -> str | None:
        if flaw := self.on_weight and self.on_weight.flaw():
            return flaw
        sound = len(self.bias.shape) == 1 and self.bias.shape == self.shape[:1]
        if self.on_weight and self.on_weight.as_dense() and len(self.shape) > 2:
            sound |= self.bias.shape == self.shape[1:2]  # A transposed convolution has its inputs first.
        return None if sound else f"the bias is {list(self.bias.shape)} for a weight of {list(self.shape)}"

    def with_scale(self, scale: float) -> Biased:
        return replace(self, on_weight=self.on_weight and self.on_weight.with_scale(scale))

    def reweight(self, weight: float) -> Biased | None:
        on_weight = self.on_weight and self.on_weight.reweight(weight)
        if self.on_weight and not on_weight:
            return None
        return replace(self, on_weight=on_weight, bias=views.scaled(self.bias, weight))

    def idle_values(self) -> list[tuple[TensorRef, float]]:
        return self.on_weight.idle_values() if self.on_weight else []

    def kohya_tensors(self) -> dict[str, TensorRef] | None:
        on_weight = self.on_weight.kohya_tensors() if self.on_weight else {}
        return None if on_weight is None else on_weight | {"diff_b": self.bias}

    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        return self.on_weight.formula(device, weight, False) if self.on_weight else Formula(lambda *_: None)


@dataclass(frozen=True, kw_only=True)
class Decomposed(Wrapper):
    """LyCORIS's DoRA, on top of any update and along either axis. peft's own is part of `Lora`."""

    kind = "decomposed"
    is_additive = False
    set_field = "magnitude"
    inner: Update
    magnitude: TensorRef
    """[out, 1…], or [1, in, 1…] for the length of each input's weights."""

    @property
    def on_inputs(self) -> bool:
        return self.magnitude.rows != self.shape[0]

    @property
    def core(self) -> Update:
        return self.inner

    def fits(self, shape: Shape) -> bool:
        return self.inner.fits(shape) and (not self.on_inputs or shape[1:2] == (self.magnitude.numel,))

    def tensors(self) -> dict[str, TensorRef]:
        return self.inner.tensors() | {"dora_scale": self.magnitude}

    def flaw(self) -> str | None:
        if flaw := self.inner.flaw():
            return flaw
        own, shape, count = self.magnitude.shape, self.shape, self.magnitude.numel
        # A flattened kernel hides the number of inputs, but for being a multiple of it.
        fits_inputs = own[:2] == (1, count) and len(shape) > 1 and not shape[1] % count
        sound = fits_inputs if self.on_inputs else count == shape[0]
        return None if sound else f"dora_scale is {list(own)} for a weight of {list(shape)}"

    def with_scale(self, scale: float) -> Decomposed:
        return replace(self, inner=self.inner.with_scale(scale))

    @property
    def label(self) -> str:
        name = "dora" if self.inner.label == "lora" else f"{self.inner.label} with dora"
        return f"{name} on inputs" if self.on_inputs else name

    def kohya_tensors(self) -> dict[str, TensorRef] | None:
        direction = self.inner.kohya_tensors()
        return direction and direction | {"dora_scale": self.magnitude}

    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        return rescale(device, self.inner.formula(device, 1.0, False), self.magnitude, weight, self.on_inputs)


@dataclass(frozen=True, kw_only=True)
class Overshot(Wrapper):
    """ai-toolkit's DoRA where alpha is not the rank: a DoRA at scale 1, and then the rest of the scale."""

    kind = "overshot"
    label = "dora with ai-toolkit's scale"
    is_resizable = False
    inner: Lora

    def flaw(self) -> str | None:
        return self.inner.flaw()

    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        dora = replace(self.inner, scale=1.0).formula(device, weight, False)
        rest = replace(self.inner, magnitude=None, scale=self.inner.scale - 1).formula(device, weight, False)

        def apply(tile: Matrix, start: int) -> None:
            dora.apply(tile, start)
            rest.apply(tile, start)

        return Formula(apply)


EXTRAS = ("alpha", "dora_scale", "lora_magnitude_vector", "lora_B.bias", "diff_b", "scalar")
"""The roles that go on top of a module's core."""


def read_core(tensors: Tensors) -> Update | None:
    """Read an update at scale 1. None unless `tensors` are exactly those of one kind."""
    if tensors.keys() == {"diff"}:
        return Difference(delta=tensors["diff"]) if tensors["diff"].shape else None
    return next(filter(None, (kind.read_kohya and kind.read_kohya(tensors) for kind in KINDS.values())), None)


def with_extras(core: Update | None, extras: Tensors) -> Update | None:
    """Put magnitudes and a bias around `core`. None if they cannot belong together."""
    magnitude, bias = extras.get("dora_scale"), extras.get("diff_b")
    update: Update | None = core
    if isinstance(core, Lora):
        own_magnitude, own_bias = extras.get("lora_magnitude_vector"), extras.get("lora_B.bias")
        if (magnitude and (own_magnitude or own_bias)) or (bias and own_bias):
            return None
        if magnitude and magnitude.numel == magnitude.rows == core.b.rows:
            kernel = (1,) * len(core.a.shape[2:])
            own_magnitude = views.reshape(magnitude, (1, core.b.rows, *kernel) if kernel else (core.b.rows,))
            magnitude = None
        if bias and core.scale and not (magnitude or own_magnitude):
            own_bias, bias = views.scaled(bias, 1 / core.scale), None
        update = replace(core, magnitude=own_magnitude, bias=own_bias)
    elif "lora_magnitude_vector" in extras or "lora_B.bias" in extras:
        return None
    if magnitude:
        if update is None:
            return None
        update = Decomposed(inner=update, magnitude=magnitude)
    return Biased(on_weight=update, bias=bias) if bias else update


def with_extras_of(core: Update | None, originals: Sequence[Update], bias: TensorRef | None) -> Update:
    """Put `core` in place of the cores of `originals`. Only a lone original may have magnitudes."""
    first = originals[0].on_weight if isinstance(originals[0], Biased) else originals[0]
    if core and isinstance(first, Decomposed):
        core = replace(first, inner=core)
    if bias and any(isinstance(original, Biased) for original in originals):
        return Biased(on_weight=core, bias=bias)
    assert core is not None
    return replace(core, bias=bias) if isinstance(core, Lora) else core


@dataclass(frozen=True, kw_only=True)
class Rows(Wrapper):
    """Some rows of an update whose own tensors cannot be cut."""

    kind = "rows"
    inner: Update
    start: int
    stop: int
    factor: float = 1.0

    @property
    def shape(self) -> Shape:
        return (self.stop - self.start, *self.inner.shape[1:])

    @property
    def needs_bias(self) -> bool:
        return self.inner.needs_bias

    def fits(self, shape: Shape) -> bool:
        return shape[:1] == self.shape[:1] and self.inner.fits((self.inner.shape[0], *shape[1:]))

    def on_bias(self) -> Update | None:
        on_bias = self.weighted_whole.on_bias()
        return on_bias and rows_of(on_bias, self.start, self.stop)

    def reweight(self, weight: float) -> Rows | None:
        return replace(self, factor=self.factor * weight) if self.inner.reweight(weight) else None

    @property
    def weighted_whole(self) -> Update:
        return (self.factor != 1 and self.inner.reweight(self.factor)) or self.inner

    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        whole = self.weighted_whole.formula(device, weight, False)
        return _on_runs([(range(self.stop - self.start), self.start, whole)])


@dataclass(frozen=True, kw_only=True)
class Stacked(Wrapper):
    """Updates for bands of one weight's rows. A band with None stays as it is."""

    kind = "stacked"
    parts: tuple[Update | None, ...]
    heights: tuple[int, ...]

    def bands(self) -> list[tuple[int, int, Update]]:
        """Each update with its first row, and the row after its last."""
        edges = itertools.pairwise(itertools.accumulate(self.heights, initial=0))
        return [(*band, part) for band, part in zip(edges, self.parts, strict=True) if part]

    @property
    def shape(self) -> Shape:
        return (sum(self.heights), *max((part.shape[1:] for _, _, part in self.bands()), key=len))

    @property
    def inner(self) -> Update:
        return next(filter(None, self.parts))

    @property
    def is_additive(self) -> bool:
        return all(part.is_additive for _, _, part in self.bands())

    @property
    def needs_bias(self) -> bool:
        return any(part.needs_bias for _, _, part in self.bands())

    def fits(self, shape: Shape) -> bool:
        return shape[:1] == self.shape[:1] and all(
            part.fits((stop - start, *shape[1:])) for start, stop, part in self.bands()
        )

    def on_bias(self) -> Update | None:
        parts = [part and part.on_bias() for part in self.parts]
        return stacked(parts, self.heights) if any(parts) else None

    def tensors(self) -> dict[str, TensorRef]:
        return {f"{role}.{start}": t for start, _, part in self.bands() for role, t in part.tensors().items()}

    def reweight(self, weight: float) -> Stacked | None:
        parts = tuple(part and part.reweight(weight) for part in self.parts)
        return replace(self, parts=parts) if parts.count(None) == self.parts.count(None) else None

    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        return _on_runs([(range(a, b), 0, p.formula(device, weight, False)) for a, b, p in self.bands()])


def _on_runs(runs: Sequence[tuple[range, int, Formula]]) -> Formula:
    """Apply each formula to a run of rows. The number is the one by which it knows the first of them."""

    def visit(tile: Matrix, start: int, surveys: bool = False) -> None:
        for rows, first, formula in runs:
            step = formula.survey if surveys else formula.apply
            skipped = max(0, -((rows.start - start) // rows.step))
            if step and skipped < len(rows) and rows[skipped] < start + len(tile):
                inside = slice(rows[skipped] - start, rows[-1] + 1 - start, rows.step)
                if rows.step == 1:
                    step(tile[inside], first + skipped)
                else:
                    values = tile[inside] * 1  # Formulas want rows that lie side by side.
                    step(values, first + skipped)
                    tile[inside] = values

    has_survey = any(formula.survey for _, _, formula in runs)
    return Formula(visit, functools.partial(visit, surveys=True) if has_survey else None)


@dataclass(frozen=True, kw_only=True)
class Scattered(Wrapper):
    """An update of a stored tensor that keeps its rows in other places than the weight in memory."""

    kind = "scattered"
    inner: Update
    turned: bool
    """Whether `inner` applies transposed, as an embedding's factors do."""
    runs: tuple[tuple[range, int], ...]
    """Rows of the stored tensor, each with the row in memory at which they begin."""
    stored_shape: Shape

    @property
    def shape(self) -> Shape:
        return self.stored_shape

    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        formula = self.inner.formula(device, weight, self.turned)
        return _on_runs([(rows, first, formula) for rows, first in self.runs])


def rows_of(update: Update, start: int, stop: int) -> Update:
    """Cut out some rows. The caller makes sure that each row's result does not depend on the other rows."""
    if isinstance(update, Lora):
        vectors = (update.magnitude, update.bias)
        magnitude, bias = (t and views.window(t, start, (stop - start,)) for t in vectors)
        return replace(update, b=views.take_rows(update.b, start, stop), magnitude=magnitude, bias=bias)
    if isinstance(update, Difference):
        return replace(update, delta=views.take_rows(update.delta, start, stop))
    if isinstance(update, Biased):
        on_weight = update.on_weight and rows_of(update.on_weight, start, stop)
        return replace(update, on_weight=on_weight, bias=views.take_rows(update.bias, start, stop))
    bands = {(top, end): part for top, end, part in update.bands()} if isinstance(update, Stacked) else {}
    return bands.get((start, stop)) or Rows(inner=update, start=start, stop=stop, sources=update.sources)


def stacked(parts: Sequence[Update | None], heights: Sequence[int]) -> Update:
    """One update for the bands together; of an ordinary kind wherever one can express it."""
    stack = Stacked(parts=tuple(parts), heights=tuple(heights))
    bands, first = stack.bands(), stack.inner
    joined: Update | None = None
    if isinstance(first, Rows) and len(bands) == len(parts) and first.inner.shape[0] == sum(heights):
        in_place = (
            isinstance(p, Rows) and p.inner is first.inner and (p.start, p.factor) == (top, first.factor)
            for top, _, p in bands
        )
        joined = first.weighted_whole if all(in_place) else None
    elif all(p.shape == (bottom - top, *first.shape[1:]) for top, bottom, p in bands):
        joined = _one_lora(stack) or _one_difference(stack)
    sources = dict.fromkeys(source for _, _, part in bands for source in part.sources)
    return replace(joined or _one_biased(stack) or stack, sources=tuple(sources))


def unstacked(update: Update, heights: Sequence[int], groups: int = 1) -> list[Update]:
    """The updates of the layers that one weight fuses. Each of its `groups` has a share of every layer."""
    shares = [height // groups for height in heights]
    tops = itertools.accumulate(shares, initial=0)
    return [
        _gather(update, [(top + group * sum(shares), share) for group in range(groups)])
        for top, share in zip(tops, shares, strict=False)
    ]


def interleaved(update: Update, heights: Sequence[int], groups: int) -> Update:
    """A stack of layers in the row order of `groups`, each of which has a share of every layer."""
    if isinstance(update, Lora) and not (update.magnitude or update.bias) and len(set(heights)) == 1:
        b = views.reshape(update.b, (len(heights), groups, update.b.numel // len(heights) // groups))
        return replace(update, b=views.reshape(views.permute(b, (1, 0, 2)), update.b.shape))
    bands = list(zip(itertools.accumulate(heights, initial=0), (h // groups for h in heights), strict=False))
    return _gather(update, [(top + group * share, share) for group in range(groups) for top, share in bands])


def _gather(update: Update, bands: Sequence[tuple[int, int]]) -> Update:
    """The rows of `bands`, each a first row and a height, in that order."""
    parts = [rows_of(update, top, top + height) for top, height in bands]
    return parts[0] if len(parts) == 1 else stacked(parts, [height for _, height in bands])


def mixes_rows(update: Update | None) -> bool:
    """Whether a row's result depends on other rows, so that it cannot be cut by rows."""
    if isinstance(update, Biased):
        return mixes_rows(update.on_weight)
    return isinstance(update, Oft) or (isinstance(update, Decomposed) and update.on_inputs)


def swap_halves(update: Update) -> Update:
    rows = update.shape[0]
    if isinstance(update, Decomposed) and update.on_inputs:
        return replace(update, inner=swap_halves(update.inner))
    if isinstance(update, Biased) and update.on_weight:
        biases = [views.take_rows(update.bias, rows // 2, rows), views.take_rows(update.bias, 0, rows // 2)]
        return replace(update, on_weight=swap_halves(update.on_weight), bias=views.join(biases))
    return _gather(update, [(rows // 2, rows - rows // 2), (0, rows // 2)])


def _one_biased(stack: Stacked) -> Biased | None:
    weights = [part.on_weight if isinstance(part, Biased) else part for part in stack.parts]
    if not any(isinstance(part, Biased) for part in stack.parts) or any(w and w.needs_bias for w in weights):
        return None
    if not (bias := (on_bias := stack.on_bias()) and on_bias.as_dense()):
        return None
    return Biased(on_weight=stacked(weights, stack.heights) if any(weights) else None, bias=bias)


def _one_difference(stack: Stacked) -> Difference | None:
    deltas = [
        part.as_dense() if part else views.zeros(F32, (height, *stack.shape[1:]))
        for part, height in zip(stack.parts, stack.heights, strict=True)
    ]
    return Difference(delta=views.join(list(filter(None, deltas)))) if all(deltas) else None


def _one_lora(stack: Stacked) -> Lora | None:
    """Join LoRAs. Parts that share an A keep it; otherwise the As are stacked, and the Bs on a diagonal."""
    loras = {index: part for index, part in enumerate(stack.parts) if isinstance(part, Lora)}
    magnitudes = [lora.magnitude for lora in loras.values() if lora.magnitude]
    if len(loras) < len(stack.bands()) or len(stack.shape) != 2:
        return None
    if len(magnitudes) not in (0, len(stack.parts)):  # The other rows' lengths are in the base.
        return None
    first = next(iter(loras.values()))
    scale = first.scale or 1.0
    loras = {index: lora.with_scale(scale) for index, lora in loras.items()}
    shared = all(has_same_bytes(lora.a, first.a) for lora in loras.values())
    b, bias = _join_outputs(loras, stack.heights, shared)
    a = views.join([first.a] if shared else [lora.a for lora in loras.values()])
    return Lora(
        a=a,
        b=b,
        scale=scale,
        alpha=scale * a.rows,
        magnitude=views.join([views.reshape(m, (m.numel,)) for m in magnitudes]) if magnitudes else None,
        bias=bias if stack.needs_bias else None,
    )


def _join_outputs(
    loras: dict[int, Lora], heights: Sequence[int], shared: bool
) -> tuple[TensorRef, TensorRef]:
    """Join the Bs and the biases, with zeros wherever a band has none."""
    first = next(iter(loras.values()))
    b_rows, biases = [], []
    for index, height in enumerate(heights):
        own = loras.get(index)
        blocks = [
            views.as_matrix(own.b)
            if own and (shared or column == index)
            else views.zeros(first.b.dtype, (height, lora.rank))
            for column, lora in ({0: first} if shared else loras).items()
        ]
        b_rows.append(views.join(blocks, axis=1))
        biases.append(own.bias if own and own.bias else views.zeros(first.b.dtype, (height,)))
    return views.join(b_rows), views.join(biases)


def split_stack(lora: Lora, may_share: bool = False, code: Code = Code.MISMATCHED_FACTORS) -> list[Lora]:
    """Split factors that hold a pair for each expert or block. With `may_share`, A or B may serve all."""
    a, b, count = lora.a, lora.b, max(lora.a.rows, lora.b.rows)
    counts = {a.rows, b.rows} - ({1} if may_share else set())  # If both are shared, nothing gives the count.
    if not len(a.shape) == len(b.shape) == 3 or counts != {count} or count >= 100_000:
        raise ModuleFault(code, f"are {list(a.shape)} and {list(b.shape)}, which is no stack")
    each_a, each_b = views.unstack(a), views.unstack(b)
    return [replace(lora, a=each_a[n % a.rows], b=each_b[n % b.rows]) for n in range(count)]
