"""Findings about a whole model: its index, config and tokenizer against its tensors."""

import fnmatch
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from adapterctl.architectures.configs import Config, nested_configs, text_configs
from adapterctl.architectures.language.moves import side_of
from adapterctl.architectures.part import Part
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects import mlx
from adapterctl.dialects.prompts import stated_size
from adapterctl.errors import Code
from adapterctl.errors.codes import Severity
from adapterctl.errors.findings import Finding, note
from adapterctl.models.model import Model
from adapterctl.plan.tokenizer import END_ID, GENERATION_CONFIG, SPECIAL_IDS, Tokenizer, list_ids
from adapterctl.quantization import outline_base
from adapterctl.storage.files import InputFile, LocalFile
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.storage.text import read_json_object
from adapterctl.tensors import TensorRef, split_rows
from adapterctl.text import counted


def check_empty_tensors(model: Checkpoint) -> Iterator[Finding]:
    if empty := [name for name, tensor in model.tensors.items() if tensor.shape == (0,)]:
        message = f"{len(empty):,} of {len(model.tensors):,} tensors are empty"
        hint = "It was saved under ZeRO-3 without gathering. Only the run's shards hold the values."
        yield Finding(Code.EMPTY_TENSOR, model.label, message, empty, hint)


def check_described(model: Checkpoint, runtime: str | None) -> Iterator[Finding]:
    """Hold the index, the config and the tokenizer against the tensors."""
    yield from _check_index(model)
    yield from _check_served(runtime, Model.of(model).stored) if runtime else ()
    if not model.owns_folder:
        note(Code.NOT_CHECKED, f"{model.label} is a lone file, so no config or tokenizer was checked")
    elif model.read_side_json(MODEL_CONFIG):
        base = outline_base(Model.of(model).stored)
        yield from check_shapes(base)
        yield from _check_tokenizer(base)
    else:
        hint = "Copy it from the model that these weights were trained from."
        yield Finding(Code.NO_CONFIG, model.label, f"it has no {MODEL_CONFIG}", hint=hint)


def _check_index(model: Checkpoint) -> Iterator[Finding]:
    """Find the faults of an index that opening reads past. That refuses one which lists what is not there."""
    folder = model.folder
    if folder is None or not model.owns_folder or model.is_sharded:
        return
    index = next(filter(folder.has, ("model.safetensors.index.json", "pytorch_model.bin.index.json")), None)
    if index is None:
        if len(model.shards) > 1 and not any(".index." in name for name in folder.files()):
            message = f"its {len(model.shards)} shards have no index, so transformers does not find them"
            hint = "`adapterctl remap-keys` writes a copy with one."
            yield Finding(Code.BAD_INDEX, model.label, message, hint=hint)
        return
    listed = read_json_object(folder.file(index)).get("weight_map")
    held = {key: shard for shard, keys in model.shards.items() for key in keys}
    if not isinstance(listed, dict) or set(map(str, listed.values())) != model.shards.keys():
        if model.format == "safetensors" and index.startswith("pytorch"):
            return  # It is that of another copy of the weights.
        message = f"{index} lists other files than {', '.join(model.shards)}, which transformers loads"
        hint = "One of them is left from an earlier save. Delete it, because other loaders may prefer it."
        yield Finding(Code.BAD_INDEX, model.label, message, hint=hint).with_severity("warning")
    elif wrong := [f"{key} is in {shard}" for key, shard in held.items() if listed.get(key) != shard]:
        message = f"{index} omits or misplaces {counted(len(wrong), 'tensor')}"
        hint = "`adapterctl remap-keys` writes a copy with a true index."
        yield Finding(Code.BAD_INDEX, model.label, message, wrong, hint)


def _check_tokenizer(base: Part) -> Iterator[Finding]:
    if not base.embedding:
        return
    rows, tokenizer = base.all_tensors[base.embedding].rows, Tokenizer.of_model(base.checkpoint)
    if beyond := [f"{text} is token {number}" for text, number in tokenizer.ids.items() if number >= rows]:
        message = f"its tokenizer has {tokenizer.size:,} tokens, and its embedding has {rows:,} rows"
        hint = "A text with one of these tokens makes the model fail. Use the tokenizer of its training."
        yield Finding(Code.VOCABULARY_MISMATCH, base.label, message, beyond, hint)
    generation = tokenizer.read_json(GENERATION_CONFIG)
    fields = itertools.product((*text_configs(base.config), generation), SPECIAL_IDS)
    stated = dict.fromkeys((field, number) for part, field in fields for number in list_ids(part.get(field)))
    if outside := [f"{field} is {number}" for field, number in stated if number >= rows]:
        message = f"its configs name special tokens that its {rows:,} rows do not include"
        yield Finding(Code.STALE_TOKEN_ID, base.label, message, outside, "Set them to the tokenizer's ids.")
    if base.outline is None or base.outline.head:
        yield from _check_end_token(base.label, tokenizer, tokenizer.find_stated_ids(END_ID, base.config))


def _check_end_token(label: str, tokenizer: Tokenizer, stops: list[int]) -> Iterator[Finding]:
    end = tokenizer.special_ids.get(END_ID)
    if end is None or end in stops or not (stops or tokenizer.has_template):
        return
    token = f"its tokenizer's {tokenizer.special_tokens[END_ID]} (id {end})"
    message = f"it does not stop at {token}, because {END_ID} is {stops}"
    hint = f"Add {end} to {END_ID} in {GENERATION_CONFIG}."
    finding = Finding(Code.STALE_TOKEN_ID, label, message, hint=hint)
    # Without a chat template, nothing shows that the model was taught to write that token.
    yield finding if tokenizer.has_template else finding.with_severity("warning")


_LAYER = re.compile(r"((?:\w+\.)*?(?:layers|layer|h|blocks|block))\.(\d{1,9})\.(.+)")
_UNUSUAL = {
    "vocab_size": (
        *("cpmant", "csm", "inkling2", "inkling2_loop", "inkling2_loop_text", "inkling2_text"),
        *("kyutai_speech_to_text", "mllama", "molmo2", "molmo2_text", "moshi", "qwen2_5_omni"),
    ),
    "num_hidden_layers": ("dory",),
    "num_attention_heads × head_dim": ("musicflamingo",),
    "num_key_value_heads × head_dim": ("inkling_text", "musicflamingo"),
    "tensors": ("colmodernvbert", "modernbert", "modernbert-decoder", "modernvbert", "pe_audio", "zaya"),
}
"""By field, the families in which it means something else. A test finds them among all of transformers'."""


def check_shapes(base: Part) -> Iterator[Finding]:
    # Of a family that transformers does not describe, the fields may mean anything.
    severity: Severity = "error" if base.outline and not base.config.get("auto_map") else "warning"
    found = _list_contradictions(base)
    problems = {text: field for field, text in found if base.model_types.isdisjoint(_UNUSUAL.get(field, ()))}
    if stale := [text for text, field in problems.items() if field != "tensors"]:
        message = "its config.json does not describe its tensors"
        hint = "Use the config.json that was saved with these weights, or correct these fields."
        yield Finding(Code.STALE_CONFIG, base.label, message, stale, hint).with_severity(severity)
    if lost := [text for text, field in problems.items() if field == "tensors"]:
        message = f"it lacks {counted(len(lost), 'tensor')}, which loaders would fill with random values"
        hint = "Save or download the model again."
        yield Finding(Code.TENSOR_LOST, base.label, message, lost, hint).with_severity(severity)


def _list_contradictions(base: Part) -> Iterator[tuple[str, str]]:
    """Each field that disagrees with the tensors, or `tensors` for one that is missing, with the evidence."""
    config = {field: value for part in text_configs(base.config) for field, value in part.items()}
    yield from _check_tables(base, config)
    stacks: dict[str, dict[int, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for name in base.stored:
        if side_of(name) != "tower" and (found := _LAYER.fullmatch(name)):
            stacks[found[1]][int(found[2])][found[3]] = name
    # With several stacks, or outside language models, only the model's code knows which field counts what.
    if len(stacks) == 1 and base.embedding and "vocab_size" in config:
        stem, layers = stacks.popitem()
        yield from _check_depth(stem, layers, config)
        yield from _check_widths(base, layers[min(layers)], config)


def _check_tables(base: Part, config: Config) -> Iterator[tuple[str, str]]:
    outline, tokens = base.outline, stated_size(config, "vocab_size")
    yield from _compare(base, base.embedding, 0, "vocab_size", tokens) if base.embedding else ()
    if outline is None or [outline.name] != base.config.get("architectures"):
        return
    if outline.head and (head := f"{base.architecture.head}.weight") not in base.stored:
        yield "tensors", f"{head}, although the config does not tie it to the embedding"
    elif outline.head:
        yield from _compare(base, base.stored[head], 0, "vocab_size", tokens)
    labels = base.config.get("id2label")
    if outline.labels and (head := f"{outline.labels}.weight") not in base.stored:
        yield "tensors", f"{head}, the head of a {outline.name}"
    elif outline.labels and isinstance(labels, dict):
        yield from _compare(base, base.stored[head], 0, "the length of id2label", len(labels))


def _check_depth(stem: str, layers: dict[int, dict[str, str]], config: Config) -> Iterator[tuple[str, str]]:
    stated = stated_size(config, "num_hidden_layers", "n_layer", "num_layers", "n_layers")
    # transformers skips the layers that some checkpoints have for predicting further tokens.
    spare = stated_size(config, "num_nextn_predict_layers") or 0
    if stated and not (stated <= len(layers) <= stated + spare and max(layers) == len(layers) - 1):
        yield "num_hidden_layers", f"the config has {counted(stated, 'layer')}, and {stem} has {len(layers)}"
    for number, layer in layers.items():
        others = [set(other) for other in layers.values() if other is not layer]
        if others and all(layer.keys() < other for other in others):
            for name in sorted(set.intersection(*others) - set(layer)):
                yield "tensors", f"{stem}.{number}.{name}"


def _check_widths(base: Part, layer: dict[str, str], config: Config) -> Iterator[tuple[str, str]]:
    hidden = stated_size(config, "hidden_size", "n_embd", "d_model")
    heads = stated_size(config, "num_attention_heads")
    shared, width = stated_size(config, "num_key_value_heads"), stated_size(config, "head_dim")
    width = width or (hidden and heads and hidden // heads)
    # Latent and hybrid attention have heads of several sizes, each in a field of its own.
    if any(re.search(r"\w_head_dim|_lora_rank|linear_\w*heads", field) for field in config):
        width = None
    expected = (
        ("self_attn.q_proj.weight", 1, "hidden_size", hidden),
        ("self_attn.o_proj.weight", 1, "num_attention_heads × head_dim", heads and width and heads * width),
        ("self_attn.k_proj.weight", 0, "num_key_value_heads × head_dim", shared and width and shared * width),
        ("mlp.down_proj.weight", 1, "intermediate_size", stated_size(config, "intermediate_size")),
    )
    for name, axis, field, size in expected:
        if name in layer:
            yield from _compare(base, base.stored[layer[name]], axis, field, size)
    if hidden and hidden not in base.sizes and "self_attn.q_proj.weight" not in layer:
        yield "hidden_size", f"hidden_size is {hidden:,}, and no tensor has that size"


def _compare(base: Part, stored: str, axis: int, field: str, size: int | None) -> Iterator[tuple[str, str]]:
    shape = base.all_tensors[stored].shape
    if size and len(shape) == 2 and shape[axis] != size:
        yield field, f"{field} is {size:,}, and {stored} is {list(shape)}"


def check_blank_tensors(model: Checkpoint) -> Iterator[Finding]:
    """Find the zeros that an unfinished download leaves. The end of each tensor shows where to look."""
    files: dict[InputFile, dict[int, str]] = defaultdict(dict)
    for name, tensor in model.stored.items():
        for file, start, _ in (tensor.spans() or [])[:1]:
            if tensor.nbytes and isinstance(file, LocalFile) and not name.endswith("zero_point"):
                files[file][start] = name
    in_order = ([places[start] for start in sorted(places)] for places in files.values())
    if blank := [name for names in in_order for name in _list_blank_runs(names, model.stored)]:
        count = counted(len(blank), "weight")
        message = f"{count} in a row hold only zeros, as an unfinished download leaves"
        yield Finding(Code.BLANK_WEIGHTS, model.label, message, blank, "Download or copy the model again.")


def _list_blank_runs(names: list[str], stored: Mapping[str, TensorRef]) -> Iterator[str]:
    # A run that counts holds one of every fourth tensor from the file's end.
    probes = [at for at in range(len(names) - 1, -1, -4) if _ends_in_zeros(stored[names[at]])]
    ends = {n for at in probes for n in names[max(0, at - 3) : at + 4] if _ends_in_zeros(stored[n])}
    for run in [list(group) for is_blank, group in itertools.groupby(names, ends.__contains__) if is_blank]:
        matrices = [n for n in run if stored[n].rows > 1 < stored[n].columns and _is_zero(stored[n])]
        # A few layers start as zeros, and some stay so.
        if len(matrices) >= (1 if run[-1] == names[-1] and len(run) > 1 else 4):
            yield from matrices


def _ends_in_zeros(tensor: TensorRef) -> bool:
    length = min(tensor.nbytes, 64)
    return not any(tensor.read(tensor.nbytes - length, length))


def _is_zero(tensor: TensorRef) -> bool:
    chunks = (tensor.read(start, stop - start) for start, stop in split_rows(tensor.nbytes, 1))
    return all(chunk.count(0) == len(chunk) for chunk in map(bytes, chunks))


_EVERYWHERE = ("fp8", "gptq", "compressed-tensors", "modelopt", "mxfp4")
_ON_GPUS = (*_EVERYWHERE, "awq", "mxfp8", "quark", "auto-round")
_METHODS = {
    "vllm": (*_ON_GPUS, "fbgemm_fp8", "fp_quant", "torchao"),
    "sglang": (*_ON_GPUS, "bitsandbytes", "gguf", "w8a8_int8", "w8a8_fp8"),
    "llama.cpp": (*_EVERYWHERE, "bitnet", "gguf"),
    "mlx": (*_EVERYWHERE, "awq", "mxfp8", "bitnet", "mlx"),
}
"""The ways to store weights that each runtime reads without a plugin."""
_FUSED = re.compile(r"(.*\.)(?:([qkv])|gate|up)_proj\.(.*)")


def _check_served(runtime: str, model: Part) -> Iterator[Finding]:
    def refuse(reason: str, hint: str, details: Sequence[str] = ()) -> Finding:
        return Finding(Code.RUNTIME_REFUSES, model.label, f"{runtime} {reason}", list(details), hint)

    checkpoint, method = model.checkpoint, _find_method(model)
    if runtime not in _METHODS:
        message = f"there are no rules of {runtime}'s own for a whole model"
        yield Finding(Code.NOT_CHECKED, model.label, message).with_severity("note")
    elif method and method not in _METHODS[runtime]:
        yield refuse(f"does not read {method} weights", "Merge onto a floating-point base, and serve that.")
    elif method != "gguf" and not checkpoint.owns_folder:
        yield refuse(f"reads a folder with {MODEL_CONFIG}, and not a lone file", "Name the model's folder.")
    elif runtime == "mlx":
        if unread := [name for name in checkpoint.shards if not fnmatch.fnmatch(name, "model*.safetensors")]:
            yield refuse("reads only model*.safetensors", "Save the weights in that form.", unread)
        if model.model_type not in mlx.read_sweep()["types"] and "model_file" not in model.config:
            yield refuse(f"has no model of the type {model.model_type}", "Serve it with another runtime.")
    elif runtime != "llama.cpp" and method and (mixed := _list_mixed_layers(model)):
        hint = "Quantize all of a group, or none."
        yield refuse("fuses layers of which only some are quantized", hint, mixed)


def _find_method(model: Part) -> str | None:
    if model.checkpoint.header is not None:
        return "gguf"
    for config in nested_configs(model.config):
        if isinstance(settings := config.get("quantization_config"), dict) and "quant_method" in settings:
            return str(settings["quant_method"]).lower()
    return "mlx" if "quantization" in model.config else None


def _list_mixed_layers(model: Part) -> list[str]:
    """The groups of q, k and v, or of gate and up, whose members do not have the same tensors."""
    groups: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for found in filter(None, map(_FUSED.fullmatch, model.tensors)):
        if found[3].startswith(("weight", "qweight")):
            group = found[1] + ("qkv_proj" if found[2] else "gate_up_proj")
            groups[group][found[0].removesuffix(found[3])].add(found[3])
    return [group for group, members in groups.items() if len(set(map(frozenset, members.values()))) > 1]
