"""An adapter for experts, converted between one update per expert and one per fused parameter."""

from collections import defaultdict
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.update import CURRENT_ORIENTATION, Lora, Update, stack_experts
from adapterctl.architectures.language.experts import PROJECTIONS, expert_module, list_roles
from adapterctl.architectures.part import Part
from adapterctl.binding.bind import Binding, expert_updates, written_transposed
from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.tensors import Shape, views

_MIXTRAL_NAMES = ("mixtral", "minimax")
_Updates = dict[str, Update]


def with_expert_layout(adapter: Adapter, layout: str, binding: Binding) -> Adapter:
    """Convert the experts: peft saves them `fused`, and older servers load them `per-expert`."""
    updates = {binding.names[module]: update for module, update in adapter.updates.items()}
    if not any(u.as_parameter() or expert_module(name) for name, u in updates.items()):
        raise InputError(
            f"{adapter.label} has no update for experts", code=Code.NO_EXPERTS, hint="Drop --experts."
        )
    config = {field: value for field, value in adapter.config.items() if field != "target_parameters"}
    if layout == "fused":
        # peft has no dropout on parameters, and the version tells readers the orientation.
        config |= {"lora_dropout": 0.0, "peft_version": ".".join(map(str, CURRENT_ORIENTATION))}
    split = {
        name: list(expert_updates(fused, binding.turned[name]))
        for name, update in updates.items()
        if (fused := update.as_parameter())
    }
    others = {name: update for name, update in updates.items() if name not in split}
    converted = (_fused if layout == "fused" else _per_expert)(split, others, binding.base, adapter.label)
    saved = {binding.names[name]: tensor for name, tensor in adapter.saved.items()}
    return replace(adapter, updates=converted, saved=saved, config=config, configured_modules=frozenset())


def _per_expert(split: dict[str, list[Lora]], others: _Updates, base: Part, label: str) -> _Updates:
    """`split` has each targeted parameter's experts, in the orientation that the base has."""
    mixtral, result = base.model_type in _MIXTRAL_NAMES, dict(others)
    for name, experts in split.items():
        owner, _, parameter = name.rpartition(".")
        if parameter == "weight" and len(experts) == 1:  # A router.
            result[owner] = experts[0]
            continue
        if not (roles := list_roles(name)) or not base.shape(f"{owner}.0.down_proj.weight"):
            raise _impossible(label, f"{base.label} has no form with one module per expert for {name}")
        for index, expert in enumerate(experts):
            height = expert.b.rows // len(roles)
            for position, role in enumerate(roles):
                rows = views.take_rows(expert.b, position * height, (position + 1) * height)
                result[f"{owner}.{index}.{PROJECTIONS[role][mixtral]}"] = replace(expert, b=rows)
    return {name.replace(".mlp.", ".block_sparse_moe.") if mixtral else name: u for name, u in result.items()}


def _fused(split: dict[str, list[Lora]], others: _Updates, base: Part, label: str) -> _Updates:
    roles: dict[str, dict[tuple[int, str], Lora]] = defaultdict(dict)
    result: dict[str, Update] = {}
    for name, update in others.items():
        module = expert_module(name)
        is_router = name.endswith(".gate") and base.shape(f"{name.removesuffix('gate')}experts.down_proj")
        if not module and not is_router:
            result[name] = update
        elif not (lora := update.as_lora()) or not update.is_additive or update.needs_bias:
            raise _impossible(label, f"peft takes only plain LoRA on parameters, and {name} is not")
        elif module:
            if not (parameter := module.find_parameter(base.shape)):
                raise _impossible(label, f"{base.label} has no fused parameter for {name}")
            roles[parameter][module.expert, module.role] = lora
        else:
            split[f"{name}.weight"] = [lora]
    for name, by_role in roles.items():
        split[name] = _joined(by_role, list_roles(name), base.shape(name) or ())
    for name, experts in split.items():
        if len(experts) > 1 and not base.architecture.keeps_orientation:
            raise _impossible(label, "the base's config does not settle how its experts lie in memory")
        transposed = len(experts) > 1 and written_transposed(CURRENT_ORIENTATION, base)
        result[name] = stack_experts(experts, transposed)
    return result


def _joined(by_role: dict[tuple[int, str], Lora], roles: tuple[str, ...], shape: Shape) -> list[Lora]:
    """One update per expert, all of one rank and scale: the As stacked, and the Bs on a diagonal."""
    first, height, experts = next(iter(by_role.values())), shape[1] // len(roles), []
    ranks = [max((u.rank for (_, own), u in by_role.items() if own == role), default=0) for role in roles]
    for index in range(shape[0]):
        downs, ups = [], []
        for position, role in enumerate(roles):
            own = [found.with_scale(first.scale or 1.0)] if (found := by_role.get((index, role))) else []
            used = sum(update.rank for update in own)
            widths = (sum(ranks[:position]), sum(ranks[position:]) - used)
            before, after = (views.zeros(first.b.dtype, (height, width)) for width in widths)
            downs += [*(u.a for u in own), views.zeros(first.a.dtype, (ranks[position] - used, shape[2]))]
            ups.append(views.join([b for b in (before, *(u.b for u in own), after) if b.numel], axis=1))
        a = views.join([block for block in downs if block.numel])
        sources = tuple(s for role in roles if (u := by_role.get((index, role))) for s in u.sources)
        experts.append(Lora(a=a, b=views.join(ups), scale=first.scale or 1.0, sources=sources))
    return experts


def _impossible(label: str, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"{label} cannot be converted: {reason}",
        code=Code.LOSSY_CONVERSION,
        hint="`adapterctl merge` takes either layout.",
    )
