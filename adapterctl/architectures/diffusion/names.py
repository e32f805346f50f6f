"""The modules of diffusion models, as diffusers names them and as SGM, BFL and OpenCLIP do.

`*` stands for a block's number. The tables also undo kohya's flattening, which turns dots into underscores.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from adapterctl.adapters.names import parents

USUAL_DEPTH = 3
"""The resnets in each of a UNet's up blocks, `layers_per_block` + 1, in every release of Stable Diffusion."""

_NUMBER = re.compile(r"(?<=[._])(?:0|[1-9][0-9]{0,3}|\*)(?=[._]|$)")
_BLOCK = re.compile(r"((?:[a-z_]+\.)*?(?:[a-z_]*blocks|layers))\.([0-9]{1,4})(\..*)")
_LEVELS = 6


class Family:
    """A set of module names, with any numbers in them."""

    def __init__(self, names: Iterable[str]) -> None:
        self._dotted = {flattened(pattern): pattern for pattern in {_NUMBER.sub("*", name) for name in names}}

    def dotted(self, name: str) -> str | None:
        """`name` with its dots, if it is one of these, flattened or not."""
        pattern = self._dotted.get(_NUMBER.sub("*", flattened(name)))
        if pattern is None or "*" in name:
            return None
        found = pattern.replace("*", "{}").format(*_NUMBER.findall(name))
        return found if name in (found, flattened(found)) else None

    def __contains__(self, name: str) -> bool:
        return self.dotted(name) == name


class Layer(NamedTuple):
    """One weight of the original code, and the diffusers modules that hold its rows."""

    native: str
    modules: tuple[str, ...]
    shares: tuple[int, ...]
    """The heights of the modules, relative to each other."""

    @property
    def swapped(self) -> bool:
        """BFL's last modulation has the shift before the scale, and diffusers' has it after."""
        return self.native == "final_layer.adaLN_modulation.1"


class Table:
    def __init__(self, entries: Mapping[str, str]) -> None:
        """Each native name, with its modules apart by spaces."""
        self.natives = Family(entries)
        self.modules = Family(module for modules in entries.values() for module in modules.split())
        self._by_native = {native: modules.split() for native, modules in entries.items()}
        self._by_module = {
            module: native for native, modules in self._by_native.items() for module in modules
        }

    def of_native(self, name: str) -> Layer | None:
        pattern, number = _numbered(name)
        if pattern not in self._by_native:
            return None
        modules = tuple(module.replace("*", number) for module in self._by_native[pattern])
        return Layer(name, modules, tuple(4 if module.endswith("proj_mlp") else 1 for module in modules))

    def of_module(self, name: str) -> Layer | None:
        pattern, number = _numbered(name)
        native = self._by_module.get(pattern)
        return self.of_native(native.replace("*", number)) if native else None


def flattened(name: str) -> str:
    return name.replace(".", "_")


def _numbered(name: str) -> tuple[str, str]:
    found = _BLOCK.fullmatch(name)
    return (f"{found[1]}.*{found[3]}", found[2]) if found else (name, "")


def _under(native_block: str, block: str, entries: Mapping[str, str]) -> dict[str, str]:
    return {
        f"{native_block}.{native}": " ".join(f"{block}.{module}" for module in modules.split())
        for native, modules in entries.items()
    }


_DOUBLE_BLOCK = {
    "img_attn.qkv": "attn.to_q attn.to_k attn.to_v",
    "txt_attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "img_attn.proj": "attn.to_out.0",
    "txt_attn.proj": "attn.to_add_out",
    "img_attn.norm.query_norm": "attn.norm_q",
    "img_attn.norm.key_norm": "attn.norm_k",
    "txt_attn.norm.query_norm": "attn.norm_added_q",
    "txt_attn.norm.key_norm": "attn.norm_added_k",
    "img_mlp.0": "ff.net.0.proj",
    "img_mlp.2": "ff.net.2",
    "txt_mlp.0": "ff_context.net.0.proj",
    "txt_mlp.2": "ff_context.net.2",
    "img_mod.lin": "norm1.linear",
    "txt_mod.lin": "norm1_context.linear",
}
_SINGLE_BLOCK = {
    "linear1": "attn.to_q attn.to_k attn.to_v proj_mlp",
    "linear2": "proj_out",
    "modulation.lin": "norm.linear",
    "norm.query_norm": "attn.norm_q",
    "norm.key_norm": "attn.norm_k",
}
FLUX = Table(
    {
        **_under("double_blocks.*", "transformer_blocks.*", _DOUBLE_BLOCK),
        **_under("single_blocks.*", "single_transformer_blocks.*", _SINGLE_BLOCK),
        **{
            f"{native}_in.{side}_layer": f"time_text_embed.{name}_embedder.linear_{number}"
            for native, name in (("time", "timestep"), ("vector", "text"), ("guidance", "guidance"))
            for side, number in (("in", 1), ("out", 2))
        },
        "img_in": "x_embedder",
        "txt_in": "context_embedder",
        "final_layer.linear": "proj_out",
        "final_layer.adaLN_modulation.1": "norm_out.linear",
    }
)

_CLIP_LAYER = {
    "attn": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "attn.out_proj": "self_attn.out_proj",
    "mlp.c_fc": "mlp.fc1",
    "mlp.c_proj": "mlp.fc2",
    "ln_1": "layer_norm1",
    "ln_2": "layer_norm2",
}
OPEN_CLIP = Table(
    {
        **_under("transformer.resblocks.*", "text_model.encoder.layers.*", _CLIP_LAYER),
        "token_embedding": "text_model.embeddings.token_embedding",
        "ln_final": "text_model.final_layer_norm",
    }
)
CLIP = Family(
    [
        *(f"text_model.encoder.layers.*.{name}" for names in _CLIP_LAYER.values() for name in names.split()),
        *(f"text_model.embeddings.{name}_embedding" for name in ("token", "position")),
        "text_model.final_layer_norm",
        "text_projection",
    ]
)
T5 = Family(
    [
        *(f"encoder.block.*.layer.*.SelfAttention.{name}" for name in (*"qkvo", "relative_attention_bias")),
        *(f"encoder.block.*.layer.*.DenseReluDense.{name}" for name in ("wi", "wi_0", "wo")),
        "encoder.block.*.layer.*.layer_norm",
        "encoder.final_layer_norm",
    ]
)

_RESNET = {
    "in_layers.0": "norm1",
    "in_layers.2": "conv1",
    "emb_layers.1": "time_emb_proj",
    "out_layers.0": "norm2",
    "out_layers.3": "conv2",
    "skip_connection": "conv_shortcut",
}
_ATTENTION = (
    *("norm", "proj_in", "proj_out"),
    *(f"transformer_blocks.0.attn{number}.to_{name}" for number in (1, 2) for name in (*"qkv", "out.0")),
    *(f"transformer_blocks.0.{name}" for name in ("ff.net.0.proj", "ff.net.2", "norm1", "norm2", "norm3")),
)
_UNET_ENDS = {
    "input_blocks.0.0": "conv_in",
    "out.0": "conv_norm_out",
    "out.2": "conv_out",
    **{f"time_embed.{2 * index}": f"time_embedding.linear_{index + 1}" for index in (0, 1)},
    **{f"label_emb.0.{2 * index}": f"add_embedding.linear_{index + 1}" for index in (0, 1)},
}


@functools.lru_cache(maxsize=8)
def _sgm_table(depth: int) -> dict[str, str]:
    """From SGM's names to diffusers': of modules, and of attention blocks, inside which the names agree."""
    table = {**_UNET_ENDS, "middle_block.1": "mid_block.attentions.0"}
    table |= _under("middle_block.0", "mid_block.resnets.0", _RESNET)
    table |= _under("middle_block.2", "mid_block.resnets.1", _RESNET)
    for index in range(_LEVELS * depth):
        level, layer = divmod(index, depth)
        down, up = f"input_blocks.{index + 1}", f"output_blocks.{index}"
        table |= _under(f"{up}.0", f"up_blocks.{level}.resnets.{layer}", _RESNET)
        table[f"{up}.1"] = f"up_blocks.{level}.attentions.{layer}"
        if layer < depth - 1:
            table |= _under(f"{down}.0", f"down_blocks.{level}.resnets.{layer}", _RESNET)
            table[f"{down}.1"] = f"down_blocks.{level}.attentions.{layer}"
        else:
            table[f"{down}.0.op"] = f"down_blocks.{level}.downsamplers.0.conv"
            # The upsampler follows the attention block, or takes its place.
            table |= {f"{up}.{place}.conv": f"up_blocks.{level}.upsamplers.0.conv" for place in (1, 2)}
    return table


@functools.lru_cache(maxsize=8)
def _inverse_sgm_table(depth: int) -> dict[str, str]:
    return {name: native for native, name in _sgm_table(depth).items()}


def from_sgm(name: str, depth: int) -> str | None:
    return _translated(name, _sgm_table(depth)) if name in SGM else None


def to_sgm(name: str, depth: int) -> str | None:
    """An upsampler gets the name that it has in a block with attention."""
    return _translated(name, _inverse_sgm_table(depth)) if name in UNET else None


def _translated(name: str, table: Mapping[str, str]) -> str | None:
    if name in table:
        return table[name]
    block = next((block for block in parents(name) if block in table), None)
    is_attention = block is not None and "attentions" in block + table[block]
    return table[block] + name[len(block) :] if block and is_attention else None


def _unet_modules() -> Iterable[tuple[str, str]]:
    for native, name in _sgm_table(2).items():
        if "attentions" in name:
            yield from ((f"{native}.{inner}", f"{name}.{inner}") for inner in _ATTENTION)
        else:
            yield native, name


SGM, UNET = map(Family, zip(*_unet_modules(), strict=True))
