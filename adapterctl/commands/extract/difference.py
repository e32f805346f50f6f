"""`extract` from two full models: each weight's difference is factorised, and the rest is saved whole."""

from __future__ import annotations

import contextlib
import re
from typing import Any

from adapterctl.adapters.adapter import HEAD_TASKS, Adapter, SavedTensor
from adapterctl.adapters.names import parents
from adapterctl.adapters.update import Lora
from adapterctl.architectures.language.experts import expert_module
from adapterctl.architectures.part import Part
from adapterctl.binding.comparison import Comparison, Pair, compare, is_added_head
from adapterctl.commands.extract.job import ExtractJob, describe_adapter
from adapterctl.commands.extract.report import ExtractReport
from adapterctl.commands.output import run_plan
from adapterctl.commands.reworking.reduction import as_lora
from adapterctl.commands.reworking.report import ModuleFit, describe_fit, describe_fits
from adapterctl.compute.lowrank import Goal, approximate
from adapterctl.compute.mixing import has_same_values, subtract_tiles
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import WriteOptions
from adapterctl.dialects.peft.reader import PEFT
from adapterctl.dialects.registry import DIALECTS, detect
from adapterctl.errors import Code, InputError, UsageError
from adapterctl.errors.findings import note, warn
from adapterctl.execution.spill import Spill
from adapterctl.execution.threads import map_with_progress, parallel_map
from adapterctl.models.model import Model
from adapterctl.plan.plan import Plan
from adapterctl.plan.side_files import carry_difference
from adapterctl.tensors import views
from adapterctl.tensors.dtypes import F32
from adapterctl.text import counted, first_few

_TASKS = {
    r"ForCausalLM$|LMHeadModel$": "CAUSAL_LM",
    r"ForSequenceClassification$": "SEQ_CLS",
    r"ForTokenClassification$": "TOKEN_CLS",
    r"ForQuestionAnswering$": "QUESTION_ANS",
    r"(T5|Bart|Pegasus|M2M100)ForConditionalGeneration$|MarianMTModel": "SEQ_2_SEQ_LM",
}


def extract_difference(job: ExtractJob, base: Checkpoint, goal: Goal) -> ExtractReport:
    comparison = compare(_read_model(job.checkpoint), _read_model(base))
    wanted = {
        pair.name
        for pair in comparison.pairs
        if job.selection.keeps(pair.source, pair.name.rpartition(".")[0])
        and job.selection.keeps_layer(pair.source)
    }
    job.selection.require_all_used()
    job.destination.check_early([job.checkpoint, base])

    adapter = Adapter(job.checkpoint, PEFT, config=_make_config(comparison, base))
    # For these tasks peft always expects a saved copy of the head.
    has_head = adapter.config["task_type"] in HEAD_TASKS
    heads = {pair.name for pair in comparison.pairs if has_head and is_added_head(pair.name)}
    differs = parallel_map(_differs, comparison.pairs, job.destination.jobs)
    changed = [
        pair for pair, flag in zip(comparison.pairs, differs, strict=True) if flag or pair.name in heads
    ]
    report = _describe_left_out(
        comparison, [pair for pair in changed if (pair.tied_to or pair.name) not in wanted]
    )
    report.base_tensors = sum(
        p.source in job.checkpoint.tensors
        for p, flag in zip(comparison.pairs, differs, strict=True)
        if not flag
    )
    changed = [pair for pair in changed if (pair.tied_to or pair.name) in wanted]
    factored = [
        pair for pair in changed if pair.name not in heads and _is_factored(pair, job.options.embeddings)
    ]
    if job.options.factors_only:
        names = {pair.name for pair in factored}
        whole = [pair for pair in changed if (pair.tied_to or pair.name) not in names]
        report.left_out |= {pair.source: "changed, and left out on request" for pair in whole}
        changed = [pair for pair in changed if (pair.tied_to or pair.name) in names]
    if not factored:
        raise _explain_no_factors(job, base, changed)

    with contextlib.closing(Spill(job.destination)) as spill:
        results = _factorise_all(factored, job, base.label, goal, spill)
        adapter.updates = {fitted.module: lora for lora, fitted in results}
        _even_out_experts(adapter, comparison)
        adapter.config["fan_in_fan_out"] = any(pair.layer == "conv1d" for pair in factored)
        _save_whole(adapter, changed, comparison)
        job.reading.reweighting.apply(adapter)
        job.reading.reweighting.require_all_used()
        to = DIALECTS[job.options.to or PEFT.name]
        options = WriteOptions(
            job.destination.is_file,
            base=Model.of(base).stored if to.needs_base else None,
            base_modules=comparison.modules,
        )
        spelled = to.write(adapter, options)
        plan = Plan([job.checkpoint, base], single_file=job.destination.is_file)
        plan.add_adapter(spelled, dtype=job.dtype)
        carry_difference(plan, job.checkpoint)
        written = run_plan(plan, job.destination)
    report.adapters.append(describe_adapter(adapter))
    return report.including(describe_fits([fitted for _, fitted in results]), written)


def _read_model(checkpoint: Checkpoint) -> Part:
    if detect(checkpoint) is not None:
        raise UsageError(
            f"{checkpoint.label} holds an adapter, and --rank and --keep are for two plain models",
            hint="Extract it without them. `adapterctl resize` lowers an adapter's rank.",
        )
    return Model.of(checkpoint).decoded


def _make_config(comparison: Comparison, base: Checkpoint) -> dict[str, Any]:
    name = comparison.model_class or ""
    task = next((task for pattern, task in _TASKS.items() if re.search(pattern, name)), None)
    config: dict[str, Any] = {"task_type": task, "base_model_name_or_path": base.label}
    if base.folder and base.folder.revision:
        config["revision"] = base.folder.revision
    if name and task is None:
        config["auto_mapping"] = {"base_model_class": name, "parent_library": "transformers"}
    return config


def _differs(pair: Pair) -> bool:
    untied = pair.was_tied and pair.tied_to is None  # It must not follow its former twin.
    return pair.base is None or untied or not has_same_values(pair.tuned, pair.base)


def _is_factored(pair: Pair, embeddings: str) -> bool:
    if pair.layer == "other" or pair.base is None or pair.base.shape != pair.tuned.shape:
        return False
    # peft's own merge adds the factors of tied layers twice, so a shared table is safer whole.
    return not pair.is_table or embeddings == "lora" or (embeddings == "auto" and not pair.was_tied)


def _factorise_all(
    pairs: list[Pair], job: ExtractJob, base_label: str, goal: Goal, spill: Spill
) -> list[tuple[Lora, ModuleFit]]:
    def factorise_pair(pair: Pair) -> tuple[Lora, ModuleFit]:
        tuned, base = pair.tuned, pair.base
        assert base is not None
        try:
            factors = approximate(lambda: subtract_tiles(tuned, base), (tuned.rows, tuned.columns), goal)
        except FloatingPointError:
            raise InputError(
                f"{pair.source} holds NaN or infinite values in {job.checkpoint.label} or {base_label}",
                code=Code.NOT_FINITE,
                hint="Training diverged before this save. Use an earlier checkpoint.",
            ) from None
        shape = tuned.shape
        if pair.layer != "linear":
            factors, shape = factors.transposed(), shape[::-1]
        lora = as_lora(factors, shape, spill, embedding=pair.layer == "embedding")
        return lora, describe_fit(pair.name.removesuffix(".weight"), lora.rank, factors.total, factors.lost)

    sizes = [pair.tuned.nbytes for pair in pairs]
    return map_with_progress("factorising", factorise_pair, pairs, sizes, job.destination.jobs)


def _even_out_experts(adapter: Adapter, comparison: Comparison) -> None:
    """peft and vLLM stack the experts' factors, so they need every expert, all at one rank."""
    shapes = {
        module: pair.tuned.shape
        for pair in comparison.pairs
        if pair.layer == "linear" and expert_module(module := pair.name.removesuffix(".weight"))
    }
    found = {name: lora for name in shapes if isinstance(lora := adapter.updates.get(name), Lora)}
    ranks = {lora.rank for lora in found.values()}
    if not found or (len(ranks) == 1 and len(found) == len(shapes)):
        return
    for name, (outputs, inputs) in shapes.items():
        own = [found[name]] if name in found else []
        extra = max(ranks) - sum(lora.rank for lora in own)
        factors = [(lora.a, lora.b) for lora in own]
        if extra:
            factors.append((views.zeros(F32, (extra, inputs)), views.zeros(F32, (outputs, extra))))
        a, b = views.join([a for a, _ in factors]), views.join([b for _, b in factors], axis=1)
        adapter.updates[name] = Lora(a=a, b=b, scale=1.0, alpha=a.rows)
    note(Code.PADDED, f"loaders need one rank for all experts, so zeros fill each up to {max(ranks)}")


def _save_whole(adapter: Adapter, changed: list[Pair], comparison: Comparison) -> None:
    """A layer whose weight is saved becomes one of `modules_to_save`, which leaves the base's own intact."""
    whole = [
        pair
        for pair in changed
        if pair.name.removesuffix(".weight") not in adapter.updates and pair.tied_to in (None, pair.name)
    ]
    containers = {outer for module in comparison.modules for outer in parents(module)}
    copied = {p.name.removesuffix(".weight") for p in whole if p.name.endswith(".weight") and not p.tied_to}
    copied -= containers
    taken = {pair.name for pair in changed}
    for pair in comparison.pairs:
        if pair.name.rpartition(".")[0] in copied:
            # peft needs all of the layer's tensors. One that was left out on request stays the base's.
            tensor = pair.tuned if pair.name in taken else pair.base or pair.tuned
            adapter.saved[pair.name] = SavedTensor(tensor, pair.source, "module")
    for pair in whole:
        adapter.saved.setdefault(pair.name, SavedTensor(pair.tuned, pair.source, "base"))
    table = next((pair for pair in whole if pair.layer == "embedding" and pair.base), None)
    if table and table.base and table.base.rows != table.tuned.rows:
        note(
            Code.VOCABULARY_RESIZED,
            f"the vocabulary changes from {table.base.rows:,} to {table.tuned.rows:,} tokens; "
            f"call resize_token_embeddings({table.tuned.rows}) on the base before peft loads the adapter",
        )
    elif table and table.tied_to:
        note(
            Code.KEPT_AS_IS,
            f"{table.name} is tied, so it is saved whole; --embeddings lora factorises it, as vLLM needs",
        )


def _describe_left_out(comparison: Comparison, excluded: list[Pair]) -> ExtractReport:
    report = ExtractReport(left_out={pair.source: "changed, and left out on request" for pair in excluded})
    for names, reason in (
        (comparison.only_tuned, "only in the tuned model"),
        (comparison.only_base, "only in the base"),
    ):
        report.left_out |= dict.fromkeys(names, reason)
    if names := comparison.only_tuned:
        warn(
            Code.TENSORS_LEFT_OUT,
            f"the base has no place for {counted(len(names), 'tensor')} of the tuned model, "
            f"which the adapter therefore lacks: {', '.join(first_few(names, 2))}",
        )
    return report


def _explain_no_factors(job: ExtractJob, base: Checkpoint, changed: list[Pair]) -> InputError:
    if not changed:
        return InputError(
            f"{job.checkpoint.label} does not differ from {base.label}"
            + (" in the chosen tensors" if job.selection else ""),
            code=Code.NO_CHANGE,
            hint="Check that the first is the tuned model, and --base the one that it was tuned from.",
        )
    return InputError(
        f"{job.checkpoint.label} differs from {base.label} in no layer that LoRA can update",
        code=Code.NO_CHANGE,
        details=[pair.source for pair in changed],
        hint="peft loads no adapter without factors. Use the tuned model itself.",
    )
