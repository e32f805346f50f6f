"""`check --merged --run`: whether the merged model behaves as the base with its adapters does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from adapterctl.adapters.adapter import Adapter
from adapterctl.architectures.language.moves import side_of
from adapterctl.checks.values import check_rounding
from adapterctl.commands.check.options import CheckOptions
from adapterctl.commands.check.report import RunComparison
from adapterctl.commands.inputs import make_selection
from adapterctl.containers.checkpoint import Checkpoint, find_main_dtype
from adapterctl.containers.sources import Source, spell_path
from adapterctl.errors import AdapterctlError, Code, InputError
from adapterctl.errors.findings import Finding, convert_error, list_logged, log, warn
from adapterctl.plan.merged_model import MergedPart
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.storage.registry import open_file
from adapterctl.storage.text import parse_json, read_text
from adapterctl.text import counted

Chat = list[dict[str, str]]

_BUILT_IN = (
    "Hello! Who are you, and what can you do?",
    "Explain in one sentence why the sky is blue.",
    "Write a Python function that reverses a string.",
    "What is 17 times 23?",
    "Translate into French: The train leaves at noon.",
    "The film was far too long, but I loved the ending. Is this review positive?",
)


def read_prompts(source: Source | None) -> list[Chat]:
    """One prompt on each line. In a `.jsonl` or `.json` file, each is a text or an object."""
    if source is None:
        return [_make_chat(text) for text in _BUILT_IN]
    file = open_file(spell_path(source))
    text, name = read_text(file), file.label.lower()
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    entries: dict[str, Any] = {
        f"line {n} of {file.label}": s.strip() for n, s in enumerate(lines, 1) if s.strip()
    }
    if name.endswith(".json") and text.lstrip().startswith("["):
        listed = parse_json(text, file.label)
        entries = {f"entry {n} of {file.label}": entry for n, entry in enumerate(listed, 1)}
    elif name.endswith((".jsonl", ".json")):
        entries = {place: parse_json(line, place) for place, line in entries.items()}
    if not entries:
        raise InputError(f"{file.label} holds no prompt", hint="Write one prompt on each line.")
    return [_read_entry(entry, place) for place, entry in entries.items()]


def _read_entry(entry: Any, place: str) -> Chat:
    if isinstance(entry, dict):
        entry = entry.get("messages") or entry.get("prompt") or entry.get("text")
    if isinstance(entry, str) and entry.strip():
        return _make_chat(entry)
    if isinstance(entry, list) and all(map(_is_message, entry)):
        # A training example ends with its answer, which the model is to write here.
        chat = entry[:-1] if entry and entry[-1]["role"] == "assistant" else entry
        if chat:
            return [{"role": message["role"], "content": message["content"]} for message in chat]
    raise InputError(
        f"{place} is not a prompt",
        hint='Write it as "Hi", {"prompt": "Hi"} or {"messages": [{"role": "user", "content": "Hi"}]}.',
    )


def _is_message(entry: Any) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("role", "content"))


def _make_chat(text: str) -> Chat:
    return [{"role": "user", "content": text}]


# The divergence grows with the square of a small change, so half of an update is a quarter of it.
_MUCH_LOST = 0.2
_SOME_LOST = 0.05
_NOISE = {"float32": 1e-10, "bfloat16": 1e-2}
"""Below this divergence, computing in that type may be all that tells two models apart."""


@dataclass(frozen=True)
class Trial:
    base: Checkpoint
    adapters: Sequence[Adapter]
    weights: Sequence[float]
    expected: MergedPart
    merged: Checkpoint
    chats: Sequence[Chat]


def compare_outputs(trial: Trial, options: CheckOptions) -> RunComparison | None:
    """Run the models. Call it after the audit, whose findings tell the cause of a loss."""
    from adapterctl.integrations.pretrained import Loading
    from adapterctl.integrations.trial import Recipe, choose_precision, compare_models

    trained = [trial.base, *(a.checkpoint for a in trial.adapters if not a.holds_base)]
    dtype = choose_precision([trained, [trial.merged]], options.device)
    loading = Loading(
        dtype,
        device_map=None if options.device == "cpu" else options.device,
        revision=trial.base.folder.commit if trial.base.folder else None,
        trust_remote_code=options.trust_remote_code,
    )
    is_altered = bool(
        make_selection(options)
        or options.scale
        or any(one.faults for one in trial.adapters if one.parameters())
    )
    recipe = Recipe(
        trial.base.label,
        trial.adapters,
        trial.weights,
        trial.expected.config,
        loading,
        is_altered,
        options.residual_base,
    )
    result = compare_models(recipe, trial.merged.label, trial.chats, options.device)
    if isinstance(merged := result.merged, AdapterctlError):
        log([convert_error(trial.merged.label, merged)])
        return None
    run = RunComparison(
        kl=merged.kl,
        base_kl=result.base.kl,
        kept=max(0.0, 1 - merged.kl / result.base.kl) if result.base.kl > _NOISE["float32"] else None,
        top1=merged.top1,
        base_top1=result.base.top1,
        positions=merged.positions,
        prompts=len(trial.chats),
        same_stops=merged.same_stops if result.generates else None,
        dtype=dtype,
        device=options.device,
    )
    log(lost := list(_judge_effect(run, trial, list_logged())))
    if not lost or merged.ignored_ends:
        log(_judge_stops(run, sorted(merged.ignored_ends), trial.merged.label))
    if dtype != "float32":
        warn(
            Code.NOISY_RUN, f"float32 would not fit in memory, so the models ran in {dtype}, which adds noise"
        )
    return run


def _judge_effect(run: RunComparison, trial: Trial, audited: Sequence[Finding]) -> Iterator[Finding]:
    label = trial.merged.label
    figures = [f"KL divergence from the trained model: {run.kl:.3g}, and {run.base_kl:.3g} for the base"]
    if run.kept is None and run.kl <= 2 * _NOISE["float32"]:
        hint = "Pass prompts like those of the training data, with --prompts FILE."
        yield Finding(
            Code.NO_EFFECT, label, "the adapters change no output, so running proves nothing", hint=hint
        )
    elif (lost := 1 - (run.kept or 0.0)) >= _SOME_LOST:
        message = f"it keeps {1 - lost:.0%} of what was learned"
        if not run.kl <= run.base_kl:
            message = "it is further from the trained model than the base is"
        finding = Finding(Code.EFFECT_LOST, label, message, figures, _name_remedy(trial, audited))
        is_certain = lost >= _MUCH_LOST and not run.kl <= _NOISE[run.dtype]
        yield finding if is_certain else finding.with_severity("warning")


def _judge_stops(run: RunComparison, ignored: list[int], label: str) -> Iterator[Finding]:
    if ignored:
        message = f"it writes the end token {ignored[0]} where the trained model stops, and goes on"
        hint = f"Add {ignored[0]} to eos_token_id in generation_config.json, as `adapterctl merge` does."
        yield Finding(Code.STALE_TOKEN_ID, label, message, hint=hint)
    elif run.same_stops is not None and run.same_stops < run.prompts:
        message = (
            f"on {run.prompts - run.same_stops} of {counted(run.prompts, 'prompt')} it stops at another token"
        )
        hint = "A close call between two tokens can cause that. Try more prompts, with --prompts FILE."
        yield Finding(Code.STOPS_ELSEWHERE, label, message, hint=hint)


def _name_remedy(trial: Trial, audited: Sequence[Finding]) -> str:
    errors = {finding.code: finding for finding in audited if finding.severity == "error"}
    absent = errors.get(Code.SAVED_TENSOR_ABSENT)
    if absent and any(side_of(name) == "tower" for name in absent.details):
        return "It lacks the trained tower. Merge again with `adapterctl merge`, which takes the tower too."
    dtype = find_main_dtype(trial.merged.tensors.values())
    is_narrow = dtype is not None and dtype.bits <= 16
    # An update that was rounded away entirely looks like one that was never added.
    is_tiny = is_narrow and any(check_rounding(trial.merged.label, trial.expected.steps))
    if errors.keys() - {Code.UPDATE_LOST} - ({Code.UPDATE_ABSENT} if is_tiny else set()):
        return "The other findings show what is wrong. Merge again from the base, with `adapterctl merge`."
    if (trial.merged.read_side_json(MODEL_CONFIG) or {}).get("quantization_config"):
        return "Quantizing has lost it. Merge without --quantize, or serve the adapter on the quantized base."
    if dtype and is_narrow:
        return f"Rounding to {dtype.name} has lost it. Use `adapterctl merge`, or its --dtype float32."
    return "The weights are right, so compare its config.json with the base's, and look for other settings."
