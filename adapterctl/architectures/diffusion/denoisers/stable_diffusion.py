"""The UNet of Stable Diffusion 1, 2 and XL, whose native names are those of Stability's SGM code."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from adapterctl.adapters.names import parents
from adapterctl.architectures.diffusion.family import KOHYA_ENDINGS, Denoiser, Reads
from adapterctl.architectures.diffusion.rules import TWO_LINEARS, Names, Rule, nest, rename, rename_each
from adapterctl.tensors import Shape

_USUAL_DEPTH = 3
_LEVELS = 6
_REAL_WIDTHS = (320, 640, 1280)
_SDXL_CONTEXT = 2048
_UP_BLOCK = re.compile(r"up_blocks\.(\d)\.(resnets|attentions|upsamplers)\.(\d)\b")
_NATIVE_DOWNSAMPLER = re.compile(r"input_blocks\.([2-9])\.0\.op")
_NATIVE_LONE_UPSAMPLER = re.compile(r"output_blocks\.(\d\d?)\.1\.conv")
_ONLY_SDXL = re.compile(r"add_embedding|label_emb|transformer_blocks\.[1-9]")
_ONLY_SD = re.compile(r"down_blocks\.0\.attentions|(up|down)_blocks\.3\.")

_RESNET = (
    *nest("in_layers", "", rename_each({"0": "norm1", "2": "conv1"})),
    *nest("out_layers", "", rename_each({"0": "norm2", "3": "conv2"})),
    *rename_each({"emb_layers.1": "time_emb_proj", "skip_connection": "conv_shortcut"}),
)
_ATTENTION = (
    *("norm", "proj_in", "proj_out"),
    *(f"transformer_blocks.0.attn{number}.to_{name}" for number in (1, 2) for name in (*"qkv", "out.0")),
    *(f"transformer_blocks.0.{name}" for name in ("ff.net.0.proj", "ff.net.2", "norm1", "norm2", "norm3")),
)
_FIXED_RULES = (
    *rename_each({"input_blocks.0.0": "conv_in", "out.0": "conv_norm_out", "out.2": "conv_out"}),
    *nest("time_embed", "time_embedding", TWO_LINEARS),
    *nest("label_emb.0", "add_embedding", TWO_LINEARS),
    *nest("middle_block.0", "mid_block.resnets.0", _RESNET),
    rename("middle_block.1", "mid_block.attentions.0"),
    *nest("middle_block.2", "mid_block.resnets.1", _RESNET),
)


@functools.lru_cache(maxsize=8)
def _build_tables(depth: int) -> tuple[dict[str, str], dict[str, str]]:
    """Map native names to diffusers', and back. Inside an attention block, the names agree."""
    rules = list(_FIXED_RULES)
    for index in range(_LEVELS * depth):
        level, layer = divmod(index, depth)
        down, up = f"input_blocks.{index + 1}", f"output_blocks.{index}"
        rules += nest(f"{up}.0", f"up_blocks.{level}.resnets.{layer}", _RESNET)
        rules.append(rename(f"{up}.1", f"up_blocks.{level}.attentions.{layer}"))
        if layer < depth - 1:
            rules += nest(f"{down}.0", f"down_blocks.{level}.resnets.{layer}", _RESNET)
            rules.append(rename(f"{down}.1", f"down_blocks.{level}.attentions.{layer}"))
        else:
            rules.append(rename(f"{down}.0.op", f"down_blocks.{level}.downsamplers.0.conv"))
            # The upsampler takes the place of the attention block, or follows it.
            rules += [rename(f"{up}.{place}.conv", f"up_blocks.{level}.upsamplers.0.conv") for place in "12"]
    return {rule.native: rule.modules[0] for rule in rules}, {rule.modules[0]: rule.native for rule in rules}


def _list_modules() -> Iterable[tuple[str, str]]:
    for native, name in _build_tables(2)[0].items():
        if "attentions" in name:
            yield from ((f"{native}.{inner}", f"{name}.{inner}") for inner in _ATTENTION)
        else:
            yield native, name


def _translate_name(name: str, table: Mapping[str, str]) -> str | None:
    if name in table:
        return table[name]
    block = next((block for block in parents(name) if block in table), None)
    is_attention = block is not None and "attentions" in block + table[block]
    return table[block] + name[len(block) :] if block and is_attention else None


_NATIVES, _MODULES = (
    Names((pattern, None) for pattern in {re.sub(r"(?<=[._])\d+\b", "*", name) for name in names})
    for names in zip(*_list_modules(), strict=True)
)


@dataclass(eq=False)
class Unet(Denoiser):
    """The UNet. Its native names count blocks through the whole model, so its rules depend on its layout."""

    depth: int = _USUAL_DEPTH
    """The resnets in each up block, which is `layers_per_block` + 1."""
    without_attention: set[int] | None = None
    """The up blocks that have none; None where that is not known."""

    def find_module(self, path: str) -> str | None:
        return _MODULES.find(path)

    def list_rules_for_native(self, path: str) -> list[Rule]:
        native = _NATIVES.find(path)
        module = native and _translate_name(native, _build_tables(self.depth)[0])
        return [rename(native, module)] if native and module else []

    def list_rules_for_module(self, module: str) -> list[Rule]:
        native = _translate_name(module, _build_tables(self.depth)[1]) if module in _MODULES else None
        up = _UP_BLOCK.match(module)
        if native and up and up[2] == "upsamplers":
            if self.without_attention is None and up[1] == "0":
                return []
            if int(up[1]) in (self.without_attention or ()):
                native = native.replace(".2.conv", ".1.conv")
        return [rename(native, module)] if native else []

    def claims(self, known: Collection[str], count: int) -> bool:
        # Outside the blocks, other families have the same names.
        return len(known) == count or any("block" in name for name in known)

    def fit_to_adapter(self, modules: Sequence[str], shapes: Sequence[Shape], has_two_clips: bool) -> Unet:
        up = [found for module in modules if (found := _UP_BLOCK.match(module))]
        depth = 1 + max((int(found[3]) for found in up), default=0)
        is_sdxl = has_two_clips or any(map(_ONLY_SDXL.search, modules))
        is_sdxl |= any(shape[1:] == (_SDXL_CONTEXT,) for shape in shapes)
        without: set[int] | None = None
        if any(found.group(1, 2) == ("0", "attentions") for found in up):
            without = set()
        elif any(map(_ONLY_SD.match, modules)):
            without = {0}
        elif is_sdxl:
            without = set()
        assumption = None
        if depth < _USUAL_DEPTH and not any(shape[0] in _REAL_WIDTHS for shape in shapes):
            assumption = "the UNet is taken to have two layers per block, as Stable Diffusion has"
        fitted = replace(self, depth=max(depth, _USUAL_DEPTH), without_attention=without)
        return replace(fitted, has_one_text_encoder=not is_sdxl, assumption=assumption)

    def fit_to_model(self, modules: Collection[str]) -> Unet:
        if up := [found for module in modules if (found := _UP_BLOCK.match(module))]:
            depth = max(2, 1 + max(int(found[3]) for found in up))
            with_attention = {int(found[1]) for found in up if found[2] == "attentions"}
            without = {int(found[1]) for found in up} - with_attention
        else:
            downsamplers = filter(None, map(_NATIVE_DOWNSAMPLER.fullmatch, modules))
            depth = min((int(found[1]) for found in downsamplers), default=_USUAL_DEPTH)
            without = {int(one[1]) // depth for one in map(_NATIVE_LONE_UPSAMPLER.fullmatch, modules) if one}
        is_sdxl = any(map(_ONLY_SDXL.search, modules))
        return replace(self, depth=depth, without_attention=without, has_one_text_encoder=not is_sdxl)

    def restore_native(self, module: str, keys: Iterable[str]) -> str | None:
        was_numbered = any("put_blocks" in key for key in keys)  # input_blocks and output_blocks
        if self.depth == _USUAL_DEPTH or not was_numbered or module not in _MODULES:
            return None
        return _translate_name(module, _build_tables(_USUAL_DEPTH)[1])

    def is_native_in_kohya(self, module: str) -> bool:
        # sd-scripts trains SDXL under native names, and earlier models under diffusers'.
        is_native = not self.has_one_text_encoder and self.assumption is None
        # diffusers reads the added embedding under its native name alone.
        return (is_native or module.startswith("add_embedding.")) and bool(self.list_rules_for_module(module))


UNET = Unet(
    "Stable Diffusion 1, 2 and XL",
    (),
    name="sd",
    component="unet",
    classes="UNet",
    in_header="sdxl|sdv?[12]|stablediffusion(xl|v?[12])",
    is_trained_under_diffusers_names=True,
    comfy_reads=("lora_unet_", "lycoris_"),
    encoders={},
    has_one_text_encoder=True,
    diffusers_reads=(Reads(r"lora_(unet|te[12]?)_(?!output_blocks_\d+_1_conv)", KOHYA_ENDINGS),),
)
