"""A llama.cpp model as transformers would hold it.

It has other names, q and k rows in another order, separate experts, and Gemma's norms without their offset.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from adapterctl.architectures.language.conversions import RotaryPairs
from adapterctl.architectures.language.experts import PROJECTIONS, take_expert
from adapterctl.architectures.language.family import Family
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.gguf_header import Header
from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.tensors import ggml, views
from adapterctl.tensors.ref import TensorRef

ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), "llama"),
    **{name: name for name in ("qwen2", "qwen3", "gemma", "gemma2")},
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
    **dict.fromkeys(("gemma3_text", "gemma3"), "gemma3"),
}
"""From `model_type` to llama.cpp's name. A wrong row order loads without complaint, so others are refused."""
EMBEDDING, HEAD = "token_embd.weight", "output.weight"

_ROTATED = ("attn_q", "attn_k")
_SIZES = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
}
_LAYER = re.compile(r"(?<=^blk\.)\d{1,6}(?=\.)")
_MOST_EXPERTS = 4096


@dataclass(frozen=True)
class Origin:
    """Where one of transformers' tensors lies in a GGUF file."""

    name: str
    stored: TensorRef
    """Its values as they are there."""
    part: tuple[int, int] = (0, 1)
    """Which expert of how many."""
    pairs: RotaryPairs | None = None
    """Set if its rotary pairs lie side by side."""
    offset: float = 0.0

    @functools.cached_property
    def view(self) -> TensorRef:
        if self.offset:
            return views.computed(self.stored.shape, lambda values: values - self.offset, self.stored)
        return self.pairs.separate(self.stored) if self.pairs else self.stored

    def restore(self, tensor: TensorRef) -> TensorRef:
        """`tensor`, which takes the view's place, in the file's arrangement."""
        if tensor is self.view:
            return self.stored
        if self.offset:
            return views.computed(tensor.shape, lambda values: values + self.offset, tensor)
        return self.pairs.interleave(tensor) if self.pairs else tensor


class Names(NamedTuple):
    model_type: str
    model_class: str
    modules: dict[str, str]
    """From GGUF's to transformers', with `*` for a layer's number and `#` for an expert's."""

    def to_transformers(self, module: str) -> str | None:
        layer = _LAYER.search(module)
        name = self.modules.get(_LAYER.sub("*", module)) if "*" not in module else None
        return name.replace("*", layer[0]) if name and layer else name

    def to_gguf(self, module: str) -> str | None:
        layer = re.search(r"(?<=^model\.layers\.)\d+", module)
        pattern = module.replace(layer[0], "*", 1) if layer else module
        name = next((own for own, other in self.modules.items() if other == pattern), None)
        return name.replace("*", layer[0]) if name and layer else name


def find_names(architecture: str, tensors: Collection[str] = ()) -> Names | None:
    """Find the names of an architecture, or None if its layout is not known."""
    types = [model_type for model_type, own in ARCHITECTURES.items() if own == architecture]
    if "mixtral" in types and any("_exps." in name or ".ffn_gate_inp." in name for name in tensors):
        return _map_names("mixtral")
    return _map_names(types[0]) if types else None


@functools.cache
def _map_names(model_type: str) -> Names:
    """Asks the gguf package's map for each of the layers that transformers builds."""
    family = Family({"model_type": model_type})
    outline = family.describe(family.tasks["AutoModelForCausalLM"])
    assert outline is not None
    known = ggml.import_gguf().get_tensor_name_map(_find_member(ARCHITECTURES[model_type]), 1)
    modules = {}
    for layer in outline.layers:
        spellings = [layer]
        if model_type == "mixtral":
            spellings = [layer.replace(".mlp.", ".block_sparse_moe.")]
        if layer.endswith(".experts"):
            spellings = [
                f"{spellings[0]}.#.{names[model_type == 'mixtral']}" for names in PROJECTIONS.values()
            ]
        for module in spellings:
            if name := known.get_name(module.replace("*", "0").replace(".#", "")):
                modules[_LAYER.sub("*", name)] = module
    return Names(model_type, outline.name, modules)


def _find_member(architecture: str) -> Any:
    return next(
        member for member, name in ggml.import_gguf().MODEL_ARCH_NAMES.items() if name == architecture
    )


def can_have_head(architecture: str) -> bool:
    """Whether llama.cpp reads a head that is not the embedding."""
    gguf = ggml.import_gguf()
    return gguf.MODEL_TENSOR.OUTPUT in gguf.MODEL_TENSORS[_find_member(architecture)]


def is_rotated(architecture: str, module: str) -> bool:
    """Whether llama.cpp has this layer's rotary pairs side by side, where transformers keeps them apart."""
    return architecture == "llama" and module.rpartition(".")[2] in _ROTATED


def count_heads(config: dict[str, Any], module: str) -> Any:
    """The number of heads that `config` states for a rotated layer."""
    return (module.endswith("attn_k") and config.get("num_key_value_heads")) or config.get(
        "num_attention_heads"
    )


def read_sizes(header: Header) -> dict[str, Any]:
    """Read the model's sizes, under the names that transformers' configs give them."""
    sizes = {field: header.get(f"{header.architecture}.{key}", int) for field, key in _SIZES.items()}
    return {field: size for field, size in sizes.items() if size}


def require_known(checkpoint: Checkpoint) -> None:
    """Refuses a llama.cpp model whose layout is not known. Diffusion models keep their own names."""
    header = checkpoint.header
    if header and EMBEDDING in checkpoint.tensors and find_names(header.architecture) is None:
        raise UnsupportedError(
            f"{checkpoint.label} is of the architecture {header.architecture:.40}, whose layout in GGUF "
            "adapterctl does not know",
            code=Code.UNSUPPORTED_ARCHITECTURE,
            hint=f"It knows {', '.join(dict.fromkeys(ARCHITECTURES.values()))}. For others, use the "
            "safetensors model, and convert the result with llama.cpp's convert_hf_to_gguf.py.",
        )


def describe_model(checkpoint: Checkpoint) -> tuple[dict[str, Any], dict[str, Origin]]:
    """The config, and each tensor by the name that transformers saves it under. Empty for other files."""
    header, tensors = checkpoint.header, checkpoint.tensors
    names = find_names(header.architecture, tensors) if header and EMBEDDING in tensors else None
    if header is None or names is None:
        return {}, {}
    config = {"model_type": names.model_type, "architectures": [names.model_class], **read_sizes(header)}
    config["vocab_size"] = tensors[EMBEDDING].rows
    if HEAD not in tensors:
        config["tie_word_embeddings"] = True
    architecture, origins = header.architecture, {}
    for name, tensor in tensors.items():
        module, _, role = name.rpartition(".")
        new = names.to_transformers(module)
        if new is None:
            origins[name] = Origin(name, tensor)
        elif "#" in new:
            if len(tensor.shape) != 3 or tensor.rows > _MOST_EXPERTS:
                raise _explain_misfit(checkpoint, name, "is not a stack of experts")
            for index in range(tensor.rows):
                expert = take_expert(tensor, index)
                origins[f"{new.replace('#', str(index))}.{role}"] = Origin(name, expert, (index, tensor.rows))
        elif is_rotated(architecture, module):
            pairs = RotaryPairs(count_heads(config, module) or 0)
            if not pairs.fits(tensor.rows):
                raise _explain_misfit(checkpoint, name, f"does not divide into {pairs.heads} attention heads")
            origins[f"{new}.{role}"] = Origin(name, tensor, pairs=pairs)
        elif new.endswith("shared_expert_gate"):  # llama-quantize drops its axis of length 1.
            origins[f"{new}.{role}"] = Origin(name, views.reshape(tensor, (1, tensor.numel)))
        else:
            has_offset = architecture.startswith("gemma") and name.endswith("norm.weight")
            origins[f"{new}.{role}"] = Origin(name, tensor, offset=float(has_offset))
    return config, origins


def _explain_misfit(checkpoint: Checkpoint, name: str, cause: str) -> InputError:
    return InputError(
        f"{checkpoint.label}: {name} {cause}", code=Code.BAD_HEADER, hint="Get or convert the model again."
    )
