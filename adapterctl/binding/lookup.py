"""A base's tensors by their names in memory, and those names as the class that was trained has them."""

from __future__ import annotations

import functools
import hashlib
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from adapterctl.adapters.adapter import AUTO_CLASSES, HEAD_TASKS, Adapter, Fault
from adapterctl.adapters.names import is_under, parents, pattern_of, unwrapped
from adapterctl.architectures.language.architecture import GENERATING, Architecture
from adapterctl.architectures.language.conversions import Assembled
from adapterctl.architectures.language.experts import virtual_shape
from adapterctl.architectures.language.family import is_other_release
from adapterctl.architectures.language.moves import Move, best_moves, side_of, stem_of
from adapterctl.architectures.part import Part
from adapterctl.errors import Code
from adapterctl.tensors import views
from adapterctl.tensors.dtypes import BF16, F32
from adapterctl.tensors.ref import Shape, TensorRef, has_same_bytes, split_rows

_OF_LATER_EXPERT = re.compile(r"\.experts\.[1-9]")


@dataclass
class Found:
    names: dict[str, str] = field(default_factory=dict)
    """From each name that was found to its name in memory."""
    moves: list[Move] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)


class Lookup:
    """A base's tensors by their names in memory, with the tied ones that its files leave out."""

    def __init__(self, base: Part, earlier_tables: Mapping[str, int] | None = None) -> None:
        self.base = base
        self._earlier_tables = earlier_tables or {}
        """The hashes that its token tables had before merges changed them, each with the number of rows."""
        self.ties = base.architecture.ties
        self.assemble: Callable[[str], Assembled | None] = functools.lru_cache(64)(base.architecture.assemble)
        """For a tensor in memory that transformers makes from other tensors as it loads."""
        self.tensors: dict[str, TensorRef] = dict(base.tensors)
        """By stored name."""
        self.stored: dict[str, str] = dict(base.architecture.stored)
        """From the name in memory to the stored name."""
        for tie in self.ties:
            for member in tie.members:
                self.tensors.setdefault(member, base.tensors[tie.members[0]])
                self.stored[self.memory_name(member)] = member
        self.aliases: dict[str, Shape] = {}
        """Names in memory that have no tensor of their own in the files, with their shapes."""
        for name, stored in self.stored.items():
            if name.endswith(".in_proj_weight"):  # MultiheadAttention.
                self.aliases[name.removesuffix("in_proj_weight") + "weight"] = self.tensors[stored].shape

    @functools.cached_property
    def modules(self) -> frozenset[str]:
        return frozenset(
            module for name in (*self.stored, *self.base.architecture.conversions) for module in parents(name)
        )

    @functools.cached_property
    def patterns(self) -> frozenset[str]:
        """The names in memory, with each layer's number as `*`."""
        return frozenset(map(pattern_of, (*self.stored, *self.base.architecture.conversions)))

    @functools.cached_property
    def sizes(self) -> frozenset[int]:
        return frozenset(size for tensor in self.tensors.values() for size in tensor.shape)

    @functools.cached_property
    def has_conv1d(self) -> bool:
        """Whether some bias is as long as its weight is wide, and not as it is high."""
        return any(
            len(tensor.shape) == 2 and tensor.shape[:1] != bias.shape == tensor.shape[1:]
            for name, tensor in self.tensors.items()
            if (bias := self.tensors.get(name.removesuffix("weight") + "bias"))
        )

    def is_table(self, stored: str) -> bool:
        """Whether a tensor is a token embedding, or the weight of the head over the vocabulary."""
        is_tied = any(stored in tie.members for tie in self.ties)
        is_named = stored in self.base.architecture.embeddings or self.base.architecture.is_token_head(stored)
        return (is_tied or is_named) and stored in self.tensors and len(self.tensors[stored].shape) == 2

    def holds(self, stored: str, tensor: TensorRef) -> bool:
        """Whether `tensor` is just the base's own, loaded in `tensor`'s type."""
        if (own := self.tensors.get(stored)) is None:
            return False
        is_castable = own.dtype.is_float and tensor.dtype.is_float
        return has_same_bytes(tensor, views.cast(own, tensor.dtype) if is_castable else own)

    def update_table(self, stored: str, saved: TensorRef) -> TensorRef:
        """Bring a frozen copy of a table up to date, so that it undoes no merge since it was saved."""
        own = self.tensors[stored]
        if not self._earlier_tables or not self.is_table(stored) or saved.shape[1:] != own.shape[1:]:
            return saved
        if self._earlier_tables.get(hash_table(saved, saved.rows)) == saved.rows <= own.rows:
            return own
        if saved.rows > own.rows and hash_table(saved, own.rows) in self._earlier_tables:
            added = views.take_rows(saved, own.rows, saved.rows)
            return views.join([views.cast(own, F32), views.cast(added, F32)])
        return saved

    def memory_name(self, name: str) -> str:
        return self.base.architecture.memory_name(name)

    def stored_shape(self, name: str) -> Shape | None:
        return self.tensors[self.stored[name]].shape if name in self.stored else None

    def shape(self, name: str) -> Shape | None:
        """The shape of a tensor in memory, which may be a part of a stored tensor or several together."""
        if assembled := self.assemble(name):
            return assembled.shape
        if name in self.stored:
            return self.stored_shape(name)
        return self.aliases.get(name) or virtual_shape(name, self.stored_shape)

    def find(self, wanted: Mapping[str, Callable[[Shape], bool]]) -> Found:
        """Find each name in the base. Its test of a shape decides between changes of prefix."""
        found = Found()
        renamed = {name: self.base.architecture.rename(name) for name in wanted}
        # Where renamings form a chain, as from fc0 to fc1 to fc2, only all names together show their release.
        exact = {name for name in wanted if self.shape(name) is not None}
        if len(exact) == len(wanted) or not all(map(self.shape, renamed.values())):
            renamed |= {name: name for name in exact}
        found.names = {name: new for name, new in renamed.items() if self.shape(new) is not None}
        if origin := {renamed[name]: name for name in wanted if name not in found.names}:
            self._find_moved(found, origin, wanted)
        return found

    def _find_moved(
        self, found: Found, origin: Mapping[str, str], wanted: Mapping[str, Callable[[Shape], bool]]
    ) -> None:
        """Add the names that fit after a change of prefix. `origin` gives their keys in `wanted`."""
        pending = {new: self._test(wanted[name]) for new, name in origin.items()}
        taken = set(found.names.values())
        settled = {stem_of(name) for name in taken}
        stems = dict.fromkeys(
            stem_of(name) for name in (*self.stored, *self.aliases, *self.base.architecture.conversions)
        )

        def is_free(name: str) -> bool:
            return name not in taken and self.shape(name) is not None

        # Stacks of layers come first: they are the best evidence, and other names follow their move.
        for name in sorted(pending, key=lambda name: not any(map(str.isdigit, name.split(".")))):
            if name not in pending or stem_of(name) in settled:
                continue
            settled.add(stem_of(name))
            moves = best_moves(name, pending, stems, is_free)
            if len(moves) > 1:
                found.faults.append(
                    Fault(Code.AMBIGUOUS_BINDING, origin[name], "fits as " + " and as ".join(map(str, moves)))
                )
            for move in moves[:1]:
                found.moves.append(move)
                for other in [other for other in pending if is_under(other, move.old)]:
                    target = move.apply(other)
                    if is_free(target) and side_of(target) == side_of(other):
                        found.names[origin[other]] = target
                        taken.add(target)
                        del pending[other]

    def _test(self, fits: Callable[[Shape], bool]) -> Callable[[str], bool]:
        return lambda name: fits(self.shape(name) or ())


def hash_table(table: TensorRef, rows: int) -> str:
    """Hash a table's first rows as bfloat16, so that the type in which training loaded it does not count."""
    narrow, digest = views.cast(table, BF16), hashlib.sha256()
    for start, stop in split_rows(rows, table.columns):
        digest.update(narrow.read(2 * start * table.columns, 2 * (stop - start) * table.columns))
    return f"sha256:{digest.hexdigest()}"


class LoadedNames:
    """A base's names as one class has them in memory. By default, it is the class that saved the base."""

    def __init__(self, lookup: Lookup, architecture: Architecture | None = None) -> None:
        self._lookup = lookup
        self._architecture = architecture or _as_installed(lookup.base.architecture)
        outline, stated = self._architecture.outline, lookup.base.config.get("architectures")
        is_stated = architecture is None or outline is None
        own = str(stated[0]) if isinstance(stated, list) and stated else None
        self.model_class = own if is_stated or outline is None else outline.name

    @functools.cached_property
    def modules(self) -> frozenset[str]:
        return self.list_modules()

    def list_modules(self, all_experts: bool = True) -> frozenset[str]:
        """List the modules, perhaps with only the first expert of each layer, as the others are thousands."""
        lookup = self._lookup
        names = (*lookup.stored, *lookup.aliases, *lookup.base.architecture.conversions)
        kept = names if all_experts else itertools.filterfalse(_OF_LATER_EXPERT.search, names)
        return frozenset(module for name in kept for module in parents(self.tensor(name)))

    def tensor(self, name: str) -> str:
        """Translate a tensor's name in a `Lookup`. A head that the base lacks keeps its name."""
        lookup, architecture = self._lookup, self._architecture
        if (stored := lookup.stored.get(name)) is not None:
            is_own = stored in lookup.base.tensors or architecture.outline is not None
            return architecture.add_prefix(architecture.memory_name(unwrapped(stored))) if is_own else name
        if lookup.shape(name) is None or (move := self._moves.get(stem_of(name))) is None:
            return architecture.add_prefix(name) if lookup.shape(name) else name
        return move.apply(name)

    def has_layer(self, module: str) -> bool:
        """Whether the class has this layer of the base, as far as that is known."""
        outline = self._architecture.outline
        return outline is None or outline.find_layer(module) is not None

    def module(self, name: str) -> str:
        """Translate the name of a module or of a targeted parameter."""
        if self._lookup.shape(name) is not None:
            return self.tensor(name)
        return self.tensor(f"{name}.weight").removesuffix(".weight")

    @functools.cached_property
    def _moves(self) -> dict[str, Move]:
        """How each stem changes, for the names that no stored tensor has."""
        neighbours = {stem_of(name): name for name in self._lookup.stored}
        return {stem: Move(stem, stem_of(self.tensor(name))) for stem, name in neighbours.items()}


def find_loaded_names(
    lookup: Lookup, adapter: Adapter, targets: dict[str, str] | None = None, whole: bool = False
) -> LoadedNames:
    """Find the first class that has `adapter`'s names, or else the one that it is likeliest to be for.

    `targets` leads from the adapter's modules to their names in the lookup. With `whole`, a class that
    generates with only a part of the base, such as the text half of a multimodal model, does not count.
    """
    likeliest, own = None, lookup.base.architecture
    for architecture in _list_classes(lookup, adapter):
        generates = all(one.outline and one.outline.head for one in (architecture, own))
        if whole and generates and architecture.share_placed < own.share_placed:
            continue
        names = LoadedNames(lookup, architecture)
        if all(
            names.module(targets[module]) == module
            for module in adapter.updates
            if targets and module in targets
        ):
            return names
        likeliest = likeliest or names
    return likeliest or LoadedNames(lookup)


def name_trained_class(lookup: Lookup, adapter: Adapter) -> str | None:
    """Name the class that was trained, if the adapter's config leaves no doubt."""
    mapped, task = adapter.config.get("auto_mapping"), adapter.config.get("task_type")
    if isinstance(mapped, dict) and isinstance(name := mapped.get("base_model_class"), str):
        return name
    return lookup.base.architecture.family.tasks.get(AUTO_CLASSES[task]) if task in HEAD_TASKS else None


def _list_classes(lookup: Lookup, adapter: Adapter) -> Iterator[Architecture]:
    own, task = lookup.base.architecture, adapter.config.get("task_type")
    family = own.family
    if own.outline is None:
        return
    trained = name_trained_class(lookup, adapter)
    names = [trained, own.outline.name]
    if task in HEAD_TASKS:
        names = [trained]
    elif task == "FEATURE_EXTRACTION":
        names += family.class_names
    elif task:
        # Users of a multimodal model set CAUSAL_LM, whichever of its generating classes they load.
        picked = [family.tasks.get(auto) for auto in (AUTO_CLASSES.get(task, ""), *GENERATING)]
        generating = [name for name in family.class_names if name.endswith(("Generation", "CausalLM"))]
        is_generating = own.outline.head or own.outline.name in generating
        names = [trained, own.outline.name if is_generating else None, *picked, *generating]
    for name in filter(None, dict.fromkeys(names)):
        if (other := own.as_class(name)) and _can_load(other):
            yield _as_installed(other)
    if family.has_own_code:
        yield own.as_stored()


def _can_load(architecture: Architecture) -> bool:
    """Whether a class has a place for enough of the files, which one for a single part has not."""
    return architecture.share_placed > 0.1


def _as_installed(architecture: Architecture) -> Architecture:
    """Ask the installed transformers, if it is another release and the family has renamings."""
    if architecture.outline and architecture.has_own_rules and is_other_release():
        return architecture.as_class(architecture.outline.name, is_exact=True) or architecture
    return architecture
