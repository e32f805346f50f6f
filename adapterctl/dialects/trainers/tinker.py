"""Tinker's adapters: peft's files, under the names of Tinker's own models."""

from __future__ import annotations

import re
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter, Fault
from adapterctl.adapters.kinds.rows import stacked
from adapterctl.adapters.names import unwrapped
from adapterctl.adapters.update import Lora
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import Dialect, ReadOptions
from adapterctl.dialects.peft.config import PeftConfig
from adapterctl.dialects.peft.fields import TARGETING
from adapterctl.dialects.peft.reading import PEFT
from adapterctl.errors import Code
from adapterctl.tensors import views
from adapterctl.tensors.ref import TensorRef

_OWN_KEY = re.compile(r"\.(unembed_tokens|linear_attn\.in_proj_[qkv])\.lora_A\.weight$")
_EXPERTS = re.compile(r"(.*\.experts)\.(w[123])\.lora_[AB]\.weight")


def recognises(checkpoint: Checkpoint) -> bool:
    keys = [key for key in checkpoint.tensors if key.endswith(".lora_A.weight")]
    return any(
        _OWN_KEY.search(key) or (len(checkpoint.tensors[key].shape) == 3 and _EXPERTS.fullmatch(key))
        for key in keys
    )


def read(checkpoint: Checkpoint, options: ReadOptions) -> Adapter:
    read_as_peft = PEFT.read(checkpoint, options)
    # peft's reader knows no stacks of experts, so what it made of them is discarded.
    stacks = {key: tensor for key, tensor in checkpoint.tensors.items() if _EXPERTS.fullmatch(key)}
    names = {*stacks, *(unwrapped(key).rpartition(".lora_")[0] for key in stacks)}
    adapter = replace(
        read_as_peft,
        dialect=DIALECT,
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
    """Without all three, their rows in the one weight are not known, and binding refuses them."""
    if all(stem + part in adapter.updates for part in "qkv"):
        parts = [adapter.updates.pop(stem + part) for part in "qkv"]
        adapter.add_update(f"{stem}qkv", stacked(parts, [part.shape[0] for part in parts]))


def _add_experts(adapter: Adapter, sources: tuple[str, str], a: TensorRef, b: TensorRef) -> None:
    """Either factor may be stored once for all experts."""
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
        own_a, own_b = (views.window(t, index % t.rows * t.columns, t.shape[1:]) for t in (a, b))
        scale = config.scale(module, own_a.rows or 1)
        adapter.add_update(
            module, Lora(a=own_a, b=own_b, scale=scale, alpha=config.alpha(module), sources=sources)
        )


DIALECT = Dialect("tinker", recognises=recognises, reader=read)
