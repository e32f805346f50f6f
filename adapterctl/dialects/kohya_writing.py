"""What kohya's and ComfyUI's files share: the denoiser under its original names, and alpha as a tensor."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from adapterctl.adapter.model import Adapter
from adapterctl.checkpoint.tensor import TensorRef
from adapterctl.dialects import diffusion_names as names
from adapterctl.dialects.common import WriteOptions
from adapterctl.dialects.components import NATIVE, base_class, by_component, modules_of
from adapterctl.dialects.diffusion_updates import at_alpha, inexpressible, kohya_tensors
from adapterctl.dialects.diffusion_writing import collision, for_writing
from adapterctl.dialects.native import UnetLayout, in_table

_ONLY_FLUX = re.compile(r"(double|single|single_transformer)_blocks|x_embedder")
_SD3_WIDTHS = (1536, 2432)


class Prepared(NamedTuple):
    parts: dict[str, Adapter]
    """By component. Flux is under `NATIVE`, with BFL's names."""
    layout: UnetLayout | None
    notes: list[str]


def prepared(adapter: Adapter, options: WriteOptions, dialect: str) -> Prepared:
    adapter = for_writing(adapter, dialect)
    parts, notes, layout = by_component(adapter), [], None
    if "unet" in parts and options.base_modules:
        layout = UnetLayout.of_model(options.base_modules)
    elif "unet" in parts:
        layout = UnetLayout.of_adapter(parts["unet"], "text_encoder_2" in parts)
    if "transformer" in parts:
        notes += _put_in_bfl(parts, options)
    if options.fold_scale:
        for part in parts.values():
            part.updates = {module: at_alpha(update, None) for module, update in part.updates.items()}
    if any(update.describe()[0].endswith("dora") for update in adapter.updates.values()):
        notes.append(
            "only LyCORIS applies dora_scale as trained: diffusers drops it, and ComfyUI's norm differs"
        )
    return Prepared(parts, layout, notes)


def add_updates(
    tensors: dict[str, TensorRef], part: Adapter, stem: Callable[[str], str], dialect: str
) -> None:
    spelled = {module: kohya_tensors(update) for module, update in part.updates.items()}
    if lacking := [module for module, own in spelled.items() if own is None]:
        raise inexpressible(part, dialect, "it has no way to store the updates of some modules", lacking)
    taken = {key.removesuffix(".weight").rpartition(".")[0] for key in tensors}
    for module, own in spelled.items():
        if stem(module) in taken:
            raise collision(part, [f"two modules would be {stem(module)}"])
        taken.add(stem(module))
        tensors |= {f"{stem(module)}.{ending}": tensor for ending, tensor in (own or {}).items()}


def _put_in_bfl(parts: dict[str, Adapter], options: WriteOptions) -> list[str]:
    part = parts["transformer"]
    modules = modules_of(part)
    evidence = options.base_modules or [*modules, *part.checkpoint.tensors]
    is_proven = any(map(_ONLY_FLUX.search, evidence)) or "Flux" in base_class(part)
    is_disproven = base_class(part) or not all(map(names.FLUX.of_module, options.base_modules or ()))
    is_other = (
        not parts.keys().isdisjoint(("", NATIVE, "text_encoder_3"))
        or not all(map(names.FLUX.of_module, modules))
        or any(update.shape[-1] in _SD3_WIDTHS for update in part.updates.values())
        or (is_disproven and not is_proven)
    )
    if is_other:
        return ["the transformer is not Flux.1, so it keeps diffusers' names, which not every loader knows"]
    native = in_table(part, names.FLUX)
    if not all(map(kohya_tensors, native.updates.values())):
        return ["updates of this kind cannot be fused, so Flux keeps diffusers' names, which ComfyUI reads"]
    parts[NATIVE] = native
    del parts["transformer"]
    notes = (
        []
        if is_proven
        else ["it is taken for Flux.1, though SD3 and Qwen-Image share these names; see --base"]
    )
    if outside := [name for name in native.updates if "_blocks." not in name]:
        notes.append(
            f"diffusers skips {', '.join(outside)} in this dialect; it reads them after --to diffusers"
        )
    return notes
