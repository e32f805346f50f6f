"""The configs inside a model's config.json."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def nested_configs(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield config
    for key, value in config.items():
        if isinstance(value, dict) and (key.endswith("_config") or key in ("encoder", "decoder")):
            yield from nested_configs(value)


def text_configs(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """`config`, and the configs inside it that describe the language model."""
    yield config
    for key in ("text_config", "llm_config", "language_config", "thinker_config", "decoder"):
        if isinstance(config.get(key), dict):
            yield from text_configs(config[key])
