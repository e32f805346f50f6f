"""The checks that `check` runs on an adapter, and that every writer heeds."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator

from adapterctl.adapters.adapter import Adapter
from adapterctl.architectures.part import Part
from adapterctl.binding.bind import Binding
from adapterctl.checks.contents import check_unread_weights, find_value_faults, looks_trained
from adapterctl.checks.faults import explain
from adapterctl.checks.fit import (
    check_already_merged,
    check_effect,
    check_end_token,
    check_head,
    check_names,
    check_orientation,
    check_vocabulary,
)
from adapterctl.dialects import mlx
from adapterctl.dialects.dialect import Spelled
from adapterctl.dialects.peft.keys import PROMPT_METHODS
from adapterctl.errors import AdapterctlError
from adapterctl.errors.codes import Code
from adapterctl.errors.findings import Finding, keep_log, log
from adapterctl.models.model import Model, open_local_base
from adapterctl.surgery.targets import bind_everywhere

Bases = dict[tuple[str | None, str], Model]
"""The bases that are open already, by name and revision. The checkpoints of a run all name the same."""
NAMING = (Code.WRONG_NAMES, Code.OLD_ORIENTATION)
"""The findings about names that a loader would skip. `merge` and `remap-keys` are their repair."""
# These stop a merge, not a loader.
_ONLY_FOR_MERGES = (Code.MISSING_BIAS, Code.AMBIGUOUS_ORIENTATION, Code.MIXED_LAYERS)


def judge_alone(adapter: Adapter, reads_values: bool) -> Iterator[Finding]:
    """Find what the adapter's folder and its values show."""
    yield from check_unread_weights(adapter)
    if reads_values and not looks_trained(adapter):
        yield from explain(adapter, find_value_faults(adapter))


def judge_bound(
    binding: Binding, base: Part, reads_values: bool, runtime: str | None = None
) -> Iterator[Finding]:
    """Find what only the base shows."""
    reads_values = reads_values and base.has_values
    for finding in explain(binding.adapter, binding.faults, base.label):
        yield finding.with_severity("note") if finding.code in _ONLY_FOR_MERGES else finding
    if binding.faults:
        return
    yield from check_names(binding, base, runtime)
    yield from check_orientation(binding, base)
    yield from check_head(binding, base)
    yield from check_effect(binding, base, reads_values)
    yield from check_vocabulary(binding, base)
    if reads_values:
        yield from check_already_merged(binding, base)
        yield from check_end_token(binding, base)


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
        findings += judge_bound(binding, binding.base, reads_values=adapter.dialect.may_be_merged)
    heed(finding for finding in findings if finding.code not in repairs)
    return [finding for finding in findings if finding.code in repairs]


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
