"""Findings about the config, the tokenizer and the other files of a model that any tool merged."""

from __future__ import annotations

import re
from collections.abc import Iterator

from adapterctl.architectures.configs import Config, compare_configs
from adapterctl.architectures.language.family import fill_in_config
from adapterctl.architectures.part import Part
from adapterctl.checks.audit import MERGE_AGAIN
from adapterctl.containers.gguf_header import Header
from adapterctl.containers.sidecars import EMBEDDER_FILE, TOKENIZER_FILE, list_model_sidecars
from adapterctl.errors.codes import Code
from adapterctl.errors.findings import Finding
from adapterctl.plan.gguf_model import TEMPLATE
from adapterctl.plan.layouts import GGUF_FILE
from adapterctl.plan.plan import Plan, TensorFile
from adapterctl.plan.tokenizer import END_ID, GENERATION_CONFIG, Tokenizer, find_stated_ids
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.tensors.dtypes import F32
from adapterctl.text import first_few

# These say who saved a config, and in what type its parts were.
_SIGNATURES = re.compile(r"transformers_version|_name_or_path|_diffusers_version|.+\.(torch_)?dtype")
# Other tools leave these as training or the base had them. The tensors show for themselves how they are
# stored, and the ids are checked against the tokenizer.
_LEFT_TO_TOOLS = re.compile(
    _SIGNATURES.pattern + r"|(torch_|_pre_quantization_)?dtype|(quantization|compression)_config|quantization"
    r"|architectures|id2label|label2id|problem_type|use_cache|auto_map|gradient_checkpointing|pretraining_tp"
    r"|(pad|bos|eos)_token_id"
)


def check_merged_config(expected: Config, merged: Part, is_ours: bool) -> Iterator[Finding]:
    """Compare every field. Defaults are filled in, so that another release's spelling is no change."""
    found, ignored = merged.config, _SIGNATURES if is_ours else _LEFT_TO_TOOLS
    if not expected or merged.checkpoint.header or not merged.checkpoint.owns_folder:
        return
    is_quantized = any(one.dtype.bits != 16 and one.dtype != F32 for one in merged.tensors.values())
    if not found:
        yield Finding(Code.SIDE_FILE_LOST, merged.label, f"it has no {MODEL_CONFIG}", hint=MERGE_AGAIN)
    elif found.get("quantization_config") and not (expected.get("quantization_config") or is_quantized):
        message = f"its {MODEL_CONFIG} has a quantization_config, and none of its tensors is quantized"
        yield Finding(Code.STALE_CONFIG, merged.label, message, hint=MERGE_AGAIN)
    elif any(compare_configs(expected, found, ignored)):
        changes = compare_configs(
            fill_in_config(expected), fill_in_config(found), ignored, None if is_ours else {}
        )
        if stale := [f"{field} should be {right}" for field, right, _ in changes]:
            message = f"its {MODEL_CONFIG} is not the one that these tensors need"
            yield Finding(Code.STALE_CONFIG, merged.label, message, stale, MERGE_AGAIN)


def check_side_files(plan: Plan, base: Part, merged: Part) -> Iterator[Finding]:
    """Compare what the files say, however they spell it. A lone file has nothing beside it to judge."""
    if header := merged.checkpoint.header:
        yield from _check_gguf_tokenizer(plan, header, merged.label)
    if not merged.checkpoint.owns_folder or header or plan.single_file:
        return
    files, old = (list_model_sidecars(one.checkpoint).files for one in (merged, base))
    right, found, before = Tokenizer(plan.files), Tokenizer(files), Tokenizer(old)
    # Without a tokenizer of its own, the model is used with the base's.
    used = found if any(map(TOKENIZER_FILE.fullmatch, files)) else before
    if differences := list(_compare_tokenizers(right, used)):
        message = "it lacks the tokenizer that the adapter was trained with"
        yield Finding(Code.WRONG_TOKENIZER, merged.label, message, differences, MERGE_AGAIN)
    if merged.config:
        yield from list(_check_token_ids(right, before, found, merged)) or _check_stop(right, found, merged)
    layers = (name for name in plan.files if EMBEDDER_FILE.fullmatch(name) and name not in files)
    if lost := [name for name in layers if plan.carried.get(name) != name]:
        message = "it lacks files from which sentence-transformers builds the adapter's model"
        yield Finding(Code.SIDE_FILE_LOST, merged.label, message, lost, MERGE_AGAIN)


def _check_gguf_tokenizer(plan: Plan, header: Header, label: str) -> Iterator[Finding]:
    planned, right = plan.files.get(GGUF_FILE), Tokenizer(plan.files)
    template = (
        Header(dict(planned.metadata), {}).get(TEMPLATE, str)
        if isinstance(planned, TensorFile)
        else right.template
    )
    tokens = header.get("tokenizer.ggml.tokens", list) if right.added_tokens else None
    # Converters write a space of SentencePiece's as a plain one.
    wrong = [
        f"{text} should be token {number}"
        for text, number in right.added_tokens.items()
        if tokens and tokens[number : number + 1] not in ([text], [text.replace("▁", " ")]) and text.strip()
    ]
    if template and (header.get(TEMPLATE, str) or "").replace("\r\n", "\n").strip() != template.strip():
        wrong.append(
            "its chat template is another" if TEMPLATE in header.entries else "it has no chat template"
        )
    if wrong:
        message = "it lacks the tokenizer that the adapter was trained with"
        yield Finding(Code.WRONG_TOKENIZER, label, message, wrong, MERGE_AGAIN)


def _compare_tokenizers(right: Tokenizer, found: Tokenizer) -> Iterator[str]:
    moved = (pair for pair in right.ids.items() if found.ids and found.ids.get(pair[0]) != pair[1])
    yield from first_few([f"{text} should be token {number}" for text, number in moved], 20)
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
            yield Finding(Code.STALE_TOKEN_ID, merged.label, message, hint=MERGE_AGAIN)
        else:
            message = f"{field} is {stated[0]}, and not {token}"
            yield Finding(Code.STALE_TOKEN_ID, merged.label, message, hint=MERGE_AGAIN).with_severity(
                "warning"
            )


def _check_stop(right: Tokenizer, found: Tokenizer, merged: Part) -> Iterator[Finding]:
    """A model that generates must stop at its tokenizer's end token, or else at any that the base does."""
    planned = find_stated_ids(END_ID, right.read_json(MODEL_CONFIG), right.read_json(GENERATION_CONFIG))
    stated = find_stated_ids(END_ID, merged.config, found.read_json(GENERATION_CONFIG))
    ends = [number for number in planned if number == right.special_ids.get(END_ID)] or planned
    generates = merged.architecture.find_layer(f"{merged.architecture.head}.weight") is not None
    if ends and generates and set(ends).isdisjoint(stated):
        message = f"it does not stop at token {ends[0]}, because {END_ID} is {stated}"
        yield Finding(Code.STALE_TOKEN_ID, merged.label, message, hint=MERGE_AGAIN)
