"""What each command's report looks like for people."""

from __future__ import annotations

import json
import math
from collections import Counter, defaultdict
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from adapterctl.adapters.names import pattern_of
from adapterctl.cli.screen import Screen, Span, format_ranks
from adapterctl.compute.lowrank import join_fits
from adapterctl.text import as_argument, counted, first_few, human_size

if TYPE_CHECKING:
    from adapterctl.commands.check.interface import CheckReport, RunComparison
    from adapterctl.commands.combine import CombineReport
    from adapterctl.commands.diff import DiffReport
    from adapterctl.commands.extract import ExtractReport
    from adapterctl.commands.inspect import InspectReport, LibraryRow, RunStep, UpdateSize
    from adapterctl.commands.load_prefix import LoadPrefixReport
    from adapterctl.commands.merge import MergeReport
    from adapterctl.commands.ranks import FitReport, ReworkReport
    from adapterctl.commands.remap_keys import Remapped, RemapReport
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
    _show_copied(report, screen)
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


def _show_copied(report: MergeReport | LoadPrefixReport, screen: Screen) -> None:
    screen.field("copied", f"{counted(report.copied, 'tensor')}, {counted(len(report.copied_files), 'file')}")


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
    screen.list_left_out(entry.left_out, len(entry.left_out) if in_full else 3)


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
        _show_copied(report, screen)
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


def show_inspect(report: InspectReport, screen: Screen) -> None:
    if report.library:
        headings = ("file", "model", "kind", "rank", "size", "health", "same as", "trigger words")
        screen.table(headings, map(_make_library_row, report.library))
    elif report.content == "run":
        screen.field("path", report.path)
        screen.field("kind", f"run, {counted(len(report.checkpoints), 'checkpoint')}")
        screen.findings(report.findings)
    else:
        _show_checkpoint(report, screen)
    if report.checkpoints:
        screen.line()
        screen.table(
            ("step", "loss", "eval loss", "update", "faults", ""), map(_make_row, report.checkpoints)
        )
        if any(row.findings for row in report.checkpoints):
            screen.line()
            screen.line("`adapterctl check` explains each fault, and gives its repair.")


def _make_library_row(row: LibraryRow) -> tuple[object, ...]:
    lists = (", ".join(texts) or None for texts in (row.faults or ["ok"], row.duplicates, row.trigger_words))
    return (row.path, row.model, row.kind, format_ranks(row.ranks), human_size(row.size_bytes), *lists)


def _make_row(row: RunStep) -> tuple[object, ...]:
    faults = ", ".join(finding.code for finding in row.findings if finding.severity != "note")
    return (
        row.step,
        row.train_loss,
        row.eval_loss,
        row.update_norm,
        faults or None,
        "best" if row.best else "",
    )


def _show_receipt(report: InspectReport, screen: Screen) -> None:
    for merge in report.receipt:
        commit = f" at {merge.base_commit[:7]}" if merge.base_commit else ""
        options = "".join(f", {name} {value}" for name, value in merge.options.items())
        screen.field("receipt", f"merged into {merge.base}{commit} by adapterctl {merge.adapterctl}{options}")
        for adapter in merge.adapters:
            screen.field("", f"{adapter.weight:g} × {adapter.name} ({adapter.hash[:19]})")


def _show_training(report: InspectReport, screen: Screen) -> None:
    screen.field("family", " or ".join(report.families) + (f" ({report.model})" if report.model else ""))
    screen.field("triggers", ", ".join(report.trigger_words))
    steps = f"for {counted(report.training_steps, 'step')}" if report.training_steps else None
    screen.field(
        "trained", " ".join(filter(None, [report.training_base and f"on {report.training_base}", steps]))
    )


def _show_checkpoint(report: InspectReport, screen: Screen) -> None:
    kind = [report.content, report.method, report.dialect and f"{report.dialect} dialect", report.task_type]
    kind += [
        report.model_type,
        *report.architectures,
        report.quantization and f"quantized ({report.quantization})",
    ]
    screen.field("path", report.path)
    screen.field("kind", ", ".join(filter(None, kind)))
    screen.field(
        "format",
        f"{report.format}, {counted(len(report.weight_files), 'file')}, {human_size(report.size_bytes)}",
    )
    dtypes = ", ".join(f"{count:,} {name}" for name, count in report.dtypes.items())
    screen.field("tensors", f"{dtypes or 0} ({counted(report.parameters, 'value')})")
    _show_training(report, screen)
    for part in report.components:
        size = f"{counted(part.parameters, 'value')}, {human_size(part.size_bytes)}"
        screen.field("holds", f"{part.name}: {part.architecture or 'a model'}, {size}")
    screen.field("base", report.base_model)
    screen.field("adapters", ", ".join(report.adapter_names))
    screen.field("alpha", report.alpha_source and f"from {report.alpha_source}")
    screen.field("targets", ", ".join(report.targets))
    screen.field("layers", report.layers)
    screen.field("beside", ", ".join(report.companions))
    for text in first_few([f"{tensor.name} {tensor.shape}" for tensor in report.extra_tensors]):
        screen.field("extra", text)
    if fit := report.base:
        after = f", after a change of prefix: {'; '.join(fit.moves)}" if fit.moves else ""
        screen.field("binds", f"{fit.bound:,} of {counted(fit.modules, 'module')} to {fit.path}{after}")
    screen.field("hash", report.hash)
    _show_receipt(report, screen)
    if report.groups:
        screen.line()
        rows = [
            (g.pattern, g.count, g.layers or None, g.kind, g.rank, g.alpha, g.scale) for g in report.groups
        ]
        screen.table(("modules", "count", "layers", "kind", "rank", "alpha", "scale"), rows)
    if report.stats:
        screen.line()
        show_heat_map(report.stats, screen)
    if report.keys:
        screen.line()
        screen.table(("tensor", "dtype", "shape"), ((key.name, key.dtype, key.shape) for key in report.keys))
    screen.findings(report.findings)


_STEPS = "▁▂▃▄▅▆▇█"
_COLOURS = ("blue", "blue", "cyan", "green", "green", "yellow", "bright_red", "red")
_MOST_COLUMNS = 200


def show_heat_map(sizes: list[UpdateSize], screen: Screen) -> None:
    rows: dict[str, dict[int, float]] = defaultdict(dict)
    for size in sizes:
        if size.norm is not None:
            # A layer's experts share a cell.
            cells, layer = rows[size.group], size.layer or 0
            cells[layer] = math.hypot(cells.get(layer, 0.0), size.norm)
    if not rows:
        screen.line("These updates have no size of their own: their effect depends on the base.")
        return
    largest = max(
        (norm for cells in rows.values() for norm in cells.values() if math.isfinite(norm)), default=0.0
    )
    layers = sorted({layer for cells in rows.values() for layer in cells})[:_MOST_COLUMNS]
    width = max(len("update size by layer"), *map(len, rows)) + 2
    cell = 2 if len(layers) <= 40 else 1
    ruler = "".join(str(layer).ljust(5 * cell) for layer in layers[::5])
    screen.line(("update size by layer".ljust(width) + ruler.rstrip(), "bold"))
    for group, cells in sorted(rows.items()):
        marks = [_choose_mark(cells.get(layer), largest) for layer in layers]
        screen.line(
            group.ljust(width),
            *((mark * cell, style) for mark, style in marks),
            f"  max {max(cells.values()):.3g}",
        )
    screen.line(
        (f"Frobenius norm: {_STEPS[0]} small to {_STEPS[-1]} {largest:.3g}; 0 zero; ! not finite", "dim")
    )


def _choose_mark(norm: float | None, largest: float) -> Span:
    if norm is None:
        return " ", ""
    if not math.isfinite(norm) or not norm:
        return "0" if norm == 0 else "!", "bold red"
    step = min(len(_STEPS) - 1, int(norm / largest * len(_STEPS)))
    return _STEPS[step], _COLOURS[step]
