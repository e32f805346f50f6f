"""How files store LoRA, DoRA and AdaLoRA, and the trainable tokens that may go with them."""

from __future__ import annotations

import bisect
import operator
from dataclasses import dataclass, replace

from adapterctl.adapters.kind import Kind, ModuleFault, Settings, Tensors
from adapterctl.adapters.kinds.lycoris import with_core
from adapterctl.adapters.update import Device, Formula, Lora, Matrix, Update
from adapterctl.errors import Code
from adapterctl.tensors import Shape, TensorRef, views


def _read_factors(module: str, tensors: Tensors, config: Settings) -> Lora | None:
    """Read a LoRA. AdaLoRA has a learned number for each rank as well, which is multiplied into A."""
    is_ada = config.method == "ADALORA"
    embedding = "lora_embedding_A" in tensors and not is_ada
    roles = ["lora_embedding_A", "lora_embedding_B"] if embedding else ["lora_A", "lora_B"]
    if tensors.keys() - {"lora_magnitude_vector", "lora_B.bias"} != {*roles, *["lora_E"] * is_ada}:
        return None
    a, b = (tensors[role] for role in roles)
    if values := tensors.get("lora_E"):
        if "init_r" not in config.values:
            raise ModuleFault(Code.NEEDS_CONFIG, "is AdaLoRA, whose scale needs the config's init_r")
        if values.shape != (a.rows, 1) or len(a.shape) != 2:
            raise ModuleFault(Code.MISMATCHED_FACTORS, f"A is {list(a.shape)}, E is {list(values.shape)}")
        a = views.computed(a.shape, operator.mul, a, values)
    lora = Lora(a=a, b=b, scale=config.scale(module, a.rows), alpha=config.alpha(module), embedding=embedding)
    return replace(lora, magnitude=tensors.get("lora_magnitude_vector"), bias=tensors.get("lora_B.bias"))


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
    _read_factors,
    _read_kohya,
    alpha_field="lora_alpha",
    config_fields=("use_rslora", "use_dora", "lora_bias", "init_lora_weights", "target_parameters"),
    occurs_in_lora=True,
)


ADALORA = Kind(
    "ADALORA",
    ("lora_E", "ranknum"),
    _read_factors,
    alpha_field="lora_alpha",
    config_fields=(
        *("target_r", "init_r", "tinit", "tfinal", "deltaT", "beta1", "beta2"),
        *("orth_reg_weight", "total_step"),
    ),
)


@dataclass(frozen=True, kw_only=True)
class TokenRows(Update):
    kind = "tokens"
    is_additive = is_resizable = transposed = False
    set_field = "rows"
    rows: TensorRef
    token_indices: tuple[int, ...]
    table: TensorRef | None = None
    """The table before any update, known once it is bound. The effect is the difference from its rows."""

    @property
    def shape(self) -> Shape:
        return (max(self.token_indices, default=0) + 1, self.rows.columns)

    def on_table(self, table: TensorRef) -> TokenRows:
        return replace(self, table=table)

    def idle_values(self) -> list[tuple[TensorRef, float]]:
        return []

    def tensors(self) -> dict[str, TensorRef]:
        return {"token_adapter.trainable_tokens_delta": self.rows}

    def flaw(self) -> str | None:
        count = len(self.token_indices)
        if len(self.rows.shape) != 2 or self.rows.rows != count:
            return f"the rows are {list(self.rows.shape)}, for {count} token indices in the config"
        if len(set(self.token_indices)) != count or min(self.token_indices, default=0) < 0:
            return "its token indices repeat or are negative"
        return None

    def fits(self, shape: Shape) -> bool:
        return len(shape) == 2 and shape[0] >= self.shape[0] and shape[1] == self.shape[1]

    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        table, rows = self.table, device.load(self.rows)
        tokens = sorted((token, position) for position, token in enumerate(self.token_indices))
        assert table is not None

        def apply(tile: Matrix, start: int) -> None:
            first, last = (bisect.bisect_left(tokens, (row, 0)) for row in (start, start + len(tile)))
            for token, position in tokens[first:last]:
                # In two steps, so that a lone adapter at weight 1 gives its rows exactly.
                tile[token - start] -= device.load(table, token, token + 1)[0] * weight
                tile[token - start] += rows[position] * weight

        return Formula(apply)


def _read_tokens(module: str, tensors: Tensors, config: Settings) -> TokenRows | None:
    if tensors.keys() != {"trainable_tokens_delta"}:
        return None
    if (indices := config.token_indices(module)) is None:
        raise ModuleFault(Code.NEEDS_CONFIG, "holds trainable tokens, whose indices only the config has")
    return TokenRows(rows=tensors["trainable_tokens_delta"], token_indices=indices)


TOKENS = Kind(
    "TRAINABLE_TOKENS",
    ("trainable_tokens_delta",),
    _read_tokens,
    config_fields=("trainable_token_indices", "token_indices"),
    occurs_in_lora=True,
)
