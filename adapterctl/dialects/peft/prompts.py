"""peft's prompt methods: one table of virtual tokens, and a config that says how the model reads it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.chatglm import CacheShape, Prefix
from adapterctl.dialects.dialect import ReadOptions, Spelled
from adapterctl.dialects.peft.fields import PROMPT_METHODS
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

    dialect = "peft"
    projection = False
    """peft saves the result of a projection, and not its MLP."""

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

    def spelled(self, base: str) -> Spelled:
        # Outside inference mode, peft would run a fresh encoder over the stored output of the trained one.
        fields = {"base_model_name_or_path": base, "num_virtual_tokens": self.length, "inference_mode": True}
        config = encode_json(self.config | fields)
        return Spelled(WEIGHTS_NAME, dict(self.tensors), side_files={ADAPTER_CONFIG: config})


def read_prompt(checkpoint: Checkpoint, options: ReadOptions) -> Prompt | None:
    if TABLE not in checkpoint.tensors:
        return None
    stated = find_config(checkpoint, options)
    if stated is None or stated.method not in PROMPT_METHODS:
        raise InputError(
            f"{checkpoint.label} has no {ADAPTER_CONFIG} of a prompt method, so {TABLE} cannot be read",
            code=Code.NEEDS_CONFIG,
            hint=f"Pass the run's {ADAPTER_CONFIG} with --config.",
        )
    config = dict(stated.values)
    for field in _SIZES:
        if config.get(field) is not None:
            config[field] = as_number(config[field])
            if not isinstance(config[field], int) or config[field] < 1:
                raise InputError(
                    f"{stated.label}: {field} is {stated.values[field]!r:.60}, not a whole number",
                    code=Code.BAD_CONFIG,
                    hint="Correct the file, or pass another with --config.",
                )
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


def as_prompt(prefix: Prefix, cache: CacheShape) -> Prompt:
    """A ChatGLM prefix as prefix tuning. Both order a row in the same way."""
    config = {
        "peft_type": "PREFIX_TUNING",
        "task_type": "CAUSAL_LM",
        "num_transformer_submodules": 1,
        "prefix_projection": False,
        "encoder_hidden_size": cache.heads * cache.channels,
    }
    return Prompt(prefix.label, config | cache_fields(cache), {TABLE: prefix.table()})


def cache_fields(cache: CacheShape) -> dict[str, int]:
    return {
        "num_layers": cache.layers,
        "num_attention_heads": cache.heads,
        "token_dim": cache.heads * cache.channels,
    }
