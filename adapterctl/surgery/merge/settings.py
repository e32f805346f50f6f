"""What shapes a merge's output, and which of that goes with which kind of base."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from adapterctl.adapters.adapter import Adapter
from adapterctl.architectures.language.gguf import EMBEDDING, require_known
from adapterctl.checks.faults import explain, require_sound
from adapterctl.containers.checkpoint import Checkpoint, Source
from adapterctl.containers.sidecars import list_tokenizer_files
from adapterctl.containers.sources import locate
from adapterctl.errors import Code, InputError, UsageError
from adapterctl.errors.findings import as_error, note
from adapterctl.execution.destination import Destination
from adapterctl.models.model import Model
from adapterctl.plan.merged_model import MergedPart
from adapterctl.plan.plan import NEAREST, RoundingRule
from adapterctl.plan.provenance import ReceiptMerge
from adapterctl.plan.tokenizer import Tokenizer, holds_tokenizer
from adapterctl.quantization.codecs import gguf
from adapterctl.storage.files import Folder


@dataclass(frozen=True, kw_only=True)
class MergeSettings:
    destination: Destination
    """A dry run reads no values."""
    rounding: RoundingRule = NEAREST
    quantize: str | None = None
    needs_floats: bool = False
    """Whether a quantized base is decoded even if none of its quantized weights changes."""
    as_quantized: str | None = None
    labels: Sequence[str] = ()
    tokenizer: Folder | None = None
    modelfile: Source | None = None
    residual_base: bool = False
    engine: str = "stream"
    ignored_fields: Sequence[str] = ()
    is_replay: bool = False
    """Whether an audit will compute the steps, so that even a dry run must measure what they depend on."""

    @classmethod
    def parse(cls, options: Mapping[str, Any], destination: Destination) -> MergeSettings:
        """Read a merge's options by name, as the user gave them or as a receipt recorded them."""
        fields = options.get("ignore_field") or ()
        return cls(
            destination=destination,
            rounding=RoundingRule(options.get("rounding", "auto"), str(options.get("seed") or 0)),
            quantize=options.get("quantize"),
            as_quantized=options.get("as_quantized"),
            labels=parse_labels(options.get("labels")),
            modelfile=options.get("modelfile"),
            residual_base=bool(options.get("residual_base")),
            engine=options.get("engine", "auto"),
            ignored_fields=(fields,) if isinstance(fields, str) else tuple(fields),
        )

    def with_draws(self, receipt: Sequence[ReceiptMerge]) -> MergeSettings:
        """Let the draws follow from every adapter in `receipt`, so that no two merges in a row share them."""
        merged = [(one.hash, float(one.weight)) for entry in receipt for one in entry.adapters]
        return replace(self, rounding=self.rounding._replace(seed=f"({self.rounding.seed}, {merged!r})"))


def choose_engine(adapters: Sequence[Adapter], asked: str, residual_base: bool) -> str:
    """Choose `stream` or `model`, and refuse the adapters that it cannot merge."""
    lacking = [fault for adapter in adapters for fault in adapter.faults if fault.code == Code.NO_FORMULA]
    engine = asked if asked != "auto" else "model" if lacking else "stream"
    for adapter in adapters:
        allowed = [Code.NO_FORMULA] if engine == "model" else []
        if residual_base or (engine == "stream" and is_recomputable(adapter)):
            allowed.append(Code.RESIDUAL_BASE)
        require_sound(adapter, allow=allowed)
        if engine == "model" and (grouped := [f for f in adapter.faults if f.code == Code.GROUPED_EXPERTS]):
            raise as_error(explain(adapter, grouped))
    for fault in lacking if asked == "auto" else ():
        cause = f"{fault.name} {fault.cause}, which the streaming engine has no formula for"
        note(Code.ENGINE_CHOSEN, f"{cause}, so peft merges it")
    return engine


def require_layout(settings: MergeSettings, base: Model) -> None:
    """Refuse an output or a setting that the layout of `base` has no place for."""
    destination = settings.destination
    if model := next((part.checkpoint for part in base.parts if part.checkpoint.header), None):
        _require_gguf(settings, model)
    elif settings.quantize in gguf.FORMATS and settings.quantize != gguf.SAME:
        raise UsageError(
            f"--quantize {settings.quantize} is a format of GGUF, and {destination.label} is not a GGUF file",
            hint="Name a .gguf file with -o.",
        )
    elif destination.is_file and base.is_pipeline:
        raise UsageError(
            f"{destination.label} names one file, and {base.label} is a pipeline",
            hint="Name a folder with -o.",
        )
    elif (settings.labels or settings.tokenizer) and (destination.is_file or base.is_pipeline):
        raise UsageError(
            "--tokenizer and --labels need an output that is the folder of one model",
            hint="Leave them out, or name a folder with -o.",
        )


def _require_gguf(settings: MergeSettings, model: Checkpoint) -> None:
    if not settings.destination.is_gguf:
        raise UsageError(
            f"{model.label} is a GGUF file, and merging into it gives another",
            hint="Name a .gguf file with -o.",
        )
    require_known(model)
    unfit = {
        f"--quantize {settings.quantize}": settings.quantize not in (None, *gguf.FORMATS),
        "--as-quantized": settings.as_quantized,
        "--labels": settings.labels,
        "--max-shard-size": settings.destination.max_shard_size,
        "--tokenizer": settings.tokenizer and EMBEDDING not in model.tensors,
        "the model engine": settings.engine == "model",
    }
    hint = "Do without it, or merge into the safetensors model."
    refuse_unfit(unfit, f"with the GGUF base {model.label}", hint)


def refuse_unfit(settings: Mapping[str, object], where: str, hint: str) -> None:
    """Refuse the first of `settings` that is given."""
    for name in filter(settings.get, settings):
        raise UsageError(f"{name} cannot be used {where}", hint=hint)


def parse_labels(labels: str | Sequence[str] | None) -> list[str]:
    if labels is None:
        return []
    names = [str(name).strip() for name in (_split_labels(labels) if isinstance(labels, str) else labels)]
    if not names or "" in names or len(set(names)) < len(names):
        raise UsageError(
            "--labels has a name that is empty or comes twice",
            hint="Give one name for each output of the head, in order, as in negative,positive.",
        )
    return names


def _split_labels(text: str) -> list[str]:
    """Read `a,b`, `1:b,0:a`, or a list or a table of ids as JSON and Python spell them."""
    value: Any = text.split(",")
    numbered = [re.fullmatch(r"\s*(\d+)\s*[:=](.*)", name) for name in value]
    if re.fullmatch(r"\s*[\[{(\"'].*[\]})\"']\s*", text, re.DOTALL):
        try:
            value = ast.literal_eval(text.strip())
        except (ValueError, SyntaxError, TypeError):
            value = None
    elif any(numbered):
        table = {found[1]: found[2] for found in numbered if found}
        value = table if len(table) == len(value) else None
    if isinstance(value, dict):
        ids = [str(number) for number in range(len(value))]
        tables = ({str(k): v for k, v in value.items()}, {str(v): k for k, v in value.items()})
        value = next(([table[n] for n in ids] for table in tables if table.keys() == set(ids)), None)
    if not isinstance(value, (list, tuple)) or not all(isinstance(name, (str, int)) for name in value):
        raise UsageError(
            f"--labels {text} does not give one name for each id from 0 on",
            hint='Write it as negative,positive or as \'["negative", "positive"]\'.',
        )
    return list(value)


def open_tokenizer(source: Source) -> Folder:
    folder, _ = locate(source)
    if not holds_tokenizer(folder.files()):
        raise InputError(
            f"{folder.label} holds no tokenizer",
            code=Code.NO_TOKENIZER,
            hint="Give --tokenizer a Hub id, or a folder that tokenizer.save_pretrained() has written.",
        )
    return folder


def require_rows(folder: Folder, model: MergedPart) -> None:
    table, tokens = model.base.embedding, Tokenizer(list_tokenizer_files(folder)).size
    rows = next((step.source.rows for step in model.steps if table and step.name.endswith(table)), None)
    # Some published tokenizers have more entries than their own model has rows.
    if rows and tokens > max(rows, Tokenizer.of_model(model.base.checkpoint).size):
        raise InputError(
            f"the tokenizer in {folder.label} has {tokens:,} tokens, and the merged embedding {rows:,} rows",
            code=Code.VOCABULARY_MISMATCH,
            hint="Pass the tokenizer that training used. If this is it, the adapter lacks the added rows.",
        )


def is_recomputable(adapter: Adapter) -> bool:
    """Whether the base alone gives its initial values. The other methods drew numbers or read data."""
    return adapter.initialisation in ("pissa", "olora")
