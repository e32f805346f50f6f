"""A LoKr as diffusers loads it: with no config, which it infers from the shapes, and so at scale 1."""

from __future__ import annotations

import math
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.kinds.lycoris import Factored, LoKr
from adapterctl.architectures.diffusion.family import Denoiser
from adapterctl.dialects.diffusion.components import rename_to_native, split_components
from adapterctl.dialects.diffusion.families import list_families, list_titles
from adapterctl.dialects.diffusion.writing import make_refusal
from adapterctl.tensors import views
from adapterctl.tensors.ref import TensorRef


def spell_lokr(adapter: Adapter) -> dict[str, TensorRef]:
    families = list_families(adapter)
    loading = [family for family in families if family.diffusers_loads_lokr]
    parts = split_components(adapter)
    if not loading or parts.keys() != {"transformer"}:
        reason = f"diffusers has no loader for a LoKr of {list_titles(families) or 'this model'}"
        raise make_refusal(
            adapter, "diffusers", reason, list(adapter.updates), "Use --to comfy, or `adapterctl merge`."
        )
    updates = _fuse_projections(parts["transformer"], loading[0]).updates
    lokrs = {name: u for name, u in updates.items() if isinstance(u, LoKr) and len(u.shape) == 2}
    if others := [name for name in updates if name not in lokrs]:
        raise make_refusal(adapter, "diffusers", "a LoKr of a fused weight cannot be split", others)
    factors = {-1, *(lokr.w1.shape[0] for lokr in lokrs.values())}
    if not any(all(_has_factor(lokr, factor) for lokr in lokrs.values()) for factor in factors):
        reason = "peft cannot build the shapes of this LoKr from one decompose_factor"
        raise make_refusal(
            adapter, "diffusers", reason, list(lokrs), "Use --to comfy, or `adapterctl merge`."
        )
    return {
        f"transformer.{name}.{ending}": tensor
        for name, lokr in lokrs.items()
        for ending, tensor in _fit_to_peft(lokr).tensors().items()
    }


def _fuse_projections(part: Adapter, family: Denoiser) -> Adapter:
    """diffusers fuses some families' projections itself, under names in its own blocks."""
    rules = {
        module: rule
        for module, update in part.updates.items()
        for rule in family.list_rules_for_module(module)
        if not isinstance(update, LoKr) and rule.native.endswith(("to_qkv", "to_added_qkv"))
    }
    return rename_to_native(part, rules)


def _has_factor(lokr: LoKr, factor: int) -> bool:
    return all(
        _find_first_size(size, factor) == own for size, own in zip(lokr.shape, lokr.w1.shape, strict=True)
    )


def _find_first_size(size: int, factor: int) -> int:
    """What peft gives w1 of an axis: the factor, or else the largest divisor up to it and to the root."""
    if factor > 0 and not size % factor:
        return factor
    limit = min(math.isqrt(size), factor if factor > 0 else size)
    return max(divisor for divisor in range(1, limit + 1) if not size % divisor)


def _fit_to_peft(lokr: LoKr) -> LoKr:
    """peft factors w2 only at a low rank. w1 is small, and is always whole if no module factors it."""
    lokr = lokr.with_scale(1.0)
    is_low = lokr.w2.rank is not None and 2 * lokr.w2.rank < max(lokr.w2.shape)
    return replace(lokr, w1=_multiply_out(lokr.w1), w2=lokr.w2 if is_low else _multiply_out(lokr.w2))


def _multiply_out(side: Factored) -> Factored:
    if side.second is None:
        return side
    return Factored(views.computed(side.shape, lambda left, right: left @ right, *side.pair()))
