"""`--scale GLOB=W`: a weight for some of an adapter's modules."""

from __future__ import annotations

import fnmatch
import math
from collections.abc import Iterable, Mapping

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.selection import list_glob_names
from adapterctl.adapters.update import Update
from adapterctl.errors import Code, InputError, UnsupportedError, UsageError

Scales = str | Iterable[str] | Mapping[str, float] | None

_NOT_ITS_EFFECT = (Code.RESIDUAL_BASE, Code.NO_FORMULA, Code.NOT_MERGEABLE)


class Reweighting:
    """Where several globs match a module, the last one counts."""

    def __init__(self, scales: Scales = None) -> None:
        if isinstance(scales, Mapping):
            scales = [f"{glob}={weight}" for glob, weight in scales.items()]
        self.weights = [
            _parse_scale(text) for text in ([scales] if isinstance(scales, str) else scales or ())
        ]
        self._used: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self.weights)

    def apply(self, adapter: Adapter) -> None:
        weights = {module: self._find_weight(module, update) for module, update in adapter.updates.items()}
        changed = {module: weight for module, weight in weights.items() if weight != 1}
        is_opaque = any(fault.code in _NOT_ITS_EFFECT for fault in adapter.faults)
        scaled = {
            module: update
            for module, weight in changed.items()
            if not is_opaque and (update := adapter.updates[module].reweight(weight))
        }
        if fixed := [f"{name} ({adapter.updates[name].label})" for name in changed if name not in scaled]:
            raise UnsupportedError(
                f"{adapter.label}: --scale matches updates that depend on the base's values",
                code=Code.NOT_ADDITIVE,
                details=fixed,
                hint="Select them with --include, and merge them with a weight, as in ADAPTER:0.5.",
            )
        if scaled:
            adapter.updates |= scaled
            adapter.configured_modules = frozenset()  # Its files no longer say what it does.

    def require_all_used(self) -> None:
        if unused := [f"--scale {glob}" for glob, _ in self.weights if glob not in self._used]:
            raise InputError(
                "a pattern matches no update",
                code=Code.UNUSED_PATTERN,
                details=unused,
                hint="A glob must match a whole key or module name, as in '*blocks.3.*'. "
                "`adapterctl inspect` lists the modules.",
            )

    def _find_weight(self, module: str, update: Update) -> float:
        names = list_glob_names(update.sources, module)
        found = 1.0
        for glob, weight in self.weights:
            if any(fnmatch.fnmatchcase(name, glob) for name in names):
                self._used.add(glob)
                found = weight
        return found


def _parse_scale(text: str) -> tuple[str, float]:
    glob, _, number = text.rpartition("=")
    try:
        weight = float(number)
    except ValueError:
        weight = math.nan
    if not glob or not math.isfinite(weight):
        raise UsageError(f"--scale {text} is not a glob and a weight", hint="Write it as '*blocks.3.*=0.5'.")
    return glob, weight
