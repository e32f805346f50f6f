"""How files store LoRA, DoRA and AdaLoRA."""

from __future__ import annotations

from adapterctl.adapters.kind import Kind, ModuleFault, Settings, Tensors
from adapterctl.adapters.kinds.lycoris import with_core
from adapterctl.adapters.update import Lora
from adapterctl.errors import Code
from adapterctl.tensors import views


def _read_factors(module: str, tensors: Tensors, config: Settings) -> Lora | None:
    embedding = "lora_embedding_A" in tensors
    pair = ("lora_embedding_A", "lora_embedding_B") if embedding else ("lora_A", "lora_B")
    if tensors.keys() - {"lora_magnitude_vector", "lora_B.bias"} != set(pair):
        return None
    a, b = (tensors[role] for role in pair)
    return Lora(
        a=a,
        b=b,
        scale=config.scale(module, a.rows),
        alpha=config.alpha(module),
        magnitude=tensors.get("lora_magnitude_vector"),
        bias=tensors.get("lora_B.bias"),
        embedding=embedding,
    )


def _read(module: str, tensors: Tensors, config: Settings) -> Lora | None:
    return None if config.method == "ADALORA" else _read_factors(module, tensors, config)


def _read_kohya(tensors: Tensors) -> Lora | None:
    if tensors.keys() - {"lora_mid"} != {"lora_A", "lora_B"}:
        return None
    a, middle = tensors["lora_A"], tensors.get("lora_mid")
    if middle is not None:
        if len(a.shape) < 2 or middle.shape[1:2] != (a.rows,) or a.columns != a.shape[1]:
            return None
        a = with_core(a, middle)
    return Lora(a=a, b=tensors["lora_B"], scale=1.0)


LORA = Kind(
    "LORA",
    ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector"),
    _read,
    _read_kohya,
    alpha_field="lora_alpha",
    config_fields=("use_rslora", "use_dora", "lora_bias", "init_lora_weights", "target_parameters"),
    occurs_in_lora=True,
)


def _read_adalora(module: str, tensors: Tensors, config: Settings) -> Lora | None:
    """Read a LoRA with a learned number for each rank, which is multiplied into A."""
    if config.method != ADALORA.method or not tensors.keys() >= {"lora_A", "lora_B", "lora_E"}:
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
    return _read_factors(module, others, config)


ADALORA = Kind(
    "ADALORA",
    ("lora_E", "ranknum"),
    _read_adalora,
    alpha_field="lora_alpha",
    config_fields=(
        *("target_r", "init_r", "tinit", "tfinal", "deltaT", "beta1", "beta2"),
        *("orth_reg_weight", "total_step"),
    ),
)
