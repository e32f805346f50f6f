"""Dialects that are one trainer's own: Mistral's, Tinker's, litgpt's and Megatron's. They are only read."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from adapterctl.adapters.adapter import Adapter, Fault
from adapterctl.adapters.kinds.rows import interleaved, stacked, unstacked
from adapterctl.adapters.names import unwrapped
from adapterctl.adapters.update import Lora, Update
from adapterctl.architectures.language.conversions import RotaryPairs
from adapterctl.architectures.language.experts import take_expert
from adapterctl.architectures.language.mistral import PARAMS, RENAMINGS, ROTATED, count_heads
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.chatglm import stated_size
from adapterctl.dialects.dialect import Dialect, ReadOptions
from adapterctl.dialects.peft.config import TARGETING, PeftConfig
from adapterctl.dialects.peft.reader import PEFT
from adapterctl.errors import Code, InputError
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.storage.text import as_flag, as_number, read_text
from adapterctl.tensors import views
from adapterctl.tensors.ref import TensorRef

_KEY = re.compile(r"layers\.\d+\.(attention\.w[qkvo]|feed_forward\.(experts\.\d+\.)?w[123])\.lora_A\.weight")


def _is_mistral(checkpoint: Checkpoint) -> bool:
    has_params = checkpoint.folder is not None and checkpoint.folder.has(PARAMS)
    return has_params and any(map(_KEY.fullmatch, checkpoint.tensors))


def _read_mistral(checkpoint: Checkpoint, options: ReadOptions) -> Adapter:
    params, label = checkpoint.read_side_json(PARAMS) or {}, f"the {PARAMS} of {checkpoint.label}"
    stated = params.get("lora")
    if options.config is None and isinstance(stated, dict):
        rank, scale = as_number(stated.get("rank")), as_number(stated.get("scaling"))
        if rank is None or scale is None:
            raise InputError(
                f"{label} does not give lora.rank and lora.scaling as numbers",
                code=Code.BAD_CONFIG,
                hint="Correct the file, or pass a PEFT config with --config.",
            )
        config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": rank * scale}
        options = replace(options, config=config, config_label=label)
    native = PEFT.read(checkpoint, options)
    faults = [fault for fault in native.faults if fault.code != Code.WRAPPED_KEYS]
    saved = {_rename(name): replace(tensor, role="module") for name, tensor in native.saved.items()}
    adapter = replace(
        native, dialect=MISTRAL, updates={}, saved=saved, faults=faults, configured_modules=frozenset()
    )
    for module, update in native.updates.items():
        parent, _, layer = _rename(f"{module}.").removesuffix(".").rpartition(".")
        if layer in ROTATED:
            layer, field = ROTATED[layer]
            lora, pairs = update.as_lora(), RotaryPairs(count_heads(params, field) or 0)
            if lora is None or not lora.is_additive or not pairs.fits(lora.b.rows):
                cause = f"has {update.shape[0]} rows, which the {field} of {label} does not divide into pairs"
                faults.append(Fault(Code.CONFIG_MISMATCH, module, cause))
                continue
            update = replace(lora, b=pairs.separate(lora.b))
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
    keys = [key for key in checkpoint.tensors if key.endswith(".lora_A.weight")]
    return any(
        _OWN_KEY.search(key) or (len(checkpoint.tensors[key].shape) == 3 and _EXPERTS.fullmatch(key))
        for key in keys
    )


def _read_tinker(checkpoint: Checkpoint, options: ReadOptions) -> Adapter:
    read_as_peft = PEFT.read(checkpoint, options)
    # peft's reader knows no stacks of experts, so what it made of them is discarded.
    stacks = {key: tensor for key, tensor in checkpoint.tensors.items() if _EXPERTS.fullmatch(key)}
    names = {*stacks, *(unwrapped(key).rpartition(".lora_")[0] for key in stacks)}
    adapter = replace(
        read_as_peft,
        dialect=TINKER,
        updates={name: update for name, update in read_as_peft.updates.items() if name not in names},
        faults=[fault for fault in read_as_peft.faults if fault.name not in names],
        config={field: value for field, value in read_as_peft.config.items() if field not in TARGETING},
        configured_modules=frozenset(),
    )
    for module in list(adapter.updates):
        if module.endswith("unembed_tokens"):
            adapter.add_update("lm_head", adapter.updates.pop(module))
        elif module.endswith(".linear_attn.in_proj_q"):
            _join_projections(adapter, module.removesuffix("q"))
    for key in stacks:
        twin = (
            key.replace(".lora_A.", ".lora_B.") if ".lora_A." in key else key.replace(".lora_B.", ".lora_A.")
        )
        if twin not in stacks:
            adapter.faults.append(Fault(Code.UNPAIRED_TENSOR, key))
        elif ".lora_A." in key:
            _add_experts(adapter, (key, twin), stacks[key], stacks[twin])
    return adapter


def _join_projections(adapter: Adapter, stem: str) -> None:
    """Join q, k and v into one update. With one missing, their rows are not known, and binding refuses."""
    if all(stem + part in adapter.updates for part in "qkv"):
        parts = [adapter.updates.pop(stem + part) for part in "qkv"]
        adapter.add_update(f"{stem}qkv", stacked(parts, [part.shape[0] for part in parts]))


def _add_experts(adapter: Adapter, sources: tuple[str, str], a: TensorRef, b: TensorRef) -> None:
    """Add an update for each expert of a stack. Either factor may be stored once for all experts."""
    owner, _, layer = unwrapped(sources[0]).removesuffix(".lora_A.weight").rpartition(".")
    if not a.numel and not b.numel:
        adapter.skipped |= dict.fromkeys(sources, "empty, because these experts have no such layer")
        return
    count = max(a.rows, b.rows)
    if (len(a.shape), len(b.shape)) != (3, 3) or {a.rows, b.rows} - {1, count} or not 1 < count < 100_000:
        cause = f"are {list(a.shape)} and {list(b.shape)}, which is no stack of experts"
        adapter.faults.append(Fault(Code.MISMATCHED_FACTORS, f"{owner}.{layer}", cause))
        return
    config = PeftConfig(adapter.config, adapter.label)
    for index in range(count):
        module = f"{owner}.{index}.{layer}"
        own_a, own_b = take_expert(a, index % a.rows), take_expert(b, index % b.rows)
        scale = config.scale(module, own_a.rows or 1)
        adapter.add_update(
            module, Lora(a=own_a, b=own_b, scale=scale, alpha=config.alpha(module), sources=sources)
        )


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


def _read_unknown(checkpoint: Checkpoint, options: ReadOptions) -> Adapter:
    faults = [Fault(Code.UNKNOWN_LAYOUT, key, f"is {list(t.shape)}") for key, t in checkpoint.tensors.items()]
    return Adapter(checkpoint, UNKNOWN, faults=faults)


UNKNOWN = Dialect("unknown", recognises=_has_low_rank_pairs, reader=_read_unknown)
"""Low-rank pairs that no other dialect claims."""


class _Layout(NamedTuple):
    """Where transformers keeps a family's projections."""

    blocks: str
    modules: dict[str, str]
    """From a module of a block to the projections that it holds, in the order of its rows."""
    is_interleaved: bool = False
    """Whether a module with q, k and v goes through the query groups, with a share of all three for each."""


_LLAMA = _Layout(
    "model.layers",
    {f"self_attn.{part}_proj": part for part in "qkvo"}
    | {f"mlp.{p}_proj": p for p in ("gate", "up", "down")},
)
_PHI = {f"self_attn.{p}_proj": p for p in "qkv"} | {
    "self_attn.dense": "o",
    "mlp.fc1": "fc",
    "mlp.fc2": "down",
}
_PHI3 = {
    "self_attn.qkv_proj": "q k v",
    "self_attn.o_proj": "o",
    "mlp.gate_up_proj": "gate up",
    "mlp.down_proj": "down",
}
_NEOX = {
    "attention.query_key_value": "q k v",
    "attention.dense": "o",
    "mlp.dense_h_to_4h": "fc",
    "mlp.dense_4h_to_h": "down",
}
_LAYOUTS = {
    **dict.fromkeys(("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "olmo", "olmo2"), _LLAMA),
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text"), _LLAMA),
    "phi": _Layout("model.layers", _PHI),
    "phi3": _Layout("model.layers", _PHI3),
    "gpt_neox": _Layout("gpt_neox.layers", _NEOX, is_interleaved=True),
}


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


class _UnknownLayout(Exception):
    """Why a module's rows cannot be placed."""


def _read_yaml(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    """A side file's settings, with every value as text. Empty if there is no such file."""
    import yaml

    if checkpoint.folder is None or not checkpoint.folder.has(name):
        return {}
    file = checkpoint.folder.file(name)
    try:
        return _as_section(yaml.load(read_text(file), yaml.BaseLoader))
    except (yaml.YAMLError, RecursionError):
        message = f"{file.label} is not valid YAML"
        raise InputError(message, code=Code.BAD_CONFIG, hint="Copy it from the run again.") from None


def _as_section(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _find_alpha(adapter: Adapter, options: ReadOptions, stated: Any, file_name: str) -> float:
    alpha, label = as_number(stated), f"the {file_name} of {adapter.label}"
    if options.config is not None:
        label = options.config_label
        alpha = PeftConfig(options.config, label).stated_alpha
    if alpha is not None:
        options.refuse_other_alpha(label, alpha)
        adapter.alpha_source = label
    elif (alpha := options.alpha) is not None:
        adapter.alpha_source = "--alpha"
    else:
        adapter.faults.append(Fault(Code.NO_ALPHA, adapter.label))
    return 1.0 if alpha is None else alpha


def _list_pairs(
    adapter: Adapter, key: re.Pattern[str], alpha: float
) -> Iterator[tuple[str, int | None, str, Lora]]:
    """Each pair with its stem, its block and its module, which are the first three groups of `key`."""
    stems: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name, tensor in adapter.checkpoint.tensors.items():
        if not (found := key.fullmatch(name)):
            adapter.faults.append(Fault(Code.UNKNOWN_LAYOUT, name, "has no known place in transformers"))
        elif len(tensor.shape) < 2 or not tensor.numel:
            code = Code.FLATTENED_TENSOR if tensor.numel else Code.EMPTY_TENSOR
            adapter.faults.append(Fault(code, name, f"has shape {list(tensor.shape)}"))
        else:
            stems[found.groups()].append(name)
    for (stem, block, module), names in stems.items():
        if len(names) != 2:
            adapter.faults += [Fault(Code.UNPAIRED_TENSOR, name) for name in names]
            continue
        sources = tuple(sorted(names))  # A and `in` come first.
        a, b = (adapter.checkpoint.tensors[name] for name in sources)
        lora = Lora(a=a, b=b, scale=alpha / b.shape[-1], alpha=alpha, sources=sources)
        yield stem, int(block) if block else None, module, lora


def _place(adapter: Adapter, options: ReadOptions, found: _Projections, heads: _Heads | None) -> Adapter:
    """Add the projections under transformers' names, joined where the base's family fuses them."""
    family = (adapter.checkpoint.read_side_json(MODEL_CONFIG) or {}).get("model_type")
    family = str(family or (options.open_base().model_type if options.open_base else ""))
    if family not in _LAYOUTS:
        cause = f"{family:.60} is not known here" if family else "is not stated; name the model with --base"
        adapter.faults.append(Fault(Code.UNKNOWN_LAYOUT, "the model's family", cause))
    layout = _LAYOUTS.get(family, _LLAMA)
    if head := found.pop((-1, "head"), None):
        adapter.add_update("lm_head", head)
    for block in sorted({block for block, _ in found} - {-1}):
        for module, held in layout.modules.items():
            parts = {name: found.pop((block, name), None) for name in held.split()}
            if any(parts.values()):
                adapter.add_update(f"{layout.blocks}.{block}.{module}", _join(parts, layout, heads))
    unplaced = dict.fromkeys(update.sources[0] for update in found.values())
    adapter.faults += [
        Fault(Code.UNKNOWN_LAYOUT, key, f"has no place in a {family} model") for key in unplaced
    ]
    return adapter


def _join(parts: dict[str, Update | None], layout: _Layout, heads: _Heads | None) -> Update:
    first = next(filter(None, parts.values()))
    if len(parts) == 1:
        return first
    heights = [(heads.heights if heads else {}).get(name, first.shape[0]) for name in parts]
    whole = stacked(list(parts.values()), heights)
    return interleaved(whole, heights, heads.groups) if heads and layout.is_interleaved else whole


def _start(checkpoint: Checkpoint, dialect: Dialect, base: Any, dropout: Any) -> Adapter:
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "lora_dropout": as_number(dropout) or 0.0}
    named = {"base_model_name_or_path": base} if isinstance(base, str) and base != "null" else {}
    return Adapter(checkpoint, dialect, config=config | named)


_LIT_MODULES = {
    "attn.proj": "o",
    "mlp.fc": "fc",
    "mlp.fc_1": "gate",
    "mlp.fc_2": "up",
    "mlp.proj": "down",
    "attn.qkv": "qkv",
    "attn.attn": "qkv",
    "lm_head": "head",
}
_LIT_KEY = re.compile(rf"((?:transformer\.h\.(\d{{1,5}})\.)?({'|'.join(_LIT_MODULES)}))\.lora_[AB]")
_LIT_SETTINGS, _LIT_MODEL = "hyperparameters.yaml", "model_config.yaml"


def _is_litgpt(checkpoint: Checkpoint) -> bool:
    is_named = any(name.endswith(".pth.lora") for name in checkpoint.shards)
    return any(
        found[3] == "attn.qkv" or is_named for found in map(_LIT_KEY.fullmatch, checkpoint.tensors) if found
    )


def _read_litgpt(checkpoint: Checkpoint, options: ReadOptions) -> Adapter:
    settings, model = _read_yaml(checkpoint, _LIT_SETTINGS), _read_yaml(checkpoint, _LIT_MODEL)
    origin = [_as_section(model.get("hf_config")).get(field) for field in ("org", "name")]
    base = "/".join(map(str, origin)) if all(isinstance(part, str) for part in origin) else None
    adapter = _start(checkpoint, LITGPT, base, settings.get("lora_dropout"))
    alpha = _find_alpha(adapter, options, settings.get("lora_alpha"), _LIT_SETTINGS)
    heads = _Heads.read(model, "n_head", "n_query_groups", "head_size")
    found: _Projections = {}
    for stem, block, module, lora in _list_pairs(adapter, _LIT_KEY, alpha):
        try:
            parts: dict[str, Update] = {_LIT_MODULES[module]: lora}
            if module == "attn.attn":
                raise _UnknownLayout("is from litgpt before 0.5.5, whose releases order its rows differently")
            if module == "attn.qkv":
                parts = _split_litgpt(lora, heads, settings, model)
            found |= {(-1 if block is None else block, name): part for name, part in parts.items()}
        except _UnknownLayout as cause:
            adapter.faults.append(Fault(Code.UNKNOWN_LAYOUT, stem, str(cause)))
    return _place(adapter, options, found, heads)


def _split_litgpt(
    lora: Lora, heads: _Heads | None, settings: dict[str, Any], model: dict[str, Any]
) -> dict[str, Update]:
    """Split the factors of those of q, k and v that were trained. Each has its own rows in A and in B."""
    rank = lora.b.columns
    names = [part[0] for part in ("query", "key", "value") if as_flag(settings.get(f"lora_{part}"))]
    names = names if settings or lora.a.rows != 3 * rank else list("qkv")
    if heads is None or not names:
        raise _UnknownLayout(f"cannot be split without the run's {_LIT_MODEL if names else _LIT_SETTINGS}")
    heights = [heads.heights[name] for name in names]
    if (lora.a.rows, lora.b.rows) != (len(names) * rank, sum(heights)):
        raise _UnknownLayout(f"has other shapes than {_LIT_SETTINGS} and {_LIT_MODEL} give it")
    # Before 0.5.13, which added this field, litgpt took q to be as high as the model is wide.
    if len(names) < 3 and heads.heights["q"] != lora.a.columns and "rope_interleave" not in model:
        raise _UnknownLayout("may be from litgpt before 0.5.13, which put its rows elsewhere in such a model")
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


def _read_megatron(checkpoint: Checkpoint, options: ReadOptions) -> Adapter:
    run = _read_yaml(checkpoint, _RUN_CONFIG)
    model, settings = _as_section(run.get("model")), _as_section(run.get("peft"))
    adapter = _start(checkpoint, MEGATRON, model.get("hf_model_id"), settings.get("dropout"))
    alpha = _find_alpha(adapter, options, settings.get("alpha"), _RUN_CONFIG)
    heads = _Heads.read(model, "num_attention_heads", "num_query_groups", "kv_channels")
    found: _Projections = {}
    for stem, block, module, lora in _list_pairs(adapter, _MEGATRON_KEY, alpha):
        try:
            if checkpoint.format != "dcp":
                raise _UnknownLayout("is not in a distributed checkpoint, so it may be one process's part")
            for index, own in ({block: lora} if block is not None else _split_blocks(lora)).items():
                found |= {(index, n): part for n, part in _split_megatron(module, own, heads, model).items()}
        except _UnknownLayout as cause:
            adapter.faults.append(Fault(Code.UNKNOWN_LAYOUT, stem, str(cause)))
    return _place(adapter, options, found, heads)


def _split_blocks(lora: Lora) -> dict[int, Lora]:
    """Split the factors of a model whose blocks are all alike, which Megatron saves as one stack."""
    a, b = lora.a, lora.b
    if (len(a.shape), len(b.shape)) != (3, 3) or not a.rows == b.rows < 100_000:
        raise _UnknownLayout(
            f"has factors of {list(a.shape)} and {list(b.shape)}, which is no stack of blocks"
        )
    return {i: replace(lora, a=take_expert(a, i), b=take_expert(b, i)) for i in range(a.rows)}


def _split_megatron(
    module: str, lora: Lora, heads: _Heads | None, model: dict[str, Any]
) -> dict[str, Update]:
    if heads is None:
        raise _UnknownLayout(f"cannot be placed without the sizes in the run's {_RUN_CONFIG}")
    if module == "qkv":
        heights = list(heads.heights.values())
        if lora.b.rows != sum(heights) or as_flag(model.get("rotary_interleaved")):
            raise _UnknownLayout("has other rows than those of q, k and v in transformers")
        return dict(zip("qkv", unstacked(lora, heights, heads.groups), strict=True))
    if module == "fc1" and as_flag(model.get("gated_linear_unit")) and not lora.b.rows % 2:
        return dict(zip(("gate", "up"), unstacked(lora, [lora.b.rows // 2] * 2), strict=True))
    return {{"proj": "o", "fc1": "fc", "fc2": "down"}[module]: lora}


MEGATRON = Dialect("megatron", recognises=_is_megatron, reader=_read_megatron)
"""Megatron-Bridge's LoRA in a distributed checkpoint, with its settings in `run_config.yaml`."""
