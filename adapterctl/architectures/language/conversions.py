"""transformers' weight conversions, as maps from a tensor in memory to rows of the tensors in the files."""

from __future__ import annotations

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from adapterctl.architectures.configs import Config, text_configs
from adapterctl.tensors import Shape, TensorRef, views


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

    @property
    def runs(self) -> list[Run]:
        return [run for matrix in self.matrices for run in matrix]

    def take(self, *selections: range) -> Assembled:
        """The rows of each selection, one selection after the other."""
        return replace(self, matrices=[[r for s in selections for r in _select(m, s)] for m in self.matrices])

    def gather(self, tensors: Mapping[str, TensorRef]) -> TensorRef:
        """Its values, from the stored `tensors`."""
        blocks = [views.window(tensors[name], at, (size,)) for name, at, size in self._list_blocks(tensors)]
        whole = views.reshape(views.join(blocks), self.shape[::-1] if self.transposed else self.shape)
        return views.transpose(whole) if self.transposed else whole

    def scatter(self, tensor: TensorRef, tensors: Mapping[str, TensorRef]) -> dict[str, TensorRef]:
        """The stored `tensors` that change when `tensor` takes its place."""
        tensor, top = views.transpose(tensor) if self.transposed else tensor, 0
        blocks: dict[str, dict[int, TensorRef]] = defaultdict(dict)
        for name, start, size in self._list_blocks(tensors):
            blocks[name][start], top = views.window(tensor, top, (size,)), top + size
        changed = {}
        for name, own in blocks.items():
            stored, pieces, done = tensors[name], [], 0
            for start, block in sorted(own.items()):
                pieces += [views.window(stored, done, (start - done,)), block]
                done = start + block.numel
            pieces.append(views.window(stored, done, (stored.numel - done,)))
            changed[name] = views.reshape(views.join([one for one in pieces if one.numel]), stored.shape)
        return changed

    def _list_blocks(self, tensors: Mapping[str, TensorRef]) -> Iterator[tuple[str, int, int]]:
        """List its blocks of consecutive values, each with its stored tensor, its start and its size."""
        width = math.prod(self.row_shape)
        for name, rows, (part, parts) in self.runs:
            offset, height = tensors[name].numel // parts * part, len(rows) if rows.step == 1 else 1
            yield from ((name, offset + row * width, height * width) for row in rows[:: height or 1])


class Conversion(NamedTuple):
    """One use of a rule that has operations."""

    rule: Rule
    names: list[str]
    """The tensors that it makes."""
    sources: list[list[str]]
    """The stored tensors that match each of the rule's patterns."""

    def assemble(self, shapes: Mapping[str, Shape], config: dict[str, Any]) -> dict[str, Assembled]:
        """What it makes, by name. Empty where that is not known."""
        if any(len({shapes[name] for name in group}) != 1 or not shapes[group[0]] for group in self.sources):
            return {}
        parts = [self._as_stored(group, shapes[group[0]]) for group in self.sources]
        for operation in self.rule.operations:
            parts = parts and self._operate(operation, parts, config)
        return dict(zip(self.names, parts, strict=True)) if len(parts) == len(self.names) else {}

    def _as_stored(self, names: list[str], shape: Shape) -> Assembled:
        steps = self.rule.operations
        if steps[0]["name"] in ("MergeModulelist", "ErnieFuseAndSplitTextVisionExperts"):
            return Assembled([[Run(name, range(shape[0]))] for name in names], shape[1:], is_stack=True)
        by_expert = any(s["name"] == "Inkling2LoopDequantizeExperts" or s.get("dim") == 1 for s in steps)
        if by_expert and shape[1:]:
            runs = [[Run(names[0], range(shape[1]), (index, shape[0]))] for index in range(shape[0])]
            return Assembled(runs, shape[2:], is_stack=True)
        return Assembled([[Run(name, range(shape[0])) for name in names]], shape[1:])

    def _operate(self, operation: dict[str, Any], parts: list[Assembled], config: Config) -> list[Assembled]:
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
                return [
                    _separate_rotary_pairs(part, heads) if any(word in name for word in permuted) else part
                    for part, name in zip(parts if heads else (), self.names, strict=False)
                ]
            case "ErnieFuseAndSplitTextVisionExperts":
                stacks, half = _concatenate(parts), math.ceil(len(first.matrices) / 2)
                cuts = (slice(half), slice(half, None))
                return [replace(stack, matrices=stack.matrices[cut]) for stack in stacks for cut in cuts]
            case "Inkling2UnpadVocab":
                kept = list(text_configs(config))[-1].get("unpadded_vocab_size")
                return [first.take(range(min(kept or first.height, first.height)))]
        along_rows = operation.get("dim") == int(first.is_stack) and not operation.get("inverse")
        return self._regroup_rows(operation["name"], parts) if along_rows else []

    def _regroup_rows(self, operation: str, parts: list[Assembled]) -> list[Assembled]:
        first, height = parts[0], parts[0].height
        match operation:
            case "Concatenate":
                return _concatenate(parts)
            case "Chunk":
                size = math.ceil(height / len(self.names))
                return [first.take(range(top, min(height, top + size))) for top in range(0, height, size)]
            case "Split" if self.rule.count_rows:
                edges = [0, *itertools.accumulate(map(self.rule.count_rows, self.names))]
                return [first.take(range(*edge)) for edge in itertools.pairwise(edges)]
            case "Interleave":
                return [first.take(range(0, height, 2), range(1, height, 2))]
        return []


def _concatenate(parts: list[Assembled]) -> list[Assembled]:
    if len({(len(part.matrices), part.row_shape) for part in parts}) > 1:
        return []
    together = zip(*(part.matrices for part in parts), strict=True)
    return [replace(parts[0], matrices=[list(itertools.chain(*runs)) for runs in together])]


def _separate_rotary_pairs(part: Assembled, heads: int) -> Assembled:
    """Take the first of every pair in each head, and then the second. They are stored side by side."""
    size = part.height // heads
    starts = range(0, part.height, size)
    return part.take(*(range(start + second, start + size, 2) for start in starts for second in (0, 1)))


def _select(runs: list[Run], wanted: range) -> list[Run]:
    selected, top = [], 0
    for run in runs:
        start = wanted.start - top
        start = start if start >= 0 else start % wanted.step
        if rows := run.rows[start : max(0, wanted.stop - top) : wanted.step]:
            selected.append(run._replace(rows=rows))
        top += len(run.rows)
    return selected
