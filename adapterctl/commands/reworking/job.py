"""What `combine` and `resize` share around the arithmetic: sound inputs, the workers, and the output."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from adapterctl.adapters.adapter import Adapter, without_base
from adapterctl.checks.faults import require_sound
from adapterctl.checks.values import find_value_faults
from adapterctl.commands.output import refuse_gguf, run_plan
from adapterctl.commands.reworking.module import Rework, Term
from adapterctl.commands.reworking.report import ReworkReport, describe_fits
from adapterctl.compute.lowrank import Goal
from adapterctl.compute.mixing import Method
from adapterctl.dialects.dialect import WriteOptions
from adapterctl.dialects.diffusion.names import (
    list_families,
    list_titles,
    make_family_error,
    standardise_names,
)
from adapterctl.dialects.diffusion.own_spelling import fuse_weights, spell_alike, write_as_read
from adapterctl.dialects.diffusion.writer import list_unknown_names
from adapterctl.dialects.registry import DIALECTS, READABLE
from adapterctl.errors import Code, UnsupportedError
from adapterctl.errors.findings import warn
from adapterctl.execution.destination import Destination
from adapterctl.execution.spill import Spill
from adapterctl.execution.threads import map_with_progress
from adapterctl.plan.plan import Plan
from adapterctl.plan.side_files import carry_adapters
from adapterctl.tensors.dtypes import F32, DType


def take_factors(adapter: Adapter) -> tuple[Adapter, ReworkReport]:
    """`adapter` without any base around it, once its structure and values are known to be sound."""
    if any(fault.code == Code.RESIDUAL_BASE for fault in adapter.faults):
        raise UnsupportedError(
            f"{adapter.label} was trained on a residual base ({adapter.initialisation}), "
            "so its factors are not the change that training made",
            code=Code.RESIDUAL_BASE,
            hint="Save it as an ordinary LoRA, with peft's path_initial_model_for_weight_conversion.",
        )
    require_sound(adapter)
    own = without_base(adapter)
    require_sound(own, [fault for fault in find_value_faults(own) if fault.code == Code.NOT_FINITE])
    report = ReworkReport()
    if own.dialect.loaded_by_peft and own.method in ("LOHA", "LOKR", "ADALORA"):
        warn(
            Code.KERNELS_UNKNOWN,
            f"{own.method} files do not show which layers are convolutions. If {own.label} adapts one, "
            "peft loads the result only after `adapterctl remap-keys RESULT --base BASE`",
        )
    report.left_out |= own.skipped
    report.left_out |= {
        saved.source: "the base's own" for name, saved in adapter.saved.items() if name not in own.saved
    }
    return own, report


def keeps_spelling(adapters: Sequence[Adapter], to: str | None) -> bool:
    return to is None and all(adapter.dialect.for_diffusion for adapter in adapters) and spell_alike(adapters)


def fuse_as_stored(adapters: Sequence[Adapter], to: str | None) -> list[Adapter]:
    """What the output stores as one weight is reworked whole, or its rank would be the sum of its parts'."""
    diffusion = [adapter.dialect for adapter in adapters if adapter.dialect.for_diffusion]
    target = DIALECTS[to] if to else next(iter(diffusion), None)
    if not diffusion and not (target and target.for_diffusion):
        return list(adapters)
    standard = _settle_family([standardise_names(adapter) for adapter in adapters])
    if keeps_spelling(standard, to):
        return [fuse_weights(adapter) for adapter in standard]
    if (
        target
        and target.has_native_names
        and not any(list_unknown_names(a, WriteOptions()) for a in standard)
    ):
        return [fuse_weights(adapter, everywhere=True) for adapter in standard]
    return standard if diffusion else list(adapters)


def _settle_family(adapters: Sequence[Adapter]) -> list[Adapter]:
    """The adapters, read for the families that all of them fit."""
    known = [adapter for adapter in adapters if adapter.families]
    shared = known[0].families if known else ()
    for adapter in known:
        shared = tuple(name for name in shared if name in adapter.families)
        if not shared and list_families(adapter)[0].component == list_families(known[0])[0].component:
            own, first = (list_titles(list_families(one)) for one in (adapter, known[0]))
            raise make_family_error(adapter, f"is for {own}, and {known[0].label} is for {first}")
    return [standardise_names(replace(adapter, families=shared or adapter.families)) for adapter in adapters]


@dataclass
class ReworkJob:
    inputs: Sequence[Adapter]
    method: Method
    goal: Goal | None
    destination: Destination
    dtype: DType | None
    to: str | None

    def run(self, result: Adapter, terms: Mapping[str, Sequence[Term]]) -> ReworkReport:
        """Give `result` one update for each module in `terms`, and write it."""
        destination, checkpoints = self.destination, [adapter.checkpoint for adapter in self.inputs]
        refuse_gguf(destination, "Convert the result with `remap-keys --to gguf`.")
        to = self.to or (result.dialect.name if result.dialect.name in READABLE else "peft")
        destination.check_early(checkpoints)
        sizes = [sum(t.nbytes for u, _ in terms[name] for t in u.tensors().values()) for name in terms]

        with contextlib.closing(Spill(destination)) as spill:
            rework = Rework(self.method, self.goal, spill, self.dtype or self._choose_dtype())
            outcomes = map_with_progress(
                "factorising",
                lambda name: rework.module(name, terms[name]),
                list(terms),
                sizes,
                destination.jobs,
            )
            result.updates = result.updates | {fitted.module: update for update, fitted in outcomes}
            if "use_rslora" in result.config:
                result.config = result.config | {"use_rslora": False}
            if keeps_spelling(self.inputs, self.to):
                spelled = write_as_read(result, self.inputs)
            else:
                spelled = DIALECTS[to].write(result, WriteOptions(destination.is_file))
            plan = Plan(checkpoints, single_file=destination.is_file)
            plan.add_adapter(spelled, dtype=self.dtype)
            carry_adapters(plan, checkpoints)
            written = run_plan(plan, destination)
        report = ReworkReport(dialect=to, saved_whole=list(result.saved))
        return report.including(describe_fits([fitted for _, fitted in outcomes]), written)

    def _choose_dtype(self) -> DType:
        """An approximation is stored as the inputs' factors were. An exact sum needs float32 to stay so."""
        updates = (update for adapter in self.inputs for update in adapter.updates.values())
        dtypes = {t.dtype for update in updates for t in update.tensors().values() if len(t.shape) > 1}
        is_exact = self.goal is None and self.method.name == "sum"
        dtype = F32 if is_exact or len(dtypes) != 1 else dtypes.pop()
        return dtype if dtype.bits == 16 else F32
