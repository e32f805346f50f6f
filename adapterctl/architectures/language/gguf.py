"""A llama.cpp model as transformers would hold it.

gguf_layouts.jsonl says which of the file's tensors hold each weight, and in which of a few arrangements.
`make sweep-gguf` learns that from llama.cpp's converter. A tensor that it does not list keeps its GGUF name,
so no adapter reaches it.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.gguf_header import Header
from adapterctl.errors import Code, UnsupportedError
from adapterctl.storage.files import explain_input
from adapterctl.tensors import F32, Array, MemoryTensor, TensorRef, np, views
from adapterctl.tensors.floats import read_raw

LAYOUTS = Path(__file__).with_name("gguf_layouts.jsonl")
EMBEDDING, HEAD = "token_embd.weight", "output.weight"
TEMPLATE = "tokenizer.chat_template"
USE_CONVERTER = "Pass the safetensors model with --base. `merge -o OUT.gguf` then has llama.cpp convert it."
SIZES = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_value_size": "ssm.inner_size",
}
_LAYER = re.compile(r"(?<=^blk\.)\d{1,6}(?=\.)")
_MOST_EXPERTS = 4096
_MISFITS = {"experts": "is not a stack of experts"}
_Sizes = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Origin:
    """Where one of transformers' tensors, or a piece of it, lies in a GGUF file."""

    name: str
    stored: TensorRef
    """Its values as they are there."""
    part: tuple[int, int] = (0, 1)
    """Which expert or head of how many."""
    band: tuple[int, int] = (0, 0)
    """The numbers of rows above and below it, in a fused tensor."""
    rows: Array | None = None
    """For each of its rows, the row in transformers. None if they are the same."""
    columns: Array | None = None
    is_turned: bool = False
    offset: float = 0.0
    others: tuple[Origin, ...] = ()
    """The other pieces."""

    @property
    def pieces(self) -> tuple[Origin, ...]:
        return (self, *self.others)

    @functools.cached_property
    def view(self) -> TensorRef:
        if self.offset:
            return views.computed(self.stored.shape, lambda values: values - self.offset, self.stored)
        whole = views.join([views.transpose(p.stored) if p.is_turned else p.stored for p in self.pieces])
        rows = [piece.rows for piece in self.pieces if piece.rows is not None]
        return reorder(whole, invert(np.concatenate(rows) if rows else None), invert(self.columns))

    def restore(self, tensor: TensorRef) -> TensorRef:
        """This piece of `tensor`, which takes the view's place, in the file's arrangement."""
        if self.offset:
            return views.computed(tensor.shape, lambda values: values + self.offset, tensor)
        piece = reorder(tensor, self.rows, self.columns)
        return views.transpose(piece) if self.is_turned else piece


def invert(order: Array | None) -> Array | None:
    return None if order is None else np.argsort(order)


def reorder(tensor: TensorRef, rows: Array | None, columns: Array | None = None) -> TensorRef:
    """A view of these rows and columns. None stands for all, in their order."""

    def read_rows(start: int, stop: int) -> Array:
        wanted = np.arange(start, stop) if rows is None else rows[start:stop]
        first = int(wanted.min())
        values = read_raw(tensor, first, int(wanted.max()) + 1)[wanted - first]
        return values if columns is None else np.take(values, columns, 1)

    if rows is None and columns is None:
        return tensor
    shape = tensor.shape if rows is None else (len(rows), *tensor.shape[1:])
    return views.RowsOf(read_rows, tensor.dtype, shape, tensor)


class Rule(NamedTuple):
    """Names have `*` for a layer's number, and `#` for an expert's."""

    name: str
    """The tensor's name in transformers' files."""
    kind: str
    stored: Sequence[str]
    """The GGUF tensors that hold it."""

    def list_sizes(self) -> list[str]:
        """The config's fields on which the order of its rows or columns depends."""
        if self.kind == "rotary":
            return ["num_key_value_heads" if ".attn_k." in self.stored[0] else "num_attention_heads"]
        return [name for name in SIZES if name.startswith("linear_") and self.kind.startswith("value_")]

    def for_layer(self, layer: str) -> Rule:
        return Rule(self.name.replace("*", layer), self.kind, [s.replace("*", layer) for s in self.stored])

    def find_orders(self, sizes: _Sizes, rows: int, columns: int) -> tuple[Array | None, Array | None]:
        """The `rows` and `columns` of an origin. Raises ValueError if `sizes` do not fit."""
        numbers = [sizes.get(name) for name in self.list_sizes()]
        if not numbers:
            return None, None
        if not all(type(number) is int and number > 0 for number in numbers):
            raise ValueError
        if self.kind == "rotary":  # llama.cpp has each rotary pair side by side.
            return np.arange(rows).reshape(sizes[self.list_sizes()[0]], 2, -1).swapaxes(1, 2).ravel(), None
        # The value heads come last. transformers groups them by key head, and llama.cpp deals them out.
        keys, values, size = (sizes[name] for name in self.list_sizes())
        order = np.arange(rows if self.kind == "value_rows" else columns)
        tail = order[-size:]
        tail[:] = tail.reshape(keys, values // keys, -1).swapaxes(0, 1).flatten()
        return (order, None) if self.kind == "value_rows" else (None, order)

    def locate(self, found: Sequence[Origin], sizes: _Sizes) -> Iterator[tuple[str, Origin]]:
        """Give the origin of each tensor in `found`. Raises ValueError if their shapes do not fit."""
        first, tensor = found[0], found[0].stored
        if self.kind == "experts":
            if len(tensor.shape) != 3 or tensor.rows > _MOST_EXPERTS:
                raise ValueError
            for n, expert in enumerate(views.unstack(tensor)):
                yield self.name.replace("#", str(n)), Origin(first.name, expert, (n, tensor.rows))
        elif self.kind in _SPLITS:
            first, *others = _SPLITS[self.kind](found, sizes)
            yield self.name, replace(first, others=tuple(others))
        elif self.kind == "one_row":  # llama-quantize drops an axis of length 1.
            yield self.name, replace(first, stored=views.reshape(tensor, (1, tensor.numel)))
        else:
            rows, columns = self.find_orders(sizes, tensor.rows, tensor.columns)
            yield self.name, replace(first, rows=rows, columns=columns, offset=float(self.kind == "plus_one"))


def _split_halves(found: Sequence[Origin], sizes: _Sizes) -> list[Origin]:
    halves = np.arange(2 * found[0].stored.rows).reshape(2, -1)
    return [replace(one, rows=rows) for one, rows in zip(found, halves, strict=True)]


def _split_gate(found: Sequence[Origin], sizes: _Sizes) -> list[Origin]:
    """transformers has q, k, v and the gate for each key head. llama.cpp has all of each together."""
    (mixed, gate), heads = found, sizes.get("linear_num_key_heads", 0)
    key, value = (mixed.stored.rows - gate.stored.rows) // 2, gate.stored.rows
    rows = np.arange(2 * key + 2 * value).reshape(heads, -1)
    *parts, last = (one.ravel() for one in np.hsplit(rows, np.cumsum([key, key, value]) // heads))
    return [replace(mixed, rows=np.concatenate(parts)), replace(gate, rows=last)]


def _split_latent(found: Sequence[Origin], sizes: _Sizes) -> list[Origin]:
    """transformers has each head's keys and then its values. llama.cpp stacks them, the keys transposed."""
    keys, values = found
    (heads, _, width), (_, height, _) = keys.stored.shape, values.stored.shape
    rows = np.arange(heads * (width + height)).reshape(heads, -1)
    return [
        Origin(one.name, matrix, (n, heads), rows=order, is_turned=one is keys)
        for one, own in ((keys, rows[:, :width]), (values, rows[:, width:]))
        for n, (matrix, order) in enumerate(zip(views.unstack(one.stored), own, strict=True))
    ]


_SPLITS = {"halves": _split_halves, "gated": _split_gate, "latent": _split_latent}
KINDS = ("same", "plus_one", "one_row", "rotary", "value_rows", "value_columns", "experts", *_SPLITS)


class Layout(NamedTuple):
    """How llama.cpp's converter stores one of transformers' model types."""

    model_type: str
    model_class: str
    architecture: str
    has_sections: bool
    """Whether its rotary embedding has sections. Some types are stored in another order if it has."""
    rules: list[Rule]

    def find_rule(self, name: str, is_stored: bool) -> Rule | None:
        """The one rule for a name of GGUF's or of transformers', with its layer's number filled in."""
        layer = re.search(r"(?<=\.)\d+(?=\.)", name)
        rules = (rule.for_layer(layer[0] if layer else "") for rule in self.rules)
        found = [rule for rule in rules if name in (rule.stored if is_stored else [rule.name])]
        return found[0] if len(found) == 1 else None


@functools.cache
def list_layouts() -> dict[str, Layout]:
    """By model type."""
    entries = map(json.loads, LAYOUTS.read_text().splitlines())
    return {one["model_type"]: Layout(**one | {"rules": [Rule(*r) for r in one["rules"]]}) for one in entries}


def find_layout(header: Header, tensors: Collection[str]) -> Layout | None:
    """Of the architecture's layouts, find the first that explains the most of `tensors`."""
    patterns = {_LAYER.sub("*", name) for name in tensors}
    has_sections = f"{header.architecture}.rope.dimension_sections" in header.entries
    is_adapter = header.get("general.type", str) == "adapter"
    fitting = (
        layout
        for layout in list_layouts().values()
        if layout.architecture == header.architecture and (is_adapter or layout.has_sections == has_sections)
    )
    return max(fitting, key=lambda one: sum(rule.stored[0] in patterns for rule in one.rules), default=None)


def can_have_head(model_type: str) -> bool:
    """Whether llama.cpp reads a head that is not the embedding."""
    return list_layouts()[model_type].find_rule(HEAD, is_stored=True) is not None


def read_sizes(header: Header, layer: int | None = None) -> dict[str, Any]:
    """Read the model's sizes, under the names that transformers' configs give them. Some vary by layer."""
    sizes = {field: header.get(f"{header.architecture}.{key}", object) for field, key in SIZES.items()}
    if layer is not None:
        sizes |= {field: size[layer] for field, size in sizes.items() if type(size) is list and size[layer:]}
    return {field: size for field, size in sizes.items() if size and type(size) is int}


def find_in_header(header: Header, name: str) -> TensorRef | None:
    """Find one of transformers' tensors that llama.cpp keeps as a number, as for Apertus's activation."""
    if found := re.fullmatch(r"model\.layers\.(\d+)\.mlp\.act_fn\.(\w+)", name):
        values = (header.get(f"xielu.{found[2]}", list) or [])[int(found[1]) :]
        if values and type(values[0]) is float:
            return MemoryTensor(F32, (1,), np.float32(values[0]).tobytes())
    return None


def require_known(checkpoint: Checkpoint) -> None:
    """Refuses a llama.cpp model whose layout is not known. Diffusion models keep their own names."""
    header = checkpoint.header
    if header and EMBEDDING in checkpoint.tensors and find_layout(header, ()) is None:
        raise UnsupportedError(
            f"{checkpoint.label} is of the architecture {header.architecture:.40}, whose layout in GGUF "
            "adapterctl does not know",
            code=Code.UNSUPPORTED_ARCHITECTURE,
            hint=USE_CONVERTER,
        )


def describe_model(checkpoint: Checkpoint) -> tuple[dict[str, Any], dict[str, Origin]]:
    """The config, and each tensor by the name that transformers saves it under. Empty for other files."""
    header, tensors = checkpoint.header, checkpoint.tensors
    layout = find_layout(header, tensors) if header and EMBEDDING in tensors else None
    if header is None or layout is None:
        return {}, {}
    config = {"model_type": layout.model_type, "architectures": [layout.model_class], **read_sizes(header)}
    config["vocab_size"] = tensors[EMBEDDING].rows
    if HEAD not in tensors:
        config["tie_word_embeddings"] = True
    return config, _locate_tensors(checkpoint, header, layout)


def _locate_tensors(checkpoint: Checkpoint, header: Header, layout: Layout) -> dict[str, Origin]:
    tensors, rules = checkpoint.tensors, {name: rule for rule in layout.rules for name in rule.stored}
    whole, origins = {name: Origin(name, tensor) for name, tensor in tensors.items()}, {}
    for stored in tensors:
        layer = found[0] if (found := _LAYER.search(stored)) else ""
        sizes = read_sizes(header, int(layer or 0))
        sizes.setdefault("num_key_value_heads", sizes.get("num_attention_heads"))
        bands = _split_fused(whole[stored], tensors, sizes) if "blk.*.attn_q.weight" in rules else {}
        for name, origin in (bands or {stored: whole[stored]}).items():
            rule = rules.get(_LAYER.sub("*", name)) if "*" not in name else None
            rule = rule and rule.for_layer(layer)
            if rule is None or not all(one in whole or one in bands for one in rule.stored):
                origins[name] = origin
            elif name == rule.stored[0]:
                try:
                    origins.update(rule.locate([origin, *(whole[one] for one in rule.stored[1:])], sizes))
                except ValueError:
                    cause = _MISFITS.get(rule.kind, "does not divide into its attention heads")
                    raise explain_input(Code.BAD_HEADER, f"{checkpoint.label}: {name} {cause}") from None
    return origins


def _split_fused(fused: Origin, tensors: Mapping[str, TensorRef], sizes: _Sizes) -> dict[str, Origin]:
    """Take apart layers with one input, which the converter may have fused. Empty for any other tensor."""
    if not (found := re.fullmatch(r"(blk\.\d+)\.(\w+)\.(weight|bias)", fused.name)):
        return {}
    (block, module, role), total = found.groups(), fused.stored.rows
    output, heads = tensors.get(f"{block}.attn_output.weight"), sizes.get("num_attention_heads")
    heights = {}
    if module == "attn_qkv" and output and heads:
        height = output.columns // heads * sizes["num_key_value_heads"]
        if total - 2 * height in (output.columns, 2 * output.columns):  # Some queries have a gate.
            heights = {"attn_q": total - 2 * height, "attn_k": height, "attn_v": height}
    elif module == "attn_qkv_gate" and 0 < (height := sizes.get("linear_value_size", 0)) < total:
        heights = {"attn_qkv": total - height, "attn_gate": height}
    elif module == "ssm_beta_alpha" and not total % 2:
        heights = {"ssm_beta": total // 2, "ssm_alpha": total // 2}
    bands, top = {}, 0
    for name, height in heights.items():
        rows = views.take_rows(fused.stored, top, top + height)
        bands[f"{block}.{name}.{role}"] = Origin(fused.name, rows, band=(top, total - top - height))
        top += height
    return bands
