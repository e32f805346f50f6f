"""Experts under either layout: one tensor each, as in most files, or two fused tensors per layer."""

import itertools
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from adapterctl.architectures.language.conversions import Assembled, Run
from adapterctl.tensors import Shape, TensorRef

PROJECTIONS = {"gate": ("gate_proj", "w1"), "up": ("up_proj", "w3"), "down": ("down_proj", "w2")}
"""The usual names, and Mixtral's."""
FUSED = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}
"""Each expert's rows of a fused tensor, in order."""

_ROLE_OF = {name: role for role, names in PROJECTIONS.items() for name in names}
_ONE_EXPERT = re.compile(rf"(.*\bexperts)\.(\d{{1,5}})\.({'|'.join(_ROLE_OF)})")
# unsloth trains gpt-oss with a list of linear layers in place of each fused tensor.
_LISTED_EXPERT = re.compile(r"(.*\bexperts\.(?:gate_up|down)_proj)s\.(\d{1,6})\.weight")


class ExpertModule(NamedTuple):
    owner: str
    expert: int
    role: str

    @property
    def parameter(self) -> str:
        return next(f"{self.owner}.{name}" for name, roles in FUSED.items() if self.role in roles)

    def find_parameter(self, shape_of: Callable[[str], Shape | None]) -> str | None:
        """The fused parameter that a base has for it. Experts without a gate have `up_proj` by itself."""
        names = (self.parameter, f"{self.owner}.{self.role}_proj")
        return next((name for name in names if shape_of(name) is not None), None)


def list_roles(parameter: str) -> tuple[str, ...]:
    """Each expert's rows of a fused parameter, in order. Empty for a parameter of another kind."""
    last = parameter.rpartition(".")[2]
    return FUSED.get(last) or ((_ROLE_OF[last],) if last in _ROLE_OF else ())


def expert_module(module: str) -> ExpertModule | None:
    found = _ONE_EXPERT.fullmatch(module) if "experts." in module else None
    return ExpertModule(found[1], int(found[2]), _ROLE_OF[found[3]]) if found else None


def locate_experts(name: str, stored: dict[str, str], tensors: dict[str, TensorRef]) -> Assembled | None:
    """Find a weight of experts that the files hold in the other layout, or under Mixtral's name.

    `stored` leads from names in memory to the keys of `tensors`.
    """

    def find_own(owner: str, expert: int, role: str) -> str | None:
        names = (f"{owner}.{expert}.{own}.weight" for own in PROJECTIONS[role])
        return next((stored[name] for name in names if name in stored), None)

    def get_shape(name: str) -> Shape:
        return tensors[stored[name]].shape if name in stored else ()

    owner, _, last = name.rpartition(".")
    if last in FUSED:
        each = ([find_own(owner, expert, role) for role in FUSED[last]] for expert in itertools.count())
        return _stack([list(filter(None, names)) for names in itertools.takewhile(all, each)], tensors, True)
    if "_projs." in name and (found := _LISTED_EXPERT.fullmatch(name)):
        fused, index = get_shape(found[1]), int(found[2])
        if len(fused) == 3 and index < fused[0]:
            run = Run(stored[found[1]], range(fused[1]), (index, fused[0]))
            return Assembled([[run]], fused[2:], transposed=True)
    if last != "weight" or not (module := expert_module(owner)):
        return None
    if own := find_own(*module):
        return _stack([[own]], tensors, False)
    gate_up, down = (get_shape(f"{module.owner}.{parameter}") for parameter in FUSED)
    # gpt-oss and Llama 4 store [experts, in, out], and never had one module per expert.
    if len(down) != 3 or gate_up != (down[0], 2 * down[2], down[1]) or module.expert >= down[0]:
        return None
    roles, (rows, columns) = list_roles(module.parameter), down[1:] if module.role == "down" else down[:0:-1]
    part = (len(roles) * module.expert + roles.index(module.role), len(roles) * down[0])
    return Assembled([[Run(stored[module.parameter], range(rows), part)]], (columns,))


def _stack(experts: list[list[str]], tensors: Mapping[str, TensorRef], is_stack: bool) -> Assembled | None:
    """Put each expert's matrices one below the other. None unless all have one shape."""
    shape, *others = {tensors[name].shape for names in experts for name in names} or [()]
    matrices = [[Run(name, range(tensors[name].rows)) for name in names] for names in experts]
    return None if others or len(shape) != 2 else Assembled(matrices, shape[1:], is_stack)
