"""llama.cpp's LoRA files."""

import math
import re
from collections import Counter
from dataclasses import replace
from typing import Any

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.kind import ModuleFault
from adapterctl.adapters.kinds.wrappers import split_stack
from adapterctl.adapters.update import Lora
from adapterctl.architectures.configs import text_configs
from adapterctl.architectures.language import gguf
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.gguf_header import Header
from adapterctl.dialects.dialect import Dialect, ReadOptions, Spelled, WriteOptions, plain_loras
from adapterctl.dialects.peft.config import describe_language_lora
from adapterctl.errors import Code, InputError, UnsupportedError, UsageError
from adapterctl.errors.findings import note
from adapterctl.storage.files import explain_input
from adapterctl.storage.text import as_number
from adapterctl.tensors import BF16, F16, F32, views

_ALPHA, _BASE = "adapter.lora.alpha", "general.base_model.0.repo_url"
_KNOWN_ENTRIES = ("adapter.type", _ALPHA, "adapter.lora.task_name", "adapter.lora.prompt_prefix")
_WRITTEN = re.compile(
    r"(token_embd|output|blk\.\d+\.(attn_([qkv]|qkv|gate|output)|ffn_(gate|up|down)(_shexp)?|ssm_(out|alpha|beta)))\.weight"
)
_READ_KINDS = ("same", "one_row", "rotary", "value_rows", "value_columns", "experts")
_ENDINGS = (".weight.lora_a", ".weight.lora_b")


def recognises(checkpoint: Checkpoint) -> bool:
    return checkpoint.header is not None and any(key.endswith(_ENDINGS) for key in checkpoint.tensors)


def read(adapter: Adapter, options: ReadOptions) -> Adapter:
    header, keys = adapter.checkpoint.header, adapter.checkpoint.tensors
    assert header is not None
    alpha = _read_header(adapter, header, options)
    layout = gguf.find_layout(header, [key.rpartition(".")[0] for key in keys])
    if layout is None:
        adapter.add_fault(Code.UNSUPPORTED_ARCHITECTURE, header.architecture)
    for key in keys:
        if key.endswith("_norm.weight"):
            adapter.skipped[key] = "llama.cpp ignores an adapter's norms"
        elif not key.endswith(_ENDINGS):
            adapter.add_fault(Code.UNKNOWN_TENSOR, key)
    sizes = gguf.read_sizes(header)
    for module, pair in adapter.find_pairs(keys, *_ENDINGS):
        unknown = gguf.Rule(module + ".#" * (len(pair.a.shape) == 3) + ".weight", "same", [module])
        rule = layout.find_rule(f"{module}.weight", is_stored=True) if layout else unknown
        if rule is None or rule.kind not in _READ_KINDS or not rule.name.endswith(".weight"):
            adapter.add_faults(Code.UNKNOWN_TENSOR, pair.sources)
            continue
        if not sizes.keys() >= set(rule.list_sizes()) and options.open_base:
            sizes = _gather_sizes(options.open_base().config) | sizes
        name = rule.name.removesuffix(".weight")  # In it, `#` stands for an expert's number.
        with adapter.recording_fault(name):
            loras = split_stack(pair) if "#" in name else [_restore_order(adapter, rule, pair, sizes)]
            for index, lora in enumerate(loras):
                own = alpha or lora.rank
                adapter.add_update(name.replace("#", str(index)), lora.restated(own / lora.rank, own))
    return adapter


def _restore_order(adapter: Adapter, rule: gguf.Rule, lora: Lora, sizes: dict[str, Any]) -> Lora:
    if not len(lora.a.shape) == len(lora.b.shape) == 2:
        raise ModuleFault(Code.MISMATCHED_FACTORS, f"are {list(lora.a.shape)} and {list(lora.b.shape)}")
    if sizes.keys() >= set(rule.list_sizes()):
        return _reorder(lora, rule, sizes, adapter.label, to_peft=True)
    adapter.add_fault(Code.NO_BASE, rule.name.removesuffix(".weight"))
    return lora


def _read_header(adapter: Adapter, header: Header, options: ReadOptions) -> float | None:
    """Record the base and the unknown entries, and return alpha. Without one, llama.cpp's scale is 1."""
    label, stated, url = adapter.label, header.get(_ALPHA, float), header.get(_BASE, str)
    adapter.config = describe_language_lora("/".join(url.split("/")[-2:]) if url else None)
    unknown = (key for key in header.entries if key not in (*_KNOWN_ENTRIES, *options.ignore_fields))
    adapter.add_faults(Code.UNKNOWN_FIELD, (key for key in unknown if key.startswith("adapter.")))
    if options.config is not None:
        raise UsageError(
            f"{label} is a GGUF adapter, which takes no --config", hint="--scale changes its strength."
        )
    if _ALPHA in header.entries and (stated is None or not math.isfinite(stated)):
        raise explain_input(Code.BAD_HEADER, f"{label}: {_ALPHA} is not a finite float")
    if (alpha := options.choose_alpha(adapter, stated or None, f"the header of {label}")) is None:
        note(Code.ALPHA_ASSUMED, f"{label} states no alpha, so its scale is 1, as in llama.cpp")
    return alpha


def write(adapter: Adapter, options: WriteOptions) -> Spelled:
    config = options.base.config if options.base else {}
    base = options.base.label if options.base else "the base"
    types = (str(part.get("model_type")).lower() for part in text_configs(config))
    layout, sizes = next(filter(None, map(gguf.list_layouts().get, types)), None), _gather_sizes(config)
    if options.base is None or layout is None:
        raise UnsupportedError(
            f"GGUF adapters are not written for {base}, whose model_type is {config.get('model_type')}",
            code=Code.UNSUPPORTED_ARCHITECTURE,
            hint="Merge the adapter instead, with `adapterctl merge -o OUT.gguf`.",
        )
    tied, origins, architecture = options.is_tied, options.base.origins, layout.architecture

    def obstacle(module: str, lora: Lora) -> str | None:
        if lora.magnitude is not None:
            return "is DoRA, which llama.cpp does not apply"
        if (rule := _find_rule(module, layout)) is None:
            return "is not one of the attention, MLP, embedding and head weights of a language model"
        if rule.name in origins and any(origins[rule.name].band):
            return "is fused with others in this base"
        if tied and rule.stored[0] in (gguf.EMBEDDING, gguf.HEAD):
            return "is tied to its twin, and llama.cpp keeps one tensor for both embedding and head"
        return None

    loras = plain_loras(adapter, "GGUF", obstacle)
    # llama.cpp divides its one alpha by each tensor's own rank, and takes an alpha of 0 for none.
    alpha = Counter(float(f"{lora.scale * lora.rank:.7g}") for lora in loras.values()).most_common(1)[0][0]
    if options.fold_scale or alpha <= 0:
        alpha = Counter(lora.rank for lora in loras.values()).most_common(1)[0][0]
    tensors = {}
    stated: dict[str, int] = {}
    for module, lora in loras.items():
        rule = _find_rule(module, layout)
        assert rule is not None
        name = rule.stored[0].removesuffix(".weight")
        if abs(lora.scale * lora.rank - alpha) > 1e-6 * alpha:
            lora = lora.with_scale(alpha / lora.rank)
            note(
                Code.SCALE_FOLDED, f"GGUF has one alpha, {alpha:g}; other scales are folded into the factors"
            )
        lora = _reorder(lora, rule, sizes, base)
        # llama.cpp ignores these entries. With them, the file can be read back without its base.
        stated |= {f"{architecture}.{gguf.SIZES[field]}": sizes[field] for field in rule.list_sizes()}
        for ending, factor in zip(_ENDINGS, (lora.a, lora.b), strict=True):
            tensors[name + ending] = factor if factor.dtype in (F16, BF16) else views.cast(factor, F32)
    header = {"general.architecture": architecture, "general.type": "adapter", "adapter.type": "lora"}
    return Spelled("adapter.gguf", tensors, {**header, _ALPHA: float(alpha), **stated})


def _find_rule(module: str, layout: gguf.Layout) -> gguf.Rule | None:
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


def _reorder(lora: Lora, rule: gguf.Rule, sizes: dict[str, Any], base: str, to_peft: bool = False) -> Lora:
    """Give the factors the rows and columns that they have in llama.cpp, or those that they have in peft."""
    try:
        orders = rule.find_orders(sizes, lora.b.rows, lora.a.columns)
    except ValueError:
        stated = ", ".join(f"{sizes.get(field)!r:.40}" for field in rule.list_sizes())
        raise InputError(
            f"the config of {base} gives {stated} attention heads, which do not divide {lora.b.rows} rows",
            code=Code.BAD_CONFIG,
            hint=f"Check {' and '.join(rule.list_sizes())} in its config.json.",
        ) from None
    rows, columns = map(gguf.invert, orders) if to_peft else orders
    a, b = gguf.reorder(lora.a, None, columns), gguf.reorder(lora.b, rows)
    is_table = gguf.EMBEDDING in rule.stored
    return replace(lora, a=views.transpose(a) if is_table else a, b=b, embedding=is_table)


DIALECT = Dialect(
    "gguf",
    recognises=recognises,
    reader=read,
    writer=write,
    needs_base=True,
    own_suffix=".gguf",
    lists_modules=True,
)
