"""The keys of diffusers, kohya and ComfyUI files. Each is parsed by itself, as files mix the spellings."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from adapterctl.adapters.kinds.registry import ROLES
from adapterctl.adapters.names import unwrapped
from adapterctl.architectures.diffusion.components import NATIVE, TRANSFORMERS
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.peft.keys import has_role
from adapterctl.storage.names import ADAPTER_CONFIG

_OTHER_SPELLINGS = {
    **{f"lora{joint}down": "lora_A" for joint in ("_", ".", "_linear_layer.")},
    **{f"lora{joint}up": "lora_B" for joint in ("_", ".", "_linear_layer.")},
    "w_norm": "diff",
    "b_norm": "diff_b",
    "diff_m": "diff",
    "magnitude": "lora_magnitude_vector",
}
_PLAIN_WORDS = ("alpha", "dora_scale", "diff", "diff_b", "set_weight", "scalar", "oft_blocks", "rescale")
_PROCESSOR = re.compile(r"(?:\.processor)?\.(to_[qkv]|to_out|add_[kv]_proj)_lora\.(down|up)\.weight$")
_XLABS = re.compile(r"(?P<stem>.+\.processor\.(?:qkv|proj)_lora[12]?)\.(?P<spelling>down|up)\.weight")
_PREFIX = re.compile(
    r"(?:lora_unet|oft_unet|lora_transformer|lycoris)_+(?=[^.]+$)"
    rf"|(?:unet|{TRANSFORMERS}|(?:model\.)?{NATIVE}|conditional_transformer|pipe\.dit|net)\.(?=.)|"
)
_LONGEST = 1000
_FLAT_STEM = r"(?:lora_(?:unet|transformer|te\d?)|oft_unet|lycoris)_[^.]+\."
_UNREAD = {
    "T-LoRA": re.compile(rf"(?:{_FLAT_STEM}|.*lora\.)lambda_layer"),
    "GLoRA": re.compile(rf"{_FLAT_STEM}a1\.weight"),
    "LyCORIS's IA3": re.compile(rf"{_FLAT_STEM}on_input"),
    "OneTrainer's OFT": re.compile(rf"{_FLAT_STEM}oft_R\.weight"),
    "sd-scripts' OFT of fused weights": re.compile(rf"{_FLAT_STEM}oft_blocks\.\d"),
}
BUNDLED = "bundle_emb."


class DiffusionKey(NamedTuple):
    stem: str
    """The module as the file names it, without wrappers."""
    role: str
    """In peft's spelling where peft has one."""
    spelling: str
    adapter: str | None = None


def parse_diffusion_key(key: str) -> DiffusionKey | None:
    """Parse a key, or return None for a tensor that is no part of an update."""
    return _parse_key(key, len(ROLES))


@functools.lru_cache(maxsize=1 << 14)  # Each dialect looks at every key.
def _parse_key(key: str, role_count: int) -> DiffusionKey | None:
    if ".processor." in key and (found := _XLABS.fullmatch(unwrapped(key[:_LONGEST]))):
        return DiffusionKey(found["stem"], _OTHER_SPELLINGS[f"lora_{found['spelling']}"], found["spelling"])
    pattern = _compile_key_pattern(role_count)
    found = (
        pattern.fullmatch(_PROCESSOR.sub(_drop_processor, unwrapped(key))) if len(key) < _LONGEST else None
    )
    if found is None:
        return None
    role, adapter = _OTHER_SPELLINGS.get(found["spelling"], found["spelling"]), found["adapter"]
    if found["leaf"] == "bias":
        role += ".bias"
    # A module may be called `alpha` or `diff`, so only peft's own roles are followed by an adapter's name.
    if role.removesuffix(".bias") in _PLAIN_WORDS and (adapter or found["leaf"]):
        return None
    if found["spelling"] == "magnitude" and (adapter or found["leaf"]):
        return None
    # Wan's distillation LoRAs have this ending for a block's table, which is no layer's weight.
    stem = f"{found['stem']}.modulation" if found["spelling"] == "diff_m" else found["stem"]
    return DiffusionKey(stem, role, found["spelling"], adapter)


def has_toolkit_magnitude(keys: Iterable[str]) -> bool:
    """Whether these are the keys of ai-toolkit's DoRA, which is peft's only at scale 1."""
    return any(key.endswith(".magnitude") for key in keys)


def split_prefix(module: str) -> tuple[str, str]:
    """The prefix with which trainers mark a denoiser, if there is one, and the rest."""
    prefix = _PREFIX.findall(module)[0]
    return prefix, module[len(prefix) :]


def find_telling_keys(checkpoint: Checkpoint) -> Iterator[DiffusionKey]:
    """Find the keys that only an adapter has. A whole wrapped model has none: it is peft's."""
    if not any(".base_layer." in key for key in checkpoint.tensors):
        keys = (parse_diffusion_key(key) for key in checkpoint.tensors if _may_be_update(key))
        yield from (key for key in keys if key and key.role not in ("alpha", "scalar", "rescale"))


def name_unread_kind(checkpoint: Checkpoint) -> str | None:
    """Name the kind of a file that holds updates for which there is no formula here."""
    for key, tensor in checkpoint.tensors.items():
        if key.endswith(".oft_blocks") and len(tensor.shape) == 4:
            return "BOFT"
        if "lora" in key or key.startswith(("oft_", "lycoris_")):
            for kind, pattern in _UNREAD.items():
                if pattern.fullmatch(key[:_LONGEST]):
                    return kind
    return None


def is_saved_by_peft(checkpoint: Checkpoint) -> bool:
    folder = checkpoint.folder
    is_named_so = any(name.startswith("adapter_model") for name in checkpoint.shards)
    # diffusion-pipe saves a folder like peft's, with keys that are meant for ComfyUI.
    is_for_comfy = all(
        key.startswith((f"{NATIVE}.", "transformer.double_blocks.", "transformer.single_blocks."))
        for key in checkpoint.tensors
    )
    return is_named_so and not is_for_comfy and folder is not None and folder.has(ADAPTER_CONFIG)


def _may_be_update(key: str) -> bool:
    """A quick test, which spares a model's many keys the pattern."""
    return (
        "lora" in key
        or has_role(key)
        or key.endswith((".diff", ".diff_b", ".diff_m", "_norm", ".set_weight", ".oft_blocks"))
    )


@functools.cache
def _compile_key_pattern(role_count: int) -> re.Pattern[str]:
    """Compile the pattern of all keys. `role_count` renews the cache when a kind is registered."""
    roles = [role for role, kind in ROLES.items() if kind.read_kohya and "embedding" not in role]
    spellings = "|".join(map(re.escape, (*_PLAIN_WORDS, *roles, "lora_mid", *_OTHER_SPELLINGS)))
    return re.compile(
        rf"(?P<stem>.+?)\.(?P<spelling>{spellings})"
        r"(?:\.(?!weight$|bias$)(?P<adapter>[^.]+))?(?:\.(?P<leaf>weight|bias))?"
    )


def _drop_processor(found: re.Match[str]) -> str:
    name = found[1]
    if found.string.endswith("self_attn", 0, found.start()):
        name = f"{name.removeprefix('to_')}_proj"
    return f".{'to_out.0' if name == 'to_out' else name}.lora.{found[2]}.weight"
