"""An update as kohya and LyCORIS build it: a core of any kind, with magnitudes and a bias around it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from adapterctl.adapters.formulas import Device, Formula, Matrix, rescale
from adapterctl.adapters.kind import Tensors
from adapterctl.adapters.kinds import KINDS
from adapterctl.adapters.update import Difference, Lora, Update, Wrapper
from adapterctl.tensors import views
from adapterctl.tensors.ref import Shape, TensorRef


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
