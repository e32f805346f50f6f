"""ChatGLM's P-tuning v2 prefix: a table of keys and values for every layer, or an MLP that makes one."""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from adapterctl.adapters.names import unwrapped
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import Dialect
from adapterctl.errors import Code, InputError
from adapterctl.storage.text import as_number
from adapterctl.tensors import views
from adapterctl.tensors.arrays import Array, np
from adapterctl.tensors.dtypes import F32
from adapterctl.tensors.floats import read_floats
from adapterctl.tensors.ref import Shape, TensorRef, split_rows

DIALECT = Dialect("chatglm")
"""peft's reader tells its files, and `load-prefix` writes them."""

ENCODER = "transformer.prefix_encoder"
TABLE = "embedding.weight"
MLP = ("trans.0.weight", "trans.0.bias", "trans.2.weight", "trans.2.bias")
_MLP_TILE = 1 << 21


class CacheShape(NamedTuple):
    """One token's keys and values. A prefix's row is ordered layer, key then value, head, channel."""

    layers: int
    heads: int
    channels: int

    @property
    def width(self) -> int:
        return self.layers * 2 * self.heads * self.channels

    @property
    def peft_fields(self) -> dict[str, int]:
        heads = self.heads
        return {"num_layers": self.layers, "num_attention_heads": heads, "token_dim": heads * self.channels}

    def __str__(self) -> str:
        return f"{self.layers} layers × 2 × {self.heads} heads × {self.channels} channels = {self.width:,}"


def encoder_name(key: str) -> str | None:
    """A tensor's name inside the prefix encoder, if it is in one."""
    _, found, name = f".{unwrapped(key)}".partition(".prefix_encoder.")
    return name if found else None


def read_encoder(checkpoint: Checkpoint) -> dict[str, TensorRef]:
    """The prefix encoder's tensors, if there are any, by their names inside it. They must form a whole."""
    tensors: dict[str, TensorRef] = {}
    flaws = []
    for key, tensor in checkpoint.tensors.items():
        if (name := encoder_name(key)) is None:
            continue
        if name in tensors or name not in (TABLE, *MLP):
            flaws.append(f"{key} {'repeats another key' if name in tensors else 'is of no known kind'}")
        elif not tensor.dtype.is_float:
            flaws.append(f"{key} is {tensor.dtype.name}")
        tensors[name] = tensor
    if not tensors:
        return {}
    if empty := [f"{name} has shape {list(t.shape)}" for name, t in tensors.items() if not t.numel]:
        raise InputError(
            f"{checkpoint.label}: the prefix is empty",
            code=Code.EMPTY_TENSOR,
            details=empty,
            hint="It was saved under ZeRO-3 without gathering. Name the step's global_step folder instead.",
        )
    if flaws := flaws or _shape_flaws(tensors):
        raise InputError(
            f"{checkpoint.label}: the tensors of the prefix do not fit together",
            code=Code.BAD_PREFIX,
            details=flaws,
            hint="The save was incomplete, or is not of ChatGLM's prefix encoder. Use another checkpoint.",
        )
    return tensors


def view_table(encoder: dict[str, TensorRef]) -> TensorRef:
    """The keys and values that an encoder gives, [length, width] in float32. An MLP runs on first use."""
    if MLP[0] not in encoder:
        return views.cast(encoder[TABLE], F32)
    lock = threading.Lock()

    @functools.cache
    def project() -> Array:
        hidden = np.tanh(_apply_linear(encoder, "trans.0", read_floats(encoder[TABLE])))
        return _apply_linear(encoder, "trans.2", hidden)

    def read_rows(start: int, stop: int) -> Array:
        with lock:
            return project()[start:stop]

    return views.RowsOf(read_rows, F32, (encoder[TABLE].rows, encoder[MLP[2]].rows), *encoder.values())


def is_chatglm(config: Mapping[str, Any]) -> bool:
    return str(config.get("model_type") or "chatglm").lower() == "chatglm" and "num_layers" in config


def stated_size(config: Mapping[str, Any], *fields: str) -> int | None:
    """The first of `fields` that holds a positive whole number."""
    for field in fields:
        if isinstance(number := as_number(config.get(field)), int) and number > 0:
            return number
    return None


def cache_shape(config: Mapping[str, Any], label: str) -> CacheShape:
    """ChatGLM2 and 3 state their key heads; ChatGLM-6B has one for each attention head."""
    if not is_chatglm(config):
        found = f"a {config['model_type']} model" if config.get("model_type") else "no config.json of one"
        raise InputError(
            f"{label} is not a ChatGLM model: it is {found}, which has no prefix encoder",
            code=Code.WRONG_BASE,
            hint="Pass the ChatGLM model that the prefix was trained on with --base.",
        )

    def size(field: str) -> int:
        if (number := stated_size(config, field)) is None:
            raise InputError(
                f"{label}: config.json has no usable {field}, so the prefix cannot be checked",
                code=Code.BAD_CONFIG,
                hint="Use the config.json that came with the model.",
            )
        return number

    if "kv_channels" in config:
        return CacheShape(size("num_layers"), size("multi_query_group_num"), size("kv_channels"))
    heads = size("num_attention_heads")
    return CacheShape(size("num_layers"), heads, size("hidden_size") // heads)


def _shape_flaws(tensors: Mapping[str, TensorRef]) -> list[str]:
    needed = (TABLE,) if tensors.keys() == {TABLE} else (TABLE, *MLP)
    if missing := [f"{name} is missing" for name in needed if name not in tensors]:
        return missing
    if len(tensors[TABLE].shape) != 2:
        return [f"{TABLE} has shape {list(tensors[TABLE].shape)}, where a matrix is expected"]
    if len(needed) == 1:
        return []
    inner, width = tensors[MLP[0]].rows, tensors[MLP[2]].rows
    shapes: tuple[Shape, ...] = ((inner, tensors[TABLE].columns), (inner,), (width, inner), (width,))
    return [
        f"{name} has shape {list(tensors[name].shape)}, where {list(shape)} is expected"
        for name, shape in zip(MLP, shapes, strict=True)
        if tensors[name].shape != shape
    ]


def _apply_linear(encoder: dict[str, TensorRef], layer: str, inputs: Array) -> Array:
    """Its weight passes in tiles, because ChatGLM-6B's take 3.8 GB."""
    weight = encoder[f"{layer}.weight"]
    outputs = np.empty((len(inputs), weight.rows), np.float32)
    for start, stop in split_rows(weight.rows, weight.columns, _MLP_TILE):
        outputs[:, start:stop] = inputs @ read_floats(weight, start, stop).T
    outputs += read_floats(encoder[f"{layer}.bias"])
    return outputs
