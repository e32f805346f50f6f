"""Findings about a merged model, whose tensors, config and files are held against the merge's plan."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import eq
from typing import Literal, NamedTuple

from adapterctl.architectures.configs import Config, compare_configs, get_stated_class
from adapterctl.architectures.language.family import fill_in_config
from adapterctl.architectures.language.gguf import TEMPLATE, find_in_header
from adapterctl.architectures.part import Part
from adapterctl.binding.bind import is_head
from adapterctl.binding.loaded_names import list_class_names
from adapterctl.checks.adapter import describe_loss
from adapterctl.compute.audit import Audit, audit, is_rounding_of, is_within, judge_share
from adapterctl.compute.measure import Measure, total
from adapterctl.compute.worker import Worker
from adapterctl.containers.gguf_header import Header
from adapterctl.containers.sidecars import EMBEDDER_FILE, LICENCE_FILE, is_library_file
from adapterctl.dialects.peft.keys import has_role
from adapterctl.errors import Code
from adapterctl.errors.findings import Finding
from adapterctl.models.model import Model
from adapterctl.plan.layouts import GGUF_FILE
from adapterctl.plan.merged_model import MergedPart
from adapterctl.plan.plan import Plan, Step, TensorFile
from adapterctl.plan.tokenizer import END_ID, Tokenizer, holds_tokenizer
from adapterctl.quantization import as_computed
from adapterctl.quantization.codec import QuantizedWeight
from adapterctl.storage.files import has_same_content
from adapterctl.storage.names import MODEL_CARD, MODEL_CONFIG, RECEIPT
from adapterctl.tensors import F32, DType, MemoryTensor, floats, np, views
from adapterctl.text import counted, first_few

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
    "dropped": (Code.HEAD_DROPPED, "it lacks {count} of heads and buffers that its class may not build"),
}
_NOISE_OF_8_BITS, _NOISE_OF_FEWER_BITS = 0.08, 0.5
# Older saves hold buffers that are now computed, and a base may have heads for other tasks.
_OPTIONAL = re.compile(r"(attn\.(masked_)?bias|inv_freq|position_ids|token_type_ids)$|(^|\.)(pooler|cls)\.")


class MergeAudit:
    """Holds any tool's merge against the `steps` of a correct one. `judge` may run on several threads."""

    def __init__(self, steps: Sequence[Step], base: Part, merged: Part) -> None:
        self._base, self._merged = base, merged
        self.steps = [*steps, *self._list_tied_copies(steps)]
        # A conversion to GGUF drops towers, and may keep other tensors under names that are not read.
        unread = [name for name, origin in merged.origins.items() if name == origin.name]
        has_more = len(base.model_types) > 1 or any(not name.startswith("rope_") for name in unread)
        self._has_unread = bool(merged.origins) and not base.origins and has_more
        wanted = {base.memory_name(step.name): step for step in self.steps}
        found = merged.find({name: partial(eq, step.slots[0].shape) for name, step in wanted.items()}).names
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
        """Audit an updated weight. For any other tensor, give the verdict on what is wrong, or None."""
        merged, name, source, merge = self._merged, self._names[step.name] or "", step.source, step.merge
        pieces, stored = merged.assemble(name), merged.stored.get(name, "")
        found = pieces.gather(merged.all_tensors) if pieces else merged.all_tensors.get(stored)
        if found is None and merged.checkpoint.header and source.numel == 1:
            found, source = find_in_header(merged.checkpoint.header, step.name), views.reshape(source, (1,))
        if found is None:
            return self._judge_absent(step)
        noise = self._estimate_noise(name)
        if merge and merge.placements:
            is_alike = found.shape == source.shape
            return audit(merge, as_computed(found), bool(noise)) if is_alike else Audit("altered", None)
        if (origin := merged.origins.get(stored)) and origin.offset:  # The norm was rounded with its offset.
            found, source = origin.stored, origin.restore(source)
        is_kept = is_within(found, source, noise) if noise else is_rounding_of(found, source)
        return None if is_kept else "not saved" if merge else "changed"

    def _judge_absent(self, step: Step) -> str | None:
        if self._has_unread:
            return "unread" if step.merge else None
        is_optional = _OPTIONAL.search(step.name) or self._is_unused(step.name)
        return "dropped" if is_optional and not step.merge else "gone"

    def list_findings(self, results: Mapping[str, Audit | str | None]) -> Iterator[Finding]:
        """Group the `results` of `judge`, which come by the steps' names."""
        label, groups = self._merged.label, defaultdict[str, dict[str, float | None]](dict)
        for name, result in results.items():
            if result is not None:
                verdict, times = (result, None) if isinstance(result, str) else (result.verdict, result.times)
                groups[verdict][name] = times
        _judge_together({name: one for name, one in results.items() if isinstance(one, Audit)}, groups)
        yield from (_describe_group(label, one, groups[one]) for one in _VERDICTS if groups.get(one))
        if leftover := [name for name in self._merged.tensors if has_role(name) or ".base_layer." in name]:
            message = "it still holds peft's layers, whose names transformers does not load"
            yield Finding(Code.NOT_UNLOADED, label, message, leftover, MERGE_AGAIN)
        elif added := self._list_added():
            yield _describe_group(label, "added", dict.fromkeys(added))

    def _list_added(self) -> list[str]:
        merged = self._merged
        used = {stored for name in self._names.values() if name for stored in merged.list_stored(name)}
        is_converted = bool(merged.checkpoint.header) != bool(self._base.checkpoint.header)
        unread = ("rope_", "blk.", "altup_", "per_layer_") if is_converted else ()
        return [n for n in merged.tensors if not (n in used or _OPTIONAL.search(n) or n.startswith(unread))]

    def _estimate_noise(self, name: str) -> float:
        """The relative error that quantizing explains in the weight `name`. It is 0 in floating point."""
        stored = next(iter(self._merged.list_stored(name)), "")
        if not isinstance(tensor := self._merged.all_tensors.get(stored), QuantizedWeight):
            return 0.0
        by_bits = 2 * self._merged.estimate_block_noise(stored)
        return max(_NOISE_OF_8_BITS, by_bits or (0.0 if "8" in tensor.format else _NOISE_OF_FEWER_BITS))

    def _is_unused(self, stored: str) -> bool:
        """Whether this is a head or a layer of the base's class that the merged model's class lacks."""
        before, after = self._base.architecture, self._merged.architecture
        was_head = before.is_token_head(stored) or is_head(stored)
        if after.outline is None:
            return was_head and get_stated_class(self._base.config) != get_stated_class(self._merged.config)
        had_layer = was_head or before.find_layer(before.memory_name(stored)) is not None
        return had_layer and after.find_layer(after.memory_name(stored)) is None


def _judge_together(audits: dict[str, Audit], groups: dict[str, dict[str, float | None]]) -> None:
    """Regroup the tensors by what their sum shows. An update is lost or kept as a whole."""
    if audits and all(one.verdict == "undecided" and one.times is None for one in audits.values()):
        groups["absent"] = groups.pop("undecided")  # Nothing at all was stored.
        return
    noisy = {n: one for n, one in audits.items() if one.verdict == "undecided" and one.times is not None}
    verdicts = {judge_share(share) for share in _add_up(noisy).shares.values() if share.size}
    if noisy and verdicts != {"undecided"} and verdicts != {"once", "undecided"}:
        moved = {name: groups["undecided"].pop(name) for name in noisy}
        if wrong := sorted(verdicts - {"once", "undecided"}):
            groups[wrong[0]] |= moved
            return
    plausible = {name: one for name, one in audits.items() if one.verdict in ("once", "lost", "undecided")}
    if not _add_up(plausible).is_lost:
        groups.pop("lost", None)
    elif "lost" not in groups:
        groups["lost"] = dict.fromkeys(plausible)


def _add_up(audits: Mapping[str, Audit]) -> Measure:
    return total(Measure(shares=one.shares) for one in audits.values())


def _describe_group(label: str, verdict: str, group: Mapping[str, float | None]) -> Finding:
    code, message = _VERDICTS[verdict]
    scales = [times for times in group.values() if times is not None]
    scale = f", typically {statistics.median(scales):.3g} times" if scales else ""
    details = [
        name + (f" ({times:.3g} times)" if verdict in ("scaled", "lost") and times is not None else "")
        for name, times in group.items()
    ]
    text = message.format(count=counted(len(group), "tensor"), scale=scale)
    return Finding(code, label, text, details, MERGE_AGAIN if code.severity == "error" else None)


# Another processor adds in another order, which moves a few values to the next level.
_MOVED_CODES = 1e-3


class Replayed(NamedTuple):
    name: str
    match: Literal["same", "close", "different", "unknown"]
    """It is `unknown` for a tensor that is gone or of another type."""
    measure: Measure | None = None


class Replay:
    """Holds a merge of ours against the very bytes of its plan. `compare` may run on several threads."""

    def __init__(self, plan: Plan, merged: Model) -> None:
        self._plan, self._merged, self.steps = plan, merged, list(plan.steps())
        self.results: list[Replayed] = []
        """What `compare` gave for each step. It is empty if the model is not taken for our output."""
        self._stored = {p.folder + name: t for p in merged.parts for name, t in p.checkpoint.stored.items()}
        files = plan.tensor_files.items()
        self._folders = {id(step): path[: path.rfind("/") + 1] for path, file in files for step in file.steps}

    def compare(self, step: Step) -> Replayed:
        stored, worker, is_same = [], Worker(), True
        for slot in step.slots:
            tensor = self._stored.get(self._folders[id(step)] + slot.name)
            if tensor is None or (tensor.dtype, tensor.shape) != (slot.dtype, slot.shape):
                return Replayed(step.name, "unknown")
            stored.append(tensor)
        for number, offset, data in worker.compute_pieces(step):
            planned, tensor = bytes(data), stored[number]
            if planned != (held := bytes(tensor.read(offset, len(planned)))):
                is_same = False
                if not (step.merge and _is_close(planned, held, tensor.dtype, bool(step.merge.placements))):
                    return Replayed(step.name, "different")
        return Replayed(step.name, "same" if is_same else "close", worker.measures.get(step.name))

    @property
    def is_as_written(self) -> bool:
        """Whether it is still our output. A model may be converted or saved again beside its receipt."""
        return bool(self.results) and sum(one.match == "unknown" for one in self.results) <= 1

    def list_added(self) -> list[str]:
        """List the tensors that the plan would not write into the parts that it writes."""
        planned = {self._folders[id(step)] + slot.name for step in self.steps for slot in step.slots}
        folders = tuple(set(self._folders.values()))
        return [name for name in self._stored if name.startswith(folders) and name not in planned]

    def explain(self) -> Iterator[Finding]:
        """Name the changes that are too small for an audit of another tool's merge to object to."""
        changed, gone = ([r.name for r in self.results if r.match == m] for m in ("different", "unknown"))
        missed = {"gone": gone, "added": self.list_added()} if self.is_as_written else {}
        for verdict, names in ({"edited": changed} if changed else missed).items():
            if names:
                yield _describe_group(self._merged.label, verdict, dict.fromkeys(names))

    def check_files(self) -> Iterator[Finding]:
        """Compare all that a loader reads besides the tensors and the configs of the merged parts."""
        plan, label, folder = self._plan, self._merged.label, self._merged.folder
        lost, changed = [], list(self._compare_entries())
        if folder and not plan.single_file:
            configs = {own + MODEL_CONFIG for own in self._folders.values()}
            for name, file in plan.files.items():
                if isinstance(file, TensorFile) or name in configs or not _is_loaded(name):
                    continue
                if not folder.has(name):
                    lost.append(name)
                elif not has_same_content(folder.file(name), file):
                    changed.append(name)
            added = (name for name in folder.files() if name not in plan.files and is_library_file(name))
            changed += [f"{name} was added" for name in added if _is_loaded(name)]
        if lost:
            message = f"it lacks {counted(len(lost), 'file')} that the merge wrote"
            yield Finding(Code.SIDE_FILE_LOST, label, message, lost, MERGE_AGAIN)
        if changed:
            message = "some of its settings or files are not those that the merge wrote"
            yield Finding(Code.SIDE_FILE_CHANGED, label, message, changed, MERGE_AGAIN)

    def _compare_entries(self) -> Iterator[str]:
        header, file = self._merged.parts[0].checkpoint.header, self._plan.tensor_files.get(GGUF_FILE)
        if header and file:
            for key in {**file.metadata, **header.entries}:
                is_read = key.startswith((f"{header.architecture}.", "tokenizer.", "xielu."))
                if is_read and file.metadata.get(key) != header.entries.get(key):
                    yield key


def judge_replayed(label: str, measures: Sequence[tuple[str, Measure]]) -> Iterator[Finding]:
    """Say what rounding lost in a model whose bytes are all as planned."""
    if lost := [share for share in total(one for _, one in measures).shares.values() if share.is_lost]:
        message = f"rounding {describe_loss(min(share.survived for share in lost))} the update"
        details = [f"{name} ({one.survived:.3g} times)" for name, one in measures if one.is_lost]
        yield Finding(Code.UPDATE_LOST, label, message, details, MERGE_AGAIN)


def _is_close(planned: bytes, held: bytes, dtype: DType, is_sum: bool) -> bool:
    if not dtype.is_float:
        moved = np.count_nonzero(np.frombuffer(planned, np.uint8) != np.frombuffer(held, np.uint8))
        return is_sum and bool(moved <= _MOVED_CODES * len(planned))
    shape = (len(planned) * 8 // dtype.bits,)
    right, found = (floats.read_floats(MemoryTensor(dtype, shape, data)) for data in (planned, held))
    return bool(np.allclose(found, right, 2**-7 if dtype.bits == 16 else 1e-5, 1e-5 * np.abs(right).max()))


def _is_loaded(name: str) -> bool:
    return name not in (MODEL_CARD, RECEIPT) and ".index." not in name and not LICENCE_FILE.fullmatch(name)


# These say who saved a config, and in what type its parts were.
_SIGNATURES = re.compile(r"transformers_version|_name_or_path|_diffusers_version|.+\.(torch_)?dtype")
# Other tools leave these as training or the base had them. The tensors show for themselves how they are
# stored, and the ids are checked against the tokenizer.
_LEFT_TO_TOOLS = re.compile(
    _SIGNATURES.pattern + r"|(torch_|_pre_quantization_)?dtype|(quantization|compression)_config|quantization"
    r"|.+\.architectures|id2label|label2id|problem_type|use_cache|auto_map|gradient_checkpointing|pretraining_tp"
    r"|(pad|bos|eos)_token_id"
)


def check_merged_config(expected: Config, part: MergedPart, merged: Part, is_ours: bool) -> Iterator[Finding]:
    """Compare every field. Defaults are filled in, so that another release's spelling is no change."""
    found, ignored = merged.config, _SIGNATURES if is_ours else _LEFT_TO_TOOLS
    if not expected or merged.checkpoint.header or not merged.checkpoint.owns_folder:
        return
    is_quantized = any(one.dtype.bits != 16 and one.dtype != F32 for one in merged.tensors.values())
    if not found:
        yield Finding(Code.SIDE_FILE_LOST, merged.label, f"it has no {MODEL_CONFIG}", hint=MERGE_AGAIN)
        return
    if found.get("quantization_config") and not (expected.get("quantization_config") or is_quantized):
        message = f"its {MODEL_CONFIG} has a quantization_config, and none of its tensors is quantized"
        yield Finding(Code.STALE_CONFIG, merged.label, message, hint=MERGE_AGAIN)
        return
    # Another tool names the class that it loaded, which may be any that the adapters fit.
    fitting = {name for adapter in part.adapters for name in list_class_names(part.base, adapter)}
    if not is_ours and (get_stated_class(found) in fitting or not get_stated_class(expected)):
        expected = expected | {"architectures": found.get("architectures")}
    if any(compare_configs(expected, found, ignored)):
        filled = fill_in_config(expected), fill_in_config(found)
        changes = compare_configs(*filled, ignored, None if is_ours else {})
        if stale := [f"{field} should be {right}" for field, right, _ in changes]:
            message = f"its {MODEL_CONFIG} is not the one that these tensors need"
            yield Finding(Code.STALE_CONFIG, merged.label, message, stale, MERGE_AGAIN)


def check_side_files(plan: Plan, base: Part, merged: Part) -> Iterator[Finding]:
    """Compare what the files say, however they spell it. A lone file has nothing beside it to judge."""
    right, header = Tokenizer(plan.files), merged.checkpoint.header
    if header:
        yield from _object_to_tokenizer(merged, _compare_gguf_tokenizer(plan, right, header))
    if not merged.checkpoint.owns_folder or header or plan.single_file:
        return
    found, before = Tokenizer.of_model(merged.checkpoint), Tokenizer.of_model(base.checkpoint)
    # Without a tokenizer of its own, the model is used with the base's.
    used = found if holds_tokenizer(found.files) else before
    yield from _object_to_tokenizer(merged, _compare_tokenizers(right, used))
    if merged.config:
        yield from list(_check_token_ids(right, before, found, merged)) or _check_stop(right, found, merged)
    layers = (name for name in plan.files if EMBEDDER_FILE.fullmatch(name) and name not in found.files)
    if lost := [name for name in layers if plan.carried.get(name) != name]:
        message = "it lacks files from which sentence-transformers builds the adapter's model"
        yield Finding(Code.SIDE_FILE_LOST, merged.label, message, lost, MERGE_AGAIN)


def _object_to_tokenizer(merged: Part, differences: Iterable[str]) -> Iterator[Finding]:
    if details := list(differences):
        message = "it lacks the tokenizer that the adapter was trained with"
        yield Finding(Code.WRONG_TOKENIZER, merged.label, message, details, MERGE_AGAIN)


def _compare_gguf_tokenizer(plan: Plan, right: Tokenizer, header: Header) -> Iterator[str]:
    tokens = header.get("tokenizer.ggml.tokens", list) if right.added_tokens else None
    for text, number in right.added_tokens.items():
        # Converters write a space of SentencePiece's as a plain one.
        if tokens and text.strip() and tokens[number : number + 1] not in ([text], [text.replace("▁", " ")]):
            yield f"{text} should be token {number}"
    planned = plan.tensor_files.get(GGUF_FILE)
    template = Header(dict(planned.metadata), {}).get(TEMPLATE, str) if planned else right.template
    if template and (header.get(TEMPLATE, str) or "").replace("\r\n", "\n").strip() != template.strip():
        yield "its chat template is another" if TEMPLATE in header.entries else "it has no chat template"


def _compare_tokenizers(right: Tokenizer, found: Tokenizer) -> Iterator[str]:
    moved = (pair for pair in right.ids.items() if found.ids and found.ids.get(pair[0]) != pair[1])
    yield from first_few([f"{text} should be token {number}" for text, number in moved], 20)
    if (end := right.special_tokens.get(END_ID)) and found.special_tokens.get(END_ID, end) != end:
        yield f"its end token should be {end}"
    if right.template and found.template != right.template:
        yield "its chat template is another" if found.template else "it has no chat template"


def _check_token_ids(right: Tokenizer, old: Tokenizer, found: Tokenizer, merged: Part) -> Iterator[Finding]:
    for field, number in sorted(right.special_ids.items() - old.special_ids.items()):
        stated = found.find_stated_ids(field, merged.config)
        if number in stated or not (stated or field == END_ID):
            continue
        token = f"the adapter's {right.special_tokens[field]} (id {number})"
        message = f"it does not stop at {token}, because {field} is {stated}"
        if field != END_ID:
            message = f"{field} is {stated[0]}, and not {token}"
        finding = Finding(Code.STALE_TOKEN_ID, merged.label, message, hint=MERGE_AGAIN)
        yield finding if field == END_ID else finding.with_severity("warning")


def _check_stop(right: Tokenizer, found: Tokenizer, merged: Part) -> Iterator[Finding]:
    """A model that generates must stop at its tokenizer's end token, or else at any that the base does."""
    planned = right.find_stated_ids(END_ID, right.read_json(MODEL_CONFIG))
    stated = found.find_stated_ids(END_ID, merged.config)
    ends = [number for number in planned if number == right.special_ids.get(END_ID)] or planned
    generates = merged.architecture.find_layer(f"{merged.architecture.head}.weight") is not None
    if ends and generates and set(ends).isdisjoint(stated):
        message = f"it does not stop at token {ends[0]}, because {END_ID} is {stated}"
        yield Finding(Code.STALE_TOKEN_ID, merged.label, message, hint=MERGE_AGAIN)
