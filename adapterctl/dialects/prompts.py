"""A learned prefix or prompt: one table of virtual tokens, and a config that says how the model reads it.

peft saves the table. ChatGLM's P-tuning v2 saves its prefix encoder: a table, or an MLP that makes one.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from adapterctl.adapters.names import unwrapped
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import ReadOptions, Spelled
from adapterctl.dialects.peft.keys import PROMPT_METHODS
from adapterctl.dialects.peft.reader import find_config
from adapterctl.dialects.peft.writer import WEIGHTS_NAME
from adapterctl.errors import Code, InputError
from adapterctl.storage.names import ADAPTER_CONFIG
from adapterctl.storage.text import as_flag, as_number, encode_json
from adapterctl.tensors import F32, Array, Shape, TensorRef, np, split_rows, views
from adapterctl.tensors.floats import read_floats

ENCODER = "transformer.prefix_encoder"
ENCODER_TABLE = "embedding.weight"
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
        if name in tensors or name not in (ENCODER_TABLE, *MLP):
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
        return views.cast(encoder[ENCODER_TABLE], F32)
    lock = threading.Lock()

    @functools.cache
    def project() -> Array:
        hidden = np.tanh(_apply_linear(encoder, "trans.0", read_floats(encoder[ENCODER_TABLE])))
        return _apply_linear(encoder, "trans.2", hidden)

    def read_rows(start: int, stop: int) -> Array:
        with lock:
            return project()[start:stop]

    shape = (encoder[ENCODER_TABLE].rows, encoder[MLP[2]].rows)
    return views.RowsOf(read_rows, F32, shape, *encoder.values())


def is_chatglm(config: Mapping[str, Any]) -> bool:
    return str(config.get("model_type") or "chatglm").lower() == "chatglm" and "num_layers" in config


def stated_size(config: Mapping[str, Any], *fields: str) -> int | None:
    """The first of `fields` that holds a positive whole number."""
    numbers = (as_number(config.get(name)) or 0 for name in fields)
    return next((int(number) for number in numbers if isinstance(number, int) and number > 0), None)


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
    needed = (ENCODER_TABLE,) if tensors.keys() == {ENCODER_TABLE} else (ENCODER_TABLE, *MLP)
    if missing := [f"{name} is missing" for name in needed if name not in tensors]:
        return missing
    if len(tensors[ENCODER_TABLE].shape) != 2:
        return [f"{ENCODER_TABLE} has shape {list(tensors[ENCODER_TABLE].shape)}, where a matrix is expected"]
    if len(needed) == 1:
        return []
    inner, width = tensors[MLP[0]].rows, tensors[MLP[2]].rows
    shapes: tuple[Shape, ...] = ((inner, tensors[ENCODER_TABLE].columns), (inner,), (width, inner), (width,))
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


TABLE = "prompt_embeddings"
_CACHE_METHODS = ("PREFIX_TUNING", "CARTRIDGE")
_SIZES = (
    *("num_virtual_tokens", "token_dim", "num_transformer_submodules", "num_attention_heads", "num_layers"),
    *("encoder_hidden_size", "encoder_num_layers"),
)


@dataclass(frozen=True)
class Prompt:
    label: str
    config: dict[str, Any]
    tensors: dict[str, TensorRef]
    """`TABLE`, and whatever was saved with it, such as a classifier."""

    encoder: dict[str, TensorRef] = field(default_factory=dict)
    """ChatGLM's prefix encoder, if the table comes from one. peft saves only an encoder's result."""

    @property
    def projection(self) -> bool:
        return MLP[0] in self.encoder

    @property
    def method(self) -> str:
        return str(self.config["peft_type"])

    @property
    def table(self) -> TensorRef:
        return self.tensors[TABLE]

    @property
    def fills_cache(self) -> bool:
        """Whether its rows are every layer's keys and values, not input embeddings."""
        return self.method in _CACHE_METHODS

    @property
    def length(self) -> int:
        return self.table.rows // self.copies

    @property
    def width(self) -> int:
        return self.table.columns

    @property
    def copies(self) -> int:
        """Embeddings are stored for the encoder and for the decoder, where the model has both."""
        default = 2 if self.config.get("task_type") == "SEQ_2_SEQ_LM" else 1
        return 1 if self.fills_cache else self.config.get("num_transformer_submodules") or default

    def for_peft(self, cache: CacheShape) -> Prompt:
        """A ChatGLM prefix with the config that peft needs. Both order a row in the same way."""
        fields = {
            "num_transformer_submodules": 1,
            "prefix_projection": False,
            "encoder_hidden_size": cache.heads * cache.channels,
        }
        return Prompt(self.label, self.config | fields | cache.peft_fields, self.tensors)

    def spelled(self, base: str) -> Spelled:
        # Outside inference mode, peft would run a fresh encoder over the stored output of the trained one.
        fields = {"base_model_name_or_path": base, "num_virtual_tokens": self.length, "inference_mode": True}
        config = encode_json(self.config | fields)
        return Spelled(WEIGHTS_NAME, dict(self.tensors), side_files={ADAPTER_CONFIG: config})


def read_prompt(checkpoint: Checkpoint, options: ReadOptions) -> Prompt | None:
    """The prefix or prompt of a checkpoint in peft's layout or in ChatGLM's, if it has one."""
    if TABLE in checkpoint.tensors:
        return _read_saved_by_peft(checkpoint, options)
    if not (encoder := read_encoder(checkpoint)):
        return None
    config = {"peft_type": "PREFIX_TUNING", "task_type": "CAUSAL_LM"}
    return Prompt(checkpoint.label, config, {TABLE: view_table(encoder)}, encoder)


def _read_saved_by_peft(checkpoint: Checkpoint, options: ReadOptions) -> Prompt:
    stated = find_config(checkpoint, options)
    if stated is None or stated.method not in PROMPT_METHODS:
        raise InputError(
            f"{checkpoint.label} has no {ADAPTER_CONFIG} of a prompt method, so {TABLE} cannot be read",
            code=Code.NEEDS_CONFIG,
            hint=f"Pass the run's {ADAPTER_CONFIG} with --config.",
        )
    sizes = {size: value for size in _SIZES if (value := stated.values.get(size)) is not None}
    config = stated.values | {size: stated.parse_number(size, n, least=1) for size, n in sizes.items()}
    if "prefix_projection" in config:
        config["prefix_projection"] = bool(as_flag(config["prefix_projection"]))
    prompt = Prompt(checkpoint.label, config, dict(checkpoint.tensors))
    table = prompt.table
    if len(table.shape) != 2 or not table.numel or not table.dtype.is_float or table.rows % prompt.copies:
        raise InputError(
            f"{checkpoint.label}: {TABLE} is {table.dtype.name} {list(table.shape)}, not a table of tokens",
            code=Code.BAD_PREFIX,
            hint="It may have been saved under ZeRO-3 or FSDP without gathering. Use another checkpoint.",
        )
    return prompt
