"""The same surgery on models in memory, for training scripts.

Every function takes a model as training holds it: plain, in DDP, compiled, or partitioned by ZeRO-3.
With a partitioned model all processes must make the call. What does not match raises an `AdapterctlError`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from adapterctl.integrations.wrappers import unwrap
    from adapterctl.live.hooks import AdapterHooks, register_adapter_hooks
    from adapterctl.live.loaders import (
        Loaded,
        LoadOptions,
        load_base,
        load_merged,
        load_with_adapters,
        load_with_prefix,
    )
    from adapterctl.live.lora_llm import load_lora_llm, prepare_lora_llm, save_lora_llm
    from adapterctl.live.state import (
        adapter_state_dict,
        base_named_buffers,
        base_named_parameters,
        base_state_dict,
        load_base_state_dict,
    )

__all__ = [
    "AdapterHooks",
    "LoadOptions",
    "Loaded",
    "adapter_state_dict",
    "base_named_buffers",
    "base_named_parameters",
    "base_state_dict",
    "load_base",
    "load_base_state_dict",
    "load_lora_llm",
    "load_merged",
    "load_with_adapters",
    "load_with_prefix",
    "prepare_lora_llm",
    "register_adapter_hooks",
    "save_lora_llm",
    "unwrap",
]
_HOMES = ("integrations.wrappers", "live.state", "live.hooks", "live.lora_llm", "live.loaders")


def __getattr__(name: str) -> Any:
    # torch, peft and transformers take seconds to import, so they wait for the first use.
    if name in __all__:
        modules = (importlib.import_module(f"adapterctl.{home}") for home in _HOMES)
        return next(getattr(module, name) for module in modules if hasattr(module, name))
    raise AttributeError(f"module 'adapterctl.live' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
