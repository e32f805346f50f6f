"""Whether a layer's weight is stored as [out, in], or as [in, out] like that of transformers' Conv1D."""

from __future__ import annotations

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.update import Update
from adapterctl.binding.lookup import Lookup
from adapterctl.tensors.ref import Shape

# What the Conv1D layers are called in models that transformers does not describe.
CONV1D_LAYERS = ("c_attn", "c_proj", "c_fc", "q_attn")


def is_transposed(adapter: Adapter, lookup: Lookup, module: str, update: Update, shape: Shape) -> bool | None:
    """None where nothing tells. peft's `fan_in_fan_out` comes last: it holds for the last layer only."""
    if update.transposed is not None:
        return update.transposed
    if len(shape) != 2:
        return False
    stated = bool(adapter.config.get("fan_in_fan_out"))
    shown = _shown_by_base(lookup, module)
    as_stored, turned = update.fits(shape), update.fits(shape[::-1])
    if not (as_stored and turned):
        # Factors that fit only the other way round are a broken adapter, unless something says they should.
        return turned and (bool(shown) or stated or not adapter.dialect.marks_layers)
    if shown is not None:
        return shown
    if not stated and not lookup.has_conv1d:
        return False
    others = (_shown_by_base(lookup, lookup.memory_name(other)) for other in _matrices(adapter, lookup))
    return None if (not stated) in others else stated


def is_conv1d(lookup: Lookup, module: str) -> bool:
    """By the family, or by the shape of the block's fused attention weight."""
    if (layer := lookup.base.architecture.find_layer(f"{module}.weight")) not in (None, "mixed"):
        return layer == "conv1d"
    if module.rpartition(".")[2] not in CONV1D_LAYERS:
        return False
    block = module.rpartition(".")[0].rpartition(".")[0]
    attention = lookup.shape(f"{block}.attn.c_attn.weight".lstrip("."))
    return attention is not None and attention[-1] == 3 * attention[0]


def _shown_by_base(lookup: Lookup, module: str) -> bool | None:
    """A Conv1D always has a bias, whose length tells the outputs from the inputs unless it is square."""
    if is_conv1d(lookup, module):
        return True
    weight, bias = (lookup.stored_shape(f"{module}.{part}") for part in ("weight", "bias"))
    if weight is None or bias is None or lookup.base.architecture.outline:
        return False
    return None if weight[0] == weight[-1] else bias == weight[1:]


def _matrices(adapter: Adapter, lookup: Lookup) -> list[str]:
    """The adapter's modules that are Linear or Conv1D layers of the base."""
    return [
        module
        for module, update in adapter.updates.items()
        if update.transposed is None
        and len(lookup.stored_shape(lookup.memory_name(f"{module}.weight")) or ()) == 2
    ]
