"""The prompts as a model takes them: tokens, with a picture or a sound where it needs one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from adapterctl.checks.prompts import Chat, Example, join_texts
from adapterctl.errors import Code, UnsupportedError, missing_extra
from adapterctl.integrations.pretrained import Loading, load_pretrained

Inputs = dict[str, torch.Tensor]

_PLAIN_TOKENS, _CHAT_TOKENS = 24, 256
_SOUND_SECONDS = 2


@dataclass
class Case:
    prompt: Inputs
    limit: int = _PLAIN_TOKENS
    """The most tokens that an answer may take."""
    must_end: bool = False
    """Whether it went through a chat template, so that its answer should end."""
    reference: Inputs | None = None
    """The inputs on which one pass predicts `targets`."""
    targets: Sequence[int] = ()
    """The tokens of the reference answer, with those that end its turn."""


def encode_examples(
    model: torch.nn.Module, examples: Sequence[Example], tokenizer: Any, base: str, loading: Loading
) -> list[Case]:
    kind = model.main_input_name
    if kind in ("input_features", "input_values"):
        extractor = load_pretrained(transformers.AutoFeatureExtractor, base, loading)
        limit = min(_PLAIN_TOKENS, getattr(model.config, "max_target_positions", 1 << 30) - 1)
        return [Case(_encode_sound(number, extractor), limit) for number in range(len(examples))]
    if kind not in ("input_ids", "pixel_values"):
        raise UnsupportedError(
            f"{base} takes {kind}, and --run has only text, pictures and sounds to give it",
            code=Code.CANNOT_RUN,
            hint="Leave out --run.",
        )
    sees = kind == "pixel_values" or getattr(model.config, "vision_config", None) is not None
    # Reference answers were written for the text alone.
    if not sees or (kind == "input_ids" and any(example.reference for example in examples)):
        return [_encode_text(example, tokenizer, model) for example in examples]
    processor = load_pretrained(transformers.AutoProcessor, base, loading)
    if hasattr(processor, "tokenizer"):
        processor.tokenizer = tokenizer
    is_chat = bool(model.can_generate() and getattr(processor, "chat_template", None))
    prompts = (_encode_with_picture(e.chat, _draw_picture(n), processor) for n, e in enumerate(examples))
    return [Case(dict(prompt), _CHAT_TOKENS if is_chat else _PLAIN_TOKENS, is_chat) for prompt in prompts]


def _encode_text(example: Example, tokenizer: Any, model: torch.nn.Module) -> Case:
    is_chat = bool(model.can_generate() and tokenizer.chat_template) and not example.is_plain
    if is_chat:
        ids = tokenizer.apply_chat_template(example.chat, add_generation_prompt=True, **example.settings)
    else:
        ids = tokenizer(join_texts(example.chat), truncation=True)
    prompt = ids["input_ids"]
    case = Case(_as_inputs(prompt), _CHAT_TOKENS if is_chat else _PLAIN_TOKENS, is_chat)
    if example.reference and model.can_generate():
        _add_reference(case, example, tokenizer, model)
        case.limit = 2 * len(case.targets) + 64 if is_chat else len(case.targets) + _PLAIN_TOKENS
    if length := getattr(model.config.get_text_config(), "max_position_embeddings", None):
        case.limit = max(1, min(case.limit, length - (1 if model.config.is_encoder_decoder else len(prompt))))
    return case


def _add_reference(case: Case, example: Example, tokenizer: Any, model: torch.nn.Module) -> None:
    prompt, answer = case.prompt["input_ids"][0].tolist(), join_texts(example.reference)
    if model.config.is_encoder_decoder:
        case.targets = tokenizer(text_target=answer)["input_ids"]
        start = model.generation_config.decoder_start_token_id
        case.reference = case.prompt | {"decoder_input_ids": torch.tensor([[start, *case.targets[:-1]]])}
        return
    if case.must_end:
        whole = tokenizer.apply_chat_template([*example.chat, *example.reference], **example.settings)[
            "input_ids"
        ]
    else:
        text = join_texts(example.chat) + ("" if example.is_plain else "\n") + answer
        whole = tokenizer(text.removesuffix(end := tokenizer.eos_token or "") + end)["input_ids"]
    shared = next((at for at, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b), len(prompt))
    case.targets = whole[max(1, shared) :]
    case.reference = _as_inputs(whole[:-1])


def _as_inputs(ids: list[int]) -> Inputs:
    return {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.long)}


def _encode_sound(number: int, extractor: Any) -> Inputs:
    """Encode a gliding, pulsing tone, which differs from prompt to prompt and is the same on every run."""
    rate = extractor.sampling_rate
    time = torch.arange(_SOUND_SECONDS * rate) / rate
    phase = 2 * torch.pi * (110 + 30 * (number % 8)) * (time + time**2 / 8)
    sound = (
        sum(torch.sin(phase * overtone) / overtone for overtone in range(1, 12)) * torch.sin(9 * time) ** 2
    )
    return dict(extractor((sound / 4).numpy(), sampling_rate=rate, return_tensors="pt"))


_PICTURE_SIZE = 224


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


def _encode_with_picture(chat: Chat, picture: Any, processor: Any) -> Any:
    if not hasattr(processor, "tokenizer"):  # An image classifier's.
        return processor(images=[picture], return_tensors="pt")
    if not processor.chat_template:
        text = f"{getattr(processor, 'image_token', '')} {join_texts(chat)}"
        return processor(text=[text], images=[picture], return_tensors="pt")
    parts: list[list[dict[str, Any]]] = [[{"type": "text", "text": message["content"]}] for message in chat]
    parts[-1].insert(0, {"type": "image", "image": picture})
    messages = [{"role": message["role"], "content": own} for message, own in zip(chat, parts, strict=True)]
    return processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


def append_answer(inputs: Inputs, sequence: torch.Tensor, is_encoder_decoder: bool) -> Inputs:
    """Give the inputs on which one pass predicts each token of `sequence`, which starts with the prompt."""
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
