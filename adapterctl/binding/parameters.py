"""Where the update of a targeted parameter lands: its orientation, and one placement per expert."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from adapterctl.adapters.update import Lora, ParameterLora
from adapterctl.architectures.language.experts import experts_of
from adapterctl.binding.assembled import scatter_update
from adapterctl.binding.lookup import Lookup
from adapterctl.binding.placement import Placement
from adapterctl.tensors import views
from adapterctl.tensors.ref import Shape

CURRENT_ORIENTATION = (0, 19, 1)
"""The peft release since which B·A has the orientation of a Linear's weight."""


def fitting_orientations(update: ParameterLora, shape: Shape) -> set[bool]:
    """Which of as it is (False) and transposed (True) fit each expert's product into `shape`."""
    if len(shape) not in (2, 3) or update.experts != (shape[0] if len(shape) == 3 else 1):
        return set()
    product = (update.b.rows, update.a.columns)
    products = {False: product, True: product[::-1]} if len(shape) == 3 else {False: product}
    return {transposed for transposed, fitted in products.items() if shape[-2:] == fitted}


def orientation(name: str, updates: Mapping[str, ParameterLora], lookup: Lookup) -> bool | None:
    """Whether the product is transposed; None if unknown. `updates` are by name in memory."""
    update, shape = updates[name], lookup.shape(name) or ()
    fitting = fitting_orientations(update, shape)
    if len(fitting) == 1:
        return fitting.pop()
    # Square. The layer's other parameter cannot be square too, and one peft release wrote both.
    owner = name.rpartition(".")[0]
    for other in (f"{owner}.gate_up_proj", f"{owner}.down_proj"):
        if (
            other in updates
            and len(found := fitting_orientations(updates[other], lookup.shape(other) or ())) == 1
        ):
            return found.pop()
    if update.peft_version is None or not keeps_file_orientation(lookup):
        return None
    return written_transposed(update.peft_version, lookup)


def keeps_file_orientation(lookup: Lookup) -> bool:
    """Whether the base's fused experts are known to lie in memory as they do in its files."""
    architecture = lookup.base.architecture
    return architecture.outline is not None and not architecture.may_turn_experts


def written_transposed(version: tuple[int, ...], lookup: Lookup) -> bool:
    outline = lookup.base.architecture.outline
    flagged = outline is not None and outline.transposed_experts
    return version < (0, 19) or flagged == (version >= CURRENT_ORIENTATION)


def expert_updates(update: ParameterLora, transposed: bool) -> Iterator[Lora]:
    """Each expert's update, in the orientation of the parameter."""
    for index in range(update.experts):
        expert = update.expert(index)
        left, right = expert.factors(transposed)
        yield replace(expert, a=right, b=left)


def parameter_placements(
    name: str, update: ParameterLora, transposed: bool, lookup: Lookup
) -> Iterator[tuple[str, Placement]]:
    """With each tensor's stored name."""
    assembled = lookup.assemble(name)
    separate = [] if assembled or name in lookup.stored else experts_of(name, lookup.stored_shape)
    for index, expert in enumerate(expert_updates(update, transposed)):
        if assembled:
            yield from scatter_update(expert, False, assembled, lookup.tensors, index)
            continue
        if not separate:
            yield lookup.stored.get(name, name), Placement(expert, part=(index, update.experts))
            continue
        height = expert.b.rows // len(separate[index])
        for position, tensor in enumerate(separate[index]):
            rows = views.take_rows(expert.b, position * height, (position + 1) * height)
            yield lookup.stored[tensor], Placement(replace(expert, b=rows))
