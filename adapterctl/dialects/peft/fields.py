"""What each field of adapter_config.json means to us. A field that is set and not listed here is refused."""

from __future__ import annotations

from typing import Any

from adapterctl.adapters.kinds.lora import ADALORA
from adapterctl.adapters.kinds.registry import CONFIG_FIELDS

PROMPT_METHODS = ("PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "MULTITASK_PROMPT_TUNING", "CPT", "CARTRIDGE")
UNMERGEABLE_METHODS = ("LILY", "POLY", "SHADOW", "XLORA", "ADAPTION_PROMPT")

TARGETING = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern")
ADALORA_ONLY = ADALORA.config_fields
_HANDLED = (
    *("peft_type", "peft_version", "task_type", "base_model_name_or_path", "revision", "auto_mapping"),
    *("r", "rank_pattern", "alpha_pattern", "bias", "modules_to_save", "fan_in_fan_out"),
    *("ensure_weight_tying", *TARGETING),
)
# These steer training or initialisation; the saved tensors already show their effect.
IRRELEVANT = (
    *("inference_mode", "lora_dropout", "rank_dropout", "module_dropout", "init_weights", "init_ia3_weights"),
    *("megatron_config", "megatron_core", "runtime_config", "qalora_group_size", "merge_weights"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("velora_config", "monteclora_config", "use_effective_conv2d", "decompose_both", "decompose_factor"),
    # Written by trainers built on peft: Unsloth, and ms-swift's learning-rate settings.
    *("unsloth_fixed", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),
    *ADALORA_ONLY,
)
NOT_MERGEABLE = {
    "alora_invocation_tokens": "an activated LoRA applies only after its invocation tokens",
    "arrow_config": "Arrow picks adapters token by token",
    "use_qalora": "QA-LoRA pools its inputs for a quantized base",
    "layer_replication": "its repeated layers share one weight in the base",
    "enable_lora": "peft 0.2's MergedLinear layout is not read by any current peft",
}
NO_FORMULA = {"use_bdlora": "block-diagonal LoRA", "kasa_config": "KaSA"}
_COMMON = frozenset((*_HANDLED, *IRRELEVANT, *NOT_MERGEABLE, *NO_FORMULA))

_RESIDUAL_INITS = ("pissa", "olora", "corda", "astra", "lora_ga", "loftq")
PLAIN_INITS = ("true", "false", "none", "gaussian", "orthogonal", "eva", "mica", "nora")


def is_known(field: str) -> bool:
    return field in _COMMON or field in CONFIG_FIELDS


def is_set(value: Any) -> bool:
    return bool(value) and not (isinstance(value, str) and value.strip().lower() in ("false", "none", "null"))


def changes_base(initialisation: str) -> bool:
    """Whether training ran on a residual base, from which the initial adapter had been taken out."""
    return initialisation.startswith(_RESIDUAL_INITS)
