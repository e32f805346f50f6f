"""A base's tensors as one model class sees them: their names in memory, their layers, and their ties."""

from __future__ import annotations

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from adapterctl.adapters.names import unwrapped
from adapterctl.architectures.configs import Config, get_stated_class, text_configs
from adapterctl.architectures.language.conversions import Assembled, Conversion, Rule
from adapterctl.architectures.language.family import Family, Outline, list_common_rules
from adapterctl.architectures.language.moves import side_of
from adapterctl.storage.text import as_flag
from adapterctl.tensors import Shape

GENERATING = tuple(
    f"AutoModelFor{task}"
    for task in ("ImageTextToText", "Seq2SeqLM", "SpeechSeq2Seq", "MultimodalLM", "MaskedLM", "CausalLM")
)
"""The Auto classes of models with a head over the vocabulary, those with the most parts first."""

# For a model that transformers cannot describe. A merge that depends on this guess is refused.
_TABLES = (
    *("embed_tokens", "wte", "word_embedding", "word_embeddings", "shared", "embed_in"),
    *("tok_embeddings", "tokens_embed", "embeddings"),
)
_TABLE_ENDINGS = tuple(f".{name}.weight" for name in _TABLES)
_USUAL_TABLE = "model.embed_tokens.weight"
_TIE_FLAG = "tie_word_embeddings"
_as_kind = functools.partial(re.compile(r"\.\d+(?=\.)").sub, ".0")


class Tie(NamedTuple):
    members: tuple[str, ...]
    """Names in the files' style. The first is stored; the others may be."""
    flagged: bool = True
    """Whether `tie_word_embeddings` governs it."""


class Architecture:
    """A base's tensors as one class sees them. With no outline, their names stay as they are."""

    def __init__(
        self,
        family: Family,
        outline: Outline | None,
        config: Config,
        shapes: Mapping[str, Shape],
        examples: Sequence[str] = (),
    ) -> None:
        self.family, self.outline, self._config, self._shapes = family, outline, config, shapes
        # One stored name for each kind of tensor. A model may have 200,000 names, but has few kinds.
        self._examples = examples or sorted({_as_kind(name): name for name in shapes}.values())
        rules = outline.rules if outline else list_common_rules()
        self._renamings = [rule for rule in rules if not rule.operations]
        self._converters = [rule for rule in rules if rule.operations]
        self.has_own_rules = len(rules) > len(list_common_rules())
        self._has_own_renamings = len(self._renamings) > len(list_common_rules())
        self._untouched: set[str] = set()

    def as_class(self, name: str, is_exact: bool = False) -> Architecture | None:
        """The same files, loaded by another class of the family."""
        outline = self.family.describe(name, is_exact)
        return self.with_outline(outline) if outline else None

    def with_outline(self, outline: Outline | None) -> Architecture:
        return Architecture(self.family, outline, self._config, self._shapes, self._examples)

    def rename(self, name: str) -> str:
        """Turn a name in a file or an older release into the one in memory, the backbone's prefix aside."""
        # The common rules know no numbers, so one test serves all layers.
        kind = _as_kind(name)
        if not self._has_own_renamings and kind in self._untouched:
            return name
        renamed = name
        for rule in self._renamings:
            renamed = rule.rename(renamed)[0]
        if renamed == name:
            self._untouched.add(kind)
        elif self.outline and self.outline.place(name) and not self.outline.place(self._convert(renamed)[0]):
            return name
        return renamed

    def memory_name(self, name: str) -> str:
        return self.rename(unwrapped(name).replace(".base_layer.", "."))

    @functools.cached_property
    def stored(self) -> dict[str, str]:
        """From each name in memory to the stored name. The sources of conversions are only renamed."""
        if not self._has_own_renamings and all(self.memory_name(name) == name for name in self._examples):
            return {name: name for name in self._shapes}
        # Some rules act only once they have met an earlier name.
        renamed = {name: self.memory_name(name) for name in sorted(self._shapes)}
        return {renamed[name]: name for name in self._shapes}

    @functools.cached_property
    def conversions(self) -> dict[str, Conversion]:
        """By each name that a conversion makes."""
        groups: dict[tuple[Rule, str], dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
        for name, stored in self.stored.items() if self._converters else ():
            first, rule, source = self._convert(name)
            if rule and self.outline and (self.outline.place(first) or not self.outline.place(name)):
                groups[rule, first][source].append(stored)
        found: dict[str, Conversion] = {}
        for (rule, first), sources in groups.items():
            ordered = [sorted(sources[n], key=lambda name: (len(name), name)) for n in sorted(sources)]
            found |= dict.fromkeys(names := rule.list_outputs(first), Conversion(rule, names, ordered))
        return found

    @functools.cached_property
    def converted(self) -> set[str]:
        """The stored tensors that conversions read."""
        return {name for one in self.conversions.values() for group in one.sources for name in group}

    def assemble(self, name: str) -> Assembled | None:
        may_be_converted = self._converters and _as_kind(name) in self._converted_kinds
        if not may_be_converted or name not in self.conversions:
            return None
        return self.conversions[name].assemble(self._shapes, self._config).get(name)

    @functools.cached_property
    def _converted_kinds(self) -> set[str]:
        """The kinds of name that conversions make. They spare most adapters a search through all names."""
        names = self.stored if self._has_own_renamings else map(self.memory_name, self._examples)
        found = (self._convert(name) for name in {_as_kind(name): name for name in names}.values())
        return {_as_kind(name) for first, rule, _ in found if rule for name in rule.list_outputs(first)}

    @property
    def keeps_orientation(self) -> bool:
        """Whether fused experts are known to lie in memory as in the files. Loading may transpose them."""
        steps = (operation for rule in self._converters for operation in rule.operations)
        return self.outline is not None and not any(step.get("check_dims") for step in steps)

    def find_layer(self, name: str) -> str | None:
        """`Outline.find_layer` for the layer of a tensor in memory."""
        placed = self.outline and self.outline.place(name)
        return self.outline.find_layer(placed.rpartition(".")[0]) if self.outline and placed else None

    def add_prefix(self, name: str) -> str:
        """The name that peft sees, for a name in memory."""
        if self.outline is None:
            return name
        old, new = self._prefix_change
        return self.outline.place(name) or (new + name.removeprefix(old))

    @functools.cached_property
    def share_placed(self) -> float:
        """The share of the files' kinds of tensor that the class has a place for."""
        return sum(placed is not None for _, placed in self._samples) / max(1, len(self._samples))

    @functools.cached_property
    def head(self) -> str:
        """The layer over the vocabulary, by its name in memory."""
        head = self._generating and self._generating.head
        return self._find(f"{head}.weight").removesuffix(".weight") if head else "lm_head"

    def is_token_head(self, stored: str) -> bool:
        bias = f"{self.head}.bias"
        twins = [tie.members for tie in self.ties if bias in map(self.memory_name, tie.members)]
        return self.memory_name(stored).rpartition(".")[0] == self.head or any(stored in tie for tie in twins)

    @functools.cached_property
    def embeddings(self) -> list[str]:
        """The stored token embedding tables, the main one first."""
        names = [n for n in self._shapes if f".{n}".endswith(_TABLE_ENDINGS) and side_of(n) != "tower"]
        names.sort(key=lambda name: ("shared" not in name, side_of(name) == "encoder", name.count(".")))
        main = self.stored.get(self._input_embedding or "")
        return list(dict.fromkeys([main, *names] if main else names))

    def is_input_embedding(self, stored: str) -> bool:
        """Whether a tensor is the input embedding. Some tied bases store only their head."""
        return stored in self.embeddings[:1] or self.memory_name(stored) == self._input_embedding

    @functools.cached_property
    def ties(self) -> list[Tie]:
        head, is_tied = f"{self.head}.weight", self._is_head_tied()
        outline = self._generating or self.outline
        if outline is None:
            table = self.embeddings[0] if self.embeddings else _USUAL_TABLE
            is_model = self.embeddings or any(name.startswith("model.layers.") for name in self.stored)
            return self._make_ties([self.memory_name(table), head], {}, True) if is_tied and is_model else []
        ties = []
        for group in outline.ties or self._list_stated_ties():
            names, flagged = list(map(self._find, group)), group not in outline.lasting_ties
            if flagged and not is_tied and any(name.startswith(f"{self.head}.") for name in names):
                names, flagged = [name for name in names if not name.startswith(f"{self.head}.")], False
            ties += self._make_ties(names, {self._find(n): outline.saved_as.get(n) for n in group}, flagged)
        return ties

    def _list_stated_ties(self) -> list[list[str]]:
        """Some config classes lack the flag, so that they show no tie until a file states one."""
        own, is_stated = self.outline, as_flag(self._config.get(_TIE_FLAG))
        if is_stated and own and own.head and own.embedding and f"{self.head}.weight" not in self.stored:
            return [[f"{own.embedding}.weight", f"{own.head}.weight"]]
        return []

    def _is_head_tied(self) -> bool:
        """Whether the head may be tied. With no flag it is, and a stored one is compared later."""
        flags = [as_flag(c[_TIE_FLAG]) for c in text_configs(self._config) if _TIE_FLAG in c]
        return (True in flags or not flags) and bool(self._config or f"{self.head}.weight" not in self.stored)

    def _make_ties(self, names: list[str], saved_as: Mapping[str, str | None], flagged: bool) -> list[Tie]:
        present = [name for name in names if name in self.stored]
        if not present or len(names) < 2:
            return []
        # A member that the files lack is spelled as `save_pretrained` would, if the one that they hold is.
        as_saved = saved_as.get(present[0]) in (None, self.stored[present[0]])
        absent = [
            saved if as_saved and (saved := saved_as.get(name)) and self.rename(saved) == name else name
            for name in names
            if name not in self.stored
        ]
        return [Tie((*(self.stored[name] for name in present), *absent), flagged)]

    @functools.cached_property
    def _generating(self) -> Outline | None:
        """The class with a head that an adapter would have loaded these files into."""
        if self.outline is None or self.outline.head:
            return self.outline
        names = (self.family.tasks[task] for task in GENERATING if task in self.family.tasks)
        outlines = filter(None, map(self.family.describe, names))
        fitting = (o for o in outlines if o.head and self._find(f"{o.embedding}.weight", o) in self.stored)
        return next(fitting, None)

    @functools.cached_property
    def _input_embedding(self) -> str | None:
        if self.outline is None:
            has_table = any(f".{name}".endswith(_TABLE_ENDINGS) for name in self._shapes)
            return None if has_table else _USUAL_TABLE
        is_table = (module := self.outline.embedding) and self.outline.find_layer(module) == "embedding"
        return self._find(f"{module}.weight") if is_table else None

    def _find(self, name: str, outline: Outline | None = None) -> str:
        """Give a name in an outline the prefix that the files have."""
        outline = outline or self._generating or self.outline
        assert outline is not None
        prefix = f"{outline.prefix}."
        choices = (name, name.removeprefix(prefix), prefix + name)
        is_bare = not any(sample.startswith(prefix) for sample, _ in self._samples)
        return next((choice for choice in choices if choice in self.stored), choices[is_bare])

    def _convert(self, name: str) -> tuple[str, Rule | None, int]:
        for rule in self._converters:
            converted, source = rule.rename(name)
            if source is not None:
                return converted, rule, source
        return name, None, 0

    @functools.cached_property
    def _samples(self) -> list[tuple[str, str | None]]:
        """One name in memory for each kind of tensor, with its place in the outline."""
        names = [self.memory_name(name) for name in self._examples if name.endswith(".weight")]
        place = self.outline.place if self.outline else lambda name: None
        converted = [name if place(name) else self._convert(name)[0] for name in names]
        return [(name, place(name)) for name in converted]

    @functools.cached_property
    def _prefix_change(self) -> tuple[str, str]:
        """What most names lose, and what they gain, on the way into the outline."""
        changes = Counter(
            (name.removesuffix(placed), "") if len(name) > len(placed) else ("", placed.removesuffix(name))
            for name, placed in self._samples
            if placed
        )
        return max(changes, key=changes.__getitem__, default=("", ""))


def find_architecture(family: Family, config: Config, shapes: Mapping[str, Shape]) -> Architecture:
    """See the tensors as the class that the config names, or else the one with a place for most of them."""
    unknown = Architecture(family, None, config, shapes)
    if (stated := get_stated_class(config)) and (own := unknown.as_class(stated)) and _fits(own):
        return own
    generating = [family.tasks[task] for task in GENERATING if task in family.tasks]
    others = filter(None, map(unknown.as_class, dict.fromkeys((*generating, *family.class_names))))
    best = max(others, key=lambda other: other.share_placed, default=unknown)
    return best if _fits(best) else unknown


def _fits(architecture: Architecture) -> bool:
    """Whether the class fits. A model with its own code may borrow the type of a very different one."""
    return architecture.share_placed >= 0.5 or not architecture._samples
