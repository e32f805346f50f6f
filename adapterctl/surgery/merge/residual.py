"""Adapters whose initialisation changed the base, on the original base."""

from __future__ import annotations

from adapterctl.adapters.adapter import Adapter
from adapterctl.architectures.part import Part
from adapterctl.binding.bind import Binding, Placement
from adapterctl.compute.initial import InitialRemoved
from adapterctl.errors import Code, UnsupportedError


def is_recomputable(adapter: Adapter) -> bool:
    """The other methods drew random numbers or read training data."""
    return adapter.initialisation in ("pissa", "olora")


def remove_initial_values(binding: Binding, base: Part) -> None:
    """Before each update, take out of its weight what the initialisation took out."""
    adapter, placements = binding.adapter, []
    for name, placement in binding.placements:
        update = placement.update.as_lora()
        # peft initialises embeddings and convolutions in the ordinary way.
        if update and not update.embedding and len(update.a.shape) == 2:
            original = base.all_tensors.get(name)
            tied = any(name in tie.members for tie in base.ties)
            unusual = placement.part != (0, 1) or (not update.is_additive and placement.weight != 1)
            if original is None or name in binding.saved or tied or unusual:
                raise UnsupportedError(
                    f"{adapter.label}: what {adapter.initialisation} took out of {name} "
                    "cannot be computed again",
                    code=Code.RESIDUAL_BASE,
                    hint="Merge onto the residual base that training ran on, with --residual-base.",
                )
            removal = InitialRemoved(
                method=adapter.initialisation, name=name, original=original, trained=update
            )
            placements.append((name, Placement(removal, placement.transposed, placement.weight)))
        placements.append((name, placement))
    binding.placements = placements
