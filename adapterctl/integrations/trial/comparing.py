"""Running the three models one after the other, and measuring how far their outputs are apart."""

from __future__ import annotations

import contextlib
import gc
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
import transformers

from adapterctl.errors import AdapterctlError, Code, InputError, UnsupportedError
from adapterctl.execution.progress import track_progress
from adapterctl.integrations.loading import (
    has_tokenizer,
    load_config,
    load_model,
    load_processor,
    take_trained_tokenizer,
)
from adapterctl.integrations.trial.inputs import (
    Chat,
    Inputs,
    append_answer,
    encode_text,
    encode_with_pictures,
    sees_pictures,
)
from adapterctl.integrations.trial.models import Recipe, load_trained, load_untrained
from adapterctl.plan.tokenizer import list_ids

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
class Comparison:
    base: Distance
    merged: Distance | AdapterctlError
    generates: bool


def compare_models(recipe: Recipe, merged: str, chats: Sequence[Chat], device: str) -> Comparison:
    """A merged model that does not load or run is a result. If the other two do not, that is an error."""
    as_written = replace(recipe.loading, revision=None)
    with tempfile.TemporaryDirectory(prefix="adapterctl-") as folder, _silence_transformers():
        with _running("the base with its adapters", device):
            cases = _record_cases(load_trained(recipe), recipe, merged, chats, Path(folder))
        with _running(recipe.base, device):
            base = _measure_distance(load_untrained(recipe), cases, recipe.base)
        comparison = Comparison(base, Distance(), any(case.answer for case in cases))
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
    """All three models get the same tokens: those of training, as far as a tokenizer was saved."""
    folders = [a.checkpoint.folder for a in recipe.adapters if a.checkpoint.owns_folder]
    own = [folder.label for folder in folders if folder and has_tokenizer(folder.label)]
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
        return [encode_text(chat, tokenizer, model.can_generate()) for chat in chats]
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
    """Along the trained model's answer, so that one close call does not change all the rest."""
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
    """[positions, choices], without the positions that a picture fills."""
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
    """Progress counts bytes, so each prompt stands for its share of the model's."""
    share = model.get_memory_footprint() // count
    with track_progress(f"running {label}", share * count) as progress:
        yield lambda: progress.advance(share)


@contextlib.contextmanager
def _running(label: str, device: str) -> Iterator[None]:
    """Frees the model afterwards, so that only one is in memory at a time."""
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
    """It would warn of the heads and rows that are filled in next."""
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
