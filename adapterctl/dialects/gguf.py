"""llama.cpp's LoRA files."""

from __future__ import annotations

import math
import re
from collections import Counter
from typing import Any

from adapterctl.adapters.adapter import Adapter, Fault
from adapterctl.adapters.update import Lora
from adapterctl.architectures.configs import text_configs
from adapterctl.architectures.language.experts import take_expert
from adapterctl.architectures.language.gguf import (
    EMBEDDING,
    HEAD,
    SIZES,
    Layout,
    Rule,
    find_layout,
    invert,
    list_layouts,
    read_sizes,
    reorder,
)
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.gguf_header import Header
from adapterctl.dialects.dialect import Dialect, ReadOptions, Spelled, WriteOptions, is_tied, plain_loras
from adapterctl.errors import Code, InputError, UnsupportedError, UsageError
from adapterctl.errors.findings import note
from adapterctl.storage.text import as_number
from adapterctl.tensors import views
from adapterctl.tensors.arrays import Array
from adapterctl.tensors.dtypes import BF16, F16, F32
from adapterctl.tensors.ref import TensorRef

FILE_NAME = "adapter.gguf"
_ALPHA = "adapter.lora.alpha"
_KNOWN_ENTRIES = ("adapter.type", _ALPHA, "adapter.lora.task_name", "adapter.lora.prompt_prefix")
_WRITTEN = re.compile(
    r"(token_embd|output|blk\.\d+\.(attn_([qkv]|qkv|gate|output)|ffn_(gate|up|down)(_shexp)?|ssm_(out|alpha|beta)))\.weight"
)
_READ_KINDS = ("same", "one_row", "rotary", "value_rows", "value_columns", "experts")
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
    layout = find_layout(header, [key.rpartition(".")[0] for key in checkpoint.tensors])
    if layout is None:
        adapter.faults.append(Fault(Code.UNSUPPORTED_ARCHITECTURE, header.architecture))
    sizes = read_sizes(header)
    for module, (a, b, sources) in _pair_factors(adapter).items():
        unknown = Rule(module + ".#" * (len(a.shape) == 3) + ".weight", "same", [module])
        rule = layout.find_rule(f"{module}.weight", is_stored=True) if layout else unknown
        if rule is None or rule.kind not in _READ_KINDS or not rule.name.endswith(".weight"):
            adapter.faults += [Fault(Code.UNKNOWN_TENSOR, source) for source in sources]
            continue
        if not sizes.keys() >= set(rule.list_sizes()) and options.open_base:
            sizes = _gather_sizes(options.open_base().config) | sizes
        for own_name, (down, up) in _arrange_factors(adapter, rule, a, b, sizes).items():
            own, is_table = alpha or down.rows, module == "token_embd"
            lora = Lora(a=down, b=up, scale=own / down.rows, alpha=own, sources=sources, embedding=is_table)
            adapter.add_update(own_name, lora)
    return adapter


def _arrange_factors(
    adapter: Adapter, rule: Rule, a: TensorRef, b: TensorRef, sizes: dict[str, Any]
) -> dict[str, tuple[TensorRef, TensorRef]]:
    """A and B as peft has them, by module. In `name`, `#` stands for an expert's number."""
    name = rule.name.removesuffix(".weight")
    if "#" in name and len(a.shape) == len(b.shape) == 3 and a.rows == b.rows:
        return {name.replace("#", str(n)): (take_expert(a, n), take_expert(b, n)) for n in range(a.rows)}
    if "#" in name or not len(a.shape) == len(b.shape) == 2:
        adapter.faults.append(
            Fault(Code.MISMATCHED_FACTORS, name, f"are {list(a.shape)} and {list(b.shape)}")
        )
        return {}
    if sizes.keys() >= set(rule.list_sizes()):
        rows, columns = map(invert, _find_orders(rule, sizes, a, b, adapter.label))
        a, b = reorder(a, None, columns), reorder(b, rows)
    else:
        adapter.faults.append(Fault(Code.NO_BASE, name))
    return {name: (views.transpose(a) if EMBEDDING in rule.stored else a, b)}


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
    types = (str(part.get("model_type")).lower() for part in text_configs(config))
    layout, sizes = next(filter(None, map(list_layouts().get, types)), None), _gather_sizes(config)
    if options.base is None or layout is None:
        raise UnsupportedError(
            f"GGUF adapters are not written for {base}, whose model_type is {config.get('model_type')}",
            code=Code.UNSUPPORTED_ARCHITECTURE,
            hint="Merge the adapter instead, with `adapterctl merge -o OUT.gguf`.",
        )
    tied, origins, architecture = is_tied(options.base), options.base.origins, layout.architecture

    def obstacle(module: str, lora: Lora) -> str | None:
        if lora.magnitude is not None:
            return "is DoRA, which llama.cpp does not apply"
        if (rule := _find_rule(module, layout)) is None:
            return "is not one of the attention, MLP, embedding and head weights of a language model"
        if rule.name in origins and any(origins[rule.name].band):
            return "is fused with others in this base"
        if tied and rule.stored[0] in (EMBEDDING, HEAD):
            return "is tied to its twin, and llama.cpp keeps one tensor for both embedding and head"
        return None

    loras = plain_loras(adapter, "GGUF", obstacle)
    # llama.cpp divides its one alpha by each tensor's own rank, and takes an alpha of 0 for none.
    alpha = Counter(float(f"{lora.scale * lora.rank:.7g}") for lora in loras.values()).most_common(1)[0][0]
    if options.fold_scale or alpha <= 0:
        alpha = Counter(lora.rank for lora in loras.values()).most_common(1)[0][0]
    spelled = Spelled(FILE_NAME)
    stated: dict[str, int] = {}
    for module, lora in loras.items():
        rule = _find_rule(module, layout)
        assert rule is not None
        name = rule.stored[0].removesuffix(".weight")
        if abs(lora.scale * lora.rank - alpha) > 1e-6 * alpha:
            lora = lora.with_scale(alpha / lora.rank)
            note(
                Code.SCALE_FOLDED,
                f"GGUF has one alpha, {alpha:g}; what differs from it is folded into the factors",
            )
        a, b = views.transpose(lora.a) if name == "token_embd" else lora.a, lora.b
        rows, columns = _find_orders(rule, sizes, a, b, base)
        a, b = reorder(a, None, columns), reorder(b, rows)
        # llama.cpp ignores these entries. With them, the file can be read back without its base.
        stated |= {f"{architecture}.{SIZES[field]}": sizes[field] for field in rule.list_sizes()}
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


def _find_rule(module: str, layout: Layout) -> Rule | None:
    rule = layout.find_rule(module.replace("model.language_model.", "model.", 1) + ".weight", is_stored=False)
    if rule is None or rule.kind not in _READ_KINDS or not _WRITTEN.fullmatch(rule.stored[0]):
        return None
    # In latent attention, llama.cpp multiplies by the queries' weight without its adapter.
    is_latent = layout.find_rule("blk.0.attn_kv_a_mqa.weight", is_stored=True)
    return None if is_latent and ".attn_q." in rule.stored[0] else rule


def _gather_sizes(config: dict[str, Any]) -> dict[str, Any]:
    sizes = {key: n for part in text_configs(config) for key, size in part.items() if (n := as_number(size))}
    if "linear_value_head_dim" in sizes:
        sizes["linear_value_size"] = sizes["linear_value_head_dim"] * sizes.get("linear_num_value_heads", 0)
    return {"num_key_value_heads": sizes.get("num_attention_heads")} | sizes


def _find_orders(
    rule: Rule, sizes: dict[str, Any], a: TensorRef, b: TensorRef, base: str
) -> tuple[Array | None, Array | None]:
    try:
        return rule.find_orders(sizes, b.rows, a.columns)
    except ValueError:
        stated = ", ".join(f"{sizes.get(field)!r:.40}" for field in rule.list_sizes())
        raise InputError(
            f"the config of {base} gives {stated} attention heads, which do not divide {b.rows} rows",
            code=Code.BAD_CONFIG,
            hint=f"Check {' and '.join(rule.list_sizes())} in its config.json.",
        ) from None


DIALECT = Dialect(
    "gguf",
    recognises=recognises,
    reader=read,
    writer=write,
    needs_base=True,
    own_suffix=".gguf",
    lists_modules=True,
)
