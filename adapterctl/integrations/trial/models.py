"""The models of a trial: how each is loaded, in what type, and what of it stays on the disk."""

import contextlib
import copy
import gc
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import is_under, parents
from adapterctl.architectures.configs import text_configs
from adapterctl.binding.bind import HEADS
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.errors import Code, UnsupportedError
from adapterctl.integrations.adapters import attach, prepare_restoration, read_stored
from adapterctl.integrations.pretrained import (
    Loading,
    explain_failures,
    find_stated_class,
    load_config,
    load_model,
)
from adapterctl.integrations.tensors import ReadOnDemand

_HEADROOM = 1.25
"""For activations, and for the tensors that are being converted while a model loads."""


@dataclass(frozen=True)
class Recipe:
    base: Checkpoint
    adapters: Sequence[Adapter]
    config: dict[str, Any]
    """That of a correct merge, which has the trained class, labels and size of vocabulary."""
    loading: Loading
    is_altered: bool
    """Whether options have selected or scaled the updates, so that the adapters' files no longer say all."""
    is_residual: bool


def choose_loading(groups: Sequence[Sequence[Checkpoint]], device: str, spare_folder: str) -> Loading:
    """Choose float32 if each group fits in it, so that stored values alone tell models apart."""
    free, place = count_free_bytes(device), None if device == "cpu" else device
    for dtype, width in (("float32", 4), ("bfloat16", 2)):
        if max(_count_bytes(group, width) for group in groups) <= free:
            return Loading(dtype, device_map=place)
    return Loading("bfloat16", device_map=device, offload_folder=spare_folder)


def count_free_bytes(device: str) -> int:
    if device != "cpu":
        return int(torch.cuda.mem_get_info(device)[0])
    free = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError):  # A container's limit, where there is one.
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - int(psutil.Process().memory_info().rss))
    return max(free, 0)


def _count_bytes(group: Sequence[Checkpoint], width: int) -> float:
    tensors = (tensor for checkpoint in group for tensor in checkpoint.tensors.values())
    return _HEADROOM * sum(t.numel * width if t.dtype.is_float else t.nbytes for t in tensors)


def load_whole(
    source: Checkpoint, config: Any, loading: Loading, saved: Collection[str] = ()
) -> torch.nn.Module:
    """Load a model that may lack those in `saved`. accelerate fetches the layers that do not fit."""
    if loading.offload_folder:
        loading = replace(loading, device_map=_divide_layers(config, loading, saved))
    return load_model(source.label, config, loading, lambda name: name in saved).eval()


def _divide_layers(config: Any, loading: Loading, saved: Collection[str]) -> dict[str, str]:
    """Put on the disk each layer that half of the free memory has no room for, unless an adapter saves it."""
    with torch.device("meta"):
        model = find_stated_class(config, loading)._from_config(copy.deepcopy(config))
    places = {}
    excess = 2 * model.num_parameters() - count_free_bytes(loading.device_map) / 2
    for name, module in reversed(list(model.named_modules())):
        is_layer = type(module).__name__ in (model._no_split_modules or ())
        if excess > 0 and is_layer and not any(key.startswith(f"{name}.") for key in saved):
            places[name] = "disk"
            excess -= 2 * sum(parameter.numel() for parameter in module.parameters())
    tensors = (
        name
        for name in (*model.state_dict(), *dict(model.named_buffers()))
        if places.keys().isdisjoint(parents(name))
    )
    return places | {_find_branch(name, places): loading.device_map for name in tensors}


def _find_branch(name: str, layers: Collection[str]) -> str:
    """Find the largest module around a tensor that holds none of `layers`."""
    modules = sorted([*parents(name), name], key=len)
    return next(module for module in modules if not any(is_under(layer, module) for layer in layers))


def load_untrained(recipe: Recipe) -> torch.nn.Module:
    """Load the base with only what it needs for the same inputs: a trained head, and rows for new tokens."""
    config = load_config(recipe.base.label, recipe.loading)
    config.architectures = recipe.config.get("architectures")
    if labels := recipe.config.get("id2label"):
        config.num_labels = len(labels)
    saved = {name: one.tensor for adapter in recipe.adapters for name, one in adapter.saved.items()}
    model = load_whole(recipe.base, config, recipe.loading, saved)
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


def add_adapters(model: torch.nn.Module, recipe: Recipe) -> torch.nn.Module:
    """Put peft's unmerged adapters on the base, so that no formula of ours judges itself."""
    adapters = {
        f"trial{number}": _prepare_adapter(adapter, recipe) for number, adapter in enumerate(recipe.adapters)
    }
    return attach(model, adapters, list(adapters), trainable=False).eval()


def swap_adapter(model: torch.nn.Module, recipe: Recipe) -> None:
    """Load the only adapter of `recipe` in place of one with the same config and tensors."""
    adapter = _prepare_adapter(recipe.adapters[0], recipe)
    prepare_restoration(model, "trial0", read_stored(model, adapter, "trial0")).apply()


def leaves_traces(recipe: Recipe) -> bool:
    """Whether the base differs once the adapters are on it and switched off."""
    return any(
        any(fault.code == Code.RESIDUAL_BASE for fault in adapter.faults)
        or any(saved.role == "base" for saved in adapter.saved.values())
        for adapter in recipe.adapters
    )


def _prepare_adapter(adapter: Adapter, recipe: Recipe) -> Adapter:
    if recipe.is_residual:  # peft would take the initial values out of the base a second time.
        adapter = replace(adapter, config=adapter.config | {"init_lora_weights": True})
    adapter = replace(adapter, faults=[f for f in adapter.faults if f.code != Code.RESIDUAL_BASE])
    is_misread = any(fault.code == Code.GROUPED_EXPERTS for fault in adapter.faults)
    if adapter.weight == 1 and not (recipe.is_altered or is_misread):
        return adapter
    updates, weight = adapter.updates, adapter.weight
    if weight != 1:
        if odd := {u.label for u in updates.values() if not u.is_additive or u.scale is None}:
            raise UnsupportedError(
                f"peft cannot run {adapter.label} at weight {weight:g}: it holds {', '.join(sorted(odd))}",
                hint="Leave out --run. The audit of the weights takes any weight.",
            )
        updates = {name: u.restated((u.scale or 0) * weight, None) for name, u in updates.items()}
    respelled = replace(adapter.dialect, loaded_by_peft=False)
    return replace(adapter, updates=updates, weight=1.0, dialect=respelled, configured_modules=frozenset())


@contextlib.contextmanager
def running(label: str) -> Iterator[None]:
    """Explain a model's failures, and free it afterwards, so that only one is in memory at a time."""
    failure = f"{label} does not run on these prompts"
    hint = "`adapterctl check MODEL` shows whether a model fits its config and its tokenizer."
    try:
        with explain_failures(UnsupportedError, failure, Code.CANNOT_RUN, hint), torch.no_grad():
            yield
    finally:
        gc.collect()
        torch.cuda.empty_cache()


@contextlib.contextmanager
def silence_transformers() -> Iterator[None]:
    """Mute transformers, which would warn of the heads and rows that are filled in next."""
    logging = transformers.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
