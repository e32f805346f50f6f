"""`check --run`: what the models answer, how well, and whether the merged one behaves as the trained one."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.selection import Selection
from adapterctl.architectures.language.moves import side_of
from adapterctl.binding.bind import bind
from adapterctl.checks.adapter import check_rounding, find_working_dtype
from adapterctl.checks.audit import MERGE_AGAIN
from adapterctl.checks.prompts import Example, join_texts, read_prompts
from adapterctl.commands.check.interface import Answers, Checked, CheckOptions, RunComparison
from adapterctl.containers.checkpoint import Checkpoint, find_main_dtype
from adapterctl.errors import AdapterctlError, Code, InputError, UnsupportedError
from adapterctl.errors.findings import Finding, convert_error, keep_log, list_logged, log, note
from adapterctl.models.model import Model, decode_if_known, open_base
from adapterctl.plan.merged_model import MergedPart, fold_bindings
from adapterctl.quantization import list_formats
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.text import counted

if TYPE_CHECKING:
    from adapterctl.integrations.trial.comparison import Outputs, Recipe, Trial

# The divergence grows with the square of a small change, so half of an update is a quarter of it.
_MUCH_LOST = 0.2
_SOME_LOST = 0.05
_NOISE = {"float32": 1e-10, "bfloat16": 1e-2}
"""Below this divergence, computing in that type may be all that tells two models apart."""
_QUANTIZATION_NOISE = 1.0
"""A larger divergence than even two bits cause."""


def read_examples(options: CheckOptions, base: Model, merged: Model | None = None) -> list[Example]:
    """Read the prompts, and refuse before any work a run that cannot be made."""
    for model in filter(None, (base, merged)):
        checkpoint = model.parts[0].checkpoint
        is_served = model is merged and checkpoint.header and model.folder and model.folder.path
        if model.is_pipeline or not (is_served or (checkpoint.owns_folder and not checkpoint.header)):
            raise UnsupportedError(
                f"--run loads {model.label} with transformers, and it is not the folder of such a model",
                code=Code.CANNOT_RUN,
                hint="Name the model's folder, or leave out --run. Only --merged may be a local GGUF file.",
            )
        if is_served:
            from adapterctl.integrations.trial.runners import find_llama_server

            find_llama_server()
    examples = read_prompts(options.prompts)
    if options.max_loss is not None:
        _require_references(examples, options, "--max-loss")
    return examples


def _require_references(examples: Sequence[Example], options: CheckOptions, purpose: str) -> None:
    if not any(example.reference for example in examples):
        raise InputError(
            f"{purpose} needs reference answers, and {options.prompts or 'the built-in list'} has none",
            hint="Pass JSON Lines with --prompts, where a chat ends with its answer or has a completion.",
        )


@contextlib.contextmanager
def _prepare_recipes(
    parts: Sequence[MergedPart], merged: Checkpoint | None, options: CheckOptions
) -> Iterator[list[Recipe]]:
    from adapterctl.integrations.trial.comparison import Recipe, choose_loading, silence_transformers

    base = parts[0].base.checkpoint
    groups = [[base, *(one.checkpoint for one in part.adapters if not one.holds_base)] for part in parts]
    is_altered = bool(Selection(options.include, options.exclude, options.layers) or options.scale)
    with tempfile.TemporaryDirectory(prefix="adapterctl-") as folder, silence_transformers():
        loading = replace(
            choose_loading([*groups, [merged or base]], options.device, folder),
            revision=base.folder.commit if base.folder else None,
            trust_remote_code=options.trust_remote_code,
        )
        if loading.dtype != "float32":
            how = "partly from the disk, and " if loading.offload_folder else ""
            message = f"float32 would not fit in memory, so the models ran {how}in {loading.dtype}"
            note(Code.NOISY_RUN, message)
        yield [Recipe(base, p.adapters, p.config, loading, is_altered, options.residual_base) for p in parts]


def rank_checkpoints(rows: Sequence[tuple[Checked, Adapter]], options: CheckOptions) -> RunComparison:
    """Give each row its loss, mark the best, and describe that one's answers."""
    from adapterctl.integrations.trial.comparison import rank_adapters

    base = open_base(options.base, [one for _, one in rows], options.revision, options.trust_remote_code)
    examples, decoded = read_examples(options, base), base.decoded
    if len(rows) > 1:
        _require_references(examples, options, "choosing among checkpoints")
    with keep_log():  # A merge gives the class, the labels and the vocabulary that training had.
        dtype = find_working_dtype(decoded)
        parts = [replace(fold_bindings([bind(one, decoded)], dtype), steps=[]) for _, one in rows]
    with _prepare_recipes(parts, None, options) as recipes:
        trial, losses, best = rank_adapters(recipes, examples, options.device)
    for place, ((row, _), loss) in enumerate(zip(rows, losses, strict=True)):
        row.loss, row.best = loss, place == best and loss is not None
    run = _describe_run(trial, examples, recipes[0], options)
    log(_judge_answers(trial, trial.trained, rows[best][0].path, "its"))
    log(_judge_loss(run.trained_loss, rows[best][0].path, options))
    return run


def compare_outputs(
    expected: MergedPart, merged: Model, examples: Sequence[Example], options: CheckOptions
) -> RunComparison | None:
    """Run the models. Call it after the audit, whose findings tell the cause of a loss."""
    from adapterctl.integrations.trial.comparison import run_trial

    shipped, label = merged.stored.checkpoint, merged.label
    with _prepare_recipes([expected], shipped, options) as (recipe,):
        trial = run_trial(recipe, examples, shipped, options.device)
    if isinstance(found := trial.merged, AdapterctlError):
        log([convert_error(label, found)])
        return None
    assert found is not None
    run = _describe_run(trial, examples, recipe, options)
    run.loss, run.positions = found.loss, sum(map(len, found.best))
    run.kl, run.base_kl = trial.measure_divergence(found), trial.measure_divergence(trial.base)
    run.top1, run.base_top1 = trial.measure_agreement(found), trial.measure_agreement(trial.base)
    for answers, own in zip(run.answers, found.answers, strict=True):
        answers.merged, answers.merged_ends = trial.spell(own), own.has_ended
    is_quantized = bool(shipped.header or list_formats(decode_if_known(merged.stored)))
    lost = list((_judge_quantized if is_quantized else _judge_effect)(run, trial, found, label))
    for finding in lost:
        finding.hint = finding.hint or _name_remedy(expected, shipped)
    log(lost)
    endless = list(_judge_answers(trial, trial.trained, expected.adapters[-1].label, "its"))
    log(endless or _judge_answers(trial, found, label, "the merged model's"))
    log(_judge_stops(run, trial, found, label, is_strict=not (lost or endless or is_quantized)))
    log(_judge_loss(run.loss, label, options))
    return run


def compare_encodings(part: MergedPart, merged: Model, examples: Sequence[Example]) -> None:
    """All models get the same tokens, so the merged model's own tokenizer is tried apart from them."""
    from adapterctl.integrations.trial.comparison import encodes_otherwise

    texts = [join_texts([*example.chat, *example.reference]) for example in examples]
    inputs = [*(one.checkpoint for one in part.adapters), part.base.checkpoint]
    if encodes_otherwise(merged.label, inputs, texts, part.base.trusts_code):
        message = "its tokenizer gives other tokens for these prompts than that of training"
        log([Finding(Code.WRONG_TOKENIZER, merged.label, message, hint=MERGE_AGAIN)])


def _describe_run(
    trial: Trial, examples: Sequence[Example], recipe: Recipe, options: CheckOptions
) -> RunComparison:
    if options.max_loss is not None and trial.trained.loss is None:
        message = f"--max-loss scores answers, and {recipe.base.label} writes none"
        raise UnsupportedError(message, hint="Leave it out.")
    answers = [
        Answers(example.chat[-1]["content"], trial.spell(answer), answer.has_ended)
        for example, answer in zip(examples, trial.trained.answers, strict=False)
    ]
    dtype = str(recipe.loading.dtype)
    return RunComparison(len(examples), dtype, options.device, answers, trial.base.loss, trial.trained.loss)


def _judge_effect(run: RunComparison, trial: Trial, found: Outputs, label: str) -> Iterator[Finding]:
    kl, base_kl = run.kl or 0.0, run.base_kl or 0.0
    run.kept = max(0.0, 1 - kl / base_kl) if base_kl > _NOISE["float32"] else None
    if run.kept is None and kl <= 2 * _NOISE["float32"]:
        message = "the adapters change no output, so running proves nothing"
        hint = "Pass prompts like those of the training data, with --prompts FILE."
        yield Finding(Code.NO_EFFECT, label, message, hint=hint)
    elif (lost := 1 - (run.kept or 0.0)) >= _SOME_LOST:
        finding = _describe_loss_of_effect(run, label, is_further=not kl <= base_kl)
        is_certain = lost >= _MUCH_LOST and not kl <= _NOISE[run.dtype]
        yield finding if is_certain else finding.with_severity("warning")


def _judge_quantized(run: RunComparison, trial: Trial, found: Outputs, label: str) -> Iterator[Finding]:
    """A format's noise may exceed the whole effect, so only the change along the effect counts."""
    times, deviation = trial.project_effect(found)
    is_clear = 3 * deviation < 0.5
    run.kept = min(max(times, 0.0), 1.0) if is_clear else None
    is_broken = not (run.kl or 0.0) <= _QUANTIZATION_NOISE + _MUCH_LOST * (run.base_kl or 0.0)
    if is_broken or times + 3 * deviation < 0.5:
        yield _describe_loss_of_effect(run, label, is_further=run.kept is None or run.kept > 0.5)
    elif not is_clear:
        note(Code.UPDATE_UNDECIDED, "on these prompts, the noise of quantizing hides what was learned")


def _describe_loss_of_effect(run: RunComparison, label: str, is_further: bool) -> Finding:
    figures = [f"KL divergence from the trained model: {run.kl:.3g}, and {run.base_kl:.3g} for the base"]
    kept = f"it keeps {run.kept or 0:.0%} of what was learned"
    message = "it is far from the trained model" if is_further else kept
    return Finding(Code.EFFECT_LOST, label, message, figures)


def _judge_answers(trial: Trial, outputs: Outputs, label: str, whose: str) -> Iterator[Finding]:
    """Fail a model if few of its answers end. Some are just long."""
    pairs = zip(trial.cases, outputs.answers, strict=False)
    ended = [answer.has_ended for case, answer in pairs if case.must_end]
    if 3 * sum(ended) < len(ended):
        yield Finding(
            Code.NEVER_ENDS,
            label,
            f"only {sum(ended)} of {whose} {counted(len(ended), 'answer')} end",
            hint="Train on texts that end with the template's end token, make that token's row trainable, "
            "and list it in eos_token_id. If the answers are just long, pass --allow never-ends.",
        )


def _judge_stops(
    run: RunComparison, trial: Trial, found: Outputs, label: str, is_strict: bool
) -> Iterator[Finding]:
    if not found.answers:
        return
    run.same_stops, others, ignored = 0, 0, set()
    for place, (case, right) in enumerate(zip(trial.cases, trial.trained.answers, strict=True)):
        is_alike = found.answers[place].has_ended == right.has_ended
        if found.ends is not None:
            own, theirs = (outputs.best[place][-len(right.tokens) :] for outputs in (found, trial.trained))
            # Generation settings can force or forbid an end, so where both agree, the answer counts.
            written = [token if a == b else a for token, a, b in zip(right.tokens, own, theirs, strict=True)]
            stops = [at for at, token in enumerate(written) if token in found.ends]
            is_alike = stops == [len(written) - 1] * right.has_ended
            ignored |= {own[-1]} - {*found.ends} if right.has_ended and own[-1] == right.tokens[-1] else set()
        if right.has_ended or not case.must_end:
            run.same_stops, others = run.same_stops + is_alike, others + (not is_alike)
    if ignored:
        message = f"it writes the end token {min(ignored)} where the trained model stops, and goes on"
        hint = f"Add {min(ignored)} to eos_token_id in generation_config.json, as `adapterctl merge` does."
        yield Finding(Code.STALE_TOKEN_ID, label, message, hint=hint)
    elif is_strict and others:
        message = f"on {others} of {counted(run.prompts, 'prompt')} it stops at another token"
        hint = "A close call between two tokens can cause that. Try more prompts, with --prompts FILE."
        yield Finding(Code.STOPS_ELSEWHERE, label, message, hint=hint)


def _judge_loss(loss: float | None, label: str, options: CheckOptions) -> Iterator[Finding]:
    if options.max_loss is not None and loss is not None and not loss <= options.max_loss:
        message = f"its loss on {options.prompts} is {loss:.4g}, which is above --max-loss"
        yield Finding(Code.LOSS_TOO_HIGH, label, f"{message} {options.max_loss:g}")


def _name_remedy(expected: MergedPart, merged: Checkpoint) -> str:
    errors = {finding.code: finding for finding in list_logged() if finding.severity == "error"}
    absent = errors.get(Code.SAVED_TENSOR_ABSENT)
    if absent and any(side_of(name) == "tower" for name in absent.details):
        return "It lacks the trained tower. Merge again with `adapterctl merge`, which takes the tower too."
    dtype = find_main_dtype(merged.tensors.values())
    is_narrow = dtype is not None and dtype.bits <= 16
    # An update that was rounded away entirely looks like one that was never added.
    is_tiny = is_narrow and any(check_rounding(merged.label, expected.steps))
    if errors.keys() - {Code.UPDATE_LOST} - ({Code.UPDATE_ABSENT} if is_tiny else set()):
        return "The other findings show what is wrong. Merge again from the base, with `adapterctl merge`."
    if merged.header or (merged.read_side_json(MODEL_CONFIG) or {}).get("quantization_config"):
        return "Quantizing has lost it. Merge without --quantize, or serve the adapter on the quantized base."
    if dtype and is_narrow:
        return f"Rounding to {dtype.name} has lost it. Use `adapterctl merge`, or its --dtype float32."
    return "The weights are right, so compare its config.json with the base's, and look for other settings."
