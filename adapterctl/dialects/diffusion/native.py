"""From diffusers' names to those of a model's original code, as in kohya, ComfyUI and single files."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass

from adapterctl.adapters.adapter import Adapter
from adapterctl.architectures.diffusion import names
from adapterctl.dialects.diffusion.components import modules_of, renamed
from adapterctl.dialects.diffusion.fused import fuse

_UP_BLOCK = re.compile(r"up_blocks\.(\d)\.(resnets|attentions|upsamplers)\.(\d)\b")
_SGM_DOWNSAMPLER = re.compile(r"input_blocks\.([2-9])\.0\.op")
_SGM_LONE_UPSAMPLER = re.compile(r"output_blocks\.(\d\d?)\.1\.conv")
_ONLY_SDXL = re.compile(r"add_embedding|label_emb|transformer_blocks\.[1-9]")
_ONLY_SD = re.compile(r"down_blocks\.0\.attentions|(up|down)_blocks\.3\.")
_REAL_WIDTHS = (320, 640, 1280)
_SDXL_CONTEXT = 2048


@dataclass(frozen=True)
class UnetLayout:
    """What SGM's numbering depends on."""

    depth: int = names.USUAL_DEPTH
    without_attention: frozenset[int] | None = None
    """The up blocks that have none; None where that is not known."""
    is_sdxl: bool = False
    is_certain: bool = True

    @classmethod
    def of_model(cls, modules: Collection[str]) -> UnetLayout:
        """From all the modules of a UNet, in either naming."""
        is_sdxl = any(map(_ONLY_SDXL.search, modules))
        if up := [found for module in modules if (found := _UP_BLOCK.match(module))]:
            with_attention = {int(found[1]) for found in up if found[2] == "attentions"}
            without = frozenset({int(found[1]) for found in up} - with_attention)
            return cls(max(2, 1 + max(int(found[3]) for found in up)), without, is_sdxl)
        downsamplers = [int(found[1]) for found in map(_SGM_DOWNSAMPLER.fullmatch, modules) if found]
        depth = min(downsamplers, default=names.USUAL_DEPTH)
        lone = (int(found[1]) for found in map(_SGM_LONE_UPSAMPLER.fullmatch, modules) if found)
        return cls(depth, frozenset(index // depth for index in lone), is_sdxl)

    @classmethod
    def of_adapter(cls, part: Adapter, has_second_encoder: bool) -> UnetLayout:
        """From what the UNet's part of an adapter gives away."""
        modules, shapes = modules_of(part), [update.shape for update in part.updates.values()]
        up = [found for module in modules if (found := _UP_BLOCK.match(module))]
        depth = 1 + max((int(found[3]) for found in up), default=0)
        is_sdxl = has_second_encoder or any(map(_ONLY_SDXL.search, modules))
        is_sdxl |= any(shape[1:] == (_SDXL_CONTEXT,) for shape in shapes)
        without: frozenset[int] | None = None
        if any(found.group(1, 2) == ("0", "attentions") for found in up):
            without = frozenset()
        elif any(map(_ONLY_SD.match, modules)):
            without = frozenset({0})
        elif is_sdxl:
            without = frozenset()
        is_certain = depth >= names.USUAL_DEPTH or any(shape[0] in _REAL_WIDTHS for shape in shapes)
        return cls(max(depth, names.USUAL_DEPTH), without, is_sdxl, is_certain)

    def native(self, module: str) -> str | None:
        name, up = names.to_sgm(module, self.depth), _UP_BLOCK.match(module)
        if name is None or up is None or up[2] != "upsamplers":
            return name
        if self.without_attention is None:
            return None if up[1] == "0" else name
        return name.replace(".2.conv", ".1.conv") if int(up[1]) in self.without_attention else name


def in_sgm(part: Adapter, layout: UnetLayout) -> Adapter:
    """A module that has no known name there keeps its own."""
    return renamed(part, lambda module: layout.native(module) or module)


def in_table(part: Adapter, table: names.Table) -> Adapter:
    """With the updates of each fused weight joined. A module that has no name there keeps its own."""
    layers = {module: table.of_module(module) for module in modules_of(part)}
    leaders = {layer: module for module in reversed(part.updates) if (layer := layers[module])}
    fused = {module: {layer.native: fuse(layer, part.updates)} for layer, module in leaders.items()}
    saved = {name.rpartition(".")[0] for name in part.saved}

    def rename(module: str) -> str | None:
        layer = layers[module]
        if layer is None or (module in saved and (len(layer.modules) > 1 or layer.swapped)):
            return module
        return layer.native if len(layer.modules) == 1 else None

    return renamed(part, rename, fused)
