"""Finding where each update of a merge lands, and what is doubtful about it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from adapterctl.architectures.base import Base
from adapterctl.binding.bind import Binding
from adapterctl.binding.lookup import Lookup
from adapterctl.diagnoses.beside import check_overwritten_tables, check_unread_weights
from adapterctl.diagnoses.effect import check_merge
from adapterctl.diagnoses.faults import require_sound
from adapterctl.diagnoses.fit import check_vocabulary
from adapterctl.diagnoses.merged import check_already_merged
from adapterctl.dialects.peft.companions import LLAVA_NAME
from adapterctl.errors.findings import Finding, as_error
from adapterctl.operations.merge.engines import BindAdapters
from adapterctl.operations.merge.job import MergeJob
from adapterctl.operations.merge.quantized import restore_as_trained
from adapterctl.operations.merge.report import MergeReport
from adapterctl.operations.merge.residual import is_recomputable, remove_initial_values
from adapterctl.operations.pipelines import Target
from adapterctl.plan.gguf_model import hide_copied_head
from adapterctl.quantization import decode_base
from adapterctl.storage.names import MODEL_CONFIG


@dataclass(frozen=True)
class BoundTarget:
    """One model of the base, with every adapter's place in it."""

    target: Target
    lookup: Lookup
    bindings: list[Binding]
    report: MergeReport


def bind_target(job: MergeJob, target: Target, bind_adapters: BindAdapters) -> BoundTarget:
    stored, warnings = _read_base(target)
    base, restored = restore_as_trained(decode_base(hide_copied_head(stored)), job)
    report = MergeReport(warnings=warnings).including(restored)
    lookup = Lookup(base)
    bindings = bind_adapters(target, lookup)
    for binding in bindings:
        require_sound(binding.adapter, binding.faults, base.label)
        if is_recomputable(binding.adapter) and not job.options.residual_base:
            remove_initial_values(binding, lookup)
            report.notes.append(
                f"the {binding.adapter.initialisation} initial values are taken out of the base first"
            )
        report.notes += [
            f"{binding.adapter.label} binds after a change of prefix: {move}" for move in binding.moves
        ]
    for doubt in _find_doubts(bindings, lookup, job):
        texts = report.notes if doubt.severity == "note" else report.warnings
        texts.append(f"{doubt.path}: {doubt.message}. {doubt.hint}")
    return BoundTarget(target, lookup, bindings, report)


def _find_doubts(bindings: list[Binding], lookup: Lookup, job: MergeJob) -> Iterator[Finding]:
    """What `check` would say and the user should hear. Weights that hold their update already are refused."""
    yield from check_merge(bindings, job.weights, lookup, not job.destination.dry_run)
    for binding in bindings:
        yield from check_vocabulary(binding, lookup)
        yield from check_unread_weights(binding.adapter)
        if job.destination.dry_run:
            continue
        yield from check_overwritten_tables(binding, lookup)
        if binding.adapter.dialect.may_be_merged:
            for finding in check_already_merged(binding, lookup):
                if finding.severity == "error":
                    raise as_error([finding])
                yield finding


def _read_base(target: Target) -> tuple[Base, list[str]]:
    """The base with the config that training used, and any warnings about that config."""
    base, warnings = replace(target.part), []
    for adapter in target.adapters:
        # LLaVA adds a projector to a text-only base, and saves the whole model's config with the adapter.
        if any(saved.companion == LLAVA_NAME for saved in adapter.saved.values()):
            if adapter.checkpoint.read_side_json(MODEL_CONFIG) is None:
                warnings.append(
                    f"{adapter.label} has no config.json beside {LLAVA_NAME}, so the output keeps the "
                    "base's, which may not build the projector"
                )
            trained = adapter.checkpoint.read_side_json(MODEL_CONFIG) or base.config
            quantization = {key: value for key, value in base.config.items() if key == "quantization_config"}
            base.config = {
                key: value for key, value in trained.items() if key != "quantization_config"
            } | quantization
    return base, warnings
