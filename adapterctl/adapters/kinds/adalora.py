"""AdaLoRA: a LoRA with a learned number for each rank, which reading multiplies into A."""

from __future__ import annotations

from adapterctl.adapters.kind import Kind, ModuleFault, Settings, Tensors
from adapterctl.adapters.kinds import lora
from adapterctl.errors import Code
from adapterctl.tensors import views


def _read(module: str, tensors: Tensors, config: Settings) -> lora.Lora | None:
    if config.method != KIND.method or not tensors.keys() >= {"lora_A", "lora_B", "lora_E"}:
        return None
    others = dict(tensors)
    a, singular_values = others["lora_A"], others.pop("lora_E")
    if "init_r" not in config.values:
        raise ModuleFault(Code.NEEDS_CONFIG, "is AdaLoRA, whose scale needs the config's init_r")
    if singular_values.shape != (a.rows, 1) or len(a.shape) != 2:
        raise ModuleFault(
            Code.MISMATCHED_FACTORS, f"A is {list(a.shape)}, E is {list(singular_values.shape)}"
        )
    others["lora_A"] = views.computed(a.shape, lambda a, values: a * values, a, singular_values)
    return lora.from_factors(module, others, config)


KIND = Kind(
    "ADALORA",
    ("lora_E", "ranknum"),
    _read,
    alpha_field="lora_alpha",
    config_fields=(
        *("target_r", "init_r", "tinit", "tfinal", "deltaT", "beta1", "beta2"),
        *("orth_reg_weight", "total_step"),
    ),
)
