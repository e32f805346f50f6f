"""kohya's and LyCORIS's dialect: names with underscores for dots, and an alpha tensor for each module."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.update import Lora, Update
from adapterctl.architectures.diffusion.components import NATIVE
from adapterctl.architectures.diffusion.family import Denoiser, TextEncoder
from adapterctl.architectures.diffusion.registry import find_text_encoder
from adapterctl.architectures.diffusion.rules import flatten
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import Dialect, ReadOptions, Spelled, WriteOptions
from adapterctl.dialects.diffusion import reader as diffusion_reader
from adapterctl.dialects.diffusion.components import list_modules
from adapterctl.dialects.diffusion.keys import find_telling_keys, name_unread_kind
from adapterctl.dialects.diffusion.names import KOHYA_ENCODERS
from adapterctl.dialects.diffusion.writer import add_updates, make_refusal, prepare_parts
from adapterctl.errors import Code
from adapterctl.errors.findings import note
from adapterctl.tensors import views
from adapterctl.tensors.ref import TensorRef

WEIGHTS_NAME = "lora.safetensors"

_PREFIXES = {
    "": "",
    NATIVE: "lora_unet_",
    "unet": "lora_unet_",
    "transformer": "lora_transformer_",
    **{component: prefix for prefix, component in KOHYA_ENCODERS.items()},
}


def recognises(checkpoint: Checkpoint) -> bool:
    return bool(name_unread_kind(checkpoint)) or any(
        key.stem.startswith(("lora_", "lycoris_", "oft_unet_"))
        or key.spelling in ("lora_down", "lora_up")
        or f"{key.stem}.alpha" in checkpoint.tensors
        for key in find_telling_keys(checkpoint)
        if "." not in key.stem and "_" in key.stem
    )


def read(checkpoint: Checkpoint, options: ReadOptions) -> Adapter:
    return diffusion_reader.read(checkpoint, options, DIALECT, zero_alpha_means_rank=True)


def write(adapter: Adapter, options: WriteOptions) -> Spelled:
    parts, family = prepare_parts(adapter, options, "kohya", flattens=True)
    _require_loadable(adapter, parts)
    _note_other_loaders(adapter, parts, family)
    has_transformer = not parts.keys().isdisjoint(("transformer", NATIVE))
    prefixes = dict(_PREFIXES)
    has_second_encoder = "text_encoder_2" in parts or (family and not family.has_one_text_encoder)
    if not has_transformer and not has_second_encoder:
        prefixes["text_encoder"] = "lora_te_"
    tensors: dict[str, TensorRef] = {}
    placeholders: list[str] = []
    for component, part in parts.items():
        encoder = (
            None
            if component in ("", NATIVE, "unet", "transformer")
            else find_text_encoder(next(iter(part.updates)))
        )
        prefix = prefixes[component]
        if encoder:
            prefix = encoder.choose_kohya_prefix(_has_one_encoder(family, component)) or prefix
            if not encoder.is_loaded_by_diffusers:
                note(Code.LOADERS_DIFFER, f"diffusers skips the updates of {encoder.title}")
        stem = functools.partial(_make_stem, prefix, encoder)
        placeholders += map(stem, _add_placeholder(part, encoder) if encoder else ())
        states_alpha = has_transformer or share_one_alpha(part, options.fold_scale)
        add_updates(tensors, part, stem, "kohya")
        for module in () if states_alpha else part.updates:
            del tensors[f"{stem(module)}.alpha"]
    spelled = Spelled(WEIGHTS_NAME, {_respell_for_lycoris(key, t, tensors): t for key, t in tensors.items()})
    sizes = make_size_entries(update for part in parts.values() for update in part.updates.values())
    spelled.metadata = {"format": "pt", **sizes}
    if placeholders:
        spelled.metadata = {**spelled.metadata, diffusion_reader.HEADER_PLACEHOLDERS: " ".join(placeholders)}
        note(
            Code.PADDED,
            "diffusers reads CLIP's attention only beside an out_proj, so an out_proj of zeros is added",
        )
    return spelled


def _note_other_loaders(adapter: Adapter, parts: dict[str, Adapter], family: Denoiser | None) -> None:
    if family and NATIVE in parts:
        _note_other_names(parts[NATIVE], family)
    if any(update.label.endswith("dora") for update in adapter.updates.values()):
        note(
            Code.LOADERS_DIFFER,
            "only LyCORIS applies dora_scale as trained: diffusers drops it, and ComfyUI's norm differs",
        )


def _note_other_names(part: Adapter, family: Denoiser) -> None:
    """Say whose names were written, where ComfyUI and the trainers have different ones."""
    for name in part.updates:
        rules = family.list_rules_for_native(name)
        if not any(rule.in_comfy == "always" for rule in rules) and (rules or family.find_module(name)):
            note(Code.LOADERS_DIFFER, f"{name} is the trainers' name; ComfyUI needs --to comfy")
            return
        first = family.list_rules_for_module(rules[0].modules[0])[0].native if rules else name
        if flatten(first) != flatten(name):
            note(
                Code.LOADERS_DIFFER,
                f"{name} is ComfyUI's name; musubi-tuner expects {first}, which its model as --base gives",
            )
            return


def _has_one_encoder(family: Denoiser | None, component: str) -> bool:
    return component == "text_encoder" and (family is None or len(family.encoders) == 1)


def _make_stem(prefix: str, encoder: TextEncoder | None, module: str) -> str:
    return prefix + flatten((encoder and encoder.find_core(module)) or module)


def _require_loadable(adapter: Adapter, parts: dict[str, Adapter]) -> None:
    if whole := [saved.source for saved in adapter.saved.values()]:
        raise make_refusal(adapter, "kohya", "it has no way to store tensors that are saved whole", whole)
    if biased := [n for n, u in adapter.updates.items() if u.needs_bias and u.core and not u.core.as_dense()]:
        raise make_refusal(
            adapter, "kohya", "it has no way to store a bias beside factors", biased, "Use --to comfy."
        )
    if others := [
        f"{name}.{m}" for name in parts.keys() - _PREFIXES.keys() for m in list_modules(parts[name])
    ]:
        raise make_refusal(adapter, "kohya", "it has no prefix for some components", others)


def share_one_alpha(part: Adapter, folded: bool) -> bool:
    """Give all modules the most common alpha, as diffusers does. Return whether to state alpha at all."""
    alphas = Counter(update.plain_alpha for update in part.updates.values())
    if not all(update.as_lora() for update in part.updates.values()) or len(alphas) < 2:
        return True
    if folded:  # Without alpha, every loader takes each module's own rank.
        return False
    usual = alphas.most_common(1)[0][0] or 1.0
    part.updates = {n: u if u.plain_alpha == usual else u.with_alpha(usual) for n, u in part.updates.items()}
    return True


def _add_placeholder(part: Adapter, encoder: TextEncoder) -> list[str]:
    loras = part.loras()
    if (pair := encoder.find_missing_partner(loras)) is None:
        return []
    lora, name = loras[pair[0]], pair[1]
    if name in part.updates or lora.magnitude:
        return []
    part.updates[name] = Lora(a=lora.a, b=views.zeros(lora.b.dtype, lora.b.shape), scale=lora.scale)
    return [name]


def _respell_for_lycoris(key: str, tensor: TensorRef, tensors: dict[str, TensorRef]) -> str:
    """Give the differences of a norm the endings that LyCORIS has for them."""
    stem, _, ending = key.rpartition(".")
    is_norm = ending in ("diff", "diff_b") and len(tensors.get(f"{stem}.diff", tensor).shape) == 1
    return f"{stem}.{'w_norm' if ending == 'diff' else 'b_norm'}" if is_norm else key


def make_size_entries(updates: Iterable[Update]) -> dict[str, str]:
    """The header entries that give the most common rank and alpha."""
    sizes = Counter((u.rank, u.plain_alpha) for u in updates if u.as_lora())
    if not sizes:
        return {}
    rank, alpha = sizes.most_common(1)[0][0]
    return {"ss_network_dim": str(rank), "ss_network_alpha": f"{alpha:g}"}


DIALECT = Dialect(
    "kohya", recognises=recognises, reader=read, writer=write, for_diffusion=True, has_native_names=True
)
