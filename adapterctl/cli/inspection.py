"""What the report of `inspect` looks like for people."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import TYPE_CHECKING

from adapterctl.cli.screen import Screen, Span, format_ranks
from adapterctl.text import counted, first_few, human_size

if TYPE_CHECKING:
    from adapterctl.commands.inspect.library import LibraryRow
    from adapterctl.commands.inspect.run import InspectReport, RunStep, UpdateSize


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
