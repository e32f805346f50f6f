"""`merge` into a GGUF base: the type of each tensor, and the file's entries."""

from __future__ import annotations

from collections.abc import Sequence

from adapterctl.architectures.language.gguf import EMBEDDING
from adapterctl.containers.gguf.header import Entry, Header, make_entry
from adapterctl.containers.loader_files import TEMPLATE_FILE, TOKENIZER_FILE
from adapterctl.containers.sidecars import list_adapter_sidecars, list_tokenizer_files
from adapterctl.errors import Code, UnsupportedError, UsageError, counted
from adapterctl.operations.merge.binding import BoundTarget
from adapterctl.operations.merge.job import MergeJob
from adapterctl.operations.merge.report import MergeReport
from adapterctl.plan.gguf_model import Tensor, describe_growth, list_tensors, plan_step
from adapterctl.plan.gguf_tokenizer import edit_tokenizer
from adapterctl.plan.merged_model import MergedModel
from adapterctl.plan.plan import Plan
from adapterctl.plan.side_files import leave_out_adapter
from adapterctl.plan.tokenizer import Tokenizer
from adapterctl.quantization import llama_cpp
from adapterctl.quantization.codecs.gguf import MIXTURES, PLAIN_TYPES, SAME, require_encoder
from adapterctl.tensors import ggml
from adapterctl.tensors.dtypes import F32, DType

_ROUTERS = ("ffn_gate_inp.weight", "ffn_gate_inp_shexp.weight")


def add_gguf_model(plan: Plan, job: MergeJob, bound: BoundTarget, model: MergedModel) -> MergeReport:
    base, header = bound.lookup.base, bound.target.part.checkpoint.header
    assert header is not None
    tensors = list_tensors(model, base, header)
    edits = _follow_tokenizer(job, header, tensors) if base.origins else {}
    entries = header.entries | edits
    dtypes = {tensor.name: job.dtype for tensor in tensors if tensor.merge and job.dtype}
    report = MergeReport(quantization=job.options.quantize)
    if format := job.options.quantize:
        chosen = _choose_types(format, tensors, entries, is_language_model=bool(base.origins))
        if not chosen:
            raise UnsupportedError(
                f"--quantize {format} would quantize no weight of {base.label}", hint="Leave it out."
            )
        fixed = {name: dtype for name, dtype in chosen.items() if dtype.name not in PLAIN_TYPES}
        if fixed and job.options.rounding == "stochastic":
            raise UsageError(
                f"--rounding stochastic cannot be used for {_list_names(fixed)}, which llama.cpp encodes",
                hint="Leave out --quantize, or use --quantize q8_0.",
            )
        dtypes |= chosen
        entries |= {} if format == SAME else _state_format(format)
        report.notes.append(f"{counted(len(chosen), 'weight')} quantized to {_list_names(chosen)}")
    steps = [plan_step(tensor, dtypes.get(tensor.name)) for tensor in tensors]
    if not format:
        report.notes += describe_growth(tensors, steps)
    plan.add_gguf(steps, entries)
    merges = [tensor.merge for tensor in tensors if tensor.merge]
    report.added = [tensor.name for tensor in tensors if tensor.name not in header.stored]
    report.updated = sum(bool(merge.placements) for merge in merges)
    report.replaced = sum(merge.original is not None for merge in merges)
    for adapter in job.adapters:
        leave_out_adapter(plan, adapter.checkpoint, "the output is one file")
    for name in plan.left_out_files if base.origins else ():
        if any(kind.fullmatch(name.rpartition("/")[2]) for kind in (TOKENIZER_FILE, TEMPLATE_FILE)):
            plan.left_out_files[name] = "the output has its tokenizer inside"
    return report


def _follow_tokenizer(job: MergeJob, header: Header, tensors: Sequence[Tensor]) -> dict[str, Entry]:
    """As for a folder, the last tokenizer wins, but for one with more tokens, and `--tokenizer` over all."""
    found = [
        Tokenizer(list_adapter_sidecars(one.checkpoint, stays_adapter=False).files) for one in job.adapters
    ]
    found.sort(key=lambda tokenizer: tokenizer.size)
    if job.tokenizer:
        found.append(Tokenizer(list_tokenizer_files(job.tokenizer)))
    template = next(filter(None, (tokenizer.template for tokenizer in reversed(found))), None)
    table = next(tensor for tensor in tensors if tensor.name == EMBEDDING)
    return edit_tokenizer(header, found[-1], template, (table.values.rows, table.shape[0]), job.base.label)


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
        codes = llama_cpp.choose_mixture(format, slots, entries)
        if unknown := set(codes.values()) - by_code.keys():
            raise UnsupportedError(
                f"llama.cpp chooses {', '.join(unknown)}, which the gguf package does not know",
                code=Code.UNSUPPORTED_DTYPE,
                hint="Upgrade it with `pip install -U gguf`.",
            )
        wanted = {one.name: by_code[codes[one.name]] for one in open_ones}
    else:
        weights = (one.name for one in open_ones if one.name.endswith(".weight"))
        wanted = {name: by_code[format.upper()] for name in weights if not name.endswith(_ROUTERS)}
    chosen = {
        one.name: dtype
        for one in tensors
        if (dtype := wanted.get(one.name)) and ggml.count_block_values(dtype) > 1 and one.fits(dtype)
    }
    for needed in set(chosen.values()):
        require_encoder(needed)
    return chosen


def _state_format(format: str) -> dict[str, Entry]:
    gguf = ggml.import_gguf()
    return {
        "general.file_type": make_entry(int(gguf.LlamaFileType[f"MOSTLY_{format.upper()}"])),
        "general.quantization_version": make_entry(gguf.GGML_QUANT_VERSION),
    }


def _list_names(dtypes: dict[str, DType]) -> str:
    return ", ".join(sorted({dtype.name for dtype in dtypes.values()}))
