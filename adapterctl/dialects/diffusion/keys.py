"""The keys of diffusers, kohya and ComfyUI files. Each is parsed by itself, as files mix the spellings."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from adapterctl.adapters.names import unwrapped
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.peft.config import CONFIG_NAME

_AS_NAMED = (
    *("alpha", "dora_scale", "diff", "diff_b", "set_weight", "lora_magnitude_vector", "lora_A", "lora_B"),
    *("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b", "hada_t1", "hada_t2"),
    *("lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b", "lokr_t2"),
)
_ROLES = {
    **{role: role for role in _AS_NAMED},
    **{f"lora{joint}down": "lora_A" for joint in ("_", ".", "_linear_layer.")},
    **{f"lora{joint}up": "lora_B" for joint in ("_", ".", "_linear_layer.")},
    "lora_mid": "lora_mid",
    "w_norm": "diff",
    "b_norm": "diff_b",
}
_KEY = re.compile(
    rf"(?P<stem>.+?)\.(?P<spelling>{'|'.join(map(re.escape, _ROLES))})"
    r"(?:\.(?!weight$|bias$)(?P<adapter>[^.]+))?(?:\.(?P<leaf>weight|bias))?"
)
_PROCESSOR = re.compile(r"(?:\.processor)?\.(to_[qkv]|to_out|add_[kv]_proj)_lora\.(down|up)\.weight$")
_HINT = re.compile(r"lora|hada_|lokr_|\.(diff|diff_b|[wb]_norm|set_weight)$")
_LONGEST = 1000


class Key(NamedTuple):
    stem: str
    """The module as the file names it, without wrappers."""
    role: str
    """In peft's spelling where peft has one."""
    spelling: str
    adapter: str | None = None


def parse_key(key: str) -> Key | None:
    """None for a tensor that is no part of an update."""
    found = (
        _KEY.fullmatch(_PROCESSOR.sub(_without_processor, unwrapped(key))) if len(key) < _LONGEST else None
    )
    if found is None:
        return None
    role, adapter = _ROLES[found["spelling"]], found["adapter"]
    if found["leaf"] == "bias":
        role += ".bias"
    # A module may be called `alpha` or `diff`, so only peft's own roles are followed by an adapter's name.
    if not role.startswith(("lora", "hada", "lokr")) and (adapter or found["leaf"]):
        return None
    return Key(found["stem"], role, found["spelling"], adapter)


def telling_keys(checkpoint: Checkpoint) -> Iterator[Key]:
    """The keys that only an adapter has. A whole wrapped model has none: it is peft's."""
    if not any(".base_layer." in key for key in checkpoint.tensors):
        keys = (parse_key(key) for key in checkpoint.tensors if _HINT.search(key))
        yield from (key for key in keys if key and key.role != "alpha")


def saved_by_peft(checkpoint: Checkpoint) -> bool:
    folder = checkpoint.folder
    is_named_so = any(name.startswith("adapter_model") for name in checkpoint.shards)
    return is_named_so and folder is not None and folder.has(CONFIG_NAME)


def _without_processor(found: re.Match[str]) -> str:
    name = found[1]
    if found.string.endswith("self_attn", 0, found.start()):
        name = f"{name.removeprefix('to_')}_proj"
    return f".{'to_out.0' if name == 'to_out' else name}.lora.{found[2]}.weight"
