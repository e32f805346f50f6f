"""transformers' weight conversions, as maps from a tensor in memory to rows of the tensors in the files."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from adapterctl.architectures.configs import text_configs
from adapterctl.tensors import views
from adapterctl.tensors.ref import Shape, TensorRef


class Rule:
    """A renaming or, if it has operations, a conversion."""

    def __init__(self, entry: Mapping[str, Any]) -> None:
        self.targets: list[str] = entry["targets"]
        self.operations: list[dict[str, Any]] = entry.get("operations", [])
        self.count_rows: Callable[[str], int] | None = entry.get("count_rows")
        self.rename: Callable[[str], tuple[str, int | None]] = entry.get("rename", self._rename)
        """Gives the new name and the number of the source pattern that matched, or the old name and None."""
        self._pattern = re.compile(entry.get("pattern", ""))
        self._scopes = entry.get("scopes", [""])

    def _rename(self, name: str) -> tuple[str, int | None]:
        scope = next((scope for scope in self._scopes if name.startswith(scope)), None)
        if scope is None or (found := self._pattern.search(rest := name[len(scope) :])) is None:
            return name, None
        branch = str(found.lastgroup)
        target = self.targets[0]
        if r"\1" in target:
            target = target.replace(r"\1", found[self._pattern.groupindex[branch] + 1])
        return scope + rest.replace(found[0], target, 1), int(branch.removeprefix("g"))

    def list_outputs(self, first: str) -> list[str]:
        """The names of all that one conversion makes, from that of the first."""
        return [first.replace(self.targets[0], target) for target in self.targets]


class Run(NamedTuple):
    """Evenly spaced rows of a stored tensor."""

    tensor: str
    rows: range
    part: tuple[int, int] = (0, 1)
    """Which matrix of how many, where the stored tensor is a stack of experts."""


@dataclass(frozen=True)
class Assembled:
    """A tensor in memory that the files hold in another arrangement."""

    matrices: list[list[Run]]
    """For each expert, or for the one weight: where its rows are stored, in order."""
    row_shape: Shape
    is_stack: bool = False
    transposed: bool = False
    """Whether it is the transpose of what the runs give."""

    @property
    def height(self) -> int:
        return sum(len(run.rows) for run in self.matrices[0])

    @property
    def shape(self) -> Shape:
        matrix = (self.height, *self.row_shape)
        matrix = matrix[::-1] if self.transposed else matrix
        return (len(self.matrices), *matrix) if self.is_stack else matrix

    def take(self, *selections: range) -> Assembled:
        """The rows of each selection, one selection after the other."""
        return replace(self, matrices=[[r for s in selections for r in _select(m, s)] for m in self.matrices])


def assemble(
    rule: Rule,
    first: str,
    sources: Sequence[Sequence[str]],
    shapes: Mapping[str, Shape],
    config: dict[str, Any],
) -> dict[str, Assembled]:
    """What `rule` makes of the tensors that match each of its patterns; empty where that is not known."""
    names, operations = rule.list_outputs(first), [operation["name"] for operation in rule.operations]
    is_list = operations[0] in ("MergeModulelist", "ErnieFuseAndSplitTextVisionExperts")
    by_expert = not is_list and (
        "Inkling2LoopDequantizeExperts" in operations or any(step.get("dim") == 1 for step in rule.operations)
    )
    if any(len({shapes[name] for name in group}) != 1 or not shapes[group[0]] for group in sources):
        return {}
    parts: list[Assembled] | None = [_as_stored(group, shapes, is_list, by_expert) for group in sources]
    for operation in rule.operations:
        parts = parts and _operate(operation, parts, names, rule, config)
    return dict(zip(names, parts, strict=True)) if parts and len(parts) == len(names) else {}


def _as_stored(
    names: Sequence[str], shapes: Mapping[str, Shape], is_list: bool, by_expert: bool
) -> Assembled:
    shape = shapes[names[0]]
    if by_expert and len(shape) > 1:
        runs = [[Run(names[0], range(shape[1]), (index, shape[0]))] for index in range(shape[0])]
        return Assembled(runs, shape[2:], is_stack=True)
    if is_list:
        return Assembled([[Run(name, range(shape[0]))] for name in names], shape[1:], is_stack=True)
    return Assembled([[Run(name, range(shape[0])) for name in names]], shape[1:])


def _operate(
    operation: dict[str, Any], parts: list[Assembled], names: list[str], rule: Rule, config: dict[str, Any]
) -> list[Assembled] | None:
    first = parts[0]
    match operation["name"]:
        case "MergeModulelist" if operation["dim"] == 0:
            return parts
        case "Inkling2LoopDequantizeExperts" if len(parts) == 1:  # With no scales, it is not quantized.
            return parts
        case "Transpose" if len(first.shape) == 2 and not operation["check_dims"]:
            return [replace(first, transposed=True)]
        case "PermuteForRope" if not operation["inverse"]:
            heads = config.get(operation["subconfig_key"], config).get("num_attention_heads")
            permuted = operation["permute_layer_names"] or [""]
            return heads and [
                RotaryPairs(heads).locate(part) if any(word in name for word in permuted) else part
                for part, name in zip(parts, names, strict=False)
            ]
        case "ErnieFuseAndSplitTextVisionExperts":
            stacks, half = _concatenate(parts), math.ceil(len(first.matrices) / 2)
            cuts = (slice(half), slice(half, None))
            return stacks and [replace(stacks[0], matrices=stacks[0].matrices[cut]) for cut in cuts]
        case "Inkling2UnpadVocab":
            kept = list(text_configs(config))[-1].get("unpadded_vocab_size")
            return [first.take(range(min(kept or first.height, first.height)))]
    along_rows = operation.get("dim") == int(first.is_stack) and not operation.get("inverse")
    return _regroup_rows(operation["name"], parts, names, rule) if along_rows else None


def _regroup_rows(
    operation: str, parts: list[Assembled], names: list[str], rule: Rule
) -> list[Assembled] | None:
    first, height = parts[0], parts[0].height
    match operation:
        case "Concatenate":
            return _concatenate(parts)
        case "Chunk":
            size = math.ceil(height / len(names))
            return [first.take(range(start, min(height, start + size))) for start in range(0, height, size)]
        case "Split" if rule.count_rows:
            edges = [0, *itertools.accumulate(map(rule.count_rows, names))]
            return [first.take(range(*edge)) for edge in itertools.pairwise(edges)]
        case "Interleave":
            return [first.take(range(0, height, 2), range(1, height, 2))]
    return None


def _concatenate(parts: list[Assembled]) -> list[Assembled] | None:
    if len({(len(part.matrices), part.row_shape) for part in parts}) > 1:
        return None
    together = zip(*(part.matrices for part in parts), strict=True)
    return [replace(parts[0], matrices=[list(itertools.chain(*runs)) for runs in together])]


class RotaryPairs(NamedTuple):
    """The row order of q and k in llama.cpp and Mistral's code, which have each rotary pair side by side.

    transformers has, in each head, the first of every pair and then the second.
    """

    heads: int

    def fits(self, rows: int) -> bool:
        return self.heads > 0 and not rows % (2 * self.heads)

    def separate(self, tensor: TensorRef) -> TensorRef:
        """Give `tensor` transformers' order."""
        return self._swap_axes(tensor, tensor.rows // self.heads // 2, 2)

    def interleave(self, tensor: TensorRef) -> TensorRef:
        """Undo `separate`."""
        return self._swap_axes(tensor, 2, tensor.rows // self.heads // 2)

    def locate(self, part: Assembled) -> Assembled:
        """Where each row of `separate`'s result is stored."""
        size = part.height // self.heads
        starts = range(0, part.height, size)
        return part.take(*(range(start + second, start + size, 2) for start in starts for second in (0, 1)))

    def _swap_axes(self, tensor: TensorRef, first: int, second: int) -> TensorRef:
        split = views.reshape(tensor, (self.heads, first, second, tensor.columns))
        return views.reshape(views.permute(split, (0, 2, 1, 3)), tensor.shape)


def _select(runs: list[Run], wanted: range) -> list[Run]:
    selected, top = [], 0
    for run in runs:
        start = wanted.start - top
        start = start if start >= 0 else start % wanted.step
        if rows := run.rows[start : max(0, wanted.stop - top) : wanted.step]:
            selected.append(run._replace(rows=rows))
        top += len(run.rows)
    return selected
