"""Experts under either layout: one tensor each, as in most files, or two fused tensors per layer."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

from adapterctl.tensors import views
from adapterctl.tensors.ref import Shape, TensorRef

PROJECTIONS = {"gate": ("gate_proj", "w1"), "up": ("up_proj", "w3"), "down": ("down_proj", "w2")}
"""The usual names, and Mixtral's."""
FUSED = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}
"""Each expert's rows of a fused tensor, in order."""

_ROLE_OF = {name: role for role, names in PROJECTIONS.items() for name in names}
_ONE_EXPERT = re.compile(rf"(.*\bexperts)\.(\d{{1,6}})\.({'|'.join(_ROLE_OF)})")
# unsloth trains gpt-oss with a list of linear layers in place of each fused tensor.
_LISTED_EXPERT = re.compile(r"(.*\bexperts\.(?:gate_up|down)_proj)s\.(\d{1,6})\.weight")

Shapes = Callable[[str], Shape | None]
"""The shape of a stored tensor, by its name in memory."""


class ExpertModule(NamedTuple):
    owner: str
    expert: int
    role: str

    @property
    def parameter(self) -> str:
        return next(f"{self.owner}.{name}" for name, roles in FUSED.items() if self.role in roles)

    def find_parameter(self, shape_of: Shapes) -> str | None:
        """The fused parameter that a base has for it. Experts without a gate have `up_proj` by itself."""
        names = (self.parameter, f"{self.owner}.{self.role}_proj")
        return next((name for name in names if shape_of(name) is not None), None)


def list_roles(parameter: str) -> tuple[str, ...]:
    """Each expert's rows of a fused parameter, in order. Empty for a parameter of another kind."""
    last = parameter.rpartition(".")[2]
    return FUSED.get(last) or ((_ROLE_OF[last],) if last in _ROLE_OF else ())


class ExpertSlice(NamedTuple):
    """One expert's weight, as an equal part of a stored tensor's rows."""

    tensor: str
    part: tuple[int, int]
    shape: Shape
    transposed: bool = False
    """Whether the tensor holds it as [in, out]."""


def expert_module(module: str) -> ExpertModule | None:
    found = _ONE_EXPERT.fullmatch(module) if "experts." in module else None
    return ExpertModule(found[1], int(found[2]), _ROLE_OF[found[3]]) if found else None


def part_for(name: str, shape_of: Shapes) -> ExpertSlice | None:
    """Where `….experts.3.up_proj.weight` lies, if the files do not hold it under that name."""
    if "_projs." in name and (found := _LISTED_EXPERT.fullmatch(name)):
        fused, index = shape_of(found[1]) or (), int(found[2])
        return (
            ExpertSlice(found[1], (index, fused[0]), fused[:0:-1], True)
            if len(fused) == 3 and index < fused[0]
            else None
        )
    module = expert_module(name.removesuffix(".weight")) if name.endswith(".weight") else None
    if module is None:
        return None
    if (own := _own_tensor(module, shape_of)) and (shape := shape_of(own)):
        return ExpertSlice(own, (0, 1), shape)
    gate_up, down = (shape_of(f"{module.owner}.{parameter}") for parameter in FUSED)
    # gpt-oss and Llama 4 store [experts, in, out], and never had one module per expert.
    if not down or len(down) != 3 or gate_up != (down[0], 2 * down[2], down[1]) or module.expert >= down[0]:
        return None
    if module.role == "down":
        return ExpertSlice(module.parameter, (module.expert, down[0]), down[1:])
    return ExpertSlice(
        module.parameter, (2 * module.expert + (module.role == "up"), 2 * down[0]), down[:0:-1]
    )


def experts_of(name: str, shape_of: Shapes) -> list[list[str]]:
    """List each expert's tensors in row order, for a fused parameter that the files hold apart."""
    owner, _, parameter = name.rpartition(".")
    experts: list[list[str]] = []
    for expert in itertools.count() if parameter in FUSED else ():
        tensors = [_own_tensor(ExpertModule(owner, expert, role), shape_of) for role in FUSED[parameter]]
        if None in tensors:
            break
        experts.append(list(filter(None, tensors)))
    return experts


def virtual_shape(name: str, shape_of: Shapes) -> Shape | None:
    """The shape of an expert weight in the layout that the files do not use."""
    if part := part_for(name, shape_of):
        return part.shape
    experts = experts_of(name, shape_of)
    shapes = {shape_of(tensor) for tensors in experts for tensor in tensors}
    shape = shapes.pop() if len(shapes) == 1 else None
    return (len(experts), len(experts[0]) * shape[0], shape[1]) if shape and len(shape) == 2 else None


def _own_tensor(module: ExpertModule, shape_of: Shapes) -> str | None:
    names = (f"{module.owner}.{module.expert}.{name}.weight" for name in PROJECTIONS[module.role])
    return next((name for name in names if shape_of(name) is not None), None)


def take_expert(stack: TensorRef, index: int) -> TensorRef:
    """One expert's matrix, from a tensor that holds one for each."""
    return views.window(stack, index * stack.columns, stack.shape[1:])
