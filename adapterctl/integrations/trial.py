"""`check --run`: the base, the base with its adapters and the merged model, run on the same inputs."""

from __future__ import annotations

import contextlib
import gc
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

from adapterctl.adapters.adapter import Adapter
from adapterctl.architectures.configs import text_configs
from adapterctl.binding.bind import HEADS
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.sources import list_homes
from adapterctl.errors import AdapterctlError, Code, InputError, UnsupportedError, missing_extra
from adapterctl.execution.progress import track_progress
from adapterctl.integrations.pretrained import (
    Loading,
    has_tokenizer,
    load_config,
    load_model,
    load_processor,
    take_trained_tokenizer,
)
from adapterctl.integrations.restoration import attach
from adapterctl.integrations.tensors import ReadOnDemand
from adapterctl.plan.tokenizer import list_ids
from adapterctl.text import human_size

Inputs = dict[str, torch.Tensor]
Chat = list[dict[str, str]]

_PICTURE_SIZE = 224


def sees_pictures(model: torch.nn.Module) -> bool:
    return model.main_input_name == "pixel_values" or getattr(model.config, "vision_config", None) is not None


def _encode_chat(chat: Chat, tokenizer: Any, generates: bool) -> Inputs:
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


_HEADROOM = 1.25
"""For activations, and for the tensors that are being converted while a model loads."""


def choose_precision(groups: Sequence[Sequence[Checkpoint]], device: str) -> str:
    """Choose float32 if each group fits in it, so that stored values alone tell models apart."""
    free = count_free_bytes(device)
    for dtype, width in (("float32", 4), ("bfloat16", 2)):
        need, label = max((_count_bytes(group, width), group[0].label) for group in groups)
        if need <= free:
            return dtype
    raise AdapterctlError(
        f"{label} needs about {human_size(need)} to run, and {device} has {human_size(free)} free",
        code=Code.OUT_OF_MEMORY,
        hint="Choose a larger --device, or leave out --run: the audit of the weights needs little memory.",
    )


def count_free_bytes(device: str) -> int:
    if device != "cpu":
        return int(torch.cuda.mem_get_info(device)[0])
    free = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError):  # A container's limit, where there is one.
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - int(psutil.Process().memory_info().rss))
    return max(free, 0)


def _count_bytes(group: Sequence[Checkpoint], width: int) -> float:
    tensors = (tensor for checkpoint in group for tensor in checkpoint.tensors.values())
    return _HEADROOM * sum(t.numel * width if t.dtype.is_float else t.nbytes for t in tensors)


@dataclass(frozen=True)
class Recipe:
    base: str
    adapters: Sequence[Adapter]
    weights: Sequence[float]
    config: dict[str, Any]
    """That of a correct merge, which has the trained class, labels and size of vocabulary."""
    loading: Loading
    is_altered: bool
    """Whether options have selected or scaled the updates, so that the adapters' files no longer say all."""
    is_residual: bool


def load_untrained(recipe: Recipe) -> torch.nn.Module:
    """The base, with only what it needs for the same inputs: a trained head, and rows for new tokens."""
    config = load_config(recipe.base, recipe.loading)
    config.architectures = recipe.config.get("architectures")
    if labels := recipe.config.get("id2label"):
        config.num_labels = len(labels)
    saved = {name: one.tensor for adapter in recipe.adapters for name, one in adapter.saved.items()}
    model = load_model(recipe.base, config, recipe.loading, lambda name: name in saved)
    if not model.can_generate():
        heads = ReadOnDemand({n: t for n, t in saved.items() if n.partition(".")[0] in HEADS})
        model.load_state_dict(dict(heads), strict=False)
    sizes = [part["vocab_size"] for part in text_configs(recipe.config) if "vocab_size" in part]
    if sizes and sizes[-1] != (old := model.config.get_text_config().vocab_size):
        model.resize_token_embeddings(sizes[-1], mean_resizing=False)
        with torch.no_grad():  # Random rows would give other figures on each run.
            for table in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
                table.weight[old:] = table.weight[:old].mean(0)
    return model.eval()


def load_trained(recipe: Recipe) -> torch.nn.Module:
    """Load the base with peft's unmerged adapters, so that no formula of ours judges itself."""
    adapters = {
        f"trial{number}": _prepare_adapter(adapter, weight, recipe)
        for number, (adapter, weight) in enumerate(zip(recipe.adapters, recipe.weights, strict=True))
    }
    return attach(load_untrained(recipe), adapters, list(adapters), trainable=False).eval()


def _prepare_adapter(adapter: Adapter, weight: float, recipe: Recipe) -> Adapter:
    if recipe.is_residual:  # peft would take the initial values out of the base a second time.
        adapter = replace(adapter, config=adapter.config | {"init_lora_weights": True})
    adapter = replace(adapter, faults=[f for f in adapter.faults if f.code != Code.RESIDUAL_BASE])
    if weight == 1 and not recipe.is_altered:
        return adapter
    updates = adapter.updates
    if weight != 1:
        if odd := {u.label for u in updates.values() if not u.is_additive or u.scale is None}:
            raise UnsupportedError(
                f"peft cannot run {adapter.label} at weight {weight:g}: it holds {', '.join(sorted(odd))}",
                hint="Leave out --run. The audit of the weights takes any weight.",
            )
        updates = {name: u.restated((u.scale or 0) * weight, None) for name, u in updates.items()}
    respelled = replace(adapter.dialect, loaded_by_peft=False)
    return replace(adapter, updates=updates, dialect=respelled, configured_modules=frozenset())


_ANSWER_TOKENS = 24
_ROWS_AT_ONCE = 32


@dataclass
class Case:
    """One prompt with the trained model's answer, and that model's logits for it."""

    inputs: Inputs
    logits_file: Path
    """On disk, because a position takes as many values as the vocabulary has tokens."""
    answer: list[int] = field(default_factory=list)
    has_ended: bool = False


@dataclass
class Distance:
    """How one model differs from the trained one."""

    kl: float = 0.0
    top1: float = 0.0
    positions: int = 0
    same_stops: int = 0
    ignored_ends: set[int] = field(default_factory=set)
    """The end tokens that it writes where the trained model does, and at which it would not stop."""


@dataclass
class TrialResult:
    base: Distance
    merged: Distance | AdapterctlError
    generates: bool


def compare_models(recipe: Recipe, merged: str, chats: Sequence[Chat], device: str) -> TrialResult:
    """Run the three models in turn. If the merged one fails, that is a result, and not an error."""
    as_written = replace(recipe.loading, revision=None)
    with tempfile.TemporaryDirectory(prefix="adapterctl-") as folder, _silence_transformers():
        with _running("the base with its adapters", device):
            cases = _record_cases(load_trained(recipe), recipe, merged, chats, Path(folder))
        with _running(recipe.base, device):
            base = _measure_distance(load_untrained(recipe), cases, recipe.base)
        comparison = TrialResult(base, Distance(), any(case.answer for case in cases))
        try:
            with _running(merged, device):
                config = load_config(merged, as_written)
                comparison.merged = _measure_distance(
                    load_model(merged, config, as_written).eval(), cases, merged
                )
        except (InputError, UnsupportedError) as error:
            if error.code.startswith("hub-") or error.code == Code.REMOTE_CODE:
                raise
            comparison.merged = error
    return comparison


def _record_cases(
    model: torch.nn.Module, recipe: Recipe, merged: str, chats: Sequence[Chat], folder: Path
) -> list[Case]:
    cases, encoded = [], _encode_prompts(model, recipe, merged, chats)
    with _track_passes("the base with its adapters", model, len(chats)) as advance:
        for number, inputs in enumerate(encoded):
            case = Case(inputs, folder / f"{number}.pt")
            if model.can_generate():
                sequence = model.generate(
                    **_move(inputs, model), max_new_tokens=_ANSWER_TOKENS, do_sample=False, num_beams=1
                ).cpu()
                is_seq2seq = model.config.is_encoder_decoder
                case.inputs = append_answer(inputs, sequence, is_seq2seq)
                case.answer = sequence[0, 1 if is_seq2seq else inputs["input_ids"].shape[1] :].tolist()
                case.has_ended = case.answer[-1] in list_ids(model.generation_config.eos_token_id)
            torch.save(_compute_logits(model, case), case.logits_file)
            cases.append(case)
            advance()
    return cases


def _encode_prompts(
    model: torch.nn.Module, recipe: Recipe, merged: str, chats: Sequence[Chat]
) -> list[Inputs]:
    """Encode the prompts once for all three models, with the tokenizer of training if one was saved."""
    homes = ([home.label for home in list_homes(one.checkpoint)] for one in recipe.adapters)
    own = [found for labels in homes if (found := next(filter(has_tokenizer, labels), None))]
    # Of several adapters' tokenizers, the merge has had to choose one.
    source = own[0] if len(own) == 1 else merged if has_tokenizer(merged) else recipe.base
    if model.main_input_name not in ("input_ids", "pixel_values"):
        raise UnsupportedError(
            f"{recipe.base} takes {model.main_input_name}, and --run has only text and pictures to give it",
            code=Code.CANNOT_RUN,
            hint="Leave out --run.",
        )
    if model.main_input_name == "pixel_values" and not model.can_generate():
        return encode_with_pictures(chats, load_processor(recipe.base, recipe.loading))
    tokenizer = take_trained_tokenizer(model, source, recipe.base, recipe.loading)
    if not sees_pictures(model):
        return [_encode_chat(chat, tokenizer, model.can_generate()) for chat in chats]
    processor = load_processor(recipe.base, recipe.loading)
    processor.tokenizer = tokenizer
    return encode_with_pictures(chats, processor)


def _measure_distance(model: torch.nn.Module, cases: Sequence[Case], label: str) -> Distance:
    distance = Distance()
    ends = list_ids(model.generation_config.eos_token_id) if model.can_generate() else []
    with _track_passes(label, model, len(cases)) as advance:
        for case in cases:
            right, found = torch.load(case.logits_file, weights_only=True), _compute_logits(model, case)
            if len(found) != len(right) or found.shape[1] < right.shape[1]:
                raise InputError(
                    f"{label} gives logits of {list(found.shape)}, and not of {list(right.shape)}",
                    code=Code.CANNOT_RUN,
                    hint="It lacks the trained head or added tokens. Merge again with `adapterctl merge`.",
                )
            distance.kl += sum(map(_sum_divergence, right.split(_ROWS_AT_ONCE), found.split(_ROWS_AT_ONCE)))
            distance.top1 += int((right.argmax(1) == found.argmax(1)).sum())
            distance.positions += len(right)
            if count := len(case.answer):
                own, theirs = (logits[-count:].argmax(1).tolist() for logits in (found, right))
                distance.same_stops += _stops_alike(case, own, theirs, ends)
                if case.has_ended and own[-1] == case.answer[-1] and own[-1] not in ends:
                    distance.ignored_ends.add(own[-1])
            advance()
    return replace(distance, kl=distance.kl / distance.positions, top1=distance.top1 / distance.positions)


def _stops_alike(case: Case, own: list[int], theirs: list[int], ends: list[int]) -> bool:
    """Whether a model stops where the trained one does, along that one's answer."""
    # Generation settings can force or forbid an end, so where the best tokens agree, the answer's own counts.
    written = [token if a == b else a for token, a, b in zip(case.answer, own, theirs, strict=True)]
    stops = [(place, token) for place, token in enumerate(written) if token in ends]
    return stops == ([(len(written) - 1, case.answer[-1])] if case.has_ended else [])


def _sum_divergence(right: torch.Tensor, found: torch.Tensor) -> float:
    if right.shape[1] == 1:  # A regression head, read as the mean of a normal distribution of variance 1.
        return float(((right.double() - found.double()) ** 2).sum() / 2)
    expected, given = right.double().log_softmax(1), found.double().log_softmax(1)[:, : right.shape[1]]
    return float((expected.exp() * (expected - given))[expected.isfinite() | expected.isnan()].sum())


def _compute_logits(model: torch.nn.Module, case: Case) -> torch.Tensor:
    """The logits as [positions, choices], without the positions that a picture fills."""
    output = model(**_move(case.inputs, model))
    if getattr(output, "start_logits", None) is not None:
        return torch.cat([output.start_logits, output.end_logits]).float().cpu()
    if getattr(output, "logits", None) is None:
        raise UnsupportedError(
            f"a {type(output).__name__} has no logits to compare",
            code=Code.CANNOT_RUN,
            hint="--run serves language models and classifiers. Leave it out.",
        )
    logits, tokens = output.logits.flatten(0, -2), case.inputs.get("input_ids")
    picture = getattr(model.config, "image_token_id", None)
    if picture is not None and tokens is not None and tokens.numel() == len(logits):
        logits = logits[tokens.flatten() != picture]
    return logits.float().cpu()


def _move(inputs: Inputs, model: torch.nn.Module) -> Inputs:
    return {
        name: value.to(model.device, model.dtype if value.is_floating_point() else None)
        for name, value in inputs.items()
    }


@contextlib.contextmanager
def _track_passes(label: str, model: torch.nn.Module, count: int) -> Iterator[Callable[[], None]]:
    """Show progress. That counts bytes, so each prompt stands for its share of the model's."""
    share = model.get_memory_footprint() // count
    with track_progress(f"running {label}", share * count) as progress:
        yield lambda: progress.advance(share)


@contextlib.contextmanager
def _running(label: str, device: str) -> Iterator[None]:
    """Explain a model's failures, and free it afterwards, so that only one is in memory at a time."""
    try:
        with torch.no_grad():
            yield
    except (AdapterctlError, MemoryError):
        raise
    except torch.OutOfMemoryError as error:
        hint = "Use shorter prompts, or a larger --device."
        raise AdapterctlError(
            f"{label} ran out of memory on {device}", code=Code.OUT_OF_MEMORY, hint=hint
        ) from error
    except Exception as error:  # A model's own code can fail in any way.
        cause = str(error).strip().partition("\n")[0]
        raise UnsupportedError(
            f"{label} does not run on these prompts: {type(error).__name__}: {cause}",
            code=Code.CANNOT_RUN,
            hint="`adapterctl check MODEL` shows whether a model fits its config and its tokenizer.",
        ) from error
    finally:
        gc.collect()
        torch.cuda.empty_cache()


@contextlib.contextmanager
def _silence_transformers() -> Iterator[None]:
    """Mute transformers, which would warn of the heads and rows that are filled in next."""
    logging = transformers.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
