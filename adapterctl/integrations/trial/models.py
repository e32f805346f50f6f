"""Loading the model that training ended with, and the one that it started from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from adapterctl.adapters.adapter import Adapter
from adapterctl.architectures.configs import text_configs
from adapterctl.binding.bind import HEADS
from adapterctl.errors import Code, UnsupportedError
from adapterctl.integrations.attaching import attach
from adapterctl.integrations.loading import Loading, load_config, load_model
from adapterctl.integrations.tensors import ReadOnDemand


@dataclass(frozen=True)
class Recipe:
    base: str
    adapters: Sequence[Adapter]
    weights: Sequence[float]
    config: dict[str, Any]
    """That of a correct merge, which has the trained class, labels and size of vocabulary."""
    loading: Loading
    is_altered: bool
    """Whether options have selected or scaled the updates, so that the adapters' files no longer say all."""
    is_residual: bool


def load_untrained(recipe: Recipe) -> torch.nn.Module:
    """The base, with only what it needs for the same inputs: a trained head, and rows for new tokens."""
    config = load_config(recipe.base, recipe.loading)
    config.architectures = recipe.config.get("architectures")
    if labels := recipe.config.get("id2label"):
        config.num_labels = len(labels)
    saved = {name: one.tensor for adapter in recipe.adapters for name, one in adapter.saved.items()}
    model = load_model(recipe.base, config, recipe.loading, lambda name: name in saved)
    if not model.can_generate():
        heads = ReadOnDemand({n: t for n, t in saved.items() if n.partition(".")[0] in HEADS})
        model.load_state_dict(dict(heads), strict=False)
    sizes = [part["vocab_size"] for part in text_configs(recipe.config) if "vocab_size" in part]
    if sizes and sizes[-1] != (old := model.config.get_text_config().vocab_size):
        model.resize_token_embeddings(sizes[-1], mean_resizing=False)
        with torch.no_grad():  # Random rows would give other figures on each run.
            for table in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
                table.weight[old:] = table.weight[:old].mean(0)
    return model.eval()


def load_trained(recipe: Recipe) -> torch.nn.Module:
    """peft applies the adapters, unmerged, so that no formula of ours judges itself."""
    adapters = {
        f"trial{number}": _prepare_adapter(adapter, weight, recipe)
        for number, (adapter, weight) in enumerate(zip(recipe.adapters, recipe.weights, strict=True))
    }
    return attach(load_untrained(recipe), adapters, list(adapters), trainable=False).eval()


def _prepare_adapter(adapter: Adapter, weight: float, recipe: Recipe) -> Adapter:
    if recipe.is_residual:  # peft would take the initial values out of the base a second time.
        adapter = replace(adapter, config=adapter.config | {"init_lora_weights": True})
    adapter = replace(adapter, faults=[f for f in adapter.faults if f.code != Code.RESIDUAL_BASE])
    if weight == 1 and not recipe.is_altered:
        return adapter
    updates = adapter.updates
    if weight != 1:
        if odd := {u.label for u in updates.values() if not u.is_additive or u.scale is None}:
            raise UnsupportedError(
                f"peft cannot run {adapter.label} at weight {weight:g}: it holds {', '.join(sorted(odd))}",
                hint="Leave out --run. The audit of the weights takes any weight.",
            )
        updates = {name: u.restated((u.scale or 0) * weight, None) for name, u in updates.items()}
    respelled = replace(adapter.dialect, loaded_by_peft=False)
    return replace(adapter, updates=updates, dialect=respelled, configured_modules=frozenset())
