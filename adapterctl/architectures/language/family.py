"""What transformers says of a model type: from the stored answers where they hold, or else by asking it."""

import contextlib
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from adapterctl.adapters.names import pattern_of
from adapterctl.architectures.language.conversions import Rule
from adapterctl.storage.text import as_section

STORED = Path(__file__).with_name("families.jsonl")


class Outline:
    """One model class without its weights. Its names are those in memory."""

    def __init__(self, name: str, entry: Mapping[str, Any], rules: list[Rule]) -> None:
        self.name, self.rules = name, rules
        self.prefix: str = entry.get("prefix", "")
        """The attribute that holds the backbone, which the files of a bare backbone lack."""
        self.peft_renames: bool = entry.get("peft_renames", False)
        """Whether peft puts a LoRA's keys through the rules. It never does that to its targets."""
        self.ties: list[list[str]] = entry.get("ties", [])
        self.lasting_ties: list[list[str]] = entry.get("lasting_ties", [])
        """Those that hold whatever `tie_word_embeddings` says."""
        self.keeps_tie_flag: bool = entry.get("keeps_tie_flag", False)
        self.saved_as: dict[str, str] = entry.get("saved_as", {})
        self.embedding: str | None = entry.get("embedding")
        self.head: str | None = entry.get("head")
        self.labels: str | None = entry.get("labels")
        """The layer with one output for each label."""
        self.transposed_experts: bool = entry.get("transposed_experts", False)
        self.namesakes: list[str] = entry.get("namesakes", [])
        """The modules without tensors whose names end as a layer's does. peft fails on such a target."""
        self.layers = {name: kind for kind, names in entry["layers"].items() for name in names}

    def find_layer(self, module: str) -> str | None:
        """The kind of a layer, or None if the class has no tensor there.

        The kinds are `linear`, `wide` (linear, but never quantized), `grouped`, `conv1d`, `embedding`,
        `experts`, `separable experts`, `other`, and `mixed` where it differs from layer to layer.
        """
        return self.layers.get(module) or self.layers.get(pattern_of(module))

    def place(self, name: str) -> str | None:
        """A tensor's name with the backbone's prefix added or removed as the loader would, or None."""
        choices = (name, f"{self.prefix}.{name}", name.removeprefix(f"{self.prefix}."))
        return next((choice for choice in choices if self.find_layer(choice.rpartition(".")[0])), None)


class Family:
    """The classes of one config."""

    def __init__(self, config: dict[str, Any], code: tuple[str, str | None] | None = None) -> None:
        """`code` has the place and the revision of the model's own code, if the user allows that to run."""
        self._config = config | {"model_type": str(config.get("model_type") or "").lower()}
        self.has_own_code = bool(config.get("auto_map"))
        self._stored = _read_stored(self._config["model_type"])
        self._code = code if self.has_own_code else None
        self._outlines: dict[tuple[str, bool], Outline | None] = {}
        self._must_ask = not self._stored or self._code or _has_other_parts(config, self._stored["parts"])

    @functools.cached_property
    def tasks(self) -> dict[str, str]:
        """By the name of an Auto class, the class that it picks."""
        if self._stored and not self._code:
            return dict(self._stored["tasks"])
        paths = as_section(self._config.get("auto_map")).items()
        stated = {auto: str(path).rpartition(".")[2] for auto, path in paths if auto.startswith("AutoModel")}
        return _introspection().list_tasks(live) if not self._code and (live := self._live_config) else stated

    @property
    def class_names(self) -> list[str]:
        return list(dict.fromkeys((*self.tasks.values(), *self._stored.get("classes", ()))))

    def describe(self, name: str | None, is_exact: bool = False) -> Outline | None:
        """Describe a class, if one is named. `is_exact` asks transformers, whatever is stored."""
        if name and (name, is_exact) not in self._outlines:
            entry = self._stored.get("classes", {}).get(name)
            is_missing = entry is None and name in self.tasks.values()
            must_ask = is_exact or self._must_ask or is_missing or (entry or {}).get("follows_config")
            asked = self._ask(name) if must_ask else None
            self._outlines[name, is_exact] = asked or (entry and self._expand(name, entry))
        return self._outlines.get((name or "", is_exact))

    def list_modules(self, name: str) -> set[str]:
        """List a class's modules, with and without the backbone's prefix. Empty if it cannot be built."""
        parts = (model, model.base_model) if (model := self._build(name)) else ()
        return {own for part in parts for own, _ in part.named_modules()}

    def list_shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        """List the shapes of a class's parameters. Empty if it cannot be built."""
        model = self._build(name)
        return {own: tuple(one.shape) for own, one in model.named_parameters()} if model else {}

    def _build(self, name: str) -> Any:
        with contextlib.suppress(Exception):  # As in `_ask`.
            return self._live_config and _introspection().build_class(self._live_config, name, is_tied=False)

    @functools.cached_property
    def _live_config(self) -> Any:
        # Asking takes seconds, and the release that gave the stored answers has nothing to add here.
        is_foreign = self.has_own_code and not (self._stored or self._code or is_other_release())
        if self._config["model_type"] and not is_foreign:
            with contextlib.suppress(Exception):  # transformers lacks the type, or refuses the config.
                return _introspection().make_config(self._config, *(self._code or ()))
        return None

    def _ask(self, name: str) -> Outline | None:
        try:
            entry = self._live_config and _introspection().describe_class(self._live_config, name)
        except Exception:  # The class does not exist, or needs a package that is not installed.
            return None
        return entry and Outline(name, entry, [Rule(rule) for rule in entry.get("rules", ())])

    def _expand(self, name: str, entry: dict[str, Any]) -> Outline:
        rules = [Rule(self._stored["rules"][number]) for number in entry.get("rules", ())]
        outline = Outline(name, entry, rules + list_common_rules())
        if "backbone_lacks" in entry:
            first = next(iter(self._stored["classes"].values()))["layers"]
            for kind, names in first.items():
                inner = {f"{outline.prefix}.{own}".rstrip(".") for own in names} - {*entry["backbone_lacks"]}
                outline.layers = dict.fromkeys(inner, kind) | outline.layers
        return outline


def has_known_loader(config: dict[str, Any]) -> bool:
    """Whether transformers, diffusers or timm loads this model with no code but its own."""
    if config.get("auto_map"):
        return False
    if "_diffusers_version" in config or "pretrained_cfg" in config:
        return True
    stored, stated = _read_stored(str(config.get("model_type"))), config.get("architectures")
    known = [*stored.get("classes", ()), *stored.get("tasks", {}).values()]
    return bool(stored) and (not isinstance(stated, list) or all(name in known for name in stated))


def fill_in_config(values: dict[str, Any]) -> dict[str, Any]:
    """Give a config as transformers reads it, with every default. One that it cannot read stays as it is."""
    with contextlib.suppress(Exception):  # Each config class has its own ways to object.
        values = json.loads(_introspection().make_config(values).to_json_string(use_diff=False))
    return values


@functools.cache
def list_common_rules() -> list[Rule]:
    return [Rule(rule) for rule in _read_stored("*")["rules"]]


@functools.cache
def is_other_release() -> bool:
    """Whether the installed transformers is not the one that gave the stored answers."""
    import importlib.metadata  # It would add a tenth to the start-up of every command.

    stored: str = _read_stored("*")["transformers"]
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version("transformers").split(".")[:2] != stored.split(".")[:2]
    return False


def _read_stored(model_type: str) -> dict[str, Any]:
    """Read the stored answers for one type. Each has a line of its own, so only that is parsed."""
    start = f"{{{json.dumps(model_type)}:".encode()
    with STORED.open("rb") as lines:
        return next((json.loads(line)[model_type] for line in lines if line.startswith(start)), {})


def _has_other_parts(config: dict[str, Any], parts: Mapping[str, str]) -> bool:
    for path, model_type in parts.items():
        part: Any = config
        for name in (*path.split("."), "model_type"):
            part = as_section(part).get(name)
        if part not in (None, model_type):
            return True
    return False


def _introspection() -> ModuleType:
    from adapterctl.architectures.language import introspection  # It imports torch.

    return introspection
