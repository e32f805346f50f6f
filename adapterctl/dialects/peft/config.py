"""adapter_config.json: its checked values, peft's rules for matching modules, and each release's fields."""

import functools
import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

from adapterctl.adapters.adapter import Adapter, Fault
from adapterctl.adapters.kinds import CONFIG_FIELDS, KINDS
from adapterctl.adapters.kinds.lora import ADALORA
from adapterctl.adapters.names import is_number, parents, tails
from adapterctl.adapters.update import CURRENT_ORIENTATION
from adapterctl.dialects.patterns import PatternMap, fullmatch
from adapterctl.dialects.peft.keys import ATTENTION_OUTPUT, PROMPT_METHODS
from adapterctl.errors import Code, InputError, UnsupportedError, UsageError
from adapterctl.storage.text import as_flag, as_number, as_release, as_section

UNMERGEABLE_METHODS = ("LILY", "POLY", "SHADOW", "XLORA", "ADAPTION_PROMPT")

_SELECTING = ("target_modules", "exclude_modules", "layers_pattern")
TARGETING = (*_SELECTING, "layers_to_transform")
_HANDLED = (
    *("peft_type", "peft_version", "task_type", "base_model_name_or_path", "revision", "auto_mapping"),
    *("r", "rank_pattern", "alpha_pattern", "bias", "modules_to_save", "fan_in_fan_out"),
    *("ensure_weight_tying", *TARGETING),
)
_PACKING = ("lora_B_layout", "unsloth_fused_expert_lora")
OF_TRAINERS = (
    *("unsloth_fixed", "unsloth_training_method", *_PACKING),
    *("lora_dtype", "lorap_lr_ratio", "lorap_emb_lr", "merge_weights"),
)
"""The fields that Unsloth, ms-swift and other trainers add to peft's."""
# In these, Unsloth grouped B's columns by expert before its configs said so.
_ONCE_GROUPED = (
    *("deepseek_v3", "ernie4_5_moe", "ernie4_5_vl_moe", "gemma4", "glm4_moe", "glm4_moe_lite", "gpt_oss"),
    *("lfm2_moe", "mixtral", "qwen3_5_moe", "qwen3_moe", "qwen3_next", "qwen3_vl_moe"),
)
# These steer training or initialisation; the saved tensors already show their effect.
IRRELEVANT = (
    *("inference_mode", "lora_dropout", "rank_dropout", "module_dropout", "init_weights", "init_ia3_weights"),
    *("megatron_config", "megatron_core", "runtime_config", "qalora_group_size"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("velora_config", "monteclora_config", "use_effective_conv2d", "decompose_both", "decompose_factor"),
    *OF_TRAINERS,
    *ADALORA.config_fields,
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


_FLAGS = (
    *("use_rslora", "use_dora", "lora_bias", "fan_in_fan_out", "ensure_weight_tying", "use_qalora"),
    *("inference_mode", "rank_dropout_scale", "use_effective_conv2d", "decompose_both"),
)
_NAME_FIELDS = (*_SELECTING, "modules_to_save", "target_parameters", "feedforward_modules")
LAST_TO_DOUBLE = "0.21.0"
"""A release that applied the update of a MultiheadAttention's out_proj twice."""
_DEFAULT = 8  # peft's default for both the rank and alpha.


class PeftConfig:
    def __init__(self, values: dict[str, Any], label: str, is_stated: bool = True) -> None:
        self.label, self.values = label, dict(values)
        self.is_stated = is_stated
        """False for the defaults that stand in where an adapter has no config."""
        self._normalise()
        self.method: str = self.values.get("peft_type") or "LORA"
        self.kind = KINDS.get(self.method)
        if self.kind:
            self._normalise_sizes()
        self.alpha_field = (self.kind and self.kind.alpha_field) or "lora_alpha"
        self._ranks = self._read_patterns("rank_pattern", least=1)
        self._alphas = self._read_patterns("alpha_pattern")

    @property
    def stated_alpha(self) -> float | None:
        return self.values.get(self.alpha_field)

    @property
    def peft_version(self) -> tuple[int, ...] | None:
        return as_release(self.values.get("peft_version"))

    @property
    def attention_output_factor(self) -> int:
        """How often the release that wrote it applied the update of a MultiheadAttention's out_proj."""
        is_development = ".dev" in str(self.values.get("peft_version"))
        return 2 if (self.peft_version or ()) < ((0, 21, 1) if is_development else (0, 22)) else 1

    def rank(self, module: str) -> int:
        field, default = ("init_r", 12) if self.method == "ADALORA" else ("r", _DEFAULT)
        return int(self._ranks.get(module, self.values.get(field, default)))

    def alpha(self, module: str) -> float:
        return self._alphas.get(module, _DEFAULT if self.stated_alpha is None else self.stated_alpha)

    def scale(self, module: str, rank: int) -> float:
        if self.method == "ADALORA":
            alpha = self.alpha(module) if self.alpha(module) > 0 else self.rank(module)
            return alpha / (self.rank(module) + 1e-5)
        is_stabilised = self.method == "LORA" and self.values.get("use_rslora")
        return self.alpha(module) / (math.sqrt(rank) if is_stabilised else rank)

    def names(self, field: str) -> list[str]:
        return _listed(self.values.get(field) or [])

    def targets(self, module: str) -> bool:
        """Whether peft would put an adapter layer on `module`."""
        wanted = self.values.get("target_modules")
        if self.matches("exclude_modules", module):
            return False
        if not wanted or wanted == "all-linear":  # peft decides from the model.
            return True
        if isinstance(wanted, str) or module in self._name_sets["target_modules"]:
            return self.matches("target_modules", module)
        return self.matches("target_modules", module) and self._in_layers(module)

    def reaches(self, module: str) -> bool:
        """Whether `module` is a target, or gets a layer because it is tied to one."""
        is_tied = self.values.get("ensure_weight_tying") and module.endswith(("embed_tokens", "lm_head"))
        return self.targets(module) or bool(is_tied)

    def matches(self, field: str, module: str) -> bool:
        value = self.values.get(field)
        if isinstance(value, str):
            return fullmatch(value, module, f"{self.label}: {field}")
        if field == "feedforward_modules":  # peft compares endings here, not segments.
            return module.endswith(tuple(self.names(field)))
        return not self._name_sets[field].isdisjoint(tails(module))

    def list_parameters(self, module: str) -> list[str]:
        """List the parameters of `module` that `target_parameters` names."""
        owners = {*tails(module), *([""] if f".{module}".endswith(".experts") else [])}
        targets = (target.rpartition(".") for target in self.names("target_parameters"))
        return list(dict.fromkeys(name for owner, _, name in targets if owner in owners))

    def saved_module(self, tensor_name: str) -> str | None:
        """The outermost of `modules_to_save` that holds a tensor. peft compares endings, not segments."""
        endings = tuple(self.names("modules_to_save"))
        return min((module for module in parents(tensor_name) if module.endswith(endings)), default=None)

    def token_indices(self, module: str) -> tuple[int, ...] | None:
        field = "trainable_token_indices"
        value = self.values.get(field) or self.values.get("token_indices")
        if isinstance(value, dict):
            # A head that is tied to the embedding shares its rows without being listed.
            own = (indices for name, indices in value.items() if module.endswith(name))
            value = next(itertools.chain(own, value.values()), None)
        if value is not None and not isinstance(value, list):
            raise self._bad(field, "a list of token numbers")
        return None if value is None else tuple(int(self.parse_number(field, n, least=0)) for n in value)

    def is_grouped_by_expert(self, parameter: str) -> bool:
        """Whether Unsloth put each expert's columns of B side by side, where peft interleaves them."""
        mapped, (field, table) = as_section(self.values.get("auto_mapping")), _PACKING
        for source in (self.values, mapped):
            own = as_section(as_section(source.get(table)).get("parameters")).get(parameter)
            if layout := as_section(own).get(field) or source.get(field):
                if layout not in ("grouped_by_expert", "rank_major"):
                    raise self._bad(field, "grouped_by_expert or rank_major")
                return bool(layout == "grouped_by_expert")
        family = re.search(r"(models\.|compiled_module_)(\w+)", str(mapped.get("parent_library")))
        is_early = bool(mapped.get("unsloth_fixed")) and table not in self.values and table not in mapped
        return is_early and (not family or family[2] in _ONCE_GROUPED)

    def without_packing(self) -> dict[str, Any]:
        """The values for the same factors in peft's own order."""
        values = {key: value for key, value in self.values.items() if key not in _PACKING}
        if isinstance(mapped := values.get("auto_mapping"), dict):
            marks = (*_PACKING, "unsloth_fixed")
            values["auto_mapping"] = {key: value for key, value in mapped.items() if key not in marks}
        return values

    def faults(self, ignored: Iterable[str]) -> Iterator[Fault]:
        for field, value in self.values.items():
            if field in ignored or not is_set(value):
                continue
            if field in NOT_MERGEABLE:
                yield Fault(Code.NOT_MERGEABLE, field, f"is set: {NOT_MERGEABLE[field]}")
            elif field in NO_FORMULA:
                yield Fault(Code.NO_FORMULA, field, f"is set ({NO_FORMULA[field]})")
            elif not is_known(field):
                yield Fault(Code.UNKNOWN_FIELD, field, f"is {value!r:.60}")
            elif field == "init_lora_weights" and (name := str(value).lower()) not in PLAIN_INITS:
                code = Code.RESIDUAL_BASE if changes_base(name) else Code.UNKNOWN_FIELD
                yield Fault(code, field, f"is {name}")

    @functools.cached_property
    def _name_sets(self) -> dict[str, frozenset[str]]:
        return {field: frozenset(self.names(field)) for field in ("target_modules", "exclude_modules")}

    def _in_layers(self, module: str) -> bool:
        if (layers := self.values.get("layers_to_transform")) in (None, []):
            return True
        containers = [f"(.*\\.)?{name}" for name in self.names("layers_pattern")]
        return any(
            not containers or any(fullmatch(pattern, container, self.label) for pattern in containers)
            for container, _, number in (block.rpartition(".") for block in parents(module))
            if is_number(number) and int(number) in _listed(layers)
        )

    def _normalise(self) -> None:
        values = self.values
        if values.get("peft_type") == "":
            values["peft_type"] = "LORA"
        for field, case in (("peft_type", str.upper), ("task_type", str.upper), ("bias", str.lower)):
            if isinstance(values.get(field), str):
                values[field] = case(values[field].strip())
            elif values.get(field) is not None and field != "bias":
                raise self._bad(field, "a name")
        for field in _FLAGS:
            if values.get(field) is not None:
                if (flag := as_flag(values[field])) is None:
                    raise self._bad(field, "true or false")
                values[field] = flag
        if isinstance(initialisation := values.get("init_lora_weights"), str):
            flag = as_flag(initialisation)
            values["init_lora_weights"] = initialisation.strip().lower() if flag is None else flag

    def _normalise_sizes(self) -> None:
        values = self.values
        for field in ("r", "init_r", "lora_alpha", "alpha", "lora_dropout"):
            if values.get(field) is None:
                values.pop(field, None)
            else:
                values[field] = self.parse_number(field, values[field], 1 if field.endswith("r") else None)
        if (layers := values.get("layers_to_transform")) is not None:
            numbers = [self.parse_number("layers_to_transform", n, least=0) for n in _listed(layers)]
            values["layers_to_transform"] = numbers if isinstance(layers, list) else numbers[0]
        for field in _NAME_FIELDS:
            if not all(isinstance(name, str) for name in self.names(field)):
                raise self._bad(field, "a string or a list of strings")

    def _read_patterns(self, field: str, least: int | None = None) -> PatternMap[float]:
        # AdaLoRA keeps its pruning masks in rank_pattern, and ignores alpha_pattern.
        entries = (self.values.get(field) if self.kind and self.method != "ADALORA" else None) or {}
        if not isinstance(entries, dict):
            raise self._bad(field, "a map from module patterns to numbers")
        numbers = {key: self.parse_number(field, value, least) for key, value in entries.items()}
        if numbers:
            self.values[field] = numbers
        return PatternMap(numbers, f"{self.label}: {field}")

    def parse_number(self, field: str, value: Any, least: int | None = None) -> float:
        """Read a field's value as a number. With `least`, it must be a whole number from there up."""
        number = as_number(value)
        if number is None or (least is not None and (not isinstance(number, int) or number < least)):
            raise self._bad(field, "a number" if least is None else f"a whole number from {least} up")
        return number

    def _bad(self, field: str, expected: str) -> InputError:
        return make_field_error(self.label, field, self.values.get(field), expected)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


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
    is_turned = ((config.peft_version or ()) < CURRENT_ORIENTATION) != (version < CURRENT_ORIENTATION)
    if values.get("target_parameters") and is_turned:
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


def make_field_error(label: str, field: str, value: Any, expected: str) -> InputError:
    return InputError(
        f"{label}: {field} is {value!r:.60}, where {expected} is expected",
        code=Code.BAD_CONFIG,
        hint="Correct the file, or pass another with --config.",
    )


def describe_language_lora(base: Any, dropout: float | None = None) -> dict[str, Any]:
    """The PEFT config that goes without saying in the dialects for language models."""
    stated = {"lora_dropout": dropout, "base_model_name_or_path": base if isinstance(base, str) else None}
    given = {field: value for field, value in stated.items() if value is not None}
    return {"peft_type": "LORA", "task_type": "CAUSAL_LM"} | given
