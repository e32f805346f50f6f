"""llama.cpp's LoRA files."""

from __future__ import annotations

import math
import re
from collections import Counter
from typing import Any

from adapterctl.adapters.adapter import Adapter, Fault
from adapterctl.adapters.update import Lora
from adapterctl.architectures.language import gguf as layout
from adapterctl.architectures.language.conversions import RotaryPairs
from adapterctl.architectures.language.experts import take_expert
from adapterctl.architectures.language.gguf import ARCHITECTURES
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.gguf_header import Header
from adapterctl.dialects.dialect import Dialect, ReadOptions, Spelled, WriteOptions, is_tied, plain_loras
from adapterctl.errors import Code, InputError, UnsupportedError, UsageError
from adapterctl.errors.findings import note
from adapterctl.storage.text import as_number
from adapterctl.tensors import views
from adapterctl.tensors.dtypes import BF16, F16, F32
from adapterctl.tensors.ref import TensorRef

FILE_NAME = "adapter.gguf"
_ALPHA = "adapter.lora.alpha"
_KNOWN_ENTRIES = ("adapter.type", _ALPHA, "adapter.lora.task_name", "adapter.lora.prompt_prefix")
_HEAD_FIELDS = ("num_attention_heads", "num_key_value_heads")
_WRITTEN = re.compile(r"token_embd|output|blk\.\d+\.(attn_([qkv]|output)|ffn_(gate|up|down))")
_FACTOR = re.compile(r"(.+)\.weight\.lora_([ab])")


def recognises(checkpoint: Checkpoint) -> bool:
    return checkpoint.header is not None and any(map(_FACTOR.fullmatch, checkpoint.tensors))


def read(checkpoint: Checkpoint, options: ReadOptions) -> Adapter:
    header = checkpoint.header
    assert header is not None
    adapter = Adapter(checkpoint, DIALECT, config={"peft_type": "LORA", "task_type": "CAUSAL_LM"})
    if url := header.get("general.base_model.0.repo_url", str):
        adapter.config["base_model_name_or_path"] = "/".join(url.split("/")[-2:])
    adapter.faults += [
        Fault(Code.UNKNOWN_FIELD, key)
        for key in header.entries
        if key.startswith("adapter.") and key not in (*_KNOWN_ENTRIES, *options.ignore_fields)
    ]
    alpha = _read_alpha(adapter, header, options)
    names = layout.find_names(header.architecture, checkpoint.tensors)
    if names is None:
        adapter.faults.append(Fault(Code.UNSUPPORTED_ARCHITECTURE, header.architecture))
    sizes = layout.read_sizes(header)
    if not sizes.keys() & _HEAD_FIELDS and options.open_base and header.architecture == "llama":
        sizes = options.open_base().config
    for module, (a, b, sources) in _pair_factors(adapter).items():
        name = names.to_transformers(module) if names else module + ".#" * (len(a.shape) == 3)
        if name is None:
            adapter.faults += [Fault(Code.UNKNOWN_TENSOR, source) for source in sources]
            continue
        for own_name, (down, up) in _arrange_factors(adapter, module, name, a, b, sizes).items():
            own, is_table = alpha or down.rows, module == "token_embd"
            lora = Lora(a=down, b=up, scale=own / down.rows, alpha=own, sources=sources, embedding=is_table)
            adapter.add_update(own_name, lora)
    return adapter


def _arrange_factors(
    adapter: Adapter, module: str, name: str, a: TensorRef, b: TensorRef, sizes: dict[str, Any]
) -> dict[str, tuple[TensorRef, TensorRef]]:
    """A and B as peft has them, by module. In `name`, `#` stands for an expert's number."""
    header = adapter.checkpoint.header
    if "#" in name and len(a.shape) == len(b.shape) == 3 and a.rows == b.rows:
        return {name.replace("#", str(n)): (take_expert(a, n), take_expert(b, n)) for n in range(a.rows)}
    if "#" in name or not len(a.shape) == len(b.shape) == 2:
        adapter.faults.append(
            Fault(Code.MISMATCHED_FACTORS, name, f"are {list(a.shape)} and {list(b.shape)}")
        )
        return {}
    if header and layout.is_rotated(header.architecture, module):
        if layout.count_heads(sizes, module):
            b = _find_pairs(sizes, module, b.rows, adapter.label).separate(b)
        else:
            adapter.faults.append(Fault(Code.NO_BASE, name))
    return {name: (views.transpose(a) if module == "token_embd" else a, b)}


def _read_alpha(adapter: Adapter, header: Header, options: ReadOptions) -> float:
    """Read alpha, or return 0 if there is none, which llama.cpp takes for a scale of 1."""
    alpha = header.get(_ALPHA, float) or 0.0
    if options.config is not None:
        raise UsageError(
            f"{adapter.label} is a GGUF adapter, which takes no --config",
            hint="--scale changes its strength.",
        )
    if not math.isfinite(alpha) or (_ALPHA in header.entries and header.get(_ALPHA, float) is None):
        raise InputError(
            f"{adapter.label}: {_ALPHA} is not a finite float", code=Code.BAD_HEADER, hint="Convert it again."
        )
    if alpha:
        options.refuse_other_alpha(adapter.label, alpha)
        adapter.alpha_source = "the file's header"
    elif options.alpha is not None:
        alpha, adapter.alpha_source = options.alpha, "--alpha"
    else:
        note(Code.ALPHA_ASSUMED, f"{adapter.label} states no alpha, so its scale is 1, as in llama.cpp")
    return alpha


def _pair_factors(adapter: Adapter) -> dict[str, tuple[TensorRef, TensorRef, tuple[str, ...]]]:
    tensors = adapter.checkpoint.tensors
    pairs: dict[str, tuple[TensorRef, TensorRef, tuple[str, ...]]] = {}
    for key in tensors:
        if factor := _FACTOR.fullmatch(key):
            sources = (f"{key[:-1]}a", f"{key[:-1]}b")
            if all(source in tensors for source in sources):
                pairs[factor[1]] = (tensors[sources[0]], tensors[sources[1]], sources)
            else:
                adapter.faults.append(Fault(Code.UNPAIRED_TENSOR, key))
        elif key.endswith("_norm.weight"):
            adapter.skipped[key] = "llama.cpp ignores an adapter's norms"
        else:
            adapter.faults.append(Fault(Code.UNKNOWN_TENSOR, key))
    return pairs


def write(adapter: Adapter, options: WriteOptions) -> Spelled:
    config = options.base.config if options.base else {}
    base = options.base.label if options.base else "the base"
    architecture = ARCHITECTURES.get(str(config.get("model_type")).lower())
    if options.base is None or architecture is None:
        raise UnsupportedError(
            f"GGUF adapters are not written for {base}, whose model_type is {config.get('model_type')}",
            code=Code.UNSUPPORTED_ARCHITECTURE,
            hint=f"Pass a base whose config.json names one of: {', '.join(ARCHITECTURES)}. For other "
            "models, `adapterctl merge` and convert the result.",
        )
    tied = is_tied(options.base)

    def obstacle(module: str, lora: Lora) -> str | None:
        if lora.magnitude is not None:
            return "is DoRA, which llama.cpp does not apply"
        if (name := _find_name(module, architecture)) is None:
            return "is not one of the attention, MLP, embedding and head weights of a language model"
        if tied and name in ("token_embd", "output"):
            return "is tied to its twin, and llama.cpp keeps one tensor for both embedding and head"
        return None

    loras = plain_loras(adapter, "GGUF", obstacle)
    # llama.cpp divides its one alpha by each tensor's own rank, and takes an alpha of 0 for none.
    alpha = Counter(float(f"{lora.scale * lora.rank:.7g}") for lora in loras.values()).most_common(1)[0][0]
    if options.fold_scale or alpha <= 0:
        alpha = Counter(lora.rank for lora in loras.values()).most_common(1)[0][0]
    spelled, stated = Spelled(FILE_NAME), {}
    for module, lora in loras.items():
        name = _find_name(module, architecture) or ""
        if abs(lora.scale * lora.rank - alpha) > 1e-6 * alpha:
            lora = lora.with_scale(alpha / lora.rank)
            note(
                Code.SCALE_FOLDED,
                f"GGUF has one alpha, {alpha:g}; what differs from it is folded into the factors",
            )
        a, b = views.transpose(lora.a) if name == "token_embd" else lora.a, lora.b
        if layout.is_rotated(architecture, name):
            pairs = _find_pairs(config, name, b.rows, base)
            b = pairs.interleave(b)
            # llama.cpp ignores these entries. With them, the file can be read back without its base.
            stated["llama.attention.head_count" + "_kv" * name.endswith("attn_k")] = pairs.heads
        for role, factor in (("a", a), ("b", b)):
            stored = factor if factor.dtype in (F16, BF16) else views.cast(factor, F32)
            spelled.tensors[f"{name}.weight.lora_{role}"] = stored
    spelled.metadata = {
        "general.architecture": architecture,
        "general.type": "adapter",
        "adapter.type": "lora",
        _ALPHA: float(alpha),
        **stated,
    }
    return spelled


def _find_name(module: str, architecture: str) -> str | None:
    names = layout.find_names(architecture)
    name = names.to_gguf(module.replace("model.language_model.", "model.", 1)) if names else None
    return name if name and _WRITTEN.fullmatch(name) else None


def _find_pairs(config: dict[str, Any], module: str, rows: int, base: str) -> RotaryPairs:
    stated = layout.count_heads(config, module)
    heads = as_number(stated)
    if not isinstance(heads, int) or not RotaryPairs(heads).fits(rows):
        raise InputError(
            f"the config of {base} gives {stated!r:.40} attention heads, which do not divide {rows} rows",
            code=Code.BAD_CONFIG,
            hint="Check num_attention_heads and num_key_value_heads in its config.json.",
        )
    return RotaryPairs(heads)


DIALECT = Dialect(
    "gguf",
    recognises=recognises,
    reader=read,
    writer=write,
    needs_base=True,
    own_suffix=".gguf",
    lists_modules=True,
)
