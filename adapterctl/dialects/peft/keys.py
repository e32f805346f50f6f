"""The keys of peft's adapter files and live state dicts, parsed by position."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple

from adapterctl.adapters.kinds.registry import ROLES
from adapterctl.adapters.names import unwrapped

# peft's own layers between a module and the tensors that it wraps.
PEFT_LAYERS = ("base_layer", "token_adapter")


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
