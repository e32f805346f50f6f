"""A config for an older peft, which fails on any field that it does not know."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.kinds.registry import KINDS
from adapterctl.dialects.peft.config import (
    LAST_TO_DOUBLE,
    OF_TRAINERS,
    PROMPT_METHODS,
    PeftConfig,
    changes_base,
    is_known,
    is_set,
)
from adapterctl.dialects.peft.keys import ATTENTION_OUTPUT
from adapterctl.errors import Code, UnsupportedError, UsageError
from adapterctl.storage.text import as_release

Version = tuple[int, ...]


def _by_name(names: dict[int, str]) -> dict[str, Version]:
    return {name: (0, minor) for minor, text in names.items() for name in text.split()}


# Each table gives the release 0.N that brought a name.
FIRST_RELEASE_OF = _by_name(
    {
        3: "LORA ADALORA ADAPTION_PROMPT P_TUNING PREFIX_TUNING PROMPT_TUNING",
        4: "IA3",
        6: "LOHA LOKR MULTITASK_PROMPT_TUNING",
        8: "POLY",
        11: "BOFT LN_TUNING VERA",
        12: "FOURIERFT HRA XLORA",
        13: "VBLORA",
        14: "CPT",
        15: "TRAINABLE_TOKENS",
        16: "C3A RANDLORA OFT",  # OFT is older, and stored other tensors then.
        17: "MISS SHIRA",
        18: "DELORA OSF ROAD WAVEFT",
        19: "ADAMSS CARTRIDGE GRALORA LILY PEANUT PSOFT PVERA TINYLORA",
        20: "BEFT DEFT FROD GLORA HIRA UNILORA",
        21: "SHADOW SUPERTUNING",
        22: "PACA",
    }
)
_FIELDS = _by_name(
    {
        4: "auto_mapping revision layers_to_transform layers_pattern",
        6: "rank_pattern alpha_pattern",
        7: "megatron_config megatron_core loftq_config tokenizer_kwargs",
        8: "use_rslora",
        9: "use_dora",
        10: "layer_replication",
        12: "runtime_config",
        14: "exclude_modules eva_config lora_bias rank_dropout_scale",
        15: "trainable_token_indices corda_config",
        16: "use_qalora qalora_group_size",
        17: "target_parameters",
        18: "peft_version alora_invocation_tokens arrow_config ensure_weight_tying",
        19: "lora_ga_config use_bdlora",
        20: "velora_config monteclora_config",
        21: "kasa_config",
        22: "astra_config",
    }
)
_FIELDS_OF_ONE_METHOD: dict[tuple[str, str], Version] = {
    **{(method, "modules_to_save"): (0, 17) for method in PROMPT_METHODS},
    ("ADALORA", "rank_pattern"): (0, 3),
    ("PREFIX_TUNING", "init_weights"): (0, 19),
    ("ADAMSS", "random_seed"): (0, 20),
    ("PSOFT", "random_seed"): (0, 20),
    ("PVERA", "generator_seed"): (0, 20),
}
_INITIALISATIONS = _by_name(
    {7: "gaussian loftq", 11: "pissa", 12: "olora", 14: "eva", 15: "corda", 16: "orthogonal", 19: "lora_ga"}
    | {20: "mica", 22: "astra nora"}
)
_DEFAULTS = {"megatron_core": "megatron.core", "qalora_group_size": 16}
_EXPERTS_TURNED = (0, 19, 1)
_EXACT_PATTERNS_BEFORE = (0, 15)
"""Earlier releases match `rank_pattern` and `alpha_pattern` by other rules, and agree only on whole names."""


def parse_version(text: str | None) -> Version | None:
    if text is None:
        return None
    version = as_release(text) or ()
    if version < (0, 3):
        raise UsageError(
            f"--peft-version {text} is not a release that can be written for",
            hint="Name one from 0.3 on, as in 0.10 or 0.13.2.",
        )
    return version


def written_for(adapter: Adapter, version: Version) -> Adapter:
    """`adapter` with a config under which its tensors are written as `version` applies them."""
    has_patterns = adapter.config.get("rank_pattern") or adapter.config.get("alpha_pattern")
    if has_patterns and version < _EXACT_PATTERNS_BEFORE:
        adapter = replace(adapter, configured_modules=frozenset())
    is_current = PeftConfig(adapter.config, adapter.label).attention_output_factor == 1
    if version < (0, 22) and is_current and any(ATTENTION_OUTPUT in k for k in adapter.checkpoint.tensors):
        return replace(adapter, config=adapter.config | {"peft_version": LAST_TO_DOUBLE})
    return adapter


def for_version(config: PeftConfig, version: Version, ignored: Collection[str] = ()) -> dict[str, Any]:
    """`config`'s values without the fields that `version` lacks. One that is set must be in `ignored`."""
    values, blockers = _drop_later_fields(config, version, ignored)
    if (since := FIRST_RELEASE_OF.get(config.method, ())) > version:
        blockers.insert(0, f"{config.method} needs peft {_text(since)}")
    initialisation = str(values.get("init_lora_weights")).partition("_niter_")[0]
    if _INITIALISATIONS.get(initialisation, ()) > version:
        if changes_base(initialisation):
            blockers.append(f"{initialisation} needs peft {_text(_INITIALISATIONS[initialisation])}")
        values["init_lora_weights"] = True  # The saved factors replace whatever it would make.
    if values.get("target_parameters") and ((config.peft_version or ()) < _EXPERTS_TURNED) != (
        version < _EXPERTS_TURNED
    ):
        blockers.append("target_parameters is set, and peft 0.19.1 transposed the factors of experts")
    patterns = (*(values.get("rank_pattern") or ()), *(values.get("alpha_pattern") or ()))
    if version < _EXACT_PATTERNS_BEFORE and any(str(key).startswith("^") for key in patterns):
        blockers.append(f"its patterns need an anchor, which needs peft {_text(_EXACT_PATTERNS_BEFORE)}")
    if blockers:
        raise UnsupportedError(
            f"{config.label} cannot be written for peft {_text(version)}",
            code=Code.ACTIVE_FIELD,
            details=blockers,
            hint="Name a later release. --fold-scale makes use_rslora needless, and --ignore-field drops a "
            "field that you know has no effect.",
        )
    return values


def _drop_later_fields(
    config: PeftConfig, version: Version, ignored: Collection[str]
) -> tuple[dict[str, Any], list[str]]:
    """The values that stay, and why some of the others cannot go."""
    method, values, blockers = config.method, dict(config.values), []
    for field, value in config.values.items():
        since = _FIELDS_OF_ONE_METHOD.get((method, field), _FIELDS.get(field, ()))
        is_foreign = method in KINDS and not is_known(field)
        if since > version or is_foreign or field in OF_TRAINERS:
            del values[field]
            is_inert = field in ("peft_version", "auto_mapping", *OF_TRAINERS, *ignored)
            if is_set(value) and value != _DEFAULTS.get(field) and not is_inert:
                needs = f"needs peft {_text(since)}" if since else "is no field of peft's"
                blockers.append(f"{field} is {value!r:.60}, and {needs}")
    return values, blockers


def _text(version: Version) -> str:
    return ".".join(map(str, version if version[2:] != (0,) else version[:2]))
