"""Findings about a model that should hold an adapter's update exactly once."""

from __future__ import annotations

import json
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from adapterctl.architectures.configs import text_configs
from adapterctl.architectures.language.experts import experts_of, part_for
from adapterctl.architectures.part import Part
from adapterctl.binding.bind import HEADS, Binding
from adapterctl.binding.lookup import Lookup
from adapterctl.compute.audit import Audit, audit, is_rounding_of, judge_share
from adapterctl.compute.measure import Measure, Share, total
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.loader_files import EMBEDDER_FILE, TOKENIZER_FILE
from adapterctl.containers.sidecars import list_adapter_sidecars, list_model_sidecars
from adapterctl.dialects.peft.keys import has_role
from adapterctl.errors import Code
from adapterctl.errors.findings import Finding
from adapterctl.plan.plan import Plan
from adapterctl.plan.side_files import carry_into_model, carry_model
from adapterctl.plan.steps import Merge, Step
from adapterctl.plan.tokenizer import END_ID, GENERATION_CONFIG, Tokenizer, find_stated_ids
from adapterctl.quantization import as_computed, list_formats
from adapterctl.quantization.decoding import QuantizedWeight
from adapterctl.tensors import views
from adapterctl.tensors.dtypes import F32
from adapterctl.tensors.ref import TensorRef
from adapterctl.text import counted

_AGAIN = "Merge again from the original base, with `adapterctl merge`."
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
    "dropped": (
        Code.HEAD_DROPPED,
        "it lacks {count} of heads and buffers that its class may not build",
    ),
}
# Older saves hold buffers that are now computed, and a base may have heads for other tasks.
_OPTIONAL = re.compile(r"(attn\.(masked_)?bias|inv_freq|position_ids|token_type_ids)$|(^|\.)(pooler|cls)\.")


class MergeAudit:
    """`steps` say what a correct merge is. `judge` may run on several threads."""

    def __init__(self, steps: Sequence[Step], base: Lookup, merged: Lookup) -> None:
        self._base, self._merged = base, merged
        self._is_quantized = bool(list_formats(merged.base))
        wanted = {base.memory_name(step.name): step for step in steps}
        found = merged.find({name: _has_shape(step) for name, step in wanted.items()}).names
        self._names = {step.name: found.get(name) for name, step in wanted.items()}

    def judge(self, step: Step) -> Audit | str | None:
        """An updated weight's audit. For other tensors, what is wrong, if anything."""
        name, source, merge = self._names[step.name], step.source, step.merge
        found = None if name is None else self._find_tensor(name)
        if found is None:
            optional = (
                _OPTIONAL.search(step.name)
                or step.name.partition(".")[0] in HEADS
                or self._is_unused(step.name)
            )
            return "dropped" if optional and not merge else "gone"
        if merge and merge.placements:
            if found.shape != source.shape:
                return Audit("altered", None)
            is_packed = (
                isinstance(found, QuantizedWeight) if name in self._merged.stored else self._is_quantized
            )
            return audit(merge, as_computed(found), is_packed)
        origin = self._merged.base.origins.get(self._merged.stored.get(name or "", ""))
        if origin and origin.offset:  # The norm was rounded with its offset.
            found, source = origin.stored, origin.restore(source)
        if (self._is_quantized and found.spans() is None) or is_rounding_of(found, source):
            return None
        return "not saved" if merge else "changed"

    def findings(self, steps: Sequence[Step], results: Sequence[Audit | str | None]) -> list[Finding]:
        label = self._merged.base.label
        groups: dict[str, dict[str, float | None]] = defaultdict(dict)
        for step, result in zip(steps, results, strict=True):
            if result is not None:
                verdict, times = (result, None) if isinstance(result, str) else (result.verdict, result.times)
                groups[verdict][step.name] = times
        audits = {s.name: r for s, r in zip(steps, results, strict=True) if isinstance(r, Audit)}
        _judge_together(audits, groups)
        findings = []
        for verdict, (code, message) in _VERDICTS.items():
            if group := groups.get(verdict):
                scales = [times for times in group.values() if times is not None]
                scale = f", typically {statistics.median(scales):.3g} times" if scales else ""
                details = [
                    name
                    + (f" ({times:.3g} times)" if verdict in ("scaled", "lost") and times is not None else "")
                    for name, times in group.items()
                ]
                text = message.format(count=counted(len(group), "tensor"), scale=scale)
                findings.append(
                    Finding(code, label, text, details, _AGAIN if code.severity == "error" else None)
                )
        if leftover := [
            name for name in self._merged.base.tensors if has_role(name) or ".base_layer." in name
        ]:
            message = "it still holds peft's layers, whose names transformers does not load"
            findings.append(Finding(Code.NOT_UNLOADED, label, message, leftover, _AGAIN))
        return findings

    def _is_unused(self, stored: str) -> bool:
        """Whether the base's class has this layer, and the merged model's class does not."""
        before, after = self._base.base.architecture, self._merged.base.architecture
        if before.is_token_head(stored):
            return True
        had_layer = before.find_layer(before.memory_name(stored)) is not None
        return had_layer and after.outline is not None and after.find_layer(after.memory_name(stored)) is None

    def _find_tensor(self, name: str) -> TensorRef | None:
        merged = self._merged
        if name in merged.stored:
            return merged.tensors[merged.stored[name]]
        if part := part_for(name, merged.stored_shape):
            whole = merged.tensors[merged.stored[part.tensor]]
            return views.window(whole, whole.numel // part.part[1] * part.part[0], part.shape)
        separate = [
            merged.tensors[merged.stored[n]] for names in experts_of(name, merged.stored_shape) for n in names
        ]
        return views.reshape(views.join(separate), merged.shape(name) or ()) if separate else None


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


def check_merged_config(expected: dict[str, Any], base: Part, merged: Part) -> list[Finding]:
    """The fields that the merge had to change for its tensors to load."""
    stale = [
        f"{field} should be {json.dumps(right[field])}"
        for old, right, found in zip(*map(text_configs, (base.config, expected, merged.config)), strict=False)
        for field in ("vocab_size", "tie_word_embeddings")
        if right.get(field) != old.get(field)
        and merged.config
        and found.get(field, right[field]) != right[field]
    ]
    message = "its config.json does not describe its tensors"
    return [Finding(Code.STALE_CONFIG, merged.label, message, stale, _AGAIN)] if stale else []


def check_side_files(adapters: Sequence[Checkpoint], base: Part, merged: Part) -> Iterator[Finding]:
    """Only what the adapters change is asked for. A lone file has nothing beside it to judge."""
    brought = [
        name for adapter in adapters for name in list_adapter_sidecars(adapter, stays_adapter=False).files
    ]
    if not brought or not merged.checkpoint.owns_folder:
        return
    plan = Plan([*adapters, base.checkpoint])
    carry_model(plan, base.checkpoint)
    old = Tokenizer(plan.files)
    carry_into_model(plan, adapters, {})
    files = list_model_sidecars(merged.checkpoint).files
    right, found = Tokenizer(plan.files), Tokenizer(files)
    # Without a tokenizer of its own, the model is used with the base's.
    used = found if any(map(TOKENIZER_FILE.fullmatch, files)) else old
    if differences := list(_compare_tokenizers(right, used)):
        message = "it lacks the tokenizer that the adapter was trained with"
        yield Finding(Code.WRONG_TOKENIZER, merged.label, message, differences, _AGAIN)
    if merged.config:
        yield from _check_token_ids(right, old, found, merged)
    if lost := [name for name in brought if EMBEDDER_FILE.fullmatch(name) and name not in files]:
        message = "it lacks files from which sentence-transformers builds the adapter's model"
        yield Finding(Code.SIDE_FILE_LOST, merged.label, message, lost, _AGAIN)


def _compare_tokenizers(right: Tokenizer, found: Tokenizer) -> Iterator[str]:
    for text, number in right.added_tokens.items():
        if found.ids and found.ids.get(text) != number:
            yield f"{text} should be token {number}"
    if (end := right.special_tokens.get(END_ID)) and found.special_tokens.get(END_ID, end) != end:
        yield f"its end token should be {end}"
    if right.template and found.template != right.template:
        yield "its chat template is another" if found.template else "it has no chat template"


def _check_token_ids(right: Tokenizer, old: Tokenizer, found: Tokenizer, merged: Part) -> Iterator[Finding]:
    for field, number in sorted(right.special_ids.items() - old.special_ids.items()):
        stated = find_stated_ids(field, merged.config, found.read_json(GENERATION_CONFIG))
        if number in stated or not (stated or field == END_ID):
            continue
        token = f"the adapter's {right.special_tokens[field]} (id {number})"
        if field == END_ID:
            message = f"it does not stop at {token}, because {field} is {stated}"
            yield Finding(Code.STALE_TOKEN_ID, merged.label, message, hint=_AGAIN)
        else:
            message = f"{field} is {stated[0]}, and not {token}"
            yield Finding(Code.STALE_TOKEN_ID, merged.label, message, hint=_AGAIN).with_severity("warning")


def check_already_merged(binding: Binding, lookup: Lookup) -> list[Finding]:
    """loralib adds the update to the weights in `eval()`, and keeps the factors beside them."""
    adapter = binding.adapter
    if not adapter.dialect.may_be_merged:
        return []
    if lookup.base.checkpoint.folder is adapter.checkpoint.folder:
        return [warn_maybe_merged(adapter.label)]
    held = [
        name
        for name, placement in binding.placements
        if name in binding.saved
        and name in lookup.tensors
        and lookup.tensors[name].shape == (found := binding.saved[name].tensor).shape
        if audit(Merge(lookup.tensors[name], (placement,), F32), found).verdict not in ("absent", "undecided")
    ]
    if not held:
        return []
    message = f"{counted(len(held), 'weight')} in it already hold the update, and would get it twice"
    hint = "`adapterctl extract` writes the factors alone, which then apply to the original base."
    return [Finding(Code.ALREADY_MERGED, adapter.label, message, held, hint)]


def warn_maybe_merged(label: str) -> Finding:
    return Finding(
        Code.MAYBE_MERGED,
        label,
        "loralib's weights already hold the update if the model was saved after eval()",
        hint="Pass the original model with --base to find out.",
    )


def _has_shape(step: Step) -> Callable[[tuple[int, ...]], bool]:
    return lambda shape: shape == step.slots[0].shape
