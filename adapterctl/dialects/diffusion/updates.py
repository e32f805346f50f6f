"""From the tensors that a diffusion dialect stores for a module to its update, and back to kohya's."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.kinds.biased import Biased
from adapterctl.adapters.kinds.decomposed import Decomposed
from adapterctl.adapters.kinds.difference import Difference
from adapterctl.adapters.kinds.factored import with_core
from adapterctl.adapters.kinds.loha import LoHa
from adapterctl.adapters.kinds.lokr import LoKr
from adapterctl.adapters.kinds.lora import Lora
from adapterctl.adapters.update import Update
from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.tensors import views
from adapterctl.tensors.dtypes import F32
from adapterctl.tensors.ref import MemoryTensor, TensorRef

Core = Lora | LoHa | LoKr | Difference
EXTRAS = ("alpha", "dora_scale", "lora_magnitude_vector", "lora_B.bias", "diff_b")
"""The roles that go on top of a module's core."""

_LARGEST_ALPHA = 3e38


def core_of(tensors: Mapping[str, TensorRef]) -> Core | None:
    """At scale 1. None unless `tensors` are exactly those of one kind."""
    if set(tensors) - {"lora_mid"} == {"lora_A", "lora_B"}:
        a, middle = tensors["lora_A"], tensors.get("lora_mid")
        if middle is not None:
            if len(a.shape) < 2 or middle.shape[1:2] != (a.rows,) or a.columns != a.shape[1]:
                return None
            a = with_core(a, middle)
        return Lora(a=a, b=tensors["lora_B"], scale=1.0)
    core = Difference(delta=tensors["diff"]) if "diff" in tensors and tensors["diff"].shape else None
    found = core or LoHa.from_parts(tensors) or LoKr.from_parts(tensors)
    return found if found and found.tensors().keys() == tensors.keys() else None


def with_extras(core: Core | None, extras: Mapping[str, TensorRef]) -> Update | None:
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


def at_alpha(update: Update, alpha: float | None) -> Update:
    """The same update with another alpha, or with None its rank. The difference goes into one factor."""
    if isinstance(update, Decomposed):
        return replace(update, direction=at_alpha(update.direction, alpha))
    if isinstance(update, Biased):
        return replace(update, on_weight=update.on_weight and at_alpha(update.on_weight, alpha))
    if not isinstance(update, (Lora, LoHa, LoKr)):
        return update
    scale = alpha / update.rank if alpha and update.rank else 1.0
    if isinstance(update, Lora):
        return update.folded(scale)
    first = views.scaled(update.w1.first, update.scale / scale)
    return replace(update, w1=replace(update.w1, first=first), scale=scale)


def alpha_of(update: Update) -> float | None:
    """The alpha that gives its scale under kohya's rule."""
    _, rank, _, scale = update.describe()
    return None if rank is None or scale is None else float(f"{scale * rank:.12g}")


def kohya_tensors(update: Update) -> dict[str, TensorRef] | None:
    """By the ending of each key. None for a kind that kohya and ComfyUI lack."""
    if isinstance(update, Biased):
        on_weight = kohya_tensors(update.on_weight) if update.on_weight else {}
        return None if on_weight is None else on_weight | {"diff_b": update.bias}
    if isinstance(update, Decomposed):
        direction = kohya_tensors(update.direction)
        return direction and direction | {"dora_scale": update.magnitude}
    if isinstance(update, Difference):
        return {"diff": views.scaled(update.delta, update.scale)}
    if not isinstance(update, (Lora, LoHa, LoKr)) or (isinstance(update, Lora) and update.embedding):
        return None
    if isinstance(update, LoKr) and update.swapped:
        return None
    # kohya takes an alpha of 0 for the rank, and ignores the alpha of a LoKr that is not factored.
    if not 0 < abs(alpha_of(update) or 0) < _LARGEST_ALPHA and update.scale != 1:
        return kohya_tensors(at_alpha(update, None))
    alpha = MemoryTensor(F32, (), struct.pack("<f", alpha_of(update) or 1))
    if not isinstance(update, Lora):
        return update.tensors() | {"alpha": alpha}
    tensors = {"lora_down.weight": update.a, "lora_up.weight": update.b, "alpha": alpha}
    if update.magnitude:
        tensors["dora_scale"] = views.reshape(
            update.magnitude, (update.b.rows, *(1 for _ in update.shape[1:]))
        )
    if update.bias:
        tensors["diff_b"] = views.scaled(update.bias, update.scale)
    return tensors


def scalar(source: str, tensor: TensorRef, label: str) -> float:
    from adapterctl.tensors.floats import read_floats

    if tensor.numel != 1:
        raise InputError(
            f"{label}: {source} has shape {list(tensor.shape)}, where one number is expected",
            code=Code.BAD_FORMAT,
            hint="Save the adapter again, or leave the tensor out with --exclude and pass --alpha.",
        )
    return float(read_floats(views.reshape(tensor, (1,)))[0])


def inexpressible(
    adapter: Adapter, dialect: str, reason: str, names: list[str], hint: str | None = None
) -> UnsupportedError:
    return UnsupportedError(
        f"{adapter.label} cannot be written for {dialect}: {reason}",
        code=Code.LOSSY_CONVERSION,
        details=names,
        hint=hint or "`adapterctl merge` can still fold it into a model. Or leave these out with --exclude.",
    )
