"""A learned prefix or prompt: one table of virtual tokens, and a config that says how the model reads it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects import chatglm
from adapterctl.dialects.dialect import ReadOptions, Spelled, make_field_error
from adapterctl.dialects.peft.keys import PROMPT_METHODS
from adapterctl.dialects.peft.reader import find_config
from adapterctl.dialects.peft.writer import WEIGHTS_NAME
from adapterctl.errors import Code, InputError
from adapterctl.storage.names import ADAPTER_CONFIG
from adapterctl.storage.text import as_flag, as_number, encode_json
from adapterctl.tensors.ref import TensorRef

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
        return chatglm.MLP[0] in self.encoder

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

    def for_peft(self, cache: chatglm.CacheShape) -> Prompt:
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
    if not (encoder := chatglm.read_encoder(checkpoint)):
        return None
    config = {"peft_type": "PREFIX_TUNING", "task_type": "CAUSAL_LM"}
    return Prompt(checkpoint.label, config, {TABLE: chatglm.view_table(encoder)}, encoder)


def _read_saved_by_peft(checkpoint: Checkpoint, options: ReadOptions) -> Prompt:
    stated = find_config(checkpoint, options)
    if stated is None or stated.method not in PROMPT_METHODS:
        raise InputError(
            f"{checkpoint.label} has no {ADAPTER_CONFIG} of a prompt method, so {TABLE} cannot be read",
            code=Code.NEEDS_CONFIG,
            hint=f"Pass the run's {ADAPTER_CONFIG} with --config.",
        )
    config = dict(stated.values)
    for size in _SIZES:
        if config.get(size) is not None:
            config[size] = as_number(config[size])
            if not isinstance(config[size], int) or config[size] < 1:
                raise make_field_error(stated.label, size, stated.values[size], "a whole number")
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
