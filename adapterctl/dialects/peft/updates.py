"""From the tensors that peft stores for a module to its update."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter, Fault
from adapterctl.adapters.kinds.ia3 import Ia3
from adapterctl.adapters.kinds.loha import LoHa
from adapterctl.adapters.kinds.lokr import LoKr
from adapterctl.adapters.kinds.lora import Lora
from adapterctl.adapters.kinds.parameter import ParameterLora
from adapterctl.adapters.kinds.tokens import TokenRows
from adapterctl.adapters.names import tails
from adapterctl.adapters.update import Update
from adapterctl.dialects.peft.config import PeftConfig
from adapterctl.dialects.peft.keys import Key
from adapterctl.errors import Code
from adapterctl.tensors import views
from adapterctl.tensors.ref import TensorRef

Parts = dict[str, tuple[str, TensorRef]]
"""By role: the key and the tensor."""

PARAMETER_ORDER = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")
"""The order in which expert classes declare their parameters. peft nests the first one deepest."""

ATTENTION_OUTPUT = ".base_layer.out_proj.lora_"
"""In the keys of the out_proj that a MultiheadAttention's LoRA brings along."""

_METHOD_OF_ROLE = {
    "lora_E": "ADALORA",
    "hada_w1_a": "LOHA",
    "lokr_w2": "LOKR",
    "lokr_w2_a": "LOKR",
    "ia3_l": "IA3",
}
_LORA_EXTRAS = {"lora_magnitude_vector", "lora_B.bias"}


def method_of(keys: Iterable[Key]) -> str:
    return next((_METHOD_OF_ROLE[key.role] for key in keys if key.role in _METHOD_OF_ROLE), "LORA")


def add_updates(
    adapter: Adapter, modules: dict[tuple[str, int], Parts], config: PeftConfig, ranks_stated: bool
) -> None:
    for (module, depth), parts in modules.items():
        if "ranknum" in parts:
            adapter.skipped[parts.pop("ranknum")[0]] = "used in training only"
        sources = tuple(source for source, _ in parts.values())
        tensors = {role: tensor for role, (_, tensor) in parts.items()}
        if "lora_E" in tensors and all(len(t.shape) == 2 and not t.numel for t in tensors.values()):
            adapter.skipped.update(dict.fromkeys(sources, "pruned to rank 0"))
            continue
        if empty := [(source, t) for source, t in parts.values() if not t.numel]:
            adapter.faults += [
                Fault(Code.EMPTY_TENSOR, source, f"has shape {list(t.shape)}") for source, t in empty
            ]
            continue
        parent = module.rpartition(".")[0]
        in_attention = any(ATTENTION_OUTPUT in key for key in sources) and not _parameters_of(parent, config)
        configured = parent if in_attention else module
        name, update = _parameter(module, depth, tensors, config) or (
            module,
            _update(configured, tensors, config),
        )
        if in_attention and ranks_stated and isinstance(update, Lora):
            update = replace(update, scale=update.scale * config.attention_output_factor)
        if isinstance(update, Fault):
            adapter.faults.append(update)
        elif update is None:
            adapter.faults += [Fault(Code.UNPAIRED_TENSOR, source) for source in sources]
        else:
            adapter.add_update(name, replace(update, sources=sources))
            if ranks_stated and name in adapter.updates:
                adapter.faults += _disagreements(configured, update, config)


def _update(module: str, tensors: dict[str, TensorRef], config: PeftConfig) -> Update | Fault | None:
    roles = set(tensors)
    if roles == {"trainable_tokens_delta"}:
        indices = config.token_indices(module)
        if indices is None:
            return Fault(
                Code.NEEDS_CONFIG, module, "holds trainable tokens, whose indices only the config has"
            )
        return TokenRows(rows=tensors["trainable_tokens_delta"], indices=indices)
    if roles == {"ia3_l"}:
        vector = tensors["ia3_l"]
        by_shape = len(vector.shape) == 2 and vector.numel > 1
        if not by_shape and "feedforward_modules" not in config.values:
            return Fault(Code.NEEDS_CONFIG, module, "may scale inputs or outputs; only the config says which")
        on_inputs = vector.rows == 1 if by_shape else config.matches("feedforward_modules", module)
        return Ia3(vector=vector, on_inputs=on_inputs)
    if product := LoHa.from_parts(tensors) or LoKr.from_parts(tensors):
        if product.rank is None and "r" not in config.values:
            return Fault(Code.NEEDS_CONFIG, module, "is not factored, so only the config has its rank")
        if isinstance(product, LoKr) and len(product.w2.shape) == 3:
            product = replace(product, swapped=product.w2.second is None)
        scale = config.scale(module, product.rank or config.rank(module))
        return (
            replace(product, scale=scale, alpha=config.alpha(module))
            if set(product.tensors()) == roles
            else None
        )
    return _lora(module, tensors, config)


def _lora(module: str, tensors: dict[str, TensorRef], config: PeftConfig) -> Update | Fault | None:
    embedding = "lora_embedding_A" in tensors
    pair = ("lora_embedding_A", "lora_embedding_B") if embedding else ("lora_A", "lora_B")
    is_adalora = config.method == "ADALORA"
    if set(tensors) - _LORA_EXTRAS != {*pair, *(["lora_E"] if is_adalora else [])}:
        return None
    a, b = (tensors[role] for role in pair)
    if is_adalora:
        if "init_r" not in config.values:
            return Fault(Code.NEEDS_CONFIG, module, "is AdaLoRA, whose scale needs the config's init_r")
        if tensors["lora_E"].shape != (a.rows, 1) or len(a.shape) != 2:
            return Fault(
                Code.MISMATCHED_FACTORS, module, f"A is {list(a.shape)}, E is {list(tensors['lora_E'].shape)}"
            )
        a = views.computed(a.shape, lambda a, singular_values: a * singular_values, a, tensors["lora_E"])
    return Lora(
        a=a,
        b=b,
        scale=config.scale(module, a.rows),
        alpha=config.alpha(module),
        magnitude=tensors.get("lora_magnitude_vector"),
        bias=tensors.get("lora_B.bias"),
        embedding=embedding,
    )


def _parameter(
    module: str, depth: int, tensors: dict[str, TensorRef], config: PeftConfig
) -> tuple[str, Update | Fault] | None:
    """The update of a targeted parameter, which keys do not name. None for an ordinary module."""
    if set(tensors) != {"lora_A", "lora_B"}:
        return None
    names = _parameters_of(module, config)
    if not names and not _holds_experts(module):
        return None
    if depth >= len(names) or (len(names) > 1 and not set(names) <= set(PARAMETER_ORDER)):
        return module, Fault(
            Code.NEEDS_CONFIG, module, "updates a parameter that target_parameters must identify"
        )
    if len(names) > 1:
        names.sort(key=PARAMETER_ORDER.index, reverse=True)
    name = f"{module}.{names[depth]}"
    rank = config.rank(name)
    return name, ParameterLora(
        a=tensors["lora_A"],
        b=tensors["lora_B"],
        rank=rank,
        scale=config.scale(name, rank),
        alpha=config.alpha(name),
        peft_version=config.peft_version,
    )


def _parameters_of(module: str, config: PeftConfig) -> list[str]:
    owners = {*tails(module), *([""] if _holds_experts(module) else [])}
    targets = (target.rpartition(".") for target in config.names("target_parameters"))
    return list(dict.fromkeys(name for owner, _, name in targets if owner in owners))


def _holds_experts(module: str) -> bool:
    return module.rpartition(".")[2] == "experts"


def _disagreements(module: str, update: Update, config: PeftConfig) -> list[Fault]:
    if not isinstance(update, (Lora, LoHa, LoKr)) or config.method == "ADALORA":
        return []
    causes = []
    if update.kind.upper() != config.method:
        causes.append(f"has an update of the kind {update.kind}, but peft_type is {config.method}")
    elif update.rank not in (None, config.rank(module)):
        causes.append(f"has rank {update.rank}, but the config says {config.rank(module)}")
    if isinstance(update, Lora):
        for field, tensor in (("use_dora", update.magnitude), ("lora_bias", update.bias)):
            stated = bool(config.values.get(field))
            if stated != (tensor is not None):
                causes.append(
                    f"{'lacks' if stated else 'has'} the tensor for {field}, which is {str(stated).lower()}"
                )
    return [Fault(Code.CONFIG_MISMATCH, module, cause) for cause in causes]
