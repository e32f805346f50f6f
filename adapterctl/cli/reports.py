"""What each command's report looks like for people."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from adapterctl.adapters.names import pattern_of
from adapterctl.cli.screen import Screen, format_ranks
from adapterctl.compute.lowrank import join_fits
from adapterctl.text import as_argument, counted, first_few

if TYPE_CHECKING:
    from adapterctl.commands.check.report import CheckReport, RunComparison
    from adapterctl.commands.combine import CombineReport
    from adapterctl.commands.diff import DiffReport
    from adapterctl.commands.extract import ExtractReport
    from adapterctl.commands.load_prefix import LoadPrefixReport
    from adapterctl.commands.merge.run import MergeReport
    from adapterctl.commands.ranks import FitReport, ReworkReport
    from adapterctl.commands.remap_keys.run import Remapped, RemapReport
    from adapterctl.commands.resize import ResizeReport
    from adapterctl.commands.split_vit import PartSize, SplitReport

_ROWS = 20
_FORMATS = {"zero": "DeepSpeed ZeRO shards", "dcp": "torch DCP shards"}


def show_merge(report: MergeReport, screen: Screen) -> None:
    for adapter in report.adapters:
        screen.field("adapter", adapter.chosen_as and f"{adapter.path} ({adapter.chosen_as})")
    _show_base(report, screen)
    used, total = (sum(a.applied + a.saved for a in report.adapters), sum(a.tensors for a in report.adapters))
    screen.field(
        "applied", f"{used:,} of {counted(total, 'adapter tensor')}, to {counted(report.updated, 'weight')}"
    )
    screen.field("replaced", report.replaced and counted(report.replaced, "tensor"))
    screen.field("added", ", ".join(first_few(report.added)))
    screen.field("copied", f"{counted(report.copied, 'tensor')}, {counted(len(report.copied_files), 'file')}")
    screen.list_left_out({name: why for a in report.adapters for name, why in a.left_out.items()})
    if (rounding := report.rounding) and rounding.error:
        worst = f"{rounding.worst_tensor.removesuffix('.weight')}, {rounding.worst_error:.1%}"
        drawn = f", stochastic in {counted(rounding.stochastic, 'weight')}," if rounding.stochastic else ""
        how = rounding.dtype + drawn
        screen.field("rounding", f"{how} adds {rounding.error:.1%} noise to the update (worst: {worst})")
        screen.field("survived", f"{min(max(rounding.survived, 0), 1):.0%} of the update")
    screen.written(report, ", with a model card and a receipt" if report.card else ", with a receipt")
    if report.modelfile and not report.dry_run:
        name = as_argument(PurePath(report.output).stem)
        screen.field("next", f"ollama create {name} -f {as_argument(report.modelfile)}")


def _show_base(report: MergeReport, screen: Screen) -> None:
    commit = f" at {report.base_commit[:7]}" if report.base_commit else ""
    origin = " (from adapter_config.json)" if report.base_from_config else ""
    screen.field("base", report.base + commit + origin)
    if report.quantization == "same":
        screen.field("format", report.base_quantization and f"{report.base_quantization}, as in the base")
    elif report.base_quantization:
        text = f"{'sent through' if report.as_quantized else 'from'} {report.base_quantization}"
        if error := report.base_error:
            share = f"about {error.error:.0%}" if error.estimated else f"{error.error:.0%}"
            text += f", which moves the base by {share} of the update's size"
        screen.field("decoded", text)


def show_check(report: CheckReport, screen: Screen) -> None:
    for entry in (entry for entry in report.checked if entry.loss is None):
        facts = [counted(entry.modules, "module")]
        if entry.tensors is not None:
            facts = [f"a whole model of {counted(entry.tensors, 'tensor')}"]
        if entry.bound is not None:
            facts = [f"{entry.bound:,} of {facts[0]} found in the base"]
        elif entry.modules:
            facts.append("no base was used; --base checks names and shapes too")
        if entry.max_lora_rank:
            facts.append(f"--max-lora-rank {entry.max_lora_rank}")
        screen.field("checked", f"{entry.path}{f' [{entry.name}]' if entry.name else ''}: {', '.join(facts)}")
    if report.weights is not None:
        once = sum(weight.verdict == "once" for weight in report.weights)
        screen.field(
            "merged", f"{once:,} of {counted(len(report.weights), 'updated tensor')} hold the update once"
        )
    if report.run:
        _show_run(report, report.run, screen)
    if screen.findings(report.findings):
        screen.line()
    severities = Counter(finding.severity for finding in report.findings)
    counts = ", ".join(counted(severities[name], name) for name in ("error", "warning"))
    screen.field("passed" if report.ok else "failed", counts)


def _show_run(report: CheckReport, run: RunComparison, screen: Screen) -> None:
    if scored := [row for row in report.checked if row.loss is not None]:
        rows = [(row.path, f"{row.loss:.4f}", "best" * row.best) for row in scored]
        screen.table(("checkpoint", "loss", ""), [("the base", f"{run.base_loss:.4f}", ""), *rows])
    if run.kl is not None:
        kept = "these prompts do not show what was learned"
        if run.kept is not None:
            kept = f"the merged model keeps {int(run.kept * 1000) / 1000:.1%} of what was learned"
        screen.field("outputs", f"{kept} (KL {run.kl:.2g}; the base's is {run.base_kl:.2g})")
    if run.top1 is not None:
        choice = "token" if run.answers else "label"
        screen.field("", f"same best {choice} at {run.top1:.1%} of {counted(run.positions or 0, 'position')}")
    if run.loss is not None:
        others = f"{run.trained_loss:.3f} for the adapter and {run.base_loss:.3f} for the base"
        screen.field("loss", f"{run.loss:.3f}, against {others}")
    shown = [
        (a.prompt, *((a.trained, a.trained_ends) if a.merged is None else (a.merged, a.merged_ends)))
        for a in run.answers
    ]
    screen.field("answers", shown and f"{sum(bool(ends) for _, _, ends in shown)} of {len(shown)} end")
    for prompt, answer, _ in shown[:3]:
        screen.field("", f"> {_shorten(prompt, 50)}   {_shorten(answer, 100)}")


def _shorten(text: str, width: int) -> str:
    text = " ".join(text.split())
    return text if len(text) <= width else text[: width - 1] + "…"


def show_diff(report: DiffReport, screen: Screen) -> None:
    updates = sorted(
        (update for update in report.updates if update.differs), key=lambda update: -update.relative
    )
    changed = sorted(
        report.changed, key=lambda change: -(float("inf") if change.relative is None else change.relative)
    )
    screen.field("compared", f"the {report.mode} of {report.a} and {report.b}")
    screen.field("same", f"{report.same:,}")
    screen.field("changed", f"{len(updates) + len(changed):,}")
    for label, names in (("only in A", report.removed), ("only in B", report.added)):
        for name in first_few(names, _ROWS):
            screen.field(label, name)
    screen.notes(report)
    if updates:
        screen.line()
        rows = [(u.module, u.norm_a, u.norm_b, u.relative, f"{u.cosine:.6f}") for u in updates]
        screen.table(("module", "size in A", "size in B", "relative", "cosine"), rows[:_ROWS])
    if changed:
        screen.line()
        cells = [(c.name, c.largest, c.relative, c.cause or "") for c in changed]
        screen.table(("tensor", "largest", "relative", ""), cells[:_ROWS])
    if max(len(updates), len(changed)) > _ROWS:
        screen.line(f"These are the {_ROWS} that differ most; --json lists all.")


def show_extract(report: ExtractReport, screen: Screen) -> None:
    what = f"{report.source} minus {report.base}" if report.mode == "difference" else report.source
    details = ", ".join(filter(None, [_FORMATS.get(report.format), report.step]))
    screen.field("mode", f"{report.mode}: {what} ({details})" if details else f"{report.mode}: {what}")
    for adapter in report.adapters:
        parts = [counted(adapter.modules, "module")]
        if adapter.ranks:
            parts.append(f"rank {format_ranks(adapter.ranks)}")
        if adapter.alpha_source:
            parts.append(f"alpha from {adapter.alpha_source}")
        if adapter.folder:
            parts.append(f"in {adapter.folder}/")
        name = f"{adapter.name}: " if adapter.name else ""
        screen.field("adapter", name + ", ".join(parts))
        screen.field("whole", ", ".join(first_few(adapter.saved_whole, 3)))
    _show_fit(report, screen)
    unused = {"base tensor": report.base_tensors, "training-state tensor": report.training_tensors}
    screen.field("not taken", ", ".join(counted(count, noun) for noun, count in unused.items() if count))
    screen.list_left_out(report.left_out)
    screen.field("base out", report.base_output)
    screen.written(report)


def show_remap_keys(report: RemapReport, screen: Screen) -> None:
    for entry in report.inputs:
        _show_entry(entry, screen, in_full=report.dry_run)
    screen.written(report)


def _show_entry(entry: Remapped, screen: Screen, in_full: bool) -> None:
    def some(lines: list[str]) -> list[str]:
        return lines if in_full else first_few(lines, 3)

    dialects = " to ".join(dict.fromkeys(name or "model" for name in (entry.dialect, entry.to)))
    screen.field("source", f"{entry.path} ({dialects})")
    screen.field("base", entry.base)
    screen.field("renamed", f"{entry.renamed:,} of {counted(entry.tensors_read, 'tensor')}")
    for line in some(
        [f"{c.old} → {c.new}" + (f"  ({c.count})" if c.count > 1 else "") for c in entry.changes]
    ):
        screen.field("", line)
    screen.field("computed", entry.recomputed and counted(entry.recomputed, "tensor"))
    if entry.config_changes and not in_full:
        screen.field("config", ", ".join(change.field for change in entry.config_changes))
    for change in entry.config_changes if in_full else ():
        screen.field("config", f"{change.field}: {_abbreviate(change.old)} → {_abbreviate(change.new)}")
    for line in some([f"{name} ({why})" for name, why in entry.left_out.items()]):
        screen.field("left out", line)


def _abbreviate(value: Any) -> str:
    if isinstance(value, (list, dict)) and len(value) > 8:
        return f"{len(value)} entries"
    return json.dumps(value, ensure_ascii=False)


def show_split_vit(report: SplitReport, screen: Screen) -> None:
    screen.field("language", _describe_size(report.language))
    for label, part in (("tower", report.tower), ("aligner", report.aligner)):
        found = f"{', '.join(part.prefixes)} (from {report.prefixes_from})"
        screen.field(label, f"{_describe_size(part)}: {found}" if part.prefixes else "none")
    screen.field("saved", ", ".join(first_few(report.modules_to_save, 3)))
    screen.count_left_out(report.left_out)
    screen.written(report)


def _describe_size(part: PartSize) -> str:
    text = f"{counted(part.parameters, 'parameter')} in {counted(part.tensors, 'tensor')}"
    if part.adapter_parameters:
        text += f", {part.adapter_parameters:,} of them adapter updates"
    return text


def show_load_prefix(report: LoadPrefixReport, screen: Screen) -> None:
    origin = " (from the checkpoint's config)" if report.base_from_config else ""
    screen.field("base", report.base + origin)
    projection = ""
    if report.projection:
        projection = ", projection folded" if report.folded else ", projection"
    size = f"{counted(report.length, 'token')} of {report.width:,} values"
    screen.field("prefix", f"{report.dialect} {report.method}, {size}{projection}")
    if report.copied:
        screen.field(
            "copied", f"{counted(report.copied, 'tensor')}, {counted(len(report.copied_files), 'file')}"
        )
    screen.count_left_out(report.left_out)
    if report.output:
        screen.written(report)
        screen.line("Load it with:")
        for line in report.load_with:
            screen.line(f"  {line}")
    else:
        screen.notes(report)
    if report.generation is not None:
        screen.line("The model writes:")
        for line in report.generation.splitlines() or ["(nothing)"]:
            screen.line(f"  {line}")


def show_combine(report: CombineReport, screen: Screen) -> None:
    settings = {"density": report.density, "seed": report.seed}
    screen.field(
        "method", ", ".join([report.method, *(f"{k} {v}" for k, v in settings.items() if v is not None)])
    )
    if report.content == "model":
        for model in report.adapters:
            screen.field("model", f"{model.weight:.3g} × {model.path}")
        screen.field("result", counted(len(report.saved_whole), "tensor"))
        screen.written(report)
        return
    for adapter in report.adapters:
        screen.field("adapter", f"{adapter.weight:g} × {adapter.path} ({counted(adapter.modules, 'module')})")
    _show_reworked(report, screen)


def show_resize(report: ResizeReport, screen: Screen) -> None:
    screen.field("adapter", f"{report.adapter} (rank {format_ranks(report.ranks_before)})")
    _show_reworked(report, screen)


def _show_fit(report: FitReport, screen: Screen) -> None:
    """Modules that differ only in their layer share a row; `--json` has each one."""
    if not report.modules:
        return
    if not report.error:
        screen.field("error", "none: every update is exact")
        return
    groups = defaultdict(list)
    for module in report.modules:
        groups[pattern_of(module.module)].append(module)
    rows = []
    for pattern, modules in sorted(groups.items()):
        ranks, whole = format_ranks([m.rank for m in modules if m.rank]), join_fits(modules)
        worst = max(module.error for module in modules)
        rows.append((pattern, len(modules), ranks, f"{whole.kept:.1%}", f"{whole.error:.1%}", f"{worst:.1%}"))
    screen.table(("module", "count", "rank", "kept", "error", "worst"), rows)
    module = max(report.modules, key=lambda module: module.error)
    screen.field("kept", f"{report.kept:.1%} of the squared norm")
    screen.field("error", f"{report.error:.1%} of the norm (worst: {module.module}, {module.error:.1%})")


def _show_reworked(report: ReworkReport, screen: Screen) -> None:
    ranks = format_ranks([module.rank for module in report.modules if module.rank])
    screen.field(
        "result", f"{counted(len(report.modules), 'module')}, rank {ranks}, {report.dialect} dialect"
    )
    screen.field("whole", ", ".join(first_few(report.saved_whole, 3)))
    _show_fit(report, screen)
    screen.list_left_out(report.left_out)
    screen.written(report)
