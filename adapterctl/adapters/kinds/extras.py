"""An update as kohya and LyCORIS build it: a core of any kind, with magnitudes and a bias around it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from adapterctl.adapters.kind import Tensors
from adapterctl.adapters.kinds.biased import Biased
from adapterctl.adapters.kinds.decomposed import Decomposed
from adapterctl.adapters.kinds.difference import Difference
from adapterctl.adapters.kinds.lora import Lora
from adapterctl.adapters.kinds.registry import KINDS
from adapterctl.adapters.update import Update
from adapterctl.tensors import views
from adapterctl.tensors.ref import TensorRef

EXTRAS = ("alpha", "dora_scale", "lora_magnitude_vector", "lora_B.bias", "diff_b")
"""The roles that go on top of a module's core."""


def read_core(tensors: Tensors) -> Update | None:
    """At scale 1. None unless `tensors` are exactly those of one kind."""
    if tensors.keys() == {"diff"}:
        return Difference(delta=tensors["diff"]) if tensors["diff"].shape else None
    return next(filter(None, (kind.read_kohya and kind.read_kohya(tensors) for kind in KINDS.values())), None)


def with_extras(core: Update | None, extras: Tensors) -> Update | None:
    """None if they cannot belong together."""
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
        update = Decomposed(direction=update, magnitude=magnitude)
    return Biased(on_weight=update, bias=bias) if bias else update


def with_extras_of(core: Update | None, originals: Sequence[Update], bias: TensorRef | None) -> Update:
    """`core` in place of the cores of `originals`. Only a lone original may have magnitudes."""
    first = originals[0].on_weight if isinstance(originals[0], Biased) else originals[0]
    if core and isinstance(first, Decomposed):
        core = replace(first, direction=core)
    if bias and any(isinstance(original, Biased) for original in originals):
        return Biased(on_weight=core, bias=bias)
    assert core is not None
    return replace(core, bias=bias) if isinstance(core, Lora) else core
