"""mlx-lm's adapters: transposed factors, and one rank and one scale in a config of its own."""

import functools
import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from adapterctl.adapters.adapter import Adapter, Fault, SavedTensor, find_packing
from adapterctl.adapters.kind import ModuleFault
from adapterctl.adapters.kinds.wrappers import interleaved, split_stack, stacked
from adapterctl.adapters.names import layer_of, tails
from adapterctl.adapters.update import CURRENT_ORIENTATION, Lora, stack_experts
from adapterctl.architectures.language.experts import FUSED, PROJECTIONS, expert_module
from adapterctl.architectures.part import Part
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import Dialect, ReadOptions, Spelled, WriteOptions, plain_loras
from adapterctl.dialects.peft.config import PeftConfig, describe_language_lora, make_field_error
from adapterctl.dialects.peft.reader import own_config_name
from adapterctl.errors import Code, InputError
from adapterctl.errors.findings import doubt, note
from adapterctl.storage.names import ADAPTER_CONFIG
from adapterctl.storage.text import as_number, as_section, encode_json
from adapterctl.tensors import TensorRef, views

WEIGHTS_NAME = "adapters.safetensors"
PROVEN = Path(__file__).with_name("mlx.json")
"""mlx-lm's model types, and for each the modules that `make sweep-mlx` has shown to convert rightly."""
WHOLE = "whole tensors"

_ENDINGS = (".lora_a", ".lora_b", ".m")
_EMBEDDINGS = ("embed_tokens", "wte", "embed_in", "word_embeddings", "tok_embeddings")

_BLOCK = re.compile(r"(?:language_model\.)?model\.layers\.\d+\.")
_SWITCH = re.compile(r"(.*)\.(?:switch_mlp|(?<=\.mlp\.)experts)\.(gate|up|down)_proj")
_GPT_OSS = re.compile(r"(.*\.mlp\.experts)\.(?:gate|up|down)_proj")


def recognises(checkpoint: Checkpoint) -> bool:
    if any(key.endswith(_ENDINGS[:2]) for key in checkpoint.tensors):
        return True
    is_named = any(name.endswith(WEIGHTS_NAME) for name in checkpoint.shards)
    return is_named and "fine_tune_type" in (checkpoint.read_side_json(ADAPTER_CONFIG) or {})


def read(adapter: Adapter, options: ReadOptions) -> Adapter:
    checkpoint, config, label = adapter.checkpoint, options.config, options.config_label
    if config is None:
        name = own_config_name(checkpoint)
        config, label = checkpoint.read_side_json(name) or {}, f"the {name} of {checkpoint.label}"
    adapter.config = describe_language_lora(config.get("model"))
    kind = str(config.get("fine_tune_type", "")).strip().lower()
    whole = {key: tensor for key, tensor in checkpoint.tensors.items() if not key.endswith(_ENDINGS)}
    for key, tensor in whole.items():
        if kind == "full":
            adapter.add_saved(_from_mlx(key), SavedTensor(tensor, key, "base"))
        else:
            adapter.add_fault(Code.UNKNOWN_TENSOR, key)
    pairs = dict(adapter.find_pairs(checkpoint.tensors, *_ENDINGS))
    for module, lora in pairs.items():
        with adapter.recording_fault(module):
            _add_module(adapter, module, lora)
        if kind in ("lora", "dora") and lora.label != kind:
            adapter.add_fault(Code.CONFIG_MISMATCH, module, f"is not {kind}, as fine_tune_type says")
    if len(whole) < len(checkpoint.tensors):
        _set_scales(adapter, config, label, options)
    for owner in dict.fromkeys(found[1] for found in map(_GPT_OSS.fullmatch, pairs) if found):
        _fuse_experts(adapter, owner)
    return adapter


def _add_module(adapter: Adapter, module: str, lora: Lora) -> None:
    name, embedding = _from_mlx(module), module.rpartition(".")[2] in _EMBEDDINGS
    if embedding and lora.magnitude is not None:
        raise ModuleFault(Code.UNKNOWN_TENSOR, "has a DoRA magnitude per token, and peft one per channel")
    if len(lora.a.shape) == len(lora.b.shape) == 2:
        a, b = views.transpose(lora.a), views.transpose(lora.b)
        adapter.add_update(name, replace(lora, a=a, b=b, embedding=embedding))
    elif switch := _SWITCH.fullmatch(name):
        block, projection = switch.groups()
        ending = PROJECTIONS[projection][block.endswith("block_sparse_moe")]
        for index, expert in enumerate(split_stack(lora)):
            adapter.add_update(f"{block}.experts.{index}.{ending}", expert)
    else:
        cause = f"are {list(lora.a.shape)} and {list(lora.b.shape)}"
        adapter.faults.append(find_packing(module, lora) or Fault(Code.MISMATCHED_FACTORS, module, cause))


def _fuse_experts(adapter: Adapter, owner: str) -> None:
    """Join gpt-oss's experts, which transformers has only as two parameters. Gate and up alternate in one."""
    for parameter, roles in FUSED.items():
        experts = []
        for index in itertools.count():
            parts = [adapter.updates.pop(f"{owner}.{index}.{role}_proj", None) for role in roles]
            if not (first := next(filter(None, parts), None)):
                break
            heights = [first.shape[0]] * len(roles)
            experts.append(interleaved(stacked(parts, heights), heights, heights[0]).as_lora())
        loras = [lora for lora in experts if lora and lora.is_additive]
        if len(loras) < len(experts) or len({(lora.shape, lora.rank) for lora in loras}) > 1:
            adapter.add_fault(Code.UNKNOWN_LAYOUT, owner, "has experts that form no one parameter")
        elif loras:
            adapter.add_update(f"{owner}.{parameter}", stack_experts(loras, transposed=False))
            # peft has no dropout on parameters, and the version tells readers the orientation.
            adapter.config |= {"lora_dropout": 0.0, "peft_version": ".".join(map(str, CURRENT_ORIENTATION))}


def _set_scales(adapter: Adapter, config: dict[str, Any], label: str, options: ReadOptions) -> None:
    parameters = as_section(config.get("lora_parameters"))
    stated = {field: as_number(parameters.get(field)) for field in ("scale", "rank", "alpha", "dropout")}
    for field, number in stated.items():
        if number is None and parameters.get(field) is not None:
            raise make_field_error(label, f"lora_parameters.{field}", parameters[field], "a number")
    scale, rank, alpha, dropout = stated.values()
    if scale == 0 and options.alpha is not None:
        scale = None
    other = PeftConfig(config if "lora_alpha" in config else {"lora_alpha": options.alpha}, label)
    if scale is None and other.stated_alpha is None:
        adapter.add_fault(Code.NO_ALPHA, adapter.label)
        return
    adapter.alpha_source = label if scale is not None or "lora_alpha" in config else "--alpha"
    for module, lora in adapter.loras().items():
        own = other.scale(module, lora.rank) if scale is None else scale
        if scale is not None:
            options.refuse_other_alpha(label, scale * lora.rank)
        adapter.updates[module] = lora.restated(own, own * lora.rank)
        if rank not in (None, lora.rank):
            cause = f"has rank {lora.rank}, but the config says {rank}"
            adapter.add_fault(Code.CONFIG_MISMATCH, module, cause)
    if dropout is not None:
        adapter.config["lora_dropout"] = dropout
    if scale is not None and alpha not in (None, rank) and "lora_layers" in config:
        doubt(
            Code.ALPHA_ASSUMED,
            f"{label} has both scale and alpha, and mlx-lm before 0.15 multiplied that scale by alpha/rank",
            "Pass a --config that has no alpha, and the scale that training used.",
        )


def list_refused(checkpoint: Checkpoint, depth: float | None) -> Iterator[str]:
    """What mlx-lm's loader would stop at. `depth` is the base's number of layers, if that is known."""
    config = checkpoint.read_side_json(ADAPTER_CONFIG) or {}
    parameters = as_section(config.get("lora_parameters"))
    if WEIGHTS_NAME not in checkpoint.shards:
        yield f"its weights are not named {WEIGHTS_NAME}"
    if config.get("fine_tune_type") == "full":
        return
    yield from (f"lora_parameters lacks {f}" for f in ("rank", "scale", "dropout") if f not in parameters)
    count, keys = as_number(config.get("num_layers")), parameters.get("keys")
    if count is None:
        yield "num_layers is missing"
    first = depth - count if depth and count and count > 0 else 0
    for module in dict.fromkeys(key.rpartition(".")[0] for key in checkpoint.tensors):
        is_listed = not isinstance(keys, list) or any(tail in keys for tail in tails(module))
        if not is_listed or ((layer := layer_of(module)) is not None and layer < first):
            yield f"its config does not select {module}"


def write(adapter: Adapter, options: WriteOptions) -> Spelled:
    config = options.base.config if options.base else {}
    is_dora = any(lora.magnitude is not None for lora in adapter.loras().values())
    tied = options.is_tied

    def obstacle(module: str, lora: Lora) -> str | None:
        if is_dora and (lora.magnitude is None or lora.embedding or expert_module(module)):
            return "is no linear layer with DoRA, which is all that MLX's DoRA can be given"
        if tied and module != adapter.table_for_head and (lora.embedding or module == "lm_head"):
            return "is tied to its twin, and MLX would apply one update to both embedding and head"
        return None

    loras = _make_uniform(plain_loras(adapter, "MLX", obstacle), options.fold_scale)
    spelled = Spelled(WEIGHTS_NAME, dict(_tensors(loras, config)), {"format": "mlx"})
    values = _make_config(adapter, spelled.tensors, next(iter(loras.values())), config)
    spelled.side_files[ADAPTER_CONFIG] = encode_json(values)
    tables = [module for module, lora in loras.items() if lora.embedding or module == "lm_head"]
    if tables and options.base is None and adapter.dialect is not DIALECT:
        message = "if the base ties its embedding and head, MLX has one layer for both"
        doubt(Code.LOADERS_DIFFER, message, "Use `adapterctl remap-keys --to mlx --base`.", tables)
    return spelled


def _make_uniform(loras: dict[str, Lora], folds: bool) -> dict[str, Lora]:
    rank = max(lora.rank for lora in loras.values())
    scale = Counter(lora.scale for lora in loras.values()).most_common(1)[0][0]
    scale = 1.0 if folds or not scale else scale
    if any(lora.scale != scale for lora in loras.values()):
        note(Code.SCALE_FOLDED, f"MLX has one scale, {scale:g}; other scales are folded into the factors")
    if any(lora.rank != rank for lora in loras.values()):
        note(Code.PADDED, f"MLX has one rank, so smaller factors are padded with zeros to {rank}")
    return {module: lora.with_scale(scale).padded(rank) for module, lora in loras.items()}


def _make_config(
    adapter: Adapter, tensors: Iterable[str], like: Lora, config: dict[str, Any]
) -> dict[str, Any]:
    """MLX's config, where every update has the rank, the scale and the kind of `like`."""
    modules = list(dict.fromkeys(key.rpartition(".")[0] for key in tensors))
    blocks = {module: found.end() for module in modules if (found := _BLOCK.match(module))}
    # MLX counts from the last layer, so anything but -1 (all) needs the base's depth.
    depth = as_number(config.get("num_hidden_layers"))
    first = min((layer_of(module) or 0 for module in blocks), default=0)
    dropout = adapter.config.get("lora_dropout") or 0.0
    keys = sorted({module[blocks.get(module, 0) :] for module in modules})
    return {
        "model": adapter.base_model,
        "fine_tune_type": "lora" if like.magnitude is None else "dora",
        "num_layers": int(depth) - first if depth and depth > first else -1,
        "lora_parameters": {"rank": like.rank, "scale": float(like.scale), "dropout": dropout, "keys": keys},
    }


def _tensors(loras: dict[str, Lora], config: dict[str, Any]) -> Iterator[tuple[str, TensorRef]]:
    stacks: dict[str, dict[int, Lora]] = defaultdict(dict)
    for module, lora in loras.items():
        name = _to_mlx(module, config)
        if one := expert_module(name):
            stacks[f"{one.owner.removesuffix('experts')}switch_mlp.{one.role}_proj"][one.expert] = lora
            continue
        yield f"{name}.lora_a", views.transpose(lora.a)
        yield f"{name}.lora_b", views.transpose(lora.b)
        if lora.magnitude is not None:
            yield f"{name}.m", views.reshape(lora.magnitude, (lora.magnitude.numel,))
    stated = map(as_number, map(config.get, ("num_experts", "num_local_experts", "n_routed_experts")))
    count = int(max([*filter(None, stated), *(max(experts) + 1 for experts in stacks.values()), 0]))
    for name, experts in stacks.items():
        for role in ("a", "b"):
            factors = {index: getattr(lora, role) for index, lora in experts.items()}
            like = next(iter(factors.values()))
            if any(factor.shape != like.shape for factor in factors.values()):
                raise InputError(f"the experts of {name} differ in shape", code=Code.MISMATCHED_FACTORS)
            parts = [factors.get(index) or views.zeros(like.dtype, like.shape) for index in range(count)]
            yield f"{name}.lora_{role}", views.reshape(views.join(parts), (count, *like.shape))


@functools.cache
def read_sweep() -> dict[str, Any]:
    return dict(json.loads(PROVEN.read_text(encoding="utf-8")))


def doubt_unproven(label: str, keys: Iterable[str], base: Part | None) -> None:
    """Doubt `keys` unless the sweep has them. mlx-lm renames, splits or rescales some families' weights."""
    if base is None or not base.model_type:
        message = f"{label}: mlx-lm rescales the weights of some families, and the base's family is not known"
        hint = "Pass the model's folder or Hub id as --base, to `adapterctl remap-keys` or `merge`."
        doubt(Code.UNSUPPORTED_ARCHITECTURE, message, hint)
    elif unproven := set(map(generalise, keys)).difference(read_sweep()["families"].get(base.model_type, ())):
        message = f"{label}: in {base.model_type} models, mlx-lm may hold some of its weights in another form"
        hint = "Merge it where it was trained (`adapterctl merge` or `mlx_lm.fuse`), and convert the model."
        doubt(Code.UNSUPPORTED_ARCHITECTURE, message, hint, sorted(unproven))


def generalise(key: str) -> str:
    """The module of one of MLX's keys, without its block."""
    module = _BLOCK.sub("", key.rpartition(".")[0])
    return re.sub(r"\.\d+\.", ".N.", module) if key.endswith(_ENDINGS) else WHOLE


def _from_mlx(name: str) -> str:
    name = name.removeprefix("language_model.") if name.startswith("language_model.lm_head") else name
    return re.sub(r"^language_model\.model\.", "model.language_model.", name)


def _to_mlx(name: str, config: dict[str, Any]) -> str:
    if config.get("model_type") == "mixtral":
        name = name.replace(".mlp.", ".block_sparse_moe.")
    if name == "lm_head" and "text_config" in config:
        return "language_model.lm_head"
    return re.sub(r"^model\.language_model\.", "language_model.model.", name)


DIALECT = Dialect(
    "mlx",
    recognises=recognises,
    reader=read,
    writer=write,
    has_one_tied_layer=True,
    lists_modules=True,
    needs_folder=True,
)
