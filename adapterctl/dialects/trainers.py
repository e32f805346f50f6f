"""Dialects that are one trainer's own: Mistral's, Tinker's, litgpt's and Megatron's. They are only read."""

from __future__ import annotations

import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.kind import ModuleFault
from adapterctl.adapters.kinds.wrappers import interleaved, split_stack, stacked, unstacked
from adapterctl.adapters.names import unwrapped
from adapterctl.adapters.update import Lora, Update
from adapterctl.architectures.language.mistral import PARAMS, RENAMINGS, ROTATED, count_heads
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import Dialect, ReadOptions
from adapterctl.dialects.peft.config import TARGETING, PeftConfig, describe_language_lora, make_field_error
from adapterctl.dialects.peft.reader import PEFT
from adapterctl.dialects.prompts import stated_size
from adapterctl.errors import Code, InputError
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.storage.text import as_flag, as_number, as_section, read_text
from adapterctl.tensors import views

_KEY = re.compile(r"layers\.\d+\.(attention\.w[qkvo]|feed_forward\.(experts\.\d+\.)?w[123])\.lora_A\.weight")


def _is_mistral(checkpoint: Checkpoint) -> bool:
    has_params = checkpoint.folder is not None and checkpoint.folder.has(PARAMS)
    return has_params and any(map(_KEY.fullmatch, checkpoint.tensors))


def _read_mistral(adapter: Adapter, options: ReadOptions) -> Adapter:
    params, label = adapter.checkpoint.read_side_json(PARAMS) or {}, f"the {PARAMS} of {adapter.label}"
    if options.config is None and isinstance(stated := params.get("lora"), dict):
        rank, scale = as_number(stated.get("rank")), as_number(stated.get("scaling"))
        if rank is None or scale is None:
            raise make_field_error(label, "lora", stated, "a number for both rank and scaling")
        config = describe_language_lora(None) | {"r": rank, "lora_alpha": rank * scale}
        options = replace(options, config=config, config_label=label)
    native = PEFT.read(adapter.checkpoint, options)
    adapter = replace(native, dialect=MISTRAL, updates={}, configured_modules=frozenset())
    adapter.faults = [fault for fault in native.faults if fault.code != Code.WRAPPED_KEYS]
    adapter.saved = {_rename(name): replace(tensor, role="module") for name, tensor in native.saved.items()}
    for module, update in native.updates.items():
        parent, _, layer = _rename(f"{module}.").removesuffix(".").rpartition(".")
        if layer in ROTATED:
            layer, field = ROTATED[layer]
            lora, heads = update.as_lora(), count_heads(params, field)
            if lora is None or not lora.is_additive or not heads or lora.b.rows % (2 * heads):
                cause = f"has {update.shape[0]} rows, which the {field} of {label} does not divide into pairs"
                adapter.add_fault(Code.CONFIG_MISMATCH, module, cause)
                continue
            pairs = views.reshape(lora.b, (heads, lora.b.rows // heads // 2, 2, lora.b.columns))
            update = replace(lora, b=views.reshape(views.permute(pairs, (0, 2, 1, 3)), lora.b.shape))
        adapter.updates[f"{parent}.{layer}".lstrip(".")] = update
    return adapter


def _rename(name: str) -> str:
    for rule in RENAMINGS:
        name = rule.rename(name)[0]
    return name


MISTRAL = Dialect("mistral", recognises=_is_mistral, reader=_read_mistral)
"""mistral-finetune's `lora.safetensors`: Mistral's names and row order, with the scale in `params.json`."""


_OWN_KEY = re.compile(r"\.(unembed_tokens|linear_attn\.in_proj_[qkv])\.lora_A\.weight$")
_EXPERTS = re.compile(r"(.*\.experts)\.(w[123])\.lora_[AB]\.weight")


def _is_tinker(checkpoint: Checkpoint) -> bool:
    return any(
        _OWN_KEY.search(key) or (len(tensor.shape) == 3 and _EXPERTS.fullmatch(key))
        for key, tensor in checkpoint.tensors.items()
        if key.endswith(".lora_A.weight")
    )


def _read_tinker(adapter: Adapter, options: ReadOptions) -> Adapter:
    adapter, keys = PEFT.read(adapter.checkpoint, options), adapter.checkpoint.tensors
    adapter.dialect, adapter.configured_modules = TINKER, frozenset()
    adapter.config = {field: value for field, value in adapter.config.items() if field not in TARGETING}
    # peft's reader knows no stacks of experts, so what it made of them is discarded.
    stacks = {key: key.rpartition(".lora_")[0] for key in filter(_EXPERTS.fullmatch, keys)}
    names = {*stacks, *map(unwrapped, stacks.values())}
    adapter.faults = [fault for fault in adapter.faults if fault.name not in names]
    adapter.updates = {name: update for name, update in adapter.updates.items() if name not in names}
    for module in list(adapter.updates):
        stem = module.removesuffix("q")
        if module.endswith("unembed_tokens"):
            adapter.add_update("lm_head", adapter.updates.pop(module))
        # With one of q, k and v missing, their rows are not known, and binding refuses.
        elif module.endswith(".linear_attn.in_proj_q") and all(stem + p in adapter.updates for p in "qkv"):
            parts = [adapter.updates.pop(stem + part) for part in "qkv"]
            adapter.add_update(f"{stem}qkv", stacked(parts, [part.shape[0] for part in parts]))
    _add_experts(adapter, stacks)
    return adapter


def _add_experts(adapter: Adapter, stacks: dict[str, str]) -> None:
    """Add an update for each expert. `stacks` leads from each key of a stack to its module."""
    tensors = adapter.checkpoint.tensors
    filled = {stem for key, stem in stacks.items() if tensors[key].numel}
    empty = [key for key, stem in stacks.items() if stem not in filled]
    adapter.skipped |= dict.fromkeys(empty, "empty, because these experts have no such layer")
    config, keys = PeftConfig(adapter.config, adapter.label), (key for key in stacks if stacks[key] in filled)
    for stem, pair in adapter.find_pairs(keys, ".lora_A.weight", ".lora_B.weight"):
        owner, _, layer = unwrapped(stem).rpartition(".")
        with adapter.recording_fault(f"{owner}.{layer}"):
            for index, lora in enumerate(split_stack(pair, may_share=True)):
                name = f"{owner}.{index}.{layer}"
                adapter.add_update(name, lora.restated(config.scale(name, lora.rank), config.alpha(name)))


TINKER = Dialect("tinker", recognises=_is_tinker, reader=_read_tinker)
"""Tinker's adapters: peft's files, under the names of Tinker's own models."""


def _has_low_rank_pairs(checkpoint: Checkpoint) -> bool:
    """Whether its matrices pair up as wide and tall ones of one rank, but for a few that are saved whole."""
    shapes = Counter(tensor.shape for tensor in checkpoint.tensors.values())
    wide: Counter[int] = Counter()
    tall: Counter[int] = Counter()
    matrices = 0
    for shape, count in shapes.items():
        if len(shape) > 1:
            rows, columns = shape[1:] if len(shape) == 3 and shape[2] > 1 else shape[:2]
            matrices += count
            # A model's MLP is such a pair too, but its narrow side is as long as a norm or a bias.
            if 0 < 2 * min(rows, columns) <= max(rows, columns) and (min(rows, columns),) not in shapes:
                (wide if rows < columns else tall)[min(rows, columns)] += count
    paired = 2 * (wide & tall).total()
    return paired > 0 and matrices - paired <= min(paired // 2, 4)


def _read_unknown(adapter: Adapter, options: ReadOptions) -> Adapter:
    for key, tensor in adapter.checkpoint.tensors.items():
        adapter.add_fault(Code.UNKNOWN_LAYOUT, key, f"is {list(tensor.shape)}")
    return adapter


UNKNOWN = Dialect("unknown", recognises=_has_low_rank_pairs, reader=_read_unknown)
"""Low-rank pairs that no other dialect claims."""


# litgpt's and Megatron's models fuse other projections than transformers' do.

_LLAMA = {f"self_attn.{p}_proj": p for p in "qkvo"} | {f"mlp.{p}_proj": p for p in ("gate", "up", "down")}
_LAYOUTS = {
    **dict.fromkeys(("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "olmo", "olmo2"), _LLAMA),
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text"), _LLAMA),
    "phi": {f"self_attn.{p}_proj": p for p in "qkv"}
    | {"self_attn.dense": "o", "mlp.fc1": "fc", "mlp.fc2": "down"},
    "phi3": {
        "self_attn.qkv_proj": "q k v",
        "self_attn.o_proj": "o",
        "mlp.gate_up_proj": "gate up",
        "mlp.down_proj": "down",
    },
    "gpt_neox": {
        "attention.query_key_value": "q k v",
        "attention.dense": "o",
        "mlp.dense_h_to_4h": "fc",
        "mlp.dense_4h_to_h": "down",
    },
}
"""By family: from each module of a block in transformers to its projections, in the order of its rows."""


class _Heads(NamedTuple):
    queries: int
    groups: int
    size: int

    @classmethod
    def read(cls, config: dict[str, Any], *fields: str) -> _Heads | None:
        queries, groups, size = (stated_size(config, field) for field in fields)
        return cls(queries, groups, size) if queries and groups and size and not queries % groups else None

    @property
    def heights(self) -> dict[str, int]:
        return {"q": self.queries * self.size, "k": self.groups * self.size, "v": self.groups * self.size}


_Projections = dict[tuple[int, str], Update]
"""By block and projection. The head is in no block, and has -1."""
_Unplaced = functools.partial(ModuleFault, Code.UNKNOWN_LAYOUT)


def _read_yaml(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    """A side file's settings, with every value as text. Empty if there is no such file."""
    import yaml

    if checkpoint.folder is None or not checkpoint.folder.has(name):
        return {}
    file = checkpoint.folder.file(name)
    try:
        return as_section(yaml.load(read_text(file), yaml.BaseLoader))
    except (yaml.YAMLError, RecursionError):
        message = f"{file.label} is not valid YAML"
        raise InputError(message, code=Code.BAD_CONFIG, hint="Copy it from the run again.") from None


def _read_pairs(
    adapter: Adapter, options: ReadOptions, stated: Any, file_name: str, key: re.Pattern[str], *endings: str
) -> Iterator[tuple[re.Match[str], Lora]]:
    """Each pair whose stem matches `key`, at the alpha that the run's file has `stated`."""
    alpha, label = as_number(stated), f"the {file_name} of {adapter.label}"
    if options.config is not None:
        alpha, label = PeftConfig(options.config, options.config_label).stated_alpha, options.config_label
    if (alpha := options.choose_alpha(adapter, alpha, label)) is None:
        adapter.add_fault(Code.NO_ALPHA, adapter.label)
        alpha = 1.0
    known = {name: key.fullmatch(name) for name in adapter.checkpoint.tensors}
    unknown = [name for name, found in known.items() if not found]
    adapter.add_faults(Code.UNKNOWN_LAYOUT, unknown, "has no known place in transformers")
    for _, lora in adapter.find_pairs(filter(known.get, known), *endings):
        if found := known[lora.sources[0]]:
            yield found, replace(lora, scale=alpha / lora.b.shape[-1], alpha=alpha)


def _place(adapter: Adapter, options: ReadOptions, found: _Projections, heads: _Heads | None) -> Adapter:
    """Add the projections under transformers' names, joined where the base's family fuses them."""
    family = (adapter.checkpoint.read_side_json(MODEL_CONFIG) or {}).get("model_type")
    family = str(family or (options.open_base().model_type if options.open_base else ""))
    if family not in _LAYOUTS:
        cause = f"{family:.60} is not known here" if family else "is not stated; name the model with --base"
        adapter.add_fault(Code.UNKNOWN_LAYOUT, "the model's family", cause)
    if head := found.pop((-1, "head"), None):
        adapter.add_update("lm_head", head)
    blocks, is_neox = sorted({block for block, _ in found} - {-1}), family == "gpt_neox"
    for block, (module, held) in itertools.product(blocks, _LAYOUTS.get(family, _LLAMA).items()):
        parts = {name: found.pop((block, name), None) for name in held.split()}
        if update := _join(parts, heads, is_interleaved=is_neox):
            adapter.add_update(f"{family if is_neox else 'model'}.layers.{block}.{module}", update)
    unplaced = dict.fromkeys(update.sources[0] for update in found.values())
    adapter.add_faults(Code.UNKNOWN_LAYOUT, unplaced, f"has no place in a {family} model")
    return adapter


def _join(parts: dict[str, Update | None], heads: _Heads | None, is_interleaved: bool) -> Update | None:
    """Join a module's projections. An interleaved one has a share of q, k and v for each query group."""
    first = next(filter(None, parts.values()), None)
    if first is None or len(parts) == 1:
        return first
    heights = [(heads.heights if heads else {}).get(name, first.shape[0]) for name in parts]
    whole = stacked(list(parts.values()), heights)
    return interleaved(whole, heights, heads.groups) if heads and is_interleaved else whole


_LIT_MLP = {"mlp.fc": "fc", "mlp.fc_1": "gate", "mlp.fc_2": "up", "mlp.proj": "down"}
_LIT_MODULES = {"attn.proj": "o", **_LIT_MLP, "attn.qkv": "qkv", "attn.attn": "qkv", "lm_head": "head"}
_LIT_KEY = re.compile(rf"((?:transformer\.h\.(\d{{1,5}})\.)?({'|'.join(_LIT_MODULES)}))\.lora_[AB]")
_LIT_SETTINGS, _LIT_MODEL = "hyperparameters.yaml", "model_config.yaml"


def _is_litgpt(checkpoint: Checkpoint) -> bool:
    is_named = any(name.endswith(".pth.lora") for name in checkpoint.shards)
    matches = filter(None, map(_LIT_KEY.fullmatch, checkpoint.tensors))
    return any(is_named or found[3] == "attn.qkv" for found in matches)


def _read_litgpt(adapter: Adapter, options: ReadOptions) -> Adapter:
    settings, model = (_read_yaml(adapter.checkpoint, name) for name in (_LIT_SETTINGS, _LIT_MODEL))
    origin = [as_section(model.get("hf_config")).get(field) for field in ("org", "name")]
    base = "/".join(map(str, origin)) if all(isinstance(part, str) for part in origin) else None
    adapter.config = describe_language_lora(base, as_number(settings.get("lora_dropout")) or 0.0)
    heads, alpha = _Heads.read(model, "n_head", "n_query_groups", "head_size"), settings.get("lora_alpha")
    found: _Projections = {}
    for key, lora in _read_pairs(adapter, options, alpha, _LIT_SETTINGS, _LIT_KEY, ".lora_A", ".lora_B"):
        stem, block, module = key.groups()
        with adapter.recording_fault(stem):
            parts = _split_litgpt(module, lora, heads, settings, model)
            found |= {(int(block or -1), name): part for name, part in parts.items()}
    return _place(adapter, options, found, heads)


def _split_litgpt(
    module: str, lora: Lora, heads: _Heads | None, settings: dict[str, Any], model: dict[str, Any]
) -> dict[str, Update]:
    """Split the factors of those of q, k and v that were trained. Each has its own rows in A and in B."""
    if module == "attn.attn":
        raise _Unplaced("is from litgpt before 0.5.5, whose releases order its rows differently")
    if module != "attn.qkv":
        return {_LIT_MODULES[module]: lora}
    rank = lora.b.columns
    names = [part[0] for part in ("query", "key", "value") if as_flag(settings.get(f"lora_{part}"))]
    names = names if settings or lora.a.rows != 3 * rank else list("qkv")
    if heads is None or not names:
        raise _Unplaced(f"cannot be split without the run's {_LIT_MODEL if names else _LIT_SETTINGS}")
    heights = [heads.heights[name] for name in names]
    if (lora.a.rows, lora.b.rows) != (len(names) * rank, sum(heights)):
        raise _Unplaced(f"has other shapes than {_LIT_SETTINGS} and {_LIT_MODEL} give it")
    # Before 0.5.13, which added this field, litgpt took q to be as high as the model is wide.
    if len(names) < 3 and heads.heights["q"] != lora.a.columns and "rope_interleave" not in model:
        raise _Unplaced("may be from litgpt before 0.5.13, which put its rows elsewhere in such a model")
    return {
        name: replace(part, a=views.take_rows(lora.a, index * rank, (index + 1) * rank))
        for index, (name, part) in enumerate(zip(names, unstacked(lora, heights), strict=True))
        if isinstance(part, Lora)
    }


LITGPT = Dialect("litgpt", recognises=_is_litgpt, reader=_read_litgpt)
"""`lit_model.pth.lora`, with its settings in two YAML files beside it."""


_MEGATRON_KEY = re.compile(
    r"(decoder\.layers\.(?:(\d{1,5})\.)?(?:self_attention|mlp)\.linear_(qkv|proj|fc1|fc2))"
    r"\.adapter\.linear_(?:in|out)\.weight"
)
_RUN_CONFIG = "run_config.yaml"


def _is_megatron(checkpoint: Checkpoint) -> bool:
    return any(map(_MEGATRON_KEY.fullmatch, checkpoint.tensors))


def _read_megatron(adapter: Adapter, options: ReadOptions) -> Adapter:
    run = _read_yaml(adapter.checkpoint, _RUN_CONFIG)
    model, settings = as_section(run.get("model")), as_section(run.get("peft"))
    base, dropout = model.get("hf_model_id"), as_number(settings.get("dropout")) or 0.0
    adapter.config = describe_language_lora(None if base == "null" else base, dropout)
    heads = _Heads.read(model, "num_attention_heads", "num_query_groups", "kv_channels")
    alpha, endings = settings.get("alpha"), (".adapter.linear_in.weight", ".adapter.linear_out.weight")
    found: _Projections = {}
    for key, lora in _read_pairs(adapter, options, alpha, _RUN_CONFIG, _MEGATRON_KEY, *endings):
        stem, block, module = key.groups()
        with adapter.recording_fault(stem):
            if adapter.checkpoint.format != "dcp":
                raise _Unplaced("is not in a distributed checkpoint, so it may be one process's part")
            # Where all blocks are alike, Megatron saves them as one stack.
            loras = [lora] if block else split_stack(lora, code=Code.UNKNOWN_LAYOUT)
            for index, own in enumerate(loras, int(block or 0)):
                found |= {(index, n): part for n, part in _split_megatron(module, own, heads, model).items()}
    return _place(adapter, options, found, heads)


def _split_megatron(
    module: str, lora: Lora, heads: _Heads | None, model: dict[str, Any]
) -> dict[str, Update]:
    if heads is None:
        raise _Unplaced(f"cannot be placed without the sizes in the run's {_RUN_CONFIG}")
    if module == "qkv":
        heights = list(heads.heights.values())
        if lora.b.rows != sum(heights) or as_flag(model.get("rotary_interleaved")):
            raise _Unplaced("has other rows than those of q, k and v in transformers")
        return dict(zip("qkv", unstacked(lora, heights, heads.groups), strict=True))
    if module == "fc1" and as_flag(model.get("gated_linear_unit")) and not lora.b.rows % 2:
        return dict(zip(("gate", "up"), unstacked(lora, [lora.b.rows // 2] * 2), strict=True))
    return {{"proj": "o", "fc1": "fc", "fc2": "down"}[module]: lora}


MEGATRON = Dialect("megatron", recognises=_is_megatron, reader=_read_megatron)
"""Megatron-Bridge's LoRA in a distributed checkpoint, with its settings in `run_config.yaml`."""
