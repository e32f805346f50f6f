"""`check --merged --run`: whether the merged model behaves as the base with its adapters does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from adapterctl.adapters.adapter import Adapter
from adapterctl.architectures.language.moves import side_of
from adapterctl.checks.rounding import check_rounding
from adapterctl.commands.check.options import CheckOptions
from adapterctl.commands.check.prompts import Chat
from adapterctl.commands.check.report import RunComparison
from adapterctl.commands.inputs import make_selection
from adapterctl.containers.checkpoint import Checkpoint, find_main_dtype
from adapterctl.errors import AdapterctlError, Code
from adapterctl.errors.findings import Finding, convert_error, list_logged, log, warn
from adapterctl.plan.merged_model import MergedPart
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.text import counted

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
    from adapterctl.integrations.loading import Loading
    from adapterctl.integrations.trial.comparing import compare_models
    from adapterctl.integrations.trial.memory import choose_precision
    from adapterctl.integrations.trial.models import Recipe

    trained = [trial.base, *(a.checkpoint for a in trial.adapters if not a.holds_base)]
    dtype = choose_precision([trained, [trial.merged]], options.device)
    loading = Loading(
        dtype,
        device_map=None if options.device == "cpu" else options.device,
        revision=trial.base.folder.commit if trial.base.folder else None,
        trust_remote_code=options.trust_remote_code,
    )
    is_altered = bool(make_selection(options) or options.scale)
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
