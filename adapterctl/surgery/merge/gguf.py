"""A merge as a GGUF file: its steps in llama.cpp's names, layout and types, and its header's entries."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from adapterctl.adapters.kinds.wrappers import Stacked
from adapterctl.adapters.update import Lora, Update
from adapterctl.architectures.language.gguf import (
    EMBEDDING,
    HEAD,
    TEMPLATE,
    USE_CONVERTER,
    Origin,
    can_have_head,
    reorder,
)
from adapterctl.architectures.part import Part
from adapterctl.binding.bind import Placement, can_scatter
from adapterctl.containers.checkpoint import Checkpoint, Slot
from adapterctl.containers.gguf import count_values
from adapterctl.containers.gguf_header import (
    FLOAT32,
    INT32,
    ORIGINAL_SHAPE,
    STRING,
    Entry,
    Header,
    make_array,
    make_entry,
)
from adapterctl.containers.sidecars import (
    TEMPLATE_FILE,
    TOKENIZER_FILE,
    list_adapter_sidecars,
    list_tokenizer_files,
)
from adapterctl.errors import Code, InputError, UnsupportedError, UsageError
from adapterctl.errors.findings import doubt, note
from adapterctl.models.model import find_own_base
from adapterctl.plan.layouts import write_gguf
from adapterctl.plan.merged_model import MergedPart
from adapterctl.plan.plan import NEAREST, Merge, Plan, RoundingRule, Step, copy_step
from adapterctl.plan.side_files import leave_out_adapter
from adapterctl.plan.tokenizer import END_ID, Tokenizer, doubt_clashes, rebase_tokenizer
from adapterctl.quantization.codecs.gguf import (
    MIXTURES,
    PLAIN_TYPES,
    SAME,
    BlockEncoder,
    choose_mixture,
    require_encoder,
)
from adapterctl.storage.files import Folder
from adapterctl.surgery.merge.settings import MergeSettings
from adapterctl.tensors import F16, F32, DType, Shape, TensorRef, floats, ggml, np, views
from adapterctl.text import counted, first_few

# llama.cpp computes with these only in floating point, or keeps them so for their weight in the result.
_KEPT_WIDE = re.compile(
    r"ffn_gate_inp|norm|conv|altup|laurel|per_layer_model_proj|pos(ition)?_embd|token_types|time_mix|rel_b"
)


def write_merged_gguf(plan: Plan, model: MergedPart, header: Header, settings: MergeSettings) -> None:
    base = model.base
    tensors, entries = _list_tensors(model, header), dict(header.entries)
    _require_alone(tensors, base, header)
    if base.origins:
        table = next(tensor for tensor in tensors if tensor.name == EMBEDDING)
        entries |= _follow_tokenizer(model, settings.tokenizer, header, table)
    dtypes = {tensor.name: plan.dtype for tensor in tensors if tensor.merge and plan.dtype}
    if format := settings.quantize:
        dtypes |= _choose_blocks(format, tensors, entries, base.label, bool(base.origins), settings.rounding)
    elif count := sum(tensor.is_quantized for tensor in tensors if tensor.merge):
        grown = counted(count, "updated weight")
        note(Code.QUANTIZED, f"{grown} no longer quantized; --quantize same quantizes them again")
    write_gguf(plan, [_plan_step(tensor, dtypes.get(tensor.name)) for tensor in tensors], entries)
    model.added = [tensor.name for tensor in tensors if tensor.name not in header.stored]
    for adapter in model.adapters:
        leave_out_adapter(plan, adapter.checkpoint, "the output is one file")
    for name in plan.left_out_files if base.origins else ():
        if any(kind.fullmatch(name.rpartition("/")[2]) for kind in (TOKENIZER_FILE, TEMPLATE_FILE)):
            plan.left_out_files[name] = "the output has its tokenizer inside"


def plan_converted(
    plan: Plan, converted: Checkpoint, model: MergedPart, tokenizer: Tokenizer, settings: MergeSettings
) -> None:
    """Plan a copy of what llama.cpp's converter made of `model`, in the format that `settings` ask for."""
    header, values = converted.header, converted.tensors
    assert header is not None
    if _HEAD_NAME in model.added and HEAD not in values:
        message = "the merged model has a head of its own, which llama.cpp's converter leaves out"
        doubt(Code.LOSSY_CONVERSION, message, "Leave that module out with --exclude.")
    entries, dtypes = dict(header.entries), {}
    # With a SentencePiece model, the converter misses tokens that only tokenizer.json lists.
    if header.get("tokenizer.ggml.model", str) == "llama" and EMBEDDING in values:
        entries |= _edit_tokenizer(header, tokenizer, values[EMBEDDING].rows, settings.destination.label)
    tensors = [Tensor(name, header.stored[name], one, None) for name, one in values.items()]
    if format := settings.quantize:
        dtypes = _choose_blocks(format, tensors, entries, "the merged model", True, NEAREST)
    write_gguf(plan, [_plan_step(tensor, dtypes.get(tensor.name)) for tensor in tensors], entries)


def _choose_blocks(
    format: str,
    tensors: Sequence[Tensor],
    entries: dict[str, Entry],
    label: str,
    is_language_model: bool,
    rounding: RoundingRule,
) -> dict[str, DType]:
    """Choose the type of each tensor that is to be stored in blocks, and state the format in `entries`."""
    wanted = _choose_types(format, tensors, entries, is_language_model)
    chosen = {
        one.name: dtype
        for one in tensors
        if (dtype := wanted.get(one.name)) and ggml.count_block_values(dtype) > 1 and one.fits(dtype)
    }
    if not chosen:
        raise UnsupportedError(
            f"--quantize {format} would quantize no weight of {label}", hint="Leave it out."
        )
    for needed in set(chosen.values()):
        require_encoder(needed)
    fixed = {name: dtype for name, dtype in chosen.items() if dtype.name not in PLAIN_TYPES}
    if fixed and rounding.method == "stochastic":
        raise UsageError(
            f"--rounding stochastic cannot be used for {_list_names(fixed)}, which llama.cpp encodes",
            hint="Leave out --quantize, or use --quantize q8_0.",
        )
    note(Code.QUANTIZED, f"{counted(len(chosen), 'weight')} quantized to {_list_names(chosen)}")
    if format != SAME:
        gguf = ggml.import_gguf()
        entries["general.file_type"] = make_entry(int(gguf.LlamaFileType[f"MOSTLY_{format.upper()}"]))
        entries["general.quantization_version"] = make_entry(gguf.GGML_QUANT_VERSION)
    return chosen


def _follow_tokenizer(
    model: MergedPart, named: Folder | None, header: Header, table: Tensor
) -> dict[str, Entry]:
    """List the entries that change. The last tokenizer wins, then one with more tokens, then `named`."""
    found, trained, is_resized = [], {}, table.values.rows != table.shape[0]
    for adapter in model.adapters:
        files = list_adapter_sidecars(adapter.checkpoint, stays_adapter=False).files
        trained[adapter.label] = Tokenizer(files)
        # A saved table may have rows for tokens that its own base had, and that this one lacks.
        if files and not is_resized and (home := find_own_base(adapter.checkpoint)):
            files = rebase_tokenizer(files, Tokenizer(list_tokenizer_files(home)), None)
        found.append(Tokenizer(files))
    doubt_clashes(trained)
    found.sort(key=lambda tokenizer: (tokenizer.used_size, bool(tokenizer.special_tokens)))
    if named:
        found.append(Tokenizer(list_tokenizer_files(named)))
    edits = _edit_tokenizer(header, found[-1], table.shape[0], model.base.label, is_resized)
    template = next(filter(None, (tokenizer.template for tokenizer in reversed(found))), None)
    if template and template != header.get(TEMPLATE, str):
        edits[TEMPLATE] = make_entry(template)
        note(Code.TOKENIZER_UPDATED, "the chat template is now the one that training used")
    return edits


def _choose_types(
    format: str, tensors: Sequence[Tensor], entries: dict[str, Entry], is_language_model: bool
) -> dict[str, DType]:
    """Choose the types that `format` asks for. Quantizing an untouched tensor again would only add error."""
    by_code = {dtype.code: dtype for dtype in ggml.list_types().values()}
    open_ones = [one for one in tensors if one.merge or (is_language_model and one.stored.dtype.is_float)]
    if format == SAME:
        return {one.name: one.stored.dtype for one in tensors if one.merge}
    if not is_language_model:  # ComfyUI's converter keeps the sensitive layers in float32.
        return {one.name: by_code[format[:4].upper()] for one in open_ones if one.stored.dtype != F32}
    if format in MIXTURES:
        slots = [_plan_step(tensor, None).slots[0] for tensor in tensors]
        codes = choose_mixture(format, slots, entries)
        if unknown := set(codes.values()) - by_code.keys():
            raise UnsupportedError(
                f"llama.cpp chooses {', '.join(unknown)}, which the gguf package does not know",
                code=Code.UNSUPPORTED_DTYPE,
                hint="Upgrade it with `pip install -U gguf`.",
            )
        return {one.name: by_code[codes[one.name]] for one in open_ones}
    weights = (one.name for one in open_ones if one.name.endswith(".weight"))
    return {name: by_code[format.upper()] for name in weights if not _KEPT_WIDE.search(name)}


def _list_names(dtypes: dict[str, DType]) -> str:
    return ", ".join(sorted({dtype.name for dtype in dtypes.values()}))


_HEAD_NAME = "lm_head.weight"
_COMPARED_ROWS = 512
# Two 2-bit copies of one table lie closer than this, and an embedding and a separate head far beyond.
_TWIN_DISTANCE = 0.4


class Tensor(NamedTuple):
    """One tensor of the output."""

    name: str
    stored: TensorRef
    """The base's, in blocks if it is quantized."""
    values: TensorRef
    merge: Merge | None

    @property
    def is_quantized(self) -> bool:
        return ggml.count_block_values(self.stored.dtype) > 1

    @property
    def source(self) -> TensorRef:
        return self.merge.source if self.merge else self.values

    @property
    def shape(self) -> Shape:
        """As the file will list it."""
        listed = count_values(self.stored.dtype, self.stored.shape)
        return self.source.shape if self.source.numel != math.prod(listed) else listed

    def fits(self, dtype: DType) -> bool:
        """Whether it is a matrix whose rows are whole blocks of `dtype`."""
        block = ggml.count_block_values(dtype)
        return len(self.shape) > 1 and not self.shape[-1] % block and not self.source.columns % block


def hide_copied_head(base: Part) -> Part:
    """Take a head for tied if it is the embedding in another type, so that an update reaches both as one."""
    header, tensors = base.checkpoint.header, base.checkpoint.tensors
    if header is None or _HEAD_NAME not in base.origins or tensors[HEAD].shape != tensors[EMBEDDING].shape:
        return base
    if header.stored[HEAD].dtype == header.stored[EMBEDDING].dtype:
        return base  # Their bytes tell.
    rows = min(_COMPARED_ROWS, tensors[HEAD].rows)
    head, table = (floats.read_floats(tensors[name], 0, rows) for name in (HEAD, EMBEDDING))
    if not np.linalg.norm(head - table) < _TWIN_DISTANCE * np.linalg.norm(head):
        return base
    kept = {name: tensor for name, tensor in base.tensors.items() if name != _HEAD_NAME}
    note(Code.DECODED, f"{HEAD} is a copy of {EMBEDDING} in another type, so the two are taken to be tied")
    return replace(base, tensors=kept, config=base.config | {"tie_word_embeddings": True})


def _list_tensors(model: MergedPart, header: Header) -> list[Tensor]:
    """List the output's tensors in the order of the base, with a new head at the end."""
    base, values = model.base, model.base.checkpoint.tensors
    origins = base.origins or {name: Origin(name, tensor) for name, tensor in values.items()}
    groups: dict[str, list[tuple[Origin, Merge | None]]] = defaultdict(list)
    for name, step in zip([*base.tensors, *model.added], model.steps, strict=True):
        if name in origins:
            for piece in origins[name].pieces:
                groups[piece.name].append((piece, step.merge))
        elif name == _HEAD_NAME and base.origins and can_have_head(base.model_type):
            groups[HEAD].append((Origin(HEAD, values[EMBEDDING]), step.merge))
        else:
            raise UnsupportedError(
                f"the merged model needs its own {name}, and {base.label} has no place for that",
                code=Code.LOSSY_CONVERSION,
                hint="Merge into the safetensors model, or leave that module out with --exclude.",
            )
    like = {name: name if name in values else EMBEDDING for name in (*values, *groups)}
    merges = {name: _join_merges(group, values[like[name]]) for name, group in groups.items()}
    if HEAD in values and _HEAD_NAME not in base.tensors and base.origins:
        merge = merges.get(HEAD, merges[EMBEDDING])
        is_on_table = merge is not None and merge.source is values[EMBEDDING]
        merges[HEAD] = replace(merge, source=values[HEAD]) if merge and is_on_table else merge
    return [Tensor(name, header.stored[own], values[own], merges[name]) for name, own in like.items()]


def _join_merges(group: Sequence[tuple[Origin, Merge | None]], stored: TensorRef) -> Merge | None:
    merges = [merge for _, merge in group if merge]
    if not merges:
        return None
    sources = [
        origin.restore(merge.source)
        if merge and (merge.original or origin.name in (EMBEDDING, HEAD))
        else origin.stored
        for origin, merge in group
    ]
    placements = tuple(_move(one, origin) for origin, merge in group if merge for one in merge.placements)
    is_replaced = any(merge.original is not None for merge in merges)
    if len(group) > 1 or len(stored.shape) > len(sources[0].shape):  # Experts, heads, or q, k and v.
        stored = _as_rows(stored)
        source = views.join(sources) if is_replaced else stored
    else:
        source, stored = sources[0], group[0][0].stored
    first = next((merge for merge in merges if merge.placements), merges[0])
    return replace(first, source=source, placements=placements, original=stored if is_replaced else None)


def _move(placement: Placement, origin: Origin) -> Placement:
    update, rows = placement.update, origin.rows
    is_moved = rows is not None or origin.columns is not None
    if (origin.offset or origin.is_turned) and not update.is_additive:
        raise _explain_obstacle(update, origin)
    if is_moved and isinstance(update, Lora) and not placement.transposed and placement.part == (0, 1):
        magnitude = update.magnitude and reorder(views.reshape(update.magnitude, (update.b.rows,)), rows)
        a, b = reorder(update.a, None, origin.columns), reorder(update.b, rows)
        moved = replace(update, a=a, b=b, magnitude=magnitude, bias=None)
        placement = replace(placement, update=moved, transposed=origin.is_turned)
    elif rows is not None and not origin.is_turned and can_scatter(placement):
        runs = ((range(stored, stored + 1), int(row)) for stored, row in enumerate(rows))
        placement = placement.on_runs(runs, origin.stored.shape)
    elif is_moved or (any(origin.band) and placement.transposed):
        raise _explain_obstacle(update, origin)
    if any(origin.band):
        heights = (origin.band[0], origin.stored.rows, origin.band[1])
        placement = replace(placement, update=Stacked(parts=(None, placement.update, None), heights=heights))
    return replace(placement, part=origin.part) if origin.part[1] > 1 else placement


def _explain_obstacle(update: Update, origin: Origin) -> UnsupportedError:
    message = f"{update.label} cannot be merged into {origin.name} as GGUF stores it"
    return UnsupportedError(message, code=Code.NOT_MERGEABLE, hint=USE_CONVERTER)


def _require_alone(tensors: Sequence[Tensor], base: Part, header: Header) -> None:
    """Refuse to change a weight that another tensor or an entry bears on, as a scale or a rotation does."""
    changed = {tensor.name for tensor in tensors if tensor.merge}
    known = {origin.name for name, origin in base.origins.items() if name != origin.name}
    found = [
        name
        for name in header.stored
        if name not in known
        if f"{name.rpartition('.')[0]}.weight" in changed and not name.endswith((".weight", ".bias"))
    ]
    for key, entry in header.entries.items():
        if not key.startswith(("tokenizer.", ORIGINAL_SHAPE)):
            named = value if isinstance(value := entry.value, list) else [value]
            is_in_key = any(name in key for name in changed)
            found += [key] if is_in_key or changed.intersection(named) else []
    if found:
        raise UnsupportedError(
            "the GGUF base qualifies the weights to be changed in a way that adapterctl does not apply",
            code=Code.UNSUPPORTED_LAYOUT,
            details=list(dict.fromkeys(found)),
            hint=USE_CONVERTER,
        )


def _as_rows(tensor: TensorRef) -> TensorRef:
    shape = tensor.shape
    return views.reshape(tensor, (shape[0] * shape[1], shape[2])) if len(shape) == 3 else tensor


def _plan_step(tensor: Tensor, dtype: DType | None) -> Step:
    """Plan one tensor. Without `dtype` it keeps its type, but an updated quantized one becomes float16."""
    name, merge, stored = tensor.name, tensor.merge, tensor.stored
    if merge is None and dtype in (None, stored.dtype):
        return copy_step(name, stored)
    dtype = dtype or (F16 if tensor.is_quantized else stored.dtype)
    merge = merge or Merge(_as_rows(tensor.values), (), F32)
    block = ggml.count_block_values(dtype)
    if block == 1:
        return Step((Slot(name, dtype, tensor.shape),), merge.source, replace(merge, dtype=dtype))
    # Blocks hold their scales in float16.
    merge, encoder = replace(merge, dtype=F16), BlockEncoder(dtype.name, dtype=dtype)
    return Step(tuple(encoder.list_slots(name, tensor.shape, dtype)), merge.source, merge, encoder)


_TOKENS, _TYPES, _SCORES = (f"tokenizer.ggml.{name}" for name in ("tokens", "token_type", "scores"))
_SPECIAL_IDS = {
    END_ID: "tokenizer.ggml.eos_token_id",
    "bos_token_id": "tokenizer.ggml.bos_token_id",
    "pad_token_id": "tokenizer.ggml.padding_token_id",
}
_OTHER_END_IDS = ("tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id")
_ALL_END_IDS = "tokenizer.ggml.eos_token_ids"
_NORMAL, _CONTROL, _USER_DEFINED, _UNUSED = 1, 3, 4, 5
_LOWEST_SCORE = -1000.0
# SentencePiece and tokenizer.json spell a few pieces differently, such as the tab.
_TOLERATED_SHARE = 0.001
_Edits = Iterator[tuple[str, Entry]]


def _edit_tokenizer(
    header: Header, tokenizer: Tokenizer, rows: int, label: str, is_resized: bool = False
) -> dict[str, Entry]:
    """List the entries of tokens and their ids that change, for an embedding that now has `rows`."""
    edits = dict(_edit_tokens(header, tokenizer, rows, label)) if tokenizer.ids or is_resized else {}
    return edits | dict(_edit_special_ids(header, tokenizer, rows, label))


def _edit_tokens(header: Header, tokenizer: Tokenizer, rows: int, label: str) -> _Edits:
    old = header.get(_TOKENS, list) or []
    old_types = header.get(_TYPES, list) or [_NORMAL] * len(old)
    if not old or len(old_types) != len(old) or not isinstance(old[0], str) or type(old_types[0]) is not int:
        raise _explain_mismatch(f"{label} has no sound list of tokens to add to", [])
    if conflicts := list(_find_conflicts(old, old_types, tokenizer, rows)):
        message = f"the adapter's vocabulary is not that of {label} with tokens added"
        raise _explain_mismatch(message, conflicts)
    tokens = [*old[:rows], *(f"[PAD{number}]" for number in range(len(old), rows))]
    types = [*old_types[:rows], *[_UNUSED] * (rows - len(old))]
    added = []
    for text, number in tokenizer.added_tokens.items():
        if 0 <= number < rows and not _is_same(tokens[number], text):
            tokens[number] = text
            types[number] = _CONTROL if text in tokenizer.control_tokens else _USER_DEFINED
            added.append(text)
    if tokens == old:
        return
    yield from ((_TOKENS, make_array(STRING, tokens)), (_TYPES, make_array(INT32, types)))
    if (scores := header.get(_SCORES, list)) and isinstance(scores[0], float):
        yield _SCORES, make_array(FLOAT32, [*scores[:rows], *[_LOWEST_SCORE] * (rows - len(scores))])
    if (size := f"{header.architecture}.vocab_size") in header.entries:
        yield size, make_entry(rows)
    if added:
        gained = f"{counted(len(added), 'token')}: {' '.join(first_few(added))}"
        note(Code.TOKENIZER_UPDATED, f"the tokenizer gains {gained}")
    elif rows > len(old) and not tokenizer.ids:
        doubt(
            Code.NO_TOKENIZER,
            f"the embedding gains {counted(rows - len(old), 'row')}, and no tokenizer says for which tokens, "
            "so they are marked as unused",
            "Pass the one that training used with --tokenizer.",
        )


def _find_conflicts(tokens: list[str], types: list[int], tokenizer: Tokenizer, rows: int) -> Iterator[str]:
    """Find what cannot be written. Any token but an added one would need new rules for splitting text."""
    respelled = []
    for text, number in tokenizer.ids.items():
        if not 0 <= number < len(tokens):
            if text not in tokenizer.added_tokens:
                yield f"{text!r} is token {number}, and not an added one"
        elif not _is_same(tokens[number], text):
            difference = f"token {number} is {text!r}, and {tokens[number]!r} in the base"
            if text not in tokenizer.added_tokens:
                respelled.append(difference)
            elif types[number] == _NORMAL:
                yield difference
    if len(respelled) > _TOLERATED_SHARE * len(tokens):
        yield from respelled
    for number in range(rows, len(tokens)):
        if types[number] == _NORMAL:
            yield f"the embedding has no row left for {tokens[number]!r}"


def _is_same(stored: str, text: str) -> bool:
    """llama.cpp's converter writes a space for SentencePiece's mark in added tokens."""
    return stored == text or stored.replace("▁", " ") == text.replace("▁", " ")


def _edit_special_ids(header: Header, tokenizer: Tokenizer, rows: int, label: str) -> _Edits:
    for name, text in tokenizer.special_tokens.items():
        key, number = _SPECIAL_IDS[name], tokenizer.special_ids.get(name)
        if number is None and text in (tokens := header.get(_TOKENS, list) or []):
            number = tokens.index(text)
        if number is None or not 0 <= number < rows:
            if name == END_ID:
                raise _explain_mismatch(f"merged into {label}, the end token {text} would have no row", [])
            continue
        if number == (old := header.get(key, int)):
            continue
        yield key, make_entry(number)
        note(Code.TOKENIZER_UPDATED, f"{key} is now {number}, which is {text}")
        if name != END_ID:
            continue
        # The old end token still stops, as it does after a merge into safetensors.
        free = [other for other in _OTHER_END_IDS if other not in header.entries]
        if free and old is not None and 0 <= old < rows:
            yield free[0], make_entry(old)
        if listed := header.get(_ALL_END_IDS, list):
            kept = [one for one in listed if type(one) is int and 0 <= one < rows and one != number]
            yield _ALL_END_IDS, make_array(INT32, [number, *kept])


def _explain_mismatch(message: str, details: list[str]) -> InputError:
    return InputError(
        message,
        code=Code.VOCABULARY_MISMATCH,
        details=details,
        hint="Pass the GGUF file of the model that training started from. If this is it, merge into the "
        "safetensors model, and convert the result.",
    )
