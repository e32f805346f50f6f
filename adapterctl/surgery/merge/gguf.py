"""`merge` into a GGUF base: the type of each tensor, and the file's entries."""

from __future__ import annotations

import re
from collections.abc import Sequence

from adapterctl.architectures.language.gguf import EMBEDDING
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.gguf_header import Entry, Header, make_entry
from adapterctl.containers.sidecars import (
    TEMPLATE_FILE,
    TOKENIZER_FILE,
    list_adapter_sidecars,
    list_tokenizer_files,
)
from adapterctl.errors import Code, UnsupportedError, UsageError
from adapterctl.errors.findings import note
from adapterctl.models.model import find_own_base
from adapterctl.plan.gguf_model import Tensor, edit_tokenizer, list_tensors, plan_step, require_alone
from adapterctl.plan.layouts import write_gguf
from adapterctl.plan.merged_model import MergedPart
from adapterctl.plan.plan import NEAREST, Plan, RoundingRule
from adapterctl.plan.side_files import leave_out_adapter
from adapterctl.plan.tokenizer import Tokenizer, count_tokens_in_use, doubt_clashes, rebase_tokenizer
from adapterctl.quantization.codecs.gguf import MIXTURES, PLAIN_TYPES, SAME, choose_mixture, require_encoder
from adapterctl.storage.files import Folder
from adapterctl.surgery.merge.settings import MergeSettings
from adapterctl.tensors import ggml
from adapterctl.tensors.dtypes import F32, DType
from adapterctl.text import counted

# llama.cpp computes with these only in floating point, or keeps them so for their weight in the result.
_KEPT_WIDE = re.compile(
    r"ffn_gate_inp|norm|conv|altup|laurel|per_layer_model_proj|pos(ition)?_embd|token_types|time_mix|rel_b"
)


def write_merged_gguf(plan: Plan, model: MergedPart, header: Header, settings: MergeSettings) -> None:
    base = model.base
    tensors, entries = list_tensors(model, base, header), dict(header.entries)
    require_alone(tensors, base, header)
    if base.origins:
        entries |= _follow_tokenizer(model, settings.tokenizer, header, tensors)
    dtypes = {tensor.name: settings.dtype for tensor in tensors if tensor.merge and settings.dtype}
    if format := settings.quantize:
        dtypes |= _choose_blocks(format, tensors, entries, base.label, bool(base.origins), settings.rounding)
        entries |= {} if format == SAME else _state_format(format)
    elif count := sum(tensor.is_quantized for tensor in tensors if tensor.merge):
        grown = counted(count, "updated weight")
        note(Code.QUANTIZED, f"{grown} no longer quantized; --quantize same quantizes them again")
    write_gguf(plan, [plan_step(tensor, dtypes.get(tensor.name)) for tensor in tensors], entries)
    model.added = [tensor.name for tensor in tensors if tensor.name not in header.stored]
    for adapter in model.adapters:
        leave_out_adapter(plan, adapter.checkpoint, "the output is one file")
    for name in plan.left_out_files if base.origins else ():
        if any(kind.fullmatch(name.rpartition("/")[2]) for kind in (TOKENIZER_FILE, TEMPLATE_FILE)):
            plan.left_out_files[name] = "the output has its tokenizer inside"


def write_converted_gguf(
    plan: Plan, converted: Checkpoint, entries: dict[str, Entry], settings: MergeSettings
) -> None:
    """Plan a copy of what llama.cpp's converter made, in the format that `settings` ask for."""
    assert converted.header is not None
    tensors = [
        Tensor(name, converted.header.stored[name], one, None) for name, one in converted.tensors.items()
    ]
    dtypes = {}
    if format := settings.quantize:
        dtypes = _choose_blocks(format, tensors, entries, "the merged model", True, NEAREST)
        entries = entries | _state_format(format)
    write_gguf(plan, [plan_step(tensor, dtypes.get(tensor.name)) for tensor in tensors], entries)


def _choose_blocks(
    format: str,
    tensors: Sequence[Tensor],
    entries: dict[str, Entry],
    label: str,
    is_language_model: bool,
    rounding: RoundingRule,
) -> dict[str, DType]:
    """Choose the type of each tensor that is to be stored in blocks."""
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
    return chosen


def _follow_tokenizer(
    model: MergedPart, named: Folder | None, header: Header, tensors: Sequence[Tensor]
) -> dict[str, Entry]:
    """As for a folder, the last tokenizer wins, but for one with more tokens, and `--tokenizer` over all."""
    table = next(tensor for tensor in tensors if tensor.name == EMBEDDING)
    trained = {
        one.label: list_adapter_sidecars(one.checkpoint, stays_adapter=False).files for one in model.adapters
    }
    doubt_clashes({label: Tokenizer(files) for label, files in trained.items()})
    found = []
    for adapter in model.adapters:
        files = trained[adapter.label]
        # A saved table may have rows for tokens that its own base had, and that this one lacks.
        if files and table.values.rows == table.shape[0] and (home := find_own_base(adapter.checkpoint)):
            files = rebase_tokenizer(files, Tokenizer(list_tokenizer_files(home)), None)
        found.append(Tokenizer(files))
    found.sort(key=lambda tokenizer: (count_tokens_in_use(tokenizer), bool(tokenizer.special_tokens)))
    if named:
        found.append(Tokenizer(list_tokenizer_files(named)))
    template = next(filter(None, (tokenizer.template for tokenizer in reversed(found))), None)
    return edit_tokenizer(header, found[-1], template, (table.values.rows, table.shape[0]), model.base.label)


def _choose_types(
    format: str, tensors: Sequence[Tensor], entries: dict[str, Entry], is_language_model: bool
) -> dict[str, DType]:
    """An untouched tensor that is quantized already keeps its bytes: quantizing again only adds error."""
    by_code = {dtype.code: dtype for dtype in ggml.list_types().values()}
    open_ones = [one for one in tensors if one.merge or (is_language_model and one.stored.dtype.is_float)]
    if format == SAME:
        wanted = {one.name: one.stored.dtype for one in tensors if one.merge}
    elif not is_language_model:  # ComfyUI's converter keeps the sensitive layers in float32.
        wanted = {one.name: by_code[format[:4].upper()] for one in open_ones if one.stored.dtype != F32}
    elif format in MIXTURES:
        slots = [plan_step(tensor, None).slots[0] for tensor in tensors]
        codes = choose_mixture(format, slots, entries)
        if unknown := set(codes.values()) - by_code.keys():
            raise UnsupportedError(
                f"llama.cpp chooses {', '.join(unknown)}, which the gguf package does not know",
                code=Code.UNSUPPORTED_DTYPE,
                hint="Upgrade it with `pip install -U gguf`.",
            )
        wanted = {one.name: by_code[codes[one.name]] for one in open_ones}
    else:
        weights = (one.name for one in open_ones if one.name.endswith(".weight"))
        wanted = {name: by_code[format.upper()] for name in weights if not _KEPT_WIDE.search(name)}
    return wanted


def _state_format(format: str) -> dict[str, Entry]:
    gguf = ggml.import_gguf()
    return {
        "general.file_type": make_entry(int(gguf.LlamaFileType[f"MOSTLY_{format.upper()}"])),
        "general.quantization_version": make_entry(gguf.GGML_QUANT_VERSION),
    }


def _list_names(dtypes: dict[str, DType]) -> str:
    return ", ".join(sorted({dtype.name for dtype in dtypes.values()}))
