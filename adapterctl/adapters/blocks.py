"""The names that users of image models give to blocks, such as IN04, MID, OUT00 and BASE."""

from __future__ import annotations

import re

TEXT = "BASE"
"""All text encoders."""

_UNET_DEPTH = 3  # As in every release of Stable Diffusion.
_TEXT = re.compile(r"text_encoders?[._]|lora_te\d?_|conditioner\.|cond_stage_model\.")
_DENOISER = re.compile(r"transformer[._]|(model\.)?diffusion_model\.|lora_(unet|transformer)_")
_ROOT = r"(?:unet_|(?:model_)?diffusion_model_|(?:lora|oft)_unet_|lycoris_|(?:lora_)?transformer_(?:\d_)?)?"
_BY_LEVEL = re.compile(rf"{_ROOT}(down|up)_blocks_(\d)_(?:(?:resnets|attentions)_(\d)|\w+samplers)")
_NUMBERED = re.compile(rf"{_ROOT}(input|output|double|single|single_transformer|transformer)_blocks_(\d+)")
_STACKS = {"input": "IN", "output": "OUT", "double": "DOUBLE", "transformer": "DOUBLE"}
_MIDDLE = re.compile(rf"{_ROOT}mid(dle)?_block_")
_FIRST = re.compile(r"unet_conv_in")
_RANGE = re.compile(r"(IN|OUT|DOUBLE|SINGLE)(\d\d?)(?:\s*-\s*\1?(\d\d?))?")


def name_block(name: str) -> str | None:
    """Name the block that a module or a tensor is in, under its native name or diffusers'."""
    flat = name.replace(".", "_")
    if found := _BY_LEVEL.match(flat):
        number = _UNET_DEPTH * int(found[2]) + int(found[3] or _UNET_DEPTH - 1)
        return f"IN{number + 1:02}" if found[1] == "down" else f"OUT{number:02}"
    if found := _NUMBERED.match(flat):
        return f"{_STACKS.get(found[1], 'SINGLE')}{int(found[2]):02}"
    others = ((_MIDDLE, flat, "MID"), (_FIRST, flat, "IN00"), (_TEXT, name, TEXT))
    return next((block for pattern, text, block in others if pattern.match(text)), None)


def is_in_unet(block: str | None) -> bool:
    return block is not None and block.startswith(("IN", "MID", "OUT"))


def is_in_denoiser(name: str) -> bool:
    return _DENOISER.match(name) is not None


def parse_blocks(text: str) -> list[str]:
    """List the blocks that a name or a range such as IN04-IN08 stands for. Other text gives none."""
    text = text.strip().upper()
    if found := _RANGE.fullmatch(text):
        return [f"{found[1]}{n:02}" for n in range(int(found[2]), int(found[3] or found[2]) + 1)]
    return {"MID": ["MID"], "M00": ["MID"], TEXT: [TEXT]}.get(text, [])
