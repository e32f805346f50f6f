"""The user's rules for new keys, from flags or from a rules file."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from adapterctl.adapters.selection import refuse_unused
from adapterctl.dialects.patterns import substitute
from adapterctl.errors import Code, InputError, UsageError
from adapterctl.storage import limits
from adapterctl.storage.files import InputFile
from adapterctl.storage.text import parse_json, read_text
from adapterctl.text import human_size

_FIELDS = ("strip_prefix", "add_prefix", "rename", "include", "exclude")
_SLIP = re.compile(r"(^|\.)(\.|$)|\s")  # An empty segment, or a space.
_FILE_CHARACTERS = 4_000_000
_YAML_NODES = 6 * limits.PATTERNS  # A rule takes five at most.
_NAME_CHARACTERS = 4_000  # Rules that feed each other could double a name at every step.


def _replace_prefix(old: str, new: str, name: str) -> tuple[str, int]:
    if old and not name.startswith(old + "."):
        return name, 0
    return ".".join(filter(None, [new, name[len(old) + 1 :] if old else name])), 1


@dataclass
class Rules:
    """The user's rules, in order, and the globs that select by the input's names."""

    rules: list[tuple[str, Callable[[str], tuple[str, int]]]] = field(default_factory=list)
    """Each one's label, and the function that gives a new name and the number of matches."""
    include: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    _used: set[int] = field(default_factory=set)

    def add_step(self, step: Mapping[str, Any], file: str | None = None) -> None:
        """Add the rules of one step, which maps the flags' names to their values."""

        def locate(name: str) -> str:
            return f"{file}: {name}" if file else "--" + name.replace("_", "-")

        old, new = (_parse_prefix(step.get(name), locate(name)) for name in _FIELDS[:2])
        if old or new:
            label = f"{locate('strip_prefix')} {old}" if old else f"{locate('add_prefix')} {new}"
            self.rules.append((label, functools.partial(_replace_prefix, old, new)))
        for pattern, replacement in _parse_renames(step.get("rename"), locate("rename")):
            rule = functools.partial(substitute, pattern, replacement, where=locate("rename"))
            self.rules.append((f"{locate('rename')} {pattern}={replacement}", rule))
        self.include += _parse_strings(step.get("include"), locate("include"))
        self.exclude += _parse_strings(step.get("exclude"), locate("exclude"))
        if len(self.rules) + len(self.include) + len(self.exclude) > limits.PATTERNS:
            raise limits.explain_excess(file or "the command", f"more than {limits.PATTERNS:,} rules")

    def add_file(self, file: InputFile) -> None:
        value = _parse_file(file)
        if isinstance(value, dict) and list(value) == ["rules"]:
            value = value["rules"]
        steps = value if isinstance(value, list) else [value]
        for step in steps or [None]:
            if not isinstance(step, dict) or not step:
                raise _make_rule_error(file.label, "must hold a list of steps, each with at least one rule")
            named = {str(name).strip().lower().lstrip("-").replace("-", "_"): v for name, v in step.items()}
            if unknown := [name for name in named if name not in _FIELDS]:
                raise _make_rule_error(file.label, f"has an unknown kind of rule: {unknown[0][:80]}")
            if len(named) < len(step) or None in named.values():
                raise _make_rule_error(file.label, "has a step with a rule that is empty or given twice")
            self.add_step(named, file.label)

    def apply(self, name: str) -> str:
        new = name
        for number, (label, rule) in enumerate(self.rules):
            new, matches = rule(new)
            if matches:
                self._used.add(number)
            is_malformed = _SLIP.search(new) and not _SLIP.search(name)
            if is_malformed or new == "__metadata__" or len(new) > max(_NAME_CHARACTERS, len(name)):
                raise InputError(
                    f"{label} turns {name} into {new[:200]!r}, which cannot name a tensor",
                    code=Code.BAD_RULE,
                    hint="Correct the rule. To drop a tensor, use --exclude.",
                )
        return new

    def require_all_used(self, example: str) -> None:
        """Raise if a rule matched nothing. Call it once every name has been through `apply`."""
        unused = [label for number, (label, _) in enumerate(self.rules) if number not in self._used]
        hint = f"Rules see whole keys, such as {example}, and a prefix must be whole segments."
        refuse_unused(unused, "a rule matches no tensor", f"{hint} `inspect --keys` lists the keys.")


def _parse_prefix(value: Any, where: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str) or not value.strip("."):
        raise _make_rule_error(where, "must be one dotted name")
    return value.strip(".")


def _parse_strings(value: Any, where: str) -> list[str]:
    values = [] if value is None else list(value) if isinstance(value, (list, tuple)) else [value]
    if not all(isinstance(text, str) for text in values):
        raise _make_rule_error(where, "must be a string or a list of strings")
    return values


def _parse_renames(value: Any, where: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        yield from zip(*(_parse_strings(list(side), where) for side in (value, value.values())), strict=True)
        return
    for text in _parse_strings(value, where):
        pattern, _, replacement = text.rpartition("=")  # A lookahead has an = of its own.
        if not pattern:
            raise _make_rule_error(where, f"{text[:80]} is not of the form REGEX=REPLACEMENT")
        yield pattern, replacement


def _parse_file(file: InputFile) -> Any:
    text = read_text(file)
    if len(text) > _FILE_CHARACTERS:
        raise InputError(f"{file.label} is larger than {human_size(_FILE_CHARACTERS)}", code=Code.LIMIT)
    if file.label.lower().endswith(".json"):
        return parse_json(text, file.label)
    import yaml

    class Loader(yaml.BaseLoader):
        """Every scalar stays a string, so that names such as `0` and `no` survive."""

        nodes = depth = 0

        def compose_node(self, parent: Any, index: Any) -> Any:
            """Parsing is slow, so the limits apply on the way."""
            self.nodes += 1
            self.depth += 1
            if self.nodes > _YAML_NODES:
                raise limits.explain_excess(file.label, f"more than {limits.PATTERNS:,} rules")
            if self.depth > limits.JSON_DEPTH:
                raise limits.explain_depth(file.label)
            node = super().compose_node(parent, index)
            self.depth -= 1
            return node

        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            mapping = super().construct_mapping(node, deep)
            if len(mapping) < len(node.value):
                raise yaml.YAMLError(f"a key appears twice in the mapping at line {node.start_mark.line + 1}")
            return mapping

    try:
        return yaml.load(text, Loader)
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise InputError(
            f"{file.label} is not valid YAML: {' '.join(str(error).split())[:200]}",
            code=Code.BAD_RULE,
            hint="Put patterns and globs in single quotes, and give each step its own list entry.",
        ) from None


def _make_rule_error(where: str, problem: str) -> Exception:
    if where.startswith("--"):
        return UsageError(f"{where} {problem}", hint="See `adapterctl remap-keys --help`.")
    return InputError(
        f"{where} {problem}", code=Code.BAD_RULE, hint=f"A step may have these entries: {', '.join(_FIELDS)}."
    )
