"""From prompts to a model's inputs: through its chat template, with a picture where it has a tower."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import transformers

from adapterctl.errors import missing_extra

Inputs = dict[str, torch.Tensor]
Chat = list[dict[str, str]]

_PICTURE_SIZE = 224


def sees_pictures(model: torch.nn.Module) -> bool:
    return model.main_input_name == "pixel_values" or getattr(model.config, "vision_config", None) is not None


def encode_text(chat: Chat, tokenizer: Any, generates: bool) -> Inputs:
    if generates and tokenizer.chat_template:
        return dict(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt"))
    encoded = tokenizer(_join_messages(chat), return_tensors="pt", truncation=True)
    return {name: value for name, value in encoded.items() if name != "token_type_ids"}


def encode_with_pictures(chats: Sequence[Chat], processor: Any) -> list[Inputs]:
    return [dict(_encode_with_picture(chat, _draw_picture(n), processor)) for n, chat in enumerate(chats)]


def _encode_with_picture(chat: Chat, picture: Any, processor: Any) -> Any:
    if not hasattr(processor, "tokenizer"):  # An image classifier's.
        return processor(images=[picture], return_tensors="pt")
    if not processor.chat_template:
        text = f"{getattr(processor, 'image_token', '')} {_join_messages(chat)}"
        return processor(text=[text], images=[picture], return_tensors="pt")
    parts: list[list[dict[str, Any]]] = [[{"type": "text", "text": message["content"]}] for message in chat]
    parts[-1].insert(0, {"type": "image", "image": picture})
    messages = [{"role": message["role"], "content": own} for message, own in zip(chat, parts, strict=True)]
    return processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


def append_answer(inputs: Inputs, sequence: torch.Tensor, is_encoder_decoder: bool) -> Inputs:
    """The inputs on which one pass predicts each token of `sequence`, which `generate` has returned."""
    if is_encoder_decoder:
        return inputs | {"decoder_input_ids": sequence[:, :-1]}
    prompt = inputs["input_ids"]
    added = sequence.shape[1] - 1 - prompt.shape[1]
    padded = {
        name: torch.nn.functional.pad(value, (0, added), value=int(name == "attention_mask"))
        for name, value in inputs.items()
        if value.shape == prompt.shape and not value.is_floating_point()
    }
    return inputs | padded | {"input_ids": sequence[:, :-1]}


def _join_messages(chat: Chat) -> str:
    return "\n".join(message["content"] for message in chat)


def _draw_picture(number: int) -> Any:
    """A few coloured shapes, which differ from prompt to prompt and are the same on every run."""
    if not transformers.utils.is_vision_available():
        raise missing_extra("pillow", "running a model that sees pictures")
    from PIL import Image, ImageDraw

    picture = Image.linear_gradient("L").resize((_PICTURE_SIZE, _PICTURE_SIZE)).convert("RGB")
    pen = ImageDraw.Draw(picture)
    draws = torch.randint(_PICTURE_SIZE, (4, 5), generator=torch.Generator().manual_seed(number)).tolist()
    for index, (x, y, red, green, blue) in enumerate(draws):
        draw = pen.ellipse if index % 2 else pen.rectangle
        draw((x - 40, y - 40, x + 40, y + 40), fill=(red, green, blue))
    return picture
