"""mlx-lm's adapters: transposed factors, and one rank and one scale in a config of its own."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from adapterctl.adapters.adapter import Adapter, Fault, SavedTensor
from adapterctl.adapters.names import layer_of
from adapterctl.adapters.update import Lora
from adapterctl.architectures.language.experts import take_expert
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import Dialect, ReadOptions, Spelled, WriteOptions, is_tied, plain_loras
from adapterctl.dialects.peft.config import PeftConfig
from adapterctl.dialects.peft.reader import own_config_name
from adapterctl.errors import Code, InputError
from adapterctl.errors.findings import note
from adapterctl.storage.names import ADAPTER_CONFIG
from adapterctl.storage.text import as_number, encode_json
from adapterctl.tensors import views
from adapterctl.tensors.ref import TensorRef

WEIGHTS_NAME = "adapters.safetensors"

_ROLES = ("lora_a", "lora_b", "m")
_EMBEDDINGS = ("embed_tokens", "wte", "embed_in", "word_embeddings", "tok_embeddings")
# transformers' name, and MLX's.
_MOVES = (("model.language_model.", "language_model.model."),)
_BLOCK = re.compile(r"(?:language_model\.)?model\.layers\.\d+\.")
_SWITCH = re.compile(r"(.*)\.switch_mlp\.(gate|up|down)_proj")
_EXPERT = re.compile(r"(.*)\.experts\.(\d{1,5})\.(gate_proj|up_proj|down_proj|w1|w2|w3)")
_MIXTRAL = {"gate": "w1", "up": "w3", "down": "w2"}


def recognises(checkpoint: Checkpoint) -> bool:
    if any(key.endswith((".lora_a", ".lora_b")) for key in checkpoint.tensors):
        return True
    is_named = any(name.endswith(WEIGHTS_NAME) for name in checkpoint.shards)
    return is_named and "fine_tune_type" in (checkpoint.read_side_json(ADAPTER_CONFIG) or {})


def read(checkpoint: Checkpoint, options: ReadOptions) -> Adapter:
    config, label = options.config, options.config_label
    if config is None:
        name = own_config_name(checkpoint)
        config, label = checkpoint.read_side_json(name) or {}, f"the {name} of {checkpoint.label}"
    adapter = Adapter(checkpoint, DIALECT, config={"peft_type": "LORA", "task_type": "CAUSAL_LM"})
    if isinstance(config.get("model"), str):
        adapter.config["base_model_name_or_path"] = config["model"]
    kind = str(config.get("fine_tune_type", "")).strip().lower()
    modules: dict[str, dict[str, TensorRef]] = defaultdict(dict)
    for key, tensor in checkpoint.tensors.items():
        module, _, role = key.rpartition(".")
        if role in _ROLES and module:
            modules[module][role] = tensor
        elif kind == "full":
            adapter.add_saved(_from_mlx(key), SavedTensor(tensor, key, "base"))
        else:
            adapter.faults.append(Fault(Code.UNKNOWN_TENSOR, key))
    for module, parts in modules.items():
        _add_module(adapter, module, parts)
        if kind in ("lora", "dora") and ("m" in parts) != (kind == "dora"):
            adapter.faults.append(
                Fault(Code.CONFIG_MISMATCH, module, f"is not {kind}, as fine_tune_type says")
            )
    if modules:
        _set_scales(adapter, config, label, options)
    if not checkpoint.tensors:
        adapter.faults.append(Fault(Code.NO_TENSORS, checkpoint.label))
    return adapter


def _add_module(adapter: Adapter, module: str, parts: dict[str, TensorRef]) -> None:
    sources = tuple(f"{module}.{role}" for role in parts)
    if "lora_a" not in parts or "lora_b" not in parts:
        adapter.faults += [Fault(Code.UNPAIRED_TENSOR, source) for source in sources]
        return
    a, b, name = parts["lora_a"], parts["lora_b"], _from_mlx(module)
    lora = Lora(a=a, b=b, scale=1.0, magnitude=parts.get("m"), sources=sources)
    embedding = module.rpartition(".")[2] in _EMBEDDINGS
    switch = _SWITCH.fullmatch(name)
    if embedding and lora.magnitude is not None:
        cause = "has a DoRA magnitude per token, where peft has one per channel"
        adapter.faults.append(Fault(Code.UNKNOWN_TENSOR, f"{module}.m", cause))
    elif len(a.shape) == len(b.shape) == 2:
        adapter.add_update(
            name, replace(lora, a=views.transpose(a), b=views.transpose(b), embedding=embedding)
        )
    elif switch and len(a.shape) == len(b.shape) == 3 and a.rows == b.rows <= 99_999 and a.numel and b.numel:
        block, projection = switch.groups()
        ending = _MIXTRAL[projection] if block.endswith("block_sparse_moe") else f"{projection}_proj"
        for index in range(a.rows):
            expert = replace(lora, a=take_expert(a, index), b=take_expert(b, index))
            adapter.add_update(f"{block}.experts.{index}.{ending}", expert)
    elif not a.numel or not b.numel or min(len(a.shape), len(b.shape)) < 2:
        adapter.add_update(name, lora)  # It records which of them is empty or flat.
    else:
        adapter.faults.append(
            Fault(Code.MISMATCHED_FACTORS, module, f"are {list(a.shape)} and {list(b.shape)}")
        )


def _set_scales(adapter: Adapter, config: dict[str, Any], label: str, options: ReadOptions) -> None:
    parameters = config.get("lora_parameters")
    parameters = parameters if isinstance(parameters, dict) else {}
    stated = {}
    for field in ("scale", "rank", "alpha", "dropout"):
        if parameters.get(field) is not None:
            if (number := as_number(parameters[field])) is None:
                raise InputError(
                    f"{label}: lora_parameters.{field} is {parameters[field]!r:.60}, not a number",
                    code=Code.BAD_CONFIG,
                    hint="Correct the file, or pass another with --config.",
                )
            stated[field] = number
    if stated.get("scale") == 0 and options.alpha is not None:
        del stated["scale"]
    other = PeftConfig(config if "lora_alpha" in config else {"lora_alpha": options.alpha}, label)
    if "scale" not in stated and other.stated_alpha is None:
        adapter.faults.append(Fault(Code.NO_ALPHA, adapter.label))
        return
    adapter.alpha_source = label if "scale" in stated or "lora_alpha" in config else "--alpha"
    for module, lora in adapter.loras().items():
        scale = stated["scale"] if "scale" in stated else other.scale(module, lora.rank)
        if "scale" in stated:
            options.refuse_other_alpha(label, scale * lora.rank)
        adapter.updates[module] = replace(lora, scale=scale, alpha=scale * lora.rank)
        if stated.get("rank", lora.rank) != lora.rank:
            cause = f"has rank {lora.rank}, but the config says {stated['rank']}"
            adapter.faults.append(Fault(Code.CONFIG_MISMATCH, module, cause))
    if "dropout" in stated:
        adapter.config["lora_dropout"] = stated["dropout"]
    if (
        {"scale", "alpha"} <= stated.keys()
        and stated["alpha"] != stated.get("rank")
        and "lora_layers" in config
    ):
        note(
            Code.ALPHA_ASSUMED,
            f"{label} has both scale and alpha. The scale {stated['scale']:g} is used, as in mlx-lm 0.15 and "
            "later; for a run on an earlier release, pass a config whose scale is multiplied by alpha/rank",
        )


def write(adapter: Adapter, options: WriteOptions) -> Spelled:
    config = options.base.config if options.base else {}
    is_dora = any(lora.magnitude is not None for lora in adapter.loras().values())
    tied = options.base is not None and is_tied(options.base)

    def obstacle(module: str, lora: Lora) -> str | None:
        if is_dora and (lora.magnitude is None or lora.embedding or _EXPERT.fullmatch(module)):
            return "is no linear layer with DoRA, which is all that MLX's DoRA can be given"
        if tied and module != adapter.table_for_head and (lora.embedding or module == "lm_head"):
            return "is tied to its twin, and MLX would apply one update to both embedding and head"
        return None

    loras = _make_uniform(plain_loras(adapter, "MLX", obstacle), options.fold_scale)
    spelled = Spelled(WEIGHTS_NAME, dict(_tensors(loras, config)), {"format": "mlx"})
    values = _make_config(adapter, spelled.tensors, next(iter(loras.values())), config)
    spelled.side_files[ADAPTER_CONFIG] = encode_json(values)
    if options.base is None and any(lora.embedding for lora in loras.values()):
        note(
            Code.LOADERS_DIFFER,
            "on a tied base, MLX applies the embedding's update to the head too; --base checks that",
        )
    return spelled


def _make_uniform(loras: dict[str, Lora], folds: bool) -> dict[str, Lora]:
    rank = max(lora.rank for lora in loras.values())
    scale = Counter(lora.scale for lora in loras.values()).most_common(1)[0][0]
    scale = 1.0 if folds or not scale else scale
    if any(lora.scale != scale for lora in loras.values()):
        note(
            Code.SCALE_FOLDED,
            f"MLX has one scale, {scale:g}; what differs from it is folded into the factors",
        )
    if any(lora.rank != rank for lora in loras.values()):
        note(Code.PADDED, f"MLX has one rank, so smaller factors are padded with zeros to {rank}")
    return {module: lora.with_scale(scale).padded(rank) for module, lora in loras.items()}


def _make_config(
    adapter: Adapter, tensors: Iterable[str], like: Lora, config: dict[str, Any]
) -> dict[str, Any]:
    """MLX's config, where every update has the rank, the scale and the kind of `like`."""
    modules = list(dict.fromkeys(key.rpartition(".")[0] for key in tensors))
    blocks = {module: found.end() for module in modules if (found := _BLOCK.match(module))}
    if foreign := [m for m in modules if m not in blocks and layer_of(m) is not None]:
        note(
            Code.LOADERS_DIFFER,
            f"mlx-lm may know {foreign[0]} by another name; it reports keys that it cannot place",
        )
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
        if expert := _EXPERT.fullmatch(name):
            projection = {w: p for p, w in _MIXTRAL.items()}.get(expert[3], expert[3].removesuffix("_proj"))
            stacks[f"{expert[1]}.switch_mlp.{projection}_proj"][int(expert[2])] = lora
            continue
        yield f"{name}.lora_a", views.transpose(lora.a)
        yield f"{name}.lora_b", views.transpose(lora.b)
        if lora.magnitude is not None:
            yield f"{name}.m", views.reshape(lora.magnitude, (lora.magnitude.numel,))
    stated = (
        as_number(config.get(field)) for field in ("num_experts", "num_local_experts", "n_routed_experts")
    )
    count = int(max([*filter(None, stated), *(max(experts) + 1 for experts in stacks.values()), 0]))
    for name, experts in stacks.items():
        for role in ("a", "b"):
            factors = {index: getattr(lora, role) for index, lora in experts.items()}
            like = next(iter(factors.values()))
            if any(factor.shape != like.shape for factor in factors.values()):
                raise InputError(f"the experts of {name} differ in shape", code=Code.MISMATCHED_FACTORS)
            parts = [factors.get(index) or views.zeros(like.dtype, like.shape) for index in range(count)]
            yield f"{name}.lora_{role}", views.reshape(views.join(parts), (count, *like.shape))


def _from_mlx(name: str) -> str:
    name = name.removeprefix("language_model.") if name.startswith("language_model.lm_head") else name
    return next((ours + name[len(theirs) :] for ours, theirs in _MOVES if name.startswith(theirs)), name)


def _to_mlx(name: str, config: dict[str, Any]) -> str:
    if config.get("model_type") == "mixtral":
        name = name.replace(".mlp.", ".block_sparse_moe.")
    if name == "lm_head" and "text_config" in config:
        return "language_model.lm_head"
    return next((theirs + name[len(ours) :] for ours, theirs in _MOVES if name.startswith(ours)), name)


DIALECT = Dialect(
    "mlx",
    recognises=recognises,
    reader=read,
    writer=write,
    has_one_tied_layer=True,
    lists_modules=True,
    needs_folder=True,
)
