"""Findings about a model that should hold an adapter's update exactly once."""

from __future__ import annotations

import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from adapterctl.architectures.part import Part
from adapterctl.binding.bind import HEADS
from adapterctl.compute.audit import Audit, audit, is_rounding_of, is_within, judge_share
from adapterctl.compute.measure import Measure, Share, total
from adapterctl.dialects.peft.keys import has_role
from adapterctl.errors import Code
from adapterctl.errors.findings import Finding
from adapterctl.plan.plan import Step
from adapterctl.quantization import as_computed
from adapterctl.quantization.codec import QuantizedWeight
from adapterctl.tensors.ref import TensorRef
from adapterctl.text import counted

MERGE_AGAIN = "Merge again from the original base, with `adapterctl merge`."
_VERDICTS: dict[str, tuple[Code, str]] = {
    "absent": (Code.UPDATE_ABSENT, "the update is missing from {count}"),
    "twice": (Code.UPDATE_TWICE, "the update was added twice to {count}"),
    "scaled": (Code.UPDATE_SCALED, "the update is in {count} at another scale{scale}"),
    "altered": (Code.UPDATE_ALTERED, "the update is in {count} along with other changes"),
    "lost": (Code.UPDATE_LOST, "rounding has left only a part of the update in {count}{scale}"),
    "undecided": (
        Code.UPDATE_UNDECIDED,
        "the update is zero, or too small to tell from rounding, in {count}",
    ),
    "not saved": (Code.SAVED_TENSOR_ABSENT, "it does not hold the adapter's own values for {count}"),
    "changed": (Code.UNTOUCHED_CHANGED, "{count} that no adapter touches differ from the base's"),
    "gone": (Code.TENSOR_LOST, "it lacks {count} of the base"),
    "added": (Code.TENSOR_ADDED, "it holds {count} that the merge would not write"),
    "edited": (Code.UPDATE_ALTERED, "{count} changed after the merge"),
    "unread": (Code.NOT_CHECKED, "adapterctl does not know where llama.cpp keeps {count} that should change"),
    "dropped": (
        Code.HEAD_DROPPED,
        "it lacks {count} of heads and buffers that its class may not build",
    ),
}
_NOISE_OF_8_BITS, _NOISE_OF_FEWER_BITS = 0.08, 0.5
# Older saves hold buffers that are now computed, and a base may have heads for other tasks.
_OPTIONAL = re.compile(r"(attn\.(masked_)?bias|inv_freq|position_ids|token_type_ids)$|(^|\.)(pooler|cls)\.")


class MergeAudit:
    """`steps` say what a correct merge is. `judge` may run on several threads."""

    def __init__(self, steps: Sequence[Step], base: Part, merged: Part) -> None:
        self._base, self._merged = base, merged
        self.steps = [*steps, *self._list_tied_copies(steps)]
        # A conversion to GGUF drops towers, and may keep other tensors under names that are not read.
        unread = [name for name, origin in merged.origins.items() if name == origin.name]
        has_more = len(base.model_types) > 1 or any(not name.startswith("rope_") for name in unread)
        self._has_unread = bool(merged.origins) and not base.origins and has_more
        wanted = {base.memory_name(step.name): step for step in self.steps}
        found = merged.find({name: _has_shape(step) for name, step in wanted.items()}).names
        self._names = {step.name: found.get(name) for name, step in wanted.items()}

    def _list_tied_copies(self, steps: Sequence[Step]) -> Iterator[Step]:
        """A tied tensor that the merged model stores by itself must hold what its tie does."""
        by_name = {step.name: step for step in steps}
        for tie in self._base.ties:
            for member in tie.members:
                stored = self._merged.stored.get(self._base.memory_name(member))
                if member not in by_name and stored in self._merged.tensors and tie.members[0] in by_name:
                    step = by_name[tie.members[0]]
                    yield replace(step, slots=(step.slots[0]._replace(name=member),))

    def judge(self, step: Step) -> Audit | str | None:
        """An updated weight's audit. For other tensors, what is wrong, if anything."""
        name, source, merge = self._names[step.name], step.source, step.merge
        found = None if name is None else self._find_tensor(name)
        if (name is None or found is None) and self._has_unread:
            return "unread" if merge else None
        if name is None or found is None:
            optional = _OPTIONAL.search(step.name) or self._is_unused(step.name)
            return "dropped" if optional and not merge else "gone"
        if merge and merge.placements:
            if found.shape != source.shape:
                return Audit("altered", None)
            return audit(merge, as_computed(found), bool(self._estimate_noise(name)))
        origin = self._merged.origins.get(self._merged.stored.get(name, ""))
        if origin and origin.offset:  # The norm was rounded with its offset.
            found, source = origin.stored, origin.restore(source)
        if (
            is_within(found, source, noise)
            if (noise := self._estimate_noise(name))
            else is_rounding_of(found, source)
        ):
            return None
        return "not saved" if merge else "changed"

    def list_findings(self, results: Sequence[Audit | str | None]) -> Iterator[Finding]:
        label, steps = self._merged.label, self.steps
        groups: dict[str, dict[str, float | None]] = defaultdict(dict)
        for step, result in zip(steps, results, strict=True):
            if result is not None:
                verdict, times = (result, None) if isinstance(result, str) else (result.verdict, result.times)
                groups[verdict][step.name] = times
        audits = {s.name: r for s, r in zip(steps, results, strict=True) if isinstance(r, Audit)}
        _judge_together(audits, groups)
        yield from (
            describe_group(label, verdict, groups[verdict]) for verdict in _VERDICTS if groups.get(verdict)
        )
        added = self._list_added()
        if leftover := [name for name in self._merged.tensors if has_role(name) or ".base_layer." in name]:
            message = "it still holds peft's layers, whose names transformers does not load"
            yield Finding(Code.NOT_UNLOADED, label, message, leftover, MERGE_AGAIN)
        elif added:
            yield describe_group(label, "added", dict.fromkeys(added))

    def _list_added(self) -> list[str]:
        merged = self._merged
        used = {stored for name in self._names.values() if name for stored in merged.list_stored(name)}
        is_converted = bool(merged.checkpoint.header) != bool(self._base.checkpoint.header)
        return [
            name
            for name in merged.tensors
            if name not in used and not _OPTIONAL.search(name)
            if not (is_converted and name.startswith(("rope_", "blk.", "altup_", "per_layer_")))
        ]

    def _estimate_noise(self, name: str) -> float:
        """The relative error that quantizing explains in the weight `name`. It is 0 in floating point."""
        stored = self._merged.list_stored(name)[0]
        if not isinstance(tensor := self._merged.all_tensors[stored], QuantizedWeight):
            return 0.0
        by_bits = 2 * self._merged.estimate_block_noise(stored)
        return max(_NOISE_OF_8_BITS, by_bits or (0.0 if "8" in tensor.format else _NOISE_OF_FEWER_BITS))

    def _is_unused(self, stored: str) -> bool:
        """Whether this is a head or a layer of the base's class that the merged model's class lacks."""
        base, merged = self._base, self._merged
        before, after = base.architecture, merged.architecture
        is_head = before.is_token_head(stored) or stored.partition(".")[0] in HEADS
        if after.outline is None:
            return is_head and base.config.get("architectures") != merged.config.get("architectures")
        had_layer = is_head or before.find_layer(before.memory_name(stored)) is not None
        return had_layer and after.find_layer(after.memory_name(stored)) is None

    def _find_tensor(self, name: str) -> TensorRef | None:
        merged = self._merged
        if pieces := merged.assemble(name):
            return pieces.gather(merged.all_tensors)
        return merged.all_tensors.get(merged.stored.get(name, ""))


def _judge_together(audits: dict[str, Audit], groups: dict[str, dict[str, float | None]]) -> None:
    """Regroups the tensors by what their sum shows. An update is lost or kept as a whole."""
    if audits and all(one.verdict == "undecided" and one.times is None for one in audits.values()):
        groups["absent"] = groups.pop("undecided")  # Nothing at all was stored.
        return
    noisy = {
        name: one for name, one in audits.items() if one.verdict == "undecided" and one.times is not None
    }
    verdicts = {judge_share(share) for share in _sum_shares(noisy.values()) if share.size}
    if noisy and verdicts != {"undecided"} and verdicts != {"once", "undecided"}:
        moved = {name: groups["undecided"].pop(name) for name in noisy}
        if wrong := sorted(verdicts - {"once", "undecided"}):
            groups[wrong[0]] |= moved
            return
    plausible = {name: one for name, one in audits.items() if one.verdict in ("once", "lost", "undecided")}
    if not any(share.is_lost for share in _sum_shares(plausible.values())):
        groups.pop("lost", None)
    elif "lost" not in groups:
        groups["lost"] = dict.fromkeys(plausible)


def _sum_shares(audits: Iterable[Audit]) -> list[Share]:
    return list(total(Measure(shares=one.shares) for one in audits).shares.values())


def _has_shape(step: Step) -> Callable[[tuple[int, ...]], bool]:
    return lambda shape: shape == step.slots[0].shape


def describe_group(label: str, verdict: str, group: Mapping[str, float | None]) -> Finding:
    code, message = _VERDICTS[verdict]
    scales = [times for times in group.values() if times is not None]
    scale = f", typically {statistics.median(scales):.3g} times" if scales else ""
    details = [
        name + (f" ({times:.3g} times)" if verdict in ("scaled", "lost") and times is not None else "")
        for name, times in group.items()
    ]
    text = message.format(count=counted(len(group), "tensor"), scale=scale)
    return Finding(code, label, text, details, MERGE_AGAIN if code.severity == "error" else None)
