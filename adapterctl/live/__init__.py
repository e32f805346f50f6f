"""The same surgery on models in memory, for training scripts.

Every function takes a model as training holds it: plain, in DDP, compiled, or partitioned by ZeRO-3.
With a partitioned model all processes must make the call. What does not match raises an `AdapterctlError`.
"""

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
    AdapterHooks,
    adapter_state_dict,
    base_named_buffers,
    base_named_parameters,
    base_state_dict,
    load_base_state_dict,
    register_adapter_hooks,
    unwrap,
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
