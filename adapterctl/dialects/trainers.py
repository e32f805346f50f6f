"""Dialects that are one trainer's own. They are read, and not written."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter, Fault
from adapterctl.adapters.kinds.rows import stacked
from adapterctl.adapters.names import unwrapped
from adapterctl.adapters.update import Lora
from adapterctl.architectures.language.conversions import RotaryPairs
from adapterctl.architectures.language.experts import take_expert
from adapterctl.architectures.language.mistral import PARAMS, RENAMINGS, ROTATED, count_heads
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import Dialect, ReadOptions
from adapterctl.dialects.peft.config import TARGETING, PeftConfig
from adapterctl.dialects.peft.reader import PEFT
from adapterctl.errors import Code, InputError
from adapterctl.storage.text import as_number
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
