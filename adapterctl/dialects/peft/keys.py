"""The keys of peft's adapter files and live state dicts, parsed by position."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from adapterctl.adapters.kinds import ROLES
from adapterctl.adapters.names import PEFT_PREFIX, WRAPPERS, unwrapped

# peft's own layers between a module and the tensors that it wraps.
PEFT_LAYERS = ("base_layer", "token_adapter")

PROMPT_METHODS = ("PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "MULTITASK_PROMPT_TUNING", "CPT", "CARTRIDGE")

PARAMETER_ORDER = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")
"""The order in which expert classes declare their parameters. peft nests the first one deepest."""
ATTENTION_OUTPUT = ".base_layer.out_proj.lora_"
"""In the keys of the out_proj that a MultiheadAttention's LoRA brings along."""


class Key(NamedTuple):
    part: Literal["update", "saved", "original", "plain"]
    """`saved` and `original` are the two copies of a live `modules_to_save` layer."""
    name: str
    """An update's module, or else the tensor's plain name."""
    role: str = ""
    """For an update: `lora_A`, `lora_B.bias` and so on. For `saved`: the module that is saved."""
    adapter: str | None = None
    depth: int = 0
    """The `base_layer` levels after the module, by which peft tells its targeted parameters apart."""
    bare: bool = False
    """A factor with no `.weight`, as loralib and AdaLoRA store them."""


def parse_key(key: str) -> Key:
    segments = unwrapped(key).split(".")
    for index, segment in enumerate(segments):
        if segment not in ROLES and segment not in ("modules_to_save", "original_module"):
            continue
        before, after = segments[:index], segments[index + 1 :]
        if segment in ROLES and index and len(after) <= 2:
            ending = after.pop() if after and after[-1] in ("weight", "bias") else None
            if len(after) > 1:
                break
            depth = next((n for n, name in enumerate(reversed(before)) if name != "base_layer"), 0)
            role = f"{segment}.bias" if ending == "bias" else segment
            return Key("update", _plain(before), role, after[0] if after else None, depth, ending is None)
        if segment == "modules_to_save" and after:
            adapter = after.pop(0) if len(after) > 1 else None
            return Key("saved", _plain(before + after), _plain(before), adapter)
        if segment == "original_module" and after:
            return Key("original", _plain(before + after))
    return Key("plain", _plain(segments), depth=segments.count("base_layer"))


def adapter_names(keys: Iterable[str]) -> list[str]:
    """The names of the adapters in a live state dict, in order of appearance."""
    return list(dict.fromkeys(name for key in keys if (name := parse_key(key).adapter)))


def has_role(key: str) -> bool:
    return not ROLES.keys().isdisjoint(key.split(".")[-3:])


def _plain(segments: list[str]) -> str:
    return ".".join(segment for segment in segments if segment not in PEFT_LAYERS)


# Every other method's tensors begin with its own name.
_TENSOR_PREFIXES = {"ADALORA": "lora_", "LOHA": "hada_", "ADAPTION_PROMPT": "adaption_"}


# What may stand in a saved key where a live one has the adapter's name.
_NOT_NAMES = (
    *("weight", "bias", "U_low", "S_low", "V_low", "module_logits", "vector_a", "vector_b"),
    *("X", "Xd", "Xu", "zeros"),
)


# Their saved keys follow no scheme of layer and tensor, or keep adapter names.
VERBATIM_METHODS = (*PROMPT_METHODS, "SHADOW", "XLORA")


class MethodKey(NamedTuple):
    owner: str
    """The module that it adapts, or a whole tensor's plain name. Empty for a tensor that layers share."""
    adapts: bool
    adapter: str | None
    standard: str
    """The key as peft saves it."""


def spell_tensor_prefix(method: str) -> str:
    """How the names of a method's tensors begin. That also holds for the methods of a later peft."""
    return _TENSOR_PREFIXES.get(method, f"{method.lower()}_")


def split_key(key: str, method: str) -> MethodKey:
    if method in VERBATIM_METHODS:
        return MethodKey("", False, None, ".".join(s for s in key.split(".") if s not in WRAPPERS))
    segments = unwrapped(key).split(".")
    prefixes = (spell_tensor_prefix(method), "trainable_tokens_")
    index = next((i for i, segment in enumerate(segments) if i and segment.startswith(prefixes)), None)
    if index is None:
        parsed = parse_key(key)
        name = parsed.name if parsed.part == "saved" else ".".join(segments)
        return MethodKey(parsed.name, False, parsed.adapter, PEFT_PREFIX + name)
    before, after = segments[: index + 1], segments[index + 1 :]
    is_shared = before[:-1] == ["base_model"]  # VeRA's projections, for one, belong to no layer.
    place = int(is_shared and method == "FROD")  # It names the kind of module first.
    is_named = len(after) > place and after[place] not in _NOT_NAMES and not after[place].isdigit()
    adapter = after.pop(place) if is_named else None
    if before[-1] == "lora_magnitude_vector":
        after = []
    if is_shared:
        return MethodKey("", False, adapter, ".".join(before + after))
    module = ".".join(segment for segment in before[:-1] if segment not in PEFT_LAYERS)
    return MethodKey(module, True, adapter, PEFT_PREFIX + ".".join(before + after))
