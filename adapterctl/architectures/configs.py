"""The configs inside a model's config.json."""

import json
import re
from collections.abc import Iterator
from typing import Any

Config = dict[str, Any]


def nested_configs(config: Config) -> Iterator[Config]:
    yield config
    for key, value in config.items():
        if isinstance(value, dict) and (key.endswith("_config") or key in ("encoder", "decoder")):
            yield from nested_configs(value)


def text_configs(config: Config) -> Iterator[Config]:
    """`config`, and the configs inside it that describe the language model."""
    yield config
    for key in ("text_config", "llm_config", "language_config", "thinker_config", "decoder"):
        if isinstance(config.get(key), dict):
            yield from text_configs(config[key])


def get_stated_class(config: Config) -> str | None:
    """The model class that a config names."""
    stated = config.get("architectures")
    return str(stated[0]) if isinstance(stated, list) and stated else None


def compare_configs(
    first: Config, second: Config, ignored: re.Pattern[str], known: Config | None = None, path: str = ""
) -> Iterator[tuple[str, str, str]]:
    """Give each field that differs, with both values as JSON. `ignored` matches a field's name or its path.

    A field that only one side has counts only if `known` has it too. An empty `known` holds at any depth.
    """
    for field in first | second:
        one, other = first.get(field), second.get(field)
        counts = known is None or field in known or (field in first and field in second)
        if not counts or ignored.fullmatch(field) or ignored.fullmatch(path + field):
            continue
        if isinstance(one, dict) and isinstance(other, dict):
            inner = known and (known.get(field) if field.endswith("_config") else None)
            yield from compare_configs(one, other, ignored, inner, f"{path}{field}.")
        elif one != other:
            yield path + field, json.dumps(one, default=str), json.dumps(other, default=str)
