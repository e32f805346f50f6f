"""mistral-finetune's `lora.safetensors`: Mistral's names and row order, with the scale in `params.json`."""

from __future__ import annotations

import re
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter, Fault
from adapterctl.architectures.language.mistral import PARAMS, RENAMINGS, ROTATED, count_heads
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import Dialect, ReadOptions
from adapterctl.dialects.peft.reading import PEFT
from adapterctl.errors import Code, InputError
from adapterctl.storage.text import as_number
from adapterctl.tensors import views

_KEY = re.compile(r"layers\.\d+\.(attention\.w[qkvo]|feed_forward\.(experts\.\d+\.)?w[123])\.lora_A\.weight")


def recognises(checkpoint: Checkpoint) -> bool:
    has_params = checkpoint.folder is not None and checkpoint.folder.has(PARAMS)
    return has_params and any(map(_KEY.fullmatch, checkpoint.tensors))


def read(checkpoint: Checkpoint, options: ReadOptions) -> Adapter:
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
        native, dialect=DIALECT, updates={}, saved=saved, faults=faults, configured_modules=frozenset()
    )
    for module, update in native.updates.items():
        parent, _, layer = _rename(f"{module}.").removesuffix(".").rpartition(".")
        if layer in ROTATED:
            layer, field = ROTATED[layer]
            lora, heads = update.as_lora(), count_heads(params, field)
            if lora is None or not lora.is_additive or not heads or lora.b.rows % (2 * heads):
                cause = f"has {update.shape[0]} rows, which the {field} of {label} does not divide into pairs"
                faults.append(Fault(Code.CONFIG_MISMATCH, module, cause))
                continue
            pairs = views.reshape(lora.b, (heads, lora.b.rows // heads // 2, 2, lora.rank))
            update = replace(lora, b=views.reshape(views.permute(pairs, (0, 2, 1, 3)), lora.b.shape))
        adapter.updates[f"{parent}.{layer}".lstrip(".")] = update
    return adapter


def _rename(name: str) -> str:
    for rule in RENAMINGS:
        name = rule.rename(name)[0]
    return name


DIALECT = Dialect("mistral", recognises=recognises, reader=read)
