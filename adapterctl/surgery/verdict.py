"""How writers heed the checks that `check` runs on an adapter."""

import contextlib
from collections.abc import Collection, Iterable

from adapterctl.adapters.adapter import Adapter
from adapterctl.architectures.part import Part
from adapterctl.binding.bind import Binding
from adapterctl.checks.adapter import check_overwritten_tables, find_merge_obstacles, judge_alone, judge_bound
from adapterctl.checks.model import check_blank_tensors
from adapterctl.dialects import mlx
from adapterctl.dialects.dialect import Spelled
from adapterctl.dialects.peft.keys import PROMPT_METHODS
from adapterctl.errors import AdapterctlError, Code
from adapterctl.errors.findings import Finding, as_error, keep_log, log
from adapterctl.models.model import Model, open_local_base
from adapterctl.quantization import list_formats
from adapterctl.surgery.targets import bind_everywhere

Bases = dict[tuple[str | None, str], Model]
"""The bases that are open already, by name and revision. The checkpoints of a run all name the same."""
NAMING = (Code.WRONG_NAMES, Code.OLD_ORIENTATION)
"""The findings about names that a loader would skip. `merge` and `remap-keys` are their repair."""


def bind_to_named_base(adapter: Adapter, bases: Bases | None = None) -> list[Binding]:
    """Bind to the base that the config names, if that is on the disk or in the cache, and can be read."""
    if adapter.method in PROMPT_METHODS or not adapter.updates:
        return []
    bases, key = {} if bases is None else bases, (adapter.base_model, str(adapter.config.get("revision")))
    if not (base := bases.get(key) or open_local_base(adapter)):
        return []
    bases[key] = base
    with contextlib.suppress(AdapterctlError), keep_log():
        bound = bind_everywhere(adapter, base)
        # Only its own code knows the names that such a model has in memory.
        return [binding for binding in bound if binding.base.outline or not binding.faults]
    return []


def heed_adapter(
    adapter: Adapter, repairs: Collection[Code] = (), bases: Bases | None = None
) -> list[Finding]:
    """Log what `check` would say, for a command that writes an adapter. Returns what it `repairs`."""
    findings = list(judge_alone(adapter, reads_values=True))
    for binding in bind_to_named_base(adapter, bases):
        findings += judge_bound(binding, reads_values=adapter.dialect.may_be_merged)
    heed(finding for finding in findings if finding.code not in repairs)
    return [finding for finding in findings if finding.code in repairs]


def heed_merge(bindings: list[Binding], base: Part, reads_values: bool) -> None:
    """Log what `check` would say, for a merge. A value that is not finite shows when the sum is rounded."""
    if obstacles := list(find_merge_obstacles(bindings)):
        raise as_error(obstacles)
    if not any(format.startswith("mlx-") for format in list_formats(base)):  # Else nothing leaves MLX.
        heed_mlx((binding.adapter for binding in bindings), base)
    findings: list[Finding] = []
    for binding in bindings:
        findings += [*judge_alone(binding.adapter, False), *judge_bound(binding, reads_values)]
        findings += check_overwritten_tables(binding) if reads_values else ()
    findings += check_blank_tensors(base.checkpoint) if reads_values else ()
    for finding in findings:
        if finding.code in (Code.BYPASSED_MODULES, Code.EMBEDDING_REPLACED) and finding.severity != "note":
            finding.severity = "error"
    heed(finding for finding in findings if finding.code not in NAMING)


def heed(findings: Iterable[Finding]) -> None:
    """Log what concerns a writer. Its output has the idle modules that its input had, and does the same."""
    log(one for one in findings if one.severity != "note" and one.code != Code.ZERO_MODULES)


def heed_mlx(inputs: Iterable[Adapter], base: Part | None, written: Spelled | None = None) -> None:
    """Doubt updates that pass to or from MLX, unless they mean the same there for the base's family."""
    keys = written.tensors if written and written.file_name == mlx.WEIGHTS_NAME else None
    for adapter in inputs:
        if (adapter.dialect is mlx.DIALECT) == (keys is None):
            named = None if base else open_local_base(adapter, needs_weights=False)
            own = [source for update in adapter.updates.values() for source in update.sources]
            own += [saved.source for saved in adapter.saved.values()]
            mlx.doubt_unproven(adapter.label, keys or own, named.parts[0] if named else base)
